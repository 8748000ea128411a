"""Decoding and encoding, which leave the event loop unless they are small.

A thread helps only if it lets go of the GIL, which no single call into C does. So all of this
works on its data in pieces.
"""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from embertier.serve.memory import Claim
from embertier.serve.refusal import Refusal

T = TypeVar("T")
_INLINE_COST, _LIGHT_COST = 32 << 10, 1 << 20


class Offloader:
    """The cost of some work is the number of bytes of JSON that would take as long to parse."""

    def __init__(self) -> None:
        self._light = ThreadPoolExecutor(1, "embertier-offload")
        self._heavy = ThreadPoolExecutor(1, "embertier-offload")

    async def run(self, cost: int, claim: Claim, work: Callable[[], T]) -> T:
        if cost <= _INLINE_COST:
            return work()
        if cost <= _LIGHT_COST:
            return await on_thread(self._light, claim, work)
        return await on_thread(self._heavy, claim, partial(_uncollected, work))


def _uncollected(work: Callable[[], T]) -> T:
    """A pass of the collector over millions of parsed objects would stop all threads."""
    gc.disable()
    try:
        return work()
    except Refusal as refusal:
        refusal.__traceback__ = refusal.__context__ = None  # which hold those objects
        raise
    finally:
        gc.enable()


async def on_thread(thread: ThreadPoolExecutor, claim: Claim, work: Callable[[], T]) -> T:
    """If the request is cancelled, its claim lasts for as long as the thread has its data."""

    def end(done: asyncio.Future[T]) -> None:
        claim.release()
        if claim.is_abandoned and not done.cancelled() and (error := done.exception()):
            error.__traceback__ = None

    claim.retain()
    running = asyncio.get_running_loop().run_in_executor(thread, work)
    running.add_done_callback(end)
    return await asyncio.shield(running)
