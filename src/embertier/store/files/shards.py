"""What a store's folder may hold, and how the versions of shards in it add up to one.

Each shard is a store. All prepare a change, and publish it once all have. So a change counts as
soon as one shard has published it, and any other then has it at least prepared.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from embertier.errors import BadValueError, CorruptionError, damaged, storage_errors
from embertier.store.files import manifest as manifests
from embertier.store.files.listings import Blob, PageReader
from embertier.store.files.manifest import EVERYWHERE, ColumnState, Manifest, Shard, Version
from embertier.store.files.storage import LOCK, Storage

MANIFEST, PREPARED, DATA, HOT = "MANIFEST", "MANIFEST.next", "data", "HOT"
RECEIPT = "FETCHED"  # in a folder whose version came from a URL
INCOMING = "incoming"  # the files of a fetch that has not ended
DATA_FILE = re.compile(r"[0-9a-f]{32}\.")
_NAME = re.compile(r"shard-\d+-\d+")
DERIVED = ".codes", ".changed"  # a column's files that go by one shard's rows, and can be remade


def name_of(generation: int, number: int) -> str:
    return f"shard-{generation}-{number}"


def folders_in(storage: Storage, root: Path) -> list[Path]:
    return [root / name for name in sorted(storage.names(root)) if _NAME.fullmatch(name)]


def _load(storage: Storage, path: Path, afresh: bool) -> Manifest:
    """A writer may remove a page after its name was read here. Then the manifest is another."""
    data, text = path.parent / DATA, None

    def content(blob: Blob) -> bytes:
        try:
            with storage.open(data / blob.name) as file:
                return blob.checked(file.read(), data)
        except FileNotFoundError:
            raise damaged(data / blob.name, "it is missing") from None

    while True:
        with storage.open(path) as file:
            before, text = text, file.read()
        try:
            return manifests.load_manifest(text, path, PageReader(str(data), content, afresh))
        except CorruptionError:
            if text == before:
                raise


def read(
    storage: Storage, folder: Path, turn: int = 0, afresh: bool = False
) -> tuple[Manifest, bool]:
    """A store's manifest, and whether it is only prepared, by a shard that is short of `turn`."""
    for name in (MANIFEST, PREPARED, MANIFEST):
        # A prepared one may be published meanwhile, and the next may be half written.
        passing = (FileNotFoundError, CorruptionError) if name == PREPARED else ()
        with storage_errors(folder / name), suppress(*passing):
            manifest = _load(storage, folder / name, afresh)
            if (manifest.shard.turn if manifest.shard else 0) >= turn:
                return manifest, name == PREPARED
    raise damaged(folder, "it lacks a commit that the other shards have")


def check_kind(storage: Storage, path: Path, writable: bool) -> None:
    """Refuse a path that is no store, and that a writer could not make one."""
    if (entry := storage.entry(path)) and not entry.is_folder:
        raise BadValueError(f"{path} is a file; a store is a folder")
    names = set(storage.names(path))
    if MANIFEST in names or survey(storage, path):
        return
    names -= {folder.name for folder in folders_in(storage, path)}  # with no commit yet
    if DATA in names and any(map(DATA_FILE.match, storage.names(path / DATA))):
        raise damaged(path / MANIFEST, "it is missing")
    if names - {PREPARED, LOCK, "lost+found"}:
        raise BadValueError(f"{path} is not empty and is not a store; use another folder")
    if not writable:
        raise BadValueError(f"there is no store at {path}")


def make_for_good(storage: Storage, path: Path) -> None:
    """Make a folder and its parents so that a power cut does not undo that."""
    absent = [level for level in (path, *path.parents) if not storage.entry(level)]
    storage.make_folder(path)
    for level in absent:
        storage.sync(level.parent)


def fingerprint(storage: Storage, root: Path) -> object:
    """What is cheap to find, and differs after any commit or change of tags in a store."""

    def of(folder: Path) -> object:
        # Inodes are reused and clocks are coarse, so the first line's checksum is part of it.
        with suppress(FileNotFoundError), storage.open(folder / MANIFEST) as file:
            return file.read(32), storage.entry(folder / MANIFEST)
        return None

    with storage_errors(root):
        return of(root) or {folder: of(folder) for folder in folders_in(storage, root)}


def survey(storage: Storage, root: Path) -> list[Manifest]:
    """What the shards here have published."""
    begun = (folder for folder in folders_in(storage, root) if storage.entry(folder / MANIFEST))
    return [manifest for folder in begun if (manifest := read(storage, folder)[0]).shard]


def newest(shards: Iterable[Shard | None]) -> Shard | None:
    return max(filter(None, shards), key=lambda shard: (shard.generation, shard.turn), default=None)


def missing(root: Path, shard: Shard, number: int) -> CorruptionError:
    return CorruptionError(
        f"{root} has {shard.count} shards, and {name_of(shard.generation, number)} is missing; "
        "if other hosts have shards, copy their folders here"
    )


def whole_set(storage: Storage, root: Path) -> dict[Path, Manifest]:
    """All the shards of the last change, in order; or none if the store is not sharded."""
    if not (last := newest(manifest.shard for manifest in survey(storage, root))):
        return {}
    folders = [root / name_of(last.generation, number) for number in range(last.count)]
    for number, folder in enumerate(folders):
        if not storage.entry(folder):
            raise missing(root, last, number)
    found = {folder: read(storage, folder, last.turn)[0] for folder in folders}
    if len({manifest.store for manifest in found.values()}) > 1:
        raise BadValueError(f"{root} has shards of several stores; keep those of one")
    turns = {manifest.shard and manifest.shard.turn for manifest in found.values()}
    return found if len(turns) == 1 else whole_set(storage, root)  # a writer has moved on


def check_superseded(root: Path, kept: Manifest, others: Iterable[Manifest]) -> None:
    """What a change of layout leaves behind, if it is cut short, is no newer than its result."""
    if any(other.store != kept.store or other.head.number > kept.head.number for other in others):
        raise BadValueError(
            f"{root} has both shards and a MANIFEST, or several of these, which are not the same "
            "commit of one store; move away those that are out of date"
        )


def remove(storage: Storage, root: Path, keep: Shard | None = None) -> None:
    for folder in folders_in(storage, root):
        if not keep or not folder.name.startswith(name_of(keep.generation, 0)[:-1]):
            with storage_errors(folder):
                storage.remove(folder / MANIFEST)
                storage.remove(folder)


def _column(parts: Sequence[ColumnState]) -> ColumnState:
    last = parts[-1]
    return replace(
        last,
        count=sum(part.count for part in parts),
        horizon=max(part.horizon for part in parts),
        runs=tuple(run for part in parts for run in part.runs),
        steps={n: max(p.steps.get(n, 0) for p in parts) for part in parts for n in part.steps},
        files={name: blob for name, blob in last.files.items() if not name.endswith(DERIVED)},
    )


def joined(versions: Sequence[Version]) -> Version:
    """Shards share no key, so their runs may stand in any order. The last one always has rows."""
    tables = {}
    for name, table in versions[-1].tables.items():
        replicated = table.rows.home == EVERYWHERE
        parts = [version.tables[name].columns for version in versions[-1 if replicated else 0 :]]
        roles = dict.fromkeys(role for part in parts for role in part)
        columns = {role: _column([part[role] for part in parts if role in part]) for role in roles}
        tables[name] = replace(table, columns=columns)
    return replace(versions[-1], tables=tables)
