"""Checks of what users pass to an index: queries, filters, exclusions and attributes."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.api.indexes import Columns
from embertier.api.keys import as_keys, is_tensor
from embertier.api.values import as_floats, real_number
from embertier.errors import BadTypeError, BadValueError
from embertier.kernels.layout import Array
from embertier.search import syntax
from embertier.search.attributes import KEY
from embertier.search.searching import Request
from embertier.search.values import Binder, Bound
from embertier.store.options import whole_number

MAX_HITS = 2**31 - 1
_MAPPINGS = dict, Mapping  # the first is much quicker to check
_MOST_TEXTS = 16  # past which filters that differ only in their values are parsed as one


def as_vectors(queries: Any, dim: int) -> Array:
    """Float32 [n, dim]. One vector is a batch of one."""
    try:
        size = len(queries)
        first = queries[0] if size and not hasattr(queries, "iloc") else ()
    except (TypeError, KeyError):
        raise BadTypeError(f"queries must be an array [n, {dim}], not {queries!r:.60}") from None
    single = getattr(first, "ndim", hasattr(first, "__len__")) == 0
    return as_floats(queries, (dim,) if single else (size, dim), "queries").reshape(-1, dim)


def _one_each(given: Any, name: str, size: int) -> list[Any]:
    if isinstance(given, str | bytes | Mapping | set) or not hasattr(given, "__len__"):
        raise BadTypeError(f"{name} must be a list with one for each query, not {given!r:.60}")
    if len(given) != size:
        raise BadValueError(f"{name} has {len(given)} entries, and there are {size} queries")
    return list(given)


def _bound(binder: Binder, text: Any, params: Any, by_shape: bool = False) -> Bound | None:
    if not (text is None or isinstance(text, str)):
        raise BadTypeError(f"a filter must be a string or None, not {text!r:.60}")
    if not (params is None or isinstance(params, _MAPPINGS)):
        raise BadTypeError(f"params must be a dict, or a list of them, not {params!r:.60}")
    if text and by_shape:
        shape, values = syntax.shape_of(text)
        with suppress(BadValueError):  # which is to point at the text as it was written
            return binder.bind(shape, {**params, **values} if params else values)
    return None if text is None else binder.bind(text, params or {})


def _ids(given: Any, key_type: str) -> tuple[Array, tuple[int, ...]]:
    """Nothing here fails on an unknown key, so ids that were read as numbers would go unnoticed."""
    keys, shape, strings = as_keys(given, key_type)
    if key_type == "str" and not strings and keys.any() and not (keys >> 32).any():
        raise BadTypeError(
            "this table has string keys, and these numbers are no hashes; convert them with str"
        )
    return keys, shape


def _excluded(keys: Any, key_type: str) -> Array:
    keys = () if keys is None else list(keys) if isinstance(keys, set | frozenset) else keys
    flat, shape = _ids(keys, key_type)
    if not shape:
        raise BadTypeError("exclude must have a list of keys for each query, as in [[3, 4], []]")
    return flat


def as_request(
    vectors: Array, k: Any, recall: Any, where: Any, params: Any, exclude: Any, key_type: str
) -> Request:
    size, k = len(vectors), whole_number(k, "k", 1, MAX_HITS)
    if size * k > MAX_HITS:
        raise BadValueError(f"a call gives at most {MAX_HITS} hits, not {size} times {k}")
    if not (recall := real_number(recall, "recall", 0, 1)):
        raise BadValueError("recall must be above 0")
    one_text, one_params = isinstance(where, str | None), isinstance(params, Mapping | None)
    if one_text and one_params:
        filters, which = [_bound(Binder(), where, params)], np.zeros(size, np.int64)
    else:
        texts = [where] * size if one_text else _one_each(where, "where", size)
        values = [params] * size if one_params else _one_each(params, "params", size)
        binder, numbers = Binder(), dict[Bound | None, int]()  # of the distinct filters
        are_many = len({text for text in texts if isinstance(text, str)}) > _MOST_TEXTS
        bounds = map(partial(_bound, binder, by_shape=are_many), texts, values)
        which = np.array([numbers.setdefault(bound, len(numbers)) for bound in bounds], np.int64)
        filters = list(numbers)
    if exclude is not None:
        lists = _one_each(exclude, "exclude", size)
        distinct = {id(keys): keys for keys in lists}
        flat = {number: _excluded(keys, key_type) for number, keys in distinct.items()}
        exclude = [flat[id(keys)] for keys in lists]
    return Request(vectors, k, recall, filters, which, exclude)


def _inferred(values: Any) -> Any:
    """Left to itself, Arrow cuts the times that follow a date to days, and all to microseconds."""
    column = pa.array(values, from_pandas=True)
    is_list = pa.types.is_list(column.type)
    kind = column.type.value_type if is_list else column.type
    if not pa.types.is_temporal(kind) or str(getattr(values, "dtype", "object")) != "object":
        return column
    lists = compress(values, column.is_valid().to_pylist()) if is_list else [values]
    times = [item for item in chain.from_iterable(lists) if isinstance(item, datetime)]
    if pa.types.is_date(kind) and any(time == time for time in times):  # NaT is none
        raise TypeError("it has both dates and timestamps")
    if any(getattr(time, "nanosecond", 0) > 0 for time in times):
        kind = pa.timestamp("ns", kind.tz)
        return pa.array(values, pa.list_(kind) if is_list else kind, from_pandas=True)
    return column


def _column(values: Any, name: Any, size: int) -> Any:
    if not isinstance(name, str):
        raise BadTypeError(f"an attribute's name must be a string, not {name!r}")
    values = values.numpy(force=True) if is_tensor(values) else values
    try:
        if isinstance(values, str | bytes | Mapping | set):
            raise TypeError("it is no list or array")
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = _inferred(list(values) if getattr(values, "ndim", 1) == 2 else values)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise BadTypeError(
            f"the attribute {name!r} must be a column of one type: {error}"
        ) from None
    if len(values) != size:
        raise BadValueError(f"the attribute {name!r} has {len(values)} values for {size} keys")
    return values


def as_attributes(given: Any, key_type: str) -> Columns:
    if is_pandas := hasattr(given, "reset_index"):
        given = given.reset_index() if KEY not in given and KEY in given.index.names else given
    if is_pandas or isinstance(given, Mapping):
        pairs = list(given.items())
    elif hasattr(given, "__arrow_c_stream__"):
        pairs = list(zip((table := pa.table(given)).column_names, table.columns, strict=True))
    else:
        raise BadTypeError(
            f"attributes must be Arrow, pandas or a dict of columns, not {given!r:.60}"
        )
    columns = dict(pairs)
    if KEY not in columns or len(columns) < len(pairs):
        names = ", ".join(str(name) for name, _ in pairs[:20])
        raise BadValueError(
            f'attributes need a column "key", and no name twice; they have: {names}'
        )
    keys, shape = _ids(columns.pop(KEY), key_type)
    if len(shape) != 1:
        raise BadValueError(f'the column "key" must be flat, not of shape {shape}')
    return Columns(keys, {n: _column(values, n, len(keys)) for n, values in columns.items()})
