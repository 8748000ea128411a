"""Removing the keys that training has not seen for some steps, at exactly the step that is due.

One scan in every `after` steps lists all keys by the step at which they were last seen. A key is
looked at again when that step falls due. The list follows from the rows, so it is never committed.
"""

import logging
from collections.abc import Iterator

import numpy as np

from embertier.errors import StorageError, storage_errors
from embertier.kernels.layout import RECORD_HEAD, Array
from embertier.store import tables
from embertier.store.engine import Engine
from embertier.store.files.folder import Folder
from embertier.store.files.manifest import SEEN
from embertier.store.files.segment import keys_in, stamps_in
from embertier.store.tiers.column import Change, Column, LiveTable

_STEP_BYTES, _CHUNK_KEYS = 4 << 20, 1 << 18

_log = logging.getLogger("embertier")


class Schedule:
    """A column's keys by the step at which they were last seen, in a scratch file with no name."""

    def __init__(self, folder: Folder, column: Column) -> None:
        self.made_at = column.steps[SEEN]  # it is whole for the steps before
        self._chunks: list[Array] = []  # each in order of steps
        with storage_errors(folder.data), folder.storage.scratch(folder.data) as file:
            ends = []
            for chunk in _sightings(column):
                file.write(chunk.take(np.argsort(chunk[0]), axis=1).data)
                ends.append(file.tell() // 8)
            file.flush()
            if ends:
                words = np.asarray(np.memmap(file, np.int64, "r"))
                self._chunks = [chunk.reshape(2, -1) for chunk in np.split(words, ends[:-1])]

    def take(self, step: int) -> Iterator[Array]:
        """The keys that were last seen up to a step. A batch is gone once the next is asked for."""
        for i, chunk in enumerate(self._chunks):
            if size := np.searchsorted(chunk[0], step, "right"):
                yield chunk[1, :size].copy()
                self._chunks[i] = chunk[:, size:]


def _sightings(column: Column) -> Iterator[Array]:
    """Large int64 chunks [2, n] of steps and keys."""
    held, size = [], 0
    for batch in column.disk.scan():
        alive = stamps_in(batch) & 1 == 0
        held.append(np.stack([column.seen_in(batch[:, RECORD_HEAD:]), keys_in(batch)])[:, alive])
        if (size := size + held[-1].shape[1]) >= _CHUNK_KEYS:
            yield np.hstack(held)
            held, size = [], 0
    if size:
        yield np.hstack(held)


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
            schedule = column.derived[SEEN] = Schedule(engine.folder, column)
        for due in schedule.take(now - after):
            for keys in np.split(due, range(size, len(due), size)):
                with engine.catalog.reading.shared():
                    stored, found, _ = engine.catalog.read(column, keys)
                unseen = keys[found & (column.seen_in(stored) <= now - after)]
                if column is table.rows:
                    tables.delete(engine, table, unseen)
                else:
                    engine.writer.apply([Change(column, unseen)])
