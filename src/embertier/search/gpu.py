"""Search on the device, which scores every row. Blocks come in a scattered order, in stages of
growing size, and each stage raises the thresholds for the next."""

from typing import Any

import numpy as np
import torch

from embertier.kernels.gpu import search as kernels
from embertier.kernels.layout import LANES, Array
from embertier.search import query, searching
from embertier.search.loaded import LoadedIndex
from embertier.search.memory import IndexMemory
from embertier.search.part import Part
from embertier.search.view import View
from embertier.store.tiers.gpu import GpuTier
from embertier.store.tiers.slots import scattering_step

Tensor = torch.Tensor
_UPLOAD_BYTES, _WORK_BYTES = 16 << 20, 512 << 20
_CELL_BYTES = 64  # for each place of a candidate, with the temporary tensors
_GROWTH = 4
_LAST = 2**63 - 1


class DeviceCopy:
    """A view's codes, row by row, in memory that the GPU tier has lent. It may have to move."""

    def __init__(self, view: View) -> None:
        self.width = -(-view.base.shape.dim // kernels.ALIGN) * kernels.ALIGN
        self.size = view.base.size + max(view.delta.size, view.base.shape.blocks // 8 * LANES)
        self.size_bytes = self.size * (self.width + 12)
        self._edits = -1  # of the view, as far as they are here

    def move_to(self, memory: Tensor) -> None:
        codes, keys, scales = memory.split([self.size * n for n in (self.width, 8, 4)])
        self.codes = codes.view(torch.int8).view(self.size, self.width)
        self.keys, self.scales, self._edits = keys.view(torch.int64), scales.view(torch.float32), -1

    def follow(self, view: View, gpu: GpuTier) -> None:
        if self._edits < 0:
            self._upload(gpu, view.base, np.arange(view.base.shape.blocks), 0)
        if self._edits < view.edits:
            self._upload(
                gpu, view.delta, np.flatnonzero(view.edited > max(self._edits, 0)), view.base.size
            )
        self._edits = view.edits

    def _upload(self, gpu: GpuTier, part: Part, blocks: Array, before: int) -> None:
        step = _UPLOAD_BYTES // part.codes[0].nbytes
        for start in range(0, len(blocks), step):
            own = blocks[start : start + step]
            rows = (own[:, None] * LANES + np.arange(LANES)).reshape(-1)
            codes = (gpu.device.put(part.codes[own]) ^ 0x80).transpose(1, 2).reshape(len(rows), -1)
            places = gpu.device.put(rows + before)
            self.codes[places, : codes.shape[1]] = codes.view(torch.int8)  # the rest meets zeros
            self.keys[places] = gpu.device.put(part.keys[rows])
            self.scales[places] = gpu.device.put(part.scales[rows])


def _placed(loaded: LoadedIndex, gpu: GpuTier, room: IndexMemory) -> DeviceCopy | None:
    if loaded.on_device and loaded.on_device.size >= loaded.view.size:
        return loaded.on_device
    loaded.on_device, copy = None, DeviceCopy(loaded.view)
    copies = [*room.on_device, copy]
    sizes = [own.size_bytes for own in copies]
    if (memory := gpu.lend(sum(sizes))) is not None:
        for own, part in zip(copies, memory.split(sizes), strict=True):
            own.move_to(part)
        room.on_device.add(copy)
        loaded.on_device = copy
    return loaded.on_device


def on_device(
    loaded: LoadedIndex, request: searching.Request, gpu: GpuTier, room: IndexMemory
) -> Any:
    """(keys, scores, counts), or None if the budget has no room for the codes."""
    with gpu.turn():
        if (copy := _placed(loaded, gpu, room)) is None:
            return None
        copy.follow(loaded.view, gpu)
        shape, where = (len(request.vectors), request.k), gpu.device.where
        keys = torch.zeros(shape, dtype=torch.int64, device=where)
        scores = torch.full(shape, -torch.inf, dtype=torch.float32, device=where)
        hits = keys, scores, keys.new_zeros(len(keys))
        for task, places in searching.tasks(loaded, request):
            blocks, size = loaded.view.size // LANES, 8 * task.k + 64 * LANES
            masks = gpu.device.put(np.stack([mask[:blocks] for mask in task.masks]))
            while len(places):  # those with more close calls than room get another try
                step = max(_WORK_BYTES // (_CELL_BYTES * size), 1)
                pieces = np.split(places, range(step, len(places), step))
                left = [
                    _Batch(loaded, gpu, task, own, size).run(copy, masks, hits) for own in pieces
                ]
                places, size = np.concatenate(left), 4 * size
        return hits


class _Batch:
    """As `select` does on the CPU, but with all of a stage's candidates at once."""

    def __init__(
        self, loaded: LoadedIndex, gpu: GpuTier, task: query.Task, places: Array, room: int
    ) -> None:
        self._edition, self._task, self._places, self._room = loaded, task, places, room
        self._put, size, where = gpu.device.put, len(places), gpu.device.where
        self._queries, self._codes = query.prepared(
            task.vectors[places], loaded.view.unit, task.band
        )
        self._thresholds = torch.full((size,), -torch.inf, dtype=torch.float32, device=where)
        self._counts = torch.zeros(size, dtype=torch.int32, device=where)
        self._spilled = self._counts.bool()
        self._fields = torch.zeros((3, size, room), dtype=torch.int32, device=where)
        self._columns, self._excluded = torch.arange(room, device=where), None
        if task.excluded is not None and task.cuts is not None:
            owners = np.repeat(np.arange(len(task.cuts) - 1), np.diff(task.cuts))
            self._excluded = self._put(np.append(owners << 31 | task.excluded, _LAST))
        self._numbers = self._put(places)

    def run(self, copy: DeviceCopy, masks: Tensor, hits: Any) -> Array:
        """Fill in the hits. Gives the places of the queries that had too little room."""
        codes = np.pad(self._codes, [(0, 0), (0, copy.width - self._codes.shape[1])])
        own = self._put(codes), self._put(self._queries["slack"].copy())
        filters, blocks = (masks, self._put(self._task.which[self._places])), masks.shape[1]
        jump = scattering_step(blocks)
        steps = range(min(self._room // LANES, blocks))
        while steps:
            uppers, lowers = self._fields[:2].view(torch.float32)
            found = self._counts, uppers, lowers, self._fields[2]
            kernels.score(
                (copy.codes, copy.scales), (*own, self._thresholds), filters, found, steps, jump
            )
            self._tighten()
            steps = range(steps.stop, min(_GROWTH * steps.stop, blocks))
        (self._rescore if self._task.band else self._estimate)(copy, hits)
        left: Array = self._places[self._spilled.numpy(force=True)]
        return left

    def _tighten(self) -> None:
        (uppers, lowers), positions = self._fields[:2].view(torch.float32), self._fields[2]
        self._spilled |= self._counts > self._room
        kept = self._columns < self._counts[:, None]
        if self._excluded is not None:
            named = self._numbers[:, None] << 31 | positions
            kept &= self._excluded[torch.searchsorted(self._excluded, named)] != named
        sure = lowers.masked_fill(~kept, -torch.inf).topk(self._task.k, sorted=False).values
        self._thresholds = sure.amin(1).masked_fill(self._spilled, torch.inf)
        kept &= uppers >= self._thresholds[:, None]
        self._counts, ranks = kept.sum(1, dtype=torch.int32), kept.cumsum(1)
        places = torch.where(kept, ranks - 1, self._counts[:, None] + self._columns - ranks)
        self._fields = self._fields.scatter(2, places.expand_as(self._fields), self._fields)

    def _estimate(self, copy: DeviceCopy, hits: Any) -> None:
        k, bits, positions = self._task.k, self._fields[0].long(), self._fields[2]
        order = torch.where(bits < 0, bits + 2**32, bits ^ 0x7FFFFFFF) << 31 | positions
        valid = self._columns < self._counts[:, None]
        best = order.masked_fill(~valid, _LAST).topk(k, largest=False).indices
        scores = self._fields[0].view(torch.float32).gather(1, best)
        scores = (scores * self._put(self._queries["unit"].copy())[:, None]).float()
        scores = scores.clamp(-1, 1) if self._edition.view.unit else scores
        hits[0][self._numbers, :k] = copy.keys[positions.gather(1, best)] * valid[:, :k]
        hits[1][self._numbers, :k] = scores.masked_fill(~valid[:, :k], -torch.inf)
        hits[2][self._numbers] = self._counts.clamp(max=k).long()

    def _rescore(self, copy: DeviceCopy, hits: Any) -> None:
        task, loaded, counts = self._task, self._edition, self._counts.numpy(force=True)
        keys = copy.keys[self._fields[2, :, : counts.max()]]
        keys = keys.masked_fill(self._columns[: keys.shape[1]] >= self._counts[:, None], _LAST)
        found, vectors = query.Found.nothing(len(counts), task.k), task.vectors[self._places]
        given = keys.numpy(force=True), counts, task.k, loaded.fetch
        query.rescore(loaded.view, vectors, *given, found, np.arange(len(counts)))
        hits[0][self._numbers, : task.k], hits[1][self._numbers, : task.k] = map(
            self._put, found[:2]
        )
        hits[2][self._numbers] = self._put(found.counts)
