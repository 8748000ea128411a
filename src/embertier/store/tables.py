"""Writes and scans of one table, across all its columns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from embertier.errors import BadValueError, ResyncError, StateError
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import FLOAT32, Array
from embertier.store import ids
from embertier.store.engine import Engine
from embertier.store.files.manifest import IDS
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import keys_in, stamps_in
from embertier.store.tiers.column import HIT_TIERS, Change, Column, FeedBatch, LiveTable, TableStats

if TYPE_CHECKING:
    from torch import Tensor


def upsert(
    engine: Engine, table: LiveTable, keys: Array, strings: ids.Strings | None, rows: Array
) -> None:
    """The caller is inside `engine.writing()`, as for `delete`."""
    distinct = Distinct(keys)
    changes = [Change(table.rows, distinct.keys, table.rows.encode(keys, rows), distinct.last)]
    if strings:
        with engine.catalog.reading.shared():
            changes.append(ids.remember(engine.catalog.ram, table.columns[IDS], keys, strings))
    engine.writer.apply(changes)


def upsert_on_gpu(engine: Engine, table: LiveTable, keys: Array, rows: "Tensor") -> bool:
    """Write float32 rows [n, dim] that are on the GPU over its cached rows, if it has them all."""
    catalog, column = engine.catalog, table.rows
    if not catalog.gpu or column.dtype != FLOAT32 or column.fields or not len(keys):
        return False
    with catalog.reading.exclusive():
        if written := catalog.gpu.overwrite(column, keys, rows):
            catalog.touch(column, keys)
    return written


def delete(engine: Engine, table: LiveTable, keys: Array) -> None:
    """A key's id and count go with its row."""
    keys = Distinct(keys).keys
    with engine.catalog.reading.shared():
        changes = [
            ids.forget(engine.catalog.ram, column, keys) if role == IDS else Change(column, keys)
            for role, column in table.columns.items()
        ]
    engine.writer.apply(changes)


def _spilled(engine: Engine, name: str) -> tuple[Column, RunSet, int]:
    """Dirty rows are spilled, so that one version lies in immutable files. Gives its count too."""
    catalog = engine.catalog
    flush = catalog.pending and engine.folder.writable
    with engine.writing() if flush else catalog.writing:
        column = catalog.table(name).rows
        if catalog.pending and engine.folder.writable:
            engine.writer.flush([column])
        if column.dirty:
            raise StateError(
                "a forked process cannot scan writes that its parent has not committed"
            )
        return column, column.disk, column.count


def keys_of(engine: Engine, name: str, shares: Array | None) -> Array:
    """As in the backend's `Rows`. No row is decoded or cached."""
    _, disk, count = _spilled(engine, name)
    if shares is None:
        out = np.empty(count, np.int64)
    elif count or not len(shares):
        order, out = np.argsort(shares), np.empty(len(shares), np.int64)
        places = np.minimum((shares[order] * count).astype(np.int64), count - 1)
    else:
        raise BadValueError(f"table {name!r} has no key to draw")
    done = 0
    for batch in disk.scan() if len(out) else ():
        keys = keys_in(batch)[stamps_in(batch) & 1 == 0]
        if shares is None:
            out[done : done + len(keys)] = keys
        else:
            span = slice(*np.searchsorted(places, [done, done + len(keys)]))
            out[order[span]] = keys[places[span] - done]
        done += len(keys)
    return out


def scan(engine: Engine, name: str) -> Iterator[tuple[Array, Array]]:
    column, disk, _ = _spilled(engine, name)
    batches = map(column.decode_records, disk.scan())
    return (
        (keys[~deleted], rows[~deleted]) if deleted.any() else (keys, rows)
        for keys, rows, deleted in batches
        if not deleted.all()
    )


def changes(engine: Engine, name: str, since: int) -> Iterator[FeedBatch]:
    with engine.catalog.writing:
        column, version = engine.catalog.table(name).rows, engine.catalog.version
        state = column.state
        if since > version.number:
            raise BadValueError(f"since={since} is after the store's version, {version.number}")
        if 0 < since < state.horizon <= version.number:
            raise ResyncError(
                f"table {name!r} keeps its changes only since version {state.horizon}, not "
                f"{since}; resynchronise: drop your copy and read changes(since=0)"
            )
        disk = RunSet(engine.folder, state.row_width, state.runs)
        return map(column.decode_records, disk.scan(since))


def describe(engine: Engine, table: LiveTable) -> TableStats:
    columns = table.columns.values()
    cached, sizes = {"gpu": 0, "ram": 0}, {"gpu": 0, "ram": 0}
    for name, cache in zip(("ram", "gpu"), reversed(engine.catalog.caches()), strict=False):
        cached[name] = cache.held(table.rows)[0]
        sizes[name] = sum(cache.held(column)[1] for column in columns)
    pages = [page for column in columns for page in column.disk.pages]
    sizes["disk"] = sum(p.size_bytes for p in pages) + sum(
        b.size for b in table.rows.files.values()
    )
    hits, rows = dict(zip(HIT_TIERS, table.rows.hits, strict=True)), table.rows.count
    segments = sum(len(page.files) for page in pages)
    return TableStats(rows=rows, hits=hits, cached_rows=cached, bytes=sizes, segments=segments)


def are_cached(engine: Engine, name: str, keys: Array) -> Array:
    """Which keys a lookup would answer from the GPU or RAM."""
    catalog, cached = engine.catalog, np.zeros(len(keys), bool)
    with catalog.reading.shared():
        column = catalog.table(name).rows
        for cache in reversed(catalog.caches()):
            if not cached.all():
                cached |= cache.has(column, keys)
    return cached
