"""Finding keys in mapped segments.

`pages` is the address of a column's PAGE records: the newest run first, and each run in order of
hash. Run r is pages[bounds[r]:bounds[r + 1]]. A page has a PART record for each of its segments,
and the address of that record is the segment's "home".
"""

from typing import Any

import numpy as np

from embertier.kernels.cpu import machine
from embertier.kernels.cpu.ahead import keep_ahead
from embertier.kernels.cpu.arrays import Bools1D, Bytes2D, Ints1D, Ints2D
from embertier.kernels.cpu.hashing import hash_of
from embertier.kernels.cpu.jit import inline, kernel, outline
from embertier.kernels.cpu.machine import address_of, at, minus, prefetch_far, read_word, record
from embertier.kernels.cpu.parallel import share
from embertier.kernels.cpu.records import copy_fitted, is_sound
from embertier.kernels.cpu.vector import match_shorts
from embertier.kernels.layout import RECORD_EXTRA, RECORD_HEAD, Array

# Hashes from `low` to `high` are in use. `ending` is the last word of the fingerprints, or 0 if the
# directory has to be checked before it is searched.
_FIELDS = "low high first shift starts prints records size count salt ending"
PART = np.dtype([(name, np.int64) for name in _FIELDS.split()], align=True)
# `lows` is the address of its parts' `low`, packed so that a search of them stays in the cache.
PAGE = np.dtype([(name, np.int64) for name in ("low", "lows", "parts", "count")], align=True)
_PART_BYTES, _PAGE_BYTES = PART.itemsize, PAGE.itemsize
_BLOCK = 256  # keys whose directory lines load at once
_QUEUE_DEPTH = 256  # reads in flight when the files are cold
_QUEUE_STEP = 32  # started together, which is far faster than one between each two waits
# A step that takes longer than this, and a nanosecond for each byte, has waited for the device.
_STALL_NS = 30_000
# After a stall, so many reads are started ahead. The least cost about as much as a few stalls.
LEAST_AHEAD, _MOST_AHEAD = 256, 16_384
_TAKEN, _NO_ROW = -1, -2
_CUT = 1 << 40  # in place of a record's number


@inline
def _last_within(lows: int, stride: int, size: int, key_hash: int) -> int:
    """The place of the last of some rising words that is not above a hash, or else 0."""
    begin = 0
    while size > 1:
        half = size >> 1
        begin += half * (read_word(lows + stride * (begin + half)) <= key_hash)
        size -= half
    return begin


@inline
def _home(pages: int, bounds: Array, run: int, key_hash: int) -> int:
    """The only part of a run that can cover a hash. This does not read it."""
    first, size = pages + _PAGE_BYTES * bounds[run], bounds[run + 1] - bounds[run]
    page = record(first + _PAGE_BYTES * _last_within(first, _PAGE_BYTES, size, key_hash), PAGE)
    return int(page.parts + _PART_BYTES * _last_within(page.lows, 8, page.count, key_hash))


@inline
def _covers(part: Any, key_hash: int) -> bool:
    return bool(part.low <= key_hash <= part.high)


@inline
def _bucket(part: Any, key_hash: int) -> int:
    """The address of the first record number of a hash's bucket; the next is its end."""
    return int(part.starts + 4 * machine.shift_right(minus(key_hash, part.first), part.shift))


@inline
def _candidate(part: Any, key_hash: int, start: int) -> int:
    """The first record from `start` on that has the hash's bucket and fingerprint, or -1."""
    span = at(_bucket(part, key_hash), np.uint32)
    stop = min(int(span[1]), part.count)
    for number in range(max(int(span[0]), start), stop, 16):
        matches = match_shorts(part.prints + 2 * number, key_hash)
        if matches:
            found = number + machine.lowest_bit(matches)
            if found < stop:
                return int(found)
            break
    # From a file's cut to the end of that page of memory, a read gives zeros and no fault.
    if (not stop or not at(part.prints, np.uint8)[2 * stop - 1]) and part.ending:
        return _CUT if read_word(part.prints + 2 * part.count - 8) != part.ending else -1
    return -1


@kernel
def doubtful(pages: int, bounds: Ints1D, keys: Ints1D, every: bool, homes: Ints1D) -> int:
    """List the unchecked parts that these keys need, or `every` one.

    `homes` has room for each key in each run. Gives their number, repeats included.
    """
    count = 0
    for run in range(len(bounds) - 1):
        for key in keys:
            homes[count] = _home(pages, bounds, run, hash_of(key))
            part = record(homes[count], PART)
            if every or not part.ending:
                count += _covers(part, hash_of(key))
    return count


@outline
def _locate(
    pages: int, bounds: Array, keys: Any, homes: Any, numbers: Any, begin: int, end: int
) -> None:
    """Give some keys their likely home and record number (-1 for none), reading no record."""
    for start in range(begin, end, _BLOCK):
        stop = min(start + _BLOCK, end)
        for i in range(start, stop):
            numbers[i] = -1
        for run in range(len(bounds) - 1):
            for i in range(start, stop):
                if numbers[i] < 0:
                    homes[i] = _home(pages, bounds, run, hash_of(keys[i]))
                    prefetch_far(homes[i])
                    prefetch_far(homes[i] + _PART_BYTES - 8)
            for i in range(start, stop):
                if numbers[i] < 0:
                    part, key_hash = record(homes[i], PART), hash_of(keys[i])
                    if _covers(part, key_hash):
                        prefetch_far(_bucket(part, key_hash))
                    else:
                        homes[i] = 0
            for i in range(start, stop):
                if numbers[i] < 0 < homes[i]:
                    part = record(homes[i], PART)
                    first = at(_bucket(part, hash_of(keys[i])), np.uint32)[0]
                    prefetch_far(part.prints + 2 * first)
                    prefetch_far(part.prints + 2 * first + 31)  # 16 of them may span two lines
            for i in range(start, stop):
                if numbers[i] < 0 < homes[i]:
                    numbers[i] = _candidate(record(homes[i], PART), hash_of(keys[i]), 0)


@inline
def _confirm(pages: int, bounds: Array, key: int, home: int, number: int) -> tuple[int, int]:
    """The address of a key's newest record, given its first candidate, and that record's home.

    The address is 0 if there is none, and -1 if that part is damaged. If the candidate is another
    key with the same fingerprint, the search starts again from the newest run.
    """
    run, key_hash = 0, hash_of(key)
    while True:
        if number >= 0:
            part = record(home, PART)
            address = int(part.records + number * part.size)
            if number == _CUT or not is_sound(address, part.size, part.salt + number):
                return -1, home
            if read_word(address) == key:
                return address, home
            number = _candidate(part, key_hash, number + 1) if run else -1
        elif run == len(bounds) - 1:
            return 0, home
        else:
            home, run = _home(pages, bounds, run, key_hash), run + 1
            if _covers(record(home, PART), key_hash):
                number = _candidate(record(home, PART), key_hash, 0)


@inline
def _take(pages: int, bounds: Array, key: int, home: int, number: int, row: Any) -> int:
    """Copy a located key's row to (address, width). Gives _TAKEN, _NO_ROW or a damaged home."""
    address, home = _confirm(pages, bounds, key, home, number)
    if address < 0:
        return home
    if not address or read_word(address + 8) & 1:
        return _NO_ROW
    copy_fitted(row[0], row[1], address + RECORD_HEAD, record(home, PART).size - RECORD_EXTRA)
    return _TAKEN


@kernel
def read(
    threads: int,
    start: int,
    stop: int,
    pages: int,
    bounds: Ints1D,
    keys: Ints1D,
    located: Ints2D,
    rows: Bytes2D,
    found: Bools1D,
    status: Ints1D,
) -> int:
    """A shared kernel that copies the keys' rows into uint8 `rows`, and sets bool `found`.

    `located` is int64 [3, keys] of scratch. `status` is a damaged home or 0, how many more reads
    to start ahead, and how many the last stall asked for. Those two carry over to the next call.

    Mappings are fastest by far while the pages are in memory. Otherwise each page fault would wait
    alone, so reads are started ahead, at one system call each. That pays if even one page in a
    hundred is missing, which no sample would show. So every step is timed, one stall is enough,
    and each that follows soon doubles the reads that are started ahead.
    """
    if threads:
        return int(share())
    asked, width, widest = at(address_of(keys), np.int64), rows.shape[1], 0
    places, line = address_of(located), 8 * located.shape[1]
    homes, numbers = at(places + line, np.int64), at(places + 2 * line, np.int64)
    addresses = at(places, np.int64)
    _locate(pages, bounds, asked, homes, numbers, start, stop)
    for i in range(start, stop):
        addresses[i] = 0
        if numbers[i] >= 0:
            part = record(homes[i], PART)
            addresses[i], widest = part.records + numbers[i] * part.size, max(widest, part.size)
    credit, patience, started = status[1], status[2], start
    for low in range(start, stop, _QUEUE_STEP):
        high, horizon = min(low + _QUEUE_STEP, stop), min(low + _QUEUE_STEP + _QUEUE_DEPTH, stop)
        for i in range(max(started, low), horizon if credit > 0 else 0):
            if addresses[i]:
                machine.start_reading(addresses[i], record(homes[i], PART).size)
            started = horizon
        began = machine.clock_ns()
        for i in range(low, high):
            keep_ahead(places + 8 * start, i - start, stop - start, widest)
            outcome = _NO_ROW
            if addresses[i]:
                row, credit = (address_of(rows) + i * width, width), credit - 1
                outcome = _take(pages, bounds, asked[i], homes[i], numbers[i], row)
            if outcome >= 0:
                status[0] = outcome
                return 0
            found[i] = outcome == _TAKEN
        if machine.clock_ns() - began > _STALL_NS + (high - low) * widest:
            credit = patience = (
                min(2 * patience, _MOST_AHEAD) if credit > -patience else LEAST_AHEAD
            )
    status[1], status[2] = credit, patience
    return 0


@kernel
def locate(pages: int, bounds: Ints1D, keys: Ints1D, homes: Ints1D, numbers: Ints1D) -> None:
    asked, located = at(address_of(keys), np.int64), at(address_of(homes), np.int64)
    _locate(pages, bounds, asked, located, at(address_of(numbers), np.int64), 0, len(keys))


@kernel
def accept(
    copies: Bytes2D,
    places: Ints1D,
    keys: Ints1D,
    picks: Ints1D,
    answers: tuple[Bytes2D, Bools1D, Bools1D],
) -> None:
    """Take uint8 copies of the located records of keys[picks], if they are sound and of that key.

    `places` are as `is_sound` takes them, and `answers` is (rows, found, settled).
    """
    rows, found, settled = answers
    size, width = copies.shape[1], rows.shape[1]
    for i in range(len(picks)):
        address, pick = address_of(copies) + i * size, picks[i]
        if is_sound(address, size, places[i]) and read_word(address) == keys[pick]:
            settled[pick], found[pick] = True, not read_word(address + 8) & 1
            row = address_of(rows) + pick * width
            copy_fitted(row, width, address + RECORD_HEAD, size - RECORD_EXTRA)
