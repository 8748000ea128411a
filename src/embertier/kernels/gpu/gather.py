"""Decoding and pooling rows on the device.

A slot above ABSENT is a byte offset in the arena, and a negative one is -1 - its offset in the
staged rows. MISS and ABSENT give the default. Both buffers are passed as int32, and every row
starts on a word. Multiplies and adds are not fused, so the bits equal the CPU's.
"""

from typing import Any

import triton
import triton.language as tl

from embertier.kernels import layout

_ABSENT = tl.constexpr(layout.ABSENT)
_FLOAT32 = tl.constexpr(layout.FLOAT32)
_FLOAT16 = tl.constexpr(layout.FLOAT16)
_BFLOAT16 = tl.constexpr(layout.BFLOAT16)
_INT8 = tl.constexpr(layout.INT8)
OPTIONS = {"enable_fp_fusion": False}
GATHER_TILE, POOL_TILE = 2048, 512


@triton.jit
def _word_at(rows: tl.tensor, held: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """The four bytes from BYTE on of each row, which may straddle two words."""
    word = tl.load(rows + BYTE // 4, mask=held, other=0).to(tl.uint32, bitcast=True)
    if BYTE % 4 != 0:
        after = tl.load(rows + BYTE // 4 + 1, mask=held, other=0).to(tl.uint32, bitcast=True)
        word = (word >> (BYTE % 4 * 8)) | (after << (32 - BYTE % 4 * 8))
    return word


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(
    arena: tl.tensor,
    staged: tl.tensor,
    slot: tl.tensor,
    columns: tl.tensor,
    default: tl.tensor,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Float32 values [slots, columns]. Every row starts on a multiple of ALIGN words."""
    held = ((slot < 0) | (slot > _ABSENT))[:, None]
    # Written as a product, so that the compiler sees the alignment and loads 16 bytes at once.
    word = (tl.where(slot < 0, -1 - slot, slot) // (4 * ALIGN) * ALIGN)[:, None]
    rows = tl.where((slot < 0)[:, None], staged + word, arena + word)
    j = columns[None, :]
    mask = held & (j < DIM)
    if DTYPE == _FLOAT32:
        values = tl.load(rows + j, mask=mask, other=0).to(tl.float32, bitcast=True)
    elif DTYPE == _FLOAT16:
        values = _half(tl.load(rows + j // 2, mask=mask, other=0) >> (j % 2 * 16))
    elif DTYPE == _BFLOAT16:
        halves = tl.load(rows + j // 2, mask=mask, other=0) >> (j % 2 * 16)
        values = (halves << 16).to(tl.float32, bitcast=True)
    elif DTYPE == _INT8:
        codes = (tl.load(rows + j // 4, mask=mask, other=0) >> (j % 4 * 8)) & 255
        scale = _word_at(rows, held, DIM).to(tl.float32, bitcast=True)
        bias = _word_at(rows, held, DIM + 4).to(tl.float32, bitcast=True)
        values = codes.to(tl.float32) * scale + bias
    else:
        codes = (tl.load(rows + j // 8, mask=mask, other=0) >> (j % 8 * 4)) & 15
        tail = _word_at(rows, held, (DIM + 1) // 2)
        values = codes.to(tl.float32) * _half(tail) + _half(tail >> 16)
    return tl.where(held, values, default.to(tl.int32).to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["size", "default"])
def gather_kernel(
    arena: tl.tensor,
    staged: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    default: tl.tensor,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    slot = tl.load(slots + rows, mask=rows < size, other=0)
    values = _decode(arena, staged, slot, columns, default, DTYPE, DIM, ALIGN)
    mask = (rows < size)[:, None] & (columns < DIM)[None, :]
    tl.store(out + rows[:, None] * DIM + columns[None, :], values, mask=mask)


@triton.jit(do_not_specialize=["size", "default"])
def pool_kernel(
    arena: tl.tensor,
    staged: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    default: tl.tensor,
    WEIGHTED: tl.constexpr,
    MEAN: tl.constexpr,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program sums ROWS bags side by side, each in input order."""
    bags = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place = tl.load(offsets + bags, mask=bags < size, other=0)
    stop = tl.load(offsets + bags + 1, mask=bags < size, other=0)
    length = stop - place
    steps = tl.max(length, axis=0)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    while steps > 0:
        going = place < stop
        slot = tl.load(slots + place, mask=going, other=0)
        values = _decode(arena, staged, slot, columns, default, DTYPE, DIM, ALIGN)
        if WEIGHTED:
            values = values * tl.load(weights + place, mask=going, other=0.0)[:, None]
        total = tl.where(going[:, None], total + values, total)
        place += 1
        steps -= 1
    if MEAN:
        divisor = tl.maximum(length, 1).to(tl.float32)[:, None]
        total = tl.div_rn(total, tl.broadcast_to(divisor, [ROWS, COLUMNS]))
    mask = (bags < size)[:, None] & (columns < DIM)[None, :]
    tl.store(out + bags[:, None] * DIM + columns[None, :], total, mask=mask)


def _launch(kernel: Any, form: Any, tile: int, size: int, *tensors: Any, **flags: bool) -> None:
    """Compile for rows of one form, with `tile` values to a program, and run."""
    if size:
        dtype, dim, width, default = (int(field) for field in form[:4])
        columns = min(triton.next_power_of_2(dim), 256)
        align = 4 if width % 16 == 0 else 1
        rows = max(tile // max(columns, 8), 1)
        shape = {"DTYPE": dtype, "DIM": dim, "ALIGN": align, "ROWS": rows, "COLUMNS": columns}
        grid = triton.cdiv(size, rows), triton.cdiv(dim, columns)
        kernel[grid](*tensors, size, default - (default >> 31 << 32), **flags, **shape, **OPTIONS)


def gather(form: Any, arena: Any, staged: Any, slots: Any, out: Any) -> None:
    """Decode each slot's row into float32 `out`. `form` is as in the CPU kernels."""
    _launch(gather_kernel, form, GATHER_TILE, len(slots), arena, staged, slots, out)


def pool(
    form: Any, arena: Any, staged: Any, slots: Any, offsets: Any, weights: Any, mean: bool, out: Any
) -> None:
    """`offsets` is int64 and has been checked; `weights` is float32 or None."""
    tensors = arena, staged, slots, offsets, out if weights is None else weights, out
    flags = {"WEIGHTED": weights is not None, "MEAN": mean}
    _launch(pool_kernel, form, POOL_TILE, len(offsets) - 1, *tensors, **flags)
