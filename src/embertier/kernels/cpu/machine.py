"""Pointers and single instructions for kernels. Vectors are in `vector` and `lanes`.

Kernels keep every integer an int64, addresses included, because Numba turns a mix of signed and
unsigned into a float.
"""

import mmap
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from embertier.kernels.layout import MAX_DIM

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
BYTES = I8.as_pointer()
INT = types.int64
Lowering = Callable[..., Any]


def has_feature(name: str) -> bool:
    """Whether Numba compiles for a CPU with this feature. Using one that it lacks aborts."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


# Zen 5 can wait for over a hundred lines of its first-level cache, and others for about twenty.
HAS_DEEP_QUEUE = has_feature("sse4a") and has_feature("avx512vp2intersect")


def generic(signature_for: Callable[..., Any]) -> Callable[[Lowering], Any]:
    """Make an intrinsic from `emit(builder, *arguments)`, typed by `signature_for(*types)`."""

    def wrap(emit: Lowering) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == types.void else result

        # Numba reads the parameters from the typer, whose context stands where the builder does.
        return intrinsic(wraps(emit)(lambda _, *given: (signature_for(*given), lower)))

    return wrap


def instruction(returns: Any, *takes: Any) -> Callable[[Lowering], Any]:
    """Like `generic`, for a fixed signature."""
    return generic(lambda *_: returns(*takes))


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _cast_address(result: Any) -> Any:
    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return lower


def _at(_: Any, address: Any, dtype: Any) -> Any:
    """A pointer to values of a NumPy scalar type. Indexing it checks and wraps nothing."""
    result = types.CPointer(dtype.dtype)
    return result(types.int64, dtype), _cast_address(result)


def _record(_: Any, address: Any, dtype: Any) -> Any:
    """The record of a structured dtype that lies at an address."""
    return dtype.dtype(types.int64, dtype), _cast_address(dtype.dtype)


def _address_of(_: Any, array: Any) -> Any:
    """The address of an array's first byte."""

    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, I64)

    return types.int64(array), lower


at: Any = intrinsic(_at)
record: Any = intrinsic(_record)
address_of: Any = intrinsic(_address_of)


@instruction(types.void)
def keep_loops_rolled(builder: Any) -> None:
    """Stop LLVM unrolling this function's short loops, which is slow to compile and to run."""
    builder.function.attributes.add("optsize")


@instruction(INT, INT, INT)
def shift_right(builder: Any, value: Any, bits: Any) -> Any:
    """Shift zeros in from the left."""
    return builder.lshr(value, bits)


@instruction(INT, INT, INT)
def plus(builder: Any, a: Any, b: Any) -> Any:
    """Add modulo 2**64. Numba's own + promises the compiler that it never overflows."""
    return builder.add(a, b)


@instruction(INT, INT, INT)
def minus(builder: Any, a: Any, b: Any) -> Any:
    """Subtract modulo 2**64."""
    return builder.sub(a, b)


@instruction(INT, INT, INT)
def times(builder: Any, a: Any, b: Any) -> Any:
    """Multiply modulo 2**64."""
    return builder.mul(a, b)


@instruction(INT, INT, INT)
def scale_down(builder: Any, value: Any, bound: Any) -> Any:
    """Map 64 random bits evenly onto range(bound), for a bound below 2**32.

    This is the high half of their product, in 32-bit steps that vector units have.
    """
    half, mask = I64(32), I64(0xFFFFFFFF)
    bound = builder.and_(bound, mask)
    low = builder.lshr(builder.mul(builder.and_(value, mask), bound), half)
    return builder.lshr(builder.add(builder.mul(builder.lshr(value, half), bound), low), half)


@instruction(INT, types.boolean, INT, INT)
def choose(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Pick a value with no branch, where the condition cannot be predicted."""
    chosen = builder.select(condition, if_true, if_false)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


@instruction(INT, INT)
def lowest_bit(builder: Any, value: Any) -> Any:
    """The position of the lowest set bit of a value that is not 0."""
    return builder.cttz(value, ir.IntType(1)(1))


@instruction(INT, INT)
def read_word(builder: Any, address: Any) -> Any:
    """Load 8 bytes of any alignment."""
    return builder.load(builder.inttoptr(address, I64.as_pointer()), align=1)


@instruction(INT, INT)
def read_half_word(builder: Any, address: Any) -> Any:
    """Load 4 bytes of any alignment, unsigned."""
    return builder.zext(builder.load(builder.inttoptr(address, I32.as_pointer()), align=1), I64)


@instruction(types.void, INT, INT)
def write_word(builder: Any, address: Any, value: Any) -> None:
    """Store 8 bytes at any alignment."""
    builder.store(value, builder.inttoptr(address, I64.as_pointer()), align=1)


@instruction(INT, types.float32)
def float_bits(builder: Any, value: Any) -> Any:
    return builder.zext(builder.bitcast(value, I32), I64)


@instruction(types.float32, INT)
def bits_float(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, I32), ir.FloatType())


def _prefetch(builder: Any, address: Any, locality: int) -> None:
    pointer = builder.inttoptr(address, BYTES)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


@instruction(types.void, INT)
def prefetch(builder: Any, address: Any) -> None:
    """Start loading a cache line. Any address is safe."""
    _prefetch(builder, address, 3)


@instruction(types.void, INT)
def prefetch_far(builder: Any, address: Any) -> None:
    """Start loading one of many lines, into the nearest cache that can wait for them all."""
    _prefetch(builder, address, 3 if HAS_DEEP_QUEUE else 2)


@instruction(types.void, INT, INT, INT)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = builder.inttoptr(target, BYTES), builder.inttoptr(source, BYTES)
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@instruction(types.void, INT, INT)
def zero_bytes(builder: Any, target: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, BYTES), size, 0)


@instruction(types.void, INT, INT)
def start_reading(builder: Any, address: Any, size: Any) -> None:
    """Have the operating system read a mapped range from disk, without waiting for it."""
    page = builder.and_(address, I64(-mmap.PAGESIZE))
    size = builder.add(size, builder.sub(address, page))
    call(builder, "madvise", I32, builder.inttoptr(page, BYTES), size, I32(mmap.MADV_WILLNEED))


@instruction(INT)
def scratch_row(builder: Any) -> Any:
    """The address of room for any float32 row, on the stack of the function that asks."""
    with builder.goto_entry_block():  # Numba's own way writes zeros, which takes LLVM seconds
        room = builder.alloca(ir.ArrayType(I32, MAX_DIM))
        room.align = 64
    return builder.ptrtoint(room, I64)


@instruction(INT)
def clock_ns(builder: Any) -> Any:
    now = cgutils.alloca_once(builder, ir.LiteralStructType([I64, I64]))
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), now)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(now))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@instruction(INT, INT, INT)
def crc32c_word(builder: Any, crc: Any, word: Any) -> Any:
    """Needs the feature `sse4.2`."""
    return call(builder, "llvm.x86.sse42.crc32.64.64", I64, crc, word)


@instruction(INT, INT, INT)
def crc32c_half_word(builder: Any, crc: Any, word: Any) -> Any:
    """Needs the feature `sse4.2`."""
    halves = builder.trunc(crc, I32), builder.trunc(word, I32)
    return builder.zext(call(builder, "llvm.x86.sse42.crc32.32.32", I32, *halves), I64)
