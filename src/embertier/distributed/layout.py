"""Which rank has which rows. A table lies on one rank, on all that hold rows, or is cut by hash."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from embertier.errors import BadValueError
from embertier.kernels.cpu import hashing
from embertier.kernels.layout import Array
from embertier.store.files.manifest import BY_ROW, EVERYWHERE, ColumnState

Sharding = str | int | Mapping[str, str | int] | None
_SMALL_BYTES = 1 << 20


class Layout:
    """With `whole`, each rank can read all rows, and only caches and indexes are shared out."""

    def __init__(self, rank: int, size: int, servers: int, sharding: Sharding) -> None:
        self.rank, self.size, self.servers = rank, size, servers
        self.whole, self._sharding = False, sharding
        self.holders = range(size - servers if servers else 0, size)
        # The one that this rank reads a replicated table from.
        self.replica = rank if rank in self.holders else self.holders[rank % len(self.holders)]
        for kind in sharding.values() if isinstance(sharding, Mapping) else [sharding]:
            self.check(kind)

    def check(self, kind: Any) -> None:
        is_rank = isinstance(kind, Integral) and not isinstance(kind, bool)
        if kind not in (self.holders if is_rank else (None, "row", "table", "replicated")):
            raise BadValueError(
                f'sharding must be "row", "table", "replicated" or a rank from {self.holders[0]} '
                f"to {self.holders[-1]}, not {kind!r}"
            )

    def choose(self, name: str, kind: Any, now: int | None, others: Iterable[ColumnState]) -> int:
        """A table's home: as asked here or at opening, or else as it is `now` if that can be."""
        if kind is None:
            given = self._sharding
            kind = given.get(name, given.get("*")) if isinstance(given, Mapping) else given
        if kind is None:
            kind = {None: "row", BY_ROW: "row", EVERYWHERE: "replicated"}.get(now, "table")
        if kind != "table":
            return BY_ROW if kind == "row" else EVERYWHERE if kind == "replicated" else int(kind)
        if now is not None and now in self.holders:
            return now
        # Even an empty table brings load, by the width of its rows.
        weights = dict.fromkeys(self.holders, 0)
        for other in others:
            if other.home in weights:
                weights[other.home] += other.count * other.width + other.row_width * 65_536
        return min(weights, key=weights.__getitem__)

    def home(self, state: ColumnState) -> int:
        if not self.whole:
            return state.home
        return EVERYWHERE if state.count * state.row_width <= _SMALL_BYTES else BY_ROW

    def by_hash(self, keys: Array) -> Array:
        """Ranges of the order of segments, so that a shard's files have a range of their own."""
        hashing.to_hashes(hashes := keys.copy())
        return np.asarray(self.holders[0] + (((hashes >> 32) + 2**31) * len(self.holders) >> 32))

    def owners(self, keys: Array, homes: Any) -> Array:
        """The rank to read each key from. `homes` has one for all keys, or one for each."""
        of_whole_tables = np.where(homes < 0, self.replica, homes)
        return np.where(homes == BY_ROW, self.by_hash(keys), of_whole_tables)

    def shares(self, keys: Array, home: int, to_all_replicas: bool = False) -> list[Array]:
        """For each rank, the places of its keys."""
        if home == EVERYWHERE and to_all_replicas:
            return [np.arange(len(keys) * (rank in self.holders)) for rank in range(self.size)]
        owners = self.owners(keys, home).astype(np.uint16)
        ends = np.cumsum(np.bincount(owners, minlength=self.size))
        return np.split(np.argsort(owners, kind="stable"), ends[:-1])
