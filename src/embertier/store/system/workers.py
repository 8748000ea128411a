"""The threads that share the work of one large call."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np

from embertier.kernels.cpu import parallel
from embertier.store.system.signals import uninterrupted
from embertier.store.system.team import torch_team

T = TypeVar("T")


def start(pool: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    """Once the main thread has returned, pools take no more work, so it is done at once."""
    try:
        with uninterrupted():  # the pool's locks cannot be taken twice
            return pool.submit(work)
    except RuntimeError:
        done: Future[T] = Future()
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)
    return done


def in_thread(work: Callable[[], T]) -> Future[T]:
    """On one that does not keep the process alive, for work that may take a minute or hang."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="embertier-background", daemon=True).start()
    return future


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), "embertier-worker")
        self._polling: list[Future[None]] = []
        self._record = np.zeros(parallel.FIELDS, np.int64)
        self._address: int = self._record.ctypes.data
        self._record[parallel.PIECES] = parallel.PIECES_PER_THREAD * threads

    def wake(self, size: int, grain: int) -> int:
        """The first argument of a shared kernel. One thread is woken for each `grain` of `size`."""
        if size < 2 * grain or self.threads < 2:
            return 0
        polling = [worker for worker in self._polling if not worker.done()]
        wanted = min(self.threads, size // grain) - 1 - len(polling)
        self._polling = polling + [start(self._pool, self._help) for _ in range(wanted)]
        return self._address

    def wake_in_model(self, size: int, grain: int) -> int:
        """`wake`, for a call between two of PyTorch's."""
        if size < 2 * grain or self.threads < 2:
            return 0
        return torch_team(self.threads) or self.wake(size, grain)

    def each(self, work: Callable[[T], None], jobs: Sequence[T]) -> None:
        """Do a few long jobs on all threads. All have ended when this returns or raises."""
        left = iter(jobs)

        def take() -> None:
            try:
                for job in left:
                    work(job)
            finally:
                deque(left, 0)  # after a failure, no other job begins

        others = [start(self._pool, take) for _ in range(min(self.threads, len(jobs)) - 1)]
        try:
            take()
        finally:
            with uninterrupted():
                wait(others := [other for other in others if not other.cancel()])
        for other in others:
            other.result()

    def _help(self) -> None:
        parallel.help_out(self._address)

    def close(self) -> None:
        self._pool.shutdown(wait=False)
