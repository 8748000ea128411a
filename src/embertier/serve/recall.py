"""Measuring the recall that live queries get, by searching for a few of them again, exactly."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from embertier.api.index import Hits, Index
from embertier.errors import Error
from embertier.serve.turns import Turn

_WINDOW, _LEAST_SECONDS, _TIME_SHARE = 256, 0.1, 0.01
_NEARLY_EXACT = 0.999  # with one bit a value, an exact search would read the whole table


class RecallChecks:
    """One check is under way at a time, in the background and for a small share of the time."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._free, self._due = turn, threading.Lock(), 0.0
        self._recent: dict[str, deque[tuple[float, float]]] = {}
        self._counts: dict[str, int] = {}

    def offer(self, index: Index, recall: float, search: Callable[[float], Hits]) -> None:
        """`search` answers one query at a given recall. This does not wait."""
        if recall < 1 and time.monotonic() > self._due and self._free.acquire(blocking=False):
            work = index, recall, search
            try:
                threading.Thread(None, self._check, "embertier-recall", work, daemon=True).start()
            except RuntimeError:  # no thread is to be had, which must not fail a request
                self._free.release()

    def _check(self, index: Index, recall: float, search: Callable[[float], Hits]) -> None:
        began = time.monotonic()
        try:
            with suppress(Error), self._turn:  # the index may be gone by now
                found, true = map(search, (recall, 1 if index.bits == 8 else _NEARLY_EXACT))
                if count := int(true.counts[0]):
                    kept = np.isin(true.keys[0, :count], found.keys[0, : found.counts[0]])
                    recent = self._recent.setdefault(
                        name := index.table.name, deque(maxlen=_WINDOW)
                    )
                    recent.append((float(kept.mean()), recall))
                    self._counts[name] = self._counts.get(name, 0) + 1
        finally:
            self._due = began + max((time.monotonic() - began) / _TIME_SHARE, _LEAST_SECONDS)
            self._free.release()

    def close(self) -> None:
        """Wait for a check that is under way, and start no more."""
        self._free.acquire()

    def results(self) -> Iterator[tuple[str, int, float, float]]:
        """For each table: its checks, and over the recent ones the recall measured and asked."""
        for table, count in list(self._counts.items()):
            measured, asked = np.mean(self._recent[table].copy(), 0).tolist()
            yield table, count, measured, asked
