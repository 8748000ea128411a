"""The rows that are on the GPU, with a copy of their index. The host makes the decisions.

The host keeps the master index in a SlotMap, so admission is the RAM tier's own code. Kernels only
read the device's copy, and changed buckets are sent to it in stream order. Hence no kernel needs
an atomic to be right, and a batch of hits waits for the device once, to learn that it had no miss.
"""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from embertier.errors import BadValueError, StateError
from embertier.kernels import layout
from embertier.kernels.cpu import policy
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import ABSENT, BUCKET_BYTES, DIRTY, MISS, PINNED, WAYS, Array
from embertier.store.system.locks import SharedLock
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import GPU, Change, Column
from embertier.store.tiers.device import Device
from embertier.store.tiers.ram import RamTier
from embertier.store.tiers.sizing import cost_of
from embertier.store.tiers.slots import SlotMap
from embertier.store.tiers.tier import Stored

# isort: split
# After `device`, which explains what to install if these are missing.
import torch
from torch import Tensor

from embertier.kernels.gpu import gather
from embertier.kernels.gpu.copy import copy_rows
from embertier.kernels.gpu.probe import probe

_FLUSH_BYTES = 16 << 20
_NO_ROWS = np.empty((0, 0), np.uint8)
_SMALL_INDEX = 1 << 20  # entries whose hit counts are cheap to fetch before every admission


class GpuCache:
    def __init__(self, budget_bytes: int, device: Any, ram: RamTier) -> None:
        self.device = Device(device)
        self.slots = SlotMap(budget_bytes, holds_rows=False, move=self._move)
        self.latch = SharedLock()
        self.dirty_bytes = 0  # an upper bound
        self.ram = ram
        self._dirty: dict[Column, array[int]] = {}
        self._unfetched_hits = 0
        self._index = self._hits = torch.empty(0)
        self._index_is_stale = True
        self._resizes = 0  # of the index, as far as the device knows
        self._broken = False
        try:
            with self.device.turn():
                self._arena = self.device.floats(self.slots.arena_bytes // 4).view(torch.int32)
        except torch.OutOfMemoryError:
            problem = f"{self.device.where} has not {budget_bytes} bytes free; lower gpu="
            raise BadValueError(problem) from None

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.latch.exclusive(), self.device.turn():
            if self._broken:
                raise StateError("the GPU failed while rows were moved; open the store again")
            yield

    @contextmanager
    def _filling(self, column: Column, keys: Array) -> Iterator[None]:
        """If these rows cannot be stored they leave the cache, since the host has them too."""
        try:
            yield
        except BaseException as error:
            self.slots.forget(column.number, keys)
            self._index_is_stale = True
            if self._broken or not isinstance(error, torch.OutOfMemoryError):
                raise

    def lend(self, size_bytes: int) -> Tensor | None:
        """The last bytes of the budget, which rows keep out of until the next call; up to 3/4."""
        with self.turn():
            if 4 * size_bytes > 3 * self._arena.nbytes:
                return None
            self._index_is_stale = True
            if not self.slots.set_aside(size_bytes):
                return None
            return self._arena.view(torch.uint8)[self._arena.nbytes - size_bytes :]

    def close(self) -> None:
        with self.latch.exclusive(), self.device.turn():
            self.device.get(self._arena[:1])  # no stream may still be using the memory
            self._arena = self._index = self._hits = torch.empty(0)
        self.slots.release()

    def read(self, column: Column, keys: Array, workers: Workers) -> Stored:
        stored = self.ram.read(column, keys, workers)
        dirty, rows = self._dirty_copies(column, keys)
        stored.rows[dirty] = rows
        return stored

    def load(self, column: Column, keys: Array, uses: Array, flags: int) -> None:
        """Offer distinct keys to the cache without a lookup."""
        with self.turn():
            flags = self.slots.allowed(flags, column.width, len(keys))
            if len(lacking := self.slots.want(column.number, keys, flags)):
                rows = Staged(self, column, keys[lacking], np.zeros_like(lacking))
                rows.uses = uses[lacking]
                self._admit(column, rows, flags)

    def apply(self, change: Change) -> None:
        """Bring the cached copies in line with a write to the host."""
        column = change.column
        if change.rows is None:
            self.forget(column, change.keys)
            return
        with self.turn(), self._filling(column, change.keys):
            slots = _slots_in(self.slots.words(column.number, change.keys))
            rows = self.device.put(change.rows[change.picks[slots != MISS]].view(np.int32))
            self._store(column, rows, np.arange(len(rows)), slots[slots != MISS])
            self.slots.flag(column.number, change.keys, clear=DIRTY)

    def overwrite(self, column: Column, keys: Array, rows: Tensor) -> bool:
        """Replace rows with stored bytes that are on the device, if it holds them all.

        They are dirty until `dirty_rows` hands them to the host.
        """
        with self.turn():
            distinct = Distinct(keys)
            words = self.slots.words(column.number, distinct.keys)
            fresh_bytes = np.count_nonzero(words & DIRTY == 0) * cost_of(column.width)
            if not words.all() or self.dirty_bytes + fresh_bytes > self.slots.arena_bytes // 2:
                return False
            self._store(column, rows.view(torch.int32), distinct.last, _slots_in(words))
            self._claim(column, distinct.keys)
            return True

    @property
    def is_crowded(self) -> bool:
        """Whether dirty rows leave too few that may be evicted."""
        return self.slots.overflowed and self.dirty_bytes > self.slots.arena_bytes // 2

    def dirty_rows(self) -> Iterator[Change]:
        """The dirty rows, as changes that the caller applies to the host one by one."""
        for column, parts in list(self._dirty.items()):
            yield from self.dirty_among(column, np.frombuffer(parts, np.int64).copy())
        self._dirty, self.dirty_bytes = {}, 0

    def dirty_among(self, column: Column, keys: Array) -> Iterator[Change]:
        step = _FLUSH_BYTES // column.width
        for start in range(0, len(keys), step):
            piece = Distinct(keys[start : start + step]).keys
            dirty, rows = self._dirty_copies(column, piece)
            if len(rows):
                yield Change(column, piece[dirty], rows, np.arange(len(rows)), 0, is_news=False)

    def _dirty_copies(self, column: Column, keys: Array) -> tuple[Array, Array]:
        """Which keys are dirty here, and their uint8 rows on the host."""
        with self.turn():
            words = self.slots.words(column.number, keys)
            if not (dirty := words & DIRTY != 0).any():
                return dirty, np.empty((0, column.width), np.uint8)
            slots = self.device.put(_slots_in(words[dirty]))
            out = self.device.floats(len(slots), column.width // 4)
            gather.gather(column.raw_job[0], self._arena, self._arena, slots, out)
            return dirty, self.device.get(out).view(np.uint8)

    def forget(self, column: Column, keys: Array | None, spare: int = 0) -> None:
        with self.turn():
            self.slots.forget(column.number, keys, spare)
            self._index_is_stale = True
            if keys is None:
                self._dirty.pop(column, None)

    def forget_dirty(self) -> None:
        for column, parts in self._dirty.items():
            self.forget(column, np.frombuffer(parts, np.int64))
        self._dirty, self.dirty_bytes = {}, 0

    def _claim(self, column: Column, keys: Array) -> Array:
        fresh = self.slots.claim(column.number, keys, slots := np.zeros_like(keys))
        self._dirty.setdefault(column, array("q")).frombytes(fresh.tobytes())
        self.dirty_bytes += len(fresh) * cost_of(column.width)
        return slots

    def _probe(
        self, columns: Sequence[Column], keys: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """Each key's slot, and a count of misses for each column, with one to spare."""
        if self._index_is_stale:
            self._send_index()
        missed = torch.zeros(len(columns) + 1, dtype=torch.int64, device=self.device.where)
        slots = [torch.empty_like(part) for part in keys]
        for i, column in enumerate(columns):
            probe(self._index, self._hits, keys[i], slots[i], missed[i:], column.number)
        return slots, missed

    def _stage(self, column: Column, keys: Tensor, slots: Tensor, missed: int) -> "Staged | None":
        """Bring the missed rows over from the host, and point `slots` at them."""
        hits = len(keys) - missed
        column.hits[GPU] += hits
        self.slots.hits += hits
        self._unfetched_hits += hits
        if not missed:
            return None
        places = (slots == MISS).nonzero()[:, 0]
        distinct, inverse, uses = keys[places].unique(return_inverse=True, return_counts=True)
        rows = Staged(self, column, *self.device.get(torch.stack([distinct, uses])))
        slots[places] = rows.slots[inverse]
        return rows

    def _admit(self, column: Column, rows: "Staged | None", flags: int = 0) -> None:
        if not rows or not column.admitting or not rows.found.any():
            return
        due = self._unfetched_hits and self._unfetched_hits + _SMALL_INDEX >= self.slots.entries
        if due and self._resizes == self.slots.resizes:  # else positions have changed
            policy.add_counts(self.slots.state, self.device.get(self._hits))
            self._hits.zero_()
            self._unfetched_hits = 0
        picks = np.flatnonzero(rows.found)
        keys = rows.keys[picks]
        flags |= PINNED if column.placement.whole == "gpu" else 0
        self._index_is_stale = True
        with self._filling(column, keys):
            self.slots.admit(column.number, keys, rows.uses[picks], _NO_ROWS, flags)
            slots = _slots_in(self.slots.words(column.number, keys))
            self._store(column, rows.on_device, picks[slots != MISS], slots[slots != MISS])

    def _store(self, column: Column, rows: Tensor, picks: Array, slots: Array) -> None:
        sources, targets = self.device.put(np.stack([picks * column.width, slots]))
        copy_rows(rows, self._arena, sources, targets, column.width)

    def _move(self, sources: Array, targets: Array, strides: Array) -> None:
        self._broken = True  # the index has them in their new places already
        for stride in np.unique(strides).tolist():
            moves = self.device.put(np.stack([sources, targets])[:, strides == stride])
            copy_rows(self._arena, self._arena, moves[0], moves[1], stride)
        self._broken = False

    def _send_index(self) -> None:
        buckets = self.slots.buckets
        end = buckets * BUCKET_BYTES
        if self._resizes != self.slots.resizes:
            self._resizes = self.slots.resizes
            self._index = self._arena[: end // 4].view(torch.int64).view(buckets, 2 * WAYS)
            self._hits = self._arena.view(torch.uint8)[end : end + WAYS * buckets].zero_()
        master = self.slots.memory[:end].view(np.int64).reshape(buckets, 2 * WAYS)
        changed = np.flatnonzero(self.slots.journal[:buckets])
        step = _FLUSH_BYTES // BUCKET_BYTES
        for start in range(0, len(changed), step):
            piece = changed[start : start + step]
            self._index.index_copy_(0, self.device.put(piece), self.device.put(master[piece]))
        self.slots.journal[changed] = False
        self._index_is_stale = False


def _slots_in(words: Array) -> Array:
    return (words & layout.SLOT_MASK) * layout.SLOT_UNIT


class Staged:
    """Distinct keys' rows from the host, and a slot for each, sent in one pinned copy."""

    def __init__(self, tier: GpuCache, column: Column, keys: Array, uses: Array) -> None:
        self.keys, self.uses = keys, uses
        size, width = len(keys), column.width
        border = -(-size * width // 8) * 8
        pinned = tier.device.pinned(border + 8 * size)
        buffer = pinned.numpy()
        rows = buffer[: size * width].reshape(size, width)
        self.found = tier.ram.lookup_stored(column, keys, rows, uses).found
        self.places = np.where(self.found, -1 - np.arange(size) * width, ABSENT)
        buffer[border:].view(np.int64)[:] = self.places
        sent = tier.device.send(pinned)
        self.on_device = sent.view(torch.int32)
        self.slots = sent[border:].view(torch.int64)
