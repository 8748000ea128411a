"""Mappings: of memory, and read-only and checked ones of a store's files."""

import ctypes
import errno
import fcntl
import mmap
import os
import sys
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from embertier.errors import CorruptionError, damaged, storage_errors
from embertier.store.system.mounts import kernel_text

# Linux lets a process have only so many mappings, and thousands of tables can have more files.
MAX_MAPPINGS = int(kernel_text(Path("/proc/sys/vm/max_map_count")) or sys.maxsize)
_SMALL_BYTES = 64 << 10
_mappings: set[int] = set()  # the addresses of those of all open stores

# Python's own mmap keeps a descriptor open for each mapping, and a store has thousands of files.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def flush_to_device(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS, where fsync stops at the drive's own cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:  # a network's file system may have nothing beyond fsync
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise


def mappings_share() -> float:
    """How much of the process's limit on mappings the stores' files take."""
    return len(_mappings) / MAX_MAPPINGS


def _unmap(address: int, size: int) -> None:
    _mappings.discard(address)
    _libc.munmap(address, size)


class MappedFile:
    """An immutable file of known size. It stays readable after a writer removes it.

    On NFS that holds only for a writer on this host. Once a quarter of the process's mappings are
    taken, a small file is read into memory instead.
    """

    def __init__(self, path: Path, size: int, on_nfs: bool = False) -> None:
        self.path, self.size, self._on_nfs = path, size, on_nfs
        self.address = 0
        self.checked = False  # for its user, to check the content once
        self._name = os.fsencode(path)
        with storage_errors(path):
            try:
                file = path.open("rb", buffering=0)
            except FileNotFoundError:
                raise damaged(path, "it is missing") from None
            with file:
                status = os.fstat(file.fileno())
                self._inode = status.st_ino
                self._expect(status.st_size)
                if 0 < size <= _SMALL_BYTES and mappings_share() > 1 / 4:
                    self._copy = np.frombuffer(file.readall(), np.uint8).copy()
                    self._expect(len(self._copy))
                    self.address, self._on_nfs = self._copy.ctypes.data, False
                elif size:
                    self._map(file.fileno())

    def _map(self, descriptor: int) -> None:
        if mappings_share() > 7 / 8:  # with none left, not even a thread could start
            raise OSError(
                errno.ENOMEM,
                f"the open stores have more files than the {MAX_MAPPINGS} memory mappings of a "
                "process allow; raise the sysctl vm.max_map_count, or open fewer tables in one "
                "process, and compact() them",
            )
        self.address = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _mappings.add(self.address)
        weakref.finalize(self, _unmap, self.address, self.size).atexit = False
        _libc.madvise(self.address, self.size, mmap.MADV_RANDOM)

    def _expect(self, size: int) -> None:
        if size != self.size:
            raise damaged(self.path, f"it has {size} bytes instead of {self.size}")

    def check_size(self) -> None:
        """Touching a mapping past the end of its file kills the process, so look first."""
        try:
            self._expect(os.stat(self._name).st_size)  # noqa: PTH116  (on the miss path)
        except OSError as error:  # if it was compacted away, the mapping keeps it whole
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            if self._on_nfs:
                self._name = os.fsencode(self._kept_by_nfs())

    def _kept_by_nfs(self) -> Path:
        """A file that is removed on the host that has it mapped is only renamed."""
        for hidden in self.path.parent.glob(".nfs*"):
            with suppress(OSError):
                if hidden.stat().st_ino == self._inode:
                    return hidden
        raise CorruptionError(
            f"{self.path} was removed by another host, and NFS does not keep it for this reader; "
            "refresh(), or read a snapshot on a local disk"
        )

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
        if self.address in _mappings:
            _libc.madvise(self.address, self.size, mmap.MADV_NORMAL)
        if zlib.crc32(self.view()) != crc:
            raise damaged(self.path, "its checksum does not match")
        return self.view()

    def read(self, crc: int) -> bytes:
        return bytes(self.whole(crc))
