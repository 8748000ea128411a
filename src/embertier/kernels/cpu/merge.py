"""Merging runs of records in order of hash."""

from typing import Annotated, Any

import numpy as np

from embertier.kernels.cpu.arrays import Bytes2D
from embertier.kernels.cpu.hashing import hash_of
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, read_word, start_reading
from embertier.kernels.cpu.records import copy_fitted, is_sound
from embertier.kernels.layout import Array

# A place in one segment: the records from `next` to `count` are left, and those hashed below
# `low` are out of use. `key_hash` is the next record's, and `loaded` how far reads were started.
_FIELDS = ("records", "size", "next", "count", "salt", "low", "key_hash", "loaded")
CURSOR = np.dtype([(name, np.int64) for name in _FIELDS], align=True)
_READ_AHEAD_BYTES = 2 << 20
_READ_BYTES = 128 << 10  # Linux may cut a longer request short
FULL, ENDED, DAMAGED = range(3)


@kernel
def read_ahead(address: int, size: int) -> None:
    """Start reading a long mapped range."""
    for offset in range(0, size, _READ_BYTES):
        start_reading(address + offset, min(_READ_BYTES, size - offset))


@inline
def _settle(cursor: Any) -> int:
    """Check the next record that is in use, and note its hash."""
    size = cursor.size
    while cursor.next < cursor.count:
        offset = cursor.next * size
        cursor.loaded = max(cursor.loaded, offset)
        while cursor.loaded < min(offset + _READ_AHEAD_BYTES, cursor.count * size):
            step = min(_READ_BYTES, cursor.count * size - cursor.loaded)
            start_reading(cursor.records + cursor.loaded, step)
            cursor.loaded += step
        if not is_sound(cursor.records + offset, size, cursor.salt + cursor.next):
            return DAMAGED
        cursor.key_hash = hash_of(read_word(cursor.records + offset))
        if cursor.key_hash >= cursor.low:
            return FULL
        cursor.next += 1
    return ENDED


@kernel
def merge(cursors: Annotated[Array, CURSOR, 1], since: int, out: Bytes2D) -> tuple[int, int, int]:
    """Copy each key's newest record into uint8 out [n, size], if it is newer than commit `since`.

    Checksums are left out. The cursors are in different runs, newest first. Returns the number of
    records copied, why it stopped (`out` is FULL, or a cursor ENDED or met a DAMAGED record) and
    that cursor.
    """
    size = out.shape[1]
    for c in range(len(cursors)):
        status = _settle(cursors[c])
        if status != FULL:
            return 0, status, c
    copied = 0
    while copied < len(out):
        winner, least = 0, cursors[0].key_hash
        for c in range(1, len(cursors)):
            if cursors[c].key_hash < least:
                winner, least = c, cursors[c].key_hash
        stored = cursors[winner].size
        address = cursors[winner].records + cursors[winner].next * stored
        if read_word(address + 8) >> 1 > since:
            copy_fitted(address_of(out) + copied * size, size - 4, address, stored - 4)
            copied += 1
        stopped, reason = 0, FULL
        for c in range(winner, len(cursors)):  # every older record of the key is passed over
            if cursors[c].key_hash == least:
                cursors[c].next += 1
                status = _settle(cursors[c])
                if status > reason:
                    stopped, reason = c, status
        if reason != FULL:
            return copied, reason, stopped
    return copied, FULL, 0
