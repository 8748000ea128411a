"""Sending a writer's commits to a URL while it goes on."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Event

from embertier.errors import Error
from embertier.store.bucket import contents
from embertier.store.bucket.client import Bucket
from embertier.store.bucket.sending import Sending, check_follows
from embertier.store.bucket.transfers import Stopped
from embertier.store.upkeep.snapshots import Parcel

_CURE = "use another URL, or go on from that version with --resume and an empty --store"

_log = logging.getLogger("embertier")


class Background:
    """A commit that still waits for its turn when the next one comes is left out."""

    def __init__(self, url: str, first: Parcel, publishes: bool) -> None:
        self._bucket, self._publishes, self.options = Bucket(url), publishes, first.options
        check_follows(contents.read(self._bucket), first, _CURE)
        self._thread = ThreadPoolExecutor(1, "embertier-sender")
        self._sends: list[Future[None]] = []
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
        self._sends = [send for send in self._sends if not (send.cancel() or send.done())]
        sending = Sending(parcel, self._bucket, self._go_on, self._publishes, self._hurry)
        sending.on_sent = self._sent.set
        self._sends.append(self._thread.submit(self._run, sending))

    def close(self, finish: bool) -> None:
        if not finish:
            self._stop.set()
        self._hurry.set()
        self._thread.shutdown(wait=False, cancel_futures=not finish)
        wait([send for send in self._sends if not send.cancelled()])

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
