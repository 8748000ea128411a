"""Optimizer steps on stored rows in place, with the bits of the CPU kernel.

One launch sums the terms of each row and updates it, for all the parts of a call.
"""

from typing import Any

import triton
import triton.language as tl

from embertier.kernels import layout
from embertier.kernels.gpu.lanes import DIRTY, FLOAT16, FLOAT32, SKIP, TAG, any_of, header, lanes
from embertier.kernels.gpu.launch import Shape, launch
from embertier.kernels.gpu.layout import JOB
from embertier.kernels.gpu.terms import Terms, summed, tile_of

_ADAGRAD, _ADAM = tl.constexpr(layout.ADAGRAD), tl.constexpr(layout.ADAM)
_ROWWISE_ADAGRAD, _ADAMW = tl.constexpr(layout.ROWWISE_ADAGRAD), tl.constexpr(layout.ADAMW)
_STEEPEST = tl.constexpr(layout.MAX_GRADIENT)
_ORDER_A, _ORDER_B = tl.constexpr(layout.ORDER_A), tl.constexpr(layout.ORDER_B)
_STEP = tl.constexpr(layout.NOISE_STEP)
_MIX_A, _MIX_B = tl.constexpr(layout.NOISE_MIX_A), tl.constexpr(layout.NOISE_MIX_B)
_MOST_32, _MOST_16, _MOST_BRAIN = map(tl.constexpr, layout.LARGEST)
_JOB = tl.constexpr(JOB.itemsize // 4)


@triton.jit
def _noise(keys: tl.tensor, j: tl.tensor) -> tl.tensor:
    key_hash = keys.to(tl.uint64, bitcast=True)
    key_hash = (key_hash ^ (key_hash >> 33)) * tl.full(key_hash.shape, _ORDER_A, tl.uint64)
    key_hash = (key_hash ^ (key_hash >> 33)) * tl.full(key_hash.shape, _ORDER_B, tl.uint64)
    bits = (key_hash ^ (key_hash >> 33)).to(tl.uint32)[:, None] + j.to(tl.uint32) * _STEP
    bits = (bits ^ (bits >> 16)) * _MIX_A
    bits = (bits ^ (bits >> 15)) * _MIX_B
    return bits ^ (bits >> 15)


@triton.jit
def _rounded(values: tl.tensor, noise: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    bits, size = values.to(tl.uint32, bitcast=True), tl.abs(values)
    lifted = (size + 2.0**-14).to(tl.uint32, bitcast=True) - (1 << 23)
    scaled = tl.where(size < 2.0**-14, lifted, bits & 0x7FFFFFFF) - (112 << 23)
    half = ((scaled + (noise >> 19)) >> 13) | ((bits >> 16) & 0x8000)
    return tl.where(dtype == FLOAT16, half, (bits + (noise >> 16)) >> 16).to(tl.int16)


@triton.jit
def _sum_of_squares(values: tl.tensor, dim: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """In the CPU's order: 16 lanes, folded in halves, and then the values that are left.

    Each of these reductions has one or two terms that are not 0, so its own order does not matter.
    """
    ROWS: tl.constexpr = values.shape[0]
    BLOCKS: tl.constexpr = values.shape[1] // 16
    squares = tl.reshape(values * values, [ROWS, BLOCKS, 16])
    block, whole = tl.arange(0, BLOCKS)[None, :, None], (dim // 16)[:, None, None]
    sums = tl.zeros([ROWS, 16], tl.float32)
    for number in range(BLOCKS):
        sums += tl.sum(tl.where((block == number) & (block < whole), squares, 0.0), axis=1)
    eight = tl.sum(tl.reshape(sums, [ROWS, 2, 8]), axis=1)
    four = tl.sum(tl.reshape(eight, [ROWS, 2, 4]), axis=1)
    total = tl.sum(tl.sum(tl.reshape(four, [ROWS, 2, 2]), axis=1), axis=1)
    if ALIGN < 16:
        left = tl.sum(tl.where(block == whole, squares, 0.0), axis=1)
        for j in range(15):
            total += tl.sum(tl.where(tl.arange(0, 16)[None, :] == j, left, 0.0), axis=1)
    return total


@triton.jit
def _over_root(value: tl.tensor, square: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.div_rn(value, tl.sqrt_rn(square) + eps)


@triton.jit
def _real(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["size"])
def step_kernel(
    buffer: tl.tensor,
    slots: tl.tensor,
    jobs: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor,
    keys: tl.tensor,
    parts: tl.tensor,
    gradients: tl.tensor,
    pieces: tl.tensor,
    size: tl.tensor,
    RULE: tl.constexpr,
    STAGED: tl.constexpr,
    KINDS: tl.constexpr,
    STATE_ALIGN: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Update the rows in `buffer`, which is the arena, or with STAGED the staged rows.

    Only the first term of a row has its slot, and distinct keys have distinct slots. So each row
    and its header have one lane, and no other program reads or writes them.
    """
    i, j = lanes(ROWS), tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + i, mask=i < size, other=0)
    live = slot < 0 if STAGED else slot > SKIP
    if any_of(live):
        job = jobs + tl.load(parts + i, mask=live, other=0) * _JOB
        dtype, dim = tl.load(job + 1)[:, None], tl.load(job + 2) // ALIGN * ALIGN
        mask = live[:, None] & (j < dim[:, None])
        direction = summed(rows, places, scales, gradients, pieces, size, i, live, mask, ALIGN)
        row = buffer + (-1 - slot if STAGED else slot) // 16 * 4
        floats, shorts = row.to(tl.pointer_type(tl.float32)), row.to(tl.pointer_type(tl.int16))
        states = floats + tl.load(job + 3) // (4 * STATE_ALIGN) * STATE_ALIGN
        rate, eps, first = _real(job + 6), _real(job + 7), _real(job + 8)
        values = tl.zeros([ROWS, COLUMNS], tl.float32)
        if KINDS & 1:
            values = tl.load(floats[:, None] + j, mask=mask & (dtype == FLOAT32), other=0.0)
        if KINDS > 1:
            halves = tl.load(shorts[:, None] + j, mask=mask & (dtype != FLOAT32), other=0)
            brain = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
            half = halves.to(tl.float16, bitcast=True).to(tl.float32)
            values = tl.where(dtype == FLOAT32, values, tl.where(dtype == FLOAT16, half, brain))
        decay = _real(job + 5)[:, None]
        if RULE == _ADAMW:
            values *= decay
        else:
            pulled = tl.minimum(tl.maximum(direction + decay * values, -_STEEPEST), _STEEPEST)
            direction = tl.where(decay != 0, pulled, direction)
        if RULE == _ROWWISE_ADAGRAD:
            mean = tl.div_rn(_sum_of_squares(direction, dim, ALIGN), dim.to(tl.float32))
            accumulator = tl.load(states, mask=live, other=0.0) + mean
            rate = _over_root(rate, accumulator + first, eps)
        elif RULE == _ADAGRAD:
            total = tl.load(states[:, None] + j, mask=mask, other=0.0) + direction * direction
            direction = _over_root(direction, total + first[:, None], eps[:, None])
        elif RULE >= _ADAM:
            average = tl.load(states[:, None] + j, mask=mask, other=0.0)
            square = tl.load((states + dim)[:, None] + j, mask=mask, other=0.0)
            average += (direction - average) * first[:, None]
            square += (direction * direction - square) * _real(job + 9)[:, None]
            direction = _over_root(average, square, eps[:, None])
        most = tl.where(dtype == FLOAT16, _MOST_16, _MOST_BRAIN)
        most = tl.where(dtype == FLOAT32, _MOST_32, most).to(tl.float32)
        values -= direction * rate[:, None]
        values = tl.where(values < most, values, most)
        values = tl.where(values > -most, values, -most)

        # Several threads may have read one value, and none may see it written.
        tl.debug_barrier()
        if KINDS & 1:
            tl.store(floats[:, None] + j, values, mask=mask & (dtype == FLOAT32))
        if KINDS > 1:
            salt = tl.load((job + 12).to(tl.pointer_type(tl.int64)))
            noise = _noise(tl.load(keys + i, mask=live, other=0) ^ salt, j)
            rounded = _rounded(values, noise, dtype)
            tl.store(shorts[:, None] + j, rounded, mask=mask & (dtype != FLOAT32))
        if RULE == _ROWWISE_ADAGRAD:
            tl.store(states, accumulator, mask=live)
        elif RULE == _ADAGRAD:
            tl.store(states[:, None] + j, total, mask=mask)
        elif RULE >= _ADAM:
            tl.store(states[:, None] + j, average, mask=mask)
            tl.store((states + dim)[:, None] + j, square, mask=mask)
        seen = tl.load(job + 4) // 4
        tl.store(row + seen, tl.load(job + 10), mask=live & (seen != 0))
        tl.store(row + seen + 1, tl.load(job + 11), mask=live & (seen != 0))
        if not STAGED:
            tl.atomic_or(header(buffer, slot) + TAG, DIRTY, mask=live, sem="relaxed")


def constants(shape: Shape, rule: int, jobs: Any) -> dict[str, int]:
    """What the kernel is compiled for, given JOB records on the host."""
    aligned = not (jobs["state"] % 16).any()
    return {
        "RULE": rule,
        "KINDS": shape.kinds,
        "STATE_ALIGN": 4 if aligned else 1,
        **tile_of(shape),
    }


def step(
    buffer: Any, slots: Any, jobs: Any, terms: Terms, staged: bool, compiled: dict[str, int]
) -> None:
    """With no slots, this only compiles the kernel."""
    grid = (max(triton.cdiv(len(slots), compiled["ROWS"]), 1),)
    launch(step_kernel, grid, buffer, slots, jobs, *terms, len(slots), STAGED=staged, **compiled)
