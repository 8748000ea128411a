"""`plan`, `sweep` and `compress`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embertier.cli import findings, output
from embertier.cli.options import (
    At,
    Dense,
    Encoding,
    Format,
    Gpu,
    Ids,
    Ignore,
    Json,
    Label,
    Lists,
    Ram,
    StorePath,
    Threads,
    option,
)
from embertier.errors import BadValueError

_DATA, _CHOICE, _AXES, _BUDGET = "Workload", "Choice", "Axes", "Budget"
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with plots.")]
Folder = Annotated[Path, Option(metavar="DIR", help="A folder on the disk to measure.")]


def _check(report: Path | None, out: Path | None, *inputs: Path | None) -> None:
    """Before the work, so that none is lost."""
    taken = [own.resolve() for own in inputs if own]
    for path in filter(None, (report, out)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BadValueError(f"cannot write {path}; name a file in a folder that exists")
        if any(map(path.resolve().is_relative_to, taken)):
            raise BadValueError(f"{path} would overwrite another file of this command")
        taken.append(path.resolve())
    if report:
        import embertier.plan.report  # noqa: F401


def _show(command: str, result: dict[str, Any], report: Path | None, as_json: bool) -> None:
    blocks, details = getattr(findings, command)(result)
    lines = (
        own if isinstance(own, str) else "\n".join(["", *output.grid(own[0], own[1:]), ""])
        for own in blocks
    )
    output.show(as_json, result, "\n".join(lines).replace("\n\n\n", "\n\n").strip())
    if report:
        from embertier.plan.report import page

        report.write_text(page(command, result, blocks, details), "utf-8", "backslashreplace")


def plan(
    source: Annotated[
        Path,
        Argument(metavar="TRACE", help="Keys, a click log, or a workload's TOML file or name."),
    ],
    dim: Annotated[int | None, option(_DATA, "Values in a row.", "16 for a log")] = None,
    batch_size: Annotated[
        int | None, option(_DATA, "Samples in a step.", "4096 keys, or 2048 rows")
    ] = None,
    training: Annotated[
        bool | None,
        Option(
            "--train/--serve",
            help="What to plan for.",
            show_default="serve for keys, else train",
            rich_help_panel=_DATA,
        ),
    ] = None,
    table: Annotated[str, option(_DATA, "The name of a trace's table.", "item")] = "item",
    rows: Annotated[int | None, option(_DATA, "Its rows.", "those in the trace")] = None,
    key_type: Annotated[str, option(_DATA, "int or str.", "int")] = "int",
    machine: Annotated[
        Path | None, option(_CHOICE, "A TOML file, or a name such as h100.", "this one")
    ] = None,
    ram: Annotated[
        str | None, option(_CHOICE, "Each host's budget.", "as needed", metavar="SIZE")
    ] = None,
    gpu: Annotated[
        str | None, option(_CHOICE, "Each GPU's budget.", "as needed", metavar="SIZE")
    ] = None,
    dtype: Annotated[str, option(_CHOICE, "How rows are stored.", "float32")] = "float32",
    min_dtype: Annotated[
        str | None, option(_CHOICE, "The least precision, if that keeps rows closer.")
    ] = None,
    choose: Annotated[
        str | None, option(_CHOICE, "gpu, hybrid, host, servers or disk.", "the closest")
    ] = None,
    label: Label = None,
    dense: Dense = None,
    ids: Ids = None,
    lists: Lists = None,
    ignore: Ignore = None,
    file_format: Format = None,
    encoding: Encoding = None,
    folder: Folder = Path(),
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the plan, for --plan.")] = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Predict hit rates, memory and speed, and choose where each table lives."""
    given = dict(locals())
    from embertier.plan import place

    _check(report, out, source, machine)
    for name in ("out", "report", "as_json"):
        del given[name]
    with output.progress("Profiling", "keys") as advance:
        result = place(**given, _report=lambda done: advance(done, None), _tell=output.note)
    if out:
        out.write_text(json.dumps(result["plan"], indent=2) + "\n")
    _show("plan", result, report, as_json)


def sweep(
    batch_size: Annotated[str | None, option(_AXES, "Samples in a step, as 256,1024.")] = None,
    dense_features: Annotated[str | None, option(_AXES, "Dense values in a sample.")] = None,
    sparse_features: Annotated[str | None, option(_AXES, "Tables.")] = None,
    ids_per_sample: Annotated[str | None, option(_AXES, "Ids in a bag.")] = None,
    hash_size: Annotated[str | None, option(_AXES, "Rows in a table.")] = None,
    dim: Annotated[str | None, option(_AXES, "Values in a row.")] = None,
    mlp: Annotated[str | None, option(_AXES, "Width by layers, as 64x2,512x3.")] = None,
    placement: Annotated[str | None, option(_AXES, "As host,disk:10%,gpu,hybrid:10%.")] = None,
    seconds: Annotated[float, Option(help="To time each shape for.")] = 1.0,
    folder: Folder = Path(),
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Measure training speed across model shapes and placements, beside its prediction."""
    given = dict(locals())
    from embertier.plan import sweep, sweeping

    _check(report, None)
    axes = {
        name: [
            int(own) if own.isdecimal() else own
            for own in given[name].lower().replace(",", " ").split()
        ]
        for name in sweeping.AXES
        if given[name]
    }
    with output.progress("Sweeping", "shapes") as advance:
        result = sweep(seconds=seconds, folder=folder, _report=advance, **axes)
    _show("sweep", result, report, as_json)


def compress(
    store: StorePath,
    out: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    evaluation: Annotated[
        Path | None,
        Option("--eval", metavar="FILE", help="A click log, an interaction log or queries."),
    ] = None,
    max_auc_drop: Annotated[float | None, option(_BUDGET, "Of a click model.", 0.001)] = None,
    max_ne_rise: Annotated[float | None, option(_BUDGET, "In its normalised entropy.")] = None,
    max_recall_drop: Annotated[float | None, option(_BUDGET, "Of retrieval.", 0.01)] = None,
    max_row_error: Annotated[float | None, option(_BUDGET, "Of any row, over its length.")] = None,
    k: Annotated[int, Option("-k", help="Of recall@k.", rich_help_panel=_BUDGET)] = 10,
    table: Annotated[
        str | None, option(_BUDGET, "That queries search.", "the one with an index")
    ] = None,
    file_format: Format = None,
    encoding: Encoding = None,
    at: At = None,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Copy a store with the smallest dtypes that an error budget allows, and no training state."""
    given = {name: own for name, own in locals().items() if name not in ("report", "as_json")}
    from embertier.plan import compress

    _check(report, None, store, out, evaluation)
    with output.progress("Judging", "candidates") as advance:
        result = compress(**given, _report=advance, _tell=output.note)
    _show("compress", result, report, as_json)
