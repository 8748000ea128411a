"""Routes a read to the host or the GPU, and gives the answer in the form that was asked in.

Callers hold the catalog's `reading` lock.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from embertier.api.keys import as_keys, as_offsets, is_tensor
from embertier.api.values import as_floats, check_out
from embertier.errors import BadValueError
from embertier.kernels.layout import ABSENT, Array
from embertier.store.catalog import Catalog
from embertier.store.system.memory import buffer
from embertier.store.tiers.column import LiveTable


def like(keys: Any, result: Any) -> Any:
    """A tensor on the keys' device if they are a tensor, and otherwise a NumPy array."""
    if type(keys) is not np.ndarray and is_tensor(keys):
        return sys.modules["torch"].as_tensor(result).to(keys.device)
    return result if type(result) is np.ndarray else result.cpu().numpy()


def deliver(keys: Any, result: Any, out: Any) -> Any:
    if out is None:
        return like(keys, result)
    out[...] = like(out, result)
    return out


def _on_device(catalog: Catalog, values: Any) -> bool:
    return catalog.gpu is not None and catalog.gpu.device.holds(values)


def _is_integer(tensor: Any) -> bool:
    return str(tensor.dtype).startswith(("torch.int", "torch.uint"))


def _route(catalog: Catalog, table: LiveTable, keys: Any) -> tuple[Any, Any, tuple[int, ...]]:
    """The GPU tier if it serves this table, else None; the flat keys; and their shape."""
    gpu = catalog.gpu if table.rows.placement.gpu else None
    if gpu and gpu.device.holds(keys) and _is_integer(keys):  # they stay on the device
        return gpu, keys.long().contiguous().view(-1), tuple(keys.shape)
    flat, shape, _ = as_keys(keys, table.key_type)
    return gpu, flat, shape


def lookup(catalog: Catalog, table: LiveTable, keys: Any, out: Any, find: bool) -> Any:
    column = table.rows
    gpu, flat, shape = _route(catalog, table, keys)
    size, full = len(flat) * column.dim, (*shape, column.dim)
    target: Any = None
    if out is not None:
        check_out(out, full)
        if gpu:
            target = out.view(-1) if _on_device(catalog, out) else None
        elif not is_tensor(out) or out.is_cpu:
            target = np.asarray(out).reshape(-1)
    direct = target is not None
    if gpu:
        target = target if direct else gpu.device.floats(size)
        (sources,) = gpu.lookup([column], [flat], [target])
    else:
        target = target if direct else buffer(size)
        sources = catalog.host.lookup(column, flat, target)
    rows = out if direct else deliver(keys, target.reshape(full), out)
    return (rows, like(keys, (sources != ABSENT).reshape(shape))) if find else rows


def lookup_many(catalog: Catalog, request: Mapping[str, Any]) -> dict[str, Any]:
    """One pass for the tables on the GPU, and one for each dtype and dim among the others."""
    results = dict(request)
    groups: defaultdict[tuple[int, int] | None, list[Any]] = defaultdict(list)
    for name, keys in request.items():
        table = catalog.table(name)
        gpu, flat, shape = _route(catalog, table, keys)
        groups[None if gpu else table.rows.form].append((name, table.rows, flat, shape))
    for form, group in groups.items():
        names, columns, flats, shapes = zip(*group, strict=True)
        if form:
            out = buffer(sum(map(len, flats)) * form[1])
            parts = catalog.host.lookup_many(columns, flats, out)
        elif catalog.gpu:
            parts = catalog.gpu.lookup_many(columns, flats)
        for name, flat, shape, rows in zip(names, flats, shapes, parts, strict=True):
            keys = results[name]  # plain, flat keys need nothing more
            results[name] = (
                rows if form and keys is flat else like(keys, rows.reshape(*shape, rows.shape[1]))
            )
    return results


def _checked_bags(size: int, offsets: Any, weights: Any) -> tuple[Array, Array | None]:
    scales = None if weights is None else as_floats(weights, (size,), "weights")
    return as_offsets(offsets, size), scales


def pool(
    catalog: Catalog, table: LiveTable, keys: Any, offsets: Any, weights: Any, mean: bool
) -> Any:
    column = table.rows
    gpu, flat, shape = _route(catalog, table, keys)
    if len(shape) != 1:
        raise BadValueError(f"pool takes flat keys, which offsets cut into bags, not shape {shape}")
    if gpu and _checkable_on_device(catalog, len(flat), offsets, weights):
        bags = offsets.long().contiguous()
        scales = None if weights is None else weights.detach().float().contiguous()
    else:
        bags, scales = _checked_bags(len(flat), offsets, weights)
    size = (len(bags) - 1) * column.dim
    if gpu:
        out: Any = gpu.device.floats(size)
        if not gpu.pool(column, flat, bags, scales, mean, out):
            _checked_bags(len(flat), offsets, weights)  # raises, and says what is wrong
    else:
        out = buffer(size)
        catalog.host.pool(column, flat, bags, scales, mean, out)
    return like(keys, out.reshape(len(bags) - 1, column.dim))


def _checkable_on_device(catalog: Catalog, size: int, offsets: Any, weights: Any) -> bool:
    """Whether only their values could be wrong, which the tier checks without a second wait."""
    if not (_on_device(catalog, offsets) and _is_integer(offsets)):
        return False
    weights_fit = weights is None or (
        _on_device(catalog, weights) and weights.is_floating_point() and weights.shape == (size,)
    )
    return bool(offsets.ndim == 1 and len(offsets) and weights_fit)
