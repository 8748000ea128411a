"""Moving many pieces at once, with a bound on those in memory."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from embertier.store.system.workers import in_thread

Progress = Callable[[int, int], None]  # bytes done, and in all; it may raise to end the transfer
STREAMS = 8
_TELL_SECONDS = 0.2


class Stopped(Exception):
    """For a `Progress` to raise."""


def silently(_done: int, _total: int) -> None:
    pass


def run(moves: Iterable[Callable[[], int]], total_bytes: int, progress: Progress) -> None:
    """Each move gives its bytes. None is under way once this has returned or raised."""
    busy, done = set[Future[int]](), 0

    def leave(most: int) -> None:
        nonlocal busy, done
        while len(busy) > most:
            ended, busy = wait(busy, _TELL_SECONDS, FIRST_COMPLETED)
            done += sum(future.result() for future in ended)
            progress(done, total_bytes)

    try:
        for move in moves:
            leave(STREAMS - 1)
            busy.add(in_thread(move))
        leave(0)
    finally:
        wait(busy)
