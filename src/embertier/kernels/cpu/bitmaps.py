"""Bitmaps over an index's positions, with an int64 for each block."""

from typing import Any

import numpy as np

from embertier.kernels.cpu.arrays import Floats2D, Ints1D
from embertier.kernels.cpu.codes import PART
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.lanes import count_bits, counting_from, store_chosen
from embertier.kernels.cpu.machine import address_of, at, record
from embertier.kernels.cpu.vector import load_float32, store, zeros64
from embertier.kernels.layout import LANES

STAGE_LANES = 3 * LANES


@kernel
def set_bits(bits: Ints1D, positions: Ints1D, value: bool) -> None:
    """In an int64 bitmap. Positions below 0 are passed over."""
    for position in positions:
        if position >= 0:
            bit = 1 << position % LANES
            word = bits[position // LANES]
            bits[position // LANES] = word | bit if value else word & ~bit


@kernel
def survey(bits: Ints1D, filled: Ints1D) -> tuple[int, int, float]:
    """The set bits: all, and those in the blocks of `filled`; and their scatter over those blocks.

    That is the sum of squares of what each block has beyond its fair share.
    """
    inside = rows = squares = mixed = row_squares = 0
    for block in range(len(filled)):
        chosen, size = count_bits(bits[block]), count_bits(filled[block])
        inside, rows, squares = inside + chosen, rows + size, squares + chosen * chosen
        mixed, row_squares = mixed + chosen * size, row_squares + size * size
    count, share = inside, inside / max(rows, 1)
    for block in range(len(filled), len(bits)):
        count += count_bits(bits[block])
    return count, inside, squares - 2 * share * mixed + share * share * row_squares


@inline
def _emit(stage: int, target: Any, block: int, rows: int, norms: Any) -> None:
    """Move a block from the stage, whose lines are the quads, the scales and the origins."""
    for line in range(target.quads + 2):
        staged = stage + 4 * STAGE_LANES * line
        if line < target.quads:
            array, place = target.codes, LANES * (block * target.quads + line)
        else:
            array, place = target.scales if line == target.quads else target.origins, LANES * block
        store(array, place, load_float32(staged, 0, zeros64()))
        store(staged, 0, load_float32(staged, LANES, zeros64()))
    at(target.filled, np.int64)[block] = -1 if rows >= LANES else (1 << rows) - 1
    at(target.norms, np.float32)[2 * block], at(target.norms, np.float32)[2 * block + 1] = norms


@kernel
def extract(source: int, bits: Ints1D, target: int, stage: Floats2D) -> None:
    """Pack the rows of a bitmap into the same lists of another part, and note their origins.

    `stage` is float32 [quads + 2, STAGE_LANES].
    """
    base, packed, lines = record(source, PART), record(target, PART), address_of(stage)
    starts, norms, done = at(base.starts, np.int64), at(base.norms, np.float32), 0
    for number in range(base.lists):
        rows, high, low = 0, np.float32(0), np.float32(0)
        for block in range(starts[number], starts[number + 1]):
            chosen = bits[block]
            if not chosen:
                continue
            high = high if rows else norms[2 * block]
            low = norms[2 * block + 1]
            end = lines + 4 * rows
            for quad in range(base.quads):
                codes = load_float32(base.codes, LANES * (block * base.quads + quad), zeros64())
                store_chosen(end, codes, chosen)
                end += 4 * STAGE_LANES
            store_chosen(end, load_float32(base.scales, LANES * block, zeros64()), chosen)
            store_chosen(end + 4 * STAGE_LANES, counting_from(LANES * block), chosen)
            rows += count_bits(chosen)
            if rows >= LANES:
                _emit(lines, packed, done, rows, (high, low))
                rows, high, done = rows - LANES, norms[2 * block], done + 1
        if rows:
            _emit(lines, packed, done, rows, (high, low))
            done += 1
        at(packed.starts, np.int64)[number + 1] = done
