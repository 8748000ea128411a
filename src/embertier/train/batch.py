"""The rows that one batch of a model needs, from tables of one form. In training, it makes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from embertier.errors import StateError
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import ABSENT, MISS, WANTED, Array
from embertier.store import ids
from embertier.store.engine import Engine
from embertier.store.files.manifest import IDS
from embertier.store.files.segment import found_addresses, row_addresses
from embertier.store.system.signals import uninterrupted
from embertier.store.tiers.column import RAM, Change, Column
from embertier.train import vocabulary
from embertier.train.vocabulary import Vocabulary

# Gives the keys and strings of those of the batch's ids at some places that came as strings.
Spelling = Callable[[Array], tuple[Array, ids.Strings | None]]


class Batch:
    """`bounds` cuts the ids into each table's share. Read it once, with `rows` or `visit`.

    After that, `found` says which distinct keys have a row, or is None if all have.
    """

    def __init__(
        self,
        engine: Engine,
        tables: Sequence[tuple[str, Vocabulary]],
        form: tuple[int, int],
        raw_ids: Array,
        bounds: Array,
    ) -> None:
        self._engine, self._catalog, self._tables, self._form = engine, engine.catalog, tables, form
        self._ids = [raw_ids[start:stop] for start, stop in pairwise(bounds.tolist())]
        keys = raw_ids
        if any(own.hash_rows for _, own in tables):
            parts = zip(tables, self._ids, strict=True)
            keys = np.concatenate([own.keys_for(part) for (_, own), part in parts])
        self.distinct = Distinct(keys, bounds)
        self.uses = self.distinct.repeats  # more, if others have deduped the ids before
        self.shares = [slice(*span) for span in pairwise(self.distinct.bounds.tolist())]
        self.on_gpu = bool(self._catalog.gpu and self._catalog.options.placement(tables[0][0]).gpu)
        self.found: Array | None = None
        self._learning: list[int] = []
        self._spelling: Spelling | None = None
        self._flags = 0
        self._changes: list[Change] = []

    def train(self, learning: Sequence[bool], spelling: Spelling | None) -> None:
        """Reading will keep the rows cached until their step, and make rows for some tables."""
        self._learning = [i for i, learns in enumerate(learning) if learns]
        self._spelling, self._flags = spelling, WANTED

    def rows(self) -> Any:
        """Float32 [distinct keys, dim], on the GPU if the tables are placed there."""
        gpu, distinct, dim = self._catalog.gpu, self.distinct, self._form[1]
        if not (gpu and self.on_gpu):
            decoded: list[Array] = []
            self.visit(lambda column, addresses: decoded.append(column.decode(addresses)))
            return decoded[0]
        with self._reading() as columns:
            rows = gpu.device.floats(len(distinct.keys) * dim).view(-1, dim)
            self.found = np.empty(len(distinct.keys), bool)
            for column, own in zip(columns, self.shares, strict=True):
                wanted = distinct.keys[own], distinct.repeats[own]
                self.found[own] = gpu.read(column, *wanted, rows[own], self._flags)
            for places, addresses in self._grow():
                rows[places] = gpu.device.put(columns[0].decode(addresses))
        return rows

    def visit(self, use: Callable[[Column, Array], None]) -> None:
        """Call `use` with a column of the tables' form and each row's address on the host."""
        host, keys = self._catalog.host, self.distinct.keys
        with self._reading() as columns:
            flags = host.slots.allowed(self._flags, columns[0].width, len(keys))
            addresses, shares = np.empty_like(keys), list(zip(columns, self.shares, strict=True))
            marks = flags if host.slots.overflowed else 0  # until then, nothing is evicted
            with host.latch.exclusive() if marks else host.latch.shared():
                lacking = [
                    host.slots.use(c.number, keys[s], marks, addresses[s]) for c, s in shares
                ]
                changes = host.changes
            offers = []
            for i, (column, own) in enumerate(shares):
                if lacking[i]:
                    offers.append(self._read_missed(column, own, addresses[own]))
                else:
                    column.hits[RAM] += len(self._ids[i])
            self.found = addresses != ABSENT if offers else None
            for places, new in self._grow():
                addresses[places] = new
            if self.found is not None and self.found.all():
                self.found = None
            with host.latch.shared():
                # Unless they are looked up again, the addresses of the hits are no longer safe.
                held = changes != host.changes and [
                    self._follow(column, keys[own], addresses[own]) for column, own in shares
                ]
                use(columns[0], addresses)
            del held
            for column, missed, uses, rows, found in offers:
                host.admit(column, missed[found], uses[found], rows[found], flags)

    @contextmanager
    def _reading(self) -> Iterator[list[Column]]:
        """New rows are written last, since that may evict the others."""
        engine = self._engine
        with engine.writing() if self._learning else uninterrupted():
            for i in self._learning:
                vocabulary.prepare(engine, *self._tables[i])
            with engine.catalog.reading.shared():
                columns = [engine.catalog.table(name).rows for name, _ in self._tables]
                if any(column.form != self._form for column in columns):
                    raise StateError("a table of this layer was replaced by one of another form")
                yield columns
            if self._changes:
                engine.writer.apply(self._changes)
        self._changes, self._ids, self._spelling = [], [], None

    def _read_missed(self, column: Column, own: slice, addresses: Array) -> tuple[Any, ...]:
        places, uses = np.flatnonzero(addresses == MISS), self.distinct.repeats[own]
        keys = self.distinct.keys[own][places]
        host = self._catalog.host
        rows, found, settled = host.fetch(column.disk, keys, host.workers)
        addresses[places] = found_addresses(rows, found)
        disk, missing = int(uses[places[found]].sum()), int(uses[addresses == ABSENT].sum())
        remote = 0 if settled is None else int(uses[places[settled]].sum())
        column.count_hits(int(uses.sum()) - disk - missing, remote, disk - remote, missing)
        return column, keys, uses[places], rows, found

    def _follow(self, column: Column, keys: Array, addresses: Array) -> Array:
        """Find the hits again. Gives the buffer that holds those which were evicted."""
        host = self._catalog.host
        hits = np.flatnonzero(host.slots.contains(addresses))
        addresses[hits] = host.slots.addresses(host.slots.words(column.number, keys[hits]))
        evicted = hits[addresses[hits] == ABSENT]
        rows = column.disk.read(keys[evicted], host.workers)[0]
        addresses[evicted] = row_addresses(rows)
        return rows

    def _grow(self) -> Iterator[tuple[Array, Array]]:
        """Plan the writes of training. Gives the places and addresses of each table's new rows."""
        engine, distinct = self._engine, self.distinct
        for i in self._learning:
            (name, own), share = self._tables[i], self.shares[i]
            if own.hash_rows:
                table = engine.catalog.table(name)
                noted = vocabulary.note_hashed(engine, table, self._ids[i], own.hash_rows)
                self._changes.append(noted)
            if self.found is None or self.found[share].all():
                continue
            places = share.start + np.flatnonzero(~self.found[share])
            table = engine.catalog.table(name)
            unknown = distinct.keys[places], self.uses[places]
            admitted, stored, changes = vocabulary.admit(engine, table, own, *unknown)
            self._changes += changes
            places = places[admitted]
            self.found[places] = True
            if self._spelling and IDS in table.columns and not own.hash_rows:
                keys, strings = self._spelling(distinct.last[places])
                if strings:
                    column = table.columns[IDS]
                    self._changes.append(ids.remember(engine.catalog.host, column, keys, strings))
            yield places, row_addresses(stored)
