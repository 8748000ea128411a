"""The rows that are in RAM: how they come, become dirty and go."""

from collections.abc import Iterator

import numpy as np

from embertier.kernels.cpu import gather
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import ABSENT, FLOAT32, GONE, MISS, PINNED, WAYS, Array
from embertier.store.files.segment import found_addresses
from embertier.store.system.locks import SharedLock
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import DISK, MISSING, RAM, REMOTE, Column
from embertier.store.tiers.sizing import cost_of
from embertier.store.tiers.slots import SlotMap
from embertier.store.tiers.tier import ENTRIES, Entries, Stored, Tier

Uses = Array | None  # if given, the keys are distinct, and key i counts as `uses[i]` requests
_EXIST_BYTES = 8 << 20


class RamCache:
    """Callers keep writes out for the length of a call, so what is read from below stays true.

    The latch guards the cache itself. It is not held while the disk is read, so one thread's
    misses do not hold up another's hits.
    """

    def __init__(self, budget_bytes: int, threads: int, below: Tier) -> None:
        self.slots = SlotMap(budget_bytes)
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

    def has(self, column: Column, keys: Array) -> Array:
        if self.holds_all(column) and not self.slots.overflowed:
            return np.ones(len(keys), bool)
        with self.latch.shared():
            return np.not_equal(self.slots.words(column.number, keys), 0)

    def may_hold(self, column: Column) -> bool:
        return self.held(column)[0] > 0

    def holds_all(self, column: Column) -> bool:
        return self.held(column)[0] >= column.count

    def held(self, column: Column) -> tuple[int, int]:
        return self.slots.held(column.number)

    def entries(self) -> Iterator[Entries]:
        for start in range(0, self.slots.buckets, ENTRIES // WAYS):
            with self.latch.shared():
                entries = Entries(*self.slots.listed(start, start + ENTRIES // WAYS))
            yield entries

    def forget(self, column: Column, keys: Array | None, spare: int = 0) -> None:
        with self.latch.exclusive():
            self.changes += 1
            self.slots.forget(column.number, keys, spare)

    def widen(self, column: Column, width: int) -> int:
        """Give a column's clean rows zeros up to a new width, and say how many no longer fit."""
        with self.latch.exclusive():
            self.changes += 1
            return self.slots.widen(column.number, column.width, width)

    def note_dirty(self, column: Column, fresh: Array) -> None:
        column.dirty.frombytes(fresh.tobytes())
        self.dirty_rows += len(fresh)
        self.dirty_bytes += len(fresh) * cost_of(column.width)

    def set_aside(self, size_bytes: int) -> bool:
        """Keep so much of the budget for others, if enough rows can be evicted."""
        with self.latch.exclusive():
            self.changes += 1
            return self.slots.set_aside(size_bytes)

    def admit(self, column: Column, keys: Array, uses: Array, stored: Stored, flags: int) -> None:
        """Offer the cache those of some distinct keys that were found below."""
        rows, found, _ = stored
        if not found.all():
            keys, uses, rows = keys[found], uses[found], rows[found]
        if len(keys) and column.placement.ram:
            with self.latch.exclusive():
                if column.admitting:
                    self.changes += 1
                    flags |= PINNED if column.placement.whole == "ram" else 0
                    self.slots.admit(column.number, keys, uses, rows, flags)


class Misses:
    """The rows that a probe did not find, read from below. `sources` is pointed at them."""

    def __init__(
        self, ram: RamCache, column: Column, keys: Array, sources: Array, uses: Uses = None
    ) -> None:
        self._ram, self._column = ram, column
        self.places = places = np.flatnonzero(sources == MISS)
        if uses is None:
            distinct = Distinct(keys[places])
            self._keys, self._uses = distinct.keys, distinct.repeats
        else:
            self._keys, self._uses = keys[places], uses[places]
        self._stored = ram.below.read(column, self._keys, ram.workers)
        addresses = found_addresses(self._stored.rows, self._stored.found)
        self.sources = sources[places] = addresses[distinct.inverse] if uses is None else addresses

    def count(self, sources: Array, uses: Uses = None) -> None:
        """Credit each request of the probe, hit or miss, to the tier that answered it."""
        (_, found, remote), absent, hits = self._stored, sources == ABSENT, self._column.hits
        total = len(sources) if uses is None else int(uses.sum())
        missing = int(np.count_nonzero(absent) if uses is None else uses[absent].sum())
        read = int(self._uses[found].sum())
        copied = 0 if remote is None else int(self._uses[remote].sum())
        hits[RAM] += total - missing - read  # no call between load and store, so no lost update
        hits[REMOTE] += copied
        hits[DISK] += read - copied
        hits[MISSING] += missing

    def admit(self, flags: int = 0) -> None:
        self._ram.admit(self._column, self._keys, np.maximum(self._uses, 1), self._stored, flags)
