"""Asking for scattered rows ahead of their use, in two stages.

A prefetch holds its place in the processor until its page-table walk ends, and walks overlap only
if few instructions lie between them. So the first lines of a block of rows are asked for in one
burst. All their lines at once would overfill the queue of misses, so a loop asks for the rest of
one later row each time it uses a row.

`addresses` is the address of int64 addresses, among which may be MISS and ABSENT.
"""

import numpy as np

from embertier.kernels.cpu.jit import inline
from embertier.kernels.cpu.machine import (
    HAS_DEEP_QUEUE,
    at,
    choose,
    keep_loops_rolled,
    prefetch_far,
)
from embertier.kernels.layout import ABSENT

AHEAD = 32 if HAS_DEEP_QUEUE else 16  # rows in a burst, and the least between that and their use
_MOST_BYTES = 512  # the hardware follows a longer row by itself


@inline
def _row(addresses: int, i: int) -> int:
    """An unmapped page would be walked every time, so another address stands in for it."""
    row = at(addresses, np.int64)[i]
    return int(choose(row > ABSENT, row, addresses))


@inline
def ask_for_starts(addresses: int, start: int, stop: int) -> None:
    keep_loops_rolled()
    for i in range(start, stop):
        prefetch_far(_row(addresses, i))


@inline
def ask_past_start(row: int, width: int) -> None:
    keep_loops_rolled()
    last = min(width, _MOST_BYTES) - 4
    if last > 68:
        for offset in range(64, last - 4, 64):
            prefetch_far(row + offset)
    prefetch_far(row + last)


@inline
def ask_for_rest(addresses: int, i: int, width: int) -> None:
    ask_past_start(_row(addresses, i), width)


@inline
def keep_ahead(addresses: int, i: int, stop: int, width: int) -> None:
    """Both stages, for a loop that is about to use row i and ends at `stop`."""
    if not i & AHEAD - 1:
        ask_for_starts(addresses, i and i + AHEAD, min(i + 2 * AHEAD, stop))
    ask_for_rest(addresses, min(i + AHEAD // 2, stop - 1), width)
