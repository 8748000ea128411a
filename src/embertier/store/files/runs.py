"""The disk tier: point reads and ordered scans over the runs of one column."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter

import numpy as np

from embertier.kernels.cpu import faults, fetch, merge
from embertier.kernels.layout import Array
from embertier.store.files.folder import Folder
from embertier.store.files.listings import Page, Run
from embertier.store.files.segment import SegmentFile, empty_batch
from embertier.store.system.workers import Workers

LOWEST_HASH = -(2**63)
_GRAIN_KEYS, _CHECK_KEYS = 2048, 8192
_FIRST_AHEAD = 32  # reads of new files that are started ahead, in case they are cold
_ADDRESS = attrgetter("address")


class MappedPage:
    """A page's files, and what the kernels need to know of them. All views of a folder share it."""

    def __init__(self, folder: Folder, page: Page) -> None:
        self.page, self.files = page, [SegmentFile(folder.map, s) for s in page.segments]
        self.size_bytes = sum(file.layout.size for file in self.files)
        self.parts = np.array([_part(file) for file in self.files], fetch.PART)
        self.address: int = self.parts.ctypes.data
        self._lows = self.parts["low"].copy()
        self.entry = page.segments[0].low, self._lows.ctypes.data, self.address, len(self.files)
        self.unchecked = set(range(len(self.files)))


def _mapped(folder: Folder, page: Page) -> MappedPage:
    if (mapped := folder.mapped_pages.get(page)) is None:
        mapped = folder.mapped_pages[page] = MappedPage(folder, page)
    return mapped


class RunSet:
    """An immutable view of some runs, oldest first. It holds their files, so it needs no lock.

    It gives `width` bytes of each row, whatever its segment holds.
    """

    def __init__(self, folder: Folder, width: int, runs: Sequence[Run]) -> None:
        self.width = width
        self._runs = [[_mapped(folder, page) for page in run.pages] for run in reversed(runs)]
        self.pages = [page for run in self._runs for page in run]
        self._entries = np.array([page.entry for page in self.pages], fetch.PAGE)
        self._view = self._entries.ctypes.data, np.cumsum([0, *map(len, self._runs)])
        self._is_checked = False
        self._ahead = [_FIRST_AHEAD, fetch.LEAST_AHEAD]  # as `fetch.read` left them

    @cached_property
    def _by_address(self) -> list[MappedPage]:
        return sorted(self.pages, key=_ADDRESS)

    def _place_of(self, home: int) -> tuple[MappedPage, int]:
        page = self._by_address[bisect_right(self._by_address, home, key=_ADDRESS) - 1]
        return page, (home - page.address) // fetch.PART.itemsize

    def file_at(self, home: int) -> SegmentFile:
        page, number = self._place_of(home)
        return page.files[number]

    def locate(self, keys: Array) -> tuple[Array, Array]:
        """For each key, the home and the number of the first record that may be its own, or -1."""
        homes, numbers = np.full((2, len(keys)), -1)
        if self.pages and len(keys):
            self._check_before(keys)
            fetch.locate(*self._view, keys, homes, numbers)
            self._check_after(keys)
        return homes, numbers

    def read(self, keys: Array, workers: Workers) -> tuple[Array, Array]:
        """The uint8 rows of distinct keys, and which were found. Other rows hold garbage."""
        rows, found = np.empty((len(keys), self.width), np.uint8), np.zeros(len(keys), bool)
        if self.pages and len(keys):
            self._check_before(keys)
            threads, status = workers.wake(len(keys), _GRAIN_KEYS), np.array([0, *self._ahead])
            located = np.empty((3, len(keys)), np.int64)
            fetch.read(threads, 0, len(keys), *self._view, keys, located, rows, found, status)
            home, *self._ahead = status.tolist()
            if home:
                raise self.file_at(home).damage("a record fails its checksum")
            self._check_after(keys)
        return rows, found

    def _check_before(self, keys: Array) -> None:
        """A directory is checked when it is first needed, or each time if it has no guard."""
        faults.keep_watch()
        if self._is_checked:
            return
        for page, number in self._doubtful(keys, False):
            if ending := page.files[number].check_directory():
                page.parts["ending"][number] = ending
                page.unchecked.discard(number)
        self._is_checked = not any(page.unchecked for page in self.pages)

    def _check_after(self, keys: Array) -> None:
        """A directory that has turned to zeros would pass for one that lacks the keys."""
        for page, number in self._doubtful(keys, True) if faults.has_seen_damage() else ():
            page.files[number].check_directory()

    def _doubtful(self, keys: Array, every: bool) -> Iterator[tuple[MappedPage, int]]:
        homes = np.empty(min(len(keys), _CHECK_KEYS) * len(self._runs), np.int64)
        for start in range(0, len(keys), _CHECK_KEYS):
            if count := fetch.doubtful(*self._view, keys[start:][:_CHECK_KEYS], every, homes):
                yield from map(self._place_of, np.unique(homes[:count]).tolist())

    def scan(self, since: int = -1, start: int = LOWEST_HASH) -> Iterator[Array]:
        """Batches of each key's newest record, tombstones too, by hash from `start` on.

        Only records of commits after `since` are given. Each batch overwrites the one before.
        """
        newer = ((f for p in run if p.page.newest > since for f in p.files) for run in self._runs)
        runs = [
            deque(
                file for file in run if file.segment.newest > since and file.segment.last >= start
            )
            for run in newer
        ]
        if not (runs := [run for run in runs if run]):
            return
        cursors = np.array([_cursor(run[0], start) for run in runs], merge.CURSOR)
        out = empty_batch(self.width, sum(file.segment.count for run in runs for file in run))
        while runs:
            for run in runs:
                run[0].file.check_size()
            size, status, which = merge.merge(cursors, since, out)
            for run in runs if faults.has_seen_damage() else ():
                run[0].file.check_size()  # since a record is copied some time after its check
            if status == merge.DAMAGED:
                raise runs[which][0].damage(f"record {cursors['next'][which]} fails its checksum")
            if size:
                yield out[:size]
            if status == merge.ENDED:
                runs[which].popleft()
                if runs[which]:
                    cursors[which] = _cursor(runs[which][0], start)
                else:
                    del runs[which]
                    cursors = np.delete(cursors, which)


def _part(file: SegmentFile) -> tuple[int, ...]:
    segment, layout, base = file.segment, file.layout, file.file.address
    hashes = segment.low, segment.last, segment.first, layout.shift
    addresses = base + layout.starts, base + layout.prints, base + layout.records
    return *hashes, *addresses, file.record_bytes, segment.count, layout.salt, 0


def _cursor(file: SegmentFile, start: int) -> tuple[int, ...]:
    segment, layout = file.segment, file.layout
    low, number = max(segment.low, start), 0
    if low > segment.first:
        file.check_directory()
        bucket = layout.starts + 4 * ((low - segment.first) >> layout.shift)
        number = min(int.from_bytes(file.file.view(bucket, bucket + 4), "little"), segment.count)
    records = file.file.address + layout.records
    return records, file.record_bytes, number, segment.count, layout.salt, low, 0, 0
