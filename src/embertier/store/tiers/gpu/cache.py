"""The rows that are on the GPU: how they are found, come, become dirty and go."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embertier.errors import StateError
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.gpu import layout
from embertier.kernels.gpu.probe import probe
from embertier.kernels.layout import DIRTY, MAX_COLUMNS, MAX_COUNT, Array
from embertier.store.system.locks import SharedLock
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import GPU, Change, Column
from embertier.store.tiers.gpu.arena import Arena
from embertier.store.tiers.gpu.device import Device
from embertier.store.tiers.gpu.misses import Missed
from embertier.store.tiers.gpu.regions import Region
from embertier.store.tiers.gpu.requests import Request
from embertier.store.tiers.ram import RamTier
from embertier.store.tiers.tier import ENTRIES, Entries, Stored

_FLUSH_BYTES, _FEW_KEYS = 16 << 20, 1024
_HEAD = layout.HEADER_BYTES // 4


class _Cached(NamedTuple):
    """Those among some keys that have a row here."""

    places: Array
    numbers: Tensor  # of their slots in the column's region


class GpuCache:
    """A call has it to itself for a *turn*. Callers hold the catalog's `reading` or `writing`."""

    def __init__(self, budget_bytes: int, device: Any, ram: RamTier) -> None:
        self.device, self.ram, self._latch = Device(device), ram, SharedLock()
        with self.device.turn():
            self.arena = Arena(self.device, budget_bytes)
        self.was_missed = False  # by a caller, and not by look-ahead, since this was last cleared
        self._census: tuple[int, Array] = -1, np.empty(0)

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._latch.exclusive(), self.device.turn():
            if self.arena.is_broken:
                raise StateError("the GPU failed while rows were moved; open the store again")
            yield

    def close(self) -> None:
        with self._latch.exclusive(), self.device.turn():
            self.device.get(self.arena.words[:1])  # no stream may still be using the memory
            self.arena.release()

    def lend(self, size_bytes: int) -> Tensor | None:
        with self.turn():
            return self.arena.lend(size_bytes)

    def missed(
        self, columns: Sequence[Column], listed: Tensor, count: int, uses: Array | None = None
    ) -> Missed | None:
        """From a probe's list, for which this waits unless it is empty."""
        return Missed(columns, self.device.get(listed[:count]), uses) if count else None

    def count(self, columns: Sequence[Column], sizes: Sequence[int], missed: Missed | None) -> None:
        """Credit the hits of a call's parts, and read what they missed."""
        for column, size in zip(columns, sizes, strict=True):
            column.hits[GPU] += size
            self.arena.note(column, size)
        if missed:
            for column, _, uses in missed.by_column():
                column.hits[GPU] -= int(uses.sum())
            self.was_missed = True
            missed.read(self.device, self.ram, counts=True)

    def sources(self, missed: Missed | None, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The arena and the staged rows, at which this points the slots that were missed."""
        return self.arena.words, missed.send(self.device, slots) if missed else self.arena.words

    def offer(self, missed: Missed | None, steps: int | None = None) -> None:
        """Admit rows that were sent, on the tier's own stream. Nothing has come since their probe.

        With `steps`, they come in whatever they displace, unless they would wipe out the hot set.
        """
        if missed:
            steps = steps if self.arena.may_hold(missed.staged.nbytes) else None
            with self.device.aside(self.device.mark()), self.turn():
                self.device.borrow(missed.staged)
                with self._sparing_memory():
                    for region, candidates in missed.candidates(self.arena).items():
                        self.arena.admit(region, missed.staged, candidates, steps)

    @contextmanager
    def _sparing_memory(self) -> Iterator[None]:
        """Rows that the device has no memory to take in are left to the host."""
        try:
            yield
        except torch.OutOfMemoryError:
            if self.arena.is_broken:
                raise

    def _cached(self, column: Column, keys: Array) -> _Cached | None:
        if not (region := self.arena.region_of.get(column)) or not len(keys):
            return None
        slots, _ = probe(self.arena.index, Request(self.device, [column], [keys]).asked, False, -1)
        if not len(places := np.flatnonzero(names := self.device.get(slots))):
            return None
        return _Cached(places, self.device.put((names[places] - region.first) // region.stride))

    def has(self, column: Column, keys: Array) -> Array:
        has = np.zeros(len(keys), bool)
        with self.turn():
            if cached := self._cached(column, keys):
                has[cached.places] = True
        return has

    def may_hold(self, column: Column) -> bool:
        return column in self.arena.region_of

    def holds_all(self, column: Column) -> bool:
        """Only the device knows."""
        return False

    def held(self, column: Column) -> tuple[int, int]:
        with self.turn():
            if not (region := self.arena.region_of.get(column)):
                return 0, 0
            if self._census[0] != self.arena.changes:
                counts = self.arena.words.new_zeros(MAX_COLUMNS + 1, dtype=torch.int64)
                for headers in self._headers(ENTRIES << 3):
                    counts += (headers[:, layout.TAG] & MAX_COLUMNS).bincount(minlength=len(counts))
                self._census = self.arena.changes, self.device.get(counts)
            return (rows := int(self._census[1][column.number])), rows * region.cost

    def entries(self) -> Iterator[Entries]:
        pieces = self._headers(ENTRIES)
        while not self.arena.is_broken:
            with self.turn():
                if (headers := next(pieces, None)) is None:
                    return
                words = self.device.get(headers.contiguous())
            words = words[words[:, layout.TAG] & MAX_COLUMNS != 0]
            keys, uses = words.view(np.int64)[:, 0], words[:, layout.USES].clip(max=MAX_COUNT)
            yield Entries(words[:, layout.TAG] & MAX_COLUMNS, keys, uses)

    def _headers(self, step: int) -> Iterator[Tensor]:
        for region in list(self.arena.regions):
            for start in range(0, region.used, step):
                yield self.arena.slots(region)[start : start + step, :_HEAD]

    def read(self, column: Column, keys: Array, workers: Workers) -> Stored:
        stored = self.ram.read(column, keys, workers)
        with self.turn():
            region = self.arena.region_of.get(column)
            if region and region.is_dirty and (cached := self._cached(column, keys)):
                rows = self.arena.slots(region)[cached.numbers, _HEAD : _HEAD + column.width // 4]
                stored.rows[cached.places] = self.device.get(rows).view(np.uint8)
        return stored

    def apply(self, change: Change) -> None:
        """Bring the cached copies in line with a write to the host."""
        column = change.column
        if not change.is_news or change.is_uncached or change.added == len(change.keys):
            return
        if change.rows is not None:
            with suppress(Exception), self.turn():  # else the stale rows go
                if cached := self._cached(column, change.keys):
                    rows = change.rows[change.picks[cached.places]].view(np.int32)
                    self._write(column, cached.numbers, self.device.put(rows), dirty=False)
                return
        self.forget(column, change.keys)

    @contextmanager
    def _or_broken(self) -> Iterator[None]:
        """If rows that are out of date cannot be dropped, no row may be read from here any more."""
        try:
            yield
        except BaseException:
            self.arena.is_broken = True
            raise

    def overwrite(self, column: Column, keys: Array, rows: Tensor) -> bool:
        """Replace rows with stored bytes that are on the device, if it holds them all.

        They are dirty until `dirty_rows` hands them to the host, and may fill half of their region.
        """
        with self.turn():
            distinct, region = Distinct(keys), self.arena.region_of.get(column)
            if not region or 2 * (region.overwritten + len(distinct.keys)) > region.capacity:
                return False
            cached = self._cached(column, distinct.keys)
            if not cached or len(cached.places) < len(distinct.keys):
                return False
            words = rows.view(torch.int32)[self.device.put(distinct.last)]
            region.is_dirty, region.overwritten = True, region.overwritten + len(words)
            self._write(column, cached.numbers, words, dirty=True)
            return True

    def _write(self, column: Column, numbers: Tensor, words: Tensor, dirty: bool) -> None:
        """In one operation, which changes all of them or none."""
        tail = self.arena.slots(self.arena.region_of[column])[:, layout.TAG :]
        tags = tail[numbers, :1] & ~layout.DIRTY | layout.DIRTY * dirty
        tail[:, : 1 + words.shape[1]].index_copy_(0, numbers, torch.cat([tags, words], 1))

    def forget(self, column: Column, keys: Array | None, spare: int = 0) -> None:
        """With `spare`, the rows are not out of date yet, so a failure does no harm."""
        with nullcontext() if spare else self._or_broken():
            try:
                self._forget(column, keys, spare)
            except Exception:
                if keys is None or spare:
                    raise
                for start in range(0, len(keys), _FEW_KEYS):  # with little memory
                    self._forget(column, keys[start : start + _FEW_KEYS], spare)

    def _forget(self, column: Column, keys: Array | None, spare: int) -> None:
        with self.turn():
            if not (region := self.arena.region_of.get(column)):
                return
            if keys is None:
                for numbers in self.arena.scan(region, lambda t: t & MAX_COLUMNS == column.number):
                    self.arena.drop(region, numbers)
                self.arena.region_of.pop(column).columns.remove(column)
            elif cached := self._cached(column, Distinct(keys).keys):
                numbers = cached.numbers
                if spare & DIRTY and region.is_dirty:
                    numbers = numbers[~_is_dirty(self.arena.slots(region)[numbers, layout.TAG])]
                self.arena.drop(region, numbers)

    @property
    def is_dirty(self) -> bool:
        return any(region.is_dirty for region in self.arena.regions)

    @property
    def crowded(self) -> list[Region]:
        """The regions whose dirty rows should go to the host, to make way for others."""
        regions = self.arena.regions
        return list(regions) if self.arena.blocked else [r for r in regions if r.is_crowded]

    def unblock(self) -> None:
        """Once the crowded regions are clean, divide the arena as they kept it from being."""
        with self.turn(), self._sparing_memory():
            if (region := self.arena.blocked) in self.arena.regions and region:
                self.arena.make_room(region, region.room + 1)
            self.arena.blocked = None

    def forget_dirty(self) -> None:
        with self._or_broken(), self.turn():
            for region in filter(_may_be_dirty, self.arena.regions):
                for numbers in self.arena.scan(region, _is_dirty):
                    self.arena.drop(region, numbers)
                _note_clean(region)

    def dirty_rows(self, regions: Sequence[Region] | None = None) -> Iterator[list[Change]]:
        """The caller holds `writing`, and applies each list to the host before it asks for more.

        Until then those rows stay dirty, so they keep their slots.
        """
        for region in filter(
            _may_be_dirty, list(self.arena.regions if regions is None else regions)
        ):
            found, step = self.arena.scan(region, _is_dirty), _FLUSH_BYTES // region.stride
            while True:
                with self.turn():
                    if (dirty := next(found, None)) is None:
                        break
                for numbers in dirty.split(step):
                    with self.turn():
                        words = self.device.get(self.arena.slots(region)[numbers])
                        columns = {column.number: column for column in region.columns}
                    yield _changes(columns, words)
                    with self.turn():
                        tags = self.arena.slots(region)[:, layout.TAG]
                        tags[numbers] &= ~layout.DIRTY
            _note_clean(region)


def _is_dirty(tags: Tensor) -> Tensor:
    return tags & layout.DIRTY != 0


def _may_be_dirty(region: Region) -> bool:
    return region.is_dirty


def _note_clean(region: Region) -> None:
    region.is_dirty, region.offered, region.overwritten = False, 0, 0


def _changes(columns: Mapping[int, Column], words: Array) -> list[Change]:
    """From whole slots."""
    changes, numbers = [], words[:, layout.TAG] & MAX_COLUMNS
    for number in np.unique(numbers).tolist():
        column, picks = columns[number], np.flatnonzero(numbers == number)
        rows = words[picks, _HEAD : _HEAD + column.width // 4].view(np.uint8)
        keys = words.view(np.int64)[picks, 0]
        changes.append(Change(column, keys, rows, np.arange(len(keys)), 0, is_news=False))
    return changes
