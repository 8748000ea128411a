"""The threads that share the work of one large call."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from embertier.store.locks import uninterrupted

T = TypeVar("T")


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
        """Run `work(start, stop)` over range(size) in pieces of at least `grain`.

        All pieces have ended when this returns or raises, so the caller's locks cover them.
        """
        pieces = min(self.threads, size // grain)
        if pieces < 2:
            return [work(0, size)]
        spans = [(size * i // pieces, size * (i + 1) // pieces) for i in range(pieces)]
        with uninterrupted():
            others = [start(self._pool, partial(work, *span)) for span in spans[1:]]
            try:
                results = [work(*spans[0])]
                for span, other in zip(spans[1:], others, strict=True):
                    # A piece that no thread has begun is quicker done here than waited for.
                    results.append(work(*span) if other.cancel() else other.result())
            except BaseException:
                wait(others)
                raise
        return results

    def close(self) -> None:
        self._pool.shutdown(wait=False)
