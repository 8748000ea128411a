"""`train two-tower` and `recommend`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from embertier.api.keys import as_keys
from embertier.cli import options, output, ranks
from embertier.cli.options import hints, option, reader
from embertier.cli.reads import integer_key
from embertier.cli.streams import KafkaConfig, Publish, publishing
from embertier.cli.train import stopping_cleanly
from embertier.errors import BadValueError
from embertier.kernels.layout import Array

if TYPE_CHECKING:
    from embertier.formats.text import Hints

_COLUMNS, _MODEL, _RUN = "Columns", "Model", "Run"


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def _attributes(
    path: Path, id_column: str | None, items: Array, reading: "Hints", names: str, lists: list[str]
) -> dict[str, Any]:
    from embertier.formats.items import read_items
    from embertier.models.retrieval import key_type
    from embertier.search.attributes import check_types

    header, listed = _names(names), _names(",".join(lists))
    reading = replace(reading, format=None)  # which is the log's
    columns, name = read_items(path, key_type(items), id_column, reading, header, listed)
    known, given = (as_keys(keys, "str")[0] for keys in (items, columns["key"]))
    if not header and key_type(items) == "str" and name in items and name not in columns["key"]:
        raise BadValueError(
            f"{path} begins with the item {name!r}, so it has no header; name its columns with "
            "--items-columns"
        )
    if not (matched := np.isin(known, given).sum()):
        raise BadValueError(
            f"no id in the column {name!r} of {path} is in the log; see --items-key"
        )
    kinds = check_types({name: column for name, column in columns.items() if name != "key"})
    output.note(f"By {name!r}, {matched:,} of the items have the attributes {kinds}.")
    return columns


def two_tower(
    data: Annotated[
        list[Path], Argument(metavar="DATA...", help="Interaction logs, or folders of them.")
    ],
    path: options.NewStore,
    items: Annotated[Path | None, Option(help="Items' attributes: CSV, Parquet or JSON.")] = None,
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
        int | None, option(_MODEL, "Recent items that make a user.", 20, min=1, max=4096)
    ] = None,
    epochs: Annotated[int | None, option(_RUN, "Passes over the data.", 6, min=1)] = None,
    batch_size: Annotated[
        int | None, option(_RUN, "Pairs in a step.", "32 to 1024, by the data", min=2, max=16_384)
    ] = None,
    lr: Annotated[float | None, option(_RUN, "Of row-wise Adagrad.", 0.05, min=0)] = None,
    seed: Annotated[int | None, option(_RUN, "Of rows and shuffling.", 0)] = None,
    checkpoint_every: options.CheckpointEvery = None,
    timeout: ranks.Timeout = None,
    publish: Publish = None,
    kafka_config: KafkaConfig = None,
    plan: options.PlanFile = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Train a retrieval model, build its index, and test it on each user's last item."""
    given = dict(locals())
    from embertier.formats.interactions import Columns, read_interactions
    from embertier.formats.tabular import files_in
    from embertier.models.retrieval import Run
    from embertier.models.two_tower import Settings

    settings = {f.name: given[f.name] for f in fields(Settings) if given.get(f.name) is not None}
    if not items and (items_columns or lists):
        raise BadValueError("--items-columns and --lists describe the file of --items")
    reading = hints(file_format, encoding)
    log = read_interactions(files_in(data), Columns(user, item, time), reading)
    sizes = {"users": len(log.users), "items": len(log.items), "interactions": len(log.taken)}
    output.note(log.description, ", ".join(f"{n:,} {name}" for name, n in sizes.items()))
    attributes = None
    if items:
        names = items_columns or ""
        attributes = _attributes(items, items_key, log.items, reading, names, lists or [])
    with (
        ranks.training_store(path, ram, gpu, threads, plan, timeout=timeout) as store,
        publishing(store, publish, kafka_config),
    ):
        run = Run(store, log, settings, epochs, resume)
        with stopping_cleanly(run), output.progress("Training", "pairs") as advance:
            for loss in run.train(checkpoint_every, advance):
                output.note(f"Epoch {run.position.epoch}: training loss {loss:.4f}")
        if run.position.epoch < run.position.epochs:
            output.note("Stopped and saved. Go on with --resume.")
            raise typer.Exit(130)
        result = run.test(run.finish(attributes)) | sizes | {"version": store.version}
    output.show(as_json, result, *result_lines(result))


def result_lines(result: dict[str, Any]) -> list[str]:
    return [
        f"On the last items of {result['tested_users']:,} users, ranking exactly: "
        f"HR@10 {result['hit_rate_at_10']:.4f}, NDCG@10 {result['ndcg_at_10']:.4f}.",
        f"HR@10 is {result['search_hit_rate_at_10']:.4f} with a search at recall 0.95, and "
        f"{result['int8_hit_rate_at_10']:.4f} by int8 scores alone.",
    ]


def _shown(value: Any) -> str:
    parts = value if isinstance(value, list) else [] if value is None else [value]
    text = "|".join(map(str, parts))
    return "".join(letter if letter.isprintable() else " " for letter in text)


def recommend(
    path: options.StorePath,
    user: Annotated[str, Option(metavar="ID", help="As the log has it.")],
    k: Annotated[int, Option("-k", min=1, help="How many items.")] = 10,
    where: Annotated[
        str | None, Option(metavar="FILTER", help="As in \"genres = 'Western'\".")
    ] = None,
    recall: Annotated[float, Option(help="1 is exact.")] = 0.95,
    at: options.At = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Print the best items that a user has not seen, with their attributes."""
    from embertier.formats import seen

    with reader(path, ram, gpu, threads, at) as store:
        model, index = seen.Seen(store), store.index(seen.ITEMS)
        is_text = store[seen.USERS].key_type == "str"
        vector, known = model.queries([user if is_text else integer_key(user)])
        k = min(k, len(index.table) + 1)
        hits = index.search(vector, k, recall, where=where, exclude=known)
        columns = hits.to_arrow().drop_columns("query").to_pydict()
    keys, scores = columns.pop("key"), columns.pop("score")
    rows = zip(keys, (f"{score:.4f}" for score in scores), *columns.values(), strict=True)
    header = list(map(_shown, ["key", "score", *columns]))
    lines = output.grid(header, [list(map(_shown, row)) for row in rows], align=str.ljust)
    output.show(as_json, {"keys": keys, "scores": scores, "attributes": columns}, *lines)
    if not keys and not as_json:
        output.note("No unseen item passes the filter." if where else "No item is unseen.")
