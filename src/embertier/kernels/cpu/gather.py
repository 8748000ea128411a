"""The read path of the RAM tier: probe, decode and pool in one pass.

After all keys are hashed, each goes through four stages some keys apart: prefetch its bucket, find
its entry, prefetch its row, and use the row. So the waits for memory overlap with each other and
with the arithmetic. `sources[i]` ends as the address of the row of keys[i], or MISS or ABSENT.

A *job* is int64 (dtype, dim, width in bytes, the default's bits, column, number of keys). Many
threads may run these at once: they change nothing in the cache but counts of uses, where a lost
update is harmless. All are shared kernels, as `parallel` describes them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from embertier.kernels import layout
from embertier.kernels.cpu import index
from embertier.kernels.cpu.ahead import AHEAD, ask_for_rest, ask_for_starts
from embertier.kernels.cpu.arrays import Floats1D, Ints1D, Ints2D
from embertier.kernels.cpu.decode import decode_row, form_of, is_streamed, pool_bag
from embertier.kernels.cpu.index import BUCKETS_AHEAD, CACHE, aim, count_of, slot_of
from embertier.kernels.cpu.jit import inline, kernel_per_dtype, outline
from embertier.kernels.cpu.machine import (
    address_of,
    at,
    choose,
    keep_loops_rolled,
    lowest_bit,
    record,
)
from embertier.kernels.cpu.parallel import share
from embertier.kernels.cpu.vector import end_streaming, match_words
from embertier.kernels.layout import ABSENT, COLUMN_MASK, COLUMN_SHIFT, GONE, MISS, WAYS


@inline
def _start_stages(state: int, sources: int, start: int, stop: int) -> None:
    keep_loops_rolled()
    for i in range(start, min(start + BUCKETS_AHEAD, stop)):
        index.prefetch_bucket(at(sources, np.int64)[i], index.is_crowded(record(state, CACHE)))


@outline
def _resolve(probe: Any, column: int, start: int, stop: int) -> int:
    """Turn the home buckets of some keys into their rows. Returns how many have none."""
    keep_loops_rolled()
    cache = record(probe[0], CACHE)
    keys, sources, last = at(probe[1], np.int64), at(probe[2], np.int64), probe[3] - 1
    rows, crowded = cache.rows, index.is_crowded(cache)
    counting = not sources[min(start, last)] & cache.unsampled
    lacking, ahead = 0, min(BUCKETS_AHEAD, last + 1 - stop)
    for i in range(start, stop):
        index.prefetch_bucket(sources[i + ahead], crowded)
        bucket, key = sources[i], keys[i]
        ways = match_words(bucket, -1, key)
        ways &= match_words(bucket + 8 * WAYS, COLUMN_MASK | GONE, column << COLUMN_SHIFT)
        if ways:
            entry = bucket + 8 * lowest_bit(ways)
        else:
            entry = index.find_from(cache.index, cache.buckets, bucket, column, key)
            if not entry or at(entry, np.int64)[WAYS] & GONE:
                sources[i] = ABSENT if entry else MISS
                lacking += 1
                continue
        word = at(entry, np.int64)[WAYS]
        if counting:  # hot entries are only read, so threads share their lines
            counted = choose(count_of(word) < layout.MAX_COUNT, entry + 8 * WAYS, probe[2] + 8 * i)
            at(counted, np.int64)[0] = word + (1 << layout.COUNT_SHIFT)
        sources[i] = rows + slot_of(word)
    ask_for_starts(probe[2], start, stop)
    return lacking


@kernel_per_dtype
def lookup(dtype: int) -> Callable[..., int]:
    def run(
        threads: int,
        start: int,
        stop: int,
        state: int,
        jobs: Ints2D,
        keys: Ints1D,
        sources: Ints1D,
        out: Floats1D,
    ) -> int:
        """Decode the cached rows of keys[start:stop] into flat float32 `out`.

        The jobs, of one dim, take the keys and fill `out` in turn. Returns the number of keys that
        have no cached row; the output of a MISS is left as it was.
        """
        if threads:
            return int(share())
        keep_loops_rolled()
        probe = state, address_of(keys), address_of(sources), stop
        rows, begin = at(address_of(sources), np.int64), 0
        for n in range(len(jobs)):
            end = begin + jobs[n, 5]
            aim(state, jobs[n, 4], probe[1], probe[2], max(begin, start), min(end, stop))
            begin = end
        _start_stages(state, probe[2], start, stop)
        lacking = begin = probed_end = 0
        ready, probed, size = start, -1, 4 * jobs[0, 1]  # probes run ahead, into the next job
        streamed = is_streamed(address_of(out), jobs[0, 1], len(out))
        for n in range(len(jobs)):
            form, last = form_of(jobs[n]), min(begin + jobs[n, 5], stop)
            for low in range(max(begin, start), last, AHEAD):
                high = min(low + AHEAD, last)
                horizon = min(high + AHEAD, stop)
                while ready < horizon:
                    if ready < probed_end:
                        end = min(horizon, probed_end)
                        lacking += _resolve(probe, jobs[probed, 4], ready, end)
                        ready = end
                    else:
                        probed += 1
                        probed_end += jobs[probed, 5]
                for i in range(low, high):
                    ask_for_rest(probe[2], i + horizon - high, form[1])
                    if rows[i] != MISS:
                        decode_row(dtype, form, rows[i], address_of(out) + i * size, streamed)
            begin += jobs[n, 5]
        if streamed:
            end_streaming()
        return lacking

    return run


@kernel_per_dtype
def decode(dtype: int) -> Callable[..., int]:
    def run(
        threads: int,
        start: int,
        stop: int,
        job: Ints1D,
        sources: Ints1D,
        places: Ints1D,
        out: Floats1D,
    ) -> int:
        """Decode the row at each address in `sources` into row places[i] of flat float32 `out`."""
        if threads:
            return int(share())
        keep_loops_rolled()
        form, streamed = form_of(job), is_streamed(address_of(out), job[1], len(out))
        for i in range(start, stop):
            decode_row(dtype, form, sources[i], address_of(out) + 4 * form[0] * places[i], streamed)
        if streamed:
            end_streaming()
        return 0

    return run


@kernel_per_dtype
def pool(dtype: int) -> Callable[..., int]:
    def run(
        threads: int,
        first: int,
        last: int,
        state: int,
        job: Ints1D,
        keys: Ints1D,
        sources: Ints1D,
        offsets: Ints1D,
        weights: Floats1D,
        mean: bool,
        out: Floats1D,
    ) -> int:
        """Pool bags[first:last] that `offsets` cuts from the keys into flat float32 `out`.

        `weights` is float32, and empty for none. Returns the number of keys that are not cached;
        at the first of them it stops pooling and only probes. With `state` 0 it does not probe,
        and takes the addresses in `sources` as given.
        """
        if threads:
            return int(share())
        keep_loops_rolled()
        form, scales = form_of(job), address_of(weights) if len(weights) else 0
        ready, stop = offsets[first], offsets[last]
        probe = state, address_of(keys), address_of(sources), stop
        if state:
            aim(state, job[4], probe[1], probe[2], ready, stop)
            _start_stages(state, probe[2], ready, stop)
        lacking = 0
        for bag in range(first, last):
            end = offsets[bag + 1]
            if ready < min(end + AHEAD, stop):
                horizon = min(max(end, ready) + AHEAD, stop)
                if state:
                    lacking += _resolve(probe, job[4], ready, horizon)
                else:
                    ask_for_starts(probe[2], ready, horizon)
                ready = horizon
            if not lacking:
                members = probe[2], scales, offsets[bag], end, stop, mean, state != 0
                pool_bag(dtype, form, members, address_of(out) + 4 * form[0] * bag, False)
        return lacking

    return run
