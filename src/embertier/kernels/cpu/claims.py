"""The index's part in a training step, which probes once for a row that is dirty already.

A key's *place* is its row's address. A row is *claimed* if it is dirty and not WANTED: it cannot be
evicted, and a step has nothing to change in its entry.
"""

import numpy as np

from embertier.kernels.cpu import index
from embertier.kernels.cpu.ahead import AHEAD
from embertier.kernels.cpu.arrays import Ints1D
from embertier.kernels.cpu.index import BUCKETS_AHEAD, CACHE, count_of, slot_of, word_of
from embertier.kernels.cpu.jit import kernel
from embertier.kernels.cpu.machine import address_of, at, choose, record
from embertier.kernels.cpu.parallel import share
from embertier.kernels.layout import ABSENT, COUNT_SHIFT, DIRTY, GONE, MAX_COUNT, MISS, WANTED, WAYS


@kernel
def use(
    threads: int,
    start: int,
    stop: int,
    state: int,
    column: int,
    keys: Ints1D,
    flags: int,
    places: Ints1D,
    claimed: Ints1D,
) -> int:
    """A shared kernel that credits each cached key with a use. Returns how many have no row here.

    `places` gets MISS or ABSENT for those, and `claimed` gets the places of claimed rows and 0 for
    others. `flags` is 0, and then many callers may run this at once. Or it is WANTED, which clean
    rows get and dirty ones need no more.
    """
    if threads:
        return int(share())
    cache, lacking = record(state, CACHE), 0
    base, buckets, rows, crowded = cache.index, cache.buckets, cache.rows, index.is_crowded(cache)
    asked, found = at(address_of(keys), np.int64), at(address_of(places), np.int64)
    index.aim(state, column, address_of(keys), address_of(places), start, stop)
    for i in range(start, min(start + BUCKETS_AHEAD, stop)):
        index.prefetch_bucket(found[i], crowded)
    for low in range(start, stop, AHEAD):
        high, counting = min(low + AHEAD, stop), not found[low] & cache.unsampled
        ahead = min(BUCKETS_AHEAD, stop - high)
        for i in range(low, high):
            index.prefetch_bucket(found[i + ahead], crowded)
            entry = index.find_from(base, buckets, found[i], column, asked[i])
            word = at(entry, np.int64)[WAYS] if entry else GONE
            if word & GONE:
                found[i], claimed[i] = ABSENT if entry else MISS, 0
                lacking += 1
                continue
            if counting or flags:
                word += int(counting & (count_of(word) < MAX_COUNT)) << COUNT_SHIFT
                word = choose(word & DIRTY != 0, word & ~flags, word | flags)
                at(entry, np.int64)[WAYS] = word
            found[i] = rows + slot_of(word)
            at(address_of(claimed), np.int64)[i] = found[i] & -int(word & (WANTED | DIRTY) == DIRTY)
    return lacking


@kernel
def claim(state: int, column: int, keys: Ints1D, places: Ints1D, fresh: Ints1D) -> int:
    """Claim the cached rows of the keys whose place is 0, and give their places.

    Lists the keys that were clean in `fresh`, and returns their number.
    """
    cache, picks, count, size = record(state, CACHE), at(address_of(fresh), np.int64), 0, 0
    base, buckets, crowded = cache.index, cache.buckets, index.is_crowded(cache)
    asked, found = at(address_of(keys), np.int64), at(address_of(places), np.int64)
    for i in range(len(keys)):
        picks[count] = i
        count += found[i] == 0
    for n in range(-BUCKETS_AHEAD, count):
        if n + BUCKETS_AHEAD < count:
            later = picks[n + BUCKETS_AHEAD]
            found[later] = index.home(base, buckets, column, asked[later])
            index.prefetch_bucket(found[later], crowded)
        if n < 0:
            continue
        i = picks[n]
        entry = index.find_from(base, buckets, found[i], column, asked[i])
        word = word_of(entry) if entry else GONE
        found[i] = 0
        if not word & GONE:
            found[i], picks[size] = cache.rows + slot_of(word), asked[i]
            size += not word & DIRTY
            if word & (WANTED | DIRTY) != DIRTY:
                index.set_word(entry, word & ~WANTED | DIRTY)
    return size
