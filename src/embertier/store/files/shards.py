"""The shards in a sharded store's folder, and how their versions add up to one.

Each shard is a store. All prepare a change, and publish it once all have. So a change counts as
soon as one shard has published it, and any other then has it at least prepared.
"""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from embertier.errors import BadValueError, CorruptionError, damaged, storage_errors
from embertier.store.files.manifest import (
    EVERYWHERE,
    ROWS,
    ColumnState,
    Manifest,
    Shard,
    TableState,
    Version,
    load_manifest,
)

MANIFEST, PREPARED = "MANIFEST", "MANIFEST.next"
_NAME = re.compile(r"shard-\d+-\d+")
DERIVED = ".codes", ".changed"  # a column's files that go by one shard's rows, and can be remade


def name_of(generation: int, number: int) -> str:
    return f"shard-{generation}-{number}"


def folders_in(root: Path) -> list[Path]:
    return [own for own in sorted(root.glob("shard-*")) if _NAME.fullmatch(own.name)]


def read(folder: Path, turn: int = 0) -> tuple[Manifest, bytes]:
    """A store's manifest. A shard that has yet to publish `turn` gives the one it has prepared."""
    for name in (MANIFEST, PREPARED, MANIFEST):  # it may be published meanwhile
        if name == MANIFEST or (folder / name).exists():
            with storage_errors(folder / name):
                text = (folder / name).read_bytes()
            manifest = load_manifest(text, folder / name)
            if (manifest.shard.turn if manifest.shard else 0) >= turn:
                return manifest, text
    raise damaged(folder, "it lacks a commit that the other shards have")


def _identity(file: Path) -> tuple[object, ...] | None:
    """Inodes are reused and clocks are coarse, so the first line's checksum is part of it."""
    try:
        descriptor = os.open(file, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(descriptor)
        return status.st_ino, status.st_size, status.st_mtime_ns, os.read(descriptor, 32)
    finally:
        os.close(descriptor)


def fingerprint(root: Path) -> object:
    """What is cheap to find, and differs after any commit or change of tags in a store."""
    with storage_errors(root):
        return _identity(root / MANIFEST) or {f: _identity(f / MANIFEST) for f in folders_in(root)}


def survey(root: Path) -> list[Manifest]:
    """What the shards here have published."""
    found = (read(own)[0] for own in folders_in(root) if (own / MANIFEST).exists())
    return [own for own in found if own.shard]


def newest(shards: Iterable[Shard | None]) -> Shard | None:
    return max(filter(None, shards), key=lambda own: (own.generation, own.turn), default=None)


def missing(root: Path, shard: Shard, number: int) -> CorruptionError:
    return CorruptionError(
        f"{root} has {shard.count} shards, and {name_of(shard.generation, number)} is missing; "
        "if other hosts have shards, copy their folders here"
    )


def whole_set(root: Path) -> dict[Path, Manifest]:
    """All the shards of the last change, in order; or none if the store is not sharded."""
    if not (last := newest(own.shard for own in survey(root))):
        return {}
    folders = [root / name_of(last.generation, number) for number in range(last.count)]
    for number, folder in enumerate(folders):
        if not folder.exists():
            raise missing(root, last, number)
    manifests = {folder: read(folder, last.turn)[0] for folder in folders}
    if len({own.store for own in manifests.values()}) > 1:
        raise BadValueError(f"{root} has shards of several stores; keep those of one")
    turns = {own.shard and own.shard.turn for own in manifests.values()}
    return manifests if len(turns) == 1 else whole_set(root)  # a writer has moved on meanwhile


def check_superseded(root: Path, kept: Manifest, others: Iterable[Manifest]) -> None:
    """What a change of layout leaves behind, if it is cut short, is no newer than its result."""
    if any(own.store != kept.store or own.head.number > kept.head.number for own in others):
        raise BadValueError(
            f"{root} has both shards and a MANIFEST, or several of these, which are not the same "
            "commit of one store; move away those that are out of date"
        )


def remove(root: Path, keep: Shard | None = None) -> None:
    for folder in folders_in(root):
        if not keep or not folder.name.startswith(name_of(keep.generation, 0)[:-1]):
            with storage_errors(folder):
                (folder / MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(folder)


def _column(parts: Sequence[ColumnState]) -> ColumnState:
    last = parts[-1]
    return replace(
        last,
        count=sum(own.count for own in parts),
        horizon=max(own.horizon for own in parts),
        runs=tuple(run for own in parts for run in own.runs),
        steps={n: max(own.steps.get(n, 0) for own in parts) for p in parts for n in p.steps},
        files={name: blob for name, blob in last.files.items() if not name.endswith(DERIVED)},
    )


def joined(versions: Sequence[Version]) -> Version:
    """Shards share no key, so their runs may stand in any order. The last one always has rows."""
    tables = {}
    for name, table in versions[-1].tables.items():
        replicated = table.columns[ROWS].home == EVERYWHERE
        parts = [own.tables[name].columns for own in versions[-1 if replicated else 0 :]]
        roles = dict.fromkeys(role for own in parts for role in own)
        columns = {role: _column([own[role] for own in parts if role in own]) for role in roles}
        tables[name] = TableState(table.key_type, columns)
    return replace(versions[-1], tables=tables)
