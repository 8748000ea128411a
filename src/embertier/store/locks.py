"""Locking that is cheap for readers and that Ctrl-C cannot leave half done."""

import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends."""
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    held: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            signal.raise_signal(signal.SIGINT)


class SharedLock:
    """A readers-writer lock that prefers writers. A reader must not take it twice.

    Each thread has a lock of its own, and a writer takes them all. So a reader pays for one
    uncontended `with`, which the interpreter always releases.
    """

    def __init__(self) -> None:
        self._gate = threading.RLock()
        self._writers = 0
        self._local = threading.local()
        self._locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()

    def shared(self) -> "threading.RLock":
        """The lock to hold while reading."""
        if self._writers:
            with self._gate:
                pass
        try:
            lock: threading.RLock = self._local.lock
        except AttributeError:
            lock = threading.RLock()
            with self._gate:
                self._locks.add(lock)
            self._local.lock = lock
        return lock

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with uninterrupted(), self._gate, ExitStack() as held:
            self._writers += 1
            try:
                for lock in list(self._locks):
                    held.enter_context(lock)
                yield
            finally:
                self._writers -= 1
