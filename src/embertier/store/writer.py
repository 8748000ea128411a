"""The write path: into the RAM tier while there is room, and on to spill segments."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from embertier.kernels.cpu import hashing, records, update
from embertier.kernels.layout import ABSENT, DIRTY, GONE, PINNED, SLOT_MASK, SLOT_UNIT, Array
from embertier.store.catalog import Catalog
from embertier.store.column import Change, Column
from embertier.store.disk import Disk
from embertier.store.manifest import Run
from embertier.store.segment import empty_batch, row_addresses, write_run
from embertier.store.slots import Demand, cost_of

_DIRTY_SHARE = 4  # of a full cache, at most a quarter waits to be written
_BYPASS_SHARE = 8  # a batch above an eighth of the cache evicts nothing: it goes straight to disk
_KEY_LIST_SHARE, _KEY_LIST_BYTES = 20, 4 << 20  # bound the lists of dirty keys


class Writer:
    """The caller is inside the engine's `writing`. A call that fails changes no row."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._host, self._slots = catalog.host, catalog.host.slots
        self._dirty_rows = self._dirty_bytes = 0  # upper bounds

    def apply(self, changes: Sequence[Change]) -> None:
        """Make changes to several columns visible at one moment."""
        growth = [self._growth(change) for change in changes]
        if not any(len(change.keys) for change in changes):
            return
        arena = self._slots.arena_bytes
        if 8 * self._dirty_rows > arena // _KEY_LIST_SHARE + _KEY_LIST_BYTES:
            self.spill()
        size = sum(len(change.keys) * cost_of(change.column.width) for change in changes)
        small = size <= arena // _BYPASS_SHARE
        crowded = self._dirty_bytes + size > arena // _DIRTY_SHARE
        if self._apply_cached(changes, growth, evict=small and not crowded):
            return
        if small and self._dirty_rows:
            self.spill()
            if self._apply_cached(changes, growth, evict=True):
                return
        self._apply_direct(changes, growth)

    def spill(self) -> None:
        """Write every dirty row in RAM to a spill run. Lookups go on meanwhile."""
        for column in self._catalog.columns():
            if column.dirty:
                self._spill(column)
        self._dirty_rows = self._dirty_bytes = 0
        self._catalog.sweep()

    def flush(self) -> None:
        """Bring the spills up to date with the dirty rows of every tier."""
        for change in self._catalog.gpu.dirty_rows() if self._catalog.gpu else ():
            self.apply([change])
        self.spill()

    def _growth(self, change: Change) -> int:
        """How the count of rows will change. A deletion is cut down to the keys that exist."""
        exist = self._host.exist(change.column, change.keys)
        if change.rows is None:
            change.keys = change.keys[exist]
            return -len(change.keys)
        return len(exist) - int(np.count_nonzero(exist))

    def _demand(self, changes: Sequence[Change]) -> Demand:
        demand: Counter[int] = Counter()
        for change in changes:
            words = self._slots.words(change.column.number, change.keys)
            if change.rows is None:
                demand[0] += int(np.count_nonzero(words == 0))
            else:
                demand[change.column.stride] += int(np.count_nonzero(words & SLOT_MASK == 0))
        return demand

    def _apply_cached(self, changes: Sequence[Change], growth: Sequence[int], evict: bool) -> bool:
        with self._catalog.reading.exclusive():
            if evict:
                if not self._slots.make_room(lambda: self._demand(changes)):
                    return False
            elif not self._slots.has_room(self._demand(changes)):
                return False
            for change, added in zip(changes, growth, strict=True):
                column = change.column
                pin = PINNED if column.placement.whole == "ram" else 0
                fresh = change.keys[self._put(change, added, DIRTY | pin)]
                column.dirty.frombytes(fresh.tobytes())
                self._dirty_rows += len(fresh)
                self._dirty_bytes += len(fresh) * cost_of(column.width)
            self._tell_gpu(changes)
        return True

    def _apply_direct(self, changes: Sequence[Change], growth: Sequence[int]) -> None:
        try:
            disks = [self._with_run(c.column, self._records(c)) for c in changes]
            with self._catalog.reading.exclusive():
                for change, added, disk in zip(changes, growth, disks, strict=True):
                    change.column.spills, change.column.disk = disk
                    self._put(change, added, 0)
                self._tell_gpu(changes)
        finally:
            self._catalog.sweep()

    def _put(self, change: Change, added: int, flags: int) -> Array:
        """Change the RAM tier, and say which keys have just become dirty."""
        column, keys, state = change.column, change.keys, self._slots.state
        fresh = np.zeros(len(keys), bool)
        if change.rows is not None:
            update.put(state, column.number, keys, change.rows, change.picks, flags, fresh)
        elif flags:
            update.bury(state, column.number, keys, fresh)
        else:
            self._slots.forget(column.number, keys)
        column.count += added
        self._catalog.pending = True
        return fresh

    def _tell_gpu(self, changes: Sequence[Change]) -> None:
        """Last, so that the host's state is whole even if the device fails."""
        for change in changes:
            if self._catalog.gpu and change.column.placement.gpu:
                self._catalog.gpu.apply(change)

    def _with_run(self, column: Column, batches: Iterable[Array]) -> tuple[tuple[Run, ...], Disk]:
        """Write a run, and give the spills and the disk view that include it."""
        run = write_run(self._catalog.folder, column.width, batches)
        spills = (*column.spills, run) if run else column.spills
        return spills, Disk(self._catalog.folder, column.width, column.state.runs + spills)

    def _records(self, change: Change) -> Iterator[Array]:
        ranks = change.keys.copy()
        hashing.to_ranks(ranks)
        order = np.argsort(ranks)
        if change.rows is None:
            sources = np.full(len(order), ABSENT)
        else:
            sources = row_addresses(change.rows)[change.picks]
        out = empty_batch(change.column.width, len(order) + 1)
        for start in range(0, len(order), len(out)):
            piece = order[start : start + len(out)]
            records.fill(change.keys[piece], sources[piece], self._catalog.next_commit, out)
            yield out[: len(piece)]

    def _dirty_records(self, column: Column, keys: Array) -> Iterator[Array]:
        out = empty_batch(column.width, len(keys))
        for start in range(0, len(keys), len(out)):
            piece = keys[start : start + len(out)]
            new = np.append(not start or piece[0] != keys[start - 1], piece[1:] != piece[:-1])
            with self._host.latch.shared():  # a reader's admission may move rows
                words = self._slots.words(column.number, piece)
                dirty = new & (words & DIRTY != 0)
                addresses = self._slots.base + (words & SLOT_MASK) * SLOT_UNIT
                sources = np.where(words & GONE, ABSENT, addresses)[dirty]
                records.fill(piece[dirty], sources, self._catalog.next_commit, out)
            yield out[: len(sources)]

    def _spill(self, column: Column) -> None:
        keys = column.take_dirty()
        try:
            hashing.to_ranks(keys)  # sorted in place, since the list can be a share of the budget
            keys.sort()
            hashing.to_keys(keys)
            spills = self._with_run(column, self._dirty_records(column, keys))
            with self._host.latch.exclusive():
                column.spills, column.disk = spills
                self._host.changes += 1
                self._slots.clean(column.number, keys, keep=column.placement.ram)
        except BaseException:
            column.dirty.frombytes(keys.tobytes())
            raise
