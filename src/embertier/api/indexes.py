"""The indexes that a store has open. Search is imported only when one is first used."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from embertier.errors import BadValueError
from embertier.store.engine import Engine

if TYPE_CHECKING:
    from embertier.api.index import Index
    from embertier.api.table import Table
    from embertier.search.live import LiveIndex
    from embertier.search.memory import IndexMemory


class Indexes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._live: dict[str, LiveIndex] = {}
        self._room: IndexMemory | None = None
        self.share_of: Callable[[str], Any] = lambda _: None  # by table, for a rank that reads all
        # A rebuild lands inside this, which a server makes wait until no long read is running.
        self.between_reads: Callable[[], AbstractContextManager[object]] = nullcontext

    def _of(self, name: str) -> "LiveIndex":
        from embertier.search.live import LiveIndex
        from embertier.search.memory import IndexMemory

        if name not in self._live:
            with self._engine.catalog.writing:
                self._room = self._room or IndexMemory(self._engine)
                given = self._room, name, self.share_of(name), lambda: self.between_reads()
                self._live.setdefault(name, LiveIndex(self._engine, *given))
        return self._live[name]

    def open(self, table: "Table") -> "Index":
        from embertier.api.index import Index

        with (live := self._of(table.name)).holding():
            return Index(table, live)

    def create(self, table: "Table", metric: Any, attributes: Any, exist_ok: bool) -> "Index":
        from embertier.api.requests import as_attributes

        if metric not in ("dot", "cosine"):
            raise BadValueError(f'metric must be "dot" or "cosine", not {metric!r}')
        given = None if attributes is None else as_attributes(attributes, table.key_type)
        if not self._engine.catalog.table(table.name).rows.files:
            self._of(table.name).create(metric, given)
            return self.open(table)
        if not exist_ok:
            raise BadValueError(f"table {table.name!r} has an index; pass exist_ok=True to use it")
        if (index := self.open(table)).metric != metric:
            raise BadValueError(f"the index of {table.name!r} is by {index.metric}, not {metric}")
        if given:
            self._of(table.name).set_attributes(*given)
        return index

    def drop(self, name: str) -> None:
        self._of(name).drop()

    def metric(self, name: str) -> str:
        """Of a table's index, or "" if it has none. This does not load the index."""
        from embertier.search.saved import Description

        files = self._engine.catalog.table(name).rows.files
        return Description.among(self._engine.folder, files).metric if files else ""

    def attach(self, name: str, files: Mapping[str, Any]) -> None:
        """Change the files of a table's attributes, as another store did."""
        with self._engine.writing():
            self._of(name).attach(files)

    def before_commit(self) -> None:
        for live in self._live.values():
            live.before_commit()

    def compact(self) -> None:
        for name, table in self._engine.catalog.tables.items():
            if table.rows.files:
                self._of(name).compact()

    def held_bytes(self, name: str) -> dict[str, int]:
        """What a table's index takes of the budgets."""
        loaded = self._live[name].loaded if name in self._live else None
        sizes = loaded.sizes() if loaded and not loaded.watch.lost else {}
        return {tier: sizes.get(tier, 0) for tier in ("gpu", "ram")}

    def tidy(self) -> None:
        """Free the indexes that are gone: with their table, by a rollback or by closing."""
        for live in list(self._live.values()):
            live.tidy()
