"""The public Index and Hits."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.api import requests
from embertier.api.indexes import Answer
from embertier.api.keys import MaybeDevice, as_keys, is_tensor
from embertier.api.table import Table
from embertier.errors import BadTypeError, NotFoundError
from embertier.search.attributes import KEY
from embertier.store.options import whole_number

Where = str | Sequence[str | None] | None
Params = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


class Hits:
    """`keys` and `scores` are [queries, k], best first. Row i has `counts[i]` valid ones.

    The rest score -inf. They are tensors if the queries were.
    """

    def __init__(self, answer: Answer, table: Table, device: MaybeDevice) -> None:
        found: Sequence[Any] = answer.found
        if device is not None:
            found = [sys.modules["torch"].as_tensor(part, device=device) for part in found]
        self.keys, self.scores, self.counts = found
        self._table, self._attributes = table, answer.attributes

    def __repr__(self) -> str:
        return f"<Hits: {int(self.counts.sum())} for {len(self.counts)} queries>"

    def to_arrow(self, columns: Sequence[str] | None = None) -> Any:
        """A row for each valid hit: `query` (its number), `key`, `score`, and attributes.

        `key` has the original strings of a string table. `columns` picks attributes; by default
        all come. One that is named "query" or "score" gets a trailing underscore.
        """
        known = self._attributes.types
        asked = known if columns is None else [columns] if isinstance(columns, str) else columns
        names = [name for name in dict.fromkeys(asked) if name != KEY]
        if unknown := [name for name in names if name not in known]:
            raise NotFoundError(
                f"there is no attribute {unknown[0]!r}; there are: {', '.join(known) or 'none'}"
            )
        keys, scores, counts = (
            part.numpy(force=True) if is_tensor(part) else part
            for part in (self.keys, self.scores, self.counts)
        )
        valid = np.arange(keys.shape[1]) < counts[:, None]
        ids = keys = keys[valid]
        if self._table.key_type == "str":
            ids = pa.array(self._table.ids(keys), pa.string())
        result = {"query": valid.nonzero()[0], KEY: ids, "score": scores[valid]}
        for name, values in zip(names, self._attributes.shown(keys, names), strict=True):
            while name in result:
                name += "_"
            result[name] = values
        return pa.table(result)


class Index:
    """The best rows of a table for a query. Get one from `Store.create_index` or `Store.index`.

    It always shows the table as it is. Any number of threads may search at once.
    """

    def __init__(self, table: Table) -> None:
        self.table, self._backend, self._indexes = table, table._backend, table._backend.indexes

    def __repr__(self) -> str:
        return f"<Index of {self.table!r}>"

    @property
    def metric(self) -> str:
        """Either "dot" or "cosine"."""
        if not (metric := self._indexes.metric(self.table.name)):
            raise NotFoundError(f"table {self.table.name!r} has no index any more")
        return metric

    @property
    def bits(self) -> int:
        """How many bits it keeps of each value: 8 or 1."""
        return self._indexes.bits(self.table.name) if self.metric else 0

    def set_attributes(self, attributes: Any) -> None:
        """Set the given columns for the keys in the column "key". Others keep their values.

        It takes Arrow, pandas or a dict of columns, and is a write like any other. A key need not
        have a row yet.

            index.set_attributes({"key": [7, 9], "year": [1999, None], "tags": [["a"], []]})
        """
        with self._backend.checking():
            given = requests.as_attributes(attributes, self.table.key_type)
        self._indexes.set_attributes(self.table.name, given)

    def attributes(self, keys: Any = None) -> Any:
        """An Arrow table of `key` and all attributes, with nulls where none was set.

        It has a row for each of some keys, or else for each of the table's.
        """
        table, _ = self.table, self.metric  # which raises if the index is gone
        with self._backend.checking():
            given = as_keys(table.keys() if keys is None else keys, table.key_type)
        ids, known = given.flat, self._indexes.attributes(table.name)
        if table.key_type == "str":
            texts = table.ids(given.flat)  # on ranks, all must ask
            ids = pa.array(
                map(given.shown, range(len(ids))) if given.strings else texts, pa.string()
            )
        columns = zip(known.types, known.take(given.flat, list(known.types)), strict=True)
        return pa.table({KEY: ids, **dict(columns)})

    def calibrate(self, queries: Any, k: int = 1000) -> None:
        """Make `recall` hold for queries like these. A few hundred are enough.

        The sample is saved with the next commit, and used again whenever the index is rebuilt.
        """
        with self._backend.checking():
            sample = requests.as_vectors(queries, self.table.dim)
            k = whole_number(k, "k", 1, requests.MAX_HITS)
        self._indexes.calibrate(self.table.name, sample, k)

    def search(
        self,
        queries: Any,
        k: int = 10,
        recall: float = 0.95,
        *,
        where: Where = None,
        params: Params = None,
        exclude: Sequence[Any] | None = None,
    ) -> Hits:
        """The k best eligible rows for each of the queries [n, dim]. `recall=1` is exact.

        `where` and its `params` are one for the batch, or a list with one for each query.
        `exclude` has the keys to leave out for each query.

            hits = index.search(queries, k=100, where="year >= :y", params={"y": 2000})
        """
        with self._backend.checking():
            vectors, key_type = requests.as_vectors(queries, self.table.dim), self.table.key_type
            request = requests.as_request(vectors, k, recall, where, params, exclude, key_type)
            device = queries.device if is_tensor(queries) else None
            return Hits(self._indexes.search(self.table.name, request, device), self.table, device)

    def similar(
        self,
        keys: Any,
        k: int = 10,
        recall: float = 0.95,
        *,
        where: Where = None,
        params: Params = None,
        exclude: Sequence[Any] | None = None,
    ) -> Hits:
        """`search` with the rows of some keys as queries, each without itself."""
        with self._backend.checking():
            checked = as_keys(keys, key_type := self.table.key_type)
            if len(checked.shape) > 1:
                raise BadTypeError(f"similar takes a flat list of keys, not shape {checked.shape}")
            vectors = np.empty((len(flat := checked.flat), self.table.dim), np.float32)
            request = requests.as_request(vectors, k, recall, where, params, exclude, key_type)
            others = request.exclude or [flat[:0]] * len(flat)
            request.exclude = list(map(np.append, others, flat))
            device = keys.device if is_tensor(keys) else None
            answer = self._indexes.similar(self.table.name, checked, request, device)
        return Hits(answer, self.table, device)

    def stats(self) -> dict[str, Any]:
        """`rows`, `changed_rows` since its build, whether it is `rebuilding`, `bytes` by tier."""
        return dict(self._indexes.stats(self.table.name))
