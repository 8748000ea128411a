"""The limits of this process's control groups, v1 or v2. That of any group above it counts too."""

from collections.abc import Iterator
from pathlib import Path

from embertier.store.system import mounts


def _folders(controller: str) -> Iterator[Path]:
    """Those of the process's group and of the groups above, as far up as they are mounted."""
    mounted = mounts.mounts("cgroup", "cgroup2")
    for line in mounts.kernel_text(mounts.PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        for mount in mounted:
            is_v1 = controller in controllers.split(",") and controller in mount.options
            if is_v1 or (mount.kind == "cgroup2" and not controllers):
                # A container's mount often shows only its own group.
                is_inside = Path(name).is_relative_to(mount.root) and ".." not in Path(name).parts
                group = Path(name).relative_to(mount.root) if is_inside else Path()
                yield from (mount.point / level for level in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """No limit is written as "max" or as -1."""
    return [int(w) for file in files for w in mounts.kernel_text(file).split() if w.isdigit()]


def cpu_limit() -> int | None:
    """The tightest CPU quota, in cores and rounded up."""
    quotas = (
        _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        for group in _folders("cpu")
    )
    return min((-(-quota[0] // quota[1]) for quota in quotas if len(quota) == 2), default=None)


def memory_limit_bytes() -> int | None:
    names = "memory.max", "memory.limit_in_bytes"
    return min(_numbers(*(group / n for group in _folders("memory") for n in names)), default=None)
