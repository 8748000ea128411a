"""DLRM's dot products of all pairs of a sample's vectors, with no temporary arrays.

The vectors are float32: `dense` [batch, dim], then `sparse` [batch, features, dim]. A sample's
output is its dense vector, then the products of pairs (i, j) with i < j, by i and then j. Both are
shared kernels over the samples.
"""

from typing import Any

import numpy as np

from embertier.kernels.cpu import vector
from embertier.kernels.cpu.arrays import Floats2D, Floats3D, Ints2D
from embertier.kernels.cpu.decode import is_streamed, put
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, at, keep_loops_rolled, scratch_row
from embertier.kernels.cpu.parallel import share
from embertier.kernels.cpu.vector import load_float32, spread, store
from embertier.kernels.layout import MAX_DIM, Array

MAX_VECTORS = MAX_DIM // 2  # their addresses fill a scratch row


@inline
def _list_vectors(dense: Array, sparse: Array, sample: int, addresses: Any) -> None:
    _, features, dim = sparse.shape
    addresses[0] = address_of(dense) + 4 * dim * sample
    for i in range(features):
        addresses[i + 1] = address_of(sparse) + 4 * dim * (sample * features + i)


@inline
def _dot(a: int, b: int, dim: int) -> Any:
    lanes = vector.zeros16()
    for j in range(0, dim & -16, 16):
        lanes = lanes + load_float32(a, j, lanes) * load_float32(b, j, lanes)
    total = vector.sum_of(lanes)
    for j in range(dim & -16, dim):
        total += at(a, np.float32)[j] * at(b, np.float32)[j]
    return total


@inline
def _blend(terms: Any, j: int, total: Any) -> Any:
    keep_loops_rolled()
    vectors, scales, count = terms
    for i in range(count):
        total = total + load_float32(vectors[i], j, total) * spread(scales[i], total)
    return total


@kernel
def forward(
    threads: int, start: int, stop: int, dense: Floats2D, sparse: Floats3D, out: Floats2D
) -> int:
    if threads:
        return int(share())
    keep_loops_rolled()
    count, dim, vectors = sparse.shape[1] + 1, sparse.shape[2], at(scratch_row(), np.int64)
    for sample in range(start, stop):
        _list_vectors(dense, sparse, sample, vectors)
        row, place = at(address_of(out) + 4 * out.shape[1] * sample, np.float32), dim
        for j in range(dim):
            row[j] = at(vectors[0], np.float32)[j]
        for i in range(count):
            for j in range(i + 1, count):
                row[place] = _dot(vectors[i], vectors[j], dim)
                place += 1
    return 0


@kernel
def backward(
    threads: int,
    start: int,
    stop: int,
    given: tuple[Floats2D, Floats3D],
    places: Ints2D,
    gradient: Floats2D,
    outs: tuple[Floats2D, Floats3D],
) -> int:
    """`given` and `outs` are (dense, sparse). `gradient` has pair (i, j) at places[i, j]."""
    if threads:
        return int(share())
    keep_loops_rolled()
    count, dim, scales = len(places), given[1].shape[2], scratch_row()
    vectors, targets = at(scratch_row(), np.int64), at(scratch_row(), np.int64)
    streamed = is_streamed(address_of(outs[1]), dim, outs[1].size)
    for sample in range(start, stop):
        _list_vectors(given[0], given[1], sample, vectors)
        _list_vectors(outs[0], outs[1], sample, targets)
        row = at(address_of(gradient) + 4 * gradient.shape[1] * sample, np.float32)
        for i in range(count):
            columns = at(address_of(places) + 8 * count * i, np.int64)
            for j in range(count):
                at(scales, np.float32)[j] = row[columns[j]]
            at(scales, np.float32)[i] = 0
            terms = vectors, at(scales, np.float32), count
            for j in range(0, dim & -64, 64):
                put(targets[i], j, _blend(terms, j, vector.zeros64()), streamed and i > 0)
            for j in range(dim & -64, dim & -16, 16):
                store(targets[i], j, _blend(terms, j, vector.zeros16()))
            for j in range(dim & -16, dim):
                store(targets[i], j, _blend(terms, j, vector.zeros1()))
        for j in range(dim):
            at(targets[0], np.float32)[j] += row[j]
    vector.end_streaming()
    return 0
