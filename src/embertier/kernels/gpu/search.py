"""Search: filters as bitmaps, int8 scores on the tensor cores, and true scores for the best.

Only the rows that pass a filter and a threshold are kept, and no score matrix is written. Programs
reserve their candidates' places with atomic adds, so the order of a query's candidates varies, but
not the set.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from embertier.kernels import layout
from embertier.kernels.gpu.lanes import any_of, lanes, last_at_most
from embertier.kernels.gpu.launch import launch, over_keys

ALIGN = 32  # of a row of codes, in bytes
_LANES = tl.constexpr(layout.LANES)
_STEPS = 8  # blocks for one program
_SWEPT = 1024  # values for one program


@triton.jit(do_not_specialize=["size", "first", "last", "jump", "blocks", "room"])
def score_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    slacks: tl.tensor,
    thresholds: tl.tensor,
    masks: tl.tensor,
    which: tl.tensor,
    counts: tl.tensor,
    uppers: tl.tensor,
    lowers: tl.tensor,
    positions: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    jump: tl.tensor,
    blocks: tl.tensor,
    room: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Neighbouring programs take the same blocks for other queries, so the cache serves them."""
    groups = tl.cdiv(size, QUERIES)
    q = tl.program_id(0) % groups * QUERIES + tl.arange(0, QUERIES)
    lane, depth, asked = tl.arange(0, _LANES)[None, :], tl.arange(0, DEPTH), q < size
    slack = tl.load(slacks + q, mask=asked, other=0)[:, None]
    threshold = tl.load(thresholds + q, mask=asked, other=0)[:, None]
    mask = masks + tl.load(which + q, mask=asked, other=0) * blocks
    for i in range(STEPS):
        step = (tl.program_id(0) // groups).to(tl.int64) * STEPS + i + first
        block = step * jump % blocks
        sums = tl.zeros([QUERIES, _LANES], tl.int32)
        for j in tl.range(0, WIDTH, DEPTH, num_stages=2):  # a third stage spills registers
            query = tl.load(queries + q[:, None] * WIDTH + j + depth, mask=asked[:, None], other=0)
            stored = tl.load(codes + block * (_LANES * WIDTH) + (lane * WIDTH + j + depth[:, None]))
            sums = tl.dot(query, stored, sums, out_dtype=tl.int32)
        eligible = tl.load(mask + block, mask=asked & (q * 0 + step < last), other=0)[:, None]
        half = tl.where(lane < 32, eligible.to(tl.int32), (eligible >> 32).to(tl.int32))
        products, scale = sums.to(tl.float32), tl.load(scales + block * _LANES + lane)
        upper = (products + slack) * scale
        kept = ((upper >= threshold) & ((half >> (lane % 32)) & 1 != 0)).to(tl.int32)
        if any_of(tl.max(kept, axis=1)):
            found = tl.sum(kept, axis=1)
            begin = tl.atomic_add(counts + q, found, mask=found > 0, sem="relaxed")
            place = begin[:, None] + tl.cumsum(kept, axis=1) - 1
            cell = tl.where((kept != 0) & (place < room), q[:, None] * room + place, -1)
            tl.store(uppers + cell, upper, mask=cell >= 0)
            tl.store(lowers + cell, (products - slack) * scale, mask=cell >= 0)
            tl.store(positions + cell, block.to(tl.int32) * _LANES + lane, mask=cell >= 0)


@triton.jit
def _precise_dot(a: tl.tensor, b: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """In the CPU's order: four sums side by side, of which the first takes the last values."""
    four, sums = tl.arange(0, 4)[None, :], tl.zeros([live.shape[0], 4], tl.float64)
    for j in range(0, DIM // 4 * 4, 4):
        x = tl.load(a[:, None] + j + four, mask=live[:, None], other=0.0).to(tl.float64)
        sums += x * tl.load(b[:, None] + j + four, mask=live[:, None], other=0.0).to(tl.float64)
    for j in tl.static_range(DIM // 4 * 4, DIM):
        last = tl.load(a + j, mask=live, other=0.0).to(tl.float64)
        last *= tl.load(b + j, mask=live, other=0.0).to(tl.float64)
        sums += tl.where(four == 0, last[:, None], 0.0)
    return tl.sum(tl.sum(tl.reshape(sums, [live.shape[0], 2, 2]), axis=2), axis=1)


@triton.jit(do_not_specialize=["width", "size"])
def rescore_kernel(
    vectors: tl.tensor,
    rows: tl.tensor,
    cells: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    UNIT: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = lanes(BLOCK)
    live = i < size
    cell = tl.load(cells + i, mask=live, other=0)
    vector, row = vectors + cell // width * DIM, rows + i * DIM
    score = _precise_dot(vector, row, live, DIM)
    if UNIT:
        length = tl.sqrt(_precise_dot(vector, vector, live, DIM))
        length *= tl.sqrt(_precise_dot(row, row, live, DIM))
        score /= tl.where(score != 0, length, 1.0)
    tl.store(scores + cell, score.to(tl.float32) + 0.0, mask=live)  # with no negative zero


@triton.jit(do_not_specialize=["count", "size"])
def sweep_kernel(
    values: tl.tensor,
    owners: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    bits: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    i = lanes(BLOCK)
    value = tl.load(values + i, mask=i < size, other=0).to(lows.dtype.element_ty)
    span = last_at_most(lows, count, value, 1)
    passes = (i < size) & (tl.load(lows + span) <= value) & (value <= tl.load(highs + span))
    if owners is None:
        ones = tl.reshape(passes.to(tl.int32), [BLOCK // 32, 32]) << tl.arange(0, 32)[None, :]
        word = lanes(BLOCK // 32)
        tl.store(bits + word, tl.sum(ones, axis=1), mask=word * 32 < size)
    else:
        owner = tl.load(owners + i, mask=passes, other=-1)
        bit = tl.full([BLOCK], 1, tl.int32) << (owner & 31)
        tl.atomic_or(bits + (owner >> 5), bit, mask=owner >= 0, sem="relaxed")


def score(rows: Any, queries: Any, filters: Any, found: Any, steps: range, jump: int) -> None:
    """Offer the block `step * jump % blocks` for each of the steps.

    `rows` is (int8 codes [n, width], scales), `queries` (codes, slacks, thresholds), `filters`
    (int64 masks [filters, blocks], each query's), and `found` (int32 counts, and uppers, lowers and
    int32 positions [queries, room]). A count goes on past the room.
    """
    size, width = queries[0].shape
    tile = min(max(triton.next_power_of_2(size), 16), 64)
    grid = (triton.cdiv(len(steps), _STEPS) * triton.cdiv(size, tile),)
    sizes = size, steps.start, steps.stop, jump, filters[0].shape[1], found[1].shape[1]
    shape = {"WIDTH": width, "DEPTH": min(width & -width, 128), "QUERIES": tile, "STEPS": _STEPS}
    warps = 8 if tile == 64 else 4
    launch(score_kernel, grid, *rows, *queries, *filters, *found, *sizes, **shape, num_warps=warps)


def rescore(vectors: Any, rows: Any, cells: Any, unit: bool, scores: Any) -> None:
    """Score each float32 row for its distinct cell of scores [queries, width], as the CPU does."""
    given = vectors, rows, cells, scores, scores.shape[1]
    over_keys(rescore_kernel, len(rows), *given, UNIT=unit, DIM=rows.shape[1])


def sweep(values: Any, owners: Any, lows: Any, highs: Any, bits: Any) -> None:
    """Set the bit of each value, or of its owner, that lies in one of some rising spans."""
    given = values, owners, lows, highs, bits.view(torch.int32), len(lows), len(values)
    launch(sweep_kernel, (triton.cdiv(len(values), _SWEPT),), *given, BLOCK=_SWEPT)
