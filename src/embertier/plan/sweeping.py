"""Timing the steps of real DLRMs on synthetic ids, beside what the planner expects of them."""

import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

import embertier
from embertier.api.store import Store
from embertier.errors import BadValueError
from embertier.kernels.layout import MAX_DIM, Array
from embertier.plan import zipf
from embertier.plan.costs import STAGES, Estimate, estimate
from embertier.plan.layouts import Job, Layout
from embertier.plan.machine import Machine
from embertier.plan.workload import MAX_TABLES, Dense
from embertier.store.options import MIN_BUDGET_BYTES, whole_number

_FILL_ROWS, _WARM_USES, _WARM_STEPS, _LEAST_STEPS = 1 << 16, 12, 8, 12
_LIMITS = {"batch_size": 1 << 20, "dense_features": 1 << 16, "sparse_features": MAX_TABLES}
_LIMITS |= {"ids_per_sample": 4096, "hash_size": 1 << 32, "dim": MAX_DIM}
AXES: dict[str, Sequence[Any]] = {
    "batch_size": (1024, 256, 4096),
    "dense_features": (16, 1024),
    "sparse_features": (16, 4, 64),
    "ids_per_sample": (1, 16),
    "hash_size": (50_000, 1000, 500_000),
    "dim": (32, 8, 128),
    "mlp": ("256x2", "64x2", "512x3"),
    "placement": ("host", "disk:10%", "disk:1%"),
}
GPU_PLACEMENTS = "gpu", "hybrid:10%"
_STEP_TIMES = "step_seconds", "predicted_step_seconds"


@dataclass(frozen=True)
class Shape:
    batch_size: int
    dense_features: int
    sparse_features: int
    ids_per_sample: int
    hash_size: int
    dim: int
    mlp: str
    placement: str

    def layout(self, machine: Machine) -> Layout:
        """It also checks the shape."""
        for name, most in _LIMITS.items():
            whole_number(getattr(self, name), name, 1, most)
        if not (mlp := re.fullmatch(r"([1-9]\d{0,3})[x^]([1-9]\d?)", str(self.mlp))):
            raise BadValueError(f"an MLP is its width and its layers, as 256x2, not {self.mlp!r}")
        given = re.fullmatch(r"(host|gpu)|(disk|hybrid):(\d\d?(?:\.\d+)?)%", str(self.placement))
        if not given:
            raise BadValueError(
                f"a placement is host, gpu, or as disk:10% or hybrid:10%, not {self.placement!r}"
            )
        if not machine.gpu and (given[1] or given[2]) in ("gpu", "hybrid"):
            raise BadValueError(f"the placement {self.placement} needs a GPU, and there is none")
        kind, sizes = given[1] or given[2], (int(mlp[1]),) * int(mlp[2])
        names = (f"t{i}" for i in range(self.sparse_features))
        tables = [zipf.Described(n, self.hash_size, self.dim, self.ids_per_sample) for n in names]
        work = zipf.workload("", tables, self.batch_size, Dense(self.dense_features, sizes, sizes))
        job = Job(work, machine, True, ("float32",) * len(tables))
        if given[3]:
            budget = max(int(float(given[3]) / 100 * job.needs.sum()), MIN_BUDGET_BYTES)
            job = replace(job, ram=budget) if kind == "disk" else replace(job, gpu=budget)
        layout = Layout(job, kind, 1, int(bool(machine.gpu)))
        if lack := layout.missing():
            raise BadValueError(f"for {self}, the {lack[0]} tier lacks {lack[1]:,} bytes")
        return layout


def shapes(given: Mapping[str, Sequence[Any]], has_gpu: bool) -> list[tuple[str, Shape]]:
    """Each axis's first value makes the base, and the others replace it one at a time."""
    if unknown := set(given) - set(AXES):
        raise BadValueError(f"a sweep can vary {', '.join(AXES)}, and not {unknown.pop()}")
    axes = dict(given) or AXES | {"placement": (*AXES["placement"], *GPU_PLACEMENTS * has_gpu)}
    base = Shape(**{name: (axes.get(name) or values)[0] for name, values in AXES.items()})
    others = [(axis, replace(base, **{axis: value})) for axis in axes for value in axes[axis][1:]]
    return [("base", base), *others]


def draws(layout: Layout, samples: int) -> Iterator[Array]:
    """Keys [tables, samples * ids]."""
    tables, random = layout.job.workload.tables, np.random.default_rng(0)
    table = zipf.Described("", tables[0].rows, 1, tables[0].ids_per_sample)
    while True:
        yield zipf.draw(table, random, (len(tables), samples * int(table.ids_per_sample)))


def fill(layout: Layout, path: Path) -> None:
    random = np.random.default_rng(0)
    with embertier.open(path, ram="64MiB") as store:
        for load, dtype in zip(layout.job.workload.tables, layout.job.dtypes, strict=True):
            table = store.create_table(load.name, load.dim, dtype)
            rows = random.uniform(-0.05, 0.05, (min(load.rows, _FILL_ROWS), load.dim)).astype("f")
            for start in range(0, load.rows, _FILL_ROWS):
                keys = np.arange(start, min(start + _FILL_ROWS, load.rows))
                table.upsert(keys, rows[: len(keys)])
        store.commit()
        store.compact()


def opened(layout: Layout, path: Path) -> Store:
    names = (table.name for table in layout.job.workload.tables)
    placement, gpu = dict(zip(names, layout.tiers(), strict=True)), layout.gpu_bytes or None
    return embertier.open(path, ram=layout.ram_bytes, gpu=gpu, placement=placement)


def settle(layout: Layout, store: Store) -> None:
    """Bring the caches to where they would be after many steps."""
    work, keys = layout.job.workload, draws(layout, _FILL_ROWS // len(list(store)))
    store.warm()
    cache_bytes = layout.gpu_cache_bytes or (layout.kind == "disk") * layout.ram_bytes
    uses = _WARM_USES * cache_bytes / layout.job.costs[0] / work.tables[0].ids_per_sample
    for _ in range(int(uses / _FILL_ROWS) + 2 * bool(cache_bytes)):
        store.lookup(dict(zip(store, next(keys), strict=True)))


def _timed(layout: Layout, store: Store, seconds: float) -> dict[str, float]:
    import torch

    from embertier import nn, optim
    from embertier.models.dlrm import DLRM
    from embertier.nn.handles import is_handle

    work, dense = layout.job.workload, layout.job.workload.dense or Dense()
    size, device = work.batch_size, "cuda" if layout.gpus else "cpu"
    tables = nn.EmbeddingBagCollection([store[name] for name in store])
    model = DLRM(tables, dense.features, bottom=dense.bottom, top=dense.top).to(device)
    rows = optim.RowwiseAdagrad(model, 0.02)
    weights = torch.optim.Adam([p for p in model.parameters() if not is_handle(p)], fused=True)
    values, labels = torch.rand(size, dense.features).to(device), torch.rand(size).to(device)
    offsets = np.arange(len(work.tables) * size + 1) * int(work.tables[0].ids_per_sample)
    spent, last = dict.fromkeys(STAGES, 0.0), time.perf_counter()

    def mark(stage: str | None) -> None:
        nonlocal last
        if layout.gpus:
            torch.cuda.synchronize()
        last, before = time.perf_counter(), last
        if stage:
            spent[stage] += last - before

    def pooled(_module: Any, _given: Any, out: torch.Tensor) -> None:
        mark("lookup")
        out.register_hook(lambda _: mark("dense"))

    def batches() -> Iterator[Array]:
        drawn = draws(layout, size)
        while True:
            mark("lookup")
            keys = next(drawn)
            mark(None)  # making data is no part of a step
            yield keys

    tables.register_forward_hook(pooled)
    ahead = nn.lookahead(batches(), model, keys=lambda keys: dict(zip(store, keys, strict=True)))
    for step in count(-_WARM_STEPS - 1):
        if step == -_WARM_STEPS:  # the first step gave the rows their state, which empties caches
            settle(layout, store)
        if step == 0:
            spent = dict.fromkeys(STAGES, 0.0)
        elif step >= _LEAST_STEPS and sum(spent.values()) >= seconds:
            break
        mark(None)
        logits = model(values, next(ahead).reshape(-1), offsets)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        mark("gradients")
        rows.step()
        rows.zero_grad()
        mark("update")
        weights.step()
        weights.zero_grad()
        mark("dense")
    return {stage: total / step for stage, total in spent.items()}


def measure(layout: Layout, folder: Path, seconds: float) -> dict[str, float]:
    """The mean seconds that a step spends in each stage."""
    with tempfile.TemporaryDirectory(prefix="sweep-", dir=folder) as scratch:
        fill(layout, Path(scratch))
        with opened(layout, Path(scratch)) as store:
            result = _timed(layout, store, seconds)
            store.rollback()
    return result


def _run(axis: str, shape: Shape, stages: dict[str, float], expected: Estimate) -> dict[str, Any]:
    seconds = sum(stages.values())
    return {
        "varied": axis,
        **asdict(shape),
        "samples_per_second": shape.batch_size / seconds,
        "step_seconds": seconds,
        "stage_seconds": stages,
        "predicted_step_seconds": expected.seconds,
        "predicted_stage_seconds": {stage: float(expected.by("stage")[stage]) for stage in STAGES},
        "error": expected.seconds / seconds - 1,
    }


def run(
    machine: Machine,
    chosen: list[tuple[str, Shape]],
    folder: Path,
    seconds: float,
    report: Callable[[int, int], None],
) -> dict[str, Any]:
    runs, layouts = [], [shape.layout(machine) for _, shape in chosen]
    for (axis, shape), layout in zip(chosen, layouts, strict=True):
        runs.append(_run(axis, shape, measure(layout, folder, seconds), estimate(layout)))
        report(len(runs), len(chosen))
    placed = [run for run in runs if run["varied"] in ("base", "placement")]
    fastest, predicted = (min(placed, key=itemgetter(name)) for name in _STEP_TIMES)
    return {
        "machine": machine.described(),
        "runs": runs,
        "median_error": float(np.median([abs(run["error"]) for run in runs])),
        "fastest_placement": fastest["placement"],
        "predicted_fastest_placement": predicted["placement"],
    }
