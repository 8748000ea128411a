"""The indexes of the store of this process. Search is imported only when one is first used."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from embertier.api.keys import Keys, MaybeDevice
from embertier.errors import BadValueError, NotFoundError
from embertier.kernels.layout import ABSENT, Array
from embertier.store.engine import Engine

if TYPE_CHECKING:
    import pyarrow as pa

    from embertier.search.attributes import Attributes
    from embertier.search.live import LiveIndex
    from embertier.search.loaded import LoadedIndex
    from embertier.search.memory import IndexMemory
    from embertier.search.query import Found
    from embertier.search.saved import Description
    from embertier.search.searching import Request

Frame = Callable[[], AbstractContextManager[object]]
Share = Callable[[str, "Attributes", Array], Array]  # which keys of a table its index is for
_MAX_SAMPLE, _MAX_CALIBRATED_K = 512, 16_384


def check_metric(table: str, existing: str, wanted: str) -> None:
    """`existing` is empty if the table has no index."""
    if existing and existing != wanted:
        raise BadValueError(f"the index of {table!r} is by {existing}, not {wanted}")


class Columns(NamedTuple):
    """Attributes to set."""

    keys: Array
    values: "dict[str, pa.Array]"


class Answer(NamedTuple):
    found: "Found"
    attributes: "Attributes"  # as they were then


class IndexStats(TypedDict):
    rows: int
    changed_rows: int
    bytes: dict[str, int]
    rebuilding: bool


class LocalIndexes:
    def __init__(self, engine: Engine, share: Share | None) -> None:
        self._engine, self._catalog, self._share = engine, engine.catalog, share
        self._live: dict[str, LiveIndex] = {}
        self._attributes: dict[str, Attributes] = {}
        self._memory: IndexMemory | None = None
        self._frame: Frame = nullcontext
        engine.participants.append(self._before_commit)

    def live(self, table: str) -> "LiveIndex":
        if table not in self._live:
            from embertier.search.live import LiveIndex
            from embertier.search.memory import IndexMemory

            with self._catalog.writing:
                self._memory = self._memory or IndexMemory(self._engine)
                share = partial(self._share, table) if self._share else None
                live = LiveIndex(self._engine, self._memory, table, share, lambda: self._frame())
                self._live.setdefault(table, live)
        return self._live[table]

    def land_within(self, frame: Frame) -> None:
        self._frame = frame

    def _description(self, table: str) -> "Description | None":
        with self._catalog.writing:
            if not (files := self._catalog.table(table).rows.files):
                return None
            from embertier.search.saved import Description

            return Description.among(self._engine.folder, files)

    def metric(self, table: str) -> str:
        return known.metric if (known := self._description(table)) else ""

    def bits(self, table: str) -> int:
        return known.bits if (known := self._description(table)) else 0

    def attributes(self, table: str) -> "Attributes":
        """Without loading the index."""
        from embertier.search.attributes import Attributes

        with self._catalog.writing:
            files, earlier = self._catalog.table(table).rows.files, self._attributes.get(table)
            self._attributes[table] = Attributes(self._engine.folder, files, earlier)
            return self._attributes[table]

    def create(
        self, table: str, metric: str, bits: int | None, given: Columns | None, exist_ok: bool
    ) -> None:
        if not (existing := self.metric(table)):
            self.live(table).create(metric, bits or 8, given)
        elif not exist_ok:
            raise BadValueError(f"table {table!r} has an index; pass exist_ok=True to use it")
        check_metric(table, existing, metric)
        if existing and bits not in (None, self.bits(table)):
            raise BadValueError(f"the index of {table!r} has bits={self.bits(table)}, not {bits}")
        self.load(table)
        if existing and given:
            self.set_attributes(table, given)

    def drop(self, table: str) -> None:
        self.live(table).drop()

    def load(self, table: str) -> None:
        with self.live(table).holding():
            pass

    def stats(self, table: str) -> IndexStats:
        with (live := self.live(table)).holding() as loaded:
            rows, drift, sizes = loaded.view.rows, loaded.view.drift, loaded.sizes()
        return IndexStats(rows=rows, changed_rows=drift, bytes=sizes, rebuilding=live.is_rebuilding)

    def set_attributes(self, table: str, given: Columns) -> None:
        self.live(table).set_attributes(*given)

    def calibrate(self, table: str, queries: Array, k: int) -> None:
        picks = np.linspace(0, len(queries), min(len(queries), _MAX_SAMPLE), False).astype(np.int64)
        self.live(table).calibrate(queries[picks], min(k, _MAX_CALIBRATED_K))

    def search(self, table: str, request: "Request", device: MaybeDevice) -> Answer:
        with self.live(table).holding(self._texts(table, request, device)) as loaded:
            loaded.check_dim(request.vectors)
            return self._answer(loaded, request, device)

    def similar(self, table: str, keys: Keys, request: "Request", device: MaybeDevice) -> Answer:
        with self.live(table).holding(self._texts(table, request, device)) as loaded:
            loaded.check_dim(request.vectors)
            fetched = self._catalog.ram.lookup(loaded.column, keys.flat, request.vectors)
            if len(missing := np.flatnonzero(fetched.sources == ABSENT)):
                raise NotFoundError(f"table {table!r} has no key {keys.shown(missing[0])!r}")
            return self._answer(loaded, request, device)

    def _texts(self, table: str, request: "Request", device: MaybeDevice) -> Mapping[str, int]:
        """With how many filters the host will find the rows for."""
        is_on_gpu = self._catalog.gpu and device == self._catalog.gpu.device.where
        loaded = self.live(table).loaded
        is_on_gpu = is_on_gpu and not (loaded and loaded.description.bits == 1)
        return dict.fromkeys(request.texts, 0) if is_on_gpu else request.texts

    def _answer(self, loaded: "LoadedIndex", request: "Request", device: MaybeDevice) -> Answer:
        from embertier.search import searching

        gpu, found = self._catalog.gpu, None
        suits = loaded.column.placement.gpu and loaded.description.bits == 8
        if gpu and suits and device == gpu.device.where and self._memory:
            from embertier.search.gpu import on_device

            found = on_device(loaded, request, gpu, self._memory)
        found = found or searching.on_host(loaded, request, self._catalog.ram.workers)
        return Answer(found, loaded.masks.attributes)

    def _before_commit(self) -> None:
        for live in self._live.values():
            live.before_commit()

    def compact(self) -> None:
        for name, table in self._catalog.tables.items():
            if table.rows.files:
                self.live(name).compact()

    def held_bytes(self, table: str) -> dict[str, int]:
        """What a table's index takes of the budgets."""
        loaded = self._live[table].loaded if table in self._live else None
        sizes = loaded.sizes() if loaded and not loaded.watch.lost else {}
        return {tier: sizes.get(tier, 0) for tier in ("gpu", "ram")}

    def tidy(self) -> None:
        """Free the indexes that are gone: with their table, by a rollback or by closing."""
        for live in list(self._live.values()):
            live.tidy()
