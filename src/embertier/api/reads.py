"""A read's arguments as the backend takes them, and its answer in the form that was asked in."""

import sys
from collections.abc import Collection
from operator import attrgetter
from typing import Any

import numpy as np

from embertier.api.backend import Backend
from embertier.api.keys import MAX_KEYS, as_keys, as_offsets, flat_on_device, is_plain, is_tensor
from embertier.api.values import as_floats
from embertier.kernels.layout import Array
from embertier.store.tiers.tier import Values

Shape = tuple[int, ...]
_kind_of, _FLAT = attrgetter("__class__", "ndim", "dtype"), (np.ndarray, 1, np.dtype(np.int64))


def like(keys: Any, result: Any) -> Any:
    """A tensor on the keys' device if they are a tensor, and otherwise a NumPy array."""
    if type(keys) is not np.ndarray and is_tensor(keys):
        return sys.modules["torch"].as_tensor(result).to(keys.device)
    return result if type(result) is np.ndarray else result.cpu().numpy()


def shaped(keys: Any, shape: Shape, rows: Any) -> Any:
    """Rows [n, dim] in the shape and of the kind of their keys."""
    if type(keys) is type(rows) is np.ndarray and len(shape) == 1:
        return rows
    return like(keys, rows if len(shape) == 1 else rows.reshape(*shape, rows.shape[1]))


def on_device(backend: Backend, table: str, values: Any, kind: str) -> bool:
    """Whether they are a tensor on the table's device, with a dtype whose name has `kind`."""
    is_there = is_tensor(values) and values.device == backend.rows.device(table)
    return is_there and kind in str(values.dtype)


def needs_no_conversion(backend: Backend, parts: Collection[Any]) -> bool:
    """Whether these are flat int64 arrays for the RAM tier, which joins them in any layout."""
    if backend.is_sharded or backend.status.options.gpu_bytes:
        return False
    try:
        kinds = list(map(_kind_of, parts))
    except AttributeError:
        return False
    return kinds.count(_FLAT) == len(kinds) and sum(map(len, parts)) <= MAX_KEYS


def flat_keys(backend: Backend, table: str, keys: Any) -> tuple[Values, Shape]:
    if is_plain(keys) and keys.ndim == 1 and len(keys) < 1 << 30:
        return keys, keys.shape
    if on_device(backend, table, keys, "int"):
        return flat_on_device(keys).contiguous(), tuple(keys.shape)
    return as_keys(keys, backend.status.table(table).key_type)[:2]


def checked_bags(size: int, shape: Shape, offsets: Any, weights: Any) -> tuple[Array, Array | None]:
    scales = None if weights is None else as_floats(weights, shape, "weights")
    return as_offsets(offsets, size), scales


def bags(
    backend: Backend, table: str, size: int, shape: Shape, offsets: Any, weights: Any
) -> tuple[Values, "Values | None"]:
    """If only their values could be wrong, they stay on the device: it checks them with no wait."""
    if on_device(backend, table, offsets, "int") and offsets.ndim == 1 and len(offsets):
        if weights is None:
            return flat_on_device(offsets).contiguous(), None
        if on_device(backend, table, weights, "float") and weights.shape == shape:
            return flat_on_device(offsets).contiguous(), weights.detach().float().contiguous()
    return checked_bags(size, shape, offsets, weights)
