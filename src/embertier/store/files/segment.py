"""Segment files: how they are laid out, written and checked. docs/format.md gives the bytes."""

import mmap
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from embertier.errors import CorruptionError, damaged
from embertier.kernels.cpu import faults, merge, records
from embertier.kernels.layout import ABSENT, RECORD_EXTRA, RECORD_HEAD, Array
from embertier.store.files.folder import Folder
from embertier.store.files.listings import Run, Segment
from embertier.store.files.manifest import random_name
from embertier.store.files.storage import MappedFile

Batches = Iterator[Array]  # of records
MAX_BYTES = 256 << 20  # so one step of a compaction needs little spare disk
MAX_RECORDS = 1 << 20  # so writing a directory needs little memory
_BATCH_BYTES, _PACE_BYTES = 2 << 20, 16 << 20
_HUGE_PAGE_BYTES = 2 << 20  # writes of whole ones let Linux cache and map the file in huge pages
_HEADER = struct.Struct("<8sIIqqqII16x")
_MAGIC, _FORMAT = b"EMBTRSEG", 1
_PADDING = 32  # a search reads 16 fingerprints at a time


def _scratch(size: int) -> Array:
    """Bytes that go back to the system after use. A thread's heap would keep them."""
    return np.frombuffer(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE), np.uint8, size)


def empty_batch(width: int, most: int) -> Array:
    """A buffer for records, of a size that does not grow with the table."""
    size = width + RECORD_EXTRA
    return _scratch(min(_BATCH_BYTES // size, most) * size).reshape(-1, size)


def keys_in(batch: Array) -> Array:
    return batch[:, :8].copy().view(np.int64)[:, 0]


def stamps_in(batch: Array) -> Array:
    return batch[:, 8:RECORD_HEAD].copy().view(np.int64)[:, 0]


def row_addresses(rows: Array, start: int = 0) -> Array:
    """The address of byte `start` of each row of a two-dimensional array."""
    return np.arange(len(rows)) * rows.strides[0] + (rows.ctypes.data + start)


def found_addresses(rows: Array, found: Array, start: int = 0) -> Array:
    """As `row_addresses`, with ABSENT where there is no row."""
    return np.where(found, row_addresses(rows, start), ABSENT)


class Layout:
    """Where the parts of a segment lie, which follows from its manifest entry alone."""

    def __init__(self, name: str, width: int, count: int, first: int, last: int) -> None:
        self.shift = min(((last - first) // max(count // 6, 1)).bit_length(), 63)
        self.buckets = ((last - first) >> self.shift) + 1
        self.records = _HEADER.size
        self.starts = self.records + count * (width + RECORD_EXTRA)
        self.prints = self.starts + 4 * (self.buckets + 1)
        self.size = self.prints + 2 * count + _PADDING
        self.salt = _salt(name)
        self._fields = _MAGIC, _FORMAT, width, count, first, last, self.shift

    def header(self, directory: bytes | memoryview) -> bytes:
        return _HEADER.pack(*self._fields, zlib.crc32(directory))


def layout_of(segment: Segment) -> Layout:
    return Layout(segment.name, segment.width, segment.count, segment.first, segment.last)


def _salt(name: str) -> int:
    return int(name[:8], 16)


class SegmentFile:
    """A mapped segment. Nothing is read until it is first needed."""

    def __init__(self, map_file: Callable[[str, int], MappedFile], segment: Segment) -> None:
        self.segment, self.layout = segment, layout_of(segment)
        self.file = map_file(segment.name, self.layout.size)
        self.record_bytes = segment.width + RECORD_EXTRA

    def damage(self, how: str) -> CorruptionError:
        """The error for bytes that fail their checksum, unless it raises one that knows why."""
        self.file.check_size()
        return damaged(self.file.path, how)

    def check_directory(self, again: bool = False) -> int:
        """Call this before a search. Gives the last word of the fingerprints, to tell a change by.

        It gives 0 if the file has no guard, and then must be called before each search.
        """
        file, layout = self.file, self.layout
        faults.keep_watch()
        if not (is_guarded := file.guard()):
            file.check_size()
        word = file.view(layout.size - _PADDING - 8, layout.size - _PADDING)
        ending = int.from_bytes(word, "little", signed=True)
        if again or not ending or ending != file.checked:
            merge.read_ahead(file.address + layout.starts, layout.size - layout.starts)
            if file.view(0, layout.records) != layout.header(file.view(layout.starts)):
                if file.checked:
                    faults.note_damage()
                file.checked = 0
                raise self.damage("its header or directory fails its checksum")
            file.checked = ending
        return file.checked if is_guarded else 0

    def verify(self) -> None:
        self.file.check_size()
        self.check_directory(again=True)
        size, count = self.record_bytes, self.segment.count
        step = 4 * _BATCH_BYTES // size
        for start in range(0, count, step):
            address = self.file.address + self.layout.records + start * size
            length = min(step, count - start)
            merge.read_ahead(address, length * size)
            bad = records.first_unsound(address, length, size, self.layout.salt + start)
            if bad >= 0:
                raise self.damage(f"record {start + bad} fails its checksum")


def write_segment(
    folder: Folder, width: int, batches: Batches, copy: Segment | None = None, paced: bool = False
) -> Segment | None:
    """Write batches of records, in order of hash, until they end or the segment is full.

    A `copy` gives the name and the number of records in advance. A `paced` one goes to the device
    bit by bit, so that no commit's fsync has to wait for all of it.
    """
    batches = (batch for batch in batches if len(batch))
    if (opening := next(batches, None)) is None:
        return None
    name = copy.name if copy else random_name() + ".seg"
    most = copy.count if copy else min(MAX_RECORDS, MAX_BYTES // (width + RECORD_EXTRA))
    hashes = _scratch(8 * (most + _BATCH_BYTES // RECORD_EXTRA)).view(np.int64)
    count = newest = tombstones = 0
    with folder.create(name) as file:
        unwritten, held = _scratch(_HUGE_PAGE_BYTES), _HEADER.size
        for batch in chain([opening], batches):
            commit, dead = records.seal(batch, _salt(name) + count, hashes[count:])
            rest = batch.reshape(-1)
            while len(rest):
                taken = min(len(rest), len(unwritten) - held)
                unwritten[held : held + taken], rest = rest[:taken], rest[taken:]
                if not (held := (held + taken) % len(unwritten)):
                    file.write(unwritten.data)
                    if paced and not file.tell() % _PACE_BYTES:
                        folder.storage.sync(folder.data / name)
            count, newest, tombstones = count + len(batch), max(newest, commit), tombstones + dead
            if count >= most:
                break
        first, last = int(hashes[0]), int(hashes[count - 1])
        layout = Layout(name, width, count, first, last)
        directory = np.zeros(layout.size - layout.starts, np.uint8)
        starts, prints = np.split(directory, [layout.prints - layout.starts])
        starts, prints = starts.view(np.uint32), prints.view(np.uint16)
        records.build_directory(hashes[:count], layout.shift, starts, prints)
        file.write(np.concatenate([unwritten[:held], directory]).data)
        file.seek(0)
        file.write(layout.header(directory.data))
    return Segment(name, width, count, first, last, first, newest, tombstones)


def write_run(folder: Folder, width: int, batches: Iterable[Array]) -> Run:
    """Write all the batches as segments, or leave no file. No sweep may run meanwhile."""
    stream = iter(batches)
    run: list[Segment] = []
    try:
        while segment := write_segment(folder, width, stream):
            run.append(segment)
    except BaseException:
        folder.remove(segment.name for segment in run)
        raise
    folder.adopt(segment.name for segment in run)
    return Run.of(run)
