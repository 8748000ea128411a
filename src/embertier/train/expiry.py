"""Removing the keys that training has not seen for some steps, at exactly the step that is due.

One scan in every `after` steps lists all keys by the step at which they were last seen. A key is
looked at again when that step falls due. The list follows from the rows, so it is never committed.
"""

import logging
from collections.abc import Iterator

import numpy as np

from embertier.errors import StorageError
from embertier.kernels.layout import RECORD_HEAD, Array
from embertier.store import tables
from embertier.store.engine import Engine
from embertier.store.files.manifest import SEEN
from embertier.store.files.segment import keys_in, stamps_in
from embertier.store.tiers.column import Change, Column, LiveTable
from embertier.train.schedule import Schedule

_STEP_BYTES = 4 << 20

_log = logging.getLogger("embertier")


def _sightings(column: Column) -> Iterator[Array]:
    for batch in column.disk.scan():
        alive = stamps_in(batch) & 1 == 0
        yield np.stack([column.seen_in(batch[:, RECORD_HEAD:]), keys_in(batch)])[:, alive]


def _unseen(engine: Engine, column: Column, keys: Array, since: int) -> Array:
    with engine.catalog.reading.shared():
        stored, found, _ = engine.catalog.read(column, keys)
    unseen: Array = keys[found & (column.seen_in(stored) <= since)]
    return unseen


def expire(engine: Engine, table: LiveTable, after: int) -> None:
    """Call this inside `writing`, after a step. That is done, so a full disk only delays this."""
    try:
        _expire(engine, table, after)
    except StorageError as error:
        _log.warning("keys could not expire, and will after a later step: %s", error)


def _expire(engine: Engine, table: LiveTable, after: int) -> None:
    for column in table.trained:
        now, size = column.steps[SEEN], _STEP_BYTES // column.width
        if now < after:
            continue
        schedule: Schedule | None = column.derived.get(SEEN)
        if schedule is None or now - after >= schedule.made_at:
            engine.writer.flush([column])
            schedule = column.derived[SEEN] = Schedule(engine.folder, now, _sightings(column))
        for due in schedule.take(now - after):
            for keys in np.split(due, range(size, len(due), size)):
                unseen = _unseen(engine, column, keys, now - after)
                if column is table.rows:
                    tables.delete(engine, table, unseen)
                else:
                    engine.writer.apply([Change(column, unseen)])
