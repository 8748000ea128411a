"""The GPU tier: lookups, pools and steps, straight from the rows on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embertier.kernels.cpu import optimize as jobs
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import FLOAT32, MISS, Array
from embertier.store.tiers import pieces
from embertier.store.tiers.column import GPU, Column
from embertier.store.tiers.gpu_cache import GpuCache, Staged
from embertier.store.tiers.tier import Fetched, PreparedStep, RowUpdate, Values

# isort: split
# After `gpu_cache`, which explains what to install if these are missing.
import torch
from torch import Tensor

from embertier.kernels.gpu import gather, optimize

_STAGED_BYTES = 64 << 20  # of missed rows, that a pool brings over at once


class GpuTier(GpuCache):
    """Every read of a column that is placed here comes through here, one call at a time."""

    def put(self, values: Values) -> Tensor:
        return self.device.put(values)

    def lookup(self, column: Column, keys: Values, out: "Values | None") -> Fetched:
        if not isinstance(out, Tensor) or out.device != self.device.where:
            out = self.device.floats(len(keys), column.dim)
        return Fetched(out, self._lookup([column], [keys], [out])[0])

    def lookup_many(self, columns: Sequence[Column], keys: Sequence[Values]) -> list[Tensor]:
        parts = zip(columns, keys, strict=True)
        outs = [self.device.floats(len(part), column.dim) for column, part in parts]
        self._lookup(columns, keys, outs)
        return outs

    def _lookup(
        self, columns: Sequence[Column], keys: Sequence[Values], outs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Fill each float32 `out`. Returns each key's slot, ABSENT if it has no row."""
        with self.turn():
            on_device = [self.device.put(part) for part in keys]
            slots, missed = self._probe(columns, on_device)
            for column, places, out in zip(columns, slots, outs, strict=True):
                # Begun before the misses are known, so the device works while the host waits.
                self._decode(column, None, places, out)
            asked = zip(columns, on_device, slots, self.device.get(missed).tolist(), strict=False)
            staged = [self._stage(*job) for job in asked]
            for column, places, out, rows in zip(columns, slots, outs, staged, strict=True):
                if rows:
                    self._decode(column, rows, places, out)
            for column, rows in zip(columns, staged, strict=True):  # last, as it moves rows
                self._admit(column, rows)
            return slots

    def _decode(self, column: Column, rows: Staged | None, slots: Tensor, out: Tensor) -> None:
        staged = rows.on_device if rows else self._arena
        gather.gather(column.job[0], self._arena, staged, slots, out)

    def pool(
        self, column: Column, keys: Values, offsets: Values, weights: "Values | None", mean: bool
    ) -> Tensor | None:
        out = self.device.floats(len(offsets) - 1, column.dim)
        with self.turn():
            keys, offsets = self.device.put(keys), self.device.put(offsets)
            weights = None if weights is None else self.device.put(weights)
            (slots,), missed = self._probe([column], [keys])
            falls = (offsets[1:] < offsets[:-1]).any()
            bad = falls | (offsets[0] != 0) | (offsets[-1] != len(keys))
            missed[1] = bad if weights is None else bad | ~weights.isfinite().all()
            count, refused = self.device.get(missed).tolist()
            if refused:
                return None
            if count * column.width > _STAGED_BYTES:
                cuts = self.device.get(offsets)
                scales = None if weights is None else self.device.get(weights)
                self._sum_in_pieces(column, keys, slots == MISS, cuts, scales, out)
                return out.div_(self.device.put(pieces.mean_divisors(cuts))) if mean else out
            rows = self._stage(column, keys, slots, count)
            staged = rows.on_device if rows else self._arena
            gather.pool(column.job[0], self._arena, staged, slots, offsets, weights, mean, out)
            self._admit(column, rows)
            return out

    def _sum_in_pieces(
        self, column: Column, keys: Tensor, uncached: Tensor, cuts: Array, scales: Any, out: Tensor
    ) -> None:
        """As the host does."""
        device, dim = self.device, column.dim
        most = _STAGED_BYTES // max(column.width, 4 * dim) + 1
        sums, rows = out.zero_(), device.floats(1 + most, dim)
        places = device.put(-1 - np.arange(1 + most) * 4 * dim)  # as of staged rows
        for piece in pieces.pool_pieces(cuts, scales, most):
            part, totals = keys[piece.keys], sums[piece.bags]
            slots = self._probe([column], [part])[0][0].masked_fill_(uncached[piece.keys], MISS)
            missed = self._stage(column, part, slots, int((slots == MISS).sum()))
            self._decode(column, missed, slots, rows[1:])
            self._admit(column, missed)
            rows[0] = totals[0]
            bags = places, device.put(piece.offsets), device.put(piece.weights), False, totals
            gather.pool((FLOAT32, dim, 4 * dim, 0), self._arena, rows.view(torch.int32), *bags)

    def gather(self, columns: Sequence[Column], batch: Distinct, flags: int) -> Fetched:
        """The host's index finds the keys, so this never waits for the device."""
        out = self.device.floats(len(batch.keys), columns[0].dim)
        sources, _ = places = np.empty((2, len(batch.keys)), np.int64)
        for column, span in zip(columns, batch.spans, strict=True):
            keys, uses, slots = batch.keys[span], batch.repeats[span], sources[span]
            with self.turn():
                marks = self.slots.allowed(flags, column.width, len(keys))
                self.slots.use(column.number, keys, marks, places[:, span])
                missed, rows = np.flatnonzero(slots == MISS), None
                column.hits[GPU] += int(uses.sum() - uses[missed].sum())
                if len(missed):
                    rows = Staged(self, column, keys[missed], uses[missed])
                    slots[missed] = rows.places
                self._decode(column, rows, self.device.put(slots), out[span])
                self._admit(column, rows, marks)
        return Fetched(out, sources)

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
