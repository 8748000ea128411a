"""Reading a table for its index: all of it at one moment, or what has changed."""

from collections.abc import Callable, Iterator

import numpy as np

from embertier.kernels.layout import Array
from embertier.search.view import View, count_bits
from embertier.store.engine import Engine
from embertier.store.files.segment import found_addresses, keys_in, stamps_in
from embertier.store.tiers.column import Column
from embertier.store.tiers.watch import Watch

_STEP_BYTES = 2 << 20
Chosen = Callable[[Array], Array] | None  # which keys an index is for, if not for all


def watch(engine: Engine, column: Column) -> Watch:
    """The caller holds `writing`, as for all else here."""
    column.watches.add(new := Watch(engine.catalog.version.number))
    return new


class Snapshot:
    """A column as it is now, in files that never change. It can be read with no lock."""

    def __init__(self, engine: Engine, column: Column, chosen: Chosen) -> None:
        self._chosen = chosen
        if engine.folder.writable and engine.catalog.pending:
            engine.writer.flush([column])
        self.column, self._disk, self._workers = column, column.disk, engine.catalog.ram.workers
        self.most_rows = column.count + len(column.dirty)
        self.watch = watch(engine, column)
        self.watch.note(np.array(column.dirty, np.int64))  # a forked child cannot flush them

    def batches(self) -> Iterator[tuple[Array, Array]]:
        for keys, rows, deleted in map(self.column.decode_records, self._disk.scan()):
            deleted = deleted | ~self._chosen(keys) if self._chosen else deleted
            if not deleted.all():
                yield (keys[~deleted], rows[~deleted]) if deleted.any() else (keys, rows)

    def fetch(self, keys: Array) -> Array:
        distinct, inverse = np.unique(keys, return_inverse=True)
        rows, found = self._disk.read(distinct, self._workers)
        return self.column.decode(found_addresses(rows, found)[inverse])


def catch_up(
    engine: Engine,
    column: Column,
    view: View,
    keys: Array,
    since: int | None,
    chosen: Chosen = None,
    lacks_deletions: bool = False,
) -> None:
    """Bring a view up to date with some keys, and with all that was written after a version.

    The GPU has no dirty row.
    """

    def apply(keys: Array, rows: Array, deleted: Array) -> None:
        view.apply(keys, rows, deleted | ~chosen(keys) if chosen else deleted)

    if since is not None:
        # Taken now, since the view may make them spill.
        keys = np.append(keys, np.array(column.dirty, np.int64))
        if lacks_deletions or since < column.state.horizon:  # the feed does not have them all
            batches = column.disk.scan()
            view.keep_only(keys_in(batch)[stamps_in(batch) & 1 == 0] for batch in batches)
        for batch in column.disk.scan(since):
            apply(*column.decode_records(batch))
    keys, step = np.unique(keys), _STEP_BYTES // max(column.width, 4 * column.dim)
    ram = engine.catalog.ram
    for start in range(0, len(keys), step):
        stored, found, _ = ram.read(column, piece := keys[start : start + step], ram.workers)
        apply(piece, column.decode(found_addresses(stored, found)), ~found)
    view.rows = count_bits(view.alive)
