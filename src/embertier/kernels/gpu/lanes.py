"""What all kernels of the cache share: the constants of `layout`, and a few steps on lanes."""

import triton
import triton.language as tl

from embertier.kernels import layout as common
from embertier.kernels.gpu import layout

ABSENT, SKIP = tl.constexpr(common.ABSENT), tl.constexpr(layout.SKIP)
FLOAT32, FLOAT16 = tl.constexpr(common.FLOAT32), tl.constexpr(common.FLOAT16)
BFLOAT16, INT8 = tl.constexpr(common.BFLOAT16), tl.constexpr(common.INT8)
COLUMN_MASK, DIRTY = tl.constexpr(common.MAX_COLUMNS), tl.constexpr(layout.DIRTY)
MAX_USES, WAYS = tl.constexpr(common.MAX_COUNT), tl.constexpr(layout.WAYS)
USES, TAG = tl.constexpr(layout.USES), tl.constexpr(layout.TAG)
MISSES, BAD, REST = map(tl.constexpr, (layout.MISSES, layout.BAD, layout.REST))
FORM, SPAN = (tl.constexpr(len(record.names or ())) for record in (layout.FORM, layout.SPAN))
OFFSET_BITS, OFFSET_MASK = tl.constexpr(36), tl.constexpr((1 << 36) - 1)
_SALT = tl.constexpr(common.CACHE_SALT)
_MIX_A, _MIX_B = tl.constexpr(common.CACHE_MIX_A), tl.constexpr(common.CACHE_MIX_B)


@triton.jit
def lanes(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def any_of(truths: tl.tensor) -> tl.tensor:
    return tl.max(truths.to(tl.int32), axis=0) > 0


@triton.jit
def last_at_most(
    values: tl.tensor, count: tl.tensor, bound: tl.tensor, PITCH: tl.constexpr
) -> tl.tensor:
    """The place of the last of `count` rising values that is not above `bound`, or else 0."""
    low, span = (bound < bound).to(tl.int64), count.to(tl.int64)
    while span > 1:
        half = span // 2
        low = tl.where(tl.load(values + (low + half) * PITCH) <= bound, low + half, low)
        span -= half
    return low


@triton.jit
def header(arena: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return arena + (slot // 16 - 1) * 4


@triton.jit
def key_cell(arena: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return arena.to(tl.pointer_type(tl.int64)) + (slot // 16 - 1) * 2


@triton.jit
def is_held(tag: tl.tensor, tick: tl.tensor) -> tl.tensor:
    """Whether a row is held at that tick. Ticks wrap, and no hold is for 4,096 of them."""
    return (((tag >> 16) - tick - 1) & 0xFFFF) < 4096


@triton.jit
def mixed(key: tl.tensor, column: tl.tensor) -> tl.tensor:
    value = (key + column.to(tl.int64) * _SALT) * _MIX_A
    return (value ^ ((value >> 32) & 0x7FFFFFFF)) * _MIX_B


@triton.jit
def scaled(mix: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Evenly below `count`, by the high bits."""
    return (((mix >> 33) & 0x7FFFFFFF) * count.to(tl.int64)) >> 31


@triton.jit
def fingerprint(mix: tl.tensor) -> tl.tensor:
    return (mix >> 7) & 0x3FFFFFF


@triton.jit
def after(bucket: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    return tl.where(bucket + 1 < buckets, bucket + 1, 0)
