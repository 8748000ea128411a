"""Some users' items in order of time, as flat arrays."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from embertier.kernels.layout import Array

_MOST_IN_BASKET = 128


def cuts_for(lengths: Array) -> Array:
    return np.append(0, np.cumsum(lengths))


def ranges(starts: Array, stops: Array) -> Array:
    """The numbers from each start up to its stop, one range after the other."""
    cuts = cuts_for(stops - starts)
    return np.asarray(np.arange(cuts[-1]) + np.repeat(starts - cuts[:-1], stops - starts))


@dataclass
class Histories:
    """User i has keys[cuts[i]:cuts[i + 1]], oldest first. A *basket* has the items of one time."""

    keys: Array
    opens: Array  # for each key, whether a basket begins with it
    cuts: Array

    @classmethod
    def plain(cls, keys: Array, cuts: Array) -> "Histories":
        """Each item is a basket."""
        return cls(keys, np.ones(len(keys), bool), cuts)

    @classmethod
    def nothing(cls, users: int) -> "Histories":
        return cls.plain(np.empty(0, np.int64), np.zeros(users + 1, np.int64))

    @classmethod
    def timed(cls, keys: Array, ties: Array, cuts: Array, are_new: Array) -> "Histories":
        """A new user's first basket is taken apart, since nothing could predict it as a whole."""
        places, lengths = np.arange(len(keys)), np.diff(cuts)
        starts = np.maximum.accumulate(np.where(ties, 0, places))
        is_first = np.repeat(are_new, lengths) & (starts == np.repeat(cuts[:-1], lengths))
        return cls(keys, is_first | ((places - starts) % _MOST_IN_BASKET == 0), cuts)

    def __len__(self) -> int:
        return len(self.cuts) - 1

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.cuts)

    @cached_property
    def owners(self) -> Array:
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def ages(self) -> Array:
        """For each key, how many baskets of its user follow its own."""
        begun = np.cumsum(self.opens)
        return np.asarray(begun[self.cuts[1:][self.owners] - 1] - begun)

    def lists(self) -> list[Array]:
        return [self.keys[start:stop] for start, stop in pairwise(self.cuts.tolist())]

    def between(self, starts: Array, stops: Array) -> "Histories":
        """A history for each range of places among all the keys."""
        places = ranges(starts, stops)
        return Histories(self.keys[places], self.opens[places], cuts_for(stops - starts))

    def of(self, users: Array | slice) -> "Histories":
        return self.between(self.cuts[:-1][users], self.cuts[1:][users])

    def cut(self, starts: Array | int, stops: Array) -> "Histories":
        """Of each history, so many first keys but for so many."""
        return self.between(self.cuts[:-1] + starts, self.cuts[:-1] + stops)

    def recent(self, most: int) -> "Histories":
        return self.cut(np.maximum(self.lengths - most, 0), self.lengths)

    def only(self, kept: Array) -> "Histories":
        """Without some keys. A basket that loses all is gone."""
        baskets = np.cumsum(self.opens)[kept]
        return Histories(
            self.keys[kept], np.diff(baskets, prepend=-1) > 0, cuts_for(kept)[self.cuts]
        )

    def then(self, later: "Histories") -> "Histories":
        """Each history, followed by the same user's in `later`."""
        order = np.argsort(np.append(self.owners, later.owners), kind="stable")
        keys, opens = np.append(self.keys, later.keys), np.append(self.opens, later.opens)
        return Histories(keys[order], opens[order], self.cuts + later.cuts)

    def firsts(self) -> tuple[Array, Array]:
        """The places where a user first took an item, and for each key its own among those."""
        distinct, numbers = np.unique(self.keys, return_inverse=True)
        pairs = self.owners * len(distinct) + numbers
        return np.unique(pairs, return_index=True, return_inverse=True)[1:]

    def have(self, keys: Array) -> Array:
        """For keys [users, n], whether each is in its user's history."""
        distinct, numbers = np.unique(np.append(self.keys, keys), return_inverse=True)
        asked = numbers[len(self.keys) :].reshape(keys.shape)
        asked += np.arange(len(self))[:, None] * len(distinct)
        return np.isin(asked, self.owners * len(distinct) + numbers[: len(self.keys)])
