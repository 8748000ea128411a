"""Which blocks each query scans, and scanning them list by list for a whole batch.

A list's rows point roughly one way and are sorted by falling norm. Its *reach* for a query is the
most that a row of unit length is likely to score there: the product with the list's centre, and z
standard deviations more. A block matters only while reach * norm is above the query's threshold. So
a query scans a prefix of each list, or a suffix where the reach is negative.
"""

from typing import Annotated, Any

import numpy as np

from embertier.kernels.cpu.arrays import Codes, Floats1D, Floats2D, Ints2D
from embertier.kernels.cpu.codes import PART, excess_of, quantise_row
from embertier.kernels.cpu.jit import inline, kernel, outline
from embertier.kernels.cpu.lanes import (
    ROW_ALIGN,
    at_least,
    count_bits,
    dots,
    higher,
    highest,
    row_dot,
    table_sums,
)
from embertier.kernels.cpu.machine import (
    address_of,
    at,
    lowest_bit,
    prefetch_far,
    record,
    scratch_row,
)
from embertier.kernels.cpu.select import Queries, offer, offer_one, tighten
from embertier.kernels.cpu.vector import load_float32, spread, store, sum_of, zeros64
from embertier.kernels.layout import LANES, MAX_DIM, SHRINK, Array

PROBES = 2 * LANES  # samples of what the centres leave unexplained, which follow them in the guide
LEAST_DEVIATION = np.float32(0.002)  # as a share of the query's length: what int8 blurs anyway
# A query's steps `start` to `stop` in a list, counted from its better end.
VISIT = np.dtype([("query", "i4"), ("start", "i4"), ("stop", "i4"), ("reach", "f4")], align=True)
_VISIT_BYTES = VISIT.itemsize
_DELTA_BLOCKS, _AHEAD = 4, 24
_SPARSE_ROWS = 8  # up to so many of a block are quicker to score one by one
_SEED_Z, _LIKELY_Z, _LIKELY_GAP = np.float32(1), np.float32(2), np.float32(0.8)
_NEVER = np.float32(-np.inf)


@kernel
def prepare(vectors: Floats2D, unit: bool, band: float, codes: Codes, queries: Queries) -> None:
    """Quantise finite float32 vectors. `band` is the share of the worst error to allow for."""
    dim, quads = vectors.shape[1], codes.shape[1] // 4
    for q in range(len(vectors)):
        query, row = queries[q], address_of(vectors) + 4 * dim * q
        query.codes = address_of(codes) + 4 * quads * q
        scale, norm = quantise_row(row, dim, False, query.codes)
        factor, error = 1 / scale if scale else 0.0, 0.0
        for j in range(dim if band else 0):
            # A row's value is off by at most half a code, and its code is at most 127.
            value = vectors[q, j] * factor
            error += 0.5 * abs(value) + 127 * abs(value - codes[q, j])
        query.slack = band * (1.001 * error + 0.01 * dim)  # with some to spare for float32
        query.excess, query.length = excess_of(query.codes, quads), 1.0001 * norm * factor
        query.unit = (scale / norm if unit and scale else scale) / SHRINK
        query.count, query.checked, query.listed = 0, 0, -1
        query.threshold = np.finfo(np.float32).min


@inline
def _guide(base: Any, query: Any, block: int) -> Any:
    codes = base.guide + 4 * LANES * base.quads * block
    scales = load_float32(base.guide_scales, LANES * block, zeros64())
    return dots(codes, query.codes, base.quads, query.excess) * scales


@kernel
def orient(part: int, queries: Queries, means: Floats2D) -> None:
    """Fill float32 means [queries, lists rounded up to LANES] with the products with centres."""
    base, blocks = record(part, PART), means.shape[1] // LANES
    for q in range(len(queries)):
        query, squares = queries[q], zeros64()
        query.means = address_of(means) + 4 * means.shape[1] * q
        if query.listed >= 0 and not base.ratios:
            continue
        for block in range(blocks):
            store(query.means, LANES * block, _guide(base, query, block))
        for block in range(blocks, blocks + PROBES // LANES):
            products = _guide(base, query, block)
            squares = squares + products * products
        query.deviation = np.sqrt(sum_of(squares) / PROBES)


@inline
def _reach(base: Any, query: Any, means: Any, number: int, z: Any) -> Any:
    deviation = query.deviation * at(base.spans, np.float32)[number]
    return min(means[number] + z * (deviation + LEAST_DEVIATION * query.length), query.length)


@inline
def _block(base: Any, number: int, step: int, reach: Any) -> int:
    starts = at(base.starts, np.int64)
    return int(starts[number] + step if reach >= 0 else starts[number + 1] - 1 - step)


@inline
def _steps(base: Any, number: int) -> int:
    return int(at(base.starts, np.int64)[number + 1] - at(base.starts, np.int64)[number])


@inline
def _bound(base: Any, block: int, reach: Any) -> Any:
    """A block has its highest norm, and then its lowest."""
    return reach * at(base.norms, np.float32)[2 * block + (reach < 0)]


@inline
def _eligible(part: Any, block: int, query: Any) -> int:
    """An extract has only eligible rows."""
    return int(at(part.filled if part.origins else query.mask, np.int64)[block])


@inline
def _book(agenda: Any, number: int, q: int, start: int, stop: int, reach: Any) -> None:
    visits, booked = agenda
    place = number * visits.shape[1] + booked[number]
    visit = record(address_of(visits) + _VISIT_BYTES * place, VISIT)
    visit.query, visit.start, visit.stop, visit.reach = q, start, stop, reach
    booked[number] += 1


@inline
def _best_cases(base: Any, query: Any, means: int, first: int, z: Any) -> Any:
    """For LANES lists from `first` on: the most that any of their blocks is likely to score."""
    like, size = zeros64(), base.lists + LANES - 1 & -LANES
    deviations = load_float32(base.spans, first, like) * spread(query.deviation, like)
    deviations = deviations + spread(LEAST_DEVIATION * query.length, like)
    reaches = load_float32(means, first, like) + spread(z, like) * deviations
    highs = load_float32(base.spans, size + first, like)
    lows = load_float32(base.spans, 2 * size + first, like)
    return higher(reaches * highs, reaches * lows)


@outline
def _seed(base: Any, query: Any, q: int, row_pair: Any, hopes: int, rows: int, agenda: Any) -> None:
    """Book the most hopeful blocks, until they hold enough rows for a good first threshold."""
    means, taken = at(row_pair[0], np.float32), at(row_pair[1], np.int32)
    groups = (base.lists + LANES - 1) // LANES
    tops = scratch_row()
    begun = at(scratch_row(), np.int32)
    size = 0
    for first in range(0, groups, LANES):
        store(tops, first, spread(_NEVER, zeros64()))
    for i in range(groups):
        cases = _best_cases(base, query, row_pair[0], LANES * i, _SEED_Z)
        store(hopes, LANES * i, cases)
        store(row_pair[1], LANES * i, zeros64())
        at(tops, np.float32)[i] = highest(cases)
    for _ in range(rows // 4):
        best, i = _NEVER, 0
        for first in range(0, groups, LANES):
            values = load_float32(tops, first, zeros64())
            top = highest(values)
            if top > best:
                best, i = top, first + lowest_bit(at_least(values, top))
        if rows <= 0 or best == _NEVER or size == MAX_DIM:
            break
        number = LANES * i + lowest_bit(at_least(load_float32(hopes, LANES * i, zeros64()), best))
        steps, hope = _steps(base, number) if number < base.lists else 0, _NEVER
        if steps:
            reach, step = _reach(base, query, means, number, query.z), taken[number]
            rows -= count_bits(_eligible(base, _block(base, number, step, reach), query))
            begun[size], taken[number] = number, step + 1
            size += step == 0
            if step + 1 < steps:
                likely = _reach(base, query, means, number, _SEED_Z)
                hope = _bound(base, _block(base, number, step + 1, reach), likely)
        at(hopes, np.float32)[number] = hope
        at(tops, np.float32)[i] = highest(load_float32(hopes, LANES * i, zeros64()))
    for i in range(size):
        reach = _reach(base, query, means, begun[i], query.z)
        _book(agenda, begun[i], q, 0, taken[begun[i]], reach)


@outline
def _extend(base: Any, query: Any, q: int, row_pair: Any, z: Any, agenda: Any) -> None:
    """Book every further block that may matter at z."""
    means, taken = at(row_pair[0], np.float32), at(row_pair[1], np.int32)
    for first in range(0, base.lists, LANES):
        chosen = at_least(_best_cases(base, query, row_pair[0], first, z), query.threshold)
        while chosen and first + lowest_bit(chosen) < base.lists:
            number = first + lowest_bit(chosen)
            chosen &= chosen - 1
            near = _reach(base, query, means, number, z)
            reach = _reach(base, query, means, number, query.z)
            start = stop = taken[number]
            while (
                stop < _steps(base, number)
                and _bound(base, _block(base, number, stop, reach), near) >= query.threshold
            ):
                stop += 1
            if stop > start:
                taken[number] = stop
                _book(agenda, number, q, start, stop, reach)


@inline
def _by_signs(base: Any, block: int, number: int, query: Any) -> Any:
    """The products of a block of list `number`, as `search.signs` estimates them."""
    octets = base.quads + 1 >> 1
    sums = table_sums(base.codes + LANES * octets * block, query.tables, octets)
    centre = spread(at(query.means, np.float32)[number], sums)
    products = sums * spread(query.sign_step, sums) + spread(query.sign_offset, sums)
    return products + centre * load_float32(base.ratios, LANES * block, sums)


@inline
def _row_width(part: Any) -> int:
    return int(4 * part.quads + ROW_ALIGN - 1 & -ROW_ALIGN)


@inline
def _offer_by_row(base: Any, by_row: int, position: int, query: Any) -> None:
    width = _row_width(base)
    product = row_dot(by_row + width * position, query.codes, width, query.excess)
    offer_one(query, product, query.slack, at(base.scales, np.float32)[position], position)


@outline
def _scan(part: Any, block: int, before: int, number: int, query: Any) -> None:
    """`before` counts the blocks of earlier parts."""
    eligible, first = _eligible(part, before + block, query), LANES * (before + block)
    if part.by_row and count_bits(eligible) <= _SPARSE_ROWS:
        while eligible:
            _offer_by_row(part, part.by_row, first + lowest_bit(eligible), query)
            eligible &= eligible - 1
    elif eligible:
        if part.ratios:
            products, slack = _by_signs(part, block, number, query), query.sign_slack
        else:
            codes = part.codes + 4 * LANES * part.quads * block
            products, slack = dots(codes, query.codes, part.quads, query.excess), query.slack
        scales = load_float32(part.scales, LANES * block, products)
        offer(query, (products, slack, scales), eligible, first, part.origins)


@outline
def _row_product(part: Any, position: int, query: Any) -> Any:
    """Of one row, from its block."""
    block, lane = position // LANES, position % LANES
    if part.ratios:
        starts, number, span = at(part.starts, np.int64), 0, part.lists
        while span > 1:
            number += span >> 1 if starts[number + (span >> 1)] <= block else 0
            span -= span >> 1
        products = scratch_row()
        store(products, 0, _by_signs(part, block, number, query))
        return at(products, np.float32)[lane]
    codes, total = at(part.codes + 4 * (LANES * part.quads * block + lane), np.uint8), 0
    for j in range(4 * part.quads):
        total += np.int64(codes[LANES * (j & -4) + (j & 3)]) * at(query.codes, np.int8)[j]
    return np.float32(total - query.excess)


@inline
def _ask_for_row(base: Any, position: int) -> None:
    prefetch_far(base.scales + 4 * position)
    for line in range(0, _row_width(base) if base.by_row else 0, 64):
        prefetch_far(base.by_row + _row_width(base) * position + line)


@kernel
def score_listed(parts: tuple[int, int], queries: Queries) -> None:
    """Offer each query that has a list of positions all of them."""
    base, delta = record(parts[0], PART), record(parts[1], PART)
    for q in range(len(queries)):
        query = queries[q]
        listed = at(query.mask, np.int32)
        for i in range(min(_AHEAD, query.listed)):
            _ask_for_row(base, listed[i])
        for i in range(query.listed):
            if i + _AHEAD < query.listed:
                _ask_for_row(base, listed[i + _AHEAD])
            position = int(listed[i])
            if base.by_row and position < base.size:
                _offer_by_row(base, base.by_row, position, query)
                continue
            part, place = (
                (base, position) if position < base.size else (delta, position - base.size)
            )
            slack = query.sign_slack if part.ratios else query.slack
            scale = at(part.scales, np.float32)[place]
            offer_one(query, _row_product(part, place, query), slack, scale, position)


@kernel
def estimate(part: int, queries: Queries, positions: Ints2D, products: Floats2D) -> None:
    """Each oriented query's products with the rows at some positions."""
    for q in range(len(queries)):
        for i in range(positions.shape[1]):
            products[q, i] = _row_product(record(part, PART), positions[q, i], queries[q])


@outline
def _keep_agenda(base: Any, queries: Array, agenda: Any) -> None:
    visits, booked = agenda
    for number in range(base.lists):
        for i in range(booked[number]):
            visit = visits[number, i]
            query = queries[visit.query]
            for step in range(visit.start, visit.stop):
                block = _block(base, number, step, visit.reach)
                if _bound(base, block, visit.reach) < query.threshold:
                    break
                _scan(base, block, 0, number, query)
        booked[number] = 0


@outline
def _scan_delta(delta: Any, blocks: int, before: int, queries: Array) -> None:
    for first in range(0, blocks, _DELTA_BLOCKS):
        for q in range(len(queries)):
            last = first if queries[q].listed >= 0 else min(first + _DELTA_BLOCKS, blocks)
            for block in range(first, last):
                _scan(delta, block, before, 0, queries[q])


@kernel
def search(
    parts: tuple[int, int],
    delta_blocks: tuple[int, int],
    queries: Queries,
    means: Floats2D,
    work: tuple[
        Annotated[Array, np.int32, 2],
        Floats1D,
        Annotated[Array, VISIT, 2],
        Annotated[Array, np.int32, 1],
    ],
) -> int:
    """Find the candidates of prepared and oriented queries. Returns the most that any has.

    `delta_blocks` is (those before the delta, those in it). `work` is (int32 like `means`, float32
    like a row of it, VISIT [lists, queries], int32 [lists]). Each turn raises the thresholds for
    the next: the seeds, the likely blocks, and then all that may matter.
    """
    base, delta = record(parts[0], PART), record(parts[1], PART)
    taken, hopes, visits, booked = work
    agenda, width, most = (visits, booked), 4 * means.shape[1], 0
    for number in range(base.lists):
        booked[number] = 0
    for turn in range(3):
        for q in range(len(queries)):
            query = queries[q]
            row_pair = address_of(means) + width * q, address_of(taken) + width * q
            if query.listed >= 0:
                continue
            if turn:
                z = query.z if turn == 2 else min(query.z - _LIKELY_GAP, _LIKELY_Z)
                _extend(base, query, q, row_pair, z, agenda)
            else:
                _seed(base, query, q, row_pair, address_of(hopes), 3 * query.k + 4 * LANES, agenda)
        _keep_agenda(base, queries, agenda)
        if turn == 2:
            _scan_delta(delta, delta_blocks[1], delta_blocks[0], queries)
        for q in range(len(queries)):
            if queries[q].count > queries[q].checked:
                tighten(queries[q])
    for q in range(len(queries)):
        most = max(most, queries[q].count)
    return most
