"""The keys of a call, with the descriptions that let one launch serve all its tables."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from embertier.kernels.gpu import gather, layout
from embertier.kernels.gpu.launch import Shape
from embertier.kernels.gpu.probe import Asked
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import Array
from embertier.store.tiers.column import Column
from embertier.store.tiers.gpu.device import Device
from embertier.store.tiers.tier import Values


def forms_of(columns: Sequence[Column], means: Sequence[bool] = ()) -> Array:
    """FORM records, whose rows lie side by side in a pooled one."""
    forms = np.zeros(len(columns), layout.FORM)
    jobs = np.concatenate([column.job for column in columns]).T
    forms["dtype"], forms["dim"], _, forms["default"], forms["column"], _ = jobs
    forms["mean"], forms["start"] = means or 0, np.cumsum(forms["dim"]) - forms["dim"]
    return forms


class Request:
    """Each part has a column and flat keys. Those on the device are read where they lie."""

    def __init__(
        self,
        device: Device,
        columns: Sequence[Column],
        keys: Sequence[Values],
        mean: bool = False,
        packed: bool = False,
    ) -> None:
        """Unless they are `packed`, each part's rows begin on a cache line."""
        self.columns, self.sizes = columns, list(map(len, keys))
        self.shape = Shape.of(column.form for column in columns)
        *firsts, size = accumulate(self.sizes, initial=0)
        rows = gather.rows_per_program(self.shape)
        *programs, self._programs = accumulate((-(-n // rows) for n in self.sizes), initial=0)
        parts, line = zip(self.sizes, columns, strict=True), 1 if packed else 16
        lengths = (-(-size * column.dim // line) * line for size, column in parts)
        *self._outs, self._length = accumulate(lengths, initial=0)
        if all(isinstance(part, np.ndarray) for part in keys):
            joined, shifts = device.put(np.concatenate(keys)), [0] * len(keys)
        else:
            self._keys = list(map(device.put, keys))  # kept, as the kernel gets only one of them
            if len({part.dtype for part in self._keys}) > 1:
                self._keys = [part.long() for part in self._keys]
            joined = max(self._keys, key=Tensor.numel)
            apart = ((k.data_ptr() - joined.data_ptr()) // joined.itemsize for k in self._keys)
            shifts = [distance - first for distance, first in zip(apart, firsts, strict=True)]
        spans = np.array([firsts, shifts, programs, self._outs]).T
        given = forms_of(columns, [mean] * len(columns)), spans, np.zeros(layout.REST, np.int32)
        self.asked = Asked(joined, size, *send(device.where, *given))

    def gather(
        self, rows: tuple[Tensor, Tensor], slots: Tensor, out: Tensor | None
    ) -> list[Tensor]:
        """The float32 rows of each part; or `out`, which takes them all."""
        asked = self.asked
        whole = slots.new_empty(self._length, dtype=torch.float32) if out is None else out
        gather.gather(self.shape, rows, slots, asked.records, asked.parts, self._programs, whole)
        if out is not None:
            return [out]
        parts = zip(self.sizes, self.columns, self._outs, strict=True)
        return [whole.as_strided((n, c.dim), (c.dim, 1), start) for n, c, start in parts]
