"""Search on the device, which scores every row. Blocks come in a scattered order, in stages of
growing size, and each stage raises the thresholds for the next."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embertier.kernels.gpu import search as kernels
from embertier.kernels.layout import LANES, Array
from embertier.search import device_filters, query, searching, syntax
from embertier.search.cells import Cells
from embertier.search.device_copy import DeviceCells, DeviceCopy, place
from embertier.search.loaded import LoadedIndex
from embertier.search.memory import IndexMemory
from embertier.search.searching import Request
from embertier.store.tiers.gpu.tier import GpuTier
from embertier.store.tiers.slots import scattering_step

Hits = tuple[Tensor, Tensor, Tensor]  # keys, scores and counts
_WORK_BYTES, _MASK_BYTES, _ROW_BYTES = 512 << 20, 64 << 20, 128 << 20
_CELL_BYTES = 64  # for each place of a candidate, with the temporary tensors
_GROWTH = 4
_LAST = 2**63 - 1


def _placed(
    loaded: LoadedIndex, request: Request, gpu: GpuTier, memory: IndexMemory
) -> tuple[DeviceCopy, dict[Cells, DeviceCells]] | None:
    """Its codes, and those of the filters' columns that the budget has room for, up to date."""
    if not loaded.on_device or loaded.on_device.size < loaded.view.size:
        loaded.on_device, new = None, DeviceCopy(loaded.view)
        if not place(new, gpu, memory):
            return None
        loaded.on_device = new
    copy, columns = loaded.on_device, {}
    names = (column.value for text in request.texts for column in syntax.parse(text).columns)
    for cells in filter(None, map(loaded.masks.spelled, names)):
        if cells in copy.columns and not copy.columns[cells].fits(cells):
            del copy.columns[cells]
        is_wanted = cells not in copy.columns and DeviceCells.suits(cells)
        if is_wanted and place(made := DeviceCells(cells), gpu, memory):
            copy.columns[cells] = made
        if cells in copy.columns:
            columns[cells] = copy.columns[cells]
    copy.follow(loaded.view, gpu)
    for cells, column in columns.items():
        column.follow(cells, gpu)
    return copy, columns


def _tasks(
    loaded: LoadedIndex, request: Request, places: Array, mask_of: Any
) -> Iterator[tuple[query.Task, Tensor, Array]]:
    """Each with its bitmaps, which take bounded memory, and the places of its queries."""
    view, k = loaded.view, min(request.k, loaded.view.rows)
    band = loaded.description.calibration.band_for(k, request.recall) if request.rescore else 0.0
    excluded = searching.exclusions(view, request.exclude) if request.exclude else (None, None)
    step = max(_MASK_BYTES // view.alive.nbytes, 1)
    task = query.Task(request.vectors, k, np.empty(0), band, [], request.which % step, *excluded)
    for first in range(0, len(request.filters), step):
        masks = torch.stack(list(map(mask_of, request.filters[first : first + step])))
        if k:
            yield task, masks, places[request.which[places] // step == first // step]


def on_device(loaded: LoadedIndex, request: Request, gpu: GpuTier, memory: IndexMemory) -> Any:
    """(keys, scores, counts), or None if the budget has no room for the codes."""
    is_useful = request.vectors.any(axis=1)
    with gpu.turn():
        if (placed := _placed(loaded, request, gpu, memory)) is None:
            return None
        (copy, columns), shape = placed, (len(request.vectors), request.k)
        keys = torch.zeros(shape, dtype=torch.int64, device=gpu.device.where)
        hits = (
            keys,
            torch.full_like(keys, -torch.inf, dtype=torch.float32),
            keys.new_zeros(len(keys)),
        )
        mask_of = partial(
            device_filters.evaluate, masks=loaded.masks, copies=columns, alive=copy.alive
        )
        for task, masks, places in _tasks(loaded, request, np.flatnonzero(is_useful), mask_of):
            capacity = 8 * task.k + 64 * LANES
            while len(places):  # those with more close calls than fit get another try
                pieces = query.pieces(places, max(_WORK_BYTES // (_CELL_BYTES * capacity), 1))
                batch = partial(_Batch, loaded, gpu, task, capacity)
                left = [batch(piece).run(copy, masks, hits) for piece in pieces]
                places, capacity = np.concatenate(left), 4 * capacity
        if len(zeros := np.flatnonzero(~is_useful)):  # all rows tie, and the host needs no scan
            exclude = request.exclude and [request.exclude[i] for i in zeros.tolist()]
            rest = replace(request, vectors=request.vectors[zeros], which=request.which[zeros])
            found = searching.on_host(loaded, replace(rest, exclude=exclude), gpu.ram.workers)
            for part, values in zip(hits, found, strict=True):
                part[gpu.put(zeros)] = gpu.put(values)
        return hits


class _Batch:
    """As `select` does on the CPU, but with all of a stage's candidates at once."""

    def __init__(
        self, loaded: LoadedIndex, gpu: GpuTier, task: query.Task, capacity: int, places: Array
    ) -> None:
        self._loaded, self._task, self._places, self._capacity = loaded, task, places, capacity
        self._gpu, self._put, size, where = gpu, gpu.put, len(places), gpu.device.where
        vectors = task.vectors[places]
        self._queries, self._codes = query.prepared(vectors, loaded.view.unit, task.band)
        self._thresholds = torch.full((size,), -torch.inf, dtype=torch.float32, device=where)
        self._counts = torch.zeros(size, dtype=torch.int32, device=where)
        self._spilled = self._counts.bool()
        self._fields = torch.zeros((3, size, capacity), dtype=torch.int32, device=where)
        self._columns, self._excluded = torch.arange(capacity, device=where), None
        if task.excluded is not None and task.cuts is not None:
            owners = np.repeat(np.arange(len(task.cuts) - 1), np.diff(task.cuts))
            self._excluded = self._put(np.append(owners << 31 | task.excluded, _LAST))
        self._numbers = self._put(places)

    def run(self, copy: DeviceCopy, masks: Tensor, hits: Hits) -> Array:
        """Fill in the hits. Gives the places of the queries whose candidates did not fit."""
        codes = np.pad(self._codes, [(0, 0), (0, copy.width - self._codes.shape[1])])
        queries = self._put(codes), self._put(self._queries["slack"])
        filters, blocks = (masks, self._put(self._task.which[self._places])), masks.shape[1]
        jump = scattering_step(blocks)
        steps = range(min(self._capacity // LANES, blocks))
        while steps:
            uppers, lowers = self._fields[:2].view(torch.float32)
            found = self._counts, uppers, lowers, self._fields[2]
            items = copy.codes, copy.scales
            kernels.score(items, (*queries, self._thresholds), filters, found, steps, jump)
            self._tighten()
            steps = range(steps.stop, min(_GROWTH * steps.stop, blocks))
        (self._rescore if self._task.band else self._estimate)(copy, hits)
        left: Array = self._places[self._spilled.numpy(force=True)]
        return left

    def _tighten(self) -> None:
        (uppers, lowers), positions = self._fields[:2].view(torch.float32), self._fields[2]
        self._spilled |= self._counts > self._capacity
        kept = self._columns < self._counts[:, None]
        if self._excluded is not None:
            named = self._numbers[:, None] << 31 | positions
            kept &= self._excluded[torch.searchsorted(self._excluded, named)] != named
        sure = lowers.masked_fill(~kept, -torch.inf).topk(self._task.k, sorted=False).values
        self._thresholds = sure.amin(1).masked_fill(self._spilled, torch.inf)
        kept &= uppers >= self._thresholds[:, None]
        kept &= ~self._spilled[:, None]
        self._counts, so_far = kept.sum(1, dtype=torch.int32), kept.cumsum(1)
        places = torch.where(kept, so_far - 1, self._counts[:, None] + self._columns - so_far)
        self._fields = self._fields.scatter(2, places.expand_as(self._fields), self._fields)

    def _give(self, hits: Hits, keys: Tensor, scores: Tensor) -> None:
        """The first k of each query are its best, in order."""
        counts = self._counts.clamp(max=keys.shape[1]).long()
        valid = self._columns[: keys.shape[1]] < counts[:, None]
        hits[0][self._numbers, : keys.shape[1]] = keys * valid
        hits[1][self._numbers, : keys.shape[1]] = scores.masked_fill(~valid, -torch.inf)
        hits[2][self._numbers] = counts

    def _best(self, scores: Tensor, ties: Tensor) -> Tensor:
        """The columns of the k best candidates. Of equal scores, the lower of `ties` wins."""
        bits = scores.view(torch.int32).long()
        order = torch.where(bits < 0, bits + 2**32, bits ^ 0x7FFFFFFF) << 31 | ties
        valid = self._columns < self._counts[:, None]
        return order.masked_fill(~valid, _LAST).topk(self._task.k, largest=False).indices

    def _estimate(self, copy: DeviceCopy, hits: Hits) -> None:
        estimates, positions = self._fields[0].view(torch.float32), self._fields[2]
        best = self._best(estimates, positions)
        scores = (estimates.gather(1, best) * self._put(self._queries["unit"])[:, None]).float()
        scores = scores.clamp(-1, 1) if self._loaded.view.unit else scores
        self._give(hits, copy.keys[positions.gather(1, best)], scores)

    def _rescore(self, copy: DeviceCopy, hits: Hits) -> None:
        """From the table's own rows, which come through the GPU's cache."""
        column, valid = self._loaded.column, self._columns < self._counts[:, None]
        keys = copy.keys[self._fields[2]].masked_fill(~valid, _LAST).sort().values
        scores, vectors = torch.zeros_like(keys, dtype=torch.float32), self._task.vectors
        queries, step = self._put(vectors[self._places]), _ROW_BYTES // (4 * column.dim)
        for cells in valid.view(-1).nonzero()[:, 0].contiguous().split(step):
            rows = self._gpu.lookup(column, keys.view(-1)[cells], None).rows
            with self._gpu.turn():  # after the admission, as all else that follows
                kernels.rescore(queries, rows, cells, self._loaded.view.unit, scores)
        best = self._best(scores, self._columns)
        self._give(hits, keys.gather(1, best), scores.gather(1, best))
