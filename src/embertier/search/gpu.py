"""Search on the device, which scores every row. Blocks come in a scattered order, in stages of
growing size, and each stage raises the thresholds for the next."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embertier.kernels.gpu import search as kernels
from embertier.kernels.layout import LANES, Array
from embertier.search import query, searching
from embertier.search.device_copy import DeviceCopy
from embertier.search.loaded import LoadedIndex
from embertier.search.memory import IndexMemory
from embertier.store.tiers.gpu import GpuTier
from embertier.store.tiers.slots import scattering_step

Hits = tuple[Tensor, Tensor, Tensor]  # keys, scores and counts
_WORK_BYTES = 512 << 20
_CELL_BYTES = 64  # for each place of a candidate, with the temporary tensors
_GROWTH = 4
_LAST = 2**63 - 1


def _placed(loaded: LoadedIndex, gpu: GpuTier, memory: IndexMemory) -> DeviceCopy | None:
    if loaded.on_device and loaded.on_device.size >= loaded.view.size:
        return loaded.on_device
    loaded.on_device, new = None, DeviceCopy(loaded.view)
    copies = [*memory.on_device, new]
    sizes = [copy.size_bytes for copy in copies]
    if (buffer := gpu.lend(sum(sizes))) is not None:
        for copy, part in zip(copies, buffer.split(sizes), strict=True):
            copy.move_to(part)
        memory.on_device.add(new)
        loaded.on_device = new
    return loaded.on_device


def on_device(
    loaded: LoadedIndex, request: searching.Request, gpu: GpuTier, memory: IndexMemory
) -> Any:
    """(keys, scores, counts), or None if the budget has no room for the codes."""
    with gpu.turn():
        if (copy := _placed(loaded, gpu, memory)) is None:
            return None
        copy.follow(loaded.view, gpu)
        shape, where = (len(request.vectors), request.k), gpu.device.where
        keys = torch.zeros(shape, dtype=torch.int64, device=where)
        scores = torch.full(shape, -torch.inf, dtype=torch.float32, device=where)
        hits = keys, scores, keys.new_zeros(len(keys))
        for task, places in searching.tasks(loaded, request):
            blocks, capacity = loaded.view.size // LANES, 8 * task.k + 64 * LANES
            masks = gpu.device.put(np.stack([mask[:blocks] for mask in task.masks]))
            while len(places):  # those with more close calls than fit get another try
                pieces = query.pieces(places, max(_WORK_BYTES // (_CELL_BYTES * capacity), 1))
                batch = partial(_Batch, loaded, gpu, task, capacity)
                left = [batch(piece).run(copy, masks, hits) for piece in pieces]
                places, capacity = np.concatenate(left), 4 * capacity
        return hits


class _Batch:
    """As `select` does on the CPU, but with all of a stage's candidates at once."""

    def __init__(
        self, loaded: LoadedIndex, gpu: GpuTier, task: query.Task, capacity: int, places: Array
    ) -> None:
        self._loaded, self._task, self._places, self._capacity = loaded, task, places, capacity
        self._put, size, where = gpu.device.put, len(places), gpu.device.where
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
        queries = self._put(codes), self._put(self._queries["slack"].copy())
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
        self._counts, so_far = kept.sum(1, dtype=torch.int32), kept.cumsum(1)
        places = torch.where(kept, so_far - 1, self._counts[:, None] + self._columns - so_far)
        self._fields = self._fields.scatter(2, places.expand_as(self._fields), self._fields)

    def _estimate(self, copy: DeviceCopy, hits: Hits) -> None:
        k, bits, positions = self._task.k, self._fields[0].long(), self._fields[2]
        order = torch.where(bits < 0, bits + 2**32, bits ^ 0x7FFFFFFF) << 31 | positions
        valid = self._columns < self._counts[:, None]
        best = order.masked_fill(~valid, _LAST).topk(k, largest=False).indices
        scores = self._fields[0].view(torch.float32).gather(1, best)
        scores = (scores * self._put(self._queries["unit"].copy())[:, None]).float()
        scores = scores.clamp(-1, 1) if self._loaded.view.unit else scores
        hits[0][self._numbers, :k] = copy.keys[positions.gather(1, best)] * valid[:, :k]
        hits[1][self._numbers, :k] = scores.masked_fill(~valid[:, :k], -torch.inf)
        hits[2][self._numbers] = self._counts.clamp(max=k).long()

    def _rescore(self, copy: DeviceCopy, hits: Hits) -> None:
        task, loaded, counts = self._task, self._loaded, self._counts.numpy(force=True)
        keys = copy.keys[self._fields[2, :, : counts.max()]]
        keys = keys.masked_fill(self._columns[: keys.shape[1]] >= self._counts[:, None], _LAST)
        found, vectors = query.Found.nothing(len(counts), task.k), task.vectors[self._places]
        given = keys.numpy(force=True), counts, task.k, loaded.fetch
        query.rescore(loaded.view, vectors, *given, found, np.arange(len(counts)))
        hits[0][self._numbers, : task.k] = self._put(found.keys)
        hits[1][self._numbers, : task.k] = self._put(found.scores)
        hits[2][self._numbers] = self._put(found.counts)
