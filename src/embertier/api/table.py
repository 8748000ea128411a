"""The public Table."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from embertier.api import reads
from embertier.api.keys import as_keys
from embertier.api.values import as_floats, is_mean
from embertier.kernels.layout import Array
from embertier.store import ids, tables
from embertier.store.engine import Engine
from embertier.store.files.manifest import IDS, ColumnState
from embertier.store.options import whole_number
from embertier.train import vocabulary

if TYPE_CHECKING:
    from embertier.api.store import Store


class Table:
    """A map from 64-bit keys to rows of `dim` values. Get one from a `Store`.

    Keys may be lists, NumPy, pandas or Arrow arrays, or tensors, of any shape. A tensor in gives a
    tensor out, on the same device. Any number of threads may use a table at once.
    """

    def __init__(self, store: "Store", engine: Engine, name: str) -> None:
        self._store = store  # a table keeps its store open
        self._engine, self._catalog, self._name = engine, engine.catalog, name

    @property
    def _state(self) -> ColumnState:
        return self._catalog.table(self._name).rows.state

    @property
    def name(self) -> str:
        return self._name

    @property
    def dim(self) -> int:
        return self._state.dim

    @property
    def dtype(self) -> str:
        """How rows are stored. Reads always give float32."""
        return self._state.dtype

    @property
    def default(self) -> float:
        """Every value of a missing key's row."""
        return self._state.default

    @property
    def key_type(self) -> str:
        return self._catalog.table(self._name).key_type

    def __len__(self) -> int:
        """The exact number of rows, pending writes included."""
        return self._catalog.table(self._name).rows.count

    def _counts(self) -> dict[str, int]:
        return {role: own.count for role, own in self._catalog.table(self._name).columns.items()}

    def _collision_rate(self) -> float:
        return vocabulary.collision_rate(self._store._hashing_counts(self._name))

    def __repr__(self) -> str:
        if self._name not in self._catalog.tables:
            return f"<Table {self._name!r}, dropped or closed>"
        return f"<Table {self._name!r}: {len(self):,} x {self.dim} {self.dtype}>"

    def lookup(self, keys: Any, out: Any = None) -> Any:
        """The float32 rows, of shape `keys.shape + (dim,)`. A missing key gives the default.

        rows = table.lookup([3, 1, 3])
        """
        catalog = self._catalog
        with catalog.reading.shared():
            return reads.lookup(catalog, catalog.table(self._name), keys, out, False)

    def find(self, keys: Any) -> tuple[Any, Any]:
        """The rows as `lookup` gives them, and a bool for each key: whether it has a row."""
        catalog = self._catalog
        with catalog.reading.shared():
            rows, found = reads.lookup(catalog, catalog.table(self._name), keys, None, True)
        return rows, found

    def pool(self, keys: Any, offsets: Any, mode: str = "sum", weights: Any = None) -> Any:
        """One row for each bag `keys[offsets[i]:offsets[i + 1]]`: the "sum" or the "mean".

        Rows are multiplied by their `weights` and added in order; the mean divides by the number
        of keys. An empty bag gives zeros, and a missing key counts as the default row.

            bags = table.pool([3, 1, 4, 1], offsets=[0, 3, 4])
        """
        catalog, mean = self._catalog, is_mean(mode)
        with catalog.reading.shared():
            table = catalog.table(self._name)
            return reads.pool(catalog, table, keys, offsets, weights, mean)

    def prefetch(self, keys: Any) -> Future[None]:
        """Start loading these rows into the caches. The future ends when they are there."""
        table = self._catalog.table(self._name)
        return self._engine.warmer.prefetch([(table.rows, as_keys(keys, table.key_type)[0])])

    def upsert(self, keys: Any, rows: Any) -> None:
        """Set rows, of shape `keys.shape + (dim,)`. Of duplicate keys the last wins.

        All of them change at once, or none if this raises. Other processes see them after a commit.
        """
        with self._engine.writing():
            table = self._catalog.table(self._name)
            flat, shape, strings = as_keys(keys, table.key_type)
            if (
                strings
                or len(shape) != 1
                or not tables.upsert_on_gpu(self._engine, table, flat, rows)
            ):
                values = as_floats(rows, (*shape, table.rows.dim), "rows")
                tables.upsert(
                    self._engine, table, flat, strings, values.reshape(-1, table.rows.dim)
                )

    def delete(self, keys: Any) -> None:
        """Remove rows. Keys that have none are passed over."""
        with self._engine.writing():
            table = self._catalog.table(self._name)
            tables.delete(self._engine, table, as_keys(keys, table.key_type)[0])

    def ids(self, keys: Any) -> list[Any]:
        """A flat list of the strings that keys stand for, with None where none is known.

        An integer key stands for itself.
        """
        with self._catalog.reading.shared():
            table = self._catalog.table(self._name)
            flat = as_keys(keys, table.key_type)[0]
            if IDS not in table.columns:
                return list(flat.tolist())
            return ids.recall(self._catalog.host, table.columns[IDS], flat)

    def scan(self) -> Iterator[tuple[Array, Array]]:
        """Every row once, as batches of (int64 keys, float32 rows), in no useful order.

        It shows the table as it was at this call, pending writes included, and evicts nothing.
        """
        return tables.scan(self._engine, self._name)

    def changes(self, since: int) -> Iterator[tuple[Array, Array, Array]]:
        """Batches of (keys, rows, deleted): each key that a commit after version `since` wrote.

        A key comes once, as the last commit has it. Raises ResyncError if deletions that old are
        no longer kept; `since=0` always works.
        """
        return tables.changes(self._engine, self._name, whole_number(since, "since", 0, 2**62))
