"""The write path: into the RAM tier while there is room, and on to spill segments."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from embertier.errors import StorageError
from embertier.kernels.cpu import hashing, records, update
from embertier.kernels.layout import ABSENT, DIRTY, PINNED, SLOT_MASK, Array
from embertier.store.catalog import Catalog
from embertier.store.files.listings import Run
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import empty_batch, row_addresses, write_run
from embertier.store.tiers.column import Change, Column
from embertier.store.tiers.merges import waits_for_deletions
from embertier.store.tiers.sizing import cost_of
from embertier.store.tiers.slots import Demand

# So much of a full cache may wait to be written. In training, the dirty rows are the hot ones.
_DIRTY_SHARE, _TRAINING_DIRTY_SHARE = 0.25, 0.6
_BYPASS_SHARE = 8  # a batch above an eighth of the cache evicts nothing: it goes straight to disk
_KEY_LIST_SHARE, _KEY_LIST_BYTES = 20, 4 << 20  # bound the lists of dirty keys


def _dirty_bytes(column: Column) -> int:
    return len(column.dirty) * cost_of(column.width)


class Writer:
    """The caller is inside the engine's `writing`. A call that fails changes no row."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._ram, self._slots = catalog.ram, catalog.ram.slots
        self._dirty_share = _DIRTY_SHARE

    def apply(self, changes: Sequence[Change], spill: bool = True) -> None:
        """Make changes visible at one moment. Without `spill`, dirty rows stay so."""
        self._apply(changes, spill)
        shrunk = (change.column for change in changes if change.rows is None and spill)
        if columns := list(filter(waits_for_deletions, shrunk)):
            with suppress(StorageError):  # the changes are made, and this only frees space
                self.spill(columns)

    def _apply(self, changes: Sequence[Change], spill: bool) -> None:
        growth = [self._growth(change) for change in changes]
        if not any(len(change.keys) for change in changes):
            return
        if spill:
            self._bound_key_lists()
        size = sum(len(change.keys) * cost_of(change.column.width) for change in changes)
        small = size <= self._slots.arena_bytes // _BYPASS_SHARE
        if self._apply_cached(changes, growth, evict=small and self._excess(size) <= 0):
            return
        if small and spill and self._ram.dirty_rows:
            self._relieve(size)
            if self._apply_cached(changes, growth, evict=True):
                return
        self._apply_direct(changes, growth)

    def make_way(self) -> None:
        """Spill what must go before a training step claims more rows."""
        self._dirty_share = _TRAINING_DIRTY_SHARE
        if (gpu := self._catalog.gpu) and gpu.was_missed:  # look-ahead sees to its own misses
            gpu.was_missed = False
            self.relieve_gpu()
        self._bound_key_lists()
        if self._slots.overflowed and self._excess(0) > 0:
            self._relieve(0)

    def spill(self, columns: Iterable[Column]) -> None:
        """Write the dirty rows in RAM to spill runs. Lookups go on meanwhile."""
        for column in columns:
            if column.dirty:
                self._spill(column)
        self._ram.dirty_rows = sum(len(column.dirty) for column in self._catalog.columns())
        self._ram.dirty_bytes = sum(map(_dirty_bytes, self._catalog.columns()))
        self._catalog.sweep()

    def write_back(self) -> None:
        """Bring the GPU's dirty rows to the host."""
        for changes in self._catalog.gpu.dirty_rows() if self._catalog.gpu else ():
            self.apply(changes)

    def relieve_gpu(self) -> None:
        """Bring those to the host that keep other rows from coming in."""
        if (gpu := self._catalog.gpu) and (regions := gpu.crowded):
            for changes in gpu.dirty_rows(regions):
                self.apply(changes)
            gpu.unblock()

    def flush(self, columns: Iterable[Column]) -> None:
        """Bring the spills up to date with the dirty rows of every tier."""
        self.write_back()
        self.spill(columns)

    def _excess(self, size: int) -> float:
        return self._ram.dirty_bytes + size - self._dirty_share * self._slots.arena_bytes

    def _relieve(self, size: int) -> None:
        """Spill the fullest columns only, which makes few files and large ones."""
        chosen, excess = [], self._excess(size)
        for column in sorted(self._catalog.columns(), key=_dirty_bytes, reverse=True):
            chosen.append(column)
            if (excess := excess - _dirty_bytes(column)) <= 0:
                break
        self.spill(chosen)

    def _bound_key_lists(self) -> None:
        if 8 * self._ram.dirty_rows > self._slots.arena_bytes // _KEY_LIST_SHARE + _KEY_LIST_BYTES:
            self.spill(self._catalog.columns())

    def _growth(self, change: Change) -> int:
        """How the count of rows will change. A deletion is cut down to the keys that exist."""
        if change.added is not None:
            return change.added
        exist = self._ram.exist(change.column, change.keys)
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
            demand = partial(self._demand, changes)
            if not (self._slots.make_room(demand) if evict else self._slots.has_room(demand())):
                return False
            for change, added in zip(changes, growth, strict=True):
                column = change.column
                pin = PINNED if column.placement.whole == "ram" else 0
                self._ram.note_dirty(column, change.keys[self._put(change, added, DIRTY | pin)])
            self._tell_gpu(changes)
        return True

    def _apply_direct(self, changes: Sequence[Change], growth: Sequence[int]) -> None:
        try:
            spills = {change.column: change.column.spills for change in changes}
            for change in changes:
                spills[change.column] += self._run(change.column, self._records(change))
            disks = {column: self._view(column, runs) for column, runs in spills.items()}
            with self._catalog.reading.exclusive():
                for change, added in zip(changes, growth, strict=True):
                    column = change.column
                    column.spills, column.disk = spills[column], disks[column]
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
            self._slots.bury(column.number, keys, fresh)
        else:
            self._slots.forget(column.number, keys)
        column.count += added
        if change.is_news and len(keys):
            self._catalog.touch(column, keys)
        elif len(keys):
            self._catalog.tell_watches(column, keys)
        return fresh

    def _tell_gpu(self, changes: Sequence[Change]) -> None:
        """Last, so that the host's state is whole even if the device fails."""
        for change in changes:
            if self._catalog.gpu and change.column.placement.gpu:
                self._catalog.gpu.apply(change)

    def _run(self, column: Column, batches: Iterable[Array]) -> tuple[Run, ...]:
        """Write a run, if there are any records."""
        run = write_run(self._catalog.folder, column.width, batches)
        return (run,) if run else ()

    def _view(self, column: Column, spills: tuple[Run, ...]) -> RunSet:
        return RunSet(self._catalog.folder, column.width, column.state.runs + spills)

    def _records(self, change: Change) -> Iterator[Array]:
        hashes = change.keys.copy()
        hashing.to_hashes(hashes)
        order = np.argsort(hashes)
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
            with self._ram.latch.shared():  # a reader's admission may move rows
                words = self._slots.words(column.number, piece)
                dirty = new & (words & DIRTY != 0)
                sources = self._slots.addresses(words[dirty])
                records.fill(piece[dirty], sources, self._catalog.next_commit, out)
            yield out[: len(sources)]

    def _spill(self, column: Column) -> None:
        keys = column.take_dirty()
        try:
            hashing.to_hashes(keys)  # sorted in place, since the list can be a share of the budget
            keys.sort()
            hashing.to_keys(keys)
            spills = column.spills + self._run(column, self._dirty_records(column, keys))
            disk = self._view(column, spills)
            with self._ram.latch.exclusive():
                column.spills, column.disk = spills, disk
                self._ram.changes += 1
                self._slots.clean(column.number, keys, keep=column.placement.ram)
        except BaseException:
            column.dirty.frombytes(keys.tobytes())
            raise
