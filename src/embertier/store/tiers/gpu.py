"""The GPU tier: rows and a copy of their index on the device, decisions on the host.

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
from embertier.kernels.cpu import optimize as jobs
from embertier.kernels.cpu import policy
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import (
    ABSENT,
    BUCKET_BYTES,
    DIRTY,
    FLOAT32,
    MISS,
    PINNED,
    SLOT_MASK,
    SLOT_UNIT,
    WAYS,
    Array,
)
from embertier.store.system.locks import SharedLock
from embertier.store.system.workers import Workers
from embertier.store.tiers import pieces
from embertier.store.tiers.column import GPU, Change, Column
from embertier.store.tiers.device import Device
from embertier.store.tiers.ram import RamTier
from embertier.store.tiers.sizing import cost_of
from embertier.store.tiers.slots import SlotMap
from embertier.store.tiers.tier import Fetched, PreparedStep, RowUpdate, Stored

# isort: split
# After `device`, which explains what to install if these are missing.
import torch

from embertier.kernels.gpu import gather, optimize
from embertier.kernels.gpu.copy import copy_rows
from embertier.kernels.gpu.probe import probe

Tensor = torch.Tensor
_FLUSH_BYTES = 16 << 20
_STAGED_BYTES = 64 << 20  # of missed rows, that a pool brings over at once
_SMALL_INDEX = 1 << 20  # entries whose hit counts are cheap to fetch before every admission


class GpuTier:
    """Every read of a column that is placed here comes through here, one call at a time."""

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
            raise BadValueError(
                f"{self.device.where} has not {budget_bytes} bytes free; lower gpu="
            ) from None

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

    def put(self, values: Array) -> Tensor:
        return self.device.put(values)

    def read(self, column: Column, keys: Array, workers: Workers) -> Stored:
        stored = self.ram.read(column, keys, workers)
        dirty, rows = self._dirty_copies(column, keys)
        stored.rows[dirty] = rows
        return stored

    def lookup(self, column: Column, keys: Any, out: Any) -> Fetched:
        if not self.device.holds(out):
            out = self.device.floats(len(keys), column.dim)
        return Fetched(out, self._lookup([column], [keys], [out.view(-1)])[0])

    def lookup_many(self, columns: Sequence[Column], keys: Sequence[Any]) -> list[Tensor]:
        outs = [
            self.device.floats(len(part), column.dim)
            for column, part in zip(columns, keys, strict=True)
        ]
        self._lookup(columns, keys, [out.view(-1) for out in outs])
        return outs

    def _lookup(
        self, columns: Sequence[Column], keys: Sequence[Any], outs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Fill each flat float32 `out`. Returns each key's slot, ABSENT if it has no row."""
        with self.turn():
            on_device = [self.device.put(part) for part in keys]
            slots, missed = self._probe(columns, on_device)
            for column, places, out in zip(columns, slots, outs, strict=True):
                # Begun before the misses are known, so the device works while the host waits.
                gather.gather(column.job[0], self._arena, self._arena, places, out)
            counts = self.device.get(missed).tolist()
            staged = [
                self._stage(*job) for job in zip(columns, on_device, slots, counts, strict=False)
            ]
            for column, places, out, rows in zip(columns, slots, outs, staged, strict=True):
                if rows:
                    gather.gather(column.job[0], self._arena, rows.on_device, places, out)
            for column, rows in zip(columns, staged, strict=True):  # last, as it moves rows
                self._admit(column, rows)
            return slots

    def pool(
        self, column: Column, keys: Any, offsets: Any, weights: Any, mean: bool
    ) -> Tensor | None:
        out = self.device.floats(len(offsets) - 1, column.dim)
        with self.turn():
            keys, offsets = self.device.put(keys), self.device.put(offsets)
            weights = None if weights is None else self.device.put(weights)
            (slots,), missed = self._probe([column], [keys])
            bad = (
                (offsets[0] != 0) | (offsets[-1] != len(keys)) | (offsets[1:] < offsets[:-1]).any()
            )
            missed[1] = bad if weights is None else bad | ~weights.isfinite().all()
            count, refused = self.device.get(missed).tolist()
            if not refused and count * column.width > _STAGED_BYTES:
                self._pool_in_pieces(column, keys, slots == MISS, (offsets, weights, mean), out)
            elif not refused:
                rows = self._stage(column, keys, slots, count)
                staged = rows.on_device if rows else self._arena
                gather.pool(column.job[0], self._arena, staged, slots, offsets, weights, mean, out)
                self._admit(column, rows)
            return None if refused else out

    def _pool_in_pieces(
        self, column: Column, keys: Tensor, uncached: Tensor, bags: Any, out: Tensor
    ) -> None:
        """As the host does. `bags` is (offsets, weights, mean)."""
        device, dim = self.device, column.dim
        offsets, weights = (None if given is None else device.get(given) for given in bags[:2])
        assert offsets is not None
        most = _STAGED_BYTES // max(column.width, 4 * dim) + 1
        sums, rows = out.zero_(), device.floats(1 + most, dim)
        decoded = (
            self._arena,
            rows.view(torch.int32),
            device.put(-1 - np.arange(1 + most) * 4 * dim),
        )
        for piece in pieces.pool_pieces(offsets, weights, most):
            part, totals = keys[piece.keys], sums[piece.bags]
            slots = self._probe([column], [part])[0][0].masked_fill_(uncached[piece.keys], MISS)
            missed = self._stage(column, part, slots, int((slots == MISS).sum()))
            staged = missed.on_device if missed else self._arena
            gather.gather(column.job[0], self._arena, staged, slots, rows[1:])
            self._admit(column, missed)
            rows[0] = totals[0]
            cuts = device.put(piece.offsets), device.put(piece.weights)
            gather.pool((FLOAT32, dim, 4 * dim, 0), *decoded, *cuts, False, totals)
        if bags[2]:
            sums /= device.put(pieces.mean_divisors(offsets))

    def gather(self, columns: Sequence[Column], batch: Distinct, flags: int) -> Fetched:
        """The host's index finds the keys, so this never waits for the device."""
        rows, slots = self.device.floats(len(batch.keys), columns[0].dim), np.empty_like(batch.keys)
        for column, span in zip(columns, batch.spans, strict=True):
            slots[span] = self._gather(
                column, batch.keys[span], batch.repeats[span], rows[span], flags
            )
        return Fetched(rows, slots)

    def _gather(self, column: Column, keys: Array, uses: Array, out: Tensor, flags: int) -> Array:
        with self.turn():
            flags, slots = self.slots.allowed(flags, column.width, len(keys)), np.empty_like(keys)
            self.slots.use(column.number, keys, flags, slots)
            missed = np.flatnonzero(slots == MISS)
            column.hits[GPU] += int(uses.sum() - uses[missed].sum())
            rows = _Staged(self, column, keys[missed], uses[missed]) if len(missed) else None
            if rows:
                slots[missed] = rows.places
            staged = rows.on_device if rows else self._arena
            gather.gather(column.job[0], self._arena, staged, self.device.put(slots), out)
            self._admit(column, rows, flags)
            return slots

    def load(self, column: Column, keys: Array, uses: Array, flags: int) -> None:
        """Offer distinct keys to the cache without a lookup."""
        with self.turn():
            flags = self.slots.allowed(flags, column.width, len(keys))
            self.slots.flag(column.number, keys, add=flags)
            lacking = self.slots.words(column.number, keys) == 0
            if lacking.any():
                rows = _Staged(self, column, keys[lacking], np.zeros(lacking.sum(), np.int64))
                rows.uses = uses[lacking]
                self._admit(column, rows, flags)

    def prepare_step(self, updates: Sequence[RowUpdate]) -> PreparedStep:
        rest, launches = [], []
        for column, gradients, rule in updates:
            cached = self.slots.words(column.number, gradients.keys) != 0
            rest.append(RowUpdate(column, gradients.only(~cached), rule))
            if len(picks := np.flatnonzero(cached)):
                with self.turn():
                    keys, job = gradients.keys[picks], np.array((0,) * 7 + rule, jobs.JOB)
                    work = self.device.put(np.stack([self._claim(column, keys), keys, picks]))
                    given = column.dtype, job, self._arena, work, self.device.put(gradients.values)
                    optimize.step(*given, 0)  # compiles it
                launches.append((*given, len(picks)))
        below = self.ram.prepare_step(rest)

        def run() -> None:
            below.run()
            for launch in launches:
                with self.turn():
                    optimize.step(*launch)

        return PreparedStep(below.uncached, run)

    def apply(self, change: Change) -> None:
        """Bring the cached copies in line with a write to the host."""
        column = change.column
        if change.rows is None:
            self.forget(column, change.keys)
            return
        with self.turn(), self._filling(column, change.keys):
            slots = self._slots_of(column, change.keys)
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
        slots, fresh = self.slots.claim(column.number, keys)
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

    def _stage(self, column: Column, keys: Tensor, slots: Tensor, missed: int) -> "_Staged | None":
        """Bring the missed rows over from the host, and point `slots` at them."""
        hits = len(keys) - missed
        column.hits[GPU] += hits
        self.slots.hits += hits
        self._unfetched_hits += hits
        if not missed:
            return None
        places = (slots == MISS).nonzero()[:, 0]
        distinct, inverse, uses = torch.unique(
            keys[places], return_inverse=True, return_counts=True
        )
        rows = _Staged(self, column, *self.device.get(torch.stack([distinct, uses])))
        slots[places] = rows.slots[inverse]
        return rows

    def _admit(self, column: Column, rows: "_Staged | None", flags: int = 0) -> None:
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
            slots = self._slots_of(column, keys)
            self._store(column, rows.on_device, picks[slots != MISS], slots[slots != MISS])

    def _slots_of(self, column: Column, keys: Array) -> Array:
        return _slots_in(self.slots.words(column.number, keys))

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


_NO_ROWS = np.empty((0, 0), np.uint8)


def _slots_in(words: Array) -> Array:
    return (words & SLOT_MASK) * SLOT_UNIT


class _Staged:
    """Distinct keys' rows from the host, and a slot for each, sent in one pinned copy."""

    def __init__(self, tier: GpuTier, column: Column, keys: Array, uses: Array) -> None:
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
