"""Turning ids, as text, into keys."""

import numpy as np

from embertier.kernels.cpu.arrays import Ints1D
from embertier.kernels.cpu.hashing import xxh64
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import at, plus, read_half_word, times

_SPACE, _MINUS, _POINT, _COMMA, _ZERO = b" -.,0"
_TRUE, _FALS = (int.from_bytes(word, "little") for word in (b"true", b"fals"))
_LOWER = 0x20202020


@inline
def _key(address: int, size: int) -> int:
    text = at(address, np.uint8)
    negative = int(size > 1 and text[0] == _MINUS)
    value, i = 0, negative
    while i < size and _ZERO <= text[i] <= _ZERO + 9:
        value = plus(times(value, 10), text[i] - _ZERO)
        i += 1
    digits = i - negative
    if i < size - 1 and text[i] in (_POINT, _COMMA):  # 17.0, as a column of floats writes 17
        i += 1
        while i < size and text[i] == _ZERO:
            i += 1
    if i == size and 0 < digits <= 19 and (text[negative] != _ZERO or digits == 1):
        value = times(value, 1 - 2 * negative)
        if (value < 0) == (negative == 1):  # else it overflowed
            return int(value)
    word = read_half_word(address) | _LOWER if size >= 4 else 0
    if (size == 4 and word == _TRUE) or (size == 5 and word == _FALS and text[4] | 32 == ord("e")):
        return int(size == 4)
    return xxh64(address, size)


@kernel
def keys_of(text: int, offsets: int, keys: Ints1D) -> None:
    """The keys of an Arrow array of strings, given by the addresses of its buffers.

    An int64 in plain decimal is its own key, true and false are 1 and 0, and other text is hashed.
    Spaces around it do not count.
    """
    bounds, letters = at(offsets, np.int32), at(text, np.uint8)
    for i in range(len(keys)):
        start, stop = int(bounds[i]), int(bounds[i + 1])
        while start < stop and letters[start] == _SPACE:
            start += 1
        while start < stop and letters[stop - 1] == _SPACE:
            stop -= 1
        keys[i] = _key(text + start, stop - start)
