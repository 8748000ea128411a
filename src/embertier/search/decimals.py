"""Decimals as arrays that NumPy can compare: whole numbers of their last digit.

They are int64 if all fit. Otherwise they are *wide*: big-endian bytes with the sign bit flipped,
which sort as the numbers do.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.kernels.layout import Array

MAX_DIGITS = 76


def decimal_type(whole_digits: int, scale: int) -> Any:
    """Floats stand in where no decimal has so many digits."""
    if (digits := max(whole_digits + scale, 1)) > MAX_DIGITS:
        return pa.float64()
    return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)


def is_wide(values: Array) -> bool:
    return values.dtype.kind == "S"


def _from_limbs(limbs: Array) -> Array:
    letters = np.ascontiguousarray(limbs[:, ::-1], ">i8").view(np.uint8)
    letters[:, 0] ^= 0x80
    wide: Array = letters.view(f"S{letters.shape[1]}")[:, 0]
    return wide


def unscaled(column: Any) -> Array:
    """Of an Arrow array, with 0 for null."""
    count, limbs = column.type.byte_width // 8, np.empty(0, np.int64)
    if len(column):
        limbs = np.frombuffer(column.buffers()[1], np.int64, count * (column.offset + len(column)))
    limbs = limbs.reshape(-1, count)[-len(column) :] * np.asarray(column.is_valid())[:, None]
    return limbs[:, 0] if (limbs[:, 1:] == limbs[:, :1] >> 63).all() else _from_limbs(limbs)


def widened(values: Array, width: int) -> Array:
    """From int64."""
    return _from_limbs(np.stack([values, *[values >> 63] * (width // 8 - 1)], axis=1))


def encoded(numbers: Iterable[int], width: int) -> Array:
    """From Python's integers. Those beyond the width become its ends, which no decimal reaches."""
    half = 1 << 8 * width - 1
    pieces = (min(max(number + half, 0), 2 * half - 1).to_bytes(width) for number in numbers)
    return np.frombuffer(b"".join(pieces), f"S{width}")


def compared(values: Array, sign: Callable[[Any, Any], Array], bound: Array) -> Array:
    """Wide values with one other, 64 bits at a time. NumPy would go byte by byte."""
    ends = bound.view(">u8").tolist()
    limbs = values.view(">u8").reshape(-1, len(ends))
    truths = sign(limbs[:, -1].astype(np.uint64), ends[-1])
    for i in reversed(range(len(ends) - 1)):
        limb = limbs[:, i].astype(np.uint64)
        is_tie = limb == ends[i]
        truths = (is_tie & truths) | (~is_tie & sign(limb, ends[i]))
    return truths


def as_arrow(values: Array, kind: Any) -> Any:
    """Decimals of 256 bits, from `values` of a decimal or an integer type."""
    if pa.types.is_integer(kind):
        return pa.array(values).cast(pa.decimal256(20, 0))
    wide_type = pa.decimal256(kind.precision, kind.scale)
    if not is_wide(values):
        return pa.array(values).cast(pa.decimal256(20, 0)).view(wide_type)
    letters = values.view(np.uint8).reshape(len(values), -1)[:, ::-1].copy()
    letters[values != b"", -1] ^= 0x80  # a position that was never set has only zeros
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(letters)]).cast(wide_type)


def as_floats(values: Array, kind: Any) -> Array:
    """The nearest float64 to each."""
    if not is_wide(values) and kind.scale <= 22 and ((values > -(2**53)) & (values < 2**53)).all():
        return values / float(10**kind.scale)  # both are exact, so this rounds once
    return np.asarray(as_arrow(values, kind).cast(pa.string()).cast(pa.float64()))
