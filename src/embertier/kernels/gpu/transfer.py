"""Sending arrays to a device without waiting for it."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch

from embertier.kernels.gpu.layout import padded
from embertier.kernels.layout import Array

_KINDS = {np.dtype(name): getattr(torch, name) for name in ("uint8", "int8", "int16", "int32")}
_KINDS |= {np.dtype(name): getattr(torch, name) for name in ("int64", "float32", "float64", "bool")}


def pinned(device: torch.device, size_bytes: int) -> torch.Tensor:
    """Host memory to copy from. PyTorch gives it out again only after the copy has ended."""
    if device.type != "cuda":
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
    with torch.cuda.device(device):  # or the current one would get a context
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def send(device: torch.device, *arrays: Array) -> list[Any]:
    """In one copy. Records become rows of int64 if all their fields are, and otherwise of int32."""
    *starts, size = accumulate((padded(array.nbytes) for array in arrays), initial=0)
    memory, plain = (host := pinned(device, size)).numpy(), list(map(_plain, arrays))
    for start, array in zip(starts, plain, strict=True):
        np.ndarray(array.shape, array.dtype, memory, start)[...] = array
    sent = host.to(device, non_blocking=True)
    return [
        sent[start : start + array.nbytes].view(_KINDS[array.dtype]).view(array.shape)
        for start, array in zip(starts, plain, strict=True)
    ]


def _plain(array: Array) -> Array:
    if not array.dtype.names:
        return array
    return array[:, None].view(np.int64 if array.dtype[0] == np.int64 else np.int32)
