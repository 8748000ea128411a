"""The public Table."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from embertier.api import reads
from embertier.api.backend import Backend
from embertier.api.keys import MAX_KEYS, as_keys
from embertier.api.values import as_floats, check_out, is_mean
from embertier.errors import BadValueError
from embertier.kernels.layout import ABSENT, Array
from embertier.store.options import whole_number
from embertier.store.tiers.column import TableInfo


class Table:
    """A map from 64-bit keys to rows of `dim` values. Get one from a `Store`.

    Keys may be lists, NumPy, pandas or Arrow arrays, or tensors, of any shape. A tensor in gives a
    tensor out, on the same device. Any number of threads may use a table at once.
    """

    def __init__(self, backend: Backend, name: str) -> None:
        self._backend, self._rows, self._name = backend, backend.rows, name

    @property
    def _info(self) -> TableInfo:
        return self._backend.status.table(self._name)

    @property
    def name(self) -> str:
        """Its name in the store."""
        return self._name

    @property
    def dim(self) -> int:
        """The number of values in a row."""
        return self._info.dim

    @property
    def dtype(self) -> str:
        """How rows are stored. Reads always give float32."""
        return self._info.dtype

    @property
    def default(self) -> float:
        """Every value of a missing key's row."""
        return self._info.default

    @property
    def key_type(self) -> str:
        """Either "int" or "str"."""
        return self._info.key_type

    def __len__(self) -> int:
        """The exact number of rows, pending writes included."""
        return self._rows.count(self._name)

    def __bool__(self) -> bool:
        return self._backend.is_sharded or len(self) > 0  # without asking other ranks

    def __repr__(self) -> str:
        if self._backend.is_sharded:
            return f"<Table {self._name!r}, sharded>"
        if self._name not in self._backend.status.names:
            return f"<Table {self._name!r}, dropped or closed>"
        return f"<Table {self._name!r}: {len(self):,} x {self.dim} {self.dtype}>"

    def lookup(self, keys: Any, out: Any = None) -> Any:
        """The float32 rows, of shape `keys.shape + (dim,)`. A missing key gives the default.

        rows = table.lookup([3, 1, 3])
        """
        with self._rows.reading():
            flat, shape = reads.flat_keys(self._backend, self._name, keys)
            if out is not None:
                check_out(out, (*shape, self.dim))
            rows = self._rows.lookup(self._name, flat, out).rows
        if out is None:
            return reads.shaped(keys, shape, rows)
        if rows is not out:
            out[...] = reads.shaped(out, shape, rows)
        return out

    def find(self, keys: Any) -> tuple[Any, Any]:
        """The rows as `lookup` gives them, and a bool for each key: whether it has a row."""
        with self._rows.reading():
            flat, shape = reads.flat_keys(self._backend, self._name, keys)
            fetched = self._rows.lookup(self._name, flat, None)
        found = (fetched.sources != ABSENT).reshape(shape)
        return reads.shaped(keys, shape, fetched.rows), reads.like(keys, found)

    def pool(self, keys: Any, offsets: Any, mode: str = "sum", weights: Any = None) -> Any:
        """One row for each bag `keys[offsets[i]:offsets[i + 1]]`: the "sum" or the "mean".

        Rows are multiplied by their `weights` and added in order; the mean divides by the number
        of keys. An empty bag gives zeros, and a missing key counts as the default row.

            bags = table.pool([3, 1, 4, 1], offsets=[0, 3, 4])
        """
        backend, name = self._backend, self._name
        with self._rows.reading(pools=True):
            mean, (flat, shape) = is_mean(mode), reads.flat_keys(backend, name, keys)
            if len(shape) != 1 and not backend.is_sharded:  # where programs may rely on flattening
                raise BadValueError(
                    f"pool takes flat keys, which offsets cut into bags, not shape {shape}"
                )
            given = len(flat), shape, offsets, weights
            pooled = self._rows.pool(name, flat, *reads.bags(backend, name, *given), mean)
        if pooled is None:
            reads.checked_bags(*given)  # raises, and says what is wrong
        return reads.like(keys, pooled)

    def prefetch(self, keys: Any) -> Future[None]:
        """Start loading these rows into the caches. The future ends when they are there."""
        with self._backend.checking():
            return self._rows.prefetch(self._name, as_keys(keys, self.key_type).flat)

    def upsert(self, keys: Any, rows: Any) -> None:
        """Set rows, of shape `keys.shape + (dim,)`. Of duplicate keys the last wins.

        All of them change at once, or none if this raises. Other processes see them after a commit.
        On a sharded store the highest rank wins, and if one shard fails, roll back.
        """
        with self._backend.writing():
            checked, dim = as_keys(keys, self.key_type), self.dim
            shape = (*checked.shape, dim)
            stays = reads.on_device(self._backend, self._name, rows, "float32")
            if stays and rows.shape == shape and rows.isfinite().all():
                rows = rows.detach().contiguous()
            else:
                rows = as_floats(rows, shape, "rows")
            self._rows.upsert(self._name, checked, rows.reshape(-1, dim))

    def delete(self, keys: Any) -> None:
        """Remove rows. Keys that have none are passed over."""
        with self._backend.writing():
            self._rows.delete(self._name, as_keys(keys, self.key_type).flat)

    def ids(self, keys: Any) -> list[Any]:
        """A flat list of the strings that keys stand for, with None where none is known.

        An integer key stands for itself.
        """
        with self._rows.reading():
            flat = as_keys(keys, self.key_type).flat
            return flat.tolist() if self.key_type == "int" else self._rows.ids(self._name, flat)

    def scan(self) -> Iterator[tuple[Array, Array]]:
        """Every row once, as batches of (int64 keys, float32 rows), in no useful order.

        It shows the table as it was at this call, pending writes included, and evicts nothing.
        """
        return self._rows.scan(self._name)

    def keys(self) -> Array:
        """Every key once, as int64, in no useful order. Like `scan`, it evicts nothing."""
        with self._backend.checking():
            return self._rows.keys(self._info.name, None)

    def sample(self, n: int, seed: int = 0) -> Array:
        """So many of its keys, each drawn evenly from all. It reads the whole table once.

        The result depends only on the seed and on which keys there are.

            negatives = table.sample(4096, seed=step)
        """
        with self._backend.checking():
            random = np.random.default_rng(whole_number(seed, "seed", 0, 2**64 - 1))
            shares = random.random(whole_number(n, "n", 0, MAX_KEYS))
            return self._rows.keys(self._info.name, shares)

    def to_arrow(self) -> Any:
        """`scan` as a `RecordBatchReader` of `key` and `row`.

        A string table gives its strings, or null for a row that is deleted meanwhile.
        """
        import pyarrow as pa

        dim, has_strings = self.dim, self.key_type == "str"
        kind = pa.string() if has_strings else pa.int64()
        schema = pa.schema({"key": kind, "row": pa.list_(pa.float32(), dim)})

        def converted(batch: tuple[Array, Array]) -> Any:
            keys, rows = batch
            ids = self._backend.records.ids(self._name, keys) if has_strings else keys.copy()
            lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), dim)
            return pa.record_batch([pa.array(ids, kind), lists], schema=schema)

        return pa.RecordBatchReader.from_batches(schema, map(converted, self.scan()))

    def changes(self, since: int) -> Iterator[tuple[Array, Array, Array]]:
        """Batches of (keys, rows, deleted): each key that a commit after version `since` wrote.

        A key comes once, as the last commit has it. Raises ResyncError if deletions that old are
        no longer kept; `since=0` always works.
        """
        batches = self._rows.changes(self._name, whole_number(since, "since", 0, 2**62))
        return (batch[:] for batch in batches)  # as plain tuples
