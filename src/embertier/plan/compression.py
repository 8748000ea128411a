"""`compress`: a copy of a store in the fewest bytes that an error budget allows."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import embertier
from embertier.api.store import Store
from embertier.api.values import as_path, real_number
from embertier.errors import BadValueError, storage_errors
from embertier.formats.names import CHECKPOINT, CLICK_MODEL
from embertier.formats.text import Hints
from embertier.plan import evaluators
from embertier.plan.evaluators import AUC, ENTROPY, RECALL, Change, Evaluator
from embertier.plan.precision import CONFIDENCE, LEAST_SAMPLES, Dtypes, Search
from embertier.plan.workload import width_of
from embertier.recommender import stored
from embertier.store.files.manifest import COUNTS
from embertier.store.options import MIN_BUDGET_BYTES, Options, whole_number
from embertier.store.upkeep.recoding import Draft

META_KEY, FORMAT, ROW_ERROR = "compression", 1, "row_error"
_FLAGS = {AUC: "max_auc_drop", ENTROPY: "max_ne_rise", RECALL: "max_recall_drop"}
_FLAGS |= {ROW_ERROR: "max_row_error"}
_USUAL = {AUC: 0.001, RECALL: 0.01}
_RECORDED = "budget", "confidence", "errors", "too_small_to_tell"  # in the copy's `meta`
File = str | os.PathLike[str]


def _evaluator(
    source: Store, path: Path, budgets: dict[str, float], table: str | None, k: int, hints: Hints
) -> Evaluator:
    """It adds the usual budget, if there is none."""
    measures = (AUC, ENTROPY) if CLICK_MODEL in source.meta else (RECALL,)
    if wrong := [name for name in budgets if name not in (*measures, ROW_ERROR)]:
        flags = [f"--{_FLAGS[name].replace('_', '-')}" for name in (wrong[0], *measures)]
        raise BadValueError(
            f"{flags[0]} does not suit what {source.path} holds; "
            f"give {', '.join(flags[1:])} or --max-row-error"
        )
    if not budgets.keys() - {ROW_ERROR}:
        budgets[measures[0]] = _USUAL[measures[0]]
    if AUC in measures:
        return evaluators.of_clicks(source, path, hints)
    if stored.META_KEY in source.meta:
        return evaluators.of_users(source, path, k, hints)
    return evaluators.of_queries(source, path, table, k, hints)


def _options(source: Store, draft: Draft, name: str, most: float) -> dict[str, float]:
    """A table's dtypes that keep its rows within an error, each smaller than the last."""
    table = source[name]
    options, width = {table.dtype: 0.0}, width_of(table.dtype, table.dim, False)
    for dtype in ("float16", "bfloat16", "int8", "int4"):
        if (narrower := width_of(dtype, table.dim, False)) < width:
            error = draft.row_error(name, dtype, most)
            if error <= most and math.isfinite(error):
                options[dtype], width = error, narrower
    return options


def _sizes(source: Store, dtypes: Mapping[str, str]) -> dict[str, int]:
    return {n: len(source[n]) * width_of(dtypes[n], source[n].dim, False) for n in dtypes}


def _without_state(source: Store) -> tuple[dict[str, bytes], int]:
    """The files of a checkpoint without its optimizers, and the bytes of all training state."""
    version, files = source._backend.status.version, {}
    if any(name.endswith(CHECKPOINT) for name in version.files):
        from embertier.nn.checkpoint import without_optimizers

        files = without_optimizers(source)
    size = sum(version.files[name].size - len(content) for name, content in files.items())
    for table in version.tables.values():
        for role, column in table.columns.items():
            size += column.count * (column.width - (role != COUNTS) * column.row_width)
    return files, max(size, 0)


def _choose(
    source: Store,
    draft: Draft,
    evaluator: Evaluator | None,
    budgets: dict[str, float],
    opened: Callable[[], Store],
    report: Callable[[int, int], None],
) -> dict[str, Any]:
    before, most = {name: source[name].dtype for name in source}, budgets.get(ROW_ERROR, math.inf)
    sizes, evaluated = _sizes(source, before), evaluator.tables if evaluator else []
    names = sorted(source if ROW_ERROR in budgets else evaluated, key=lambda name: -sizes[name])
    options = {name: _options(source, draft, name, most) for name in names}
    chosen = before | {name: [*options[name]][-1] for name in options if name not in evaluated}
    errors, trials, is_unsure = {}, [], False
    if evaluator:

        def compare(dtypes: Dtypes) -> dict[str, Change]:
            report(len(search.trials), search.most)
            draft.show(chosen | dtypes)
            with opened() as store:
                return evaluator.compare(store)

        limits = {name: limit for name, limit in budgets.items() if name != ROW_ERROR}
        is_tiny = evaluator.samples < LEAST_SAMPLES
        free = {n: [*options[n]][: 1 if is_tiny else None] for n in options if n in evaluated}
        best = (search := Search(free, limits, compare)).run()
        errors, chosen, trials = search.trial(best)["errors"], chosen | best, search.trials
        for trial in trials:
            trial["bytes"] = sum(_sizes(source, chosen | trial["dtypes"]).values())
        is_unsure = is_tiny or any(trial["verdict"] == "too small to tell" for trial in trials)
    after = _sizes(source, chosen)
    tables = {
        name: {
            "rows": len(source[name]),
            "dtype_before": before[name],
            "dtype": chosen[name],
            "bytes_before": sizes[name],
            "bytes_after": after[name],
            ROW_ERROR: options.get(name, {}).get(chosen[name], 0.0),
            "options": options.get(name, {}),
        }
        for name in source
    }
    return {
        "budget": budgets,
        "confidence": CONFIDENCE,
        "errors": errors,
        "too_small_to_tell": is_unsure,
        "bytes_before": sum(sizes.values()),
        "bytes_after": sum(after.values()),
        "tables": tables,
        "candidates": trials,
    }


def compress(
    store: File,
    out: File,
    *,
    evaluation: File | None = None,
    max_auc_drop: float | None = None,
    max_ne_rise: float | None = None,
    max_recall_drop: float | None = None,
    max_row_error: float | None = None,
    k: int = 10,
    table: str | None = None,
    at: str | None = None,
    ram: int | str | None = None,
    gpu: int | str | None = None,
    threads: int | None = None,
    file_format: str | None = None,
    encoding: str | None = None,
    _report: Callable[[int, int], None] = lambda *_: None,
    _tell: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Write a new store at `out`, whole or not at all. The result is the command's JSON.

    result = compress("ctr", "small", evaluation="held-out.tsv", max_auc_drop=0.001)
    """
    given, target = dict(locals()), as_path(out).resolve()
    budgets = {n: real_number(given[f], f, 0, 1) for n, f in _FLAGS.items() if given[f] is not None}
    if not (evaluation or budgets.keys() == {ROW_ERROR}):
        raise BadValueError("give data to judge by, with --eval; or only --max-row-error")
    if table and not evaluation:
        raise BadValueError("--table names the index that the queries of --eval search")
    if target.is_relative_to(as_path(store).resolve()):
        raise BadValueError(f"{out} is inside the store; put the copy somewhere else")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise BadValueError(f"{out} exists, and would be lost; use a new or empty folder")
    if target.is_mount():
        raise BadValueError(f"{out} is a mount point; use a new folder inside it")
    whole, options = Options(ram, gpu, None, None, None, threads), dict[str, Any](threads=threads)
    for name, size in (("ram", whole.ram_bytes), ("gpu", whole.gpu_bytes)):  # two stores are open
        options[name] = max(size // 2, MIN_BUDGET_BYTES) if size else None
    k, hints = whole_number(k, "k", 1, 1 << 14), Hints.given(file_format, encoding, _tell)
    with embertier.open(store, readonly=True, at=at, **options) as source, storage_errors(target):
        evaluator = None
        if evaluation:
            evaluator = _evaluator(source, as_path(evaluation), budgets, table, k, hints)
        files, state_bytes = _without_state(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".compressing-", dir=target.parent) as scratch:
            path = Path(scratch) / "store"
            with closing(source._backend.records.draft(path, files)) as draft:
                opened = partial(embertier.open, path, readonly=True, **options)
                result = _choose(source, draft, evaluator, budgets, opened, _report)
                tables = result["tables"]
                draft.show({name: tables[name]["dtype"] for name in tables})
            record = {name: result[name] for name in _RECORDED}
            record |= {"format": FORMAT, "source_version": source.version}
            record[ROW_ERROR] = {name: tables[name][ROW_ERROR] for name in tables}
            with embertier.open(path, **options) as copy:
                for name in filter(copy._backend.indexes.metric, copy):
                    copy.index(name)  # which builds it anew
                copy.commit({**copy.meta, META_KEY: record})
            if target.exists():
                shutil.copymode(target, path)
            path.rename(target)
            Options.storage.sync(target.parent)
    auc = result["errors"].get(AUC, {})
    result |= {"auc_before": auc.get("before"), "auc_after": auc.get("after")}
    return result | {"state_bytes": state_bytes}
