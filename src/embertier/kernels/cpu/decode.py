"""From stored rows at addresses to float32, one by one or summed.

`dtype` is always a constant, so each caller compiles only the code of its own. A *form* is (dim,
width in bytes, default), and the addresses MISS and ABSENT give the default.
"""

from typing import Any

import numpy as np

from embertier.kernels.cpu import vector
from embertier.kernels.cpu.ahead import AHEAD, ask_for_rest
from embertier.kernels.cpu.jit import inline
from embertier.kernels.cpu.machine import at, bits_float, keep_loops_rolled
from embertier.kernels.cpu.vector import first, spread, store, zeros1, zeros4, zeros16, zeros64
from embertier.kernels.layout import ABSENT, BFLOAT16, FLOAT16, FLOAT32, INT8, Array

_STREAM_BYTES = 4 << 20  # a larger output would only push the hot rows out of the CPU's caches


@inline
def form_of(job: Array) -> Any:
    """The form in an int64 job of (dtype, dim, width, the default's float32 bits, ...)."""
    return job[1], job[2], bits_float(job[3])


@inline
def plain_form(dim: int) -> Any:
    """That of float32 rows which are all there."""
    return dim, 4 * dim, np.float32(0)


@inline
def _stored(dtype: int, dim: int, row: int, j: int, like: Any) -> Any:
    if dtype == FLOAT32:
        return vector.load_float32(row, j, like)
    if dtype == FLOAT16:
        return vector.load_float16(row, j, like)
    if dtype == BFLOAT16:
        return vector.load_bfloat16(row, j, like)
    if dtype == INT8:
        scale = first(vector.load_float32(row + dim, 0, zeros1()))
        bias = first(vector.load_float32(row + dim, 1, zeros1()))
        return vector.load_bytes(row, j, like) * spread(scale, like) + spread(bias, like)
    scale = first(vector.load_float16(row + (dim + 1 >> 1), 0, zeros1()))
    bias = first(vector.load_float16(row + (dim + 1 >> 1), 1, zeros1()))
    return vector.load_nibbles(row, j, like) * spread(scale, like) + spread(bias, like)


@inline
def _values(dtype: int, form: Any, row: int, j: int, like: Any) -> Any:
    return spread(form[2], like) if row <= ABSENT else _stored(dtype, form[0], row, j, like)


@inline
def is_streamed(out: int, dim: int, size: int) -> bool:
    """Whether `size` values in rows from `out` on are many, and in whole cache lines."""
    return 4 * size >= _STREAM_BYTES and not (out | 4 * dim) & 63


@inline
def put(out: int, j: int, values: Any, streamed: bool) -> None:
    if streamed:
        vector.stream(out, j, values)
    else:
        store(out, j, values)


@inline
def decode_row(dtype: int, form: Any, row: int, out: int, streamed: bool) -> None:
    keep_loops_rolled()
    dim, j = form[0], 0
    while j + 64 <= dim:
        put(out, j, _values(dtype, form, row, j, zeros64()), streamed)
        j += 64
    while j + 16 <= dim:
        put(out, j, _values(dtype, form, row, j, zeros16()), streamed)
        j += 16
    while j + 4 <= dim:
        store(out, j, _values(dtype, form, row, j, zeros4()))
        j += 4
    while j < dim:
        store(out, j, _values(dtype, form, row, j, zeros1()))
        j += 1


@inline
def _sum_block(dtype: int, form: Any, bag: Any, j: int, total: Any) -> Any:
    keep_loops_rolled()
    addresses, weights, start, stop, known, mean, all_found = bag
    sources, factors = at(addresses, np.int64), at(weights, np.float32)
    ahead = 0 if j else min(AHEAD, known - stop)
    if all_found and not weights:
        for i in range(start, stop):
            ask_for_rest(addresses, i + ahead, form[1])
            total = total + _stored(dtype, form[0], sources[i], j, total)
    else:
        for i in range(start, stop):
            ask_for_rest(addresses, i + ahead, form[1])
            weight = factors[i] if weights else np.float32(1)
            total = total + _values(dtype, form, sources[i], j, total) * spread(weight, total)
    return total / spread(stop - start, total) if mean and stop > start else total


@inline
def pool_bag(dtype: int, form: Any, bag: Any, out: int, streamed: bool) -> None:
    """A bag is (sources, weights or 0, start, stop, the end of all bags, mean, all found).

    The first two are addresses, of int64 and of float32. The caller asks for the starts of rows,
    as far as AHEAD past `stop`.
    """
    keep_loops_rolled()
    dim, j = form[0], 0
    while j + 64 <= dim:
        put(out, j, _sum_block(dtype, form, bag, j, zeros64()), streamed)
        j += 64
    while j + 16 <= dim:
        put(out, j, _sum_block(dtype, form, bag, j, zeros16()), streamed)
        j += 16
    while j + 4 <= dim:
        store(out, j, _sum_block(dtype, form, bag, j, zeros4()))
        j += 4
    while j < dim:
        store(out, j, _sum_block(dtype, form, bag, j, zeros1()))
        j += 1
