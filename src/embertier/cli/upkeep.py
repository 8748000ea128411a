"""Commands that describe, check, tidy, keep and copy a store."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embertier.api.store import Store
from embertier.api.values import check_name
from embertier.cli import output
from embertier.cli.options import At, Gpu, Json, Ram, StorePath, Threads, reader, writer
from embertier.store.files.shards import DATA

TagName = Annotated[str, Argument(metavar="NAME", help="The tag.")]


def _describe(store: Store) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "rows": stats["rows"],
            **{f: getattr(store[name], f) for f in ("dim", "dtype", "key_type", "default")},
            "bytes": stats["bytes"]["disk"],
            "segments": stats["segments"],
        }
        for name, stats in store.stats().items()
    }


def _folder_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path / DATA).iterdir())


def _check_tag(path: Path, name: str, must_exist: bool) -> None:
    """Before a writer opens the store, which joins the shards of a sharded one."""
    check_name(name, "tag")
    if must_exist:
        reader(path, "1MiB", None, 1, at=name).close()


def info(
    path: StorePath,
    at: At = None,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Describe a store: its version, tables and tags."""
    with reader(path, ram, gpu, threads, at) as store:
        tables, tags, meta = _describe(store), store.tags, store.meta
        rows = [
            (n, f"{t['rows']:,}", str(t["dim"]), t["dtype"], t["key_type"], output.size(t["bytes"]))
            for n, t in tables.items()
        ]
        output.show(
            as_json,
            {"version": store.version, "tables": tables, "tags": tags, "meta": meta},
            f"{path}: version {store.version}",
            *output.grid(("table", "rows", "dim", "dtype", "keys", "on disk"), rows),
            *(f"tag {name!r}: version {version}" for name, version in tags.items()),
            *([f"meta: {meta}"] if meta else []),
        )


def verify(
    path: StorePath,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Check every checksum, of the last commit and of all tags."""
    with reader(path, ram, gpu, threads) as store:
        store.verify()
        summary = f"Version {store.version} and its {len(store.tags)} tags pass every checksum."
        output.show(as_json, {"ok": True, "version": store.version}, summary)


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


def snapshot(
    path: StorePath,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder, or an earlier snapshot.")],
    at: At = None,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
    copy: Annotated[
        bool, Option("--copy", help="For a backup: share no file with the store, as links do.")
    ] = False,
) -> None:
    """Keep the last commit as a store of its own. Run again, it adds only what is new."""
    with reader(path, ram, gpu, threads, at) as store:
        store.snapshot(out, copy=copy)
        output.show(as_json, {"version": store.version}, f"{out} has version {store.version}.")
