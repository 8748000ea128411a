"""Dealing a store's records out to a new set of shards, a batch at a time.

Records keep their commit numbers, so the version, the tags and the change feed carry over.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from embertier.distributed import messages
from embertier.distributed.joint import jointly
from embertier.distributed.layout import Layout
from embertier.distributed.messages import Mail
from embertier.distributed.ranks import Ranks
from embertier.kernels.layout import Array
from embertier.store import ids
from embertier.store.files import shards
from embertier.store.files.folder import Folder
from embertier.store.files.manifest import (
    IDS,
    ROWS,
    Blob,
    ColumnState,
    Manifest,
    Run,
    Shard,
    Version,
    dump,
    load_version,
)
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import keys_in, stamps_in, write_run
from embertier.store.system.workers import Workers


@dataclass
class Source:
    """A former shard, or a plain store. Only the rank that reads it has its `folder`."""

    reader: int
    folder: Folder | None


class Resharding:
    def __init__(self, ranks: Ranks, layout: Layout, sources: list[Source], target: Folder) -> None:
        self._ranks, self._layout, self._sources, self._target = ranks, layout, sources, target
        self._source_of: dict[str, Source] = {}
        self._runs: dict[Any, tuple[tuple[Run, ...], int]] = {}  # which versions may share
        self._dealt_runs: dict[Run, Run] = {}
        self._blobs: dict[Blob, Blob] = {}
        self._homes: dict[str, int] = {}

    def run(self, old: Manifest, shard: Shard) -> None:
        """`old` is the manifest of any of the sources."""
        target, head = self._target, self._version(None) if self._sources else old.head
        tags = {name: self._version(name) for name in old.tags}

        def publish() -> None:
            written = {name: target.write_tag(own) for name, own in tags.items()}
            target.publish(target.prepare(replace(old, head=head, tags=written, shard=shard)))

        jointly(self._ranks, target, publish)

    def _from(self, source: Source, read: Any) -> Any:
        """What the source's rank reads from its folder, on all ranks."""
        return self._ranks.agreed(lambda: source.folder and read(source.folder))[source.reader]

    def _version(self, tag: str | None) -> Version:
        parts = []
        for source in self._sources:
            text = self._from(source, lambda f: dump(f.tagged(tag) if tag else f.manifest.head))
            parts.append(load_version(text, Path("a shard's manifest")))
            self._source_of |= dict.fromkeys(parts[-1].file_names(), source)
        whole, tables, placed = shards.joined(parts), {}, list[ColumnState]()
        by_size = sorted(whole.tables.items(), key=lambda own: -own[1].columns[ROWS].count)
        for name, table in by_size:
            rows = table.columns[ROWS]
            if rows.uid not in self._homes:
                self._homes[rows.uid] = self._layout.choose(name, None, rows.home, placed)
            placed.append(replace(rows, home=(home := self._homes[rows.uid])))
            columns = {
                role: self._column(role, state, home, whole.number, bool(tag))
                for role, state in table.columns.items()
            }
            tables[name] = replace(table, columns=columns)
        tables = {name: tables[name] for name in whole.tables}
        return replace(whole, tables=tables, files=self._files(whole.files))

    def _files(self, files: Mapping[str, Blob]) -> dict[str, Blob]:
        for blob in files.values():
            if blob not in self._blobs:
                source = self._source_of[blob.name]
                content = self._from(source, lambda f, b=blob: f.map(b.name, b.size).read(b.crc))
                self._blobs[blob] = self._target.write_blob(content, ".bin")
        return {name: self._blobs[blob] for name, blob in files.items()}

    def _run_by_run(self, role: str, state: ColumnState, home: int) -> tuple[tuple[Run, ...], int]:
        """So that tags go on sharing their runs. A string's chunks may not be in one, though."""
        for run in state.runs:
            if run not in self._dealt_runs:
                source, width = self._source_of[run[0].name], max(s.width for s in run)
                parts = self._parts(source.folder, width, [run], role, home)
                batches = self._dealt(source, parts, [])
                self._dealt_runs[run] = write_run(self._target, width, batches)
        runs = tuple(filter(None, (self._dealt_runs[run] for run in state.runs)))
        stamps = map(stamps_in, RunSet(self._target, state.width, runs).scan())
        return runs, sum(int(np.count_nonzero(batch & 1 == 0)) for batch in stamps)

    def _column(
        self, role: str, state: ColumnState, home: int, version: int, is_tagged: bool
    ) -> ColumnState:
        if (key := (state.uid, state.runs)) not in self._runs and is_tagged and role != IDS:
            self._runs[key] = self._run_by_run(role, state, home)
        elif key not in self._runs:
            runs, alive = [], list[int]()
            for source in self._sources:
                if own := [run for run in state.runs if self._source_of[run[0].name] is source]:
                    parts = self._parts(source.folder, state.width, own, role, home)
                    runs.append(
                        write_run(self._target, state.width, self._dealt(source, parts, alive))
                    )
            self._runs[key] = tuple(filter(None, runs)), sum(alive)
        erased = role == IDS and any(s.tombstones for run in state.runs for s in run)
        dealt, count = self._runs[key]
        horizon, files = version if erased else state.horizon, self._files(state.files)
        return replace(state, runs=dealt, count=count, horizon=horizon, files=files, home=home)

    def _parts(
        self, folder: Folder | None, width: int, runs: list[Run], role: str, home: int
    ) -> Iterator[list[Array]]:
        if folder:
            disk = RunSet(folder, width, runs)
            for batch in disk.scan():
                keys = keys_in(batch)
                if role == IDS:  # a chunk goes with its string, which a tombstone does not tell
                    batch = batch[stamps_in(batch) & 1 == 0]
                    keys = ids.heads(disk, keys_in(batch), Workers(1))
                yield [batch[own] for own in self._layout.shares(keys, home, True)]

    def _dealt(
        self, source: Source, parts: Iterator[list[Array]], alive: list[int]
    ) -> Iterator[Array]:
        ranks = self._ranks
        while True:
            try:
                own: list[Any] = next(parts, [None] * ranks.size)
            except Exception as error:
                own = [messages.failure(error, ranks.rank)] * ranks.size
            messages.check(got := ranks.exchange(Mail(own)).messages)
            if (batch := got[source.reader]) is None:
                return
            alive.append(int(np.count_nonzero(stamps_in(batch) & 1 == 0)))
            yield batch
