"""Routes a read to the host or the GPU, and gives the answer in the form that was asked in.

Callers hold the catalog's `reading` lock.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from embertier.api.keys import as_keys, as_offsets, is_tensor
from embertier.api.values import as_floats, check_out
from embertier.errors import BadValueError
from embertier.kernels.layout import ABSENT, Array
from embertier.store.catalog import Catalog
from embertier.store.column import LiveTable


def _like(keys: Any, result: Any) -> Any:
    """A tensor on the keys' device if they are a tensor, and otherwise a NumPy array."""
    if type(keys) is not np.ndarray and is_tensor(keys):
        return sys.modules["torch"].as_tensor(result).to(keys.device)
    return result if type(result) is np.ndarray else result.cpu().numpy()


def _deliver(keys: Any, result: Any, out: Any) -> Any:
    if out is None:
        return _like(keys, result)
    out[...] = _like(out, result)
    return out


def _buffer(size: int) -> Array:
    """Flat float32. A large one starts on a cache line, so that no store to it splits one."""
    if size < 1 << 16:
        return np.empty(size, np.float32)
    spare = np.empty(size + 16, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size]


def _on_device(catalog: Catalog, values: Any) -> bool:
    return catalog.gpu is not None and catalog.gpu.device.holds(values)


def _is_integer(tensor: Any) -> bool:
    return str(tensor.dtype).startswith(("torch.int", "torch.uint"))


def _gpu_keys(catalog: Catalog, table: LiveTable, keys: Any) -> tuple[Any, tuple[int, ...]]:
    """Keys that are on the device already stay there."""
    if _on_device(catalog, keys) and _is_integer(keys):
        return keys.long().contiguous().view(-1), tuple(keys.shape)
    return as_keys(keys, table.key_type)[:2]


def lookup(catalog: Catalog, table: LiveTable, keys: Any, out: Any, find: bool) -> Any:
    column, gpu = table.rows, catalog.gpu
    on_gpu = gpu is not None and column.placement.gpu
    flat, shape = _gpu_keys(catalog, table, keys) if on_gpu else as_keys(keys, table.key_type)[:2]
    size, full = len(flat) * column.dim, (*shape, column.dim)
    target: Any = None
    if out is not None:
        check_out(out, full)
        if on_gpu:
            target = out.view(-1) if _on_device(catalog, out) else None
        elif not is_tensor(out) or out.is_cpu:
            target = np.asarray(out).reshape(-1)
    direct = target is not None
    if gpu and on_gpu:
        target = target if direct else gpu.device.floats(size)
        (sources,) = gpu.lookup([column], [flat], [target])
    else:
        target = target if direct else _buffer(size)
        sources = catalog.host.lookup(column, flat, target)
    rows = out if direct else _deliver(keys, target.reshape(full), out)
    return (rows, _like(keys, (sources != ABSENT).reshape(shape))) if find else rows


def lookup_many(catalog: Catalog, request: Mapping[str, Any]) -> dict[str, Any]:
    results = dict.fromkeys(request)
    host, device = [], []
    for name, keys in request.items():
        table = catalog.table(name)
        if catalog.gpu and table.rows.placement.gpu:
            device.append((name, table.rows, *_gpu_keys(catalog, table, keys)))
        else:
            flat, shape, _ = as_keys(keys, table.key_type)
            host.append((name, table.rows, flat, shape))
    if host:
        _, columns, flats, _ = zip(*host, strict=True)
        out = _buffer(sum([len(flat) * column.dim for _, column, flat, _ in host]))
        catalog.host.lookup_many(columns, flats, out)
        stop = 0
        for name, column, flat, shape in host:
            start, stop = stop, stop + len(flat) * column.dim
            results[name] = _like(request[name], out[start:stop].reshape(*shape, column.dim))
    if catalog.gpu and device:
        _, columns, flats, _ = zip(*device, strict=True)
        outs = [catalog.gpu.device.floats(len(flat) * column.dim) for _, column, flat, _ in device]
        catalog.gpu.lookup(columns, flats, outs)
        for (name, column, _, shape), rows in zip(device, outs, strict=True):
            results[name] = _like(request[name], rows.reshape(*shape, column.dim))
    return results


def _checked_bags(size: int, offsets: Any, weights: Any) -> tuple[Array, Array | None]:
    scales = None if weights is None else as_floats(weights, (size,), "weights")
    return as_offsets(offsets, size), scales


def pool(
    catalog: Catalog, table: LiveTable, keys: Any, offsets: Any, weights: Any, mean: bool
) -> Any:
    column, gpu = table.rows, catalog.gpu
    on_gpu = gpu is not None and column.placement.gpu
    flat, shape = _gpu_keys(catalog, table, keys) if on_gpu else as_keys(keys, table.key_type)[:2]
    if len(shape) != 1:
        raise BadValueError(f"pool takes flat keys, which offsets cut into bags, not shape {shape}")
    if on_gpu and _checkable_on_device(catalog, len(flat), offsets, weights):
        bags = offsets.long().contiguous()
        scales = None if weights is None else weights.detach().float().contiguous()
    else:
        bags, scales = _checked_bags(len(flat), offsets, weights)
    size = (len(bags) - 1) * column.dim
    if gpu and on_gpu:
        out: Any = gpu.device.floats(size)
        if not gpu.pool(column, flat, bags, scales, mean, out):
            _checked_bags(len(flat), offsets, weights)  # raises, and says what is wrong
    else:
        out = _buffer(size)
        catalog.host.pool(column, flat, bags, scales, mean, out)
    return _like(keys, out.reshape(len(bags) - 1, column.dim))


def _checkable_on_device(catalog: Catalog, size: int, offsets: Any, weights: Any) -> bool:
    """Whether only their values could be wrong, which the tier checks without a second wait."""
    if not (_on_device(catalog, offsets) and _is_integer(offsets)):
        return False
    weights_fit = weights is None or (
        _on_device(catalog, weights) and weights.is_floating_point() and weights.shape == (size,)
    )
    return bool(offsets.ndim == 1 and len(offsets) and weights_fit)
