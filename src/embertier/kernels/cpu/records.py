"""Checksums and directories of segments. docs/format.md gives the bytes."""

from typing import Annotated, Any

import numpy as np

from embertier.kernels.cpu import machine
from embertier.kernels.cpu.ahead import keep_ahead
from embertier.kernels.cpu.arrays import Bytes2D, Ints1D
from embertier.kernels.cpu.hashing import hash_of
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, at, read_half_word, read_word
from embertier.kernels.layout import ABSENT, RECORD_EXTRA, RECORD_HEAD, Array


def _crc_tables() -> Array:
    """Row k holds the CRC32C step of a byte that k more bytes follow."""
    tables, step = [], np.arange(256, dtype=np.int64)
    for _ in range(8):
        for _ in range(8):
            step = step >> 1 ^ (step & 1) * 0x82F63B78
        tables.append(step)
    return np.array(tables, np.uint32)


_TABLES = _crc_tables()


@inline
def _table_step(mixed: int, size: int) -> int:
    crc = 0
    for byte in range(size):
        crc ^= int(_TABLES[size - 1 - byte, mixed >> 8 * byte & 255])
    return crc


@inline
def _table_word(crc: int, word: int) -> int:
    return _table_step(crc ^ word, 8)


@inline
def _table_half_word(crc: int, word: int) -> int:
    return _table_step(crc ^ word, 4)


_HARDWARE = machine.has_feature("sse4.2")
_add_word: Any = machine.crc32c_word if _HARDWARE else _table_word
_add_half_word: Any = machine.crc32c_half_word if _HARDWARE else _table_half_word


@inline
def _checksum(address: int, size: int, place: int) -> int:
    """The CRC32C of a record but for its last four bytes, XORed with the record's place.

    A place is the segment's salt plus the record's number, so a sound record that landed in the
    wrong spot or file fails too.
    """
    crc = 0xFFFFFFFF
    for offset in range(0, size - 11, 8):
        crc = _add_word(crc, read_word(address + offset))
    if not size & 4:
        crc = _add_half_word(crc, read_half_word(address + size - 8))
    return (~crc ^ place) & 0xFFFFFFFF


@inline
def is_sound(address: int, size: int, place: int) -> bool:
    return bool(_checksum(address, size, place) == read_half_word(address + size - 4))


@inline
def copy_fitted(target: int, width: int, source: int, stored: int) -> None:
    """Copy `stored` bytes into `width`. State that an older record lacks reads as zeros."""
    machine.copy_bytes(target, source, min(width, stored))
    if stored < width:
        machine.zero_bytes(target + stored, width - stored)


@kernel
def first_unsound(address: int, count: int, size: int, salt: int) -> int:
    """The number of the first damaged record of a segment, or -1."""
    for i in range(count):
        if not is_sound(address + i * size, size, salt + i):
            return i
    return -1


@kernel
def fill(keys: Ints1D, sources: Ints1D, commit: int, records: Bytes2D) -> None:
    """Make uint8 records [n, size] of the rows at `sources`. ABSENT makes a tombstone."""
    size = records.shape[1]
    for i in range(len(keys)):
        keep_ahead(address_of(sources), i, len(keys), size - RECORD_EXTRA)
        address = address_of(records) + i * size
        machine.write_word(address, keys[i])
        machine.write_word(address + 8, 2 * commit + (sources[i] == ABSENT))
        if sources[i] == ABSENT:
            records[i, RECORD_HEAD:] = 0
        else:
            machine.copy_bytes(address + RECORD_HEAD, sources[i], size - RECORD_HEAD - 4)


@kernel
def seal(records: Bytes2D, place: int, hashes: Ints1D) -> tuple[int, int]:
    """Checksum records that go to consecutive places, and give their hashes.

    Returns their newest commit and the number of tombstones.
    """
    size = records.shape[1]
    newest = tombstones = 0
    for i in range(len(records)):
        address = address_of(records) + i * size
        at(address + size - 4, np.uint32)[0] = _checksum(address, size, place + i)
        hashes[i] = hash_of(read_word(address))
        stamp = read_word(address + 8)
        newest = max(newest, stamp >> 1)
        tombstones += stamp & 1
    return newest, tombstones


@kernel
def build_directory(
    hashes: Ints1D,
    shift: int,
    starts: Annotated[Array, np.uint32, 1],
    prints: Annotated[Array, np.uint16, 1],
) -> None:
    """Fill the uint32 first record of each bucket, and each record's uint16 fingerprint."""
    bucket = 0
    for i in range(len(hashes)):
        prints[i] = hashes[i] & 0xFFFF
        while bucket <= machine.shift_right(machine.minus(hashes[i], hashes[0]), shift):
            starts[bucket] = i
            bucket += 1
    starts[bucket:] = len(hashes)
