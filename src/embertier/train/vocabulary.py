"""Which keys get a row in training, and what is in it at first."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from embertier.errors import BadValueError
from embertier.kernels.cpu import hashing, optimize
from embertier.kernels.layout import INT8, MAX_WIDTH, RECORD_HEAD, Array
from embertier.store.catalog import Catalog
from embertier.store.engine import Engine
from embertier.store.files.manifest import COUNTS, SEEN
from embertier.store.tiers.column import Change, Column, LiveTable

MAX_MIN_COUNT = 1 << 24  # counts are float32
_COUNTS_SPEC = (1, "float32", 0.0)
_EXACT_IDS = 1 << 14  # so many hashed ids are counted exactly, or `hash_rows` if that is more
_SAMPLE_IDS = 1 << 12  # the count of the others has a standard error of 1 / sqrt(2 * this)
_DRAW_SALT = 0x6A09E667F3BCC908  # so that an id's draw says nothing of its row


@dataclass(frozen=True)
class Vocabulary:
    seed: int
    init_range: float
    min_count: int
    expire_after: int | None
    hash_rows: int | None

    def salt(self, table: str, purpose: str) -> int:
        return _salt(f"{purpose}/{self.seed}/{table}")

    def keys_for(self, ids: Array) -> Array:
        if self.hash_rows:
            hashing.to_rows(ids := ids.copy(), self.hash_rows)
        return ids


@lru_cache(1 << 14)
def _salt(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


def add_field(engine: Engine, column: Column, name: str, size: int) -> None:
    """Give a column a field of state, unless it has it. The caller is inside `writing`."""
    if name in column.fields or not size:
        return
    if column.width + size > MAX_WIDTH:
        raise BadValueError(
            f"with the state of {name} beside that of {', '.join(column.fields)}, a row would pass "
            f"{MAX_WIDTH} bytes; go on from a snapshot with optimizer_state=False"
        )
    engine.writer.flush([column])
    engine.catalog.add_field(column, name, size)


def prepare(engine: Engine, name: str, vocabulary: Vocabulary) -> LiveTable:
    """The table, with the state that its vocabulary needs. A rollback may have taken that away."""
    catalog = engine.catalog
    table = catalog.table(name)
    if table.rows.dtype >= INT8:
        raise BadValueError(
            f"table {name!r} is {table.rows.state.dtype}, which cannot be trained; use a float "
            "dtype, or freeze its layer with requires_grad_(False)"
        )
    if (vocabulary.min_count > 1 or vocabulary.hash_rows) and COUNTS not in table.columns:
        catalog.add_columns(name, table.key_type, {COUNTS: _COUNTS_SPEC})
        table = catalog.table(name)
    for column in table.trained if vocabulary.expire_after else ():
        add_field(engine, column, SEEN, 8)
    if vocabulary.hash_rows and COUNTS not in (column := table.columns[COUNTS]).derived:
        column.derived[COUNTS] = hashed_ids(catalog, column)
    return table


def _sighted(column: Column, keys: Array, rows: Array, added: int) -> Change:
    """The change that writes float32 rows, as seen in the coming step."""
    stored = column.encode(keys, rows)
    if SEEN in column.fields:
        column.seen_in(stored)[:] += 1
    return Change(column, keys, stored, np.arange(len(keys)), added)


def _counts(engine: Engine, column: Column, keys: Array) -> Array:
    stored, found, _ = engine.catalog.ram.lookup_stored(column, keys)
    return np.where(found, stored.view(np.float32)[:, 0], 0).astype(np.int64)


def hashed_ids(catalog: Catalog, column: Column) -> float:
    """How many ids the records of `note_hashed` stand for. The caller holds `writing`."""

    def total(stored: Array) -> float:
        return float(stored[:, :4].copy().view(np.float32).sum(dtype=np.float64))

    with catalog.reading.shared():
        dirty = np.unique(np.array(column.dirty, np.int64))
        new, is_new, _ = catalog.read(column, dirty)
        old, is_old = column.disk.read(dirty, catalog.ram.workers)
        on_disk = sum(total(batch[:, RECORD_HEAD:]) for batch in column.disk.scan())
    return on_disk - total(old[is_old]) + total(new[is_new])


def note_hashed(engine: Engine, table: LiveTable, ids: Array, hash_rows: int) -> Change:
    """The change that counts the new ids among those that are hashed into the table.

    At first each gets a record. From then on the chance of one falls as the count grows, and a
    record holds the number of ids that it stands for. An id's hash decides, so one that was passed
    over is never taken later. The records then grow by _SAMPLE_IDS for each e-fold of ids.
    """
    column, exact = table.columns[COUNTS], max(hash_rows, _EXACT_IDS)
    counted: float = column.derived[COUNTS]

    def weight() -> float:
        return 1 + max(counted - exact, 0) / _SAMPLE_IDS

    fresh = hashing.Distinct(ids).keys
    hashing.to_hashes(hashes := fresh ^ _DRAW_SALT)
    draws = hashes.view(np.uint64) / 2.0**64
    chosen = np.flatnonzero(draws * weight() < 1)
    chosen = chosen[_counts(engine, column, fresh[chosen]) == 0]
    weights = np.zeros((len(fresh), 1), np.float32)
    while len(chosen):  # in steps, so that one large batch is bounded too
        taken, chosen = np.split(chosen, [int(max(exact - counted, 0)) + _SAMPLE_IDS // 4])
        weights[taken] = weight()
        counted += float(weights[taken].sum(dtype=np.float64))
        chosen = chosen[draws[chosen] * weight() < 1]
    column.derived[COUNTS], kept = counted, np.flatnonzero(weights)
    return _sighted(column, fresh[kept], weights[kept], len(kept))


def admit(
    engine: Engine, table: LiveTable, vocabulary: Vocabulary, keys: Array, repeats: Array
) -> tuple[Array, Any, list[Change]]:
    """For distinct keys with no row: which get one now, their uint8 rows, and all the changes."""
    admitted, changes = np.ones(len(keys), bool), []
    if vocabulary.min_count > 1:
        column = table.columns[COUNTS]
        before = _counts(engine, column, keys)
        admitted = before + repeats >= vocabulary.min_count
        counts = (before + repeats)[~admitted, None].astype(np.float32)
        new, done = np.count_nonzero(before[~admitted] == 0), keys[admitted & (before > 0)]
        changes += [
            _sighted(column, keys[~admitted], counts, int(new)),
            Change(column, done, added=-len(done)),
        ]
        keys = keys[admitted]
    rows = np.empty((len(keys), table.rows.dim), np.float32)
    optimize.initial_rows(keys, vocabulary.salt(table.name, "rows"), vocabulary.init_range, rows)
    created = _sighted(table.rows, keys, rows, len(keys))
    return admitted, created.rows, [created, *changes]


class Hashing(NamedTuple):
    rows: int
    ids: int  # that were hashed onto them

    @property
    def collision_rate(self) -> float:
        """The share of the ids that came to a row which another had already."""
        return max(self.ids - self.rows, 0) / max(self.ids, 1)


def hashing_of(catalog: Catalog, name: str) -> Hashing:
    with catalog.writing:
        table = catalog.table(name)
        ids = hashed_ids(catalog, table.columns[COUNTS]) if COUNTS in table.columns else 0
        return Hashing(table.rows.count, round(ids))
