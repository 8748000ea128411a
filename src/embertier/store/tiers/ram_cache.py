"""The rows that are in RAM: how they come, become dirty and go."""

import numpy as np

from embertier.kernels.cpu import gather
from embertier.kernels.layout import ABSENT, FLOAT32, GONE, PINNED, Array
from embertier.store.files.runs import RunSet
from embertier.store.system.locks import SharedLock
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import Column
from embertier.store.tiers.sizing import cost_of
from embertier.store.tiers.slots import SlotMap
from embertier.store.tiers.tier import Stored, Tier

_EXIST_BYTES = 8 << 20


class RamCache:
    """Callers keep writes out for the length of a call, so what is read from below stays true.

    The latch guards the cache itself. It is not held while the disk is read, so one thread's
    misses do not hold up another's hits.
    """

    def __init__(self, budget_bytes: int, threads: int, below: Tier) -> None:
        self.slots = SlotMap(budget_bytes, holds_rows=True)
        self.latch = SharedLock()
        self.workers = Workers(threads)
        self.below = below
        self.changes = 0  # moves on when a reader may have evicted a row
        self.dirty_rows = self.dirty_bytes = 0  # upper bounds

    def read(self, column: Column, keys: Array, workers: Workers) -> Stored:
        """Its callers are about to change or index the rows, so Redis is not given copies."""
        rows = np.empty((len(keys), column.width), np.uint8)
        with self.latch.shared():
            words = self.slots.words(column.number, keys)
            sources = self.slots.addresses(words)
            flat = rows.reshape(-1).view(np.float32)
            places = np.arange(len(keys))
            gather.decode[FLOAT32](0, 0, len(keys), column.raw_job[0], sources, places, flat)
        found = sources != ABSENT
        rows[words == 0], found[words == 0] = column.disk.read(keys[words == 0], workers)
        return Stored(rows, found)

    def exist(self, column: Column, keys: Array) -> Array:
        """Which distinct keys have a row. This neither counts as a use nor admits."""
        with self.latch.shared():
            words = self.slots.words(column.number, keys)
        exist: Array = (words != 0) & (words & GONE == 0)
        uncached, step = np.flatnonzero(words == 0), _EXIST_BYTES // column.width
        for start in range(0, len(uncached), step):
            places = uncached[start : start + step]
            exist[places] = column.disk.read(keys[places], self.workers)[1]
        return exist

    def forget(self, column: Column, keys: Array | None, spare: int = 0) -> None:
        with self.latch.exclusive():
            self.changes += 1
            self.slots.forget(column.number, keys, spare)

    def note_dirty(self, column: Column, fresh: Array) -> None:
        column.dirty.frombytes(fresh.tobytes())
        self.dirty_rows += len(fresh)
        self.dirty_bytes += len(fresh) * cost_of(column.width)

    def want(self, column: Column, keys: Array, flags: int) -> tuple[Array, RunSet]:
        """Flag the cached keys. Gives the places of the others, and where to read them."""
        with self.latch.exclusive():
            self.slots.flag(column.number, keys, add=flags)
            return np.flatnonzero(self.slots.words(column.number, keys) == 0), column.disk

    def set_aside(self, size_bytes: int) -> bool:
        """Keep so much of the budget for others, if enough rows can be evicted."""
        with self.latch.exclusive():
            self.changes += 1
            return self.slots.set_aside(size_bytes)

    def admit(
        self,
        column: Column,
        keys: Array,
        uses: Array,
        rows: Array,
        flags: int,
        source: RunSet | None = None,
    ) -> bool:
        """Offer rows to the cache.

        A caller that let writes in since it read them names their `source`, and gets False if they
        may be out of date.
        """
        if len(keys) and column.placement.ram:
            with self.latch.exclusive():
                if source not in (None, column.disk):
                    return False
                if column.admitting:
                    self.changes += 1
                    flags |= PINNED if column.placement.whole == "ram" else 0
                    self.slots.admit(column.number, keys, uses, rows, flags)
        return True
