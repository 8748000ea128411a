"""Summing the gradients that come back for pooled rows. The arguments are as in `bags`."""

from typing import Any

import numpy as np

from embertier.kernels.cpu import vector
from embertier.kernels.cpu.ahead import AHEAD, ask_past_start
from embertier.kernels.cpu.arrays import Floats1D, Floats2D, Floats3D, Ints1D, Ints2D
from embertier.kernels.cpu.decode import is_streamed, put
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, at, keep_loops_rolled, prefetch_far
from embertier.kernels.cpu.parallel import share
from embertier.kernels.cpu.vector import load_float32, spread, store
from embertier.kernels.layout import MAX_GRADIENT, Array

BLOCK_VALUES = 16


@inline
def _scale(weights: Array, i: int, mean: bool, length: int) -> Any:
    scale = weights[i] if len(weights) else np.float32(1)
    return scale / np.float32(length) if mean else scale


@kernel
def copy(
    threads: int, start: int, stop: int, values: Floats1D, out: Floats1D, factor: float
) -> int:
    """A shared kernel over blocks. Gives 0 if `factor` times each value is below MAX_GRADIENT."""
    if threads:
        return int(share())
    first, last = BLOCK_VALUES * start, min(BLOCK_VALUES * stop, len(out))
    whole, squares = max(last & -BLOCK_VALUES, first), vector.zeros16()
    streamed = is_streamed(address_of(out), BLOCK_VALUES, len(out))
    for j in range(first, whole, BLOCK_VALUES):
        block = load_float32(address_of(values), j, squares)
        squares = squares + block * block
        put(address_of(out), j, block, streamed)
    vector.end_streaming()
    total = vector.sum_of(squares)
    for j in range(whole, last):
        out[j] = values[j]
        total += values[j] * values[j]
    return 0 if factor * np.sqrt(total) < MAX_GRADIENT else 1


@kernel
def list_terms(
    inverse: Ints1D,
    repeats: Ints1D,
    offsets: Ints1D,
    weights: Floats1D,
    mean: bool,
    gradients: Floats3D,
    ends: Ints1D,
    terms: Ints1D,
    scales: Floats1D,
) -> None:
    """List what `sum_gradients` would add up, so that a step can do so with no buffer in between.

    Row r gets terms[ends[r]:ends[r + 1]], which are addresses, times `scales` unless that is empty.
    """
    size, features, dim = gradients.shape
    cursors, total = at(address_of(ends) + 8, np.int64), 0
    ends[0] = 0
    for row in range(len(repeats)):
        cursors[row] = total
        total += repeats[row]
    for feature in range(features):
        for sample in range(size):
            gradient = address_of(gradients) + 4 * dim * (sample * features + feature)
            begin, end = offsets[feature * size + sample], offsets[feature * size + sample + 1]
            for i in range(begin, end):
                place = cursors[inverse[i]]
                terms[place], cursors[inverse[i]] = gradient, place + 1
                if len(scales):
                    scales[place] = _scale(weights, i, mean, end - begin)


@inline
def _sum_block(terms: Any, j: int, total: Any) -> Any:
    addresses, scales, start, stop = terms
    if scales:
        for i in range(start, stop):
            term = load_float32(at(addresses, np.int64)[i], j, total)
            total = total + term * spread(at(scales, np.float32)[i], total)
    else:
        for i in range(start, stop):
            total = total + load_float32(at(addresses, np.int64)[i], j, total)
    return total


@inline
def sum_row(terms: Any, dim: int, out: int) -> None:
    """`terms` is (the address of the terms, that of their scales or 0, start, stop)."""
    for j in range(0, dim & -64, 64):
        store(out, j, _sum_block(terms, j, vector.zeros64()))
    for j in range(dim & -64, dim & -16, 16):
        store(out, j, _sum_block(terms, j, vector.zeros16()))
    for j in range(dim & -16, dim):
        store(out, j, _sum_block(terms, j, vector.zeros1()))


@kernel
def sum_terms(ends: Ints1D, terms: Ints1D, scales: Floats1D, out: Floats2D) -> None:
    """Add up what `list_terms` gave, into out [rows, dim]."""
    dim, factors = out.shape[1], address_of(scales) if len(scales) else 0
    for row in range(len(out)):
        listed = address_of(terms), factors, ends[row], ends[row + 1]
        sum_row(listed, dim, address_of(out) + 4 * dim * row)


@inline
def _prefetch(row: int, dim: int) -> None:
    prefetch_far(row)
    ask_past_start(row, 4 * dim)


@inline
def _add(total: int, gradient: int, scale: Any, is_first: bool, j: int, zeros: Any) -> Any:
    """Gives the squares of what it added."""
    before = zeros if is_first else load_float32(total, j, zeros)
    term = load_float32(gradient, j, zeros) * spread(scale, zeros)
    store(total, j, before + term)
    return term * term


@kernel
def sum_gradients(
    threads: int,
    start: int,
    stop: int,
    parts: Ints2D,
    inverse: Ints1D,
    offsets: Ints1D,
    weights: Floats1D,
    mean: bool,
    gradients: Floats3D,
    out: Floats2D,
) -> int:
    """A shared kernel over tables, which adds each row's gradients in order into out [rows, dim].

    Table t has the features from parts[0, t] and the rows from parts[1, t], up to the next's.
    Returns 0 if the terms are so small that every sum is sure to be below MAX_GRADIENT.
    """
    if threads:
        return int(share())
    keep_loops_rolled()
    size, features, dim = gradients.shape
    rows, unseen = at(address_of(inverse), np.int64), parts[1, start]
    last = offsets[parts[0, stop] * size] - 1
    squares, other_squares = vector.zeros16(), vector.zeros1()
    for feature in range(parts[0, start], parts[0, stop]):
        for sample in range(size):
            gradient = address_of(gradients) + 4 * dim * (sample * features + feature)
            _prefetch(gradient + 4 * dim * features * AHEAD, dim)
            begin, end = offsets[feature * size + sample], offsets[feature * size + sample + 1]
            for i in range(begin, end):
                _prefetch(address_of(out) + 4 * dim * rows[min(i + AHEAD, last)], dim)
                scale = _scale(weights, i, mean, end - begin)
                total, is_first = address_of(out) + 4 * dim * rows[i], rows[i] == unseen
                unseen += is_first
                for j in range(0, dim & -16, 16):
                    squares = squares + _add(total, gradient, scale, is_first, j, vector.zeros16())
                for j in range(dim & -16, dim):
                    added = _add(total, gradient, scale, is_first, j, vector.zeros1())
                    other_squares = other_squares + added
    most = np.sqrt(vector.sum_of(squares) + vector.first(other_squares))
    return 0 if 2 * len(inverse) * most < MAX_GRADIENT else 1
