"""Keeps open stores sound across fork(): the child gets a whole, read-only view and no lock."""

import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol


class Forkable(Protocol):
    def at_rest(self) -> AbstractContextManager[None]:
        """While this is held, no other thread is in the middle of a change."""

    def become_child(self) -> None: ...


_open: weakref.WeakSet[Forkable] = weakref.WeakSet()
_registering = threading.RLock()
_held = ExitStack()


def watch(store: Forkable) -> None:
    with _registering:
        _open.add(store)


def _before() -> None:
    _registering.acquire()
    for store in list(_open):
        _held.enter_context(store.at_rest())


def _in_parent() -> None:
    try:
        _held.close()
    finally:
        _registering.release()


def _in_child() -> None:
    _in_parent()
    for store in list(_open):
        store.become_child()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
