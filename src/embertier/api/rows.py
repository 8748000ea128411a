"""The rows of the store of this process. A read begins at its table's closest cache."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager

import numpy as np

from embertier.api.keys import Keys, MaybeDevice
from embertier.kernels.layout import Array
from embertier.store import ids, tables
from embertier.store.engine import Engine
from embertier.store.files.manifest import IDS
from embertier.store.tiers.column import FeedBatch
from embertier.store.tiers.tier import Fetched, Values


class LocalRows:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._catalog = engine, engine.catalog

    def reading(self, pools: bool = False) -> AbstractContextManager[object]:
        return self._catalog.reading.shared()

    def device(self, table: str) -> MaybeDevice:
        gpu = self._catalog.gpu
        return gpu.device.where if gpu and self._catalog.table(table).rows.placement.gpu else None

    def lookup(self, table: str, keys: Values, out: "Values | None") -> Fetched:
        column = self._catalog.table(table).rows
        return self._catalog.closest(column).lookup(column, keys, out)

    def lookup_many(self, keys: Mapping[str, Values]) -> dict[str, Values]:
        """One pass for the tables on the GPU, and one for each form among the others."""
        catalog, parts = self._catalog, list(keys.values())
        columns = [catalog.table(name).rows for name in keys]
        kinds = [None if catalog.gpu and c.placement.gpu else c.form for c in columns]
        if kinds and kinds.count(kinds[0]) == len(kinds):
            found = catalog.closest(columns[0]).lookup_many(columns, parts)
            return dict(zip(keys, found, strict=True))
        groups, rows = defaultdict[object, dict[str, Values]](dict), dict(keys)
        for kind, name, part in zip(kinds, keys, parts, strict=True):
            groups[kind][name] = part
        for group in groups.values():
            rows |= self.lookup_many(group)
        return rows

    def ids(self, table: str, keys: Array) -> list[str | None]:
        return ids.recall(self._catalog.ram, self._catalog.table(table).columns[IDS], keys)

    def pool(
        self, table: str, keys: Values, offsets: Values, weights: "Values | None", mean: bool
    ) -> "Values | None":
        column = self._catalog.table(table).rows
        return self._catalog.closest(column).pool(column, keys, offsets, weights, mean)

    def upsert(self, table: str, keys: Keys, rows: Values) -> None:
        live = self._catalog.table(table)
        if not isinstance(rows, np.ndarray):
            if not keys.strings and tables.upsert_on_gpu(self._engine, live, keys.flat, rows):
                return
            rows = rows.numpy(force=True)
        tables.upsert(self._engine, live, keys.flat, keys.strings, rows)

    def delete(self, table: str, keys: Array) -> None:
        tables.delete(self._engine, self._catalog.table(table), keys)

    def count(self, table: str) -> int:
        return self._catalog.table(table).rows.count

    def keys(self, table: str, shares: Array | None) -> Array:
        return tables.keys_of(self._engine, table, shares)

    def prefetch(self, table: str, keys: Array) -> Future[None]:
        return self._engine.warmer.prefetch([(self._catalog.table(table).rows, keys)])

    def scan(self, table: str) -> Iterator[tuple[Array, Array]]:
        return tables.scan(self._engine, table)

    def changes(self, table: str, since: int) -> Iterator[FeedBatch]:
        return tables.changes(self._engine, table, since)
