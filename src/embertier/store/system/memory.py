"""Large pieces of memory: getting them, and giving them back."""

import ctypes
import mmap
import sys
from contextlib import suppress

import numpy as np

from embertier.kernels.layout import Array

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_libc = ctypes.CDLL(None)


def address_of(array: Array) -> int:
    """Of a writable array that is not empty. `array.ctypes` is slow to give it."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def buffer(size: int) -> Array:
    """Flat float32. A large one starts on a cache line, so that no store to it splits one."""
    if size < 1 << 16:
        return np.empty(size, np.float32)
    spare = np.empty(size + 16, np.float32)
    start = -address_of(spare) % 64 // 4
    return spare[start : start + size]


def anonymous(size_bytes: int) -> mmap.mmap:
    """Zeros in huge pages, which take no memory until they are touched."""
    mapping = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(AttributeError, OSError):  # this system has none, and small ones are only slower
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def trim_heap() -> None:
    """glibc keeps freed pages that lie between used ones, and a long run collects tens of MiB."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
