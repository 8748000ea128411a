"""Bringing rows into the cache, and taking them out. The policy is the RAM tier's, TinyLFU.

Each kernel is one phase, and the stream runs them one after the other. So no entry is added to the
index while another is removed, and none while a probe reads it.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from embertier.kernels.gpu import layout
from embertier.kernels.gpu.lanes import (
    COLUMN_MASK,
    DIRTY,
    MAX_USES,
    OFFSET_BITS,
    TAG,
    USES,
    WAYS,
    after,
    any_of,
    fingerprint,
    header,
    is_held,
    key_cell,
    lanes,
    mixed,
    scaled,
)
from embertier.kernels.gpu.launch import TILES, launch, over_keys
from embertier.kernels.gpu.probe import Index

SAMPLE = 8  # slots among which a candidate looks for the weakest
# A candidate is five int64: key, column, uses, the offset of its staged row, and its slot or 0.
KEY, COLUMN, SCORE, SOURCE, TARGET = range(5)
_FIELDS, _SAMPLE, _MOST_TRIED = tl.constexpr(5), tl.constexpr(SAMPLE), tl.constexpr(64)
_RETURNING_USES = tl.constexpr(4)
_ALL_TAKEN, _PASSER = tl.constexpr(2**layout.WAYS - 1), tl.constexpr(2**layout.WAYS)  # in a mark
_NONE = tl.constexpr(1 << 62)
_over = partial(over_keys, even_none=True)  # so that `rehearse` loads the kernel


@triton.jit(
    do_not_specialize=["counters", "first", "stride", "slots", "hand", "tick", "size"],
    do_not_specialize_on_alignment=["candidates"],
)
def choose_kernel(
    arena: tl.tensor,
    sketch: tl.tensor,
    candidates: tl.tensor,
    counters: tl.tensor,
    first: tl.int64,
    stride: tl.tensor,
    slots: tl.tensor,
    hand: tl.tensor,
    tick: tl.tensor,
    size: tl.tensor,
    FORCED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give each candidate the slot of a weaker row, if there is one that is not dirty or held.

    Candidate i looks only at the slots hand + i + t * size of the region, for t below
    slots / size, and no other candidate has any of those. Lanes may race on a counter of the
    sketch, which then loses a use.
    """
    i = lanes(BLOCK)
    live, mine = i < size, candidates + i * _FIELDS
    mix = mixed(tl.load(mine, mask=live, other=0), tl.load(mine + 1, mask=live, other=0))
    one, other = sketch + scaled(mix, counters), sketch + scaled(mix << 31, counters)
    a = tl.load(one, mask=live, other=0, volatile=True).to(tl.int64)
    b = tl.load(other, mask=live, other=0, volatile=True).to(tl.int64)
    score = tl.minimum(tl.minimum(a, b) + tl.load(mine + 2, mask=live, other=0), MAX_USES)
    tl.store(one, score.to(tl.uint8), mask=live & (a < score))
    tl.store(other, score.to(tl.uint8), mask=live & (b < score))

    best, searching, tried = tl.full([BLOCK], _NONE, tl.int64), live, size * 0
    while any_of(searching):
        turn = (tried + tl.arange(0, _SAMPLE)).to(tl.int64)[None, :]
        place = hand + i[:, None] + turn * size
        slot = first + tl.where(place < slots, place, place - slots) * stride
        mask = searching[:, None] & (turn < slots // size)
        tag = tl.load(header(arena, slot) + TAG, mask=mask, other=DIRTY)
        uses = tl.minimum(tl.load(header(arena, slot) + USES, mask=mask, other=0), MAX_USES)
        stays = ((tag & DIRTY) != 0) | is_held(tag, tick)
        ranked = tl.where(stays, _NONE, (uses.to(tl.int64) << 48) | slot)
        best = tl.minimum(best, tl.min(ranked, axis=1))
        tried += _SAMPLE
        searching = searching & (best == _NONE) & (i * 0 + tried < _MOST_TRIED)

    victim, weakest, wins = best & ((1 << 48) - 1), best >> 48, best != _NONE
    if not FORCED:
        # A key that keeps returning and still loses is a sign that the hot set has moved.
        ages = wins & (score <= weakest) & (score > _RETURNING_USES)
        tl.store(header(arena, victim) + USES, (weakest // 2).to(tl.int32), mask=ages)
        wins = wins & (score > weakest)
    tl.store(mine + 2, score, mask=live)
    tl.store(mine + 4, tl.where(wins, victim, 0), mask=live)


@triton.jit(
    do_not_specialize=["buckets", "pitch", "size"], do_not_specialize_on_alignment=["slots"]
)
def unlink_kernel(
    arena: tl.tensor,
    marks: tl.tensor,
    slots: tl.tensor,
    buckets: tl.tensor,
    pitch: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Take rows out of the index, and free their slots. A slot of 0 is none.

    The slots are distinct, and a cell names its slot, so a lane changes no cell or header but its
    own. It may see another's cell before or after that is cleared, and matches it in neither case.
    Marks change only by atomics, which commute.
    """
    i = lanes(BLOCK)
    slot = tl.load(slots + (i + 1) * pitch - 1, mask=i < size, other=0)
    column = tl.load(header(arena, slot) + TAG, mask=slot != 0, other=0) & COLUMN_MASK
    mix = mixed(tl.load(key_cell(arena, slot), mask=column != 0, other=0), column)
    cell, home = (fingerprint(mix) << OFFSET_BITS) | (slot // 16), scaled(mix, buckets)
    bucket, searching, way = home, column != 0, tl.arange(0, WAYS)[None, :]
    while any_of(searching):
        ways = arena.to(tl.pointer_type(tl.int64)) + bucket[:, None] * WAYS + way
        cells = tl.load(ways, mask=searching[:, None], other=0, volatile=True)
        is_own = searching[:, None] & (cells == cell[:, None])
        bit = tl.sum(tl.where(is_own, 1 << way, 0), axis=1)
        tl.store(ways, tl.zeros_like(cells), mask=is_own)
        change = tl.where(bit != 0, -bit, -_PASSER)
        tl.atomic_add(marks + bucket, change, mask=searching, sem="relaxed")
        bucket = after(bucket, buckets)
        searching = searching & (bit == 0) & (bucket != home)
    tl.store(header(arena, slot) + TAG, tl.zeros_like(column), mask=column != 0)


@triton.jit(
    do_not_specialize=["quads", "until", "size"], do_not_specialize_on_alignment=["candidates"]
)
def fill_kernel(
    arena: tl.tensor,
    staged: tl.tensor,
    candidates: tl.tensor,
    quads: tl.tensor,
    until: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the row and header of each candidate that has a slot, which no other has."""
    i = lanes(ROWS)
    mine = candidates + i * _FIELDS
    slot = tl.load(mine + 4, mask=i < size, other=0)
    wins, j = slot != 0, tl.arange(0, COLUMNS)[None, :]
    source = staged + (tl.load(mine + 3, mask=wins, other=0) // 16 * 4)[:, None]
    done = quads * 0
    while done < quads:
        mask = wins[:, None] & (j < (quads - done) * 4)
        words = tl.load(source + done * 4 + j, mask=mask, other=0)
        tl.store(arena + ((slot // 16 + done) * 4)[:, None] + j, words, mask=mask)
        done += COLUMNS // 4
    tag = tl.load(mine + 1, mask=wins, other=0) | (until.to(tl.int64) << 16)
    uses = tl.minimum(tl.load(mine + 2, mask=wins, other=0), MAX_USES)
    tl.store(key_cell(arena, slot), tl.load(mine, mask=wins, other=0), mask=wins)
    tl.store(header(arena, slot) + USES, uses.to(tl.int32), mask=wins)
    tl.store(header(arena, slot) + TAG, tag.to(tl.int32), mask=wins)


@triton.jit(
    do_not_specialize=["buckets", "first", "stride", "size"],
    do_not_specialize_on_alignment=["candidates"],
)
def link_kernel(
    arena: tl.tensor,
    marks: tl.tensor,
    candidates: tl.tensor,
    buckets: tl.tensor,
    first: tl.int64,
    stride: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Enter rows in the index: those of the candidates, or else all of a region.

    A lane claims a cell by setting its bit in the bucket's mark with an atomic, and only the lane
    that found the bit clear writes the cell. The index has more cells than the arena has slots.
    """
    i = lanes(BLOCK)
    if candidates is None:
        slot = tl.where(i < size, first + i * stride, 0)
    else:
        slot = tl.load(candidates + i * _FIELDS + 4, mask=i < size, other=0)
    column = tl.load(header(arena, slot) + TAG, mask=slot != 0, other=0) & COLUMN_MASK
    mix = mixed(tl.load(key_cell(arena, slot), mask=column != 0, other=0), column)
    cell, bucket = (fingerprint(mix) << OFFSET_BITS) | (slot // 16), scaled(mix, buckets)
    searching, taken = column != 0, tl.zeros([BLOCK], tl.int32)
    while any_of(searching):
        is_full = searching & (taken == _ALL_TAKEN)
        tl.atomic_add(marks + bucket, _PASSER, mask=is_full, sem="relaxed")
        bucket = tl.where(is_full, after(bucket, buckets), bucket)
        taken = tl.where(is_full, 0, taken)
        bit = ~taken & (taken + 1)
        before = tl.atomic_or(marks + bucket, bit, mask=searching, sem="relaxed")
        wins = searching & ((before & bit) == 0)
        way = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        tl.store(arena.to(tl.pointer_type(tl.int64)) + bucket * WAYS + way, cell, mask=wins)
        searching = searching & ~wins
        taken = tl.where(searching, before & _ALL_TAKEN, 0)


def choose(
    index: Index, candidates: Any, region: tuple[int, int, int], hand: int, tick: int, forced: bool
) -> None:
    """`region` is its first slot, its stride, and its slots, which are all used and not fewer.

    `hand` is the number of one of those.
    """
    given = index.arena, index.sketch, candidates, len(index.sketch), *region, hand, tick
    # Left to itself, the assembler spills a register to stay at 96.
    _over(choose_kernel, len(candidates), *given, FORCED=forced, maxnreg=128)


def unlink(index: Index, slots: Any) -> None:
    """Of int64 [n, fields], whose last is the slot."""
    given = index.arena, index.marks, slots, len(index.marks), slots.shape[1]
    _over(unlink_kernel, len(slots), *given)


def enter(index: Index, staged: Any, candidates: Any, row_bytes: int, until: int) -> None:
    """Their slots are free. The rows are held before the tick `until`."""
    columns = min(max(triton.next_power_of_2(row_bytes // 4), 16), 64)
    rows, size = TILES["gather"] // columns, len(candidates)
    given = index.arena, staged, candidates, row_bytes // 16, until, size
    launch(fill_kernel, (triton.cdiv(size, rows) or 1,), *given, ROWS=rows, COLUMNS=columns)
    _over(link_kernel, size, index.arena, index.marks, candidates, len(index.marks), 0, 0)


def link_all(index: Index, first: int, stride: int, slots: int) -> None:
    _over(link_kernel, slots, index.arena, index.marks, None, len(index.marks), first, stride)


def rehearse(index: Index, row_bytes: int) -> None:
    """Compile and load each kernel, which can fail, by a call that changes nothing."""
    nothing = index.arena.new_empty((0, TARGET + 1), dtype=torch.int64)
    for forced in (False, True):
        choose(index, nothing, (0, 0, 1), 0, 0, forced)
    unlink(index, nothing)
    enter(index, index.arena, nothing, row_bytes, 0)
    link_all(index, 0, 0, 0)
