"""Holding the page cache's share of some mapped files at a size, on Linux, with no privileges."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

_MADV_PAGEOUT = 21
_libc = ctypes.CDLL(None)
_libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def drop(files):
    """This passes over pages that are mapped."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Mapped:
    """Files that this process has mapped whole."""

    def __init__(self, files):
        self._files = files = [path.resolve() for path in files]
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        starts = {line[-1]: int(line[0].partition("-")[0], 16) for line in lines}
        self._spans = [(starts[str(path)], path.stat().st_size) for path in files]
        self._pages = np.concatenate([np.arange(a, a + n, mmap.PAGESIZE) for a, n in self._spans])

    def cached(self):
        """A bool for each page."""
        parts = [np.zeros(-(-size // mmap.PAGESIZE), np.uint8) for _, size in self._spans]
        for (start, size), part in zip(self._spans, parts, strict=True):
            assert _libc.mincore(start, size, part.ctypes.data) == 0
        return np.concatenate(parts) & 1 == 1

    def empty(self):
        for start, size in self._spans:
            _libc.madvise(start, size, mmap.MADV_DONTNEED)
        drop(self._files)

    def keep_only(self, kept):
        for page in self._pages[self.cached() & ~kept].tolist():
            ctypes.string_at(page, 1)  # only a page that is mapped can be evicted
            _libc.madvise(page, mmap.PAGESIZE, _MADV_PAGEOUT)
