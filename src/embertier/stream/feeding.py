"""A subscriber that runs unattended, for a store that others read."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import embertier
from embertier.api.store import Store
from embertier.errors import Error, LockedError, StorageError
from embertier.stream.subscriber import Subscriber

RAM_BYTES = 16 << 20
_POLL_SECONDS, _RETRY_SECONDS = 0.1, 1.0
_FAILED_SECONDS = 5.0  # a new try looks well until it has something to write
_COMMIT_SECONDS = 0.25  # at least, unless it is behind: each commit costs every reader a refresh
_TOTALS = "applied", "skipped", "malformed", "foreign", "lost", "rows"

_log = logging.getLogger("embertier")


class Feeder:
    """While another process writes the store, it stands by. `readers` are refreshed either way."""

    def __init__(
        self,
        path: Path,
        brokers: str,
        source: Mapping[str, Any],
        readers: Sequence[Store] = (),
        ram_bytes: int = RAM_BYTES,
    ) -> None:
        self._path, self._brokers, self._source = path, brokers, source
        self._readers, self._ram_bytes = readers, ram_bytes
        self.stats: dict[str, Any] = {}  # the subscriber's, with its totals over all restarts
        self.alarm = ""  # why it has stopped for good
        self._trouble, self._heard_at = "", time.monotonic()
        self._failure, self._failed_at = "", -math.inf

    @property
    def trouble(self) -> str:
        """Why no updates can be applied now, or "" if they can."""
        has_just_failed = time.monotonic() < self._failed_at + _FAILED_SECONDS
        return self.alarm or (self._failure if has_just_failed else self._trouble)

    @property
    def lag_seconds(self) -> float:
        """It grows while Kafka or the store cannot be reached."""
        return float(self.stats.get("lag_seconds", 0)) + time.monotonic() - self._heard_at

    def start(self, stop: threading.Event) -> threading.Thread:
        run = partial(self._run, stop)
        (thread := threading.Thread(target=run, name="embertier-feeder", daemon=True)).start()
        return thread

    def _run(self, stop: threading.Event) -> None:
        waiting = False
        while not stop.is_set():
            pause = _POLL_SECONDS
            try:
                self._refresh()
                if not self.alarm:
                    self._feed(stop)
            except LockedError as error:
                if not waiting and not self._readers:
                    _log.warning("updates from Kafka wait for the store: %s", error)
                waiting, self._trouble = True, ""
            except StorageError as error:
                _log.warning("updates from Kafka failed, and will be tried again: %s", error)
                self._failure = self._trouble = f"the store cannot be written: {error}"
                pause, self._failed_at = _RETRY_SECONDS, time.monotonic()
            except Exception as error:
                if not self.alarm:
                    trace = None if isinstance(error, Error) else error
                    _log.error("updates to %s have stopped: %s", self._path, error, exc_info=trace)
                self.alarm = str(error) or repr(error)
            stop.wait(pause)

    def _feed(self, stop: threading.Event) -> None:
        before = Counter({name: self.stats.get(name, 0) for name in _TOTALS})
        with (
            embertier.open(self._path, ram=self._ram_bytes, threads=1) as store,
            Subscriber(store, self._brokers, **self._source) as subscriber,
        ):
            while not stop.is_set():
                try:
                    began = time.monotonic()
                    if count := subscriber.poll(_POLL_SECONDS):
                        self._refresh()
                finally:
                    self.stats = {n: before[n] + value for n, value in subscriber.stats().items()}
                self._trouble = subscriber.trouble
                if self.stats["connected"]:
                    self._heard_at = time.monotonic()
                if count and not self.stats["lag_messages"]:
                    stop.wait(began + _COMMIT_SECONDS - time.monotonic())

    def _refresh(self) -> None:
        for reader in self._readers:
            with suppress(Error):  # it was closed; a damaged file shows in its lookups
                reader.refresh()
