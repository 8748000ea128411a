"""Sharing one kernel call among threads, with no interpreter and no sleep in between.

Waking a sleeping core can take as long as a whole call, above all in a virtual machine. So workers
poll for a short while after each call, and take their pieces without the GIL.

A *shared* kernel has the arguments (threads, start, stop, ...), returns an int, and begins with
`if threads: return share()`. That runs the same kernel on pieces of range(start, stop), with
`threads` 0, and adds up the results. All pieces end before it does, under the caller's locks.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import I32, I64, INT, at, call, instruction

# `threads` is the address of these int64, all 0 at first but PIECES.
PIECES, _BUSY, _LEFT, _ENDED, _TOTAL, _TASK, _ARGUMENTS, _START, _STOP = range(9)
FIELDS = 9
_POLLS = 2000  # about a millisecond
_TASK_TYPE = ir.FunctionType(I64, [I64, I64, I64])


def _field(builder: Any, threads: Any, field: Any) -> Any:
    return builder.gep(builder.inttoptr(threads, I64.as_pointer()), [field])


@instruction(INT, INT, INT)
def _read(builder: Any, threads: Any, field: Any) -> Any:
    return builder.load_atomic(_field(builder, threads, field), "acquire", 8)


@instruction(INT, INT, INT, INT)
def _swap(builder: Any, threads: Any, field: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _field(builder, threads, field), value, "acq_rel")


@instruction(INT, INT, INT, INT)
def _add(builder: Any, threads: Any, field: Any, value: Any) -> Any:
    """Returns the value before."""
    return builder.atomic_rmw("add", _field(builder, threads, field), value, "acq_rel")


@instruction(types.void)
def _give_way(builder: Any) -> None:
    call(builder, "sched_yield", I32)


@instruction(INT, INT, INT, INT, INT)
def _run(builder: Any, task: Any, arguments: Any, start: Any, stop: Any) -> Any:
    return builder.call(builder.inttoptr(task, _TASK_TYPE.as_pointer()), [arguments, start, stop])


@inline
def _take_piece(threads: int) -> bool:
    """A piece that was taken keeps its call alive, so only then are the other fields read."""
    if _read(threads, _LEFT) <= 0:
        return False
    left = _add(threads, _LEFT, -1)
    if left <= 0:
        return False
    job = at(threads, np.int64)
    piece, size = job[PIECES] - left, job[_STOP] - job[_START]
    start = job[_START] + size * piece // job[PIECES]
    stop = job[_START] + size * (piece + 1) // job[PIECES]
    _add(threads, _TOTAL, _run(job[_TASK], job[_ARGUMENTS], start, stop))
    _add(threads, _ENDED, 1)
    return True


@kernel
def help_out(threads: int) -> None:
    """Take pieces until none has come for a while."""
    polls = 0
    while polls < _POLLS:
        polls = 0 if _take_piece(threads) else polls + 1
        _give_way()


def _lead(threads: int, task: int, arguments: int, start: int, stop: int) -> int:
    if _swap(threads, _BUSY, 1):  # another caller has the workers
        return int(_run(task, arguments, start, stop))
    job = at(threads, np.int64)
    job[_TASK], job[_ARGUMENTS], job[_START], job[_STOP] = task, arguments, start, stop
    job[_ENDED] = job[_TOTAL] = 0
    _swap(threads, _LEFT, job[PIECES])
    while _read(threads, _ENDED) < job[PIECES]:
        if not _take_piece(threads):
            _give_way()
    total = job[_TOTAL]
    _swap(threads, _BUSY, 0)
    return int(total)


def _task(caller: Any, saved: Any) -> Any:
    """A function (arguments, start, stop) that calls `caller` again with its saved arguments."""
    task = ir.Function(caller.module, _TASK_TYPE, f"{caller.name}.piece")
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    address, start, stop = task.args
    rest = cgutils.unpack_tuple(builder, builder.load(builder.inttoptr(address, saved)))
    result, error = (builder.alloca(argument.type.pointee) for argument in caller.args[:2])
    builder.call(caller, [result, error, I64(0), start, stop, *rest])
    builder.ret(builder.load(result))
    return task


def _share(_: Any) -> Any:
    def lower(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        # Numba's functions first take places for their result and their exception.
        threads, start, stop, *rest = builder.function.args[2:]
        saved = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, rest))
        task = _task(builder.function, saved.type)
        values = threads, builder.ptrtoint(task, I64), builder.ptrtoint(saved, I64), start, stop
        return context.compile_internal(builder, _lead, INT(*[INT] * 5), values)

    return INT(), lower


share: Any = intrinsic(_share)
