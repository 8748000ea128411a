"""Merging the hits that several shards found for the same queries."""

from typing import Any

import numpy as np

from embertier.kernels.cpu.arrays import HitArrays, Ints1D
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, at, choose


@inline
def _row(hits: Any, q: int) -> Any:
    keys, scores = address_of(hits[0]), address_of(hits[1])
    width = hits[0].shape[1]
    return at(keys + 8 * width * q, np.int64), at(scores + 4 * width * q, np.float32)


@inline
def _take(one: Any, i: int, other: Any, j: int, is_best: bool, out: Any, place: int) -> int:
    """Write the better of two hits, or the worse. Gives 1 if that is `one`'s, and else 0."""
    key, score, other_key, other_score = one[0][i], one[1][i], other[0][j], other[1][j]
    is_one = (score > other_score) == is_best
    if score == other_score:
        is_one = (key < other_key) == is_best
    out[0][place] = choose(is_one, key, other_key)
    out[1][place] = max(score, other_score) if is_best else min(score, other_score)
    return int(is_one)


@kernel
def merge_best(given: HitArrays, places: Ints1D, hits: HitArrays, spare: HitArrays) -> None:
    """Merge more hits into those of the queries at `places`, and keep the best.

    All are contiguous (int64 keys, float32 scores, counts), best first, and `spare` is room for one
    query's. Of equal scores, the lower key goes first.
    """
    old = _row(spare, 0)
    for q in range(len(places)):
        new, out = _row(given, q), _row(hits, places[q])
        olds, news, i, j = hits[2][places[q]], given[2][q], 0, 0
        for n in range(olds):
            old[0][n], old[1][n] = out[0][n], out[1][n]
        hits[2][places[q]] = size = min(olds + news, hits[0].shape[1])
        while olds + news > size:
            step = _take(old, olds - 1, new, news - 1, False, out, 0)
            olds, news = olds - step, news - 1 + step
        # From both ends at once, since each step must wait for the one before it.
        while i < olds and j < news:
            step = _take(old, i, new, j, True, out, i + j)
            i, j = i + step, j + 1 - step
            if i < olds and j < news:
                step = _take(old, olds - 1, new, news - 1, False, out, olds + news - 1)
                olds, news = olds - step, news - 1 + step
        for n in range(i, olds):
            out[0][n + j], out[1][n + j] = old[0][n], old[1][n]
        for n in range(j, news):
            out[0][n + i], out[1][n + i] = new[0][n], new[1][n]
