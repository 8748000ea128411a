"""What an index has on the device, in memory that the GPU tier lends: its codes and columns."""

import weakref
from itertools import count

import numpy as np
import torch

from embertier.kernels.gpu.layout import padded
from embertier.kernels.gpu.search import ALIGN
from embertier.kernels.layout import LANES, Array
from embertier.search.cells import Cells
from embertier.search.memory import IndexMemory
from embertier.search.part import Part
from embertier.search.query import pieces
from embertier.search.view import View
from embertier.store.tiers.gpu.tier import GpuTier

_UPLOAD_BYTES = 16 << 20
_births = count()


class _Lent:
    """Some buffers. They may have to move, and are then filled again."""

    def __init__(self, *sizes: int) -> None:
        self._sizes, self.birth = list(map(padded, sizes)), next(_births)
        self.size_bytes, self._address = sum(self._sizes), 0
        self._edits = -1  # of what it is a copy of, as far as they are here

    def move_to(self, buffer: torch.Tensor) -> None:
        if buffer.data_ptr() != self._address:
            self._buffers, self._address = buffer.split(self._sizes), buffer.data_ptr()
            self._edits = -1


def place(new: _Lent, gpu: GpuTier, memory: IndexMemory) -> bool:
    """False if the budget has no room. The oldest lie last, so a new one moves none of them."""
    copies = sorted([*memory.on_device, new], key=lambda copy: -copy.birth)
    sizes = [copy.size_bytes for copy in copies]
    if (buffer := gpu.lend(sum(sizes))) is None:
        return False
    for copy, part in zip(copies, buffer.split(sizes), strict=True):
        copy.move_to(part)
    memory.on_device.add(new)
    return True


def signed(values: Array) -> Array:
    """Unsigned integers as signed ones in the same order, and others as they are."""
    if values.dtype.kind != "u":
        return values
    kind = np.dtype(f"i{values.itemsize}")
    return np.asarray(np.ascontiguousarray(values).view(kind) ^ np.iinfo(kind).min)


class DeviceCells(_Lent):
    """A column's cells. It is copied whole after any change."""

    def __init__(self, cells: Cells) -> None:
        self._form = self._form_of(cells)
        super().__init__(*self._form[1:])

    @staticmethod
    def suits(cells: Cells) -> bool:
        return cells.values.dtype.kind in "iu" or cells.values.dtype in (np.float32, np.float64)

    @staticmethod
    def _form_of(cells: Cells) -> tuple[object, int, int, int]:
        return cells.values.dtype, cells.values.nbytes, cells.owners.nbytes, cells.known.nbytes

    def fits(self, cells: Cells) -> bool:
        return self._form == self._form_of(cells)

    def follow(self, cells: Cells, gpu: GpuTier) -> None:
        if self._edits != cells.edits:
            used = slice(cells.items if cells.lists else None)
            arrays: list[Array] = [cells.values[used], cells.owners[used], cells.known]
            copies = []
            for array, buffer in zip(arrays, self._buffers, strict=True):
                copy = buffer[: array.nbytes].view(gpu.put(signed(array[:0])).dtype)
                for start in range(0, len(array), step := _UPLOAD_BYTES // array.itemsize):
                    copy[start : start + step] = gpu.put(signed(array[start : start + step]))
                copies.append(copy)
            self.values, self.known, self._edits = copies[0], copies[2], cells.edits
            self.owners = copies[1] if cells.lists else None


class DeviceCopy(_Lent):
    """A view's codes, row by row, with its keys, scales and the bitmap of those that are alive."""

    def __init__(self, view: View) -> None:
        self.width = -(-view.base.shape.dim // ALIGN) * ALIGN
        self.size = view.base.size + max(view.delta.size, view.base.shape.blocks // 8 * LANES)
        super().__init__(self.size * self.width, 8 * self.size, 4 * self.size, self.size // 8)
        self.columns = weakref.WeakKeyDictionary[Cells, DeviceCells]()

    def follow(self, view: View, gpu: GpuTier) -> None:
        if self._edits < 0:
            codes, keys, scales, _ = self._buffers
            self.codes = codes.view(torch.int8).view(self.size, self.width)
            self.keys, self.scales = keys.view(torch.int64), scales.view(torch.float32)
            self._upload(gpu, view.base, np.arange(view.base.shape.blocks), 0)
        if self._edits < view.edits:
            edited = np.flatnonzero(view.edited > max(self._edits, 0))
            self._upload(gpu, view.delta, edited, view.base.size)
            self.alive = self._buffers[3].view(torch.int64)[: view.size // LANES]
            self.alive.copy_(gpu.put(view.alive[: len(self.alive)]))
        self._edits = view.edits

    def _upload(self, gpu: GpuTier, part: Part, blocks: Array, before: int) -> None:
        put = gpu.device.put
        for piece in pieces(blocks, _UPLOAD_BYTES // part.codes[0].nbytes):
            rows = (piece[:, None] * LANES + np.arange(LANES)).reshape(-1)
            codes = (put(part.codes[piece]) ^ 0x80).transpose(1, 2).reshape(len(rows), -1)
            places = put(rows + before)
            self.codes[places, : codes.shape[1]] = codes.view(torch.int8)  # the rest meets zeros
            self.keys[places], self.scales[places] = put(part.keys[rows]), put(part.scales[rows])
