"""A table of a sharded store. Each rank brings its own keys, and gets its own answers."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from embertier.api import reads
from embertier.api.keys import as_keys, as_offsets
from embertier.api.table import Table
from embertier.api.values import as_floats, check_out, is_mean
from embertier.distributed.calls import collective
from embertier.distributed.messages import Mail
from embertier.kernels.layout import Array
from embertier.nn.bags import Bags
from embertier.nn.layers import as_vocabulary
from embertier.nn.pooling import Group
from embertier.store import tables

if TYPE_CHECKING:
    from embertier.distributed.store import ShardedStore


def find(store: "ShardedStore", wanted: Mapping[str, Any]) -> dict[str, tuple[Array, Array]]:
    """Rows and whether they were found, for several tables in one exchange."""
    parsed = {name: as_keys(keys, store[name].key_type) for name, keys in wanted.items()}
    routes = {name: np.unique(own[0], return_inverse=True) for name, own in parsed.items()}
    shares = {name: store[name]._shares(keys) for name, (keys, _) in routes.items()}
    requests = [
        [[n, routes[n][0][own[rank]]] for n, own in shares.items()] for rank in range(store.ranks)
    ]
    replies, results = store._calls.ask("find", Mail(requests)).messages, {}
    for i, (name, (_, inverse)) in enumerate(routes.items()):
        places, shape = np.argsort(np.concatenate(shares[name]))[inverse], parsed[name][1]
        rows, found = (np.concatenate([own[i][j] for own in replies])[places] for j in (0, 1))
        results[name] = rows.reshape(*shape, rows.shape[1]), found.reshape(shape)
    return results


class ShardedTable(Table):
    _store: "ShardedStore"

    @property
    def _home(self) -> int:
        return self._store._layout.home(self._state)

    def _shares(self, keys: Array, to_all_replicas: bool = False) -> list[Array]:
        return self._store._layout.shares(keys, self._home, to_all_replicas)

    def _counts(self) -> dict[str, int]:
        counts = self._store._calls.tell("counts", [self.name])
        counts = [counts[rank] for rank in self._store._layout.counted(self._home)]
        return {role: sum(own.get(role, 0) for own in counts) for role in counts[-1]}

    def __len__(self) -> int:
        return self._counts()["rows"]

    def __bool__(self) -> bool:
        return True  # without asking the others

    def __repr__(self) -> str:
        return f"<Table {self._name!r}, sharded>"

    @collective
    def lookup(self, keys: Any, out: Any = None) -> Any:
        rows = find(self._store, {self.name: keys})[self.name][0]
        if out is not None:
            check_out(out, rows.shape)
        return reads.deliver(keys, rows, out)

    @collective
    def find(self, keys: Any) -> tuple[Any, Any]:
        rows, found = find(self._store, {self.name: keys})[self.name]
        return reads.like(keys, rows), reads.like(keys, found)

    @collective
    def pool(self, keys: Any, offsets: Any, mode: str = "sum", weights: Any = None) -> Any:
        flat, shape, _ = as_keys(keys, self.key_type)
        cuts = as_offsets(offsets, len(flat))
        scales = (
            None
            if weights is None
            else torch.tensor(as_floats(weights, shape, "weights")).flatten()
        )
        words = as_vocabulary(0, 0, 1, None, None)
        bags = Bags(flat, cuts, len(cuts) - 1, torch.device("cpu"), scales)
        group = Group(self._engine, [(self.name, words)], [1], is_mean(mode))
        self._store._holder.check_whole()
        return reads.like(
            keys, self._engine.peers.pool([(group, bags)], False, True)[0][:, 0].numpy()
        )

    @collective
    def prefetch(self, keys: Any) -> Future[None]:
        """It returns once the rows are loaded."""
        flat, done = as_keys(keys, self.key_type)[0], Future[None]()
        self._store._calls.ask(
            "prefetch", Mail([[self.name, flat[own]] for own in self._shares(flat)])
        )
        done.set_result(None)
        return done

    @collective
    def upsert(self, keys: Any, rows: Any) -> None:
        """Of ranks that give one key, the highest wins. If a shard fails, roll back."""
        flat, shape, strings = as_keys(keys, self.key_type)
        values = as_floats(rows, (*shape, self.dim), "rows").reshape(-1, self.dim)
        tables.encoded(self._catalog.table(self.name).rows, flat, values)  # which may refuse them
        self._write(
            [
                [[strings[i] for i in own.tolist()] if strings else flat[own], values[own]]
                for own in self._shares(flat, True)
            ]
        )

    @collective
    def delete(self, keys: Any) -> None:
        flat = as_keys(keys, self.key_type)[0]
        self._write([[flat[own], None] for own in self._shares(flat, True)])

    def _write(self, parts: list[list[Any]]) -> None:
        self._engine.folder.check_writable()
        try:
            self._store._calls.ask("write", Mail([[self.name, *own] for own in parts]))
        finally:
            self._store._wrote([self.name])

    @collective
    def ids(self, keys: Any) -> list[Any]:
        flat = as_keys(keys, self.key_type)[0]
        if self.key_type == "int":
            return list(flat.tolist())
        shares = self._shares(flat)
        replies = self._store._calls.ask("ids", Mail([[self.name, flat[own]] for own in shares]))
        texts = [text for own in replies.messages for text in own]
        return [texts[i] for i in np.argsort(np.concatenate(shares)).tolist()]

    def _own(self, batches: Iterator[Any]) -> Iterator[Any]:
        layout = self._store._layout
        for batch in batches:
            own = slice(None if layout.rank in layout.counted(self._home) else 0)
            own = layout.by_hash(batch[0]) == layout.rank if layout.whole else own
            if len(batch[0][own]):
                yield tuple(part[own] for part in batch)

    def scan(self) -> Iterator[tuple[Array, Array]]:
        """This rank's share. All ranks together get each row once."""
        return self._own(super().scan())

    def changes(self, since: int) -> Iterator[tuple[Array, Array, Array]]:
        """This rank's share."""
        return self._own(super().changes(since))
