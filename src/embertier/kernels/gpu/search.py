"""Scoring int8 rows on the tensor cores, and keeping only those that pass a filter and a threshold.

No score matrix is written. Programs reserve their candidates' places with atomic adds, so the order
of a query's candidates varies, but not the set.
"""

from typing import Any

import triton
import triton.language as tl

from embertier.kernels import layout
from embertier.kernels.gpu.gather import OPTIONS

ALIGN = 32  # of a row of codes, in bytes
_LANES = tl.constexpr(layout.LANES)
_STEPS = 8  # blocks for one program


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
    q = (tl.program_id(0) % groups).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    lanes, depth, asked = tl.arange(0, _LANES), tl.arange(0, DEPTH), q < size
    slack = tl.load(slacks + q, mask=asked, other=0)[:, None]
    threshold = tl.load(thresholds + q, mask=asked, other=0)[:, None]
    mask = masks + tl.load(which + q, mask=asked, other=0) * blocks
    for i in range(STEPS):
        step = (tl.program_id(0) // groups).to(tl.int64) * STEPS + i + first
        block = step * jump % blocks
        rows = block * _LANES + lanes
        sums = tl.zeros([QUERIES, _LANES], tl.int32)
        for j in range(0, WIDTH, DEPTH):
            query = tl.load(queries + q[:, None] * WIDTH + j + depth, mask=asked[:, None], other=0)
            stored = tl.load(codes + rows[None, :] * WIDTH + j + depth[:, None])
            sums = tl.dot(query, stored, sums, out_dtype=tl.int32)
        products, scale = sums.to(tl.float32), tl.load(scales + rows)[None, :]
        eligible = tl.load(mask + block, mask=asked & (step < last), other=0)
        upper = (products + slack) * scale
        kept = (upper >= threshold) & ((eligible[:, None] >> lanes[None, :]) & 1 != 0)
        owner = tl.broadcast_to(q[:, None], QUERIES, _LANES)
        place = tl.atomic_add(counts + owner, 1, mask=kept, sem="relaxed")
        kept = kept & (place < room)
        cell = owner * room + place
        tl.store(uppers + cell, upper, mask=kept)
        tl.store(lowers + cell, (products - slack) * scale, mask=kept)
        tl.store(positions + cell, rows[None, :].to(tl.int32), mask=kept)


def score(rows: Any, queries: Any, filters: Any, found: Any, steps: range, jump: int) -> None:
    """Offer the block `step * jump % blocks` for each of the steps.

    `rows` is (int8 codes [n, width], scales), `queries` (codes, slacks, thresholds), `filters`
    (int64 masks [filters, blocks], each query's), and `found` (int32 counts, and uppers, lowers and
    int32 positions [queries, room]). A count goes on past the room.
    """
    size, width = queries[0].shape
    tile = min(max(triton.next_power_of_2(size), 16), 128)
    grid = (triton.cdiv(len(steps), _STEPS) * triton.cdiv(size, tile),)
    sizes = size, steps.start, steps.stop, jump, filters[0].shape[1], found[1].shape[1]
    shape = {"WIDTH": width, "DEPTH": min(width & -width, 128), "QUERIES": tile, "STEPS": _STEPS}
    warps = 8 if tile == 128 else 4
    score_kernel[grid](
        *rows, *queries, *filters, *found, *sizes, **shape, num_warps=warps, **OPTIONS
    )
