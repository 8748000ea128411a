"""Holding back Python's signal handlers, which may raise or call the store, while it is in use.

They run in the main thread, between any two of its calls. One that found that thread in the middle
of a read or a change would wait for its own locks, or alter what it is working on.
"""

import _signal as signal  # type: ignore[import-not-found]
import os
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Any

# `signal` wraps these calls in enum conversions, which cost several times more than they do.
_handler_of, _set_handler = signal.getsignal, signal.signal
_SIGNALS = _INT, _TERM, _HUP, _QUIT, _ALRM, _USR1, _USR2 = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2),
)


class _Handlers:
    """Those of one moment. They seldom change, so what follows from them is worked out once."""

    def __init__(self, found: tuple[Any, ...]) -> None:
        self.found = found
        self.by_signal = {n: h for n, h in zip(_SIGNALS, found, strict=True) if callable(h)}
        self.only_raise = all(h is signal.default_int_handler for h in self.by_signal.values())


class _StandIn:
    """Takes the handlers' place, and notes the signals that come."""

    __slots__ = ("came", "handlers", "is_holding")

    def __init__(self, handlers: dict[int, Any]) -> None:
        self.handlers, self.is_holding = handlers, False
        self.came: dict[int, FrameType | None] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_holding:
            self.came[number] = frame
        else:  # before all are swapped, or after some are back
            self.handlers[number](number, frame)

    def step_down(self) -> None:
        for number, handler in self.handlers.items():
            if _handler_of(number) is self:  # else a handler has set another meanwhile
                _set_handler(number, handler)

    def deliver(self) -> None:
        with ExitStack() as last:  # each runs, even if another raises
            for number, frame in self.came.items():
                last.callback(self.handlers[number], number, frame)


class _Thread:
    def __init__(self) -> None:
        self.is_main = threading.get_ident() == threading.main_thread().ident
        self.depth = 0  # of blocks that hold signals back, which may end in any order
        self.stand_in: _StandIn | None = None
        self.known = _Handlers((None,) * len(_SIGNALS))


class _Current(threading.local):
    def __getattr__(self, _: str) -> _Thread:
        """Not `__init__`, in the middle of which the collector may close a store."""
        self.thread = _Thread()
        return self.thread


_current = _Current()
os.register_at_fork(after_in_child=lambda: setattr(_current.thread, "is_main", True))


def may_call_store() -> bool:
    """Whether a handler could do more to this thread than raise KeyboardInterrupt.

    A read survives that, so in most programs it pays only for this check.
    """
    thread = _current.thread
    if not thread.is_main:
        return False
    if thread.depth:
        return True  # once the block that holds them back has ended
    of = _handler_of  # a loop takes twice as long
    found = of(_INT), of(_TERM), of(_HUP), of(_QUIT), of(_ALRM), of(_USR1), of(_USR2)
    if found != thread.known.found:
        thread.known = _Handlers(found)
    return not thread.known.only_raise


class Uninterrupted:
    """A block during which handlers are held back, and a lock is held if one is given.

    The handlers run as the thread's last such block ends, when it has none of their locks.
    """

    __slots__ = ("lock",)

    def __init__(self, lock: Any = None) -> None:
        self.lock = lock

    def __enter__(self) -> None:
        thread = _current.thread
        if thread.is_main and not thread.depth:
            may_call_store()  # which brings `known` up to date
            stand_in = _StandIn(thread.known.by_signal)
            try:
                for number in stand_in.handlers:
                    _set_handler(number, stand_in)
            except BaseException:  # from a handler
                stand_in.step_down()
                raise
            thread.stand_in, stand_in.is_holding = stand_in, True
        thread.depth += 1
        if self.lock:
            try:
                self.lock.acquire()
            except BaseException:  # from the handler of a signal that is not held back
                _UNLOCKED.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        if self.lock:
            self.lock.release()
        thread = _current.thread
        thread.depth -= 1
        if not thread.depth and (stand_in := thread.stand_in):
            try:
                thread.stand_in, stand_in.is_holding = None, False
                stand_in.step_down()
            except BaseException:  # from a handler, which must not leave the others swapped
                stand_in.step_down()
                raise
            finally:
                if stand_in.came:
                    stand_in.deliver()


_UNLOCKED = Uninterrupted()


def uninterrupted() -> Uninterrupted:
    return _UNLOCKED
