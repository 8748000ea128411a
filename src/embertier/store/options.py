"""The settings that a store is opened with: budgets, threads and placement."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from embertier.errors import BadTypeError, BadValueError
from embertier.store.files.local import LocalStorage
from embertier.store.files.storage import Storage
from embertier.store.plans import Plan, usable_gpu
from embertier.store.system import cgroups

MIN_BUDGET_BYTES = 1 << 20
MAX_BUDGET_BYTES = 1 << 41
MAX_THREADS = 1024
GRACE_SECONDS = 3600.0
_TIERS = ("gpu", "ram", "disk")

PlacementArgument = Mapping[str, str | Sequence[str]] | str | os.PathLike[str] | None


def whole_number(value: object, name: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise BadTypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        raise BadValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def parse_size(value: object, name: str) -> int:
    """Bytes, from a number or a size such as "512MiB". MB is 1000² bytes; M and MiB are 1024²."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(ib|i|b|)|b?)\s*", value.lower())
        if not match:
            raise BadValueError(f'{name}={value!r} is not a size; write bytes or, say, "512MiB"')
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        value = int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise BadTypeError(f'{name} must be bytes or a size such as "512MiB", not {value!r}')
    return int(value)


def parse_budget(value: object, name: str) -> int:
    if not MIN_BUDGET_BYTES <= (size := parse_size(value, name)) <= MAX_BUDGET_BYTES:
        raise BadValueError(f"{name} is {size} bytes; the minimum budget is 1MiB, the most 2TiB")
    return size


def default_ram_bytes() -> int:
    """Half of the machine's memory, or of the tightest limit on this process's control groups."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, cgroups.memory_limit_bytes() or physical, 2 * MAX_BUDGET_BYTES) // 2


def default_threads() -> int:
    """The cores that this process may run on, as far as its control groups give it their time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cgroups.cpu_limit() or MAX_THREADS, MAX_THREADS)


@dataclass(frozen=True)
class Placement:
    """The caches that may hold a table's rows, and the one, if any, that never evicts them."""

    gpu: bool
    ram: bool
    whole: str | None = None


def _parse_placement(plan: Plan, has_gpu: bool) -> dict[str, Placement]:
    if not isinstance(plan.placement, Mapping):
        raise BadTypeError("placement must map table names to tiers, or name a plan file")
    placements = {}
    for table, value in plan.placement.items():
        tiers = value.lower().replace(" ", "").split("+") if isinstance(value, str) else value
        if not isinstance(tiers, Sequence) or not tiers or any(t not in _TIERS for t in tiers):
            raise BadValueError(
                f"the placement of {table!r} is {value!r}; expected gpu, ram or disk, "
                'or several, as in "ram+disk"'
            )
        if "gpu" in tiers and not has_gpu:
            if plan.gpu:  # for another machine
                continue
            raise BadValueError(f"{table!r} is placed on the GPU, so give a budget with gpu=")
        last = max(tiers, key=_TIERS.index)
        whole = None if last == "disk" else last
        placements[table] = Placement("gpu" in tiers, "ram" in tiers, whole)
    return placements


class Opening(NamedTuple):
    path: Path
    readonly: bool
    at: str | None = None  # the tag that a reader shows
    turn: int = 0  # that the other shards have reached, if this is one
    writer_id: str = ""  # that they record their commits under


class SnapshotOptions(NamedTuple):
    """As in `Store.snapshot`."""

    optimizer_state: bool = True
    copy: bool = False
    tags: bool = False
    replace: bool = False
    grace: float = GRACE_SECONDS


class Options:
    """The checked arguments of `open`, with their defaults filled in."""

    storage: Storage = LocalStorage()

    def __init__(
        self,
        ram: object,
        gpu: object,
        device: Any,
        remote: object,
        placement: PlacementArgument,
        threads: object,
    ) -> None:
        given: Any = {} if placement is None else placement
        self.plan = Plan.read(given) if isinstance(given, str | os.PathLike) else Plan(given)
        self.ram_bytes = default_ram_bytes() if ram is None else parse_budget(ram, "ram")
        if ram is None and self.plan.ram is not None:  # which may be for a larger machine
            share = self.ram_bytes * 9 // 5 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self.ram_bytes = min(parse_budget(self.plan.ram, "ram"), share)
        self.gpu_bytes = 0 if gpu is None else parse_budget(gpu, "gpu")
        if gpu is None and self.plan.gpu:
            self.gpu_bytes = usable_gpu(parse_budget(self.plan.gpu, "gpu"), device)
        self.device, self.remote = device, remote
        threads = default_threads() if threads is None else threads
        self.threads = whole_number(threads, "threads", 1, MAX_THREADS)
        self.placements = _parse_placement(self.plan, bool(self.gpu_bytes))

    def placement(self, table: str) -> Placement:
        return self.placements.get(table, Placement(gpu=bool(self.gpu_bytes), ram=True))
