"""Document-sharded search: each shard filters and ranks its own rows, and only its best travel."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embertier.api import reads, requests
from embertier.api.index import Hits, Index
from embertier.api.keys import is_tensor
from embertier.api.store import Store
from embertier.distributed.calls import Handlers, collective
from embertier.distributed.layout import Layout
from embertier.distributed.messages import Mail
from embertier.distributed.queries import packed, packed_filters, unpacked
from embertier.distributed.ranges import Ranges, quantiles
from embertier.distributed.ranks import Ranks
from embertier.distributed.shard import ShardCalls
from embertier.distributed.table import ShardedTable
from embertier.errors import BadValueError, NotFoundError
from embertier.kernels.cpu.hits import merge_best
from embertier.kernels.layout import Array
from embertier.search.attributes import KEY, Attributes
from embertier.search.query import Found
from embertier.search.searching import Request
from embertier.store.files.manifest import BY_ROW
from embertier.store.options import whole_number

_SAMPLE_BATCHES, _DEVIATIONS = 16, 4


class Searcher:
    """A shard's side. Attributes are kept on all shards."""

    def __init__(
        self,
        local: Store,
        ranks: Ranks,
        layout: Layout,
        holder: ShardCalls,
        shard_by: Mapping[str, str],
    ) -> None:
        self._local, self._layout, self._holder = local, layout, holder
        self._attributes: dict[str, Attributes] = {}
        cuts = ranks.agreed(
            lambda: None if ranks.rank else [self._cuts(*own) for own in shard_by.items()]
        )
        self.ranges = {
            t: Ranges(n, own) for (t, n), own in zip(shard_by.items(), cuts[0] or (), strict=True)
        }
        if layout.whole and ranks.size > 1:
            local._indexes.share_of = lambda name: partial(self._share, name)

    def handlers(self) -> Handlers:
        return {"search": self._search, "index": self._change}

    def attributes(self, name: str) -> Attributes:
        with (catalog := self._local._catalog).writing:
            files = catalog.table(name).rows.files
            own = self._attributes[name] = Attributes(
                catalog.folder, files, self._attributes.get(name)
            )
        return own

    def _cuts(self, table: str, name: str) -> list[Any]:
        batches = islice(self._local[table].scan(), _SAMPLE_BATCHES)  # in no order of use
        sample = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in batches)])
        return quantiles(self.attributes(table), name, sample, len(self._layout.holders))

    def _share(self, name: str, attributes: Attributes, keys: Array) -> Array:
        layout, ranges = self._layout, self.ranges.get(name)
        owners = (
            layout.holders[0] + ranges.owners(attributes, keys) if ranges else layout.by_hash(keys)
        )
        return np.asarray(owners == layout.rank)

    def _search(self, mail: Mail) -> Mail:
        self._holder.check_whole()
        replies, gpu = [], self._local._catalog.gpu
        for own in mail.messages:
            if own:
                request = unpacked(*own[1:])
                given = torch.from_numpy(request.vectors).to(gpu.device.where) if gpu else None
                hits = self._local.index(own[0])._search(request, given)
                keys, scores, counts = (
                    reads.like(None, v) for v in (hits.keys, hits.scores, hits.counts)
                )
                most = int(counts.max(initial=0))
            replies.append([keys[:, :most], scores[:, :most], counts] if own else None)
        return Mail(replies)

    def _change(self, mail: Mail) -> Mail:
        """Ranks may each give a part of the attributes or queries, or all the same ones."""
        name, act, options, _ = mail.agreed(0, 1, 2)
        parts = [
            pa.ipc.open_stream(own).read_all()
            for own in dict.fromkeys(m[3] for m in mail.given())
            if own
        ]
        if act == "create":
            self._local.create_index(name, options[0], exist_ok=options[1])
        index = self._local.index(name)
        if act == "calibrate" and parts:
            index.calibrate(
                pa.concat_tables(parts)[KEY].to_numpy().reshape(-1, index.table.dim), *options
            )
        for own in parts if act != "calibrate" else ():
            columns = {n: own[n] for n in own.column_names if n != KEY}
            index._live.set_attributes(own[KEY].to_numpy(), columns)
        return Mail([index.stats()] * len(mail.messages))


class ShardedIndex(Index):
    """Each rank brings its own queries, and gets their best rows among all shards."""

    table: ShardedTable
    search, similar = collective(Index.search), collective(Index.similar)

    def __init__(self, table: ShardedTable) -> None:
        self.table, self._store = table, table._store

    @property
    def metric(self) -> str:
        return self._store._indexes.metric(self.table.name)

    def _act(self, act: str, options: list[Any], columns: dict[str, Any] | None) -> list[Any]:
        sink = pa.BufferOutputStream()
        if columns:
            with pa.ipc.new_stream(sink, (table := pa.table(columns)).schema) as stream:
                stream.write_table(table)
        return self._store._calls.tell(
            "index", [self.table.name, act, options, sink.getvalue().to_pybytes()]
        )

    def _columns(self, attributes: Any) -> dict[str, Any] | None:
        if attributes is None:
            return None
        keys, columns = requests.as_attributes(attributes, self.table.key_type)
        return {KEY: keys, **columns}

    @collective
    def _create(self, metric: Any, attributes: Any, exist_ok: bool) -> None:
        if not isinstance(metric, str):
            raise BadValueError(f'metric must be "dot" or "cosine", not {metric!r}')
        self._act("create", [metric, bool(exist_ok)], self._columns(attributes))

    @collective
    def set_attributes(self, attributes: Any) -> None:
        self._act("set", [], self._columns(attributes))

    @collective
    def calibrate(self, queries: Any, k: int = 1000) -> None:
        sample = requests.as_vectors(queries, self.table.dim)
        k = whole_number(k, "k", 1, requests.MAX_HITS)
        self._act("calibrate", [self._share_of(k)], {KEY: sample.reshape(-1)})

    def stats(self) -> dict[str, Any]:
        parts = self._act("stats", [], None)
        parts = [parts[rank] for rank in self._shards()]
        result: dict[str, Any] = {n: sum(own[n] for own in parts) for n in ("rows", "changed_rows")}
        result["bytes"] = {
            tier: sum(own["bytes"][tier] for own in parts) for tier in parts[0]["bytes"]
        }
        return result | {"rebuilding": any(own["rebuilding"] for own in parts)}

    def _shards(self) -> list[int]:
        layout, home = self._store._layout, self.table._state.home
        return (
            [*layout.holders]
            if layout.whole or home == BY_ROW
            else [home if home >= 0 else layout.replica]
        )

    def _share_of(self, k: int) -> int:
        """By hash, a shard very seldom has more than so many of the best k."""
        if self.table.name in self._store._searcher.ranges:
            return k
        share = 1 / len(self._shards())
        return min(math.ceil(k * share + _DEVIATIONS * math.sqrt(k * share * (1 - share))), k)

    def _similar(self, request: Request, keys: Any, flat: Array, strings: Any) -> Hits:
        request.vectors, found = self.table.find(flat)
        missing = np.flatnonzero(~found)[:1].tolist()
        named = [strings[i] if strings else int(flat[i]) for i in missing]
        for own in self._store._calls.tell("gather", named)[0]:  # so that all ranks raise
            if own:
                raise NotFoundError(f"table {self.table.name!r} has no key {own[0]!r}")
        return self._search(request, keys)

    def _search(self, request: Request, given: Any) -> Hits:
        store, name, size, k = self._store, self.table.name, len(request.vectors), request.k
        shards = self._shards()
        attributes = store._searcher.attributes(name)
        share = self._share_of(k)
        asked = np.ones((len(shards), size), bool)
        if ranges := store._searcher.ranges.get(name):
            asked = (
                np.array([ranges.reached(attributes, own) for own in request.filters])
                .reshape(-1, len(shards))[request.which]
                .T
            )
        found, lasts = self._round(request, shards, asked, share)
        # A shard whose last hit is among the best may have more, and then all are asked in full.
        unsure = (lasts > -np.inf).any(0) & (lasts.max(0) >= found.scores[:, -1]) & (share < k)
        unsure &= (request.recall == 1) | (found.counts < k)  # else it is as rare as `share` says
        if unsure.any() or not store._calls.is_alone:  # others may need this round
            places = np.flatnonzero(unsure)
            rest = replace(request, k=k if len(places) else 1)
            again = self._round(rest, shards, asked & unsure, k)[0]
            for own, new in zip(found, again, strict=True):
                own[places] = new[places]
        parts = [
            torch.as_tensor(own, device=given.device) if is_tensor(given) else own for own in found
        ]
        return Hits(parts[0], parts[1], parts[2], self.table, attributes)

    def _round(
        self, request: Request, shards: list[int], asked: Array, k: int
    ) -> tuple[Found, Array]:
        """The merged hits, and for each shard and query its k-th score."""
        picks, mail = list(map(np.flatnonzero, asked)), Mail([None] * self._store.ranks)
        filters = packed_filters(request.filters) if asked.any() else []
        for rank, own in zip(shards, picks, strict=True):
            mail.messages[rank] = (
                [self.table.name, *packed(request, filters, own, k)] if len(own) else None
            )
        replies = self._store._calls.ask("search", mail).messages
        found, lasts = Found.nothing(len(request.vectors), request.k), np.full(asked.shape, -np.inf)
        spare = tuple(Found.nothing(1, request.k))
        for last, rank, places in zip(lasts, shards, picks, strict=True):
            if own := replies[rank]:
                merge_best(tuple(map(np.ascontiguousarray, own)), places, tuple(found), spare)
                if (full := own[2] == k).any():
                    last[places[full]] = own[1][full, -1]
        return found, lasts
