"""Making an index: int8 codes, their nearest centres, their blocks, and a map from keys.

A *part* is the address of a PART record. Row-major codes are int8 [n, 4 * quads].
"""

from typing import Annotated, Any

import numpy as np

from embertier.kernels.cpu import machine
from embertier.kernels.cpu.arrays import Blocks, Bytes2D, Codes, Floats1D, Floats2D, Ints1D
from embertier.kernels.cpu.hashing import cache_hash
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.lanes import at_least, dots, highest
from embertier.kernels.cpu.machine import address_of, at, lowest_bit, record
from embertier.kernels.cpu.parallel import share
from embertier.kernels.cpu.vector import load_float32, zeros64
from embertier.kernels.layout import LANES, SHRINK, Array

# The addresses of a part's arrays, and then its sizes. `search.part` describes them.
_OF_ROWS = "codes", "scales", "keys", "norms", "filled", "cells"
ARRAYS = (*_OF_ROWS, "starts", "guide", "guide_scales", "spans", "ratios")
PART = np.dtype(
    [(name, np.int64) for name in (*ARRAYS, "origins", "by_row", "quads", "lists", "size")],
    align=True,
)
_LEAST_SCALE = 2.0**-100  # it is still a normal float32 once it is shrunk
_ASSIGN_ROWS = 128
Lists = Annotated[Array, np.int32, 1]  # the number of each row's list


@inline
def precise_dot(a: int, b: int, dim: int) -> Any:
    """Of two float32 rows, in float64, where each product is exact."""
    x, y = at(a, np.float32), at(b, np.float32)
    s0 = s1 = s2 = s3 = 0.0
    for j in range(0, dim & -4, 4):
        s0 += np.float64(x[j]) * y[j]
        s1 += np.float64(x[j + 1]) * y[j + 1]
        s2 += np.float64(x[j + 2]) * y[j + 2]
        s3 += np.float64(x[j + 3]) * y[j + 3]
    for j in range(dim & -4, dim):
        s0 += np.float64(x[j]) * y[j]
    return (s0 + s1) + (s2 + s3)


@inline
def quantise_row(row: int, dim: int, unit: bool, codes: int) -> Any:
    """Write its codes, and give its float64 scale and norm. With `unit` it is normalised first."""
    most = np.int32(0)
    for j in range(dim):
        most = max(most, np.int32(at(row, np.int32)[j] & 0x7FFFFFFF))
    norm = np.sqrt(precise_dot(row, row, dim))
    divisor = norm if unit and most else 1.0
    scale = max(machine.bits_float(most) / divisor / 127, _LEAST_SCALE)
    factor = 1 / (scale * divisor)
    for j in range(dim):
        at(codes, np.int8)[j] = np.int32(np.rint(at(row, np.float32)[j] * factor))
    for j in range(dim, dim + 3 & -4):
        at(codes, np.int8)[j] = 0
    return scale if most else 0.0, norm / divisor


@inline
def excess_of(codes: int, quads: int) -> int:
    total = np.int32(0)
    for j in range(4 * quads):
        total = np.int32(total + at(codes, np.int8)[j])
    return 128 * int(total)


@kernel
def quantise(rows: Floats2D, unit: bool, codes: Codes, scales: Floats1D, norms: Floats1D) -> None:
    """From finite float32 rows [n, dim]. A row is within half its scale of scale * codes."""
    dim = rows.shape[1]
    for i in range(len(rows)):
        target = address_of(codes) + i * codes.shape[1]
        scale, norm = quantise_row(address_of(rows) + 4 * dim * i, dim, unit, target)
        scales[i], norms[i] = scale * SHRINK, norm * SHRINK


@kernel
def place(codes: Codes, picks: Ints1D, positions: Ints1D, blocks: Blocks) -> None:
    """Write row-major codes[picks] at their positions in uint8 blocks [n, quads, LANES, 4]."""
    quads = blocks.shape[1]
    for i in range(len(picks)):
        ahead = address_of(codes) + 4 * quads * picks[min(i + 8, len(picks) - 1)]
        for line in range(0, min(4 * quads, 512), 64):
            machine.prefetch(ahead + line)
        source = at(address_of(codes) + 4 * quads * picks[i], np.uint32)
        block, lane = positions[i] // LANES, positions[i] % LANES
        target = at(address_of(blocks) + 4 * (block * quads * LANES + lane), np.uint32)
        for j in range(quads):
            target[j * LANES] = source[j] ^ 0x80808080


@kernel
def assign(
    threads: int,
    start: int,
    stop: int,
    codes: Codes,
    guide: tuple[Blocks, Floats1D, int],
    work: Floats1D,
    nearest: Lists,
) -> int:
    """A shared kernel: the centre with the highest product for each row of codes.

    `guide` is the centres' (blocks, scales, count), and `work` is float32 [n].
    """
    if threads:
        return int(share())
    blocks, scales, count = guide
    quads = blocks.shape[1]
    for first in range(start, stop, _ASSIGN_ROWS):
        last = min(first + _ASSIGN_ROWS, stop)
        for i in range(first, last):
            work[i] = -np.inf
        for block in range((count + LANES - 1) // LANES):
            centres = address_of(blocks) + 4 * LANES * quads * block
            centre_scales = load_float32(address_of(scales), LANES * block, zeros64())
            for i in range(first, last):
                row = address_of(codes) + 4 * quads * i
                scores = dots(centres, row, quads, excess_of(row, quads)) * centre_scales
                best = highest(scores)
                if best > work[i]:
                    work[i] = best
                    nearest[i] = min(LANES * block + lowest_bit(at_least(scores, best)), count - 1)
    return 0


@kernel
def add_directions(
    codes: Codes, lists: Lists, sums: Annotated[Array, np.float64, 2], counts: Ints1D
) -> None:
    """Add each row that is not zero, at unit length, to the float64 sum and count of its list."""
    width = codes.shape[1]
    for i in range(len(codes)):
        row, squares = at(address_of(codes) + width * i, np.int8), np.int32(0)
        for j in range(width):
            squares = np.int32(squares + np.int32(row[j]) * np.int32(row[j]))
        if squares:
            total = at(address_of(sums) + 8 * width * lists[i], np.float64)
            factor = 1 / np.sqrt(np.float64(squares))
            for j in range(width):
                total[j] += row[j] * factor
            counts[lists[i]] += 1


@kernel
def group(lists: Lists, ends: Ints1D, members: Ints1D) -> None:
    """List the rows by their list. `ends` comes in as where each list starts."""
    for i in range(len(lists)):
        members[ends[lists[i]]] = i
        ends[lists[i]] += 1


@inline
def _cell(part: Any, key: int) -> int:
    """The cell that has the key's position + 1, or the empty one that would."""
    cells, size = at(part.cells, np.uint32), 2 * part.size
    cell = machine.scale_down(cache_hash(0, key), size)
    while cells[cell] and at(part.keys, np.int64)[cells[cell] - 1] != key:
        cell = cell + 1 if cell + 1 < size else 0
    return int(cell)


@inline
def _ask_for_cell(part: Any, keys: Array, i: int) -> None:
    key = keys[min(i + 16, len(keys) - 1)]
    machine.prefetch(part.cells + 4 * machine.scale_down(cache_hash(0, key), 2 * part.size))


@kernel
def enter(part: int, keys: Ints1D, positions: Ints1D) -> None:
    """Give positions to distinct keys that have none."""
    fields = record(part, PART)
    for i in range(len(keys)):
        _ask_for_cell(fields, keys, i)
        at(fields.keys, np.int64)[positions[i]] = keys[i]
        at(fields.cells, np.uint32)[_cell(fields, keys[i])] = positions[i] + 1


@kernel
def locate(part: int, keys: Ints1D, positions: Ints1D) -> None:
    """Each key's position, or -1."""
    fields = record(part, PART)
    for i in range(len(keys)):
        _ask_for_cell(fields, keys, i)
        positions[i] = np.int64(at(fields.cells, np.uint32)[_cell(fields, keys[i])]) - 1


@kernel
def copy_by_row(blocks: Blocks, rows: Bytes2D) -> None:
    """Copy uint8 blocks [n, quads, LANES, 4] to the starts of rows [n * LANES, width]."""
    quads = blocks.shape[1]
    for position in range(len(rows)):
        block, lane = position // LANES, position % LANES
        source = at(address_of(blocks) + 4 * (block * quads * LANES + lane), np.uint32)
        for j in range(quads):
            at(address_of(rows) + rows.shape[1] * position, np.uint32)[j] = source[j * LANES]
