"""The file systems that this process sees. Only Linux lists them; elsewhere there are none."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class Mount:
    device: int
    root: Path  # the folder of the file system that is shown at `point`
    point: Path
    kind: str
    options: tuple[str, ...]


def kernel_text(file: Path) -> str:
    """Empty if this system has no such file, or hides it."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field))


def mounts(*kinds: str) -> list[Mount]:
    found = []
    for line in kernel_text(PROCESS / "mountinfo").split("\n"):
        place, _, source = line.partition(" - ")
        kind, *rest = source.split(" ")
        if kind in kinds:
            numbers, root, point = place.split(" ")[2:5]
            device, options = os.makedev(*map(int, numbers.split(":"))), tuple(rest[-1].split(","))
            found.append(Mount(device, _unescaped(root), _unescaped(point), kind, options))
    return found


def is_nfs(device: int) -> bool:
    return any(mount.device == device for mount in mounts("nfs", "nfs4"))
