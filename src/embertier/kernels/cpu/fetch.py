"""Finding keys in mapped segments.

`parts` lists the segments of a column as PART records: the newest run first, and each run in
order of hash. Run r is parts[bounds[r]:bounds[r + 1]].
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

_FIELDS = ("low", "high", "first", "shift", "starts", "prints", "records", "size", "count", "salt")
PART = np.dtype([(name, np.int64) for name in _FIELDS], align=True)  # hashes low..high are in use
_PART_BYTES = PART.itemsize
_BLOCK = 256  # keys whose directory lines load at once
_QUEUE_DEPTH = 256  # reads in flight when the files are cold
_QUEUE_STEP = 32  # started together, which is far faster than one between each two waits
# A step that takes longer than this, and a nanosecond for each byte, has waited for the device.
_STALL_NS = 30_000
# After a stall, so many reads are started ahead. The least cost about as much as a few stalls.
LEAST_AHEAD, _MOST_AHEAD = 256, 16_384
_TAKEN, _NO_ROW = -1, -2


@inline
def _part(parts: int, number: int) -> Any:
    return record(parts + _PART_BYTES * number, PART)


@inline
def _part_for(parts: int, begin: int, end: int, key_hash: int) -> int:
    """The part of one run that covers a hash, or -1."""
    size = end - begin
    while size > 1:
        half = size >> 1
        begin += half * (_part(parts, begin + half).low <= key_hash)
        size -= half
    return begin if _part(parts, begin).low <= key_hash <= _part(parts, begin).high else -1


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
            return int(found) if found < stop else -1
    return -1


@kernel
def mark_parts(parts: int, bounds: Ints1D, keys: Ints1D, needed: Bools1D) -> None:
    """Set bool needed[p] for each part that a search for these keys may read."""
    for run in range(len(bounds) - 1):
        for key in keys:
            number = _part_for(parts, bounds[run], bounds[run + 1], hash_of(key))
            if number >= 0:
                needed[number] = True


@outline
def _locate(
    parts: int, bounds: Array, keys: Any, homes: Any, numbers: Any, begin: int, end: int
) -> None:
    """Give some keys their likely part and record number (-1 for none), reading no record."""
    for start in range(begin, end, _BLOCK):
        stop = min(start + _BLOCK, end)
        for i in range(start, stop):
            numbers[i] = -1
        for run in range(len(bounds) - 1):
            for i in range(start, stop):
                if numbers[i] < 0:
                    homes[i] = _part_for(parts, bounds[run], bounds[run + 1], hash_of(keys[i]))
            for i in range(start, stop):
                if numbers[i] < 0 <= homes[i]:
                    prefetch_far(_bucket(_part(parts, homes[i]), hash_of(keys[i])))
            for i in range(start, stop):
                if numbers[i] < 0 <= homes[i]:
                    part = _part(parts, homes[i])
                    first = at(_bucket(part, hash_of(keys[i])), np.uint32)[0]
                    prefetch_far(part.prints + 2 * first)
                    prefetch_far(part.prints + 2 * first + 31)  # 16 of them may span two lines
            for i in range(start, stop):
                if numbers[i] < 0 <= homes[i]:
                    numbers[i] = _candidate(_part(parts, homes[i]), hash_of(keys[i]), 0)


@inline
def _confirm(parts: int, bounds: Array, key: int, home: int, number: int) -> tuple[int, int]:
    """The address of a key's newest record, starting at a candidate, and the part that has it.

    The address is 0 if there is none, and -1 if that part is damaged.
    """
    run, key_hash = 0, hash_of(key)
    while True:
        if number >= 0:
            part = _part(parts, home)
            address = int(part.records + number * part.size)
            if not is_sound(address, part.size, part.salt + number):
                return -1, home
            if read_word(address) == key:
                return address, home
            number = _candidate(part, key_hash, number + 1)  # another key with the same fingerprint
            continue
        while bounds[run] <= home:
            run += 1
        if run == len(bounds) - 1:
            return 0, home
        home = _part_for(parts, bounds[run], bounds[run + 1], key_hash)
        number = _candidate(_part(parts, home), key_hash, 0) if home >= 0 else -1
        run += home < 0


@inline
def _take(parts: int, bounds: Array, key: int, home: int, number: int, row: Any) -> int:
    """Copy a located key's row to (address, width). Gives _TAKEN, _NO_ROW or a damaged part."""
    address, home = _confirm(parts, bounds, key, home, number)
    if address < 0:
        return home
    if not address or read_word(address + 8) & 1:
        return _NO_ROW
    copy_fitted(row[0], row[1], address + RECORD_HEAD, _part(parts, home).size - RECORD_EXTRA)
    return _TAKEN


@kernel
def read(
    threads: int,
    start: int,
    stop: int,
    parts: int,
    bounds: Ints1D,
    keys: Ints1D,
    located: Ints2D,
    rows: Bytes2D,
    found: Bools1D,
    status: Ints1D,
) -> int:
    """A shared kernel that copies the keys' rows into uint8 `rows`, and sets bool `found`.

    `located` is int64 [3, keys] of scratch. `status` is a damaged part or -1, how many more reads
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
    _locate(parts, bounds, asked, homes, numbers, start, stop)
    for i in range(start, stop):
        addresses[i] = 0
        if numbers[i] >= 0:
            part = _part(parts, homes[i])
            addresses[i], widest = part.records + numbers[i] * part.size, max(widest, part.size)
    credit, patience, started = status[1], status[2], start
    for low in range(start, stop, _QUEUE_STEP):
        high, horizon = min(low + _QUEUE_STEP, stop), min(low + _QUEUE_STEP + _QUEUE_DEPTH, stop)
        for i in range(max(started, low), horizon if credit > 0 else 0):
            if addresses[i]:
                machine.start_reading(addresses[i], _part(parts, homes[i]).size)
            started = horizon
        began = machine.clock_ns()
        for i in range(low, high):
            keep_ahead(places + 8 * start, i - start, stop - start, widest)
            outcome = _NO_ROW
            if addresses[i]:
                row, credit = (address_of(rows) + i * width, width), credit - 1
                outcome = _take(parts, bounds, asked[i], homes[i], numbers[i], row)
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
def locate(parts: int, bounds: Ints1D, keys: Ints1D, homes: Ints1D, numbers: Ints1D) -> None:
    asked, located = at(address_of(keys), np.int64), at(address_of(homes), np.int64)
    _locate(parts, bounds, asked, located, at(address_of(numbers), np.int64), 0, len(keys))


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
