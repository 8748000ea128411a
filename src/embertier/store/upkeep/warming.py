"""Loading rows ahead of their use: prefetches, and the hot set after a restart."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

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
from embertier.store.writer import Writer

Chooser = Callable[[ColumnState, Array], Array | slice]
# Keys, or for a column on the GPU a function that gives a flat tensor of them there.
Coming = Array | Callable[[], Any]
_MAX_WAITING = 64
_STEP_BYTES = 8 << 20
_PIECE_BYTES, _LEAST_PIECE = 512 << 10, 512  # large buffers would stay in this thread's heap
_ATTEMPTS = 4  # to read rows while their files keep changing
_ALONE = Workers(1)  # the other workers are for calls that someone waits for


class Warmer:
    """Nothing here counts as a hit or changes an answer."""

    def __init__(self, catalog: Catalog, writer: Writer, writing: Callable[[], Any]) -> None:
        """`writing` is the engine's frame of a write, which keeps compaction up with spills."""
        self._catalog, self._writer, self._writing = catalog, writer, writing
        self._thread = ThreadPoolExecutor(1, "embertier-prefetch")
        self._places = threading.BoundedSemaphore(_MAX_WAITING)

    def prefetch(self, wanted: Sequence[tuple[Column, Coming]], hold: int = 0) -> Future[None]:
        """Load rows in the background. This waits only if the queue is full.

        With `hold` they stay until a training step has used them, which is at most so many away.
        """
        copies = [(column, keys if callable(keys) else keys.copy()) for column, keys in wanted]
        gpu = self._catalog.gpu
        ready = gpu.device.mark() if gpu and any(callable(keys) for _, keys in wanted) else None
        with uninterrupted():
            self._places.acquire()
            future = start(self._thread, partial(self._prefetch, copies, hold, ready))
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
                self._warm(column, keys, np.ones(len(keys), np.int64))
        for uid, keys, uses in hotset.load(self._catalog.folder):
            if uid in columns:
                step, picks = _STEP_BYTES // columns[uid].width, share(columns[uid].state, keys)
                keys, uses = keys[picks], uses[picks]
                for first in range(0, len(keys), step):
                    piece = slice(first, first + step)
                    self._warm(columns[uid], keys[piece], uses[piece])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _warm(self, column: Column, keys: Array, uses: Array) -> None:
        catalog = self._catalog
        self._load(column, keys, uses, 0)
        with catalog.reading.shared():
            if catalog.gpu and column.placement.gpu and self._is_live(column):
                catalog.gpu.load([(column, keys, uses)], None)

    def _prefetch(self, wanted: Sequence[tuple[Column, Any]], hold: int, ready: Any) -> None:
        gpu, on_gpu = self._catalog.gpu, []
        for column, keys in wanted:
            if gpu and column.placement.gpu:
                on_gpu.append((column, keys))
            elif not callable(keys):
                distinct = Distinct(keys)
                # Unless it is held, a row needs one use more than its lookup adds, to last so long.
                self._load(column, distinct.keys, distinct.repeats + (not hold), WANTED)
                if not hold:
                    self._release(column, distinct.keys)
        if gpu and on_gpu:
            with gpu.device.aside(ready):
                self._prefetch_on_gpu(gpu, on_gpu, hold)

    def _prefetch_on_gpu(self, gpu: Any, wanted: list[tuple[Column, Any]], hold: int) -> None:
        """Only the keys that the device lacks come to the host."""
        catalog = self._catalog
        wanted = [(column, keys() if callable(keys) else keys) for column, keys in wanted]
        with catalog.reading.shared():
            wanted = self._live(wanted)
            missed = wanted and gpu.lacking(*zip(*wanted, strict=True), hold or 1)
        parts = missed.by_column() if missed else ()
        lacking = [(column, keys, uses + (not hold)) for column, keys, uses in parts]
        try:
            for column, keys, uses in lacking:
                self._load(column, keys, uses, WANTED)
            for _ in range(2 if lacking else 0):  # the first try may show that dirty rows crowd
                if gpu.crowded:
                    with self._writing():
                        self._writer.relieve_gpu()
                with catalog.reading.shared():
                    if not (live := self._live(lacking)) or gpu.load(live, hold or 1):
                        break
        finally:
            for column, keys, _ in lacking:
                self._release(column, keys)
        if not hold:
            gpu.end_holds()

    def _live(self, wanted: list[Any]) -> list[Any]:
        columns = set(self._catalog.columns())
        return [part for part in wanted if part[0] in columns]

    def _release(self, column: Column, keys: Array) -> None:
        ram = self._catalog.ram
        with self._catalog.reading.shared(), ram.latch.exclusive():
            if self._is_live(column):
                ram.slots.flag(column.number, keys, clear=WANTED)

    def _is_live(self, column: Column) -> bool:
        """False once it was dropped, or the store closed."""
        return column in self._catalog.columns()

    def _load(self, column: Column, keys: Array, uses: Array, flags: int) -> None:
        catalog = self._catalog
        on_host = catalog.ram.slots.allowed(flags, column.width, len(keys))
        step = max(_PIECE_BYTES // column.width, _LEAST_PIECE)
        for first in range(0, len(keys) if column.placement.ram else 0, step):
            piece = keys[first : first + step], uses[first : first + step]
            for _ in range(_ATTEMPTS):
                if self._load_on_host(column, *piece, on_host):
                    break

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
