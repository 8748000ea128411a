"""Commands that describe, check, tidy and keep a store."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embertier.api.values import as_path, check_name
from embertier.cli import output
from embertier.cli.options import At, Gpu, Json, Ram, StoreOrUrl, StorePath, Threads, reader, writer
from embertier.store.files.manifest import TableState
from embertier.store.files.segment import layout_of
from embertier.store.files.shards import DATA
from embertier.store.system.locations import is_bucket

TagName = Annotated[str, Argument(metavar="NAME", help="The tag.")]


def _describe(table: TableState) -> dict[str, Any]:
    rows = table.rows
    segments = [s for column in table.columns.values() for run in column.runs for s in run]
    size = sum(layout_of(s).size for s in segments) + sum(b.size for b in rows.files.values())
    form = {"dim": rows.dim, "dtype": rows.dtype, "key_type": table.key_type}
    return {
        "rows": rows.count,
        **form,
        "default": rows.default,
        "bytes": size,
        "segments": len(segments),
    }


def _folder_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path / DATA).iterdir())


def _check_tag(path: Path, name: str, must_exist: bool) -> None:
    """Before a writer opens the store, which joins the shards of a sharded one."""
    check_name(name, "tag")
    if must_exist:
        reader(path, "1MiB", None, 1, at=name).close()


def info(
    path: StoreOrUrl,
    at: At = None,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Describe a store: its version, tables and tags."""
    more = {}
    if is_bucket(path):
        from embertier.store.bucket import contents
        from embertier.store.bucket.client import Bucket

        found = contents.newest(Bucket(path))
        manifest, version = found.manifest, found.version(at)
        sent_at = datetime.fromtimestamp(found.notes.sent_at, UTC)
        more = {"sent_at": sent_at.isoformat(timespec="seconds")}
    else:
        with reader(as_path(path), ram, gpu, threads, at) as store:
            manifest, version = store._backend.status.manifest, store._backend.status.version
    tables = {name: _describe(table) for name, table in version.tables.items()}
    tags, meta = {name: tag.version for name, tag in manifest.tags.items()}, version.meta
    rows = [
        (n, f"{t['rows']:,}", str(t["dim"]), t["dtype"], t["key_type"], output.size(t["bytes"]))
        for n, t in tables.items()
    ]
    output.show(
        as_json,
        {"version": version.number, "tables": tables, "tags": tags, "meta": meta, **more},
        f"{path}: version {version.number}" + "".join(f", sent at {at}" for at in more.values()),
        *output.grid(("table", "rows", "dim", "dtype", "keys", "on disk"), rows),
        *(f"tag {name!r}: version {number}" for name, number in tags.items()),
        *([f"meta: {meta}"] if meta else []),
    )


def verify(
    path: StoreOrUrl,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Check every checksum, of the last commit and of all tags."""
    if is_bucket(path):
        from embertier.store.bucket import fetching

        with output.transfer("Checking") as progress:
            manifest = fetching.verify(path, progress)
        version, tags = manifest.head.number, len(manifest.tags)
    else:
        with reader(as_path(path), ram, gpu, threads) as store:
            store.verify()
            version, tags = store.version, len(store.tags)
    summary = f"Version {version} and its {tags} tag{'s' * (tags != 1)} pass every checksum."
    output.show(as_json, {"ok": True, "version": version}, summary)


def compact(
    path: StorePath,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Reclaim the space of deleted and overwritten rows, except what tags keep."""
    with writer(path, ram, gpu, threads) as store:
        before = _folder_bytes(store.path)
        store.compact()
        after = _folder_bytes(store.path)
    summary = f"Compacted from {output.size(before)} to {output.size(after)}."
    output.show(as_json, {"bytes_before": before, "bytes_after": after}, summary)


def tag(
    path: StorePath,
    name: TagName,
    delete: Annotated[bool, Option("--delete", help="Remove the tag instead.")] = False,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Keep the last commit under a name."""
    _check_tag(path, name, must_exist=delete)
    with writer(path, ram, gpu, threads) as store:
        (store.untag if delete else store.tag)(name)
        summary = f"Removed {name!r}." if delete else f"{name!r} keeps version {store.version}."
        output.show(as_json, {"version": store.version, "tags": store.tags}, summary)


def restore(
    path: StorePath,
    name: TagName,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Commit a new version with the content of a tag."""
    _check_tag(path, name, must_exist=True)
    with writer(path, ram, gpu, threads) as store:
        version = store.restore(name)
    output.show(as_json, {"version": version}, f"Version {version} has the content of {name!r}.")
