"""A cache's hash index from (column, key) to a word, as `layout` describes it.

An *entry* is the address of a key in the index, and 0 stands for none. `state` is the address of
a CACHE record. Functions that change entries need the cache to themselves.
"""

from typing import Any

import numpy as np

from embertier.kernels import layout
from embertier.kernels.cpu import machine
from embertier.kernels.cpu.ahead import AHEAD
from embertier.kernels.cpu.arrays import Ints1D
from embertier.kernels.cpu.hashing import cache_hash
from embertier.kernels.cpu.jit import inline, kernel, outline
from embertier.kernels.cpu.machine import at, record
from embertier.kernels.cpu.vector import match_words
from embertier.kernels.layout import BUCKET_BYTES, COLUMN_SHIFT, ENTRY_MASK, MOVING, WAYS, Array

_FIELDS = (
    "index",  # address of the buckets; the sketch follows them
    "buckets",
    "entries",
    "entry_limit",
    "stuck",  # buckets whose count of passing entries is full; each lengthens probes until a rehash
    "rows",  # address that slots count from, or 0 if no rows are kept
    "columns",  # address of COLUMN records
    "classes",  # address of `slabs.CLASS` records, by stride / SLOT_UNIT
    "slabs",  # address of `slabs.SLAB` records
    "bitmaps",  # address of the slabs' bitmaps of taken slots
    "slab_shift",
    "slab_count",
    "floor",  # slabs below this one belong to the index
    "top",  # no free slab lies above this one
    "free_slabs",
    "loose_bytes",  # free slots in slabs that have a class
    "loose_limit",  # above it, packing the slabs is worth a sweep of the index
    "hand",  # the bucket where the search for a victim goes on
    "jump",  # a hand's step: coprime to `buckets`, and near its golden section
    "unsampled",  # hits are counted in groups whose first bucket's address lacks these bits
    "starved",  # the stride that last earned a slot and found none, or 0
)
CACHE = np.dtype([(name, np.int64) for name in _FIELDS], align=True)
COLUMN = np.dtype([("stride", np.int64), ("entries", np.int64)], align=True)
_COLUMN_BYTES = COLUMN.itemsize
BUCKETS_AHEAD = 2 * AHEAD


@inline
def column_at(cache: Any, column: int) -> Any:
    return record(cache.columns + _COLUMN_BYTES * column, COLUMN)


@inline
def key_of(entry: int) -> int:
    return int(at(entry, np.int64)[0])


@inline
def word_of(entry: int) -> int:
    return int(at(entry, np.int64)[WAYS] & ENTRY_MASK)


@inline
def column_of(word: int) -> int:
    return word >> COLUMN_SHIFT & layout.MAX_COLUMNS


@inline
def slot_of(word: int) -> int:
    return (word & layout.SLOT_MASK) * layout.SLOT_UNIT


@inline
def count_of(word: int) -> int:
    return word >> layout.COUNT_SHIFT & layout.MAX_COUNT


@inline
def entry_at(cache: Any, position: int) -> int:
    return int(cache.index + (position >> 2) * BUCKET_BYTES + (position & 3) * 8)


@inline
def set_word(entry: int, word: int) -> None:
    words = at(entry, np.int64)
    words[WAYS] = words[WAYS] & ~ENTRY_MASK | word


@inline
def home(index: int, buckets: int, column: int, key: int) -> int:
    """The address of the first bucket that may hold a key."""
    return int(index + machine.scale_down(cache_hash(column, key), buckets) * BUCKET_BYTES)


@inline
def _next(index: int, buckets: int, bucket: int) -> int:
    return bucket + BUCKET_BYTES if bucket < index + (buckets - 1) * BUCKET_BYTES else index


@inline
def _passed(bucket: int) -> int:
    return int(machine.shift_right(at(bucket, np.int64)[WAYS], layout.PASSED_SHIFT))


@inline
def _count_passed(cache: Any, bucket: int, step: int) -> None:
    passed = _passed(bucket)
    if passed < layout.MAX_PASSED:
        cache.stuck += passed + step == layout.MAX_PASSED
        words = at(bucket, np.int64)
        field = machine.times(passed + step, 1 << layout.PASSED_SHIFT)
        words[WAYS] = words[WAYS] & ENTRY_MASK | field


@inline
def find_from(index: int, buckets: int, bucket: int, column: int, key: int) -> int:
    """The entry of a key whose home is `bucket`."""
    start = bucket
    while True:
        ways = match_words(bucket, -1, key)
        ways &= match_words(bucket + 8 * WAYS, layout.COLUMN_MASK, column << COLUMN_SHIFT)
        if ways:
            return int(bucket + 8 * machine.lowest_bit(ways))
        if not _passed(bucket):
            return 0
        bucket = _next(index, buckets, bucket)
        if bucket == start:
            return 0


@inline
def is_crowded(cache: Any) -> bool:
    """Whether so many keys lie past their home that the next bucket is worth its prefetch too."""
    return bool(2 * cache.entries > WAYS * cache.buckets)


@inline
def prefetch_bucket(bucket: int, crowded: bool) -> None:
    machine.prefetch_far(bucket)
    if crowded:
        machine.prefetch_far(bucket + BUCKET_BYTES)


@inline
def find(cache: Any, column: int, keys: Array, i: int) -> int:
    """The entry of keys[i], in a loop over all the keys."""
    index, buckets = cache.index, cache.buckets
    if not i & AHEAD - 1:
        for later in range(i and i + BUCKETS_AHEAD, min(i + BUCKETS_AHEAD + AHEAD, len(keys))):
            prefetch_bucket(home(index, buckets, column, keys[later]), is_crowded(cache))
    return find_from(index, buckets, home(index, buckets, column, keys[i]), column, keys[i])


@outline
def aim(state: int, column: int, keys: int, homes: int, start: int, stop: int) -> None:
    """Give some keys, which lie side by side, their home buckets, in a vectorised loop."""
    cache = record(state, CACHE)
    index, buckets = cache.index, cache.buckets
    for i in range(start, stop):
        at(homes, np.int64)[i] = home(index, buckets, column, at(keys, np.int64)[i])


@inline
def _claim(cache: Any, column: int, key: int) -> int:
    """The first way on a key's path that is empty or waits to be rehashed."""
    bucket = home(cache.index, cache.buckets, column, key)
    while True:
        words = bucket + 8 * WAYS
        ways = match_words(words, layout.COLUMN_MASK, 0) | match_words(words, MOVING, MOVING)
        if ways:
            return int(bucket + 8 * machine.lowest_bit(ways))
        _count_passed(cache, bucket, 1)
        bucket = _next(cache.index, cache.buckets, bucket)


@inline
def insert(cache: Any, column: int, key: int, fields: int) -> int:
    """Add a key that the index lacks, while it is below its limit."""
    entry = _claim(cache, column, key)
    at(entry, np.int64)[0] = key
    set_word(entry, column << COLUMN_SHIFT | fields)
    cache.entries += 1
    column_at(cache, column).entries += 1
    return entry


@inline
def _home_of(cache: Any, entry: int) -> int:
    return home(cache.index, cache.buckets, column_of(word_of(entry)), key_of(entry))


@inline
def _leave(cache: Any, bucket: int, entry: int) -> None:
    """Empty an entry, and uncount it in the buckets that it passed from `bucket` on."""
    while bucket != entry & -BUCKET_BYTES:
        _count_passed(cache, bucket, -1)
        bucket = _next(cache.index, cache.buckets, bucket)
    set_word(entry, 0)


@inline
def _passer(cache: Any, full: int) -> int:
    """The nearest entry that passed a bucket, or 0."""
    size, bucket = cache.buckets * BUCKET_BYTES, full
    for distance in range(BUCKET_BYTES, size, BUCKET_BYTES):
        if not _passed(bucket):
            break
        bucket = _next(cache.index, cache.buckets, bucket)
        for entry in range(bucket, bucket + 8 * WAYS, 8):
            away = bucket - _home_of(cache, entry)
            if word_of(entry) and away + size * (away < 0) >= distance:
                return entry
    return 0


@outline
def remove(cache: Any, entry: int) -> None:
    """Later entries move back into the gap, or probes would grow ever longer as rows turn over."""
    cache.entries -= 1
    column_at(cache, column_of(word_of(entry))).entries -= 1
    _leave(cache, _home_of(cache, entry), entry)
    later = _passer(cache, entry & -BUCKET_BYTES)
    while later:
        at(entry, np.int64)[0] = key_of(later)
        set_word(entry, word_of(later))
        _leave(cache, entry & -BUCKET_BYTES, later)
        entry, later = later, _passer(cache, later & -BUCKET_BYTES)


@kernel
def rehash(state: int, buckets: int) -> None:
    """Resize the index in place, so that it never needs room for two copies."""
    cache = record(state, CACHE)
    before = cache.buckets
    words = at(cache.index, np.int64)
    for position in range(WAYS * before):
        entry = entry_at(cache, position)
        word = word_of(entry)
        at(entry, np.int64)[WAYS] = word | MOVING if word else 0
    for i in range(2 * WAYS * before, 2 * WAYS * buckets):
        words[i] = 0
    cache.buckets, cache.stuck = buckets, 0
    for step in range(WAYS * before):
        # Entries move up as the index grows, so starting at the top finds their places empty.
        entry = entry_at(cache, WAYS * before - 1 - step if buckets > before else step)
        key, word = key_of(entry), word_of(entry)
        if word & MOVING:
            set_word(entry, 0)
        while word & MOVING:
            entry = _claim(cache, column_of(word), key)
            displaced = key_of(entry), word_of(entry)
            at(entry, np.int64)[0] = key
            set_word(entry, word & ~MOVING)
            key, word = displaced


@kernel
def read_words(state: int, column: int, keys: Ints1D, words: Ints1D) -> None:
    """Give each key's word, or 0. This does not count as a use."""
    cache = record(state, CACHE)
    for i in range(len(keys)):
        entry = find(cache, column, keys, i)
        words[i] = word_of(entry) if entry else 0


@kernel
def change_flags(state: int, column: int, keys: Ints1D, add: int, clear: int) -> None:
    """Set and clear bits in the words of those keys that are cached."""
    cache = record(state, CACHE)
    for i in range(len(keys)):
        entry = find(cache, column, keys, i)
        if entry:
            set_word(entry, word_of(entry) & ~clear | add)
