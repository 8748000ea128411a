"""Sending a writer's commits to a URL while it goes on."""

import logging
from concurrent.futures import Future
from threading import Event, Lock

from embertier.errors import Error
from embertier.store.bucket import contents
from embertier.store.bucket.client import Bucket
from embertier.store.bucket.sending import Sending, check_follows
from embertier.store.bucket.transfers import Stopped
from embertier.store.system.workers import in_thread
from embertier.store.upkeep.snapshots import Parcel

_CURE = "use another URL, or go on from that version with --resume and an empty --store"

_log = logging.getLogger("embertier")


class Background:
    """A commit that still waits for its turn when the next one comes is left out."""

    def __init__(self, url: str, first: Parcel, publishes: bool) -> None:
        self._bucket, self._publishes, self.options = Bucket(url), publishes, first.options
        check_follows(contents.read(self._bucket, outline=True), first, _CURE)
        self._last: Future[None] | None = None
        self._waiting: Sending | None = None
        self._turn, self._is_running = Lock(), False
        self._hurry, self._sent, self._stop = Event(), Event(), Event()
        self._sent.set()
        self._problem = ""

    @property
    def is_busy(self) -> bool:
        """With the pieces of the last commit that it was given."""
        return not self._sent.is_set()

    def send(self, parcel: Parcel) -> None:
        self._hurry.set()
        self._hurry, self._sent = Event(), Event()
        sending = Sending(parcel, self._bucket, self._go_on, self._publishes, self._hurry)
        sending.on_sent = self._sent.set
        with self._turn:
            self._waiting, is_idle = sending, not self._is_running
            self._is_running = True
        if is_idle:
            self._last = in_thread(self._work)

    def close(self, finish: bool) -> None:
        if not finish:
            self._stop.set()
        self._hurry.set()
        if self._last:
            self._last.result()

    def _work(self) -> None:
        while True:
            with self._turn:
                sending, self._waiting = self._waiting, None
                if not sending or self._stop.is_set():
                    self._is_running = False
                    return
            self._run(sending)

    def _go_on(self, _done: int, _total: int) -> None:
        if self._stop.is_set():
            raise Stopped

    def _run(self, sending: Sending) -> None:
        try:
            sending.run()
            self._problem = ""
        except Stopped:
            pass
        except Exception as error:
            if str(error) != self._problem and not self._stop.is_set():
                trace = None if isinstance(error, Error | OSError) else error
                _log.warning("a checkpoint was not sent: %s", error, exc_info=trace)
            self._problem = str(error)
        finally:
            sending.on_sent()
