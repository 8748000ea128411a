"""Vector steps of search, over the LANES rows of a block. Every CPU gives the same bits."""

from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from embertier.kernels.cpu.machine import I8, I16, I32, I64, INT, call, has_feature, instruction
from embertier.kernels.cpu.vector import F32, Floats, constant, fold, load, splat
from embertier.kernels.layout import LANES

_SCORES = Floats(LANES)
ROW_ALIGN = 32  # bytes that `row_dot` takes at once


def _add_products(builder: Any, sums: Any, codes: Any, query: Any) -> Any:
    """To each int32 lane, add the four products of unsigned `codes` and signed `query` bytes."""
    lanes = sums.type.count
    if has_feature("avx512vnni") or has_feature("avxvnni"):
        return call(
            builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums.type, sums, codes, query
        )
    # The one instruction for bytes saturates, so even and odd ones are widened and taken apart.
    shorts, eight = ir.VectorType(I16, 2 * lanes), constant(I16, 2 * lanes, 8)
    codes, query = builder.bitcast(codes, shorts), builder.bitcast(query, shorts)
    for a, b in ((builder.shl(codes, eight), builder.shl(query, eight)), (codes, query)):
        a, b = builder.lshr(a, eight), builder.ashr(b, eight)
        if has_feature("avx2"):
            sums = builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, a, b))
            continue
        products = builder.sext(builder.mul(a, b), ir.VectorType(I32, 2 * lanes))
        for odd in (0, 1):
            picks = sums.type([*range(odd, 2 * lanes, 2)])
            sums = builder.add(sums, builder.shuffle_vector(products, products, picks))
    return sums


@instruction(_SCORES, INT, INT, INT, INT)
def dots(builder: Any, block: Any, query: Any, quads: Any, excess: Any) -> Any:
    """Each row's product with the 4 * `quads` int8 at `query`. `excess` is 128 times their sum."""
    lanes = 16 if has_feature("avx512vnni") else 8
    start = splat(builder, builder.trunc(builder.neg(excess), I32), lanes)
    # Eight sums at a time hide the instruction's latency.
    starts = [start, constant(I32, lanes, 0)][: lanes // 8]
    banks = [
        [cgutils.alloca_once_value(builder, init) for _ in range(LANES // lanes)] for init in starts
    ]

    def add(quad: Any, sums: list[Any]) -> None:
        four = load(builder, builder.add(query, builder.mul(quad, I64(4))), I32, 1)
        four = splat(builder, builder.extract_element(four, I32(0)), lanes)
        row = builder.add(block, builder.mul(quad, I64(4 * LANES)))
        for i, total in enumerate(sums):
            codes = load(builder, builder.add(row, I64(4 * lanes * i)), I32, lanes)
            builder.store(_add_products(builder, builder.load(total), codes, four), total)

    even = builder.and_(quads, I64(-len(banks)))
    with cgutils.for_range_slice(builder, I64(0), even, I64(len(banks))) as (quad, _):
        for i, sums in enumerate(banks):
            add(builder.add(quad, I64(i)), sums)
    with builder.if_then(builder.icmp_signed("<", even, quads)):
        add(even, banks[0])
    parts = [reduce(builder.add, map(builder.load, totals)) for totals in zip(*banks, strict=True)]
    while len(parts) > 1:
        order = ir.VectorType(I32, lanes := 2 * lanes)([*range(lanes)])
        parts = [builder.shuffle_vector(*parts[i : i + 2], order) for i in range(0, len(parts), 2)]
    return builder.sitofp(parts[0], ir.VectorType(F32, LANES))


@instruction(types.float32, INT, INT, INT, INT)
def row_dot(builder: Any, row: Any, query: Any, width: Any, excess: Any) -> Any:
    """As `dots`, for one row whose codes lie together. Zeros pad it to `width` bytes."""
    sums = cgutils.alloca_once_value(builder, constant(I32, lanes := ROW_ALIGN // 4, 0))
    with cgutils.for_range_slice(builder, I64(0), width, I64(ROW_ALIGN)) as (start, _):
        pair = (load(builder, builder.add(side, start), I32, lanes) for side in (row, query))
        builder.store(_add_products(builder, builder.load(sums), *pair), sums)
    total = fold(builder, builder.load(sums), builder.add)
    return builder.sitofp(builder.sub(total, builder.trunc(excess, I32)), F32)


def _looked_up(builder: Any, table: Any, nibbles: Any) -> Any:
    """Entries of a table of 16 bytes, for 32 lanes."""
    if has_feature("avx2"):
        twice = builder.shuffle_vector(table, table, ir.VectorType(I32, 32)([*range(16)] * 2))
        return call(builder, "llvm.x86.avx2.pshuf.b", nibbles.type, twice, nibbles)
    found = nibbles
    for lane in map(I32, range(32)):
        entry = builder.extract_element(table, builder.extract_element(nibbles, lane))
        found = builder.insert_element(found, entry, lane)
    return found


@instruction(_SCORES, INT, INT, INT)
def table_sums(builder: Any, block: Any, tables: Any, octets: Any) -> Any:
    """For a block [octets, LANES] of signs: each row's sum of the entries that its nibbles pick."""
    halves = [cgutils.alloca_once_value(builder, constant(I32, 32, 0)) for _ in range(LANES // 32)]
    with cgutils.for_range(builder, octets) as loop:
        pair = builder.add(tables, builder.mul(loop.index, I64(32)))
        low, high = (load(builder, builder.add(pair, I64(at)), I8, 16) for at in (0, 16))
        line = builder.add(block, builder.mul(loop.index, I64(LANES)))
        for i, sums in enumerate(halves):
            signs = load(builder, builder.add(line, I64(32 * i)), I8, 32)
            both = builder.add(
                _looked_up(builder, low, builder.and_(signs, constant(I8, 32, 15))),
                _looked_up(builder, high, builder.lshr(signs, constant(I8, 32, 4))),
            )
            builder.store(
                builder.add(builder.load(sums), builder.zext(both, ir.VectorType(I32, 32))), sums
            )
    order = ir.VectorType(I32, LANES)([*range(LANES)])
    whole = builder.shuffle_vector(*map(builder.load, halves), order)
    return builder.sitofp(whole, ir.VectorType(F32, LANES))


@instruction(INT, _SCORES, types.float32)
def at_least(builder: Any, values: Any, bound: Any) -> Any:
    """One bit for each lane."""
    return builder.bitcast(builder.fcmp_ordered(">=", values, splat(builder, bound, LANES)), I64)


def _higher(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


higher = instruction(_SCORES, _SCORES, _SCORES)(_higher)


@instruction(types.float32, _SCORES)
def highest(builder: Any, values: Any) -> Any:
    """Of values that are not NaN."""
    return fold(builder, values, partial(_higher, builder))


@instruction(INT, INT)
def count_bits(builder: Any, value: Any) -> Any:
    return builder.ctpop(value)


@instruction(types.void, INT, _SCORES, INT)
def store_chosen(builder: Any, address: Any, values: Any, bits: Any) -> None:
    """Write the lanes whose bits are set, side by side. It needs room for all LANES."""
    if not has_feature("avx512f"):
        spare = builder.bitcast(cgutils.alloca_once_value(builder, values), F32.as_pointer())
        left = cgutils.alloca_once_value(builder, bits)
        with cgutils.for_range(builder, builder.ctpop(bits)) as loop:
            now = builder.load(left)
            value = builder.load(builder.gep(spare, [builder.cttz(now, ir.IntType(1)(1))]))
            builder.store(value, builder.gep(builder.inttoptr(address, spare.type), [loop.index]))
            builder.store(builder.and_(now, builder.sub(now, I64(1))), left)
        return
    for first in range(0, LANES, 16):
        order = ir.VectorType(I32, 16)([*range(first, first + 16)])
        part = builder.shuffle_vector(values, values, order)
        kept = builder.trunc(builder.lshr(bits, I64(first)), I16)
        mask = builder.bitcast(kept, ir.VectorType(ir.IntType(1), 16))
        packed = call(builder, "llvm.x86.avx512.mask.compress.v16f32", part.type, part, part, mask)
        builder.store(packed, builder.inttoptr(address, part.type.as_pointer()), align=1)
        address = builder.add(address, builder.shl(builder.zext(builder.ctpop(kept), I64), I64(2)))


@instruction(_SCORES, INT)
def counting_from(builder: Any, first: Any) -> Any:
    """Consecutive int32, dressed as floats for `store_chosen`."""
    steps = ir.VectorType(I32, LANES)([*range(LANES)])
    numbers = builder.add(splat(builder, builder.trunc(first, I32), LANES), steps)
    return builder.bitcast(numbers, ir.VectorType(F32, LANES))
