"""A query's candidates: kept above a rising threshold, and in the end put in order.

A candidate's true score lies between its `lower` and its `upper`. The threshold is a score that k
candidates are sure to reach, so nothing whose `upper` is below it can matter.
"""

from typing import Annotated, Any

import numpy as np

from embertier.kernels.cpu.arrays import Bytes1D, Floats2D, HitArrays, Ints1D, Ints2D
from embertier.kernels.cpu.codes import PART, precise_dot
from embertier.kernels.cpu.jit import inline, kernel, outline
from embertier.kernels.cpu.lanes import at_least, count_bits, counting_from, store_chosen
from embertier.kernels.cpu.machine import (
    address_of,
    at,
    bits_float,
    float_bits,
    prefetch,
    record,
)
from embertier.kernels.cpu.vector import load_float32, spread, zeros64
from embertier.kernels.layout import LANES, Array

_ADDRESSES = ("codes", "tables", "means", "mask", "excluded", "uppers", "lowers", "positions")
_COUNTS = (
    "excess",  # of its codes, for `dots`
    "exclusions",  # sorted int64 positions at `excluded`
    "listed",  # int32 positions at `mask`, or -1 if that is a bitmap
    "k",
    "room",  # for candidates
    "count",  # of candidates, or -1 once they have overflowed
    "checked",  # candidates that are known not to be excluded
)
_MEASURES = (
    "threshold",
    "length",  # of the query, in units of its codes
    "slack",  # a row's score is within this many of its scales of the estimate
    "z",  # standard deviations to allow for in a list
    "deviation",  # of the query's product with what the centres leave unexplained
    "sign_step",  # times the sum of its tables' entries,
    "sign_offset",  # plus this, is its product with a row's signs
    "sign_slack",  # as `slack`, for signs
)
QUERY = np.dtype(
    [(name, np.int64) for name in (*_ADDRESSES, *_COUNTS)]
    + [("unit", np.float64)]  # turns the scores here into true ones
    + [(name, np.float32) for name in _MEASURES],
    align=True,
)
Queries = Annotated[Array, QUERY, 1]
NO_KEY = 2**63 - 1
_LOW = 0xFFFFFFFF


@kernel
def equip(
    queries: Queries,
    places: Ints1D,
    task: tuple[Annotated[Array, np.float64, 1], Ints2D, Ints1D, Ints1D, Ints1D],
    k: int,
    room: int,
    buffers: Bytes1D,
) -> None:
    """Query q is number places[q] of a task: (z, masks, which, excluded, cuts).

    A mask is (address, `listed`). Each query takes 12 * (room + LANES) bytes of `buffers`.
    With no `cuts`, nothing is excluded.
    """
    z, masks, which, excluded, cuts = task
    size = 4 * (room + LANES)
    for q in range(len(queries)):
        query, i = queries[q], places[q]
        query.k, query.room, query.z, query.mask = k, room, z[i], masks[which[i], 0]
        query.listed = masks[which[i], 1]
        query.uppers = address_of(buffers) + 3 * size * q
        query.lowers, query.positions = query.uppers + size, query.uppers + 2 * size
        if len(cuts):
            query.excluded = address_of(excluded) + 8 * cuts[i]
            query.exclusions = cuts[i + 1] - cuts[i]


@inline
def _ordered(bits: Any) -> Any:
    """Between the 32 bits of a float and an unsigned number that falls as the float rises."""
    return bits if bits >> 31 else bits ^ 0x7FFFFFFF


@inline
def _valid(count: int, first: int) -> int:
    return -1 if count - first >= LANES else (1 << count - first) - 1


@inline
def _count_from(scores: int, count: int, bound: Any) -> int:
    total = 0
    for first in range(0, count, LANES):
        chosen = at_least(load_float32(scores, first, zeros64()), bound)
        total += count_bits(chosen & _valid(count, first))
    return total


@inline
def _drop_excluded(query: Any) -> None:
    positions, excluded = at(query.positions, np.int32), at(query.excluded, np.int64)
    size = query.checked
    for i in range(query.checked, query.count):
        low, span = 0, query.exclusions
        while span > 1:
            low += span >> 1 if excluded[low + (span >> 1)] <= positions[i] else 0
            span -= span >> 1
        for values in (query.uppers, query.lowers, query.positions):
            at(values, np.int32)[size] = at(values, np.int32)[i]
        size += excluded[low] != positions[i]
    query.count = size


@outline
def tighten(query: Any) -> None:
    """Raise the threshold nearly as far as it can go, and drop what falls below it."""
    if query.exclusions:
        _drop_excluded(query)
    count = query.count
    if count >= query.k:
        # Halving the range of bit patterns ends within 32 steps, however the scores are spread.
        sure, short = _ordered(float_bits(query.threshold)), _ordered(0x7F800000)
        while sure - short > 1:
            middle = (sure + short) >> 1
            above = _count_from(query.lowers, count, bits_float(_ordered(middle)))
            if above < query.k:
                short = middle
            else:
                sure = middle
                if above <= query.k + (query.k >> 6):
                    break
        query.threshold, size = bits_float(_ordered(sure)), 0
        for first in range(0, count, LANES):
            kept = at_least(load_float32(query.uppers, first, zeros64()), query.threshold)
            kept &= _valid(count, first)
            for values in (query.uppers, query.lowers, query.positions):
                store_chosen(values + 4 * size, load_float32(values, first, zeros64()), kept)
            size += count_bits(kept)
        query.count = size
    query.checked = query.count


@inline
def _make_room(query: Any) -> None:
    if query.count > query.room - LANES:
        tighten(query)
        if query.count > query.room - query.room // 8 - LANES:
            query.count, query.threshold = -1, np.inf


@inline
def offer_one(query: Any, product: Any, slack: Any, scale: Any, position: int) -> None:
    upper = (product + slack) * scale
    if upper >= query.threshold and query.count >= 0:
        at(query.uppers, np.float32)[query.count] = upper
        at(query.lowers, np.float32)[query.count] = (product - slack) * scale
        at(query.positions, np.int32)[query.count] = position
        query.count += 1
        _make_room(query)


@inline
def offer(query: Any, estimates: Any, eligible: int, first: int, origins: int) -> None:
    """Take the eligible rows of a block that may matter. `first` is the position of its first.

    `estimates` is (products, slack, scales). In an extract, positions are read from `origins`.
    """
    products, slack, scales = estimates[0], spread(estimates[1], estimates[0]), estimates[2]
    uppers = (products + slack) * scales
    chosen = at_least(uppers, query.threshold) & eligible
    if chosen:
        end = 4 * query.count
        store_chosen(query.uppers + end, uppers, chosen)
        store_chosen(query.lowers + end, (products - slack) * scales, chosen)
        positions = load_float32(origins, first, scales) if origins else counting_from(first)
        store_chosen(query.positions + end, positions, chosen)
        query.count += count_bits(chosen)
        _make_room(query)


@inline
def _key_address(base: Any, delta: Any, position: int) -> int:
    if position < base.size:
        return int(base.keys + 8 * position)
    return int(delta.keys + 8 * (position - base.size))


@kernel
def list_estimates(queries: Queries, entries: Ints2D) -> None:
    """Fill int64 entries [queries, width], which sort best first: scores, and then positions."""
    for q in range(len(queries)):
        query, row = queries[q], at(address_of(entries) + 8 * entries.shape[1] * q, np.int64)
        uppers, positions = at(query.uppers, np.uint32), at(query.positions, np.int32)
        for i in range(query.count):
            row[i] = _ordered(np.int64(uppers[i])) << 31 | positions[i]
        for i in range(max(query.count, 0), entries.shape[1]):
            row[i] = NO_KEY


@kernel
def give_estimates(
    parts: tuple[int, int], queries: Queries, entries: Ints2D, places: Ints1D, hits: HitArrays
) -> None:
    """From sorted entries, fill the rows `places` of hits: (keys, scores, counts)."""
    base, delta = record(parts[0], PART), record(parts[1], PART)
    keys, scores, counts = hits
    for q in range(len(queries)):
        query, row = queries[q], at(address_of(entries) + 8 * entries.shape[1] * q, np.int64)
        size = counts[places[q]] = max(min(query.count, query.k), 0)
        hit_keys = at(address_of(keys) + 8 * keys.shape[1] * places[q], np.int64)
        hit_scores = at(address_of(scores) + 4 * keys.shape[1] * places[q], np.float32)
        for i in range(size):
            hit_keys[i] = _key_address(base, delta, row[i] & _LOW >> 1)
            prefetch(hit_keys[i])
            hit_scores[i] = bits_float(_ordered(row[i] >> 31)) * query.unit
        for i in range(size):
            hit_keys[i] = at(hit_keys[i], np.int64)[0]


@kernel
def list_keys(parts: tuple[int, int], queries: Queries, keys: Ints2D) -> None:
    """Fill int64 keys [queries, width] with the candidates', and then NO_KEY."""
    base, delta = record(parts[0], PART), record(parts[1], PART)
    for q in range(len(queries)):
        query = queries[q]
        for i in range(query.count):
            position = at(query.positions, np.int32)[i]
            keys[q, i] = at(_key_address(base, delta, position), np.int64)[0]
        for i in range(max(query.count, 0), keys.shape[1]):
            keys[q, i] = NO_KEY


@kernel
def list_scores(
    vectors: Floats2D, rows: Floats2D, cells: Ints1D, unit: bool, entries: Ints2D
) -> None:
    """Score each float32 row for its cell of entries [queries, width], given as a flat index.

    Entries sort best first, and then by their column. With `unit` the score is the cosine.
    """
    dim, width, known, length = rows.shape[1], entries.shape[1], -1, 0.0
    for i in range(len(rows)):
        q = cells[i] // width
        vector, row = address_of(vectors) + 4 * dim * q, address_of(rows) + 4 * dim * i
        score = precise_dot(vector, row, dim)
        if unit and score:
            if q != known:
                known, length = q, np.sqrt(precise_dot(vector, vector, dim))
            score /= length * np.sqrt(precise_dot(row, row, dim))
        order = _ordered(float_bits(np.float32(score) + np.float32(0)))  # with no negative zero
        entries[q, cells[i] - q * width] = order << 31 | cells[i] - q * width


@kernel
def give_scores(
    candidates: Ints2D, entries: Ints2D, k: int, places: Ints1D, hits: HitArrays
) -> None:
    """Like `give_estimates`, for the entries of `list_scores` and the keys of their columns."""
    keys, scores, counts = hits
    for q in range(len(entries)):
        size = 0
        while size < min(k, entries.shape[1]) and entries[q, size] != NO_KEY:
            keys[places[q], size] = candidates[q, entries[q, size] & _LOW >> 1]
            scores[places[q], size] = bits_float(_ordered(entries[q, size] >> 31))
            size += 1
        counts[places[q]] = size
