"""From the terms of filters to the positions that pass them all, through `search.orders`.

A *term* is (the address of an ORDER record, its first interval, the end of its intervals). An
interval is a range of the order's numbers for values. A term's are sorted, and lie apart.
"""

from typing import Annotated, Any

import numpy as np

from embertier.kernels.cpu.arrays import Ints1D, Ints2D
from embertier.kernels.cpu.jit import inline, kernel, outline
from embertier.kernels.cpu.lanes import count_bits
from embertier.kernels.cpu.machine import (
    address_of,
    at,
    copy_bytes,
    lowest_bit,
    record,
    scratch_row,
    zero_bytes,
)
from embertier.kernels.layout import LANES, MAX_DIM, Array

ARRAYS = "positions", "starts", "numbers", "marks", "cuts", "stale"  # lists have no `numbers`
_SIZES = "values", "words", "marked", "long"  # a run of `long` entries is read from its marks
ORDER = np.dtype([(name, np.int64) for name in (*ARRAYS, *_SIZES)], align=True)
Positions = Annotated[Array, np.int32, 1]


@inline
def _has(bits: int, position: int) -> int:
    return int(at(bits, np.int64)[position >> 6] >> (position & 63) & 1)


@inline
def _entries(order: Any, intervals: Array, i: int) -> Any:
    starts = at(order.starts, np.int64)
    return starts[intervals[i, 0]], starts[intervals[i, 1]]


@inline
def _is_among(number: int, intervals: Array) -> bool:
    first, span = 0, len(intervals)
    while span > 1:
        first += span >> 1 if intervals[first + (span >> 1), 0] <= number else 0
        span -= span >> 1
    return bool((intervals[first, 0] <= number) & (number < intervals[first, 1]))


@inline
def _nearest_mark(order: Any, entry: int) -> Any:
    """Its address, and its cut."""
    cuts, m, span = at(order.cuts, np.int64), 0, order.marked
    while span > 1:
        m += span >> 1 if cuts[m + (span >> 1)] <= entry else 0
        span -= span >> 1
    m += m + 1 < order.marked and cuts[m + 1] - entry < entry - cuts[m]
    return order.marks + 8 * order.words * m, cuts[m]


@outline
def _list(order: Any, intervals: Array, out: int, zeros: int) -> int:
    """`zeros` is a bitmap to work in, which is left as it was."""
    positions, listed, size = at(order.positions, np.int32), at(out, np.int32), 0
    may_repeat = not order.numbers and len(intervals) > 1
    for i in range(len(intervals)):
        start, stop = _entries(order, intervals, i)
        stale = order.stale if intervals[i, 0] < order.values else 0
        if not (stale or may_repeat):
            copy_bytes(out + 4 * size, order.positions + 4 * start, 4 * (stop - start))
            size += stop - start
            continue
        for entry in range(start, stop):
            position = listed[size] = positions[entry]
            kept = 1 - _has(stale, position) if stale else 1
            if may_repeat:
                kept &= ~_has(zeros, position)
                at(zeros, np.int64)[position >> 6] |= kept << (position & 63)
            size += kept
    for i in range(size if may_repeat else 0):
        at(zeros, np.int64)[listed[i] >> 6] = 0
    return size


@outline
def _keep_alive(alive: int, out: int, count: int) -> int:
    listed, size = at(out, np.int32), 0
    for i in range(count):
        position = listed[size] = listed[i]
        size += _has(alive, position)
    return size


@outline
def _keep_by_value(order: Any, intervals: Array, out: int, count: int) -> int:
    """Keep the listed positions that pass a term.

    Their numbers are gathered first, since a store whose place hangs on a load holds up the rest.
    """
    listed, numbers, size = at(out, np.int32), at(order.numbers, np.int32), 0
    found = at(scratch_row(), np.int32)
    for first in range(0, count, MAX_DIM):
        length = min(count - first, MAX_DIM)
        for i in range(length):
            found[i] = numbers[listed[first + i]]
        if len(intervals) == 1:
            low, high = intervals[0, 0], intervals[0, 1]
            for i in range(length):
                listed[size] = listed[first + i]
                size += (low <= found[i]) & (found[i] < high)
            continue
        for i in range(length):
            listed[size] = listed[first + i]
            size += _is_among(found[i], intervals)
    return size


@outline
def _keep_by_items(order: Any, intervals: Array, out: int, count: int, zeros: int) -> int:
    """The same for a column of lists, each of whose long runs has a mark of its own."""
    listed, words, size, has_short = at(out, np.int32), at(zeros, np.int64), 0, False
    for i in range(len(intervals)):
        start, stop = _entries(order, intervals, i)
        stale = order.stale if intervals[i, 0] < order.values else 0
        if stop - start < order.long or intervals[i, 0] >= order.values:
            for entry in range(start, stop):
                position = at(order.positions, np.int32)[entry]
                is_live = 1 - _has(stale, position) if stale else 1
                words[position >> 6] |= is_live << (position & 63)
            has_short = True
            continue
        mark = _nearest_mark(order, start)[0]
        passes, last = at(scratch_row(), np.int32), LANES * order.words - 1
        for first in range(size, count, MAX_DIM):
            length = min(count - first, MAX_DIM)
            for n in range(length):
                inside = min(listed[first + n], last)
                passes[n] = _has(mark, inside) & (listed[first + n] <= last)
            for n in range(length if stale else 0):
                passes[n] &= ~_has(stale, min(listed[first + n], last))
            for n in range(length):  # those that pass move to the front
                position = listed[first + n]
                if len(intervals) > 1:
                    listed[first + n] = listed[size]
                listed[size] = position
                size += passes[n]
    for n in range(size, count if has_short else 0):
        position = listed[size] = listed[n]
        size += _has(zeros, position)
    for i in range(len(intervals)):
        start, stop = _entries(order, intervals, i)
        if stop - start < order.long or intervals[i, 0] >= order.values:
            for entry in range(start, stop):
                words[at(order.positions, np.int32)[entry] >> 6] = 0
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
    """Fill a bitmap from a list's mark; or from the two nearest marks, and mend their ends."""
    if not order.numbers:
        copy_bytes(bits, _nearest_mark(order, start)[0], 8 * size)
        return
    (low, low_cut), (high, high_cut) = _nearest_mark(order, start), _nearest_mark(order, stop)
    for word in range(size):
        at(bits, np.int64)[word] = at(low, np.int64)[word] ^ at(high, np.int64)[word]
    _flip(order, min(start, low_cut), max(start, low_cut), bits)
    _flip(order, min(stop, high_cut), max(stop, high_cut), bits)


@outline
def _mark(order: Any, intervals: Array, bits: int, spare: Array) -> int:
    """The address of a term's bitmap, as long as `spare`: a mark, or else `bits`, once filled."""
    words, other, size = at(bits, np.int64), address_of(spare), min(order.words, len(spare))
    later = 0
    start, stop = _entries(order, intervals, 0) if len(intervals) else (0, 0)
    filled = size if stop - start >= max(order.long, 1) and intervals[0, 0] < order.values else 0
    if filled == len(spare) and len(intervals) == 1 and not (order.numbers or order.stale):
        return int(_nearest_mark(order, start)[0])
    zero_bytes(bits + 8 * filled, 8 * (len(spare) - filled))
    while later < len(intervals) and intervals[later, 0] < order.values:
        start, stop = _entries(order, intervals, later)
        if stop - start < order.long:
            _set(order, start, stop, bits)
        else:
            _by_marks(order, start, stop, other if later else bits, size)
            for word in range(size if later else 0):
                words[word] |= at(other, np.int64)[word]
        later += 1
    for word in range(size if order.stale else 0):
        words[word] &= ~at(order.stale, np.int64)[word]
    for i in range(later, len(intervals)):
        start, stop = _entries(order, intervals, i)
        _set(order, start, stop, bits)
    return bits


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
        order, own = record(terms[t, 0], ORDER), intervals[terms[t, 1] : terms[t, 2]]
        passing = at(_mark(order, own, address_of(spare[1]), spare[0]), np.int64)
        total = 0
        if t:
            for word in range(len(alive)):
                words[word] = both = words[word] & passing[word]
                total += count_bits(both)
        else:
            for word in range(len(alive)):
                words[word] = both = alive[word] & passing[word]
                total += count_bits(both)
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

    `work` is (room for lists of positions, bitmaps to fill, three spare ones). A result is (the
    positions that pass, where their list starts) if they are `few`, or else (that, its bitmap).
    """
    listed, bitmaps, spare = work
    used, made, zeros = 0, 0, address_of(spare[2])
    zero_bytes(zeros, 8 * len(alive))
    for n in range(len(filters)):
        if used + few >= len(listed) or made == len(bitmaps):
            return n
        terms, out, driver, size = filters[n], address_of(listed) + 4 * used, 0, 1 << 62
        for t in range(len(terms)):
            count = _count(terms[t], intervals)
            driver, size = (t, count) if count < size else (driver, size)
        if size <= few:
            order, own = (
                record(terms[driver, 0], ORDER),
                intervals[terms[driver, 1] : terms[driver, 2]],
            )
            size = _list(order, own, out, zeros)
            for t in range(len(terms)):
                order, own = record(terms[t, 0], ORDER), intervals[terms[t, 1] : terms[t, 2]]
                if t != driver and order.numbers:
                    size = _keep_by_value(order, own, out, size)
                elif t != driver:
                    size = _keep_by_items(order, own, out, size, zeros)
            size = _keep_alive(address_of(alive), out, size)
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
def make_marks(order: int) -> None:
    """A mark has the positions of the entries before its cut, or for lists of the run from it."""
    fields, m = record(order, ORDER), 0
    starts, cuts = at(fields.starts, np.int64), at(fields.cuts, np.int64)
    for number in range(0 if fields.numbers else fields.values):
        if starts[number + 1] - starts[number] >= fields.long:
            _set(fields, starts[number], starts[number + 1], fields.marks + 8 * fields.words * m)
            m += 1
    for m in range(1, fields.marked if fields.numbers else 0):
        mark = fields.marks + 8 * fields.words * m
        for word in range(fields.words):
            at(mark, np.int64)[word] = at(mark, np.int64)[word - fields.words]
        _flip(fields, cuts[m - 1], cuts[m], mark)
