"""Sharing one kernel call among threads, with no interpreter and no sleep in between.

Waking a sleeping core can take as long as a whole call, above all in a virtual machine. So workers
poll for a short while after each call, and take their pieces without the GIL. PyTorch's OpenMP
threads do the same, so in a model's step that *team* takes the pieces, and none competes with it.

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

from embertier.kernels.cpu.jit import c_kernel, inline, kernel, outline
from embertier.kernels.cpu.machine import I32, I64, INT, at, call, clock_ns, instruction

# `threads` is the address of these int64, which are 0 at first. The caller sets PIECES, and for a
# team the addresses of GOMP_parallel and of `take_pieces`.
PIECES, TEAM, MEMBER, _BUSY, _LEFT, _ENDED, _TOTAL, _TASK, _ARGUMENTS, _START, _STOP = range(11)
FIELDS = 11
PIECES_PER_THREAD = 4  # threads take pieces as they come free, so a late one holds nothing up
_POLL_NS = 1_000_000
_TEAM_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64, I32, I32])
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


@instruction(types.void, INT, INT, INT)
def _run_team(builder: Any, team: Any, member: Any, threads: Any) -> None:
    """Have all its threads call `member(threads)`."""
    builder.call(builder.inttoptr(team, _TEAM_TYPE.as_pointer()), [member, threads, I32(0), I32(0)])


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
    until = clock_ns() + _POLL_NS
    while clock_ns() < until:
        if _take_piece(threads):
            until = clock_ns() + _POLL_NS
        _give_way()


@c_kernel
def take_pieces(threads: int) -> None:
    while _take_piece(threads):
        pass


@outline
def _lead(threads: int, task: int, arguments: int, start: int, stop: int) -> int:
    if _swap(threads, _BUSY, 1):  # another caller has the workers
        return int(_run(task, arguments, start, stop))
    job = at(threads, np.int64)
    job[_TASK], job[_ARGUMENTS], job[_START], job[_STOP] = task, arguments, start, stop
    job[_ENDED] = job[_TOTAL] = 0
    _swap(threads, _LEFT, job[PIECES])
    if job[TEAM]:
        _run_team(job[TEAM], job[MEMBER], threads)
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
        lead = context.typing_context.resolve_value_type(_lead)
        signature = lead.get_call_type(context.typing_context, (INT,) * 5, {})
        return context.get_function(lead, signature)(builder, values)

    return INT(), lower


share: Any = intrinsic(_share)
