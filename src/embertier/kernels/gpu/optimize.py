"""Optimizer steps on rows in the device's arena, in place, with the bits of the CPU kernel."""

from typing import Any

import torch
import triton
import triton.language as tl

from embertier.kernels import layout
from embertier.kernels.gpu.gather import OPTIONS

_FLOAT32, _FLOAT16 = tl.constexpr(layout.FLOAT32), tl.constexpr(layout.FLOAT16)
_ADAGRAD, _ADAM = tl.constexpr(layout.ADAGRAD), tl.constexpr(layout.ADAM)
_ROWWISE_ADAGRAD = tl.constexpr(layout.ROWWISE_ADAGRAD)
_ORDER_A, _ORDER_B = tl.constexpr(layout.ORDER_A), tl.constexpr(layout.ORDER_B)
_STEP = tl.constexpr(layout.NOISE_STEP)
_MIX_A, _MIX_B = tl.constexpr(layout.NOISE_MIX_A), tl.constexpr(layout.NOISE_MIX_B)
_TILE = 1024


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
def _rounded(values: tl.tensor, noise: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    bits = values.to(tl.uint32, bitcast=True)
    if DTYPE == _FLOAT16:
        size = tl.abs(values)
        lifted = (size + 2.0**-14).to(tl.uint32, bitcast=True) - (1 << 23)
        scaled = tl.where(size < 2.0**-14, lifted, bits & 0x7FFFFFFF) - (112 << 23)
        half = ((scaled + (noise >> 19)) >> 13) | ((bits >> 16) & 0x8000)
    else:
        half = (bits + (noise >> 16)) >> 16
    return half.to(tl.int16)


@triton.jit
def _sum_of_squares(rows: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """In the CPU's order: 16 lanes, folded in halves, and then the values that are left."""
    lanes = tl.zeros([ROWS, 16], tl.float32)
    for start in range(0, DIM // 16 * 16, 16):
        block = tl.load(rows[:, None] + start + tl.arange(0, 16)[None, :])
        lanes += block * block
    eight = tl.sum(tl.reshape(lanes, [ROWS, 2, 8]), axis=1)
    four = tl.sum(tl.reshape(eight, [ROWS, 2, 4]), axis=1)
    total = tl.sum(tl.sum(tl.reshape(four, [ROWS, 2, 2]), axis=1), axis=1)
    for j in tl.static_range(DIM // 16 * 16, DIM):
        value = tl.load(rows + j)
        total += value * value
    return total


@triton.jit
def _over_root(value: tl.tensor, square: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.div_rn(value, tl.sqrt_rn(square) + eps)


@triton.jit(do_not_specialize=["size", "state", "seen", "now", "salt"])
def step_kernel(
    floats: tl.tensor,
    shorts: tl.tensor,
    work: tl.tensor,
    gradients: tl.tensor,
    size: tl.tensor,
    state: tl.tensor,
    seen: tl.tensor,
    now: tl.int64,
    salt: tl.int64,
    rate: tl.tensor,
    eps: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    RULE: tl.constexpr,
    DTYPE: tl.constexpr,
    LARGEST: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`floats` and `shorts` are the arena. Each row belongs to one program."""
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, j = i < size, tl.arange(0, COLUMNS)[None, :]
    mask = live[:, None] & (j < DIM)
    slot = tl.load(work + i, mask=live, other=0)
    gradient = gradients + tl.load(work + 2 * size + i, mask=live, other=0) * DIM
    direction = tl.load(gradient[:, None] + j, mask=mask, other=0.0)
    states = floats + (slot + state) // 4
    rates = tl.full([ROWS], rate, tl.float32)
    if RULE == _ROWWISE_ADAGRAD:
        mean = tl.div_rn(_sum_of_squares(gradient, ROWS, DIM), tl.full([ROWS], DIM, tl.float32))
        accumulator = tl.load(states, mask=live, other=0.0) + mean
        rates = _over_root(rates, accumulator + first, eps)
    elif RULE == _ADAGRAD:
        total = tl.load(states[:, None] + j, mask=mask, other=0.0) + direction * direction
        direction = _over_root(direction, total + first, eps)
    elif RULE == _ADAM:
        average = tl.load(states[:, None] + j, mask=mask, other=0.0)
        square = tl.load(states[:, None] + DIM + j, mask=mask, other=0.0)
        average += (direction - average) * first
        square += (direction * direction - square) * second
        direction = _over_root(average, square, eps)
    if DTYPE == _FLOAT32:
        cells = floats + (slot // 4)[:, None] + j
        values = tl.load(cells, mask=mask, other=0.0)
    else:
        cells = shorts + (slot // 2)[:, None] + j
        halves = tl.load(cells, mask=mask, other=0)
        if DTYPE == _FLOAT16:
            values = halves.to(tl.float16, bitcast=True).to(tl.float32)
        else:
            values = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    values -= direction * rates[:, None]
    values = tl.where(values < LARGEST, values, LARGEST)
    values = tl.where(values > -LARGEST, values, -LARGEST)

    # Several threads may have read one value, and none may see it written.
    tl.debug_barrier()
    if DTYPE == _FLOAT32:
        tl.store(cells, values, mask=mask)
    else:
        noise = _noise(tl.load(work + size + i, mask=live, other=0) ^ salt, j)
        tl.store(cells, _rounded(values, noise, DTYPE), mask=mask)
    if RULE == _ROWWISE_ADAGRAD:
        tl.store(states, accumulator, mask=live)
    elif RULE == _ADAGRAD:
        tl.store(states[:, None] + j, total, mask=mask)
    elif RULE == _ADAM:
        tl.store(states[:, None] + j, average, mask=mask)
        tl.store(states[:, None] + DIM + j, square, mask=mask)
    part = tl.arange(0, 4)[None, :]
    stamp = (now.to(tl.int64) >> (16 * part)).to(tl.int16)
    tl.store(shorts + ((slot + seen) // 2)[:, None] + part, stamp, mask=live[:, None] & (seen != 0))


def step(dtype: int, job: Any, arena: Any, work: Any, gradients: Any, size: int) -> None:
    """`work` is int64 [3, size]: distinct slots, their keys, and their rows in `gradients`."""
    dim = int(job["dim"])
    columns = triton.next_power_of_2(dim)
    rows = max(_TILE // max(columns, 8), 1)
    names = "state", "seen", "now", "salt", "rate", "eps", "first", "second"
    step_kernel[(max(triton.cdiv(size, rows), 1),)](
        *(arena.view(torch.float32), arena.view(torch.int16), work, gradients, size),
        *(job[name].item() for name in names),
        *(int(job["rule"]), dtype, layout.LARGEST[dtype], dim, rows, columns),
        **OPTIONS,
    )
