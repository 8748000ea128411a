"""Finding keys in the device's copy of a cache index."""

from typing import Any

import triton
import triton.language as tl

from embertier.kernels import layout

BLOCK = 128
_SALT = tl.constexpr(layout.CACHE_SALT)
_MIX_A = tl.constexpr(layout.CACHE_MIX_A)
_MIX_B = tl.constexpr(layout.CACHE_MIX_B)
_SLOT_MASK = tl.constexpr(layout.SLOT_MASK)
_SLOT_UNIT = tl.constexpr(layout.SLOT_UNIT)
_COLUMN_SHIFT = tl.constexpr(layout.COLUMN_SHIFT)
_MAX_COLUMNS = tl.constexpr(layout.MAX_COLUMNS)
_PASSED_SHIFT = tl.constexpr(layout.PASSED_SHIFT)
_MAX_COUNT = tl.constexpr(layout.MAX_COUNT)


@triton.jit(do_not_specialize=["size", "column", "buckets"])
def probe_kernel(
    index: tl.tensor,
    hits: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    missed: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    buckets: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Give each int64 key its slot, or MISS, and add the number of misses to missed[0].

    The index is only read. `hits` counts uses by position in uint8, and threads that race there
    lose a count at worst.
    """
    lanes = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = lanes < size
    key = tl.load(keys + lanes, mask=live, other=0)
    salt = tl.full([BLOCK], _SALT, tl.uint64) * column.to(tl.uint64)
    mixed = (key.to(tl.uint64, bitcast=True) + salt) * tl.full([BLOCK], _MIX_A, tl.uint64)
    mixed = (mixed ^ (mixed >> 32)) * tl.full([BLOCK], _MIX_B, tl.uint64)
    # The high half of mixed * buckets, for fewer than 2**32 buckets.
    wide = buckets.to(tl.uint64)
    bucket = (((mixed >> 32) * wide + (((mixed << 32) >> 32) * wide >> 32)) >> 32).to(tl.int64)
    start = bucket

    ways = tl.arange(0, 4)[None, :]
    slot = tl.zeros([BLOCK], tl.int64)
    position = tl.zeros([BLOCK], tl.int64)
    searching = live
    while tl.max(searching.to(tl.int32), axis=0) > 0:
        cells = index + bucket[:, None] * 8 + ways
        stored = tl.load(cells, mask=searching[:, None], other=0)
        words = tl.load(cells + 4, mask=searching[:, None], other=0)
        match = (stored == key[:, None]) & (((words >> _COLUMN_SHIFT) & _MAX_COLUMNS) == column)
        slot += tl.sum(tl.where(match, (words & _SLOT_MASK) * _SLOT_UNIT, 0), axis=1)
        position += tl.sum(tl.where(match, bucket[:, None] * 4 + ways, 0), axis=1)
        passed = tl.max(((words >> _PASSED_SHIFT) != 0).to(tl.int32), axis=1)
        bucket = tl.where(bucket + 1 < buckets, bucket + 1, 0)
        searching = searching & (slot == 0) & (passed != 0) & (bucket != start)

    found = slot != 0
    count = tl.load(hits + position, mask=found, other=0)
    tl.store(hits + position, count + 1, mask=found & (count < _MAX_COUNT))
    tl.store(slots + lanes, slot, mask=live)
    misses = tl.sum((live & (slot == 0)).to(tl.int64), axis=0)
    if misses > 0:
        tl.atomic_add(missed, misses)


def probe(index: Any, hits: Any, keys: Any, slots: Any, missed: Any, column: int) -> None:
    """`index` is int64 [buckets, 8]."""
    if size := len(keys):
        grid = (triton.cdiv(size, BLOCK),)
        probe_kernel[grid](index, hits, keys, slots, missed, size, column, len(index), BLOCK=BLOCK)
