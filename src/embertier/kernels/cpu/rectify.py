"""The backward pass through a ReLU, in both layouts that a linear layer's products need."""

import numpy as np

from embertier.kernels.cpu.arrays import Floats2D
from embertier.kernels.cpu.jit import kernel
from embertier.kernels.cpu.machine import address_of, at, scratch_row
from embertier.kernels.cpu.parallel import share
from embertier.kernels.cpu.vector import load_float32, store, zeros16

TILE = 64  # samples


@kernel
def backward(
    threads: int,
    start: int,
    stop: int,
    gradient: Floats2D,
    out: Floats2D,
    passed: Floats2D,
    transposed: Floats2D,
) -> int:
    """A shared kernel over tiles. `transposed` is [units, samples], and the others the reverse.

    It may read 15 values past the end of `passed`, which `transposed` therefore follows in memory.
    """
    if threads:
        return int(share())
    (size, units), tile = gradient.shape, scratch_row()
    given, values = at(address_of(gradient), np.float32), at(address_of(out), np.float32)
    by_sample, by_unit = at(address_of(passed), np.float32), at(address_of(transposed), np.float32)
    for first in range(TILE * start, TILE * stop, TILE):
        last = min(first + TILE, size)
        for i in range(first * units, last * units):
            value = given[i]
            by_sample[i] = np.float32(0) if values[i] <= np.float32(0) else value
        for low in range(0, units, 16):  # rows lie a power of two apart, where caches hold few
            for sample in range(first, last):
                block = load_float32(address_of(passed), sample * units + low, zeros16())
                store(tile, 16 * (sample - first), block)
            for unit in range(low, min(low + 16, units)):
                for sample in range(first, last):
                    by_unit[unit * size + sample] = at(tile, np.float32)[
                        16 * (sample - first) + unit - low
                    ]
    return 0
