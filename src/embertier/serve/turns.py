"""Keeping a change of version apart from long reads, in a way that short reads never notice.

The store lets no read begin while a change waits for earlier reads to end. So a change waits out
here, for the turn of each kind of long read, and enters the store only once none is under way.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum


class Kind(IntEnum):
    """Of read. A change takes turns in this order, so no kind waits for one that comes before."""

    SEARCH, PREDICTION, POOL, LOOKUP = range(4)


class Turn:
    """A lock that whoever has just had it cannot take again ahead of one who waits."""

    def __init__(self) -> None:
        self._next, self._held = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._held.acquire()

    def __exit__(self, *_: object) -> None:
        self._held.release()


class Turns:
    def __init__(self) -> None:
        self._turns: dict[Kind, list[Turn]] = {kind: [] for kind in Kind}

    def new(self, kind: Kind, is_long: bool) -> Turn:
        """For one thread that reads. All are made before the first change."""
        turns = self._turns[kind]
        turns.insert(0 if is_long else len(turns), turn := Turn())
        return turn

    @contextmanager
    def without(self, *kinds: Kind) -> Iterator[None]:
        """No read of these kinds is under way in the block. Nest these in the order of kinds."""
        with ExitStack() as held:
            for kind in kinds:
                for turn in self._turns[kind]:
                    held.enter_context(turn)
            yield
