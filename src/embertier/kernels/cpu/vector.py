"""Explicit vectors for kernels, so that a block of a row stays in registers.

A load takes a vector `like` only for its width. Multiplies and adds are never fused, which keeps
the bits the same on every CPU, on the GPU and in NumPy.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from embertier.kernels.cpu import machine
from embertier.kernels.cpu.machine import I8, I16, I32, I64, INT, generic, instruction

F32 = ir.FloatType()


class Floats(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Floats{lanes}")


class _FloatsModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, floats: Floats) -> None:
        super().__init__(manager, floats, ir.VectorType(F32, floats.lanes))


register_model(Floats)(_FloatsModel)


def constant(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(constant(value.type, 1, 0), value, I32(0))
    return builder.shuffle_vector(one, one, constant(I32, lanes, 0))


def load(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    pointer = builder.inttoptr(address, ir.VectorType(element, lanes).as_pointer())
    return builder.load(pointer, align=1)


def fold(builder: Any, values: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the lower half of the lanes with the upper, until one value is left."""
    lanes = values.type.count
    while lanes := lanes // 2:
        halves = (ir.VectorType(I32, lanes)([*range(i, i + lanes)]) for i in (0, lanes))
        values = combine(*(builder.shuffle_vector(values, values, half) for half in halves))
    return builder.extract_element(values, I32(0))


def _element(builder: Any, row: Any, index: Any, size: int) -> Any:
    return builder.add(row, builder.mul(index, I64(size)))


def _zeros(lanes: int) -> Any:
    return instruction(Floats(lanes))(lambda _: constant(F32, lanes, 0.0))


zeros64, zeros16, zeros4, zeros1 = (_zeros(lanes) for lanes in (64, 16, 4, 1))


def _loader(emit: machine.Lowering) -> Any:
    """Make `load(row, index, like)`: the values from `index` on of the row at that address."""
    typed = generic(lambda row, index, like: like(INT, INT, like))
    return typed(lambda builder, row, index, like: emit(builder, row, index, like.type.count))


@_loader
def load_float32(builder: Any, row: Any, index: Any, lanes: int) -> Any:
    return load(builder, _element(builder, row, index, 4), F32, lanes)


@_loader
def load_float16(builder: Any, row: Any, index: Any, lanes: int) -> Any:
    floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    halves = load(builder, _element(builder, row, index, 2), I16, lanes)
    if machine.has_feature("f16c") or machine.has_feature("neon"):
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)
    # Stored values are finite, so moving the bits and correcting the exponent is exact.
    moved = builder.shl(builder.sext(halves, words), constant(I32, lanes, 13))
    moved = builder.and_(moved, constant(I32, lanes, ~0x70000000))
    return builder.fmul(builder.bitcast(moved, floats), constant(F32, lanes, 2.0**112))


@_loader
def load_bfloat16(builder: Any, row: Any, index: Any, lanes: int) -> Any:
    halves = load(builder, _element(builder, row, index, 2), I16, lanes)
    words = builder.shl(builder.zext(halves, ir.VectorType(I32, lanes)), constant(I32, lanes, 16))
    return builder.bitcast(words, ir.VectorType(F32, lanes))


@_loader
def load_bytes(builder: Any, row: Any, index: Any, lanes: int) -> Any:
    codes = load(builder, builder.add(row, index), I8, lanes)
    return builder.uitofp(codes, ir.VectorType(F32, lanes))


@_loader
def load_nibbles(builder: Any, row: Any, index: Any, lanes: int) -> Any:
    """`index` is even unless there is one lane."""
    pairs = load(builder, builder.add(row, builder.lshr(index, I64(1))), I8, (lanes + 1) // 2)
    if lanes == 1:
        shift = builder.trunc(builder.shl(builder.and_(index, I64(1)), I64(2)), I8)
        codes = builder.lshr(pairs, splat(builder, shift, 1))
    else:
        high = builder.lshr(pairs, constant(I8, lanes // 2, 4))
        order = [lane // 2 + lane % 2 * (lanes // 2) for lane in range(lanes)]
        codes = builder.shuffle_vector(pairs, high, ir.Constant(ir.VectorType(I32, lanes), order))
    return builder.uitofp(builder.and_(codes, constant(I8, lanes, 15)), ir.VectorType(F32, lanes))


def _storer(past_caches: bool) -> Any:
    """Make `store(row, index, values)`: write float32 from `index` on, in the row at an address."""

    def emit(builder: Any, row: Any, index: Any, values: Any) -> None:
        pointer = builder.inttoptr(_element(builder, row, index, 4), values.type.as_pointer())
        stored = builder.store(values, pointer, 64 if past_caches else 1)
        if past_caches:
            stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return generic(lambda row, index, values: types.void(INT, INT, values))(emit)


store = _storer(past_caches=False)
# Whole, aligned cache lines go straight to memory. Other threads see them after `end_streaming`.
stream = _storer(past_caches=True)


@instruction(types.void)
def end_streaming(builder: Any) -> None:
    if machine.has_feature("sse"):
        machine.call(builder, "llvm.x86.sse.sfence", ir.VoidType())
    builder.fence("seq_cst")


@generic(lambda value, like: like(types.float32, like))
def spread(builder: Any, value: Any, like: Any) -> Any:
    """One float32 in every lane."""
    return splat(builder, value, like.type.count)


@generic(lambda values: types.float32(values))
def first(builder: Any, values: Any) -> Any:
    return builder.extract_element(values, I32(0))


@generic(lambda values: values(values))
def root(builder: Any, values: Any) -> Any:
    return machine.call(builder, f"llvm.sqrt.v{values.type.count}f32", values.type, values)


@generic(lambda values, limit: values(values, types.float32))
def within(builder: Any, values: Any, limit: Any) -> Any:
    """Values cut to the range from -limit to limit. A NaN becomes the limit."""
    high = splat(builder, limit, values.type.count)
    for order, bound in (("<", high), (">", builder.fneg(high))):
        values = builder.select(builder.fcmp_ordered(order, values, bound), values, bound)
    return values


@generic(lambda values: types.float32(values))
def sum_of(builder: Any, values: Any) -> Any:
    """The sum of the lanes: the upper half is added to the lower, until one is left."""
    return fold(builder, values, builder.fadd)


def _arithmetic(symbol: Callable[[Any, Any], Any], name: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: a if isinstance(a, Floats) and a == b else None)
    lower_builtin(symbol, Floats, Floats)(
        lambda _, builder, __, pair: getattr(builder, name)(*pair)
    )


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")


def _equal_lanes(builder: Any, values: Any, wanted: Any) -> Any:
    lanes = values.type.count
    equal = builder.icmp_unsigned("==", values, splat(builder, wanted, lanes))
    return builder.zext(builder.bitcast(equal, ir.IntType(lanes)), I64)


@instruction(INT, INT, INT, INT)
def match_words(builder: Any, address: Any, mask: Any, wanted: Any) -> Any:
    """One bit for each of four int64 at an address, set where `word & mask == wanted`."""
    words = builder.and_(load(builder, address, I64, 4), splat(builder, mask, 4))
    return _equal_lanes(builder, words, wanted)


@instruction(INT, INT, INT)
def match_shorts(builder: Any, address: Any, wanted: Any) -> Any:
    """One bit for each of 16 uint16 at an address, set where it equals the low bits of `wanted`."""
    return _equal_lanes(builder, load(builder, address, I16, 16), builder.trunc(wanted, I16))
