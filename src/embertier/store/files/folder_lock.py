"""The lock that keeps a second writer out of a folder, and says who has it."""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from embertier.errors import LockedError

LOCK = "LOCK"


def _who() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _holder(file: BinaryIO) -> str:
    return os.pread(file.fileno(), 400, 0).decode(errors="replace").partition("\n")[0]


def lock(path: Path, token: str = "") -> BinaryIO:
    """Be a folder's writer until the file is closed. Others find `token` in it."""
    file = (path / LOCK).open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with file:
            holder = _holder(file)
        holder = f"this very {holder}" if holder == _who() else holder
        raise LockedError(
            f"{path} is open for writing in {holder or 'another process'}; "
            "close it there, or open it with readonly=True"
        ) from None
    with suppress(OSError):  # a full disk must not keep out the writer who would free it
        file.truncate(0)
        file.write(f"{_who()}\n{token}".encode())
    return file


def was_written_here(path: Path) -> bool:
    """Whether the folder's last writer is known to be of this host."""
    with suppress(OSError), (path / LOCK).open("rb") as file:
        return _holder(file).endswith(f" on {socket.gethostname()}")
    return False
