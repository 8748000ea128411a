"""Finding keys in the cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from embertier.kernels.gpu.lanes import (
    BAD,
    COLUMN_MASK,
    MAX_USES,
    MISSES,
    OFFSET_BITS,
    OFFSET_MASK,
    SKIP,
    SPAN,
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
    last_at_most,
    mixed,
    scaled,
)
from embertier.kernels.gpu.launch import TILES, launch

_NO_CELL = tl.constexpr(1 << 62)


class Index(NamedTuple):
    arena: Any  # int32, with the cells at its start
    marks: Any  # int32 [buckets]
    sketch: Any  # uint8


class Asked(NamedTuple):
    """Integer keys, and for each part an int32 record that begins with its column."""

    keys: Any
    size: int
    records: Any
    # Either the int32 part of each key, where -1 passes it over; or int64 SPAN records.
    parts: Any
    status: Any


@triton.jit
def _find(
    arena: tl.tensor,
    marks: tl.tensor,
    buckets: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    searching: tl.tensor,
) -> tl.tensor:
    """The cells of a bucket that have the key's fingerprint are tried in rising order."""
    cells, mix = arena.to(tl.pointer_type(tl.int64)), mixed(key, column)
    home = scaled(mix, buckets)
    bucket, slot, tried = home, home * 0, home * 0
    while any_of(searching):
        ways = bucket[:, None] * WAYS + tl.arange(0, WAYS)[None, :]
        found = tl.load(cells + ways, mask=searching[:, None], other=0)
        alike = ((found >> OFFSET_BITS) == fingerprint(mix)[:, None]) & (found > tried[:, None])
        cell = tl.min(tl.where(alike, found, _NO_CELL), axis=1)
        has_cell, row = cell != _NO_CELL, (cell & OFFSET_MASK) * 16
        tag = tl.load(header(arena, row) + TAG, mask=has_cell, other=0, volatile=True)
        stored = tl.load(key_cell(arena, row), mask=has_cell, other=0)
        is_it = has_cell & (stored == key) & ((tag & COLUMN_MASK) == column)
        slot = tl.where(is_it, row, slot)
        passed = tl.load(marks + bucket, mask=searching & ~has_cell, other=0) >> WAYS
        bucket = tl.where(has_cell, bucket, after(bucket, buckets))
        tried = tl.where(has_cell, cell, 0)
        searching = searching & ~is_it & (has_cell | ((passed != 0) & (bucket != home)))
    return slot


@triton.jit(do_not_specialize=["pitch", "count", "buckets", "size", "bags", "uses", "until"])
def probe_kernel(
    arena: tl.tensor,
    marks: tl.tensor,
    keys: tl.tensor,
    records: tl.tensor,
    parts: tl.tensor,
    status: tl.tensor,
    slots: tl.tensor,
    missed: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    pitch: tl.tensor,
    count: tl.tensor,
    buckets: tl.tensor,
    size: tl.tensor,
    bags: tl.tensor,
    uses: tl.tensor,
    until: tl.tensor,
    LISTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Of the cache it changes only a found row's uses and hold, on which no answer depends.

    Uses are added by an atomic. All lanes that renew a row's hold store the same tag, and leave
    its other bits as every other lane read them. A program reserves its places in `missed` with an
    atomic, so those are its own.
    """
    i = lanes(BLOCK)
    live = i < size
    if LISTED:
        part, place = tl.load(parts + i, mask=live, other=-1).to(tl.int64), i
    else:
        part = last_at_most(parts, count, i, SPAN)
        place = i + tl.load(parts + part * SPAN + 1)
    column = tl.load(records + part * pitch, mask=live & (part >= 0), other=0)
    asked = column != 0
    key = tl.load(keys + place, mask=asked, other=0).to(tl.int64)
    slot = _find(arena, marks, buckets, key, column, asked)
    tl.store(slots + i, tl.where(asked, slot, SKIP), mask=live)

    found, head = slot != 0, header(arena, slot)
    if uses > 0:
        before = tl.load(head + USES, mask=found, other=MAX_USES, volatile=True)
        tl.atomic_add(head + USES, 1, mask=before < MAX_USES, sem="relaxed")
    if until >= 0:
        tag = tl.load(head + TAG, mask=found, other=0, volatile=True)
        renewed = (tag & 0xFFFF) | (until << 16).to(tl.int32)
        tl.store(head + TAG, renewed, mask=found & ~is_held(tag, until - 1))

    lacks = (asked & ~found).to(tl.int32)
    if tl.sum(lacks, axis=0) > 0:
        first = tl.atomic_add(status + MISSES, tl.sum(lacks, axis=0), sem="relaxed")
        pair = missed + 2 * (first + tl.cumsum(lacks, axis=0) - 1).to(tl.int64)
        tl.store(pair, key, mask=lacks != 0)
        tl.store(pair + 1, (part << 32) | i, mask=lacks != 0)

    if offsets is not None:
        cut = tl.load(offsets + i, mask=i <= bags, other=0).to(tl.int64)
        bad = (i < bags) & (tl.load(offsets + i + 1, mask=i < bags, other=0).to(tl.int64) < cut)
        bad = bad | ((i == 0) & (cut != 0)) | ((i == bags) & (cut != size))
        if weights is not None:
            bad = bad | ~(tl.abs(tl.load(weights + i, mask=live, other=0.0)) < float("inf"))
        if any_of(bad):
            tl.atomic_or(status + BAD, 1, sem="relaxed")


def probe(
    index: Index, asked: Asked, counts: bool, until: int, offsets: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    """Each key's slot, MISS or SKIP; and the misses in no order, as (key, part << 32 | place).

    With `counts` each hit is a use. Rows are held until that tick, unless it is -1. If a pool's
    offsets or weights are given, the status says whether they are bad.
    """
    slots = asked.status.new_empty(asked.size, dtype=torch.int64)
    missed, bags = slots.new_empty(asked.size, 2), -1 if offsets is None else len(offsets) - 1
    launch(
        probe_kernel,
        (triton.cdiv(max(asked.size, bags + 1), TILES["keys"]),),
        *(index.arena, index.marks, asked.keys, asked.records, asked.parts, asked.status),
        *(slots, missed, offsets, weights, asked.records.shape[1], len(asked.records)),
        *(len(index.marks), asked.size, bags, int(counts), until),
        LISTED=asked.parts.ndim == 1,
        BLOCK=TILES["keys"],
    )
    return slots, missed
