"""The files' side of a change of shards: reading the old ones, writing a new one, tidying up."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from embertier.errors import storage_errors
from embertier.kernels.layout import Array
from embertier.store import ids
from embertier.store.files import shards
from embertier.store.files.folder import Folder
from embertier.store.files.listings import Run
from embertier.store.files.manifest import IDS, Manifest, Shard, Version
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import keys_in, stamps_in, write_run
from embertier.store.files.shards import DATA, HOT, MANIFEST
from embertier.store.files.storage import LOCK, Storage
from embertier.store.system.workers import Workers


class Root:
    """The folder that has a store's shards, or some of them."""

    def __init__(self, storage: Storage, path: Path) -> None:
        self.storage, self.path = storage, path

    def folder(self, shard: Shard, number: int) -> Path:
        return self.path / shards.name_of(shard.generation, number)

    def shard_names(self) -> list[str]:
        return [folder.name for folder in shards.folders_in(self.storage, self.path)]

    def manifests(self) -> list[Manifest]:
        """Its own, if it has one, and those that its shards have published."""
        storage, path = self.storage, self.path
        plain = [shards.read(storage, path)[0]] if storage.entry(path / MANIFEST) else []
        return plain + shards.survey(storage, path)

    def lock(self, token: str) -> AbstractContextManager[None]:
        shards.check_kind(self.storage, self.path, True)
        shards.make_for_good(self.storage, self.path)
        return self.storage.lock(self.path, token)

    def is_locked_with(self, token: str) -> bool:
        with self.storage.open(self.path / LOCK) as file:
            return file.read().endswith(token.encode())

    def keep_only(self, shard: Shard) -> None:
        """Remove what these shards have replaced. The manifest goes first, and for good."""
        storage, path = self.storage, self.path
        with storage_errors(path):
            storage.sync(path)
            storage.sync(path.parent)
            storage.remove(path / MANIFEST)
            storage.remove(path / HOT)
            storage.sync(path)
            storage.remove(path / DATA)
        shards.remove(storage, path, keep=shard)


class ShardFiles(Folder):
    """A shard or a plain store, with no caches, whose records are moved as they are."""

    def version(self, tag: str | None) -> Version:
        return self.tagged(tag) if tag else self.manifest.head

    def records(self, width: int, runs: Sequence[Run], role: str) -> Iterator[tuple[Array, Array]]:
        """Batches of records, after the keys that decide where they belong."""
        disk = RunSet(self, width, runs)
        for batch in disk.scan():
            if role == IDS:  # a chunk goes with its string, which a tombstone does not tell
                batch = batch[stamps_in(batch) & 1 == 0]
                yield ids.heads(disk, keys_in(batch), Workers(1)), batch
            else:
                yield keys_in(batch), batch

    def write_run(self, width: int, batches: Iterable[Array]) -> Run:
        return write_run(self, width, batches)

    def count_rows(self, runs: Sequence[Run]) -> int:
        stamps = map(stamps_in, RunSet(self, 0, runs).scan())
        return sum(int(np.count_nonzero(batch & 1 == 0)) for batch in stamps)
