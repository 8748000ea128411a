"""The stores that this process has open."""

import os
import weakref
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

_stores: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()
_numbers = count()
on_open: list[Callable[[], None]] = []


def note(backend: Any) -> None:
    """A table keeps its backend open, also when nothing refers to its `Store` any more."""
    _stores[os.getpid(), next(_numbers)] = backend
    for call in on_open:
        call()


def newest_first() -> Iterator[Any]:
    """The backends. Those of a parent process are left out."""
    for (process, _), backend in list(_stores.items())[::-1]:
        if process == os.getpid() and backend.status.is_open:
            yield backend
