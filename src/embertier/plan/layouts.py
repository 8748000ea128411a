"""The ways to lay a workload out on a machine, and whether they hold it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embertier.kernels.layout import Array
from embertier.plan.machine import Machine
from embertier.plan.workload import Workload, width_of
from embertier.search.build import usual_shape
from embertier.store.options import MAX_BUDGET_BYTES, MIN_BUDGET_BYTES
from embertier.store.tiers.sizing import cost_of, rows_in, touched_bytes

KINDS = "gpu", "hybrid", "host", "servers", "disk"
_GPU_SHARE, _RAM_SHARE = 0.9, 0.75  # of the memory, that a process may take
_SLACK = 1.1  # of a budget over its rows, for its slabs and for uneven shards
_RECORD_BYTES, _GARBAGE = 23, 1.5  # on disk: beside a row, and for each one while it is trained
_LEAST_GPU_BYTES = 64 << 20
# Of a process with no rows in it: one that looks up, and one that has loaded PyTorch.
_PLAIN_BYTES, _TORCH_BYTES = 118 << 20, 410 << 20


@dataclass(frozen=True)
class Job:
    """`ram` is a host's budget and `gpu` a device's, if the user has set them."""

    workload: Workload
    machine: Machine
    training: bool
    dtypes: tuple[str, ...]
    ram: int | None = None
    gpu: int | None = None
    index_bits: int | None = None  # of the first table

    def index_bytes(self, bits: int | None) -> tuple[int, int]:
        """In RAM and on disk."""
        if not bits:
            return 0, 0
        shape = usual_shape(self.workload.tables[0].rows, self.workload.tables[0].dim, bits)
        return shape.hot_bytes, shape.size_bytes

    @cached_property
    def widths(self) -> Array:
        pairs = zip(self.dtypes, self.workload.tables, strict=True)
        return np.array([width_of(dtype, table.dim, self.training) for dtype, table in pairs])

    @cached_property
    def costs(self) -> Array:
        return np.array(list(map(cost_of, self.widths.tolist())))

    @cached_property
    def needs(self) -> Array:
        """The budget that holds each table whole."""
        return np.asarray(self.workload.each("rows") * self.costs * _SLACK)

    @cached_property
    def disk_bytes(self) -> float:
        size = float(self.workload.each("rows") @ (self.widths + _RECORD_BYTES))
        return size * (_GARBAGE if self.training else 1) + self.index_bytes(self.index_bits)[1]

    def usable(self, budget_bytes: float) -> float:
        """What rows get of a budget, which is cut into whole slabs."""
        if budget_bytes < MIN_BUDGET_BYTES:
            return 0
        width = int(np.median(self.widths))
        return rows_in(int(budget_bytes), width) * cost_of(width)

    def working_bytes(self, ranks: int) -> float:
        """Of each of so many ranks: the dense weights with their state, and one batch's values."""
        work, copies = self.workload, 1 + self.training
        values = work.each("dim").sum() * (1 + bool(work.dense)) + sum(n for _, n in work.layers)
        sample = 4 * values + 64 * work.each("ids_per_sample").sum()
        return float(copies * (4 * copies * work.weights + sample * work.batch_size / ranks))

    @property
    def runtime_bytes(self) -> int:
        return _TORCH_BYTES if self.training or self.workload.dense else _PLAIN_BYTES


@dataclass(frozen=True)
class Layout:
    """So many `hosts` compute, each with so many `gpus`. The `servers` only hold rows."""

    job: Job
    kind: str
    hosts: int = 1
    gpus: int = 0
    servers: int = 0

    @property
    def closeness(self) -> tuple[int, ...]:
        return self.kind == "disk", self.hosts + self.servers, self.gpus, KINDS.index(self.kind)

    @property
    def workers(self) -> int:
        return self.hosts * max(self.gpus, 1)

    @property
    def holders(self) -> int:
        return self.servers or self.workers

    @cached_property
    def _gpu_limit(self) -> float:
        job = self.job
        if not (self.gpus and job.machine.gpu):
            return 0
        free = _GPU_SHARE * job.machine.gpu.memory - job.working_bytes(self.workers)
        return min(job.gpu or free, free, MAX_BUDGET_BYTES)

    @cached_property
    def _ram_limit(self) -> float:
        """Of each rank that holds rows."""
        job, neighbours = self.job, 1 if self.servers else max(self.gpus, 1)
        free = _RAM_SHARE * job.machine.host.memory / neighbours - self._beside_rows
        return min(min(job.ram / neighbours, free) if job.ram else free, MAX_BUDGET_BYTES)

    @property
    def _beside_rows(self) -> float:
        on_host = not (self.gpus or self.servers)
        return self.job.runtime_bytes + on_host * self.job.working_bytes(self.workers)

    @cached_property
    def on_gpu(self) -> Array:
        """The tables that lie whole on GPUs. A hybrid takes only as many as RAM has no room for."""
        needs, chosen = self.job.needs, np.full(len(self.job.needs), self.kind == "gpu")
        heat = self.job.workload.each("ids_per_sample") / needs.clip(1)
        for i in np.argsort(-heat, kind="stable") if self.kind == "hybrid" else ():
            if self._need(~chosen) <= self._ram_limit:
                break
            chosen[i] = True
            chosen[i] = self._need(chosen) + _LEAST_GPU_BYTES <= self._gpu_limit
        return chosen

    def _need(self, tables: Array) -> float:
        return float(self.job.needs[tables].sum()) / self.holders + MIN_BUDGET_BYTES

    def _budget(self, need: float, limit: float, given: int | None) -> int:
        """More than is needed, if the user gave it or there may be rows that were never seen."""
        is_open = given or not self.job.workload.rows_are_known
        return max(int(limit if is_open else min(need, limit)), MIN_BUDGET_BYTES)

    @cached_property
    def gpu_bytes(self) -> int:
        if self.kind in ("host", "servers") or not self.gpus:  # the dense model still needs one
            return bool(self.gpus) * _LEAST_GPU_BYTES
        return self._budget(self._need(self.job.needs >= 0), self._gpu_limit, self.job.gpu)

    @cached_property
    def ram_bytes(self) -> int:
        """Of each rank. Rows on a GPU pass through it when they are written."""
        need = max(self._need(~self.on_gpu), bool(self.on_gpu.any()) * _LEAST_GPU_BYTES)
        need += (index := self._index_need)
        return self._budget(max(need, 2 * index), self._ram_limit, self.job.ram)

    @property
    def _index_need(self) -> int:
        return math.ceil(self.job.index_bytes(self.job.index_bits)[0] / self.holders)

    @property
    def index_bytes(self) -> int:
        """What an index takes of each rank's budget: nothing, if it needs more than half."""
        return self._index_need if 2 * self._index_need <= self.ram_bytes else 0

    @property
    def gpu_cache_bytes(self) -> float:
        """Of all devices, for the tables that are not whole on them."""
        whole = self.job.needs[self.on_gpu].sum()
        is_used = self.gpus and self.kind in ("hybrid", "disk")
        return max(self.gpu_bytes * self.workers - whole, 0) if is_used else 0

    def missing(self) -> tuple[str, int] | None:
        """A tier that is too small, and by how many bytes in all."""
        job, holders = self.job, self.holders
        in_ram = self._need(~self.on_gpu & (self.kind != "disk"))
        in_ram += self.index_bytes * (self.kind != "disk")
        lacks = {
            "gpu": bool(self.gpus) * (self._need(self.on_gpu) - self._gpu_limit) * self.workers,
            "ram": (in_ram - self._ram_limit) * holders,
            "disk": job.disk_bytes - job.machine.host.disk * (self.servers or self.hosts),
        }
        if self.hosts + self.servers > job.machine.host.count:
            lacks = {"remote": float(job.needs.sum())}
        if self.kind in ("gpu", "hybrid") and not self.gpus:
            lacks = {"gpu": float(job.needs.sum()) if self.kind == "gpu" else MIN_BUDGET_BYTES}
        return next(((tier, math.ceil(n)) for tier, n in lacks.items() if n > 0), None)

    def process_bytes(self) -> int:
        """The most memory that a rank with rows takes, besides the page cache."""
        rows = self.job.workload.each("rows") * ~self.on_gpu / self.holders
        cost = float(rows @ self.job.costs) / max(rows.sum(), 1)
        return int(self._beside_rows + touched_bytes(self.ram_bytes, rows.sum(), cost))

    def tiers(self) -> list[str]:
        """Each table's `placement`. It is held whole only if its size is known."""
        cached = "gpu+" * bool(self.gpu_cache_bytes) + "ram"
        if self.kind == "disk" or self.job.workload.samples:
            return [f"{'gpu+ram' if whole else cached}+disk" for whole in self.on_gpu]
        return ["gpu" if whole else cached for whole in self.on_gpu]


def _growing(job: Job, kind: str) -> Iterator[Layout]:
    count, gpus = job.machine.host.count, job.machine.gpu.count if job.machine.gpu else 0
    if kind == "servers":
        yield from (Layout(job, kind, 1, gpus, n) for n in range(1, max(count, 2)))
        return
    yield from (Layout(job, kind, 1, n) for n in range(1, gpus))
    yield from (Layout(job, kind, n, gpus) for n in range(1, count + 1))


def smallest(job: Job, kind: str) -> Layout:
    """With the fewest devices that hold the job, or else with all."""
    for layout in _growing(job, kind):
        if not layout.missing():
            break
    return layout


def closest(job: Job) -> Layout:
    """If none holds the job, this is the one that would hold the most."""
    layouts = [smallest(job, kind) for kind in KINDS]
    fitting = [layout for layout in layouts if not layout.missing()]
    return min(fitting, key=lambda layout: layout.closeness, default=layouts[-1])


def next_device(layout: Layout) -> Layout:
    gpu, job = layout.job.machine.gpu, layout.job
    if gpu and layout.gpus < gpu.count:
        return Layout(job, layout.kind, layout.hosts, layout.gpus + 1, layout.servers)
    return Layout(job, layout.kind, layout.hosts + 1, layout.gpus, layout.servers)
