"""A training batch's rows in RAM, which kernels pool from and update in place."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from embertier.kernels.cpu import optimize
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import ABSENT, Array
from embertier.store.files.segment import row_addresses
from embertier.store.tiers.column import RAM, Change, Column
from embertier.store.tiers.ram_cache import Misses, RamCache
from embertier.store.tiers.tier import Claimed, PreparedStep, RowUpdate

T = TypeVar("T")
_GRAIN_KEYS = 4096


class Addresses:
    """Where the rows of a batch's distinct keys are: in the cache, in a buffer, or ABSENT.

    The caller may point the absent ones at rows of its own, and then calls `use` once.
    """

    def __init__(
        self, ram: RamCache, columns: Sequence[Column], batch: Distinct, flags: int
    ) -> None:
        self._ram, self._keys = ram, batch.keys
        self._parts = list(zip(columns, batch.spans, strict=True))
        self._flags = ram.slots.allowed(flags, columns[0].width, len(batch.keys))
        self._missed: list[Misses] = []
        self.addresses, claimed = places = np.empty((2, len(batch.keys)), np.int64)
        marks = self._flags if ram.slots.overflowed else 0  # until then, nothing is evicted
        with ram.latch.exclusive() if marks else ram.latch.shared():
            lacking = []
            for column, span in self._parts:
                threads = ram.workers.wake_in_model(span.stop - span.start, _GRAIN_KEYS)
                keys = batch.keys[span]
                lacking.append(ram.slots.use(column.number, keys, marks, places[:, span], threads))
            self._changes, self.claimed = ram.changes, Claimed(claimed, ram.slots.era, columns)
        for (column, span), size, lacks in zip(self._parts, batch.sizes, lacking, strict=True):
            if lacks:
                sources, uses = self.addresses[span], batch.repeats[span]
                self._missed.append(Misses(ram, column, batch.keys[span], sources, uses))
                self._missed[-1].count(sources, uses)
            else:
                column.hits[RAM] += size
        self.were_all_cached = not self._missed

    def use(self, work: Callable[[Array], T]) -> T:
        """Work on the addresses while they are safe, and then offer the cache what it missed."""
        ram = self._ram
        with ram.latch.shared():
            evicted = self._changes != ram.changes and [self._follow(*part) for part in self._parts]
            result = work(self.addresses)
        del evicted
        for misses in self._missed:
            misses.admit(self._flags)
        return result

    def _follow(self, column: Column, span: slice) -> Array:
        """Find the hits again. Gives the buffer that holds those which were evicted."""
        slots, keys, addresses = self._ram.slots, self._keys[span], self.addresses[span]
        hits = np.flatnonzero(slots.contains(addresses))
        addresses[hits] = slots.addresses(slots.words(column.number, keys[hits]))
        evicted = hits[addresses[hits] == ABSENT]
        rows = column.disk.read(keys[evicted], self._ram.workers)[0]
        addresses[evicted] = row_addresses(rows)
        return rows


def _claim(ram: RamCache, column: Column, keys: Array, known: Claimed | None = None) -> Array:
    """The address of each cached row, or 0. They are dirty now, so none can be evicted."""
    holds = known and known.era == ram.slots.era and known.columns[0] is column
    addresses = known.addresses if known and holds else np.zeros_like(keys)
    if len(fresh := ram.slots.claim(column.number, keys, addresses)):
        ram.note_dirty(column, fresh)
    return addresses


def _run(ram: RamCache, updates: Sequence[RowUpdate], places: Sequence[Array]) -> None:
    by_dtype = defaultdict(list)
    for (column, gradients, rule), addresses in zip(updates, places, strict=True):
        arrays = addresses.ctypes.data, gradients.keys.ctypes.data, *gradients.addresses()
        by_dtype[column.dtype].append((len(addresses), *arrays, *rule))
    for dtype, jobs in by_dtype.items():
        size = int(sum(job[0] for job in jobs))
        threads = ram.workers.wake_in_model(size, _GRAIN_KEYS)
        optimize.step[dtype](threads, 0, size, np.array(jobs, optimize.JOB))


def prepare_step(ram: RamCache, updates: Sequence[RowUpdate]) -> PreparedStep:
    updates = [RowUpdate(column, gradients.on_host(), rule) for column, gradients, rule in updates]
    claimed = [_claim(ram, column, rows.keys, rows.claimed) for column, rows, _ in updates]
    lacking, copies, changes = [], [], []
    for update, addresses in zip(updates, claimed, strict=True):
        if np.count_nonzero(addresses) < len(addresses):
            places, copy = np.flatnonzero(addresses == 0), np.zeros_like(addresses)
            keys = update.gradients.keys[places]
            rows, found, _ = ram.read(update.column, keys, ram.workers)
            copy[places[found]] = row_addresses(rows)[found]
            changes.append(Change(update.column, keys[found], rows, np.flatnonzero(found), 0))
            lacking.append(update)
            copies.append(copy)
    _run(ram, lacking, copies)
    era = ram.slots.era

    def run() -> None:
        if era != ram.slots.era:  # the writing of the others has moved rows
            for (column, gradients, _), addresses in zip(updates, claimed, strict=True):
                cached = np.flatnonzero(addresses)
                addresses[cached] = _claim(ram, column, gradients.keys[cached])
        _run(ram, updates, claimed)

    return PreparedStep(changes, run)
