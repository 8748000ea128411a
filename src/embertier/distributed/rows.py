"""The rows of a sharded store. Each rank brings its own keys, and gets its own answers."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from embertier.api.keys import Keys
from embertier.distributed import wire
from embertier.distributed.calls import Calls
from embertier.distributed.messages import Mail
from embertier.distributed.shard import LocalShard
from embertier.distributed.training import ShardedTraining
from embertier.errors import BadValueError
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import ABSENT, Array
from embertier.store.tiers.column import FeedBatch
from embertier.store.tiers.tier import Fetched, Values
from embertier.train.bags import Bags
from embertier.train.passes import Call
from embertier.train.pooling import Group
from embertier.train.vocabulary import Vocabulary

_AS_THEY_ARE = Vocabulary(0, 0.0, 1, None, None)


class ShardedRows:
    """Keys are routed on the host, so no table has a device. Rows from NCCL stay on theirs."""

    def __init__(self, shard: LocalShard, calls: Calls, training: ShardedTraining) -> None:
        self._local, self._layout, self._shard = shard.local, shard.layout, shard
        self._calls, self._training = calls, training

    def reading(self, pools: bool = False) -> AbstractContextManager[object]:
        """An asynchronous trainer pools with the servers alone, so no other would hear of it."""
        is_alone = pools and self._calls.is_asynchronous
        return nullcontext() if is_alone else self._calls.sharing_refusals()

    def device(self, table: str) -> None:
        return None

    def _shares(self, table: str, keys: Array, to_all_replicas: bool = False) -> list[Array]:
        return self._layout.shares(keys, self._shard.home(table), to_all_replicas)

    def _find(self, wanted: Mapping[str, Values]) -> dict[str, Fetched]:
        """For several tables in one exchange."""
        routes = {name: np.unique(keys, return_inverse=True) for name, keys in wanted.items()}
        shares = {name: self._shares(name, keys) for name, (keys, _) in routes.items()}
        requests = [
            [[name, routes[name][0][places[rank]]] for name, places in shares.items()]
            for rank in range(self._layout.size)
        ]
        replies, results = self._calls.ask("find", Mail(requests)), {}
        if replies.rows is not None and wanted:
            dims = [self._shard.status.table(name).dim for name in wanted]
            counts = [list(map(len, places)) for places in shares.values()]
            on_device = wire.parted(replies.rows, [4 * dim for dim in dims], counts)
        for i, (name, (_, inverse)) in enumerate(routes.items()):
            places = np.argsort(np.concatenate(shares[name]))[inverse]
            found = np.concatenate([reply[i][1] for reply in replies.messages])[places]
            rows: Values
            if replies.rows is None:
                rows = np.concatenate([reply[i][0] for reply in replies.messages])[places]
            else:
                distinct = wire.decode(on_device[i], "float32", dims[i])
                rows = distinct[send(distinct.device, places)[0]]
            results[name] = Fetched(rows, np.where(found, 0, ABSENT))
        return results

    def lookup(self, table: str, keys: Values, out: "Values | None") -> Fetched:
        return self._find({table: keys})[table]

    def lookup_many(self, keys: Mapping[str, Values]) -> dict[str, Values]:
        return {name: fetched.rows for name, fetched in self._find(keys).items()}

    def ids(self, table: str, keys: Array) -> list[str | None]:
        shares = self._shares(table, keys)
        replies = self._calls.ask("ids", Mail([[table, keys[places]] for places in shares]))
        texts = [text for reply in replies.messages for text in reply]
        return [texts[i] for i in np.argsort(np.concatenate(shares)).tolist()]

    def pool(self, table: str, keys: Any, offsets: Any, weights: Any, mean: bool) -> Values:
        scales = None if weights is None else torch.tensor(weights)
        bags = Bags(keys, offsets, len(offsets) - 1, self._calls.ranks.device, scales)
        group = Group([(table, _AS_THEY_ARE)], self._shard.status.table(table).form, [1], mean)
        self._shard.check_whole()
        run = self._training.begin([Call(group, bags, [False], False)], exact=True)
        pooled = run.forward([False])[0].bags[:, 0]
        return pooled.numpy() if pooled.is_cpu else pooled

    def upsert(self, table: str, keys: Keys, rows: Any) -> None:
        self._local.records.check(table, keys.flat, rows)
        parts = []
        for places in self._shares(table, keys.flat, True):
            named = list(map(keys.shown, places.tolist())) if keys.strings else keys.flat[places]
            parts.append([named, rows[places]])
        self._write(table, parts)

    def delete(self, table: str, keys: Array) -> None:
        self._write(table, [[keys[places], None] for places in self._shares(table, keys, True)])

    def _write(self, table: str, parts: list[list[Any]]) -> None:
        try:
            self._calls.ask("write", Mail([[table, *part] for part in parts]))
        finally:
            self._shard.wrote([table])

    def count(self, table: str) -> int:
        counts = self._calls.tell("count", [table])
        return sum(counts[rank] for rank in self._shard.counted(table))

    def keys(self, table: str, shares: Array | None) -> Array:
        """Shards have ranges of hashes, in the order of their ranks."""
        holders, counts = self._shard.counted(table), np.array(self._calls.tell("count", [table]))
        counts[: holders.start], asked = 0, list[Any]([None] * self._layout.size)
        if shares is None:
            asked[holders.start :] = [[table, None]] * len(holders)
            return np.concatenate(self._calls.ask("keys", Mail(asked)).given())
        if (total := counts.sum()) == 0 and len(shares):
            raise BadValueError(f"table {table!r} has no key to draw")
        places, ends = np.minimum((shares * total).astype(np.int64), total - 1), counts.cumsum()
        owners, keys = np.searchsorted(ends, places, "right"), np.empty(len(shares), np.int64)
        for rank in holders:
            inside = places[owners == rank] - (ends[rank] - counts[rank])
            asked[rank] = [table, (inside + 0.5) / max(counts[rank], 1)]
        for rank, reply in enumerate(self._calls.ask("keys", Mail(asked)).messages):
            if reply is not None:
                keys[owners == rank] = reply
        return keys

    def prefetch(self, table: str, keys: Array) -> Future[None]:
        """It returns once the rows are loaded."""
        done, shares = Future[None](), self._shares(table, keys)
        self._calls.ask("prefetch", Mail([[table, keys[places]] for places in shares]))
        done.set_result(None)
        return done

    def _share_of(self, table: str, batches: Iterator[Any]) -> Iterator[Any]:
        """All ranks together get each row once."""
        layout = self._layout
        for batch in batches if layout.whole or layout.rank in self._shard.counted(table) else ():
            picks = layout.by_hash(batch[0]) == layout.rank if layout.whole else slice(None)
            if len(batch[0][picks]):
                yield tuple(part[picks] for part in batch)

    def scan(self, table: str) -> Iterator[tuple[Array, Array]]:
        return self._share_of(table, self._local.rows.scan(table))

    def changes(self, table: str, since: int) -> Iterator[FeedBatch]:
        return map(FeedBatch._make, self._share_of(table, self._local.rows.changes(table, since)))
