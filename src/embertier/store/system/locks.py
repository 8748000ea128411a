"""Locking that is cheap for readers, and that a signal's handler cannot get in the middle of."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from embertier.store.system.signals import Uninterrupted, may_call_store, uninterrupted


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

    def shared(self) -> AbstractContextManager[object]:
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


class ReadingLock(SharedLock):
    """The one that a read takes first. Handlers that may call the store wait for its end."""

    def shared(self) -> AbstractContextManager[object]:
        if self._writers or (lock := getattr(self._local, "lock", None)) is None:
            with uninterrupted():  # a handler must not find the gate taken
                lock = super().shared()
        return Uninterrupted(lock) if may_call_store() else lock
