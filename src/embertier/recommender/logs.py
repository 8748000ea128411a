"""A sorted log as histories, for some of its users at a time."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embertier.api.keys import as_keys
from embertier.formats.ids import are_text, exact_integer
from embertier.formats.sorting import Sorted
from embertier.kernels.layout import Array
from embertier.recommender.histories import Histories, cuts_for
from embertier.recommender.scores import Cases
from embertier.recommender.seen import Seen
from embertier.store.tiers.pieces import spans

PIECE_EVENTS = 1 << 15


def key_type(ids: Array) -> str:
    return "str" if are_text(ids) else "int"


def keys_for(ids: Any, table_type: str | None = None) -> Array:
    """Where a table has integers, text that is none gets a key which the table will not have."""
    keys = as_keys(ids, "str").flat
    if table_type == "int" and len(ids) and isinstance(ids[0], str):
        for i, number in enumerate(map(exact_integer, ids)):
            if number is not None and -(2**63) <= number < 2**64:
                keys.view(np.uint64)[i] = number % 2**64
    return keys


class Piece(NamedTuple):
    numbers: Array  # of its users in the log
    users: Array  # their keys
    stored: Histories  # what a model has from before the log
    logged: Histories

    def every(self, step: int) -> Array:
        """Its share of an even sample of the log's users."""
        return np.asarray(self.numbers % step == 0)

    def last_items(self, chosen: Array) -> Cases:
        logged = self.logged.of(np.flatnonzero(chosen & (self.logged.lengths > 1)))
        ends = logged.lengths - 1
        return Cases(logged.cut(0, ends), logged.cut(ends, logged.lengths))

    def later_events(self, chosen: Array) -> Cases:
        return Cases(self.stored, self.logged).of(
            np.flatnonzero(chosen & (self.stored.lengths > 0))
        )


class Log:
    def __init__(
        self, rows: Sorted, has_baskets: bool = True, key_types: Any = (None, None)
    ) -> None:
        self.rows, self._has_baskets = rows, has_baskets
        self.user_keys, self.item_keys = map(keys_for, (rows.users, rows.items), key_types)

    def step_for(self, most_users: int) -> int:
        return (len(self.user_keys) - 1) // most_users + 1

    def pieces(self, seen: Seen | None = None) -> Iterator[Piece]:
        """Each has a bounded number of events, with those that `seen` has of its users."""
        rows, cuts = self.rows, self.rows.cuts
        sizes = cuts + cuts_for(seen.lengths(self.user_keys)) if seen else cuts
        for first, last in spans(sizes, PIECE_EVENTS):
            users, span = self.user_keys[first:last], slice(cuts[first], cuts[last])
            stored = seen.of(users) if seen else Histories.nothing(len(users))
            keys, inner = self.item_keys[rows.taken[span]], cuts[first : last + 1] - cuts[first]
            ties = rows.ties[span] & self._has_baskets
            logged = Histories.timed(keys, ties, inner, stored.lengths == 0)
            yield Piece(np.arange(first, last), users, stored, logged)

    def checksum(self) -> int:
        """Of each user's items in order, and of any baskets."""
        total = zlib.crc32(self.rows.ties.data, zlib.crc32(self.user_keys.data)) * self._has_baskets
        for start in range(0, len(self.rows.taken), PIECE_EVENTS):
            total = zlib.crc32(self.item_keys[self.rows.taken[start:][:PIECE_EVENTS]].data, total)
        return zlib.crc32(self.rows.cuts.data, total)
