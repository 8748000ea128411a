"""Dealing a store's records out to a new set of shards, a batch at a time.

Records keep their commit numbers, so the version, the tags and the change feed carry over.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from embertier.distributed import messages
from embertier.distributed.joint import jointly
from embertier.distributed.layout import Layout
from embertier.distributed.messages import Mail
from embertier.distributed.ranks import Ranks
from embertier.kernels.layout import Array
from embertier.store.files import manifest, shards
from embertier.store.files.listings import Blob, Run
from embertier.store.files.manifest import IDS, ROWS, ColumnState, Version
from embertier.store.upkeep.resharding import ShardFiles


@dataclass
class Source:
    """A former shard, or a plain store. Only the rank that reads it has its `files`."""

    reader: int
    files: ShardFiles | None = None


class Resharding:
    def __init__(
        self, ranks: Ranks, layout: Layout, sources: list[Source], target: ShardFiles
    ) -> None:
        self._ranks, self._layout, self._sources, self._target = ranks, layout, sources, target
        self._source_of: dict[str, Source] = {}
        self._runs: dict[Any, tuple[tuple[Run, ...], int]] = {}  # which versions may share
        self._dealt: dict[tuple[Run, ...], Run] = {}
        self._blobs: dict[Blob, Blob] = {}
        self._homes: dict[str, int] = {}

    def run(self, old: manifest.Manifest, shard: manifest.Shard) -> None:
        """`old` is the manifest of any of the sources."""
        head = self._version(None) if self._sources else old.head
        tags = {name: self._version(name) for name in old.tags}
        edit = manifest.Edit(head, tags, old.store, old.origin, shard)
        jointly(self._ranks, partial(self._target.publish, edit, None), lambda _: None)

    def _from(self, source: Source, read: Callable[[ShardFiles], bytes]) -> Any:
        """What the source's rank reads from its files, on all ranks."""
        return self._ranks.agreed(lambda: source.files and read(source.files))[source.reader]

    def _version(self, tag: str | None) -> Version:
        parts = []
        for source in self._sources:
            text = self._from(source, lambda files: manifest.dump(files.version(tag), whole=True))
            parts.append(manifest.load_version(text, "a shard's manifest"))
            self._source_of |= dict.fromkeys(parts[-1].file_names(), source)
        whole, tables, placed = shards.joined(parts), {}, list[ColumnState]()
        by_size = sorted(whole.tables.items(), key=lambda item: -item[1].columns[ROWS].count)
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
        return {name: self._blob(blob) for name, blob in files.items()}

    def _blob(self, blob: Blob) -> Blob:
        if blob not in self._blobs:
            content = self._from(self._source_of[blob.name], lambda files: bytes(files.read(blob)))
            self._blobs[blob] = self._target.write_blob(content, ".bin")
        return self._blobs[blob]

    def _column(
        self, role: str, state: ColumnState, home: int, version: int, is_tagged: bool
    ) -> ColumnState:
        """A tag is dealt run by run, so that tags go on sharing them. A string may span runs."""
        if (key := (state.uid, state.runs)) not in self._runs:
            groups: list[Sequence[Run]] = [[run] for run in state.runs]
            if not is_tagged or role == IDS:
                groups = [
                    [run for run in state.runs if self._source_of[run.last.name] is source]
                    for source in self._sources
                ]
            dealt = (self._deal(tuple(group), role, home) for group in groups if group)
            runs = tuple(filter(None, dealt))
            self._runs[key] = runs, self._target.count_rows(runs)
        erased = role == IDS and any(s.tombstones for run in state.runs for s in run)
        runs, count = self._runs[key]
        horizon, files = version if erased else state.horizon, self._files(state.files)
        return replace(state, runs=runs, count=count, horizon=horizon, files=files, home=home)

    def _deal(self, runs: tuple[Run, ...], role: str, home: int) -> Run:
        """This rank's share of some runs of one source, as one."""
        if runs not in self._dealt:
            source = self._source_of[runs[0].last.name]
            width = max(segment.width for run in runs for segment in run)
            batches = source.files.records(width, runs, role) if source.files else ()
            parts = (
                [batch[places] for places in self._layout.shares(keys, home, True)]
                for keys, batch in batches
            )
            self._dealt[runs] = self._target.write_run(width, self._exchanged(source, parts))
        return self._dealt[runs]

    def _exchanged(self, source: Source, parts: Iterator[list[Array]]) -> Iterator[Array]:
        ranks = self._ranks
        while True:
            try:
                sent: list[Any] = next(parts, [None] * ranks.size)
            except Exception as error:
                sent = [messages.failure(error, ranks.rank)] * ranks.size
            messages.check(got := ranks.exchange(Mail(sent)).messages)
            if (batch := got[source.reader]) is None:
                return
            yield batch
