"""From float32 rows to stored bytes."""

from typing import Any

import numpy as np

from embertier.kernels.cpu.arrays import Bytes2D, Floats2D
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, at, bits_float, float_bits
from embertier.kernels.cpu.vector import first, load_float16, zeros1
from embertier.kernels.layout import BFLOAT16, FLOAT16, INFINITY_BITS, INT8

_FLOAT16_OVERFLOW = 65520.0  # the least value that rounds to infinity


@inline
def _half_bits(value: Any) -> int:
    """Round to the nearest float16, ties to even, without needing hardware for it."""
    bits = float_bits(value)
    size = bits & 0x7FFFFFFF
    if size < 113 << 23:  # adding 0.5 leaves a subnormal's digits in the lowest bits
        half = float_bits(bits_float(size) + np.float32(0.5)) - (126 << 23)
    else:
        half = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    return int(half | (bits >> 16 & 0x8000))


@inline
def _put(out: Any, start: int, bits: int, size: int) -> None:
    for byte in range(size):
        out[start + byte] = bits >> 8 * byte & 255


@inline
def _bounds(row: Any, dim: int) -> tuple[Any, Any]:
    low = high = row[0]
    for j in range(1, dim):
        low, high = min(low, row[j]), max(high, row[j])
    return low, high


@inline
def _encode_float16(row: Any, dim: int, target: int) -> bool:
    out, overflow = at(target, np.uint16), False
    for j in range(dim):
        overflow |= abs(row[j]) >= _FLOAT16_OVERFLOW
        out[j] = _half_bits(row[j])
    return not overflow


@inline
def _encode_bfloat16(row: Any, dim: int, target: int) -> bool:
    out, overflow = at(target, np.uint16), False
    for j in range(dim):
        bits = float_bits(row[j])
        bits += 0x7FFF + (bits >> 16 & 1)
        overflow |= bits & INFINITY_BITS == INFINITY_BITS
        out[j] = bits >> 16
    return not overflow


@inline
def _encode_int8(row: Any, dim: int, target: int) -> bool:
    out = at(target, np.uint8)
    low, high = _bounds(row, dim)
    span = high - low
    scale = span / np.float32(255)
    if span >= 1e-3:
        inverse = np.float32(255) / (span + np.float32(1e-8))
        for j in range(dim):
            out[j] = np.int32(np.rint((row[j] - low) * inverse))
    elif scale > 0:  # FBGEMM's 1e-8 above would distort a row this narrow
        for j in range(dim):
            out[j] = np.int32(min(np.rint((row[j] - low) / scale), np.float32(255)))
    _put(out, dim, float_bits(scale), 4)
    _put(out, dim + 4, float_bits(low), 4)
    return bool(np.isfinite(scale * np.float32(255) + low))


@inline
def _encode_int4(row: Any, dim: int, target: int) -> bool:
    out = at(target, np.uint8)
    tail = (dim + 1) // 2
    low, high = _bounds(row, dim)
    if abs(low) >= _FLOAT16_OVERFLOW:
        return False
    _put(out, tail + 2, _half_bits(low), 2)
    bias = first(load_float16(target + tail, 1, zeros1()))
    scale = (high - bias) / np.float32(15)
    if scale >= _FLOAT16_OVERFLOW:
        return False
    bits = _half_bits(scale)
    _put(out, tail, bits if bits & 0x7FFF else _half_bits(np.float32(1)), 2)
    inverse = np.float32(1) / first(load_float16(target + tail, 0, zeros1()))
    for j in range(dim):
        code = min(max(np.rint((row[j] - bias) * inverse), np.float32(0)), np.float32(15))
        out[j >> 1] |= np.int32(code) << 4 * (j & 1)
    return True


@kernel
def encode(dtype: int, rows: Floats2D, out: Bytes2D) -> int:
    """Encode finite float32 rows [n, dim] into zeroed uint8 [n, row_bytes].

    `dtype` is not FLOAT32. Returns the first row that overflows it, or -1.
    """
    dim = rows.shape[1]
    for i in range(len(rows)):
        row = at(address_of(rows) + 4 * dim * i, np.float32)
        target = address_of(out) + out.shape[1] * i
        if dtype == FLOAT16:
            fits = _encode_float16(row, dim, target)
        elif dtype == BFLOAT16:
            fits = _encode_bfloat16(row, dim, target)
        elif dtype == INT8:
            fits = _encode_int8(row, dim, target)
        else:
            fits = _encode_int4(row, dim, target)
        if not fits:
            return i
    return -1
