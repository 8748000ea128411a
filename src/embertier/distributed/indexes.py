"""Document-sharded search: each shard filters and ranks its own rows, and only its best travel."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.api import reads
from embertier.api.indexes import Answer, Columns, IndexStats
from embertier.api.keys import Keys, MaybeDevice
from embertier.distributed.calls import Calls
from embertier.distributed.messages import Mail, total
from embertier.distributed.queries import packed, packed_filters
from embertier.distributed.ranges import Ranges
from embertier.distributed.rows import ShardedRows
from embertier.distributed.shard import LocalShard
from embertier.errors import NotFoundError
from embertier.kernels.cpu.hits import merge_best
from embertier.kernels.layout import ABSENT, Array
from embertier.search.attributes import KEY
from embertier.search.query import Found
from embertier.search.searching import Request
from embertier.store.files.manifest import BY_ROW

_DEVIATIONS = 4


class ShardedIndexes:
    """Each rank brings its own queries, and gets their best rows among all shards."""

    def __init__(
        self, shard: LocalShard, calls: Calls, rows: ShardedRows, ranges: dict[str, Ranges]
    ) -> None:
        self._shard, self._calls, self._rows, self._ranges = shard, calls, rows, ranges
        self.metric, self.land_within = shard.local.indexes.metric, shard.local.indexes.land_within
        self.attributes, self.bits = shard.local.indexes.attributes, shard.local.indexes.bits

    def _act(self, table: str, act: str, given: Columns | None, *options: Any) -> None:
        sink = pa.BufferOutputStream()
        if given:
            columns = pa.table({KEY: given.keys, **given.values})
            with pa.ipc.new_stream(sink, columns.schema) as stream:
                stream.write_table(columns)
        self._calls.tell("index", [table, act, options, sink.getvalue().to_pybytes()])

    def create(
        self, table: str, metric: str, bits: int | None, given: Columns | None, exist_ok: bool
    ) -> None:
        self._act(table, "create", given, metric, bits, exist_ok)

    def drop(self, table: str) -> None:
        self._calls.tell("drop index", [table])

    def load(self, table: str) -> None:
        self.stats(table)

    def set_attributes(self, table: str, given: Columns) -> None:
        self._act(table, "set", given)

    def calibrate(self, table: str, queries: Array, k: int) -> None:
        self._act(table, "calibrate", Columns(queries.reshape(-1), {}), self._share_of(table, k))

    def stats(self, table: str) -> IndexStats:
        answers = self._calls.tell("index stats", [table])
        stats: IndexStats = total([answers[rank] for rank in self._shards(table)])
        return {**stats, "rebuilding": bool(stats["rebuilding"])}

    def _shards(self, table: str) -> list[int]:
        layout, home = self._shard.layout, self._shard.home(table)
        if layout.whole or home == BY_ROW:
            return [*layout.holders]
        return [home if home >= 0 else layout.replica]

    def _share_of(self, table: str, k: int) -> int:
        """By hash, a shard very seldom has more than so many of the best k."""
        if table in self._ranges:
            return k
        share = 1 / len(self._shards(table))
        return min(math.ceil(k * share + _DEVIATIONS * math.sqrt(k * share * (1 - share))), k)

    def similar(self, table: str, keys: Keys, request: Request, device: MaybeDevice) -> Answer:
        fetched = self._rows.lookup(table, keys.flat, None)
        missing = np.flatnonzero(fetched.sources == ABSENT)[:1].tolist()
        for named in self._calls.gather(list(map(keys.shown, missing))):  # so that all ranks raise
            if named:
                raise NotFoundError(f"table {table!r} has no key {named[0]!r}")
        return self.search(table, replace(request, vectors=reads.like(None, fetched.rows)), device)

    def search(self, table: str, request: Request, device: MaybeDevice) -> Answer:
        shards, attributes = self._shards(table), self._shard.local.indexes.attributes(table)
        share = self._share_of(table, k := request.k)
        asked = np.ones((len(shards), len(request.vectors)), bool)
        if ranges := self._ranges.get(table):
            reached = np.array([ranges.reached(attributes, bound) for bound in request.filters])
            asked = reached.reshape(-1, len(shards))[request.which].T
        found, lasts = self._round(table, request, asked, share)
        # A shard whose last hit is among the best may have more, and then all are asked in full.
        unsure = (lasts > -np.inf).any(0) & (lasts.max(0) >= found.scores[:, -1]) & (share < k)
        unsure &= (request.recall == 1) | (found.counts < k)  # else it is as rare as `share` says
        if unsure.any() or not self._calls.is_alone:  # others may need this round
            places = np.flatnonzero(unsure)
            rest = replace(request, k=k if len(places) else 1)
            again = self._round(table, rest, asked & unsure, k)[0]
            for part, new in zip(found, again, strict=True):
                part[places] = new[places]
        return Answer(found, attributes)

    def _round(self, table: str, request: Request, asked: Array, k: int) -> tuple[Found, Array]:
        """The merged hits, and for each shard and query its k-th score."""
        picks = dict(zip(self._shards(table), map(np.flatnonzero, asked), strict=True))
        mail = Mail([None] * self._calls.ranks.size)
        filters = packed_filters(request.filters) if asked.any() else []
        for rank, places in picks.items():
            if len(places):
                mail.messages[rank] = [table, *packed(request, filters, places, k)]
        replies = self._calls.ask("search", mail).messages
        found, lasts = Found.nothing(len(request.vectors), request.k), np.full(asked.shape, -np.inf)
        spare = Found.nothing(1, request.k)[:]
        for last, (rank, places) in zip(lasts, picks.items(), strict=True):
            if reply := replies[rank]:
                keys, scores, counts = map(np.ascontiguousarray, reply)
                merge_best((keys, scores, counts), places, found[:], spare)
                if (full := counts == k).any():
                    last[places[full]] = scores[full, -1]
        return found, lasts
