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
_SAMPLE_KEYS = 64
# A row that takes longer than this came from the device and not from the page cache.
_COLD_NS, _COLD_NS_PER_BYTE = 2000, 1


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
def _locate(parts: int, bounds: Array, keys: Array, homes: Array, numbers: Array) -> None:
    """Give each key's likely part and record number (-1 if it has none), reading no record."""
    numbers[:] = -1
    for start in range(0, len(keys), _BLOCK):
        stop = min(start + _BLOCK, len(keys))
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


@outline
def _fetch(
    parts: int, bounds: Array, keys: Array, located: Any, cold: bool, rows: Array, found: Array
) -> int:
    """Copy the located rows into uint8 `rows` and set bool `found`. Returns a damaged part, or -1.

    If `cold`, reads are started far ahead of their use, so the device sees a deep queue.
    """
    homes, numbers, addresses = located
    width, widest = rows.shape[1], 0
    for i in range(len(keys)):
        addresses[i] = 0
        if numbers[i] >= 0:
            part = _part(parts, homes[i])
            addresses[i], widest = part.records + numbers[i] * part.size, max(widest, part.size)
    for i in range(len(keys)):
        if not cold:
            keep_ahead(address_of(addresses), i, len(keys), widest)
        elif not i % _QUEUE_STEP:
            horizon = min(i + _QUEUE_STEP + _QUEUE_DEPTH, len(keys))
            for later in range(i and i + _QUEUE_DEPTH, horizon):
                if numbers[later] >= 0:
                    machine.start_reading(addresses[later], _part(parts, homes[later]).size)
        found[i] = False
        if numbers[i] >= 0:
            address, home = _confirm(parts, bounds, keys[i], homes[i], numbers[i])
            if address < 0:
                return home
            if address and not read_word(address + 8) & 1:
                found[i] = True
                stored = _part(parts, home).size - RECORD_EXTRA
                copy_fitted(address_of(rows) + i * width, width, address + RECORD_HEAD, stored)
    return -1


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

    `located` is int64 [3, keys] of scratch. `status` is int64: whether the files seem cold, and a
    damaged part or -1.

    Mappings are fastest by far while the pages are in memory. Otherwise each page fault would wait
    alone, so reads are started ahead, at one system call each. The pace of a sample tells the two
    apart. Steps then grow, so that a wrong guess is short-lived and a right one is cheap.
    """
    if threads:
        return int(share())
    homes, numbers, size = located[0], located[1], _SAMPLE_KEYS
    _locate(parts, bounds, keys[start:stop], homes[start:stop], numbers[start:stop])
    while start < stop:
        step, began = slice(start, min(start + size, stop)), machine.clock_ns()
        wanted = keys[step], (homes[step], numbers[step], located[2][step])
        part = _fetch(parts, bounds, *wanted, status[0] != 0, rows[step], found[step])
        if part >= 0:
            status[1] = part
            break
        reads = 0
        for number in numbers[step]:
            reads += number >= 0
        if reads:
            limit_ns = (reads + 4) * (_COLD_NS + _COLD_NS_PER_BYTE * rows.shape[1])
            status[0] = machine.clock_ns() - began > limit_ns
        start, size = start + size, 16 * size
    return 0


@kernel
def locate(parts: int, bounds: Ints1D, keys: Ints1D, homes: Ints1D, numbers: Ints1D) -> None:
    _locate(parts, bounds, keys, homes, numbers)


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
