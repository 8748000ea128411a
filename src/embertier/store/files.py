"""Mappings: of memory, and read-only and checked ones of a store's files."""

import ctypes
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embertier.errors import CorruptionError, Error, StorageError

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0

# Python's own mmap keeps a descriptor open for each mapping, and a store has thousands of files.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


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


def damaged(path: Path, how: str) -> CorruptionError:
    return CorruptionError(f"{path} is damaged: {how}. Recover it from a snapshot or a backup")


@contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    """Turn what the operating system raises into a StorageError."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise StorageError(error.errno, error.strerror, str(error.filename or path)) from error


class MappedFile:
    """An immutable file of known size. It stays readable after a writer removes it."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.address = 0
        self.checked = False  # for its user, to check the content once
        self._name = os.fsencode(path)
        with storage_errors(path):
            try:
                file = path.open("rb", buffering=0)
            except FileNotFoundError:
                raise damaged(path, "it is missing") from None
            with file:
                self._expect(os.fstat(file.fileno()).st_size)
                if size:
                    self._map(file.fileno())

    def _map(self, descriptor: int) -> None:
        self.address = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, self.address, self.size).atexit = False
        _libc.madvise(self.address, self.size, mmap.MADV_RANDOM)

    def _expect(self, size: int) -> None:
        if size != self.size:
            raise damaged(self.path, f"it has {size} bytes instead of {self.size}")

    def check_size(self) -> None:
        """Touching a mapping past the end of its file kills the process, so look first."""
        try:
            self._expect(os.stat(self._name).st_size)  # noqa: PTH116  (on the miss path)
        except FileNotFoundError:
            return  # compacted away; the mapping keeps it whole

    def view(self, start: int = 0, stop: int | None = None) -> memoryview:
        """Some bytes of the file, which stays mapped while the view lives."""
        size = (self.size if stop is None else stop) - start
        if not size:
            return memoryview(b"")
        letters = (ctypes.c_char * size).from_address(self.address + start)
        letters.file = self  # type: ignore[attr-defined]
        return memoryview(letters).cast("B")

    def whole(self, crc: int) -> memoryview:
        """All the bytes, checked and not copied."""
        self.check_size()
        _libc.madvise(self.address, self.size, mmap.MADV_NORMAL)
        if zlib.crc32(self.view()) != crc:
            raise damaged(self.path, "its checksum does not match")
        return self.view()

    def read(self, crc: int) -> bytes:
        return bytes(self.whole(crc))
