"""`recommend` and `similar`."""

import csv
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from embertier.api.store import Store
from embertier.cli import options, output
from embertier.cli.options import reader
from embertier.cli.reads import typed_keys
from embertier.errors import BadValueError

if TYPE_CHECKING:
    from embertier.api.index import Hits

K = Annotated[int, Option("-k", min=1, help="How many items.")]
Where = Annotated[str | None, Option(metavar="FILTER", help="As in \"genres = 'Western'\".")]
Recall = Annotated[float, Option(help="1 is exact.")]
_BATCH_VALUES = 1 << 18  # seen items and hits


def _shown(value: Any) -> str:
    parts = value if isinstance(value, list) else [] if value is None else [value]
    text = "|".join(map(str, parts))
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _show(hits: "Hits", as_json: bool, when_empty: str, **more: Any) -> None:
    columns = hits.to_arrow().drop_columns("query").to_pydict()
    keys, scores = columns.pop("key"), columns.pop("score")
    rows = zip(keys, (f"{score:.4f}" for score in scores), *columns.values(), strict=True)
    header = list(map(_shown, ["key", "score", *columns]))
    lines = output.grid(header, [list(map(_shown, row)) for row in rows], align=str.ljust)
    output.show(as_json, {"keys": keys, "scores": scores, "attributes": columns, **more}, *lines)
    if not keys and not as_json:
        output.note(when_empty)


def _for_all(store: Store, out: Path, k: int, **asked: Any) -> dict[str, int]:
    import pyarrow as pa

    from embertier.formats.results import writing
    from embertier.recommender.histories import cuts_for
    from embertier.recommender.stored import ITEMS, USERS, Recommender
    from embertier.store.tiers.pieces import spans

    model, users, index = Recommender(store), store[USERS], store.index(ITEMS)
    kinds = [pa.string() if t.key_type == "str" else pa.int64() for t in (users, index.table)]
    schema = pa.schema(zip(("user", "key", "score"), (*kinds, pa.float32()), strict=True))
    keys, rows, k = np.sort(users.keys()), 0, min(k, len(index.table) + 1)
    # With repeats, the row of each seen item is read too.
    sizes = model.seen.lengths(keys) * (4 if asked["include_seen"] else 1) + k + users.dim
    with writing(out, schema, store.path) as write, output.progress("Recommending", "users") as bar:
        for first, last in spans(cuts_for(sizes), _BATCH_VALUES):
            batch = keys[first:last]
            hits = model.tower.search(index, users.lookup(batch), model.seen.of(batch), k, **asked)
            found = hits.to_arrow([])
            owners = pa.array(users.ids(batch), kinds[0]).take(found["query"])
            write([owners, found["key"], found["score"]])
            rows += len(found)
            bar(last, len(keys))
    return {"users": len(keys), "rows": rows}


def recommend(
    path: options.StorePath,
    user: Annotated[str | None, Option(metavar="ID", help="As the log has it.")] = None,
    history: Annotated[
        str | None,
        Option(metavar="A,B,C", help="Items, oldest first: a visitor's, or a user's newest."),
    ] = None,
    all_users: Annotated[bool, Option("--all-users", help="Every user's list, to --out.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="Parquet, CSV or TSV.")] = None,
    include_seen: Annotated[bool, Option("--include-seen", help="Allow repeats.")] = False,
    or_popular: Annotated[
        bool, Option("--or-popular", help="Give someone unknown the popular items.")
    ] = False,
    k: K = 10,
    where: Where = None,
    recall: Recall = 0.95,
    at: options.At = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Print the best items for a user or a history, or write those of all users to a file."""
    from embertier.recommender.histories import Histories
    from embertier.recommender.logs import keys_for
    from embertier.recommender.stored import ITEMS, USERS, Recommender

    if all_users != bool(out):
        raise BadValueError("--all-users and --out go together")
    if all_users == (user is not None or history is not None):
        raise BadValueError("give --user, --history or both; or else --all-users with --out")
    asked: dict[str, Any] = {"recall": recall, "include_seen": include_seen, "where": where}
    with reader(path, ram, gpu, threads, at) as store:
        if out:
            result = _for_all(store, out, k, **asked)
            summary = f"Wrote {result['rows']:,} rows for {result['users']:,} users to {out}."
            output.show(as_json, result, summary)
            return
        model, index, given = Recommender(store), store.index(ITEMS), None
        if history is not None:
            cells = next(csv.reader([" ".join(history.splitlines())], skipinitialspace=True), [])
            ids = [cell.strip() for cell in cells if cell.strip()]
            keys = keys_for(ids, index.table.key_type)
            given = Histories.plain(keys, np.array([0, len(keys)]))
            if len(unknown := np.flatnonzero(~index.table.find(keys)[1])):
                output.note(
                    f"The log lacks {len(unknown):,} of these, such as {ids[unknown[0]]!r:.60}."
                )
        users: Any = None
        if user is not None:
            may_be_unknown, table = or_popular or history is not None, store[USERS]
            users = (
                keys_for([user], table.key_type) if may_be_unknown else typed_keys(table, [user])
            )
        vector, past, (is_stranger,) = model.askers(users, given, or_popular, "pass --or-popular")
        if is_stranger:
            output.note("The model does not know who this is, so these are the popular items.")
        hits = model.tower.search(index, vector, past, min(k, len(index.table) + 1), **asked)
        nothing = (
            "No item passes the filter." if include_seen else "No unseen item passes the filter."
        )
        _show(hits, as_json, nothing if where else "No item is unseen.", popular=bool(is_stranger))


def similar(
    path: options.StorePath,
    item: Annotated[str, Argument(metavar="ITEM", help="Its id.")],
    table: Annotated[str, Option(help="Any table with an index.")] = "item",
    k: K = 10,
    where: Where = None,
    recall: Recall = 0.95,
    at: options.At = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Print the items that are most like one item, with their attributes."""
    with reader(path, ram, gpu, threads, at) as store:
        index = store.index(table)
        k = min(k, len(index.table) + 1)
        hits = index.similar(typed_keys(index.table, [item]), k, recall, where=where)
        _show(
            hits,
            as_json,
            "No other item passes the filter." if where else "There is no other item.",
        )
