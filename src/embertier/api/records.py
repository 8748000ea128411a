"""Rows as they are stored, for those who copy them from one store to another, byte for byte."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from embertier.api.indexes import LocalIndexes
from embertier.errors import BadValueError
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import RECORD_HEAD, Array
from embertier.store import ids
from embertier.store.engine import Engine
from embertier.store.files.manifest import IDS, ROWS
from embertier.store.files.segment import keys_in, row_addresses, stamps_in
from embertier.store.tiers.column import Change, Column, FeedBatch
from embertier.store.upkeep.recoding import Draft


class Records:
    """A `role` names a table's rows or its strings. Rows are uint8, without training state."""

    def __init__(self, engine: Engine, indexes: LocalIndexes) -> None:
        self._engine, self._indexes = engine, indexes

    def _column(self, table: str, role: str) -> Column:
        columns = self._engine.catalog.table(table).columns
        if role not in (ROWS, IDS) or role not in columns:
            raise BadValueError(f"its table has no column {role!r:.40}")
        return columns[role]

    def row_width(self, table: str, role: str) -> int:
        return self._column(table, role).row_width

    def changes(self, table: str, role: str, since: int) -> Iterator[FeedBatch]:
        """Of a reader. Each batch overwrites the one before."""
        column = self._column(table, role)
        for batch in column.disk.scan(since):
            rows = batch[:, RECORD_HEAD:][:, : column.row_width]
            yield FeedBatch(keys_in(batch), rows, stamps_in(batch) & 1 == 1)

    def write(self, table: str, role: str, keys: Array, rows: Array | None) -> None:
        """With no rows, this deletes the keys."""
        with self._engine.writing():
            column, distinct, stored = self._column(table, role), Distinct(keys), None
            if rows is not None:
                stored = np.zeros((len(rows), column.width), np.uint8)
                stored[:, : column.row_width] = rows
                if role == ROWS and not np.isfinite(column.decode(row_addresses(stored))).all():
                    raise BadValueError("it has a value that is not finite")
            self._engine.writer.apply([Change(column, distinct.keys, stored, distinct.last)])

    def drop_older(self, table: str, roles: Sequence[str], version: int) -> None:
        """Delete the rows that have not been written since a version."""
        with self._engine.writing():
            columns = self._engine.catalog.table(table).columns
            for column in (columns[role] for role in roles if role in columns):
                self._engine.writer.flush([column])
                for batch in column.disk.scan():
                    if (old := stamps_in(batch) >> 1 <= version).any():
                        self._engine.writer.apply([Change(column, keys_in(batch)[old])])

    def attach(self, table: str, files: Mapping[str, bytes | None]) -> None:
        """Change the files of an index's attributes."""
        with self._engine.writing():
            self._indexes.live(table).attach(files)

    def ids(self, table: str, keys: Array) -> list[str | None]:
        """Those that this process's own folder has."""
        with (catalog := self._engine.catalog).reading.shared():
            return ids.recall(catalog.ram, self._column(table, IDS), keys)

    def rounded(self, table: str, rows: Array) -> Array:
        """Float32 rows as a table would give them back."""
        return self._column(table, ROWS).rounded(rows)

    def check(self, table: str, keys: Array, rows: Array) -> None:
        """Refuse float32 rows that overflow a table's dtype."""
        self._column(table, ROWS).encode(keys, rows)

    def draft(self, path: Path, replaced: Mapping[str, bytes]) -> Draft:
        """A copy whose dtypes are still to be chosen, with some attached files replaced."""
        return Draft(self._engine.catalog, path, replaced)

    def arrange(self, names: Sequence[str]) -> None:
        """Put the tables in this order. That is a pending write, even if they are in it."""
        with self._engine.at_rest():
            catalog = self._engine.catalog
            catalog.tables, catalog.pending = {name: catalog.tables[name] for name in names}, True
