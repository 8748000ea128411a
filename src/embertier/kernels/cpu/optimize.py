"""New rows, and optimizer steps on stored rows in place. The GPU kernel gives the same bits."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from embertier.kernels import layout
from embertier.kernels.cpu import machine, vector
from embertier.kernels.cpu.ahead import keep_ahead
from embertier.kernels.cpu.arrays import Floats2D, Ints1D
from embertier.kernels.cpu.decode import decode_row, plain_form
from embertier.kernels.cpu.gradients import sum_row
from embertier.kernels.cpu.hashing import hash_of
from embertier.kernels.cpu.jit import inline, kernel, kernel_per_dtype, outline
from embertier.kernels.cpu.machine import address_of, at, bits_float, float_bits
from embertier.kernels.cpu.parallel import share
from embertier.kernels.cpu.vector import load_float32, root, spread, store, within
from embertier.kernels.layout import BFLOAT16, FLOAT32, MAX_GRADIENT, Array

_WHOLE = (
    "count",
    "rows",  # address of `count` addresses of rows, where 0 is passed over
    "keys",  # address of their keys
    "gradients",  # address of float32 [count, dim], unless they are still to be summed:
    "ends",  # 0, or the address of count + 1 offsets into
    "terms",  # the addresses of float32 rows
    "scales",  # and 0, or their float32 factors
    "dim",
    "width",
    "rule",
    "state",  # offset of the rule's state in a row
    "seen",  # offset of the step at which a row was last seen, or 0
    "now",  # what is written there
    "salt",  # of the rounding
)
# For Adagrad, `first` is the accumulator's initial value. For Adam, `first` and `second` are
# 1 - beta, and `rate` includes the correction of bias. So much of a row is added to its gradient as
# `decay` says; or for AdamW, the row is multiplied by it.
_REAL = ("rate", "eps", "first", "second", "decay")
JOB = np.dtype([(n, np.int64) for n in _WHOLE] + [(n, np.float32) for n in _REAL], align=True)
_LOW_32 = 0xFFFFFFFF


@inline
def _noise(seed: int, j: int) -> int:
    bits = seed + j * layout.NOISE_STEP & _LOW_32
    bits = (bits ^ bits >> 16) * layout.NOISE_MIX_A & _LOW_32
    bits = (bits ^ bits >> 15) * layout.NOISE_MIX_B & _LOW_32
    return bits ^ bits >> 15


@kernel
def initial_rows(keys: Ints1D, salt: int, bound: float, out: Floats2D) -> None:
    """Fill float32 out [n, dim] evenly from -bound to bound, by key and salt alone."""
    dim = out.shape[1]
    for i in range(len(keys)):
        row, seed = at(address_of(out) + 4 * dim * i, np.float32), hash_of(keys[i] ^ salt)
        low, high = seed & _LOW_32, seed >> 32 & _LOW_32
        for j in range(dim):
            unit = bits_float(_noise(_noise(low, j) ^ high, 0) >> 9 | 0x40000000) - np.float32(3)
            row[j] = unit * np.float32(bound)


@outline
def _round_into(dtype: int, values: int, dim: int, seed: int, row: int) -> None:
    """Round up or down, with chances such that the mean is exact."""
    source, target = at(values, np.float32), at(row, np.uint16)
    if dtype == BFLOAT16:
        for j in range(dim):
            target[j] = float_bits(source[j]) + (_noise(seed, j) >> 16) >> 16
        return
    for j in range(dim):
        size = abs(source[j])
        # Adding the least normal float16 gives a subnormal one the same spacing as that has.
        lifted = float_bits(size + np.float32(2.0**-14)) - (1 << 23)
        bits = lifted if size < np.float32(2.0**-14) else float_bits(size)
        half = bits - (112 << 23) + (_noise(seed, j) >> 19) >> 13
        target[j] = half | float_bits(source[j]) >> 16 & 0x8000


@inline
def _row_rate(job: Any, gradient: int, state: int) -> Any:
    """Add the mean of the squares to a row's accumulator, and give its rate."""
    whole, lanes = job.dim & -16, vector.zeros16()
    for j in range(0, whole, 16):
        block = load_float32(gradient, j, lanes)
        lanes = lanes + block * block
    total, values = vector.sum_of(lanes), at(gradient, np.float32)
    for j in range(whole, job.dim):
        total += values[j] * values[j]
    accumulator = at(state, np.float32)
    accumulator[0] += total / np.float32(job.dim)
    return job.rate / (np.sqrt(accumulator[0] + job.first) + job.eps)


@inline
def _adapted(job: Any, state: int, j: int, gradient: Any) -> Any:
    """Update the state that Adagrad or Adam has for each value, and give the direction."""
    if job.rule == layout.ADAGRAD:
        total = load_float32(state, j, gradient) + gradient * gradient
        store(state, j, total)
        return gradient / (root(total + spread(job.first, total)) + spread(job.eps, total))
    mean, square = load_float32(state, j, gradient), load_float32(state, job.dim + j, gradient)
    mean = mean + (gradient - mean) * spread(job.first, mean)
    square = square + (gradient * gradient - square) * spread(job.second, mean)
    store(state, j, mean)
    store(state, job.dim + j, square)
    return mean / (root(square) + spread(job.eps, mean))


@inline
def _move(job: Any, move: Any, j: int, like: Any) -> None:
    values, gradient, state, rate, limit = move
    direction = load_float32(gradient, j, like)
    if state:
        direction = _adapted(job, state, j, direction)
    store(values, j, within(load_float32(values, j, like) - direction * spread(rate, like), limit))


@outline
def _decay(decay: Any, is_decoupled: bool, values: int, gradient: int, out: int, dim: int) -> None:
    """Shrink the float32 values, or give `out` the gradient with a share of them."""
    row, given, most = at(values, np.float32), at(gradient, np.float32), np.float32(MAX_GRADIENT)
    if is_decoupled:
        for j in range(dim):
            row[j] *= decay
    else:
        for j in range(dim):
            at(out, np.float32)[j] = max(min(given[j] + decay * row[j], most), -most)


@inline
def _update(dtype: int, job: Any, i: int, scratch: int, summed: int) -> None:
    row, dim, limit = at(job.rows, np.int64)[i], job.dim, np.float32(layout.LARGEST[dtype])
    gradient, state, rate = job.gradients + 4 * dim * i, row + job.state, job.rate
    if job.ends:
        gradient, ends = summed, at(job.ends, np.int64)
        sum_row((job.terms, job.scales, ends[i], ends[i + 1]), dim, summed)
    if dtype != FLOAT32:
        decode_row(dtype, plain_form(dim), row, scratch, False)
    values = row if dtype == FLOAT32 else scratch
    if job.decay or job.rule == layout.ADAMW:
        _decay(job.decay, job.rule == layout.ADAMW, values, gradient, summed, dim)
        gradient = gradient if job.rule == layout.ADAMW else summed
    if job.rule == layout.ROWWISE_ADAGRAD:
        rate, state = _row_rate(job, gradient, state), 0
    elif job.rule == layout.SGD:
        state = 0
    move = values, gradient, state, rate, limit
    for j in range(0, dim & -16, 16):
        _move(job, move, j, vector.zeros16())
    for j in range(dim & -16, dim):
        _move(job, move, j, vector.zeros1())
    if dtype != FLOAT32:
        seed = hash_of(at(job.keys, np.int64)[i] ^ job.salt) & _LOW_32
        _round_into(dtype, scratch, dim, seed, row)
    if job.seen:
        machine.write_word(row + job.seen, job.now)


def _step(dtype: int) -> Callable[..., int]:
    def run(threads: int, start: int, stop: int, jobs: Annotated[Array, JOB, 1]) -> int:
        """A shared kernel over the rows of all JOB records in turn, which are distinct."""
        if threads:
            return int(share())
        machine.keep_loops_rolled()
        scratch, summed, begin = machine.scratch_row(), machine.scratch_row(), 0
        for n in range(len(jobs)):
            job = jobs[n]
            rows, end = at(job.rows, np.int64), min(stop - begin, job.count)
            for i in range(max(start - begin, 0), end):
                keep_ahead(job.rows, i, end, job.width)
                if rows[i]:
                    _update(dtype, job, i, scratch, summed)
            begin += job.count
        return 0

    return run


step = kernel_per_dtype(_step, dtypes=layout.INT8)  # the floats
