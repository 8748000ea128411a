"""The read path of the RAM tier: probe, decode and pool in one pass.

Each key goes through three stages a few keys apart: prefetch its bucket, find its entry and
prefetch its row, then use the row. So the waits for memory overlap with each other and with the
arithmetic. `sources[i]` ends as the address of the row of keys[i], or MISS or ABSENT.

A *form* is (dtype, dim, width in bytes, default). Many threads may run these at once: they
change nothing in the cache but counts of uses, where a lost update is harmless.
"""

from typing import Any

import numpy as np

from embertier.kernels.cpu.index import CACHE, count_of, find_from, home, slot_of
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, at, bits_float, prefetch, record
from embertier.kernels.cpu.vector import (
    first,
    load_bfloat16,
    load_bytes,
    load_float16,
    load_float32,
    load_nibbles,
    spread,
    store,
    zeros1,
    zeros4,
    zeros16,
    zeros64,
)
from embertier.kernels.layout import (
    ABSENT,
    BFLOAT16,
    COUNT_SHIFT,
    FLOAT16,
    FLOAT32,
    GONE,
    INT8,
    MAX_COUNT,
    MISS,
    WAYS,
    Array,
)

_BUCKET_AHEAD = 24
_ROW_AHEAD = 16
_PREFETCH_BYTES = 512  # the hardware follows a longer row by itself


@inline
def _form(form: Array) -> Any:
    """Unpack an int64 form, whose default is given as float32 bits."""
    return form[0], form[1], form[2], bits_float(form[3])


@inline
def _values(form: Any, row: int, j: int, like: Any) -> Any:
    dtype, dim, _, default = form
    if row <= ABSENT:
        return spread(default, like)
    if dtype == FLOAT32:
        return load_float32(row, j, like)
    if dtype == INT8:
        scale = first(load_float32(row + dim, 0, zeros1()))
        bias = first(load_float32(row + dim, 1, zeros1()))
        return load_bytes(row, j, like) * spread(scale, like) + spread(bias, like)
    if dtype == FLOAT16:
        return load_float16(row, j, like)
    if dtype == BFLOAT16:
        return load_bfloat16(row, j, like)
    scale = first(load_float16(row + (dim + 1 >> 1), 0, zeros1()))
    bias = first(load_float16(row + (dim + 1 >> 1), 1, zeros1()))
    return load_nibbles(row, j, like) * spread(scale, like) + spread(bias, like)


@inline
def _decode_row(form: Any, row: int, out: int) -> None:
    dim, j = form[1], 0
    while j + 64 <= dim:
        store(out, j, _values(form, row, j, zeros64()))
        j += 64
    while j + 16 <= dim:
        store(out, j, _values(form, row, j, zeros16()))
        j += 16
    while j + 4 <= dim:
        store(out, j, _values(form, row, j, zeros4()))
        j += 4
    while j < dim:
        store(out, j, _values(form, row, j, zeros1()))
        j += 1


@inline
def _sum_block(form: Any, bag: Any, j: int, total: Any) -> Any:
    sources, weights, start, stop, mean = bag
    for i in range(start, stop):
        values = _values(form, sources[i], j, total)
        if weights:
            values = values * spread(at(weights, np.float32)[i], total)
        total = total + values
    return total / spread(stop - start, total) if mean and stop > start else total


@inline
def _pool_bag(form: Any, bag: Any, out: int) -> None:
    dim, j = form[1], 0
    while j + 64 <= dim:
        store(out, j, _sum_block(form, bag, j, zeros64()))
        j += 64
    while j + 16 <= dim:
        store(out, j, _sum_block(form, bag, j, zeros16()))
        j += 16
    while j + 4 <= dim:
        store(out, j, _sum_block(form, bag, j, zeros4()))
        j += 4
    while j < dim:
        store(out, j, _sum_block(form, bag, j, zeros1()))
        j += 1


@inline
def _prefetch_row(row: int, width: int) -> None:
    last = row + min(width, _PREFETCH_BYTES) - 1
    while row < last:
        prefetch(row)
        row += 64
    prefetch(last)


@inline
def _aim(probe: Any, i: int) -> None:
    index, buckets, _, column, keys, sources = probe
    sources[i] = home(index, buckets, column, keys[i])
    prefetch(sources[i])


@inline
def _resolve(probe: Any, i: int, stop: int, width: int) -> int:
    """Find the row of a key that was aimed at, and aim at a later one. Returns 1 if it has none."""
    index, buckets, rows, column, keys, sources = probe
    if i + _BUCKET_AHEAD < stop:
        _aim(probe, i + _BUCKET_AHEAD)
    entry = find_from(index, buckets, sources[i], column, keys[i])
    word = at(entry, np.int64)[WAYS] if entry else GONE
    if word & GONE:
        sources[i] = ABSENT if entry else MISS
        return 1
    if count_of(word) < MAX_COUNT:  # hot entries are only read, so threads share their lines
        at(entry, np.int64)[WAYS] = word + (1 << COUNT_SHIFT)
    sources[i] = rows + slot_of(word)
    _prefetch_row(sources[i], width)
    return 0


@inline
def _begin(state: int, column: int, keys: Array, sources: Array, start: int, stop: int) -> Any:
    cache = record(state, CACHE)
    pointers = at(address_of(keys), np.int64), at(address_of(sources), np.int64)
    probe = cache.index, cache.buckets, cache.rows, column, pointers[0], pointers[1]
    for i in range(start, min(start + _BUCKET_AHEAD, stop)):
        _aim(probe, i)
    return probe


@kernel
def lookup(
    state: int, jobs: Array, keys: Array, sources: Array, out: Array, start: int, stop: int
) -> int:
    """Decode the cached rows of keys[start:stop] into flat float32 `out`; return how many are not.

    Each int64 job is (form..., column, number of keys). The jobs take the keys in turn and fill
    `out` in turn. A key that is not cached gets the default.
    """
    lacking = begin = 0
    target = address_of(out)
    for job in jobs:
        form, column, end = _form(job), job[4], begin + job[5]
        size = 4 * form[1]
        low, high = max(begin, start), min(end, stop)
        probe = _begin(state, column, keys, sources, low, high)
        for i in range(low, high + _ROW_AHEAD):
            if i < high:
                lacking += _resolve(probe, i, high, form[2])
            done = i - _ROW_AHEAD
            if done >= low:
                _decode_row(form, probe[5][done], target + (done - begin) * size)
        target += job[5] * size
        begin = end
    return lacking


@kernel
def decode(form: Array, sources: Array, places: Array, out: Array) -> None:
    """Decode the row at each address in `sources` into row places[i] of flat float32 `out`."""
    unpacked = _form(form)
    for i in range(len(sources)):
        _decode_row(unpacked, sources[i], address_of(out) + 4 * unpacked[1] * places[i])


@kernel
def pool(
    state: int,
    job: Array,
    keys: Array,
    sources: Array,
    offsets: Array,
    weights: Array,
    mean: bool,
    out: Array,
) -> int:
    """Pool the bags that `offsets` cuts from the keys into flat float32 `out`.

    `weights` is float32, and empty for none. Returns the number of keys that are not cached; at
    the first of them it stops pooling and only probes. With `state` 0 it does not probe, and takes
    the addresses in `sources` as given.
    """
    form, rows = _form(job), at(address_of(sources), np.int64)
    scales = address_of(weights) if len(weights) else 0
    ready, stop = offsets[0], offsets[-1]
    lacking = 0
    if state:
        probe = _begin(state, job[4], keys, sources, ready, stop)
    for bag in range(len(offsets) - 1):
        horizon = min(offsets[bag + 1] + _ROW_AHEAD, stop)
        for i in range(ready, horizon):
            if state:
                lacking += _resolve(probe, i, stop, form[2])
            else:
                _prefetch_row(rows[i], form[2])
        ready = horizon
        if not lacking:
            members = rows, scales, offsets[bag], offsets[bag + 1], mean
            _pool_bag(form, members, address_of(out) + 4 * form[1] * bag)
    return lacking
