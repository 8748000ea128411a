"""`plan`, `sweep` and `compress`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embertier.cli import findings, options, output
from embertier.cli.options import named, option
from embertier.errors import BadValueError

_DATA, _CHOICE, _AXES, _BUDGET = "Workload", "Choice", "Axes", "Budget"
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with plots.")]
Folder = Annotated[Path, Option(metavar="DIR", help="A folder on the disk to measure.")]


def _check(report: Path | None, out: Path | None, *inputs: Path | None) -> None:
    """Before the work, so that none is lost."""
    taken = [path.resolve() for path in inputs if path]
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
    lines = []
    for block in blocks:
        lines += [block] if isinstance(block, str) else ["", *output.grid(block[0], block[1:]), ""]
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
        named(
            "--train/--serve", _DATA, "What to plan for.", show_default="serve for keys, else train"
        ),
    ] = None,
    table: Annotated[str, option(_DATA, "The name of a trace's table.", "item")] = "item",
    rows: Annotated[int | None, option(_DATA, "Its rows.", "those in the trace")] = None,
    key_type: Annotated[str, option(_DATA, "int or str.", "int")] = "int",
    index_bits: Annotated[
        int | None, option(_DATA, "8 or 1, if it has a search index.", "no index")
    ] = None,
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
        str | None, option(_CHOICE, "The least precision, if that spares a slower tier.")
    ] = None,
    choose: Annotated[
        str | None,
        option(_CHOICE, "gpu, hybrid, host, servers or disk.", "the least hardware that fits"),
    ] = None,
    label: options.Label = None,
    dense: options.Dense = None,
    ids: options.Ids = None,
    lists: options.Lists = None,
    ignore: options.Ignore = None,
    file_format: options.Format = None,
    encoding: options.Encoding = None,
    folder: Folder = Path(),
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the plan, for --plan.")] = None,
    report: Report = None,
    as_json: options.Json = False,
) -> None:
    """Predict hit rates, memory and speed, and choose where each table lives."""
    given = {n: value for n, value in locals().items() if n not in ("out", "report", "as_json")}
    from embertier.plan import place

    _check(report, out, source, machine)
    with output.progress("Profiling", "keys", least=1) as advance:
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
    as_json: options.Json = False,
) -> None:
    """Measure training speed across model shapes and placements, beside its prediction."""
    given = dict(locals())
    from embertier.plan import sweep, sweeping

    _check(report, None)
    words = {n: given[n].lower().replace(",", " ").split() for n in sweeping.AXES if given[n]}
    axes = {n: [int(word) if word.isdecimal() else word for word in words[n]] for n in words}
    with output.progress("Sweeping", "shapes") as advance:
        result = sweep(seconds=seconds, folder=folder, _report=advance, **axes)
    _show("sweep", result, report, as_json)


def compress(
    store: options.StorePath,
    out: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    evaluation: Annotated[
        Path | None,
        Option("--eval", metavar="FILE", help="A click log, an interaction log or queries."),
    ] = None,
    max_auc_drop: Annotated[float | None, option(_BUDGET, "Of a click model.", 0.001)] = None,
    max_ne_rise: Annotated[float | None, option(_BUDGET, "In its normalised entropy.")] = None,
    max_recall_drop: Annotated[float | None, option(_BUDGET, "Of retrieval.", 0.01)] = None,
    max_row_error: Annotated[float | None, option(_BUDGET, "Of any row, over its length.")] = None,
    k: Annotated[int, named("-k", _BUDGET, "Of recall@k.")] = 10,
    table: Annotated[
        str | None, option(_BUDGET, "That queries search.", "the one with an index")
    ] = None,
    file_format: options.Format = None,
    encoding: options.Encoding = None,
    at: options.At = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    report: Report = None,
    as_json: options.Json = False,
) -> None:
    """Copy a store with the smallest dtypes that an error budget allows, and no training state."""
    given = {name: value for name, value in locals().items() if name not in ("report", "as_json")}
    from embertier.plan import compress

    _check(report, None, store, out, evaluation)
    with output.progress("Judging", "candidates") as advance:
        result = compress(**given, _report=advance, _tell=output.note)
    _show("compress", result, report, as_json)
