"""Storage on the file system."""

import errno
import fcntl
import logging
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from embertier.errors import LockedError
from embertier.store.files.mapping import map_file
from embertier.store.files.storage import LOCK, Entry, MappedFile
from embertier.store.system.mounts import is_nfs

_UNSUPPORTED = errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY
_log = logging.getLogger("embertier")


def _last_writer(folder: Path) -> str:
    with suppress(OSError), (folder / LOCK).open(errors="replace") as file:
        return file.readline(400).rstrip("\n")
    return ""


class LocalStorage:
    def entry(self, path: Path) -> Entry | None:
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        identity = status.st_ino, status.st_mtime_ns
        return Entry(status.st_size, stat.S_ISDIR(status.st_mode), status.st_nlink > 1, identity)

    def names(self, folder: Path) -> list[str]:
        try:
            return [path.name for path in folder.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self, path: Path) -> BinaryIO:
        return path.open("rb")

    def map(self, path: Path, size: int) -> MappedFile:
        return map_file(path, size)

    def create(self, path: Path) -> BinaryIO:
        path.unlink(missing_ok=True)  # another folder may share its bytes
        return path.open("xb")

    def scratch(self, folder: Path) -> BinaryIO:
        return tempfile.TemporaryFile(dir=folder)

    def make_folder(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)

    def link(self, source: Path, target: Path) -> None:
        os.link(source, target)

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)

    def remove(self, path: Path) -> None:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def sync(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if hasattr(fcntl, "F_FULLFSYNC"):  # macOS, where fsync stops at the drive's own cache
                try:
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                except OSError as error:  # a network's file system may have nothing beyond fsync
                    if error.errno not in _UNSUPPORTED:
                        raise
        finally:
            os.close(descriptor)

    @contextmanager
    def lock(self, folder: Path, token: str = "") -> Iterator[None]:
        process = os.getpid()
        writer = f"process {process} on {socket.gethostname()}"
        with (folder / LOCK).open("a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                other = _last_writer(folder) or "another process"
                cure = "close it there"
                if other == writer:
                    other, cure = f"this very {other}", "pass reuse=True to go on with it, close it"
                raise LockedError(
                    f"{folder} is open for writing in {other}; {cure}, or open it with "
                    "readonly=True"
                ) from None
            with suppress(OSError):  # a full disk must not keep out the writer who would free it
                file.truncate(0)
                file.write(f"{writer}\n{token}".encode())
            try:
                yield
            finally:
                # A forked child shares the lock. It must neither end it, nor keep it alive.
                if os.getpid() == process:
                    fcntl.flock(file, fcntl.LOCK_UN)

    def warn_reader(self, folder: Path) -> None:
        is_written_here = _last_writer(folder).endswith(f" on {socket.gethostname()}")
        if not is_written_here and is_nfs(folder.stat().st_dev):
            _log.warning(
                "%s is on NFS, where a writer on another host can remove files under this reader, "
                "which then fails or gets SIGBUS; beside a writer, read a snapshot on a local disk",
                folder,
            )
