"""Loading rows ahead of their use: prefetches, and the hot set after a restart."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import WANTED, Array
from embertier.store.catalog import Catalog
from embertier.store.files.manifest import ColumnState
from embertier.store.files.segment import keys_in
from embertier.store.system.signals import uninterrupted
from embertier.store.system.workers import Workers, start
from embertier.store.tiers.column import Column
from embertier.store.upkeep import hotset

Chooser = Callable[[ColumnState, Array], Array | slice]
_MAX_WAITING = 64
_STEP_BYTES = 8 << 20
_PIECE_BYTES, _LEAST_PIECE = 512 << 10, 512  # large buffers would stay in this thread's heap
_ATTEMPTS = 4  # to read rows while their files keep changing
_ALONE = Workers(1)  # the other workers are for calls that someone waits for


class Warmer:
    """Nothing here counts as a hit or changes an answer."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._thread = ThreadPoolExecutor(1, "embertier-prefetch")
        self._places = threading.BoundedSemaphore(_MAX_WAITING)

    def prefetch(self, wanted: Sequence[tuple[Column, Array]], hold: bool = False) -> Future[None]:
        """Load rows in the background. This waits only if the queue is full.

        With `hold` they stay WANTED until a training step has used them.
        """
        copies = [(column, keys.copy()) for column, keys in wanted]
        with uninterrupted():
            self._places.acquire()
            future = start(self._thread, partial(self._prefetch, copies, hold))
            future.add_done_callback(lambda _: self._places.release())
        return future

    @property
    def has_room(self) -> bool:
        """Whether a prefetch would be taken at once."""
        with uninterrupted():
            if free := self._places.acquire(blocking=False):
                self._places.release()
        return free

    def warm(self, share: Chooser) -> None:
        """Load the tables that are placed wholly in a cache, then the remembered hot set.

        `share` picks from a column's keys those to load.
        """
        columns = {column.state.uid: column for column in self._catalog.columns()}
        for column in columns.values():
            for batch in column.disk.scan() if column.placement.whole else ():
                keys = (keys := keys_in(batch))[share(column.state, keys)]
                self._load(column, keys, np.ones(len(keys), np.int64))
        for uid, keys, uses in hotset.load(self._catalog.folder):
            if uid in columns:
                step, picks = _STEP_BYTES // columns[uid].width, share(columns[uid].state, keys)
                keys, uses = keys[picks], uses[picks]
                for first in range(0, len(keys), step):
                    piece = slice(first, first + step)
                    self._load(columns[uid], keys[piece], uses[piece])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _prefetch(self, wanted: Sequence[tuple[Column, Array]], hold: bool) -> None:
        for column, keys in wanted:
            distinct = Distinct(keys)
            # Unless it is held, a row needs one use more than its lookup adds, to last until then.
            self._load(column, distinct.keys, distinct.repeats + (not hold), WANTED)
            with self._catalog.reading.shared():
                for cache in self._catalog.caches() if not hold and self._is_live(column) else ():
                    with cache.latch.exclusive():
                        cache.slots.flag(column.number, distinct.keys, clear=WANTED)

    def _is_live(self, column: Column) -> bool:
        """False once it was dropped, or the store closed."""
        return column in self._catalog.columns()

    def _load(self, column: Column, keys: Array, uses: Array, flags: int = 0) -> None:
        catalog = self._catalog
        on_host = catalog.ram.slots.allowed(flags, column.width, len(keys))
        step = max(_PIECE_BYTES // column.width, _LEAST_PIECE)
        for first in range(0, len(keys) if column.placement.ram else 0, step):
            piece = keys[first : first + step], uses[first : first + step]
            for _ in range(_ATTEMPTS):
                if self._load_on_host(column, *piece, on_host):
                    break
        with catalog.reading.shared():
            if catalog.gpu and column.placement.gpu and self._is_live(column):
                catalog.gpu.load(column, keys, uses, flags)

    def _load_on_host(self, column: Column, keys: Array, uses: Array, flags: int) -> bool:
        """False if the files changed. No lock is held while they are read, so no writer waits."""
        ram, reading = self._catalog.ram, self._catalog.reading
        with reading.shared():
            if not self._is_live(column):
                return True
            with ram.latch.exclusive():
                lacking, disk = ram.slots.want(column.number, keys, flags), column.disk
        if not len(lacking):
            return True
        stored = ram.below.read(column, keys[lacking], _ALONE)
        with reading.shared(), ram.latch.exclusive():
            if column.disk is disk and self._is_live(column):  # else the rows may be out of date
                ram.admit(column, keys[lacking], uses[lacking], stored, flags)
            return column.disk is disk
