"""The threads that share the work of one large call."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from embertier.store.locks import uninterrupted

T = TypeVar("T")
_PIECES_PER_THREAD = 2


def start(pool: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    """Once the main thread has returned, pools take no more work, so it is done at once."""
    try:
        return pool.submit(work)
    except RuntimeError:
        done: Future[T] = Future()
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)
    return done


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), "embertier-worker")

    def split(self, size: int, grain: int, work: Callable[[int, int], T]) -> list[T]:
        """Run `work(start, stop)` over range(size) in pieces of at least `grain`, in any order.

        All pieces have ended when this returns or raises, so the caller's locks cover them.
        """
        pieces = min(_PIECES_PER_THREAD * self.threads, size // grain)
        if pieces < 2 or self.threads < 2:
            return [work(0, size)]
        # Threads take pieces as they come free, so one that wakes late holds nothing up.
        spans = iter([(size * i // pieces, size * (i + 1) // pieces) for i in range(pieces)])

        def take() -> list[T]:
            return [work(*span) for span in spans]

        with uninterrupted():
            others = [start(self._pool, take) for _ in range(min(self.threads, pieces) - 1)]
            try:
                results = take()
            finally:
                begun = [other for other in others if not other.cancel()]
                for other in begun:
                    other.exception()  # waits
        return results + [result for other in begun for result in other.result()]

    def close(self) -> None:
        self._pool.shutdown(wait=False)
