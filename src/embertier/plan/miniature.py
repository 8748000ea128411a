"""Predicting a cache by running its real policy, with no rows, on a small copy of it.

The copy has a share of the room, and sees all uses of the same share of the keys. Its misses are
scaled up, and not its hits, which would swing with the few hottest keys that it happens to get.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import MISS, Array
from embertier.plan.census import sampled
from embertier.store.options import MIN_BUDGET_BYTES
from embertier.store.tiers.sizing import cost_of, rows_in
from embertier.store.tiers.slots import SlotMap

_COLUMN, _NO_ROWS = 1, np.empty((0, 0), np.uint8)
_CALL_SHARE = 1 / 8  # batches go in together while they have fewer keys than so much of the room


class Uses(NamedTuple):
    """Keys in order of use."""

    hashes: Array
    batches: Array
    tables: Array
    is_last: Array  # of its key in its batch

    def share(self, rate: float) -> "Uses":
        places = sampled(self.hashes, rate) if rate < 1 else slice(None)
        return Uses(*(field[places] for field in self))


class Miniature:
    def __init__(self, budget_bytes: int, width: int, most_rows: int, tables: int) -> None:
        small = min(budget_bytes, max(most_rows * cost_of(width), MIN_BUDGET_BYTES))
        self.capacity, self._rows = rows_in(budget_bytes, width), rows_in(small, width)
        self.rate = self._rows / self.capacity
        self._slots = SlotMap(small, holds_rows=False)
        self._slots.add_column(_COLUMN, width)
        self._counts = np.zeros((2, tables))
        self._admitted = np.empty((2, 0), np.int64)  # the keys that are held, and their tables

    @property
    def overflowed(self) -> bool:
        return self._slots.overflowed

    def run(self, uses: Uses, batches: int, batch_keys: float) -> None:
        """`uses` are this cache's share of some batches, whose mean size is `batch_keys`."""
        slots, expected = self._slots, max(self.rate * batch_keys, 1e-9)
        together = int(min(max(_CALL_SHARE * self._rows / expected, 1), batches))
        together = 1 if self.rate == 1 and batch_keys >= 256 else together
        firsts = np.arange(0, batches + together, together).clip(max=batches)
        cuts = np.searchsorted(uses.batches, firsts).tolist()
        missed = np.zeros(len(uses.hashes), bool)
        places = np.empty((2, len(uses.hashes)), np.int64)
        for (start, stop), size in zip(pairwise(cuts), np.diff(firsts).tolist(), strict=True):
            keys, before = uses.hashes[start:stop], slots.hits
            lacking = slots.use(_COLUMN, keys, 0, places[:, start:stop])
            slots.hits = before + max(round(expected * size) - lacking, 0)  # which ages the counts
            if not lacking:
                continue
            misses = start + np.flatnonzero(places[0, start:stop] == MISS)
            distinct = Distinct(uses.hashes[misses])
            slots.admit(_COLUMN, distinct.keys, distinct.repeats, _NO_ROWS, 0)
            missed[misses] = together == 1 or self._before_admission(distinct, uses.batches[misses])
        tables, offered = len(self._counts[0]), np.flatnonzero(missed & uses.is_last)
        self._counts[0] += np.bincount(uses.tables[missed], minlength=tables)
        self._counts[1] += np.bincount(uses.tables[offered], minlength=tables)
        if tables > 1:
            known = np.hstack([self._admitted, [uses.hashes[offered], uses.tables[offered]]])
            known = known[:, slots.words(_COLUMN, known[0]) != 0]
            self._admitted = known[:, Distinct(known[0].copy()).last]

    def _before_admission(self, distinct: Distinct, batches: Array) -> Array:
        """Of missed uses from several batches, those that would also miss one batch at a time."""
        kept, early = self._slots.words(_COLUMN, distinct.keys) != 0, np.zeros(len(batches), bool)
        for _ in range(1 + self.overflowed):  # a full cache turns most keys away once
            firsts = np.full(len(kept), np.iinfo(np.int64).max)
            np.minimum.at(firsts, distinct.inverse[~early], batches[~early].astype(np.int64))
            early |= batches == firsts[distinct.inverse]
        return np.asarray(early | ~kept[distinct.inverse])

    def totals(self) -> Array:
        """By table, for the whole cache: the missed uses, the keys fetched, and the rows held."""
        held = np.bincount(self._admitted[1], minlength=len(self._counts[0]))
        held = held if len(held) > 1 else np.array([self._slots.entries])
        return np.asarray(np.vstack([self._counts, held]) / self.rate)
