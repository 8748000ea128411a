"""The disk tier: point reads and ordered scans over the runs of one column."""

from collections.abc import Iterator, Sequence

import numpy as np

from embertier.errors import damaged
from embertier.kernels.cpu import fetch, merge
from embertier.kernels.layout import Array
from embertier.store.files.folder import Folder
from embertier.store.files.manifest import Run
from embertier.store.files.segment import SegmentFile, empty_batch
from embertier.store.system.workers import Workers

LOWEST_HASH = -(2**63)
_GRAIN_KEYS = 2048
_FIRST_AHEAD = 32  # reads of new files that are started ahead, in case they are cold


class RunSet:
    """An immutable view of some runs, oldest first. It holds their files, so it needs no lock.

    It gives `width` bytes of each row, whatever its segment holds.
    """

    def __init__(self, folder: Folder, width: int, runs: Sequence[Run]) -> None:
        self.width = width
        self._runs = [[SegmentFile(folder, s) for s in run] for run in reversed(runs)]
        self.files = [file for run in self._runs for file in run]
        self._parts = np.array([_part(file) for file in self.files], fetch.PART)
        self._address: int = self._parts.ctypes.data
        self._bounds = np.cumsum([0, *map(len, self._runs)])
        self._ahead = [_FIRST_AHEAD, fetch.LEAST_AHEAD]  # as `fetch.read` left them

    def locate(self, keys: Array) -> tuple[Array, Array]:
        """For each key, the file and the number of the first record that may be its own, or -1."""
        homes, numbers = np.full((2, len(keys)), -1)
        if self.files and len(keys):
            self._check_directories(keys)
            fetch.locate(self._address, self._bounds, keys, homes, numbers)
        return homes, numbers

    def _check_directories(self, keys: Array) -> None:
        needed = np.full(len(self.files), many := len(keys) > 16 * len(self.files))
        if not many:
            fetch.mark_parts(self._address, self._bounds, keys, needed)
        for part in needed.nonzero()[0].tolist():
            self.files[part].check_directory()

    def read(self, keys: Array, workers: Workers) -> tuple[Array, Array]:
        """The uint8 rows of distinct keys, and which were found. Other rows hold garbage."""
        rows, found = np.empty((len(keys), self.width), np.uint8), np.zeros(len(keys), bool)
        if self.files and len(keys):
            self._check_directories(keys)
            threads, status = workers.wake(len(keys), _GRAIN_KEYS), np.array([-1, *self._ahead])
            located = np.empty((3, len(keys)), np.int64)
            view = self._address, self._bounds
            fetch.read(threads, 0, len(keys), *view, keys, located, rows, found, status)
            part, *self._ahead = status.tolist()
            if part >= 0:
                raise damaged(self.files[part].file.path, "a record fails its checksum")
        return rows, found

    def scan(self, since: int = -1, start: int = LOWEST_HASH) -> Iterator[Array]:
        """Batches of each key's newest record, tombstones too, by hash from `start` on.

        Only records of commits after `since` are given. Each batch overwrites the one before.
        """
        runs = [
            [file for file in run if file.segment.newest > since and file.segment.last >= start]
            for run in self._runs
        ]
        runs = [run for run in runs if run]
        cursors = np.array([_cursor(run[0], start) for run in runs], merge.CURSOR)
        out = empty_batch(self.width, sum(file.segment.count for run in runs for file in run))
        while runs:
            for run in runs:
                run[0].file.check_size()
            size, status, which = merge.merge(cursors, since, out)
            if status == merge.DAMAGED:
                number = cursors["next"][which]
                raise damaged(runs[which][0].file.path, f"record {number} fails its checksum")
            if size:
                yield out[:size]
            if status == merge.ENDED:
                del runs[which][0]
                if runs[which]:
                    cursors[which] = _cursor(runs[which][0], start)
                else:
                    del runs[which]
                    cursors = np.delete(cursors, which)


def _part(file: SegmentFile) -> tuple[int, ...]:
    segment, layout, base = file.segment, file.layout, file.file.address
    hashes = segment.low, segment.last, segment.first, layout.shift
    addresses = base + layout.starts, base + layout.prints, base + layout.records
    return *hashes, *addresses, file.record_bytes, segment.count, layout.salt


def _cursor(file: SegmentFile, start: int) -> tuple[int, ...]:
    segment, layout = file.segment, file.layout
    low, number = max(segment.low, start), 0
    if low > segment.first:
        file.check_directory()
        bucket = layout.starts + 4 * ((low - segment.first) >> layout.shift)
        number = min(int.from_bytes(file.file.view(bucket, bucket + 4), "little"), segment.count)
    records = file.file.address + layout.records
    return records, file.record_bytes, number, segment.count, layout.salt, low, 0, 0
