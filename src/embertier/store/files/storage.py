"""The storage seam: all that the store asks of the place where its files are."""

import ctypes
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from embertier.errors import damaged


class Entry(NamedTuple):
    size: int
    is_folder: bool
    is_shared: bool  # whether the same bytes have another name too
    identity: object  # which is likely to differ once the file is replaced


class Storage(Protocol):
    """Calls raise OSError, and any thread may make them.

    A power cut may undo any write to a file, and any change to a folder's names, until that file
    or folder has been synced.
    """

    def entry(self, path: Path) -> Entry | None: ...

    def names(self, folder: Path) -> list[str]:
        """Empty if there is no such folder."""

    def open(self, path: Path) -> BinaryIO: ...

    def map(self, path: Path, size: int) -> "MappedFile":
        """Raises CorruptionError if the file has another size."""

    def create(self, path: Path) -> BinaryIO:
        """A new file, in place of any of that name."""

    def scratch(self, folder: Path) -> BinaryIO:
        """A local file with no name, which can be mapped and is gone with its last use."""

    def make_folder(self, path: Path) -> None:
        """With its parents, unless it exists."""

    def link(self, source: Path, target: Path) -> None:
        """Give a file a second name. If this fails, the caller copies it."""

    def rename(self, source: Path, target: Path) -> None:
        """In one step, in place of any file of that name."""

    def remove(self, path: Path) -> None:
        """A file or a whole folder, if there is one."""

    def sync(self, path: Path) -> None: ...

    def lock(self, folder: Path, token: str = "") -> AbstractContextManager[None]:
        """Be a folder's only writer, or raise LockedError. Its file LOCK ends with the token."""

    def warn_reader(self, folder: Path) -> None:
        """Log it if a writer could take files away from under a reader of this folder."""


LOCK = "LOCK"


class MappedFile:
    """An immutable file at an address in memory. It stays readable after a writer removes it."""

    def __init__(self, path: Path, size: int, content: bytes | None) -> None:
        """A subclass that gives no `content` sets the address itself."""
        self.path, self.size = path, size
        self.checked = 0  # for its user, to check the content once
        if content is not None:
            self._expect(len(content))
            self._copy = np.frombuffer(content, np.uint8).copy()
            self.address: int = self._copy.ctypes.data

    def _expect(self, size: int) -> None:
        if size != self.size:
            raise damaged(self.path, f"it has {size} bytes instead of {self.size}")

    def check_size(self) -> None:
        """Call this before its memory is touched, unless it is guarded."""

    def guard(self) -> bool:
        """Have a failed read turn all of it to zeros, and not kill the process, if that can be.

        It is for a file that does not begin with zeros, and whose readers check what they get.
        """
        return True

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
        if zlib.crc32(self.view()) != crc:
            raise damaged(self.path, "its checksum does not match")
        return self.view()
