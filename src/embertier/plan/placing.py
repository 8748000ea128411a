"""Choosing a layout, and saying what it and the others would give."""

from bisect import bisect_left
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from embertier.errors import BadValueError
from embertier.kernels.layout import DTYPES
from embertier.plan import layouts
from embertier.plan.costs import CAPACITY, STAGES, Estimate, estimate
from embertier.plan.layouts import Job, Layout
from embertier.plan.workload import width_of
from embertier.store import plans

_GIB, _CURVE_POINTS = 1 << 30, 48


def narrowed(job: Job, least: str) -> Job:
    """Lower the precision, of the largest tables first, until no more brings the rows closer."""
    tables, dtypes, steps = job.workload.tables, list(job.dtypes), [job.dtypes]
    ladder = DTYPES[: DTYPES.index(least) + 1]
    for dtype in (dtype for dtype in ladder if dtype in (least, "float16", "int8")):
        for i in np.argsort(-job.needs, kind="stable"):
            new, old = (width_of(kind, tables[i].dim, False) for kind in (dtype, dtypes[i]))
            if (dtype != "float16" or least != "bfloat16") and new < old:
                dtypes[i] = dtype
                steps.append(tuple(dtypes))
    best = layouts.closest(last := replace(job, dtypes=steps[-1]))
    if best.kind == "disk":
        return last

    def is_as_close(dtypes: tuple[str, ...]) -> bool:
        return layouts.closest(replace(job, dtypes=dtypes)).closeness <= best.closeness

    return replace(job, dtypes=steps[bisect_left(steps, True, key=is_as_close)])


def _hit_rate(layout: Layout, expected: Estimate) -> dict[str, float]:
    uses = layout.job.workload.each("ids_per_sample")
    return {tier: float(rates @ uses / uses.sum()) for tier, rates in expected.hits.items()}


def _summary(layout: Layout) -> dict[str, Any]:
    result = {n: getattr(layout, n) for n in ("kind", "hosts", "gpus", "servers")}
    if lack := layout.missing():
        result |= {"missing": {"tier": lack[0], "bytes": lack[1]}, "limiter": CAPACITY}
        if lack[0] != "remote":  # other hosts can be had, so say what they would give
            return result
    expected, job = estimate(layout), layout.job
    sizes = {"gpu": layout.gpu_bytes * layout.workers, "ram": layout.ram_bytes * layout.holders}
    return {
        "missing": None,
        "limiter": expected.limiter,
        **result,
        "hit_rate": _hit_rate(layout, expected),
        "bytes": {**sizes, "disk": int(job.disk_bytes), "process": layout.process_bytes()},
        "step_seconds": expected.seconds,
        "samples_per_second": job.workload.batch_size / expected.seconds,
        "stage_seconds": {stage: float(expected.by("stage")[stage]) for stage in STAGES},
        "traffic_bytes": {name: int(size) for name, size in expected.traffic.items()},
    }


def _upgrades(layout: Layout) -> dict[str, Any]:
    """The same kind of layout with one GiB more in each device or host, or one device more."""
    job, host, gpu = layout.job, layout.job.machine.host, layout.job.machine.gpu
    per_host = layout.ram_bytes * layout.holders // (layout.servers or layout.hosts)
    machine = replace(job.machine, host=replace(host, memory=host.memory + 2 * _GIB))
    more = {"ram_gib": replace(layout, job=replace(job, machine=machine, ram=per_host + _GIB))}
    if gpu and layout.gpus:
        machine = replace(job.machine, gpu=replace(gpu, memory=gpu.memory + 2 * _GIB))
        budget = layout.gpu_bytes + _GIB
        more["gpu_gib"] = replace(layout, job=replace(job, machine=machine, gpu=budget))
    larger = layouts.next_device(layout)
    more["gpu" if larger.gpus > layout.gpus else "host"] = larger
    before = estimate(layout).seconds
    estimates = {name: estimate(upgraded) for name, upgraded in more.items()}
    return {
        name: {"speedup": before / after.seconds, "hit_rate": _hit_rate(more[name], after)}
        for name, after in estimates.items()
    }


def _settings(layout: Layout, sharding: list[str]) -> dict[str, Any]:
    """The content of a plan file."""
    job, ranks = layout.job, layout.workers + layout.servers
    names = [table.name for table in job.workload.tables]
    dims = {table.dim for table in job.workload.tables}
    plan = plans.Plan(
        dict(zip(names, layout.tiers(), strict=True)),
        layout.ram_bytes,
        layout.gpu_bytes or None,
        dims.pop() if len(dims) == 1 else None,
        dict(zip(names, job.dtypes, strict=True)),
        dict(zip(names, sharding, strict=True)) if ranks > 1 else {},
        ranks,
        layout.servers,
    )
    return {"format": plans.FORMAT, **asdict(plan)}


def _index_bytes(layout: Layout) -> dict[str, int]:
    disk = layout.job.index_bytes(layout.job.index_bits)[1]
    return {"ram": layout.index_bytes * layout.holders, "disk": disk}


def _about_index(layout: Layout) -> list[str]:
    if not (job := layout.job).index_bits:
        return []
    sizes = {bits: f"{job.index_bytes(bits)[0] / 2**20:,.1f} MiB" for bits in (8, 1)}
    fate = "It fits" if layout.index_bytes else "It is read from mapped files, as it does not fit"
    return [
        f"An index takes {sizes[8]} of RAM with 8 bits, and {sizes[1]} with 1. This one has "
        f"{job.index_bits}. {fate} in half of the budget."
    ]


def place(job: Job, kind: str | None) -> dict[str, Any]:
    layout, work = layouts.smallest(job, kind) if kind else layouts.closest(job), job.workload
    if lack := layout.missing():
        more = "a larger budget or --machine"
        if lack[0] == "disk":
            more = f"a --folder or --machine with {job.disk_bytes / _GIB:,.0f} GiB of free disk"
        raise BadValueError(
            f"{work.name} does not fit on {job.machine.name}{f' as {kind}' * bool(kind)}: the "
            f"{lack[0]} tier lacks {lack[1]:,} bytes ({lack[1] / _GIB:,.2f} GiB); try a smaller "
            f"--dtype or --dim, or {more}"
        )
    expected, curves, uses = estimate(layout), work.curves, work.each("ids_per_sample")
    settings = _settings(layout, expected.sharding)
    picks = np.unique(np.linspace(1, len(curves.capacities) - 1, _CURVE_POINTS).astype(int))
    tables = {
        table.name: {
            **{name: value for name, value in asdict(table).items() if name != "name"},
            **{name: settings[name].get(table.name) for name in ("placement", "dtype", "sharding")},
            "bytes": table.rows * int(job.widths[i]),
            "hit_rate": {tier: float(rates[i]) for tier, rates in expected.hits.items()},
            "curve": curves.points.hit_rate[picks, i].tolist(),
        }
        for i, table in enumerate(work.tables)
    }
    return {
        "workload": work.name,
        "mode": "training" if job.training else "serving",
        "batch_size": work.batch_size,
        "samples": work.samples,
        "rows_are_known": work.rows_are_known,
        "assumptions": work.assumptions + _about_index(layout),
        "index": job.index_bits and {"bits": job.index_bits, "bytes": _index_bytes(layout)},
        "machine": job.machine.described(),
        **_summary(layout),
        "tables": tables,
        "curve": {
            "bytes": curves.sizes(job.costs)[picks].astype(int).tolist(),
            "hit_rate": (curves.points.hit_rate[picks] @ uses / uses.sum()).tolist(),
        },
        "alternatives": [_summary(layouts.smallest(job, other)) for other in layouts.KINDS],
        "next": _upgrades(layout),
        "plan": settings,
    }
