"""The rows that one batch of a model needs, from tables of one form. In training, it makes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TypeVar

import numpy as np

from embertier.errors import StateError
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import ABSENT, WANTED, Array
from embertier.store import ids
from embertier.store.catalog import Catalog
from embertier.store.engine import Engine
from embertier.store.files.manifest import IDS
from embertier.store.files.segment import row_addresses
from embertier.store.system.signals import uninterrupted
from embertier.store.tiers.column import Change, Column, Form
from embertier.store.tiers.ram_batch import Addresses
from embertier.store.tiers.tier import Claimed, Values
from embertier.train import vocabulary
from embertier.train.bags import Bags
from embertier.train.vocabulary import Vocabulary

T = TypeVar("T")
Tables = Sequence[tuple[str, Vocabulary]]


@contextmanager
def growing(engine: Engine, tables: Tables) -> Iterator[None]:
    """The frame of a forward pass in which these tables may get new rows."""
    with engine.writing() if tables else uninterrupted():
        for table in tables:
            vocabulary.prepare(engine, *table)
        yield


def columns_of(catalog: Catalog, tables: Tables, forms: list[Form]) -> list[Column]:
    columns = [catalog.table(name).rows for name, _ in tables]
    if [column.form for column in columns] != forms:
        raise StateError("a table of this layer was replaced by one of another form")
    return columns


class Batch:
    """`bounds` cuts the ids into each table's share. Read it once, with `rows` or `in_place`.

    After that, `found` says which distinct keys have a row, or is None if all have. If `learning`
    is given, the rows stay cached until their step, and the tables that it marks get new ones.
    """

    def __init__(
        self,
        engine: Engine,
        tables: Tables,
        form: Form,
        bags: Bags,
        bounds: Array,
        learning: Sequence[bool],
    ) -> None:
        self._engine, self._catalog, self._tables, self._form = engine, engine.catalog, tables, form
        keys = bags.ids
        self._ids = [keys[start:stop] for start, stop in pairwise(bounds.tolist())]
        if any(words.hash_rows for _, words in tables):
            parts = zip(tables, self._ids, strict=True)
            keys = np.concatenate([words.keys_for(part) for (_, words), part in parts])
        self.distinct = Distinct(keys, bounds)
        self.uses = self.distinct.repeats  # more, if others have deduped the ids before
        self.on_gpu = bool(self._catalog.gpu and self._catalog.options.placement(tables[0][0]).gpu)
        self.found: Array | None = None
        self.claimed: Claimed | None = None
        self._learning = [i for i, learns in enumerate(learning) if learns]
        self._spelling = None if bags.texts is None else bags.spelling
        self._flags = WANTED if learning else 0
        self._changes: list[Change] = []

    def rows(self) -> Values:
        """Float32 [distinct keys, dim], on the GPU if the tables are placed there."""
        with self._reading() as columns:
            cache = self._catalog.closest(columns[0])
            fetched = cache.gather(columns, self.distinct, self._flags)
            self.found, self.claimed = np.not_equal(fetched.sources, ABSENT), fetched.claimed
            for places, addresses in self._grow():
                new = columns[0].decode(addresses)
                fetched.rows[cache.put(places)] = cache.put(new)  # type: ignore[assignment]
        return fetched.rows

    def in_place(self, work: Callable[[Array, Array, bool], T]) -> T:
        """Work on the stored rows: given their job, their addresses and whether all have one."""
        with self._reading() as columns:
            rows = Addresses(self._catalog.ram, columns, self.distinct, self._flags)
            self.found = None if rows.were_all_cached else rows.addresses != ABSENT
            self.claimed = rows.claimed
            for places, addresses in self._grow():
                rows.addresses[places] = addresses
            return rows.use(lambda sources: work(columns[0].job[0], sources, self.found is None))

    @contextmanager
    def _reading(self) -> Iterator[list[Column]]:
        """New rows are written last, since that may evict the others."""
        engine = self._engine
        with growing(engine, [self._tables[i] for i in self._learning]):
            with engine.catalog.reading.shared():
                yield columns_of(engine.catalog, self._tables, [self._form] * len(self._tables))
            if self._changes:
                engine.writer.apply(self._changes)
        self._changes, self._ids, self._spelling = [], [], None

    def _grow(self) -> Iterator[tuple[Array, Array]]:
        """Plan the writes of training. Gives the places and addresses of each table's new rows."""
        engine, distinct, spans = self._engine, self.distinct, self.distinct.spans
        for i in self._learning:
            name, words = self._tables[i]
            if words.hash_rows:
                table = engine.catalog.table(name)
                noted = vocabulary.note_hashed(engine, table, self._ids[i], words.hash_rows)
                self._changes.append(noted)
            if self.found is None or self.found[spans[i]].all():
                continue
            places = spans[i].start + np.flatnonzero(~self.found[spans[i]])
            table = engine.catalog.table(name)
            unknown = distinct.keys[places], self.uses[places]
            admitted, stored, changes = vocabulary.admit(engine, table, words, *unknown)
            self._changes += changes
            places = places[admitted]
            self.found[places] = True
            spelling = self._spelling if IDS in table.columns and not words.hash_rows else None
            if spelling and (strings := spelling(distinct.last[places])):
                column, ram = table.columns[IDS], engine.catalog.ram
                self._changes.append(ids.remember(ram, column, strings.hashes(), strings))
            yield places, row_addresses(stored)
        if self.found is not None and self.found.all():
            self.found = None
