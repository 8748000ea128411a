"""From the terms of filters to the positions that pass them all, through `search.orders`.

A *term* is (the address of an ORDER record, its first interval, the end of its intervals). An
interval is a range of the order's numbers for values. A term's are sorted, and lie apart.
"""

from typing import Annotated, Any

import numpy as np

from embertier.kernels.cpu.arrays import Ints1D, Ints2D
from embertier.kernels.cpu.jit import inline, kernel, outline
from embertier.kernels.cpu.lanes import count_bits
from embertier.kernels.cpu.machine import address_of, at, lowest_bit, prefetch, record, zero_bytes
from embertier.kernels.layout import LANES, Array

ARRAYS = "positions", "starts", "numbers", "marks", "stale", "firsts", "lengths"
ORDER = np.dtype([(name, np.int64) for name in (*ARRAYS, "values", "words", "step")], align=True)
Positions = Annotated[Array, np.int32, 1]
_AHEAD = 16


@inline
def _has(bits: int, position: int) -> int:
    return int(at(bits, np.int64)[position >> 6] >> (position & 63) & 1)


@inline
def _entries(order: Any, intervals: Array, i: int) -> Any:
    starts = at(order.starts, np.int64)
    return starts[intervals[i, 0]], starts[intervals[i, 1]]


@inline
def _is_among(number: int, intervals: Array, first: int, end: int) -> bool:
    span = end - first
    while span > 1:
        first += span >> 1 if intervals[first + (span >> 1), 0] <= number else 0
        span -= span >> 1
    return bool((intervals[first, 0] <= number) & (number < intervals[first, 1]))


@inline
def _least_match(order: Any, position: int, intervals: Array, first: int, end: int) -> int:
    """The lowest number among a list's items that the term has, or 2**31."""
    start, least = at(order.firsts, np.int64)[position], 1 << 31
    for item in range(start, start + at(order.lengths, np.int32)[position]):
        number = int(at(order.numbers, np.int32)[item])
        least = min(least, number if _is_among(number, intervals, first, end) else least)
    return int(least)


@outline
def _list(order: Any, intervals: Array, first: int, end: int, alive: int, out: int) -> int:
    positions, listed, size = at(order.positions, np.int32), at(out, np.int32), 0
    for i in range(first, end):
        start, stop = _entries(order, intervals, i)
        is_base, may_repeat = intervals[i, 0] < order.values, order.firsts and end - first > 1
        for entry in range(start, stop):
            position = listed[size] = positions[entry]
            kept = _has(alive, position)
            if is_base and order.stale:
                kept &= ~_has(order.stale, position)
            if may_repeat and kept:
                kept = _least_match(order, position, intervals, first, end) >= intervals[i, 0]
            size += kept
    return size


@outline
def _keep(order: Any, intervals: Array, first: int, end: int, out: int, count: int) -> int:
    """Keep the listed positions that pass a term."""
    listed, size = at(out, np.int32), 0
    for i in range(count):
        position, soon = listed[i], listed[min(i + _AHEAD, count - 1)]
        listed[size] = position
        if order.firsts:
            later = listed[min(i + 2 * _AHEAD, count - 1)]
            prefetch(order.firsts + 8 * later)
            prefetch(order.lengths + 4 * later)
            prefetch(order.numbers + 4 * at(order.firsts, np.int64)[soon])
            size += _least_match(order, position, intervals, first, end) < 1 << 31
        else:
            prefetch(order.numbers + 4 * soon)
            size += _is_among(at(order.numbers, np.int32)[position], intervals, first, end)
    return size


@inline
def _flip(order: Any, start: int, stop: int, bits: int) -> None:
    for entry in range(start, stop):
        position = np.int64(at(order.positions, np.int32)[entry])
        at(bits, np.int64)[position >> 6] ^= 1 << (position & 63)


@inline
def _set(order: Any, start: int, stop: int, bits: int) -> None:
    for entry in range(start, stop):
        position = np.int64(at(order.positions, np.int32)[entry])
        at(bits, np.int64)[position >> 6] |= 1 << (position & 63)


@inline
def _by_marks(order: Any, start: int, stop: int, bits: int, size: int) -> None:
    """Fill a bitmap from the two nearest marks, and mend their ends."""
    last, half = at(order.starts, np.int64)[order.values] // order.step, order.step // 2
    low, high = min((start + half) // order.step, last), min((stop + half) // order.step, last)
    lows = at(order.marks + 8 * order.words * low, np.int64)
    highs = at(order.marks + 8 * order.words * high, np.int64)
    for word in range(size):
        at(bits, np.int64)[word] = lows[word] ^ highs[word]
    _flip(order, min(start, low * order.step), max(start, low * order.step), bits)
    _flip(order, min(stop, high * order.step), max(stop, high * order.step), bits)


@outline
def _mark(order: Any, intervals: Array, first: int, end: int, bits: int, spare: Array) -> None:
    """Make the bitmap of a term, which is as long as `spare`."""
    words, other = at(bits, np.int64), address_of(spare)
    zero_bytes(bits, 8 * len(spare))
    later, size = first, min(order.words, len(spare))
    while later < end and intervals[later, 0] < order.values:
        start, stop = _entries(order, intervals, later)
        if stop - start < order.step:
            _set(order, start, stop, bits)
        else:
            _by_marks(order, start, stop, bits if later == first else other, size)
            for word in range(0 if later == first else size):
                words[word] |= at(other, np.int64)[word]
        later += 1
    for word in range(size if order.stale else 0):
        words[word] &= ~at(order.stale, np.int64)[word]
    for i in range(later, end):
        start, stop = _entries(order, intervals, i)
        _set(order, start, stop, bits)


@inline
def _count(term: Array, intervals: Array) -> int:
    total = 0
    for i in range(term[1], term[2]):
        start, stop = _entries(record(term[0], ORDER), intervals, i)
        total += stop - start
    return total


@outline
def _intersect(terms: Array, intervals: Array, alive: Array, bits: int, spare: Array) -> int:
    words, total = at(bits, np.int64), 0
    for t in range(len(terms)):
        target = address_of(spare[1]) if t else bits
        _mark(record(terms[t, 0], ORDER), intervals, terms[t, 1], terms[t, 2], target, spare[0])
        others = at(target if t else address_of(alive), np.int64)
        for word in range(len(alive)):
            words[word] &= others[word]
    for word in range(len(alive)):
        total += count_bits(words[word])
    return total


@kernel
def select(
    filters: Annotated[Array, np.int64, 3],
    intervals: Ints2D,
    alive: Ints1D,
    few: int,
    work: tuple[Positions, Ints2D, Ints2D],
    results: Ints2D,
) -> int:
    """For filters [n, terms, 3], as far as there is room. Returns how many are done.

    `work` is (room for lists of positions, bitmaps to fill, two spare ones). A result is (the
    positions that pass, where their list starts) if they are `few`, or else (that, its bitmap).
    """
    listed, bitmaps, spare = work
    used = made = 0
    for n in range(len(filters)):
        if used + few >= len(listed) or made == len(bitmaps):
            return n
        terms, out, driver, size = filters[n], address_of(listed) + 4 * used, 0, 1 << 62
        for t in range(len(terms)):
            count = _count(terms[t], intervals)
            driver, size = (t, count) if count < size else (driver, size)
        if size <= few:
            order, first, end = record(terms[driver, 0], ORDER), terms[driver, 1], terms[driver, 2]
            size = _list(order, intervals, first, end, address_of(alive), out)
            for t in range(len(terms)):
                if t != driver:
                    order = record(terms[t, 0], ORDER)
                    size = _keep(order, intervals, terms[t, 1], terms[t, 2], out, size)
        else:
            size = _intersect(terms, intervals, alive, address_of(bitmaps[made]), spare)
            place = 0
            for block in range(len(alive) if size <= few else 0):
                word = bitmaps[made, block]
                while word:
                    listed[used + place] = LANES * block + lowest_bit(word)
                    word, place = word & word - 1, place + 1
        results[n, 0], results[n, 1] = size, used if size <= few else made
        used, made = (used + size, made) if size <= few else (used, made + 1)
    return len(filters)


@kernel
def make_marks(order: int, count: int) -> None:
    """Mark m has a bit for each position that comes an odd number of times in m steps' entries."""
    fields = record(order, ORDER)
    for m in range(1, count):
        mark = fields.marks + 8 * fields.words * m
        for word in range(fields.words):
            at(mark, np.int64)[word] = at(mark, np.int64)[word - fields.words]
        _flip(fields, (m - 1) * fields.step, m * fields.step, mark)
