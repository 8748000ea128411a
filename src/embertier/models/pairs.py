"""What the two towers learn from: each basket of a log, with the items before it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from embertier.formats.spools import Scratch, Spool
from embertier.kernels.layout import Array
from embertier.recommender.histories import Histories, cuts_for, ranges


class Lesson(NamedTuple):
    """Some users' histories, each of which is learnt from its `starts` on."""

    taken: Histories
    starts: Array


class Batch(NamedTuple):
    pasts: Histories
    targets: Histories  # for each of them
    random: np.random.Generator  # the same on every rank


class Pairs:
    """In spools. With `only_new`, an item is a target only when its user first takes it."""

    def __init__(
        self,
        lessons: Iterable[Lesson],
        items: Array,
        history: int,
        only_new: bool,
        scratch: Scratch,
    ) -> None:
        self.items, self._history = items, history  # their keys, in order
        self.target_counts = np.zeros(len(items), np.int64)
        self.new_users = np.zeros(len(items), np.int64)  # who first take each item
        self.events = 0
        keys, spans, order = (Spool(scratch, np.int64) for _ in range(3))
        opens, targets = Spool(scratch, bool), Spool(scratch, bool)
        for taken, starts in lessons:
            places = np.arange(len(taken.keys)) - taken.cuts[taken.owners]
            is_first, is_learnt = np.zeros(len(places), bool), places >= starts[taken.owners]
            is_first[taken.firsts()[0]] = True
            is_target = is_learnt & (places > 0) & (is_first | (not only_new))
            np.add.at(self.target_counts, self.numbers(taken.keys[is_target]), 1)
            np.add.at(self.new_users, self.numbers(taken.keys[is_learnt & is_first]), 1)
            self.events += int(is_learnt.sum())
            cuts = np.append(np.flatnonzero(taken.opens), len(places))
            useful = np.diff(cuts_for(is_target)[cuts]) > 0
            begins, ends = cuts[:-1][useful], cuts[1:][useful]
            spans.add(keys.size + np.stack([begins - places[begins], begins, ends], 1))
            order.add(begins)
            for spool, values in (keys, taken.keys), (opens, taken.opens), (targets, is_target):
                spool.add(values)
        self._all = Histories(keys.whole(), opens.whole(), np.array([0, keys.size]))
        self._is_target, self._spans = targets.whole(), spans.whole().reshape(-1, 3)
        self._order, self.size = order.whole(), int(self.target_counts.sum())

    def numbers(self, keys: Array) -> Array:
        return np.searchsorted(self.items, keys)

    def batches(self, size: int, seed: list[int], done: int) -> Iterator[Batch]:
        """An epoch's, after so many. They have `size` targets on average."""
        order = self._order
        for start in range(0, len(order), step := 1 << 16):
            order[start : start + step] = np.arange(start, min(start + step, len(order)))
        np.random.default_rng(seed).shuffle(order)
        step = max(size * len(order) // max(self.size, 1), 1)
        for start in range(done * step, len(order), step):
            firsts, begins, ends = self._spans[order[start : start + step]].T
            pasts = self._all.between(np.maximum(firsts, begins - self._history), begins)
            is_target = self._is_target[places := ranges(begins, ends)]
            cuts = cuts_for(is_target)[cuts_for(ends - begins)]
            targets = Histories.plain(self._all.keys[places[is_target]], cuts)
            yield Batch(pasts, targets, np.random.default_rng([*seed, start]))
