"""Questions about arguments, which NumPy would answer with temporary arrays."""

import numpy as np

from embertier.kernels.cpu.arrays import Floats1D, Ints1D
from embertier.kernels.cpu.jit import kernel
from embertier.kernels.cpu.machine import address_of, at, bits_float
from embertier.kernels.layout import INFINITY_BITS


@kernel
def first_not_finite(values: Floats1D) -> int:
    """The index of the first NaN or infinity among flat float32 values, or -1."""
    bits = at(address_of(values), np.int32)
    for start in range(0, len(values), 1024):
        stop = min(start + 1024, len(values))
        bad = False
        for i in range(start, stop):
            bad |= bits[i] & INFINITY_BITS == INFINITY_BITS
        if bad:
            for i in range(start, stop):
                if bits[i] & INFINITY_BITS == INFINITY_BITS:
                    return i
    return -1


@kernel
def largest(values: Floats1D) -> float:
    """The greatest size among flat float32 values. It is NaN if any of them is."""
    bits, most = at(address_of(values), np.int32), np.int32(0)
    for i in range(len(values)):
        most = max(most, np.int32(bits[i] & 0x7FFFFFFF))
    return float(bits_float(most))


@kernel
def are_offsets(offsets: Ints1D, size: int) -> bool:
    """Whether int64 values go from 0 to `size` and never fall."""
    rising = len(offsets) > 0 and offsets[0] == 0 and offsets[-1] == size
    values = at(address_of(offsets), np.int64)
    for i in range(1, len(offsets)):
        rising &= values[i - 1] <= values[i]
    return bool(rising)
