"""Keeping a replica's folder at the newest snapshot of a URL. Workers then follow the folder."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event

from embertier.errors import CorruptionError, Error
from embertier.serve.settings import Model
from embertier.store.bucket import contents
from embertier.store.bucket.client import Bucket
from embertier.store.bucket.fetching import Fetching, receipt_in
from embertier.store.bucket.transfers import Progress, Stopped
from embertier.store.options import Options
from embertier.store.upkeep.resharding import Root

_POLL_SECONDS, _MOST_PAUSE_SECONDS = 1.0, 60.0
_SILENCE_SECONDS, _CATCH_UP_SECONDS = 10.0, 10.0

_log = logging.getLogger("embertier")


def _in_background(work: Callable[[Event], object], stop: Event) -> threading.Thread:
    (thread := threading.Thread(None, work, "embertier-follower", [stop], daemon=True)).start()
    return thread


class Follower:
    def __init__(self, model: Model) -> None:
        assert model.url
        self._url, self._path, self._at = model.url, Path(model.path), model.url_tag
        self._is_fed = bool(model.brokers)
        self._bucket: Bucket | None = None
        self._known: contents.Contents | None = None
        self._failure, self._heard_at, self._done_bytes = model.url_trouble, time.monotonic(), 0
        self.fetched_bytes = 0
        receipt = receipt_in(self._path, self._url)
        self.sent_at = receipt.sent_at if receipt else 0.0
        self.current_at = receipt.fetched_at if receipt else 0.0  # when it was last the newest

    @property
    def trouble(self) -> str:
        """Why no new version can arrive now, or "" if one can."""
        is_silent = time.monotonic() > self._heard_at + _SILENCE_SECONDS
        return self._failure or (f"{self._url} does not answer in time" if is_silent else "")

    def prepare(self, progress: Progress) -> None:
        """Before the server opens the folder. With a version in it, this waits only so long."""
        here = Root(Options.storage, self._path).manifests() if self.sent_at else []
        if not here or not (here[0].is_copy or self._is_fed):
            self._catch_up(progress)
        elif here[0].is_copy:  # and else Kafka has taken it further
            thread = _in_background(self._try, stop := Event())
            thread.join(_CATCH_UP_SECONDS)
            stop.set()
            if thread.is_alive():
                _log.warning("%s is served as it is, until it has caught up", self._path)

    def start(self, stop: Event) -> threading.Thread:
        return _in_background(self._run, stop)

    def _run(self, stop: Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            # After damage or a local error, such as a full disk, each try downloads again.
            error = self._try(stop)
            if isinstance(error, CorruptionError) or (isinstance(error, OSError) and error.errno):
                pause = min(2 * max(pause, _POLL_SECONDS), _MOST_PAUSE_SECONDS)
            else:
                pause = _POLL_SECONDS

    def _try(self, stop: Event) -> Exception | None:
        try:
            with suppress(Stopped):
                self._catch_up(partial(self._note, stop))
        except Exception as error:
            if str(error) != self._failure:
                trace = None if isinstance(error, Error | OSError) else error
                _log.warning("%s is served as it is: %s", self._path, error, exc_info=trace)
            self._failure, self._bucket = str(error) or repr(error), None  # to read settings anew
            return error
        self._failure = ""
        return None

    def _note(self, stop: Event, done: int, _total: int) -> None:
        if stop.is_set():
            raise Stopped
        if done != self._done_bytes:
            self.fetched_bytes += max(done - self._done_bytes, 0)
            self._heard_at, self._done_bytes = time.monotonic(), done

    def _catch_up(self, progress: Progress) -> None:
        self._bucket = self._bucket or Bucket(self._url)
        asked_at, found = time.time(), contents.newest(self._bucket, self._known)
        self._heard_at, self._done_bytes = time.monotonic(), 0
        if found is not self._known:
            progress(0, 0)
            Fetching(self._path, self._at, progress=progress).run(found)
            receipt = receipt_in(self._path, self._url)
            self._known, self.sent_at = found, receipt.sent_at if receipt else 0
        self.current_at, self._heard_at = asked_at, time.monotonic()
