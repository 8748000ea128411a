"""The public functions, which check what a user gives."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embertier.api.values import as_path, check_name, real_number
from embertier.errors import BadValueError
from embertier.formats.click_schema import Roles
from embertier.formats.text import Hints
from embertier.kernels.layout import DTYPES, MAX_DIM
from embertier.plan import descriptions, layouts, placing, probing, profiling, sweeping, zipf
from embertier.plan import machine as machines
from embertier.plan.workload import LOG_BATCH, Dense, width_of
from embertier.store.options import parse_budget, whole_number
from embertier.store.plans import TRACE_BATCH

File = str | os.PathLike[str]
_LOG_DIM = 16


def _one_of(value: object, name: str, known: tuple[object, ...]) -> None:
    if value is not None and value not in known:
        raise BadValueError(f"{name} must be one of {', '.join(map(str, known))}, not {value!r}")


def place(
    source: File,
    *,
    dim: int | None = None,
    ram: int | str | None = None,
    gpu: int | str | None = None,
    machine: File | None = None,
    training: bool | None = None,
    batch_size: int | None = None,
    dtype: str = "float32",
    min_dtype: str | None = None,
    choose: str | None = None,
    table: str = "item",
    rows: int | None = None,
    key_type: str = "int",
    index_bits: int | None = None,
    folder: File = ".",
    label: str | None = None,
    dense: Sequence[str] = (),
    ids: Sequence[str] = (),
    ignore: Sequence[str] = (),
    lists: Sequence[str] = (),
    file_format: str | None = None,
    encoding: str | None = None,
    _report: Callable[[int], None] = lambda _: None,
    _tell: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Predict and place a key trace, a click log or a described workload.

    The arguments are the flags of `embertier plan`, with `file_format` for `--format`, and the
    result is its JSON.

        result = place("keys.npy", dim=64, ram="1GiB")
        result["hit_rate"]["ram"], result["limiter"]
    """
    path, schema, hints = as_path(source), None, Hints.given(file_format, encoding, _tell)
    for name, value in (("dtype", dtype), ("min_dtype", min_dtype)):
        _one_of(value, name, DTYPES)
    _one_of(choose, "choose", layouts.KINDS)
    _one_of(index_bits, "index_bits", (8, 1))
    _one_of(key_type, "key_type", ("int", "str"))
    check_name(table, "table")
    limits = {"dim": (dim, MAX_DIM), "batch_size": (batch_size, 1 << 24), "rows": (rows, 1 << 50)}
    dim, batch_size, rows = (
        v if v is None else whole_number(v, n, 1, most) for n, (v, most) in limits.items()
    )
    budgets = [v if v is None else parse_budget(v, n) for n, v in (("ram", ram), ("gpu", gpu))]
    is_described = path.suffix.lower() == ".toml" or not path.exists()
    if not is_described and key_type == "int":
        named = ([v] if isinstance(v, str) else v or () for v in (dense, ids, ignore, lists))
        schema = profiling.schema_of(path, Roles(label, *named), hints)
    is_trace = not (is_described or schema)
    training = not is_trace if training is None else training
    if training and {dtype, min_dtype} & {"int8", "int4"}:
        raise BadValueError("int8 and int4 rows cannot be trained; plan for serving, with --serve")
    if is_trace and not dim:
        next(profiling.trace_batches(path, key_type, 1, hints), None)  # it may be unreadable
        raise BadValueError(f"{path} is no click log; if it is a key trace, give --dim")
    if (rows or index_bits) and not is_trace:
        flag = "--rows" if rows else "--index-bits"
        raise BadValueError(f"{flag} is for a key trace, which has one table")
    work = zipf.read(path, dim, batch_size) if is_described else None
    target = machines.read(as_path(machine)) if machine else probing.probe(as_path(folder))
    if gpu and not target.gpu:
        known = ", ".join(descriptions.shipped("machines"))
        raise BadValueError(f"{target.name} has no GPU; plan for another with --machine: {known}")
    if not work:
        dim, size = dim or _LOG_DIM, batch_size or (LOG_BATCH if schema else TRACE_BATCH)
        names, width = schema.tables if schema else [table], width_of(dtype, dim, training)
        profile = profiling.Profile(names, width, filter(None, budgets))
        read = profiling.log_batches if schema else profiling.trace_batches
        profile.read(read(path, schema or key_type, size, hints), _report)  # type: ignore[arg-type]
        work = profile.workload(Path(path).name, dim, size)
        work.assumptions.append("Caches start empty, so a key's first batch counts under disk.")
        if schema:
            work.assumptions += schema.describe()
            work.dense = Dense(2 * len(schema.dense))
            work.assumptions.append("The dense model is assumed to be that of `train dlrm`.")
        if rows and rows < 0.95 * work.tables[0].rows:
            raise BadValueError(f"--rows is {rows:,}, and {path} has {work.tables[0].rows:,} keys")
        if rows:
            work.tables[0], work.rows_are_known = replace(work.tables[0], rows=rows), True
        else:
            work.assumptions.append("Tables are assumed to have only the rows that the data uses.")
    job = layouts.Job(work, target, training, (dtype,) * len(work.tables), *budgets)
    job = replace(job, index_bits=index_bits)
    return placing.place(placing.narrowed(job, min_dtype) if min_dtype else job, choose)


def sweep(
    *,
    seconds: float = 1.0,
    folder: File = ".",
    _report: Callable[[int, int], None] = lambda *_: None,
    **axes: Sequence[Any],
) -> dict[str, Any]:
    """Measure training on this machine. The result is the JSON of `embertier sweep`.

    result = sweep(dim=[16, 64], placement=["host", "disk:10%"])
    """
    from embertier import nn  # noqa: F401  (it names the extra, if torch is missing)

    seconds, machine = real_number(seconds, "seconds", 0, 3600), probing.probe(as_path(folder))
    axes = {n: v if isinstance(v, list | tuple) else [v] for n, v in axes.items() if v is not None}
    chosen = sweeping.shapes(axes, bool(machine.gpu))
    return sweeping.run(machine, chosen, as_path(folder), seconds, _report)
