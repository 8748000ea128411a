"""Pooling rows for a model, and summing the gradients that come back.

Bags go feature by feature, as TorchRec's do, and their pooled rows are [batch, features, dim]. Key
i of the bags has row inverse[i], and rows are numbered in order of first appearance. `weights` is
float32, and empty for none.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from embertier.kernels.cpu import vector
from embertier.kernels.cpu.ahead import AHEAD, ask_for_starts, ask_past_start
from embertier.kernels.cpu.arrays import Floats1D, Floats2D, Floats3D, Ints1D, Ints2D
from embertier.kernels.cpu.decode import form_of, is_streamed, plain_form, pool_bag
from embertier.kernels.cpu.jit import inline, kernel, kernel_per_dtype
from embertier.kernels.cpu.machine import address_of, at, keep_loops_rolled, prefetch_far
from embertier.kernels.cpu.parallel import share
from embertier.kernels.cpu.vector import load_float32, spread, store
from embertier.kernels.layout import FLOAT32, Array


@kernel_per_dtype
def pool(dtype: int) -> Callable[..., int]:
    def run(
        threads: int,
        start: int,
        stop: int,
        job: Ints1D,
        rows: Ints1D,
        inverse: Ints1D,
        sources: Ints1D,
        offsets: Ints1D,
        weights: Floats1D,
        mean: bool,
        all_found: bool,
        out: Floats3D,
    ) -> int:
        """A shared kernel over the bags. `rows` has addresses, and `sources` is int64 scratch."""
        if threads:
            return int(share())
        keep_loops_rolled()
        size, features, dim = out.shape
        form, scales = form_of(job), address_of(weights) if len(weights) else 0
        addresses, ready, end = at(address_of(sources), np.int64), offsets[start], offsets[stop]
        streamed = is_streamed(address_of(out), dim, out.size)
        feature, sample = divmod(start, max(size, 1))
        for bag in range(start, stop):
            if ready < min(offsets[bag + 1] + AHEAD, end):
                horizon = min(max(offsets[bag + 1], ready) + AHEAD, end)
                for i in range(ready, horizon):
                    addresses[i] = at(address_of(rows), np.int64)[inverse[i]]
                ask_for_starts(address_of(sources), ready, horizon)
                ready = horizon
            target = address_of(out) + 4 * dim * (sample * features + feature)
            span = offsets[bag], offsets[bag + 1], end
            members = (address_of(sources), scales, *span, mean, all_found)
            pool_bag(dtype, form, members, target, streamed)
            feature, sample = (feature, sample + 1) if sample + 1 < size else (feature + 1, 0)
        if streamed:
            vector.end_streaming()
        return 0

    return run


@inline
def _scale(weights: Array, i: int, mean: bool, length: int) -> Any:
    scale = weights[i] if len(weights) else np.float32(1)
    return scale / np.float32(length) if mean else scale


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


@kernel
def sum_terms(ends: Ints1D, terms: Ints1D, scales: Floats1D, out: Floats2D) -> None:
    """Add up what `list_terms` gave, into out [rows, dim]."""
    form, factors = plain_form(out.shape[1]), address_of(scales) if len(scales) else 0
    for row in range(len(out)):
        members = address_of(terms), factors, ends[row], ends[row + 1], ends[-1], False, True
        pool_bag(FLOAT32, form, members, address_of(out) + 4 * form[0] * row, False)


@inline
def _prefetch(row: int, dim: int) -> None:
    prefetch_far(row)
    ask_past_start(row, 4 * dim)


@inline
def _add(total: int, gradient: int, scale: Any, is_first: bool, j: int, zeros: Any) -> None:
    before = zeros if is_first else load_float32(total, j, zeros)
    store(total, j, before + load_float32(gradient, j, zeros) * spread(scale, zeros))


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
    """
    if threads:
        return int(share())
    keep_loops_rolled()
    size, features, dim = gradients.shape
    rows, unseen = at(address_of(inverse), np.int64), parts[1, start]
    last = offsets[parts[0, stop] * size] - 1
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
                    _add(total, gradient, scale, is_first, j, vector.zeros16())
                for j in range(dim & -16, dim):
                    _add(total, gradient, scale, is_first, j, vector.zeros1())
    return 0
