"""Mapping local files into memory, within the number of mappings that a process may have."""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from embertier.errors import CorruptionError, damaged
from embertier.kernels.cpu import faults
from embertier.store.files.storage import MappedFile
from embertier.store.system.mounts import is_nfs, kernel_text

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


def mappings_share() -> float:
    """How much of the process's limit on mappings the stores' files take."""
    return len(_mappings) / MAX_MAPPINGS


def _unmap(address: int, size: int) -> None:
    _mappings.discard(address)
    faults.release(address)
    _libc.munmap(address, size)


def map_file(path: Path, size: int) -> MappedFile:
    """Once a quarter of the process's mappings are taken, a small file is read instead."""
    with path.open("rb", buffering=0) as file:
        if not size or (size <= _SMALL_BYTES and mappings_share() > 1 / 4):
            return MappedFile(path, size, file.read(size + 1))
        return _Mapping(path, size, file.fileno())


class _Mapping(MappedFile):
    """On NFS, it outlives its file only if that is removed on this host."""

    def __init__(self, path: Path, size: int, descriptor: int) -> None:
        super().__init__(path, size, None)
        self._name, self._status = os.fsencode(path), os.fstat(descriptor)
        self._expect(self._status.st_size)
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

    @cached_property
    def _on_nfs(self) -> bool:
        return is_nfs(self._status.st_dev)

    def check_size(self) -> None:
        """Touching a mapping past the end of its file kills the process, so look first."""
        try:
            self._expect(os.stat(self._name).st_size)  # noqa: PTH116  (the name is in bytes)
        except OSError as error:  # if it was compacted away, the mapping keeps it whole
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            if self._on_nfs:
                self._name = os.fsencode(self._kept_by_nfs())
        if faults.has_seen_damage() and faults.is_guarded(self.address) and not self.view(0, 1)[0]:
            raise damaged(self.path, "a read of it has failed since the store was opened")

    def guard(self) -> bool:
        return faults.guard(self.address, self.size)

    def _kept_by_nfs(self) -> Path:
        """A file that is removed on the host that has it mapped is only renamed."""
        for hidden in self.path.parent.glob(".nfs*"):
            with suppress(OSError):
                if hidden.stat().st_ino == self._status.st_ino:
                    return hidden
        raise CorruptionError(
            f"{self.path} was removed by another host, and NFS does not keep it for this reader; "
            "refresh(), or read a snapshot on a local disk"
        )

    def whole(self, crc: int) -> memoryview:
        _libc.madvise(self.address, self.size, mmap.MADV_NORMAL)
        return super().whole(crc)
