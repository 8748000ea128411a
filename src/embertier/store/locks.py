"""Locking that is cheap for readers, and changes that a signal cannot leave half done."""

import _signal as signal  # type: ignore[import-not-found]
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

# `signal` wraps these calls in enum conversions, which cost several times more than they do.
_SIGNALS = [
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2),
]


class _State(threading.local):
    holding = False


_main = _State()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back signal handlers, which may raise or call the store, until the block ends."""
    if threading.current_thread() is not threading.main_thread() or _main.holding:
        yield
        return
    handlers: dict[int, Any] = {n: h for n in _SIGNALS if callable(h := signal.getsignal(n))}
    held: dict[int, FrameType | None] = {}

    def hold(number: int, frame: FrameType | None) -> None:
        if _main.holding:
            held[number] = frame
        else:  # before all are swapped, or after some are back
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        _main.holding = True
        yield
    finally:
        _main.holding = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            with ExitStack() as last:  # each runs, even if another raises
                for number, frame in held.items():
                    last.callback(handlers[number], number, frame)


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
