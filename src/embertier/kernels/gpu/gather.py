"""Decoding and pooling the rows of many parts in one launch. These only read the cache.

Each program keeps to one part. A slot that is MISS or ABSENT gives the part's default.
"""

from typing import Any

import triton
import triton.language as tl

from embertier.kernels.gpu.lanes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FORM,
    INT8,
    SKIP,
    SPAN,
    lanes,
    last_at_most,
)
from embertier.kernels.gpu.launch import Shape, launch

MOST_COLUMNS = 256  # of a tile


@triton.jit
def _word_at(rows: tl.tensor, byte: tl.tensor, held: tl.tensor) -> tl.tensor:
    """Four bytes of each row, which may straddle two words."""
    low = tl.load(rows + byte // 4, mask=held, other=0).to(tl.uint32, bitcast=True)
    high = tl.load(rows + (byte + 3) // 4, mask=held, other=0).to(tl.uint32, bitcast=True)
    both = (high.to(tl.uint64) << 32) | low.to(tl.uint64)
    return (both >> (byte % 4 * 8).to(tl.uint64)).to(tl.uint32)


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _values(
    rows: tl.tensor, held: tl.tensor, j: tl.tensor, dim: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Rows are padded to 16 bytes, so a mask may end there, and all loads are whole vectors."""
    if DTYPE == FLOAT32:
        words = tl.load(rows + j, mask=held & (j < (dim + 3) // 4 * 4), other=0)
        values = words.to(tl.float32, bitcast=True)
    elif DTYPE <= BFLOAT16:
        mask = held & (j < (dim + 7) // 8 * 8)
        halves = tl.load(rows.to(tl.pointer_type(tl.int16)) + j, mask=mask, other=0)
        if DTYPE == FLOAT16:
            values = halves.to(tl.float16, bitcast=True).to(tl.float32)
        else:
            values = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == INT8:
        mask = held & (j < (dim + 15) // 16 * 16)
        codes = tl.load(rows.to(tl.pointer_type(tl.uint8)) + j, mask=mask, other=0)
        scale = _word_at(rows, dim, held).to(tl.float32, bitcast=True)
        bias = _word_at(rows, dim + 4, held).to(tl.float32, bitcast=True)
        values = codes.to(tl.float32) * scale + bias
    else:
        codes = (tl.load(rows + j // 8, mask=held & (j < dim), other=0) >> (j % 8 * 4)) & 15
        tail = _word_at(rows, (dim + 1) // 2, held)
        values = codes.to(tl.float32) * _half(tail) + _half(tail >> 16)
    return values


@triton.jit
def _decode(
    arena: tl.tensor,
    staged: tl.tensor,
    slot: tl.tensor,
    j: tl.tensor,
    dtype: tl.tensor,
    dim: tl.tensor,
    default: tl.tensor,
    KINDS: tl.constexpr,
) -> tl.tensor:
    """Float32 [slots, columns]."""
    held = ((slot < 0) | (slot > SKIP))[:, None]
    word = (tl.where(slot < 0, -1 - slot, slot) // 16 * 4)[:, None]
    rows = tl.where((slot < 0)[:, None], staged + word, arena + word)
    rows = tl.multiple_of(rows, [16, 16])  # which Triton 3.9 does not see through a choice
    values = tl.zeros([slot.shape[0], j.shape[1]], tl.float32)
    for DTYPE in tl.static_range(5):
        if KINDS == 1 << DTYPE:
            values = _values(rows, held, j, dim, DTYPE)
        elif (KINDS >> DTYPE) & 1:  # noqa: SIM102  (the first test is made when it is compiled)
            if dtype == DTYPE:
                values = _values(rows, held, j, dim, DTYPE)
    return tl.where(held, values, default.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["parts", "size"])
def gather_kernel(
    arena: tl.tensor,
    staged: tl.tensor,
    slots: tl.tensor,
    forms: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    KINDS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    part = last_at_most(spans + 2, parts, program, SPAN)
    form, span = forms + part * FORM, spans + part * SPAN
    dim, first = tl.load(form + 2) // ALIGN * ALIGN, tl.load(span)
    end = tl.minimum(tl.load(span + SPAN, mask=part + 1 < parts, other=1 << 40), size)
    row = (program - tl.load(span + 2)) * ROWS + tl.arange(0, ROWS)
    j = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = first + row < end
    slot = tl.load(slots + first + row, mask=live, other=0)
    values = _decode(arena, staged, slot, j, tl.load(form + 1), dim, tl.load(form + 3), KINDS)
    target = out + tl.load(span + 3) // ALIGN * ALIGN + row[:, None] * dim + j
    tl.store(target, values, mask=live[:, None] & (j < dim))


@triton.jit(do_not_specialize=["size", "width"])
def pool_kernel(
    arena: tl.tensor,
    staged: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    forms: tl.tensor,
    out: tl.tensor,
    divisors: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    KINDS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program sums ROWS bags side by side, each in input order."""
    sample, form = lanes(ROWS), forms + tl.program_id(1) * FORM
    live, bag = sample < size, tl.program_id(1).to(tl.int64) * size + sample
    dtype, dim, default = tl.load(form + 1), tl.load(form + 2) // ALIGN * ALIGN, tl.load(form + 3)
    j = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    place = tl.load(offsets + bag, mask=live, other=0).to(tl.int64)
    stop = tl.load(offsets + bag + 1, mask=live, other=0).to(tl.int64)
    steps, length = tl.max(stop - place, axis=0), tl.zeros([ROWS], tl.int32)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    while steps > 0:
        slot = tl.load(slots + place, mask=place < stop, other=SKIP)
        values = _decode(arena, staged, slot, j, dtype, dim, default, KINDS)
        if weights is not None:
            values = values * tl.load(weights + place, mask=place < stop, other=0.0)[:, None]
        total = tl.where((slot != SKIP)[:, None], total + values, total)
        length += (slot != SKIP).to(tl.int32)
        place += 1
        steps -= 1
    divisor = tl.maximum(length * tl.load(form + 4), 1).to(tl.float32)
    if tl.load(form + 4) != 0:
        total = tl.div_rn(total, tl.broadcast_to(divisor[:, None], [ROWS, COLUMNS]))
    target = out + (sample[:, None] * (width // ALIGN) + tl.load(form + 5) // ALIGN) * ALIGN + j
    tl.store(target, total, mask=live[:, None] & (j < dim))
    if divisors is not None:  # noqa: SIM102
        if tl.program_id(2) == 0:
            tl.store(divisors + bag, divisor, mask=live)


def rows_per_program(shape: Shape) -> int:
    return shape.tile("gather", MOST_COLUMNS)["ROWS"]


def gather(
    shape: Shape, rows: tuple[Any, Any], slots: Any, forms: Any, spans: Any, programs: int, out: Any
) -> None:
    """Decode each slot's row into float32 `out`. `rows` is the arena and the staged rows."""
    tile = shape.tile("gather", MOST_COLUMNS)
    grid = programs, triton.cdiv(shape.widest, tile["COLUMNS"])
    given = *rows, slots, forms, spans, out, len(forms), len(slots)
    launch(gather_kernel, grid, *given, KINDS=shape.kinds, **tile)


def pool(
    shape: Shape,
    rows: tuple[Any, Any],
    bags: tuple[Any, Any, Any],
    forms: Any,
    out: Any,
    divisors: Any = None,
) -> None:
    """Fill `out` [samples, the sum of the dims]. `bags` is slots, checked offsets and any weights.

    The bags go part by part. `divisors` gets what each was divided by.
    """
    tile = shape.tile("pool", MOST_COLUMNS)
    grid = triton.cdiv(len(out), tile["ROWS"]), len(forms), -(-shape.widest // tile["COLUMNS"])
    given = *rows, *bags, forms, out, divisors, *out.shape
    launch(pool_kernel, grid, *given, KINDS=shape.kinds, **tile)
