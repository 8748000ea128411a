"""An index's codes on the device, kept in step with its view."""

import numpy as np
import torch

from embertier.kernels.gpu.search import ALIGN
from embertier.kernels.layout import LANES, Array
from embertier.search.part import Part
from embertier.search.query import pieces
from embertier.search.view import View
from embertier.store.tiers.gpu import GpuTier

_UPLOAD_BYTES = 16 << 20


class DeviceCopy:
    """A view's codes, row by row, in memory that the GPU tier has lent. It may have to move."""

    def __init__(self, view: View) -> None:
        self.width = -(-view.base.shape.dim // ALIGN) * ALIGN
        self.size = view.base.size + max(view.delta.size, view.base.shape.blocks // 8 * LANES)
        self.size_bytes = self.size * (self.width + 12)
        self._edits = -1  # of the view, as far as they are here

    def move_to(self, buffer: torch.Tensor) -> None:
        codes, keys, scales = buffer.split([self.size * n for n in (self.width, 8, 4)])
        self.codes = codes.view(torch.int8).view(self.size, self.width)
        self.keys, self.scales, self._edits = keys.view(torch.int64), scales.view(torch.float32), -1

    def follow(self, view: View, gpu: GpuTier) -> None:
        if self._edits < 0:
            self._upload(gpu, view.base, np.arange(view.base.shape.blocks), 0)
        if self._edits < view.edits:
            edited = np.flatnonzero(view.edited > max(self._edits, 0))
            self._upload(gpu, view.delta, edited, view.base.size)
        self._edits = view.edits

    def _upload(self, gpu: GpuTier, part: Part, blocks: Array, before: int) -> None:
        put = gpu.device.put
        for piece in pieces(blocks, _UPLOAD_BYTES // part.codes[0].nbytes):
            rows = (piece[:, None] * LANES + np.arange(LANES)).reshape(-1)
            codes = (put(part.codes[piece]) ^ 0x80).transpose(1, 2).reshape(len(rows), -1)
            places = put(rows + before)
            self.codes[places, : codes.shape[1]] = codes.view(torch.int8)  # the rest meets zeros
            self.keys[places], self.scales[places] = put(part.keys[rows]), put(part.scales[rows])
