"""`train two-tower`."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import typer
from typer import Argument, Option

from embertier.api.keys import as_keys
from embertier.cli import options, output, ranks
from embertier.cli.options import hints, option, reader
from embertier.cli.snapshots import SnapshotUrl, fetch_checkpoint, sending
from embertier.cli.streams import KafkaConfig, Publish, publishing
from embertier.cli.train import stopping_cleanly
from embertier.errors import BadValueError
from embertier.kernels.layout import Array
from embertier.store.options import default_ram_bytes, parse_budget

if TYPE_CHECKING:
    from embertier.formats.text import Hints

_COLUMNS, _MODEL, _RUN = "Columns", "Model", "Run"
_MEASURES = {"hit_rate_at_10": "HR@10", "ndcg_at_10": "NDCG@10", "precision_at_10": "precision@10"}


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def _attributes(
    path: Path, flags: dict[str, Any], key_type: str, known: Array, types: Any, reading: "Hints"
) -> dict[str, Any]:
    """`known` has the keys of the items that have rows, or will; `types` any stored attributes'."""
    from embertier.formats.items import read_items
    from embertier.search.attributes import check_types

    header, listed = _names(flags["items_columns"]), _names(",".join(flags["lists"] or ()))
    reading = replace(reading, format=None)  # which is the log's
    columns, name = read_items(path, key_type, flags["items_key"], reading, header, listed, types)
    is_item = key_type == "str" and as_keys([name], "str").flat[0] in known
    if not header and is_item and name not in columns["key"]:
        raise BadValueError(
            f"{path} begins with the item {name!r}, so it has no header; name its columns with "
            "--items-columns"
        )
    given = as_keys(columns["key"], key_type).flat
    if not (matched := int(np.isin(given, known).sum())):
        raise BadValueError(
            f"no id in the column {name!r} of {path} is in the log; see --items-key"
        )
    kinds = check_types({name: column for name, column in columns.items() if name != "key"})
    output.note(f"By {name!r}, {matched:,} of the items have the attributes {kinds}.")
    if matched < len(given):
        output.note(
            f"{len(given) - matched:,} items of {path} are left out of recommendations, since no "
            "user has taken them yet."
        )
    return columns


class _Stored(NamedTuple):
    """What the files of an update must fit."""

    columns: Sequence[str | None] = None, None, None
    key_types: Sequence[str | None] = None, None
    items: Array = np.empty(0, np.int64)
    attribute_types: dict[str, Any] | None = None


def _stored(path: Path, with_items: bool) -> _Stored:
    from embertier.recommender.stored import ITEMS, TRAIN_ANEW, USERS, finished_run

    with reader(path, "16MiB", None, 1) as store:
        if (run := finished_run(store))["format"] == 1:
            raise BadValueError(
                f"{path} has a model of format 1, which has no --update; {TRAIN_ANEW}"
            )
        if "compression" in store.meta:
            raise BadValueError(f"{path} is compressed; update its source, and compress that again")
        stored = _Stored(run["columns"], [store[USERS].key_type, store[ITEMS].key_type])
        if not with_items:
            return stored
        types = store._backend.indexes.attributes(ITEMS).types
        return stored._replace(items=store[ITEMS].keys(), attribute_types=types)


def _texts_only(key_types: Sequence[str | None]) -> list[str | None]:
    """Ids for integer keys are read as they are written, so that a word among them shows."""
    return [kind if kind == "str" else None for kind in key_types]


def _check_integers(ids: Array, role: str) -> None:
    if ids.dtype == object:
        odd = next((text for text in ids if not re.fullmatch("0|-?[1-9][0-9]*", text)), ids[0])
        raise BadValueError(
            f"the model's {role} are integers, and {odd!r:.40} is not written as one; leave out "
            "such rows, or train anew on all the events, which makes the ids strings"
        )


def two_tower(
    data: Annotated[
        list[Path], Argument(metavar="DATA...", help="Interaction logs, or folders of them.")
    ],
    path: options.NewStore,
    items: Annotated[Path | None, Option(help="Items' attributes: CSV, Parquet or JSON.")] = None,
    evaluate: Annotated[
        Path | None, Option("--eval", metavar="FILE", help="Later events to score the model on.")
    ] = None,
    update: Annotated[
        bool, Option("--update", help="Add these later events to the store's model.")
    ] = False,
    resume: options.Resume = False,
    user: Annotated[str | None, option(_COLUMNS, "The column of users.")] = None,
    item: Annotated[str | None, option(_COLUMNS, "The column of items.")] = None,
    time: Annotated[str | None, option(_COLUMNS, "The column of times.")] = None,
    items_key: Annotated[str | None, option(_COLUMNS, "The column of ids in --items.")] = None,
    items_columns: Annotated[
        str | None, option(_COLUMNS, "Names for --items with no header, as id,title.")
    ] = None,
    lists: Annotated[options.Names, option(_COLUMNS, "Columns of --items that hold lists.")] = None,
    file_format: options.Format = None,
    encoding: options.Encoding = None,
    dim: Annotated[int | None, option(_MODEL, "Values in a row.", 64)] = None,
    history: Annotated[
        int | None, option(_MODEL, "Recent items that make a user.", 256, min=1, max=4096)
    ] = None,
    epochs: Annotated[
        int | None, option(_RUN, "Passes over the data.", "2 to 12, by the data", min=1)
    ] = None,
    batch_size: Annotated[
        int | None, option(_RUN, "Pairs in a step.", "32 to 1024, by the data", min=2, max=16_384)
    ] = None,
    lr: Annotated[float | None, option(_RUN, "Of row-wise Adagrad.", 0.05, min=0)] = None,
    seed: Annotated[int | None, option(_RUN, "Of rows and shuffling.", 0)] = None,
    checkpoint_every: options.CheckpointEvery = None,
    snapshot: SnapshotUrl = None,
    timeout: ranks.Timeout = None,
    publish: Publish = None,
    kafka_config: KafkaConfig = None,
    plan: options.PlanFile = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Train a retrieval model or update it, build its index, and score it beside baselines."""
    flags = dict(locals())
    from embertier.formats.interactions import Columns, read_interactions
    from embertier.formats.spools import Scratch
    from embertier.formats.tabular import files_in
    from embertier.models.retrieval_runs import Run, Update
    from embertier.models.two_tower import Settings
    from embertier.recommender.logs import key_type, keys_for

    settings = {f.name: flags[f.name] for f in fields(Settings) if flags.get(f.name) is not None}
    if not items and (items_columns or lists):
        raise BadValueError("--items-columns and --lists describe the file of --items")
    if update and (resume or checkpoint_every):
        raise BadValueError(
            "--update makes one commit, so it has no --resume or --checkpoint-every"
        )
    reading, columns = hints(file_format, encoding), Columns(user, item, time)
    scratch = Scratch.beside(path, parse_budget(ram, "ram") if ram else default_ram_bytes())
    fetch_checkpoint(snapshot, path, resume or update, timeout)
    stored = _stored(path, bool(items)) if update else _Stored()
    columns = Columns(*(given or old for given, old in zip(columns, stored.columns, strict=True)))
    later_files = files_in([evaluate]) if evaluate else []
    log = read_interactions(
        files_in(data), columns, reading, scratch, _texts_only(stored.key_types)
    )
    rows, later, attributes = log.rows, None, None
    sizes = {"users": len(rows.users), "items": len(rows.items), "interactions": len(rows.taken)}
    output.note(log.description, ", ".join(f"{n:,} {name}" for name, n in sizes.items()))
    for role, kind in zip(("users", "items"), stored.key_types, strict=True):
        if kind == "int":
            _check_integers(getattr(rows, role), role)
    key_types = key_type(rows.users), key_type(rows.items)
    if evaluate:
        later = read_interactions(later_files, columns, reading, scratch, _texts_only(key_types))
        asked = keys_for(later.rows.users, key_types[0])
        if not update and not np.isin(asked, keys_for(rows.users)).any():
            raise BadValueError(f"no user of {evaluate} is in the log, so it can score nothing")
    if items:
        known = np.append(stored.items, keys_for(rows.items))
        attributes = _attributes(items, flags, key_types[1], known, stored.attribute_types, reading)
    with (
        ranks.training_store(path, ram, gpu, threads, plan, timeout=timeout) as store,
        publishing(store, publish, kafka_config),
        sending(store, snapshot),
    ):
        given = store, log, settings, epochs
        more = attributes, bool(later)
        run = Update(*given, *more) if update else Run(*given, resume, *more)
        with stopping_cleanly(run), output.progress("Training", "pairs") as advance:
            for loss in run.train(checkpoint_every, advance):
                output.note(f"Epoch {run.position.epoch}: training loss {loss:.4f}")
        if run.position.epoch < run.position.epochs:
            output.note(
                "Stopped. The model is as it was."
                if update
                else "Stopped and saved. Go on with --resume."
            )
            raise typer.Exit(130)
        result: dict[str, Any] = run.finish(later) | sizes | {"version": store.version}
    tested = "later events" if later else "new events" if update else "last items"
    result["warnings"] = _losses(result, "precision_at_10" if later or update else "hit_rate_at_10")
    lines = _result_lines(result, tested)
    if update:
        scored = "" if later or not result["tested_users"] else " The scores are from before it."
        lines.append(f"The update is version {result['version']}.{scored}")
    output.show(as_json, result, *lines)
    for warning in result["warnings"]:
        output.note(f"Warning: {warning}")


def _losses(result: dict[str, Any], measure: str) -> list[str]:
    contests = [
        ("on unseen items", result, "the popular items", result["popularity"]),
        ("with repeats", result["with_repeats"], "each user's most bought", result["most_bought"]),
    ]
    return [
        f"{where}, the model loses to {peer}: its {_MEASURES[measure]} is {ours[measure]:.4f}, "
        f"against {theirs[measure]:.4f}."
        for where, ours, peer, theirs in contests
        if theirs and ours[measure] < theirs[measure]
    ]


def _result_lines(result: dict[str, Any], tested: str) -> list[str]:
    if not result["tested_users"]:
        return ["There is no score, since the model knew none of those users."]
    lists = {
        "The model, unseen items": result,
        "The popular items, unseen": result["popularity"],
        "The model, with repeats": result["with_repeats"],
        "Each user's most bought": result["most_bought"],
    }
    rows = [[name, *(f"{of[m]:.4f}" for m in _MEASURES)] for name, of in lists.items() if of]
    return [
        f"On the {tested} of {result['tested_users']:,} users, ranking exactly:",
        *output.grid(["", *_MEASURES.values()], rows),
        f"HR@10 is {result['search_hit_rate_at_10']:.4f} with a search at recall 0.95, and "
        f"{result['int8_hit_rate_at_10']:.4f} by int8 scores alone.",
    ]
