"""Loading rows ahead of their use: prefetches, and the hot set after a restart."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import MAX_COUNT, Array
from embertier.store import hotset
from embertier.store.catalog import Catalog
from embertier.store.column import Column
from embertier.store.segment import keys_in
from embertier.store.workers import start

_MAX_WAITING = 64
_STEP_BYTES = 8 << 20


class Warmer:
    """Nothing here counts as a hit or changes an answer."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._thread = ThreadPoolExecutor(1, "embertier-prefetch")
        self._places = threading.BoundedSemaphore(_MAX_WAITING)

    def prefetch(self, column: Column, keys: Array) -> Future[None]:
        """Load rows in the background. This waits only if the queue is full."""
        self._places.acquire()
        future = start(self._thread, partial(self._prefetch, column, keys.copy()))
        future.add_done_callback(lambda _: self._places.release())
        return future

    def warm(self) -> None:
        """Load the tables that are placed wholly in a cache, then the remembered hot set."""
        columns = {column.state.uid: column for column in self._catalog.columns()}
        for column in columns.values():
            for batch in column.disk.scan() if column.placement.whole else ():
                self._load(column, keys_in(batch), np.ones(len(batch), np.int64), force=False)
        for uid, keys, uses in hotset.load(self._catalog.folder):
            if uid in columns:
                step = _STEP_BYTES // columns[uid].width
                for first in range(0, len(keys), step):
                    piece = slice(first, first + step)
                    self._load(columns[uid], keys[piece], uses[piece], force=False)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _prefetch(self, column: Column, keys: Array) -> None:
        distinct = Distinct(keys)
        # One use more than the lookup will add, so that the row lasts until then.
        self._load(column, distinct.keys, np.minimum(distinct.repeats + 1, MAX_COUNT), force=True)

    def _load(self, column: Column, keys: Array, uses: Array, force: bool) -> None:
        catalog = self._catalog
        with catalog.reading.shared():
            if column not in catalog.columns():  # dropped, or the store was closed
                return
            catalog.host.load(column, keys, uses, force)
            if catalog.gpu and column.placement.gpu:
                catalog.gpu.load(column, keys, uses, force)
