"""How long a step takes: amounts of work, over the machine's speeds, times fitted weights."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embertier.kernels.layout import Array
from embertier.plan.layouts import Layout

STAGES = "lookup", "dense", "gradients", "update", "exchange"
CAPACITY, BANDWIDTH, COMPUTE = "memory capacity", "memory bandwidth", "compute"
INTERCONNECT, DISK = "interconnect", "disk"
# From `python -m benchmarks.calibration`. Terms that are not here were never measured, and weigh 1.
WEIGHTS = {
    "served lookup calls": 19.0,
    "served lookup tables": 2.06,
    "served lookup keys": 2.22,
    "served lookup values": 1.12,
    "served lookup rows": 4.43,
    "served lookup row bytes": 2.27,
    "served lookup missing tables": 132.0,
    "served lookup misses": 43.1,
    "served lookup missed bytes": 27.9,
    "lookup calls": 357.0,
    "lookup tables": 4.09,
    "lookup keys": 0.0,
    "lookup values": 0.402,
    "lookup rows": 22.3,
    "lookup row bytes": 5.64,
    "lookup missing tables": 16.9,
    "lookup misses": 196.0,
    "lookup missed bytes": 35.7,
    "dense calls": 140.0,
    "dense flops": 0.736,
    "dense pairs": 2.26,
    "dense values": 21.7,
    "dense weights": 28.9,
    "gradients calls": 96.3,
    "gradients tables": 11.4,
    "gradients keys": 0.0,
    "gradients values": 0.742,
    "gradients rows": 5.72,
    "gradients row bytes": 0.0,
    "update calls": 236.0,
    "update tables": 18.4,
    "update keys": 0.0,
    "update values": 0.0,
    "update rows": 18.7,
    "update row bytes": 8.84,
    "update missing tables": 0.0,
    "update misses": 252.0,
    "update missed bytes": 58.2,
}
_GPU_KEY_BYTES = 256  # that a GPU is assumed to move for each key
_EXCHANGE_CALLS = 2000  # assumed
_REPLICA_BYTES, _WHOLE_SHARE = 1 << 20, 0.02  # the most for a table that is not cut by row


class Term(NamedTuple):
    name: str
    stage: str
    cause: str
    seconds: float  # before its weight


@dataclass
class Estimate:
    hits: dict[str, Array]  # by tier, and then by table
    sharding: list[str]
    traffic: dict[str, float]  # bytes in a step, of all ranks
    terms: list[Term]

    def by(self, field: str) -> Counter[str]:
        seconds = Counter[str]()
        for term in self.terms:
            seconds[getattr(term, field)] += term.seconds * WEIGHTS.get(term.name, 1)  # type: ignore[assignment]
        return seconds

    @property
    def seconds(self) -> float:
        return self.by("stage").total()

    @property
    def limiter(self) -> str:
        return self.by("cause").most_common(1)[0][0]


def _misses(layout: Layout) -> tuple[dict[str, Array], Array, Array]:
    """By table: the hit rates, and the distinct keys in a batch that pass the GPUs, and RAM."""
    job, work = layout.job, layout.job.workload
    sizes = (
        job.usable(layout.gpu_cache_bytes),
        job.usable(layout.ram_bytes - layout.index_bytes) * layout.holders,
    )
    whole, gpu = (work.curves.at(size, job.costs) for size in (math.inf, sizes[0]))
    # RAM sees only what the GPUs miss, so it drops their rows; but a first pass fills both alike.
    both = work.curves.at(sum(sizes) - bool(work.samples) * min(sizes) / 2, job.costs)
    both = both if layout.kind == "disk" else whole
    near = np.where(layout.on_gpu, whole.hit_rate, gpu.hit_rate)
    held, nothing = np.maximum(both.hit_rate, near), np.zeros(len(near))
    hits = {"gpu": near, "ram": nothing, "remote": nothing, "disk": 1 - held}
    hits["remote" if layout.servers else "ram"] = held - near
    return hits, np.where(layout.on_gpu, whole.fetched, gpu.fetched), both.fetched


def _shards(layout: Layout, ids: Array, distinct: Array) -> tuple[list[str], float]:
    """The sharding that moves the fewest bytes, and those that each worker then sends and gets."""
    job, holders = layout.job, layout.holders
    rows = 4 * job.workload.each("dim") * (1 + job.training)  # with their gradients
    samples, away = job.workload.batch_size / layout.workers, 1 - (not layout.servers) / holders
    asked, length = distinct * (8 + rows), ids / samples
    touched = holders * -np.expm1(-length / holders)  # of the shards, by a bag
    moved = {
        "row": away * np.minimum(asked, 8 * ids + samples * rows * touched),
        "table": away * np.minimum(asked, 8 * ids + samples * rows),
        "replicated": job.training * (holders - 1) * distinct * (8 + rows / 2),
    }
    if layout.servers or not job.workload.rows_are_known:
        del moved["replicated"]
    else:
        moved["replicated"][job.needs > _REPLICA_BYTES] = math.inf
    moved["table"][job.needs > _WHOLE_SHARE * job.needs.sum() / holders] = math.inf
    costs = np.array(list(moved.values()))
    return [list(moved)[i] for i in costs.argmin(0)], float(costs.min(0).sum())


class _Speeds:
    """Seconds for a call, a key, a byte and a flop, on one rank's GPU or its share of a host."""

    def __init__(self, layout: Layout, on_gpu: bool) -> None:
        host, gpu = layout.job.machine.host, layout.job.machine.gpu
        device, sharers = (gpu, 1) if gpu and on_gpu else (host, max(layout.gpus, 1))
        self.call = host.call_seconds
        self.byte = sharers / (device.memory_bandwidth * device.efficiency)
        self.flop = sharers / (device.flops * device.efficiency)
        # Threads are assumed to gain the square root of their number.
        self.key = host.key_seconds / math.sqrt(max(host.cores / sharers, 1))
        self.key = _GPU_KEY_BYTES * self.byte if device is gpu else self.key


def _dense(layout: Layout) -> list[Term]:
    work, speeds = layout.job.workload, _Speeds(layout, bool(layout.gpus))
    if not work.dense:
        return []
    samples, passes = work.batch_size / layout.workers, 1 if layout.job.training else 1 / 3
    pairs = (work.dense.interaction == "dot") * (len(work.tables) + 1) ** 2 / 2
    values = sum(map(sum, work.layers)) + work.each("dim").sum()
    amounts = {
        "calls": (COMPUTE, len(work.layers) * speeds.call),
        "flops": (COMPUTE, 6 * work.weights * samples * speeds.flop),
        "pairs": (COMPUTE, 6 * pairs * work.tables[0].dim * samples * speeds.flop),
        "values": (BANDWIDTH, 4 * values * samples * speeds.byte),
        "weights": (BANDWIDTH, 4 * work.weights * speeds.byte),
    }
    return [Term(f"dense {n}", "dense", c, passes * seconds) for n, (c, seconds) in amounts.items()]


def _sparse(layout: Layout, ids: Array, distinct: Array, near: Array, fetched: Array) -> list[Term]:
    """Of one rank's keys. Of each table's, the share `near` is on its GPU."""
    job, work = layout.job, layout.job.workload
    host, gpu, dims = _Speeds(layout, False), _Speeds(layout, True), work.each("dim")
    key, byte = near * gpu.key + (1 - near) * host.key, near * gpu.byte + (1 - near) * host.byte
    samples, mode = work.batch_size / layout.workers, "" if job.training else "served "
    amounts = {
        "calls": (COMPUTE, host.call),
        "tables": (COMPUTE, len(ids) * host.call),
        "keys": (BANDWIDTH, ids @ key),
        "values": (BANDWIDTH, 4 * dims * (ids + samples) @ byte),
        "rows": (BANDWIDTH, distinct @ key),
        "row bytes": (BANDWIDTH, distinct * job.widths @ byte),
    }
    # If all fits, only first uses miss: they are read from disk, or in training are new.
    cause = CAPACITY if layout.kind == "disk" else BANDWIDTH if job.training else DISK
    lacking = {
        "missing tables": (cause, -np.expm1(-fetched).sum() * host.call),
        "misses": (cause, fetched.sum() * job.machine.host.key_seconds),
        "missed bytes": (cause, fetched @ job.widths * host.byte),
    }
    stages = {"lookup": amounts | lacking}
    stages |= {"gradients": amounts, "update": amounts | lacking} if job.training else {}
    return [
        Term(f"{mode}{stage} {name}", stage, cause, float(seconds))
        for stage, terms in stages.items()
        for name, (cause, seconds) in terms.items()
    ]


def _exchange(layout: Layout, moved: float, traffic: dict[str, float]) -> list[Term]:
    job, workers = layout.job, layout.workers
    if workers == 1 and not layout.servers:
        return []
    host, gpu, neighbours = job.machine.host, job.machine.gpu, max(layout.gpus, 1)
    far = 1 if layout.servers else (workers - neighbours) / (workers - 1)
    # DDP sums within each host, and then between hosts.
    weights = 8 * job.training * job.workload.weights
    within = moved * (1 - far) + weights * (1 - 1 / neighbours)
    between = moved * far * neighbours + weights * (1 - 1 / layout.hosts)
    traffic |= {"between_gpus": within * workers, "between_hosts": between * layout.hosts}
    seconds = max(within / gpu.peer_link if gpu else 0, between / host.network)
    seconds += _EXCHANGE_CALLS * host.call_seconds
    return [Term("exchange", "exchange", INTERCONNECT, seconds)]


def estimate(layout: Layout) -> Estimate:
    job, work, workers = layout.job, layout.job.workload, layout.workers
    host, gpu = job.machine.host, job.machine.gpu
    hits, passed, fetched = _misses(layout)
    ids, distinct = work.each("ids_per_sample") * work.batch_size, work.each("distinct_per_batch")
    # A part of a batch is assumed to have distinct keys by Heaps' law.
    per_worker = distinct * workers ** -(np.log(distinct.clip(1)) / np.log(ids.clip(2)))
    sharding, moved = _shards(layout, ids / workers, per_worker)
    terms = _sparse(layout, ids / workers, distinct / workers, hits["gpu"], fetched / workers)
    terms += _dense(layout)
    traffic = dict.fromkeys(("host_to_gpu", "between_gpus", "between_hosts", "disk"), 0.0)
    if gpu and layout.gpus:
        traffic["host_to_gpu"] = float(passed @ job.widths) * (1 + job.training) + 8 * ids.sum()
        copying = traffic["host_to_gpu"] / workers / gpu.link
        terms.append(Term("link", "lookup", INTERCONNECT, copying))
        offers = passed.sum() / workers * host.key_seconds * bool(layout.gpu_cache_bytes)
        terms.append(Term("served lookup misses", "lookup", CAPACITY, offers))
    terms += _exchange(layout, moved, traffic)
    result, hosts = Estimate(hits, sharding, traffic, terms), layout.servers or layout.hosts
    if job.training and work.samples:  # a new key gets a new row
        fetched = (fetched - work.curves.points.fetched[-1]).clip(0)
    spare = host.memory - layout.process_bytes() * layout.holders / hosts  # for the page cache
    reads = fetched.sum() * np.clip(1 - spare * hosts / job.disk_bytes, 0, 1)
    written = job.training * 2 * float(fetched @ job.widths)  # once more by compaction
    traffic["disk"] = 4096 * reads + written
    waited = (reads / host.disk_reads + written / host.disk_bandwidth) / hosts
    # Look-ahead hides the disk for as long as the rest of a step takes.
    hidden = job.training * min(waited, result.seconds)
    terms.append(Term("disk", "lookup", DISK, float(waited - hidden)))
    return result
