"""The public Index and Hits."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.api import requests
from embertier.api.keys import as_keys, is_tensor
from embertier.api.table import Table
from embertier.errors import BadTypeError, NotFoundError
from embertier.kernels.layout import ABSENT, Array
from embertier.search import searching
from embertier.search.attributes import KEY, Attributes
from embertier.search.live import LiveIndex
from embertier.search.loaded import LoadedIndex
from embertier.store.options import whole_number

Where = str | Sequence[str | None] | None
Params = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
_MAX_SAMPLE, _MAX_CALIBRATED_K = 512, 16_384


class Hits:
    """`keys` and `scores` are [queries, k], best first. Row i has `counts[i]` valid ones.

    The rest score -inf. They are tensors if the queries were.
    """

    def __init__(
        self, keys: Any, scores: Any, counts: Any, table: Table, attributes: Attributes
    ) -> None:
        self.keys, self.scores, self.counts = keys, scores, counts
        self._table, self._attributes = table, attributes

    def __repr__(self) -> str:
        return f"<Hits: {int(self.counts.sum())} for {len(self.counts)} queries>"

    def to_arrow(self, columns: Sequence[str] | None = None) -> Any:
        """A row for each valid hit: `query` (its number), `key`, `score`, and attributes.

        `key` has the original strings of a string table. `columns` picks attributes; by default
        all come. One that is named "query" or "score" gets a trailing underscore.
        """
        known = self._attributes.types
        names = (
            list(known) if columns is None else [columns] if isinstance(columns, str) else columns
        )
        names = [name for name in dict.fromkeys(names) if name != KEY]
        if unknown := [name for name in names if name not in known]:
            raise NotFoundError(
                f"there is no attribute {unknown[0]!r}; there are: {', '.join(known) or 'none'}"
            )
        keys, scores, counts = (
            own.numpy(force=True) if is_tensor(own) else own
            for own in (self.keys, self.scores, self.counts)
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

    def __init__(self, table: Table, live: LiveIndex) -> None:
        self.table, self._live = table, live

    def __repr__(self) -> str:
        return f"<Index of {self.table!r}>"

    @property
    def metric(self) -> str:
        with self._live.holding() as loaded:
            return loaded.description.metric

    def set_attributes(self, attributes: Any) -> None:
        """Set the given columns for the keys in the column "key". Others keep their values.

        It takes Arrow, pandas or a dict of columns, and is a write like any other. A key need not
        have a row yet.

            index.set_attributes({"key": [7, 9], "year": [1999, None], "tags": [["a"], []]})
        """
        self._live.set_attributes(*requests.as_attributes(attributes, self.table.key_type))

    def calibrate(self, queries: Any, k: int = 1000) -> None:
        """Make `recall` hold for queries like these. A few hundred are enough.

        The sample is saved with the next commit, and used again whenever the index is rebuilt.
        """
        sample = requests.as_vectors(queries, self.table.dim)
        picks = np.linspace(0, len(sample), min(len(sample), _MAX_SAMPLE), False).astype(np.int64)
        k = min(whole_number(k, "k", 1, requests.MAX_HITS), _MAX_CALIBRATED_K)
        self._live.calibrate(sample[picks], k)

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
        vectors, key_type = requests.as_vectors(queries, self.table.dim), self.table.key_type
        request = requests.as_request(vectors, k, recall, where, params, exclude, key_type)
        return self._search(request, queries)

    def _search(self, request: searching.Request, given: Any) -> Hits:
        with self._live.holding(request.texts) as loaded:
            return self._answer(loaded, request, given)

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
        key_type = self.table.key_type
        flat, shape, strings = as_keys(keys, key_type)
        if len(shape) > 1:
            raise BadTypeError(f"similar takes a flat list of keys, not shape {shape}")
        vectors = np.empty((len(flat), self.table.dim), np.float32)
        request = requests.as_request(vectors, k, recall, where, params, exclude, key_type)
        others = request.exclude or [flat[:0]] * len(flat)
        request.exclude = list(map(np.append, others, flat))
        return self._similar(request, keys, flat, strings)

    def _similar(self, request: searching.Request, keys: Any, flat: Array, strings: Any) -> Hits:
        with self._live.holding(request.texts) as loaded:
            loaded.check_dim(vectors := request.vectors)
            sources = self.table._catalog.host.lookup(loaded.column, flat, vectors.reshape(-1))
            if len(missing := np.flatnonzero(sources == ABSENT)):
                key = strings[missing[0]] if strings else int(flat[missing[0]])
                raise NotFoundError(f"table {self.table.name!r} has no key {key!r}")
            return self._answer(loaded, request, keys)

    def _answer(self, loaded: LoadedIndex, request: searching.Request, given: Any) -> Hits:
        catalog, found = self.table._catalog, None
        loaded.check_dim(request.vectors)
        if catalog.gpu and loaded.column.placement.gpu and catalog.gpu.device.holds(given):
            from embertier.search import gpu

            found = gpu.on_device(loaded, request, catalog.gpu, self._live.memory)
        found = found or searching.on_host(loaded, request, catalog.host.workers)
        if is_tensor(given):
            found = [sys.modules["torch"].as_tensor(own, device=given.device) for own in found]
        keys, scores, counts = found
        return Hits(keys, scores, counts, self.table, loaded.masks.attributes)

    def stats(self) -> dict[str, Any]:
        """`rows`, `changed_rows` since its build, whether it is `rebuilding`, `bytes` by tier."""
        with self._live.holding() as loaded:
            view, sizes = loaded.view, loaded.sizes()
            result = {"rows": view.rows, "changed_rows": view.drift, "bytes": sizes}
        return result | {"rebuilding": self._live.is_rebuilding}
