"""Which rows a cache keeps.

A cached row counts its uses in its index entry, which a hit touches anyway. Other keys are counted
in a sketch of 4-bit counters, as in TinyLFU. Once the cache is full, a missed row comes in only if
it was used more than the weakest of a few cached rows. The index is in random order, so a few
neighbouring buckets are a fair sample.

The hands that evict and age jump about the index. Going in order, they would empty one stretch of
it while new keys, which land everywhere, overflowed the rest.
"""

from typing import Any

import numpy as np

from embertier.kernels import layout
from embertier.kernels.cpu import index, machine
from embertier.kernels.cpu.ahead import AHEAD, keep_ahead
from embertier.kernels.cpu.arrays import Bytes2D, Ints1D
from embertier.kernels.cpu.hashing import cache_hash, hash_of
from embertier.kernels.cpu.index import CACHE, column_at, column_of, count_of, slot_of, word_of
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, at, record
from embertier.kernels.cpu.slabs import discard, take_slot
from embertier.kernels.layout import BUCKET_BYTES, COUNT_MASK, COUNT_SHIFT, MAX_COUNT, WAYS, Array

_SAMPLE_BUCKETS = 3
_MOST_BUCKETS = 16  # searched when the sample holds nothing that may be evicted
FORCE = MAX_COUNT + 1  # added to a key's uses, it beats every cached row
_KEPT = layout.DIRTY | layout.PINNED  # an entry with either flag is never evicted
_SKETCH_PROBES = 4
_SKIPS = 7  # after a key loses, this many that were seen only once are turned away unheard


@inline
def _sketch_line(cache: Any, column: int, key: int) -> int:
    """The address of the cache line that holds all the counters of a key."""
    lines = cache.buckets * layout.SKETCH_BYTES // 64
    line = machine.scale_down(cache_hash(column, key), lines)
    return int(cache.index + cache.buckets * BUCKET_BYTES + 64 * line)


@kernel
def estimate(state: int, column: int, keys: Ints1D, uses: Ints1D) -> None:
    """Add int64 `uses` to the sketch, and replace them with each key's estimated total."""
    cache = record(state, CACHE)
    for i in range(len(keys)):
        if i + AHEAD < len(keys):
            machine.prefetch(_sketch_line(cache, column, keys[i + AHEAD]))
        line = at(_sketch_line(cache, column, keys[i]), np.uint8)
        picks = hash_of(keys[i] ^ column)
        least = MAX_COUNT
        for probe in range(_SKETCH_PROBES):
            pick = picks >> 7 * probe & 127
            least = min(least, line[pick >> 1] >> 4 * (pick & 1) & 15)
        total = uses[i] = min(least + uses[i], MAX_COUNT)
        for probe in range(_SKETCH_PROBES):  # raising only the low counters keeps collisions small
            pick = picks >> 7 * probe & 127
            shift = 4 * (pick & 1)
            line[pick >> 1] += max(total - (line[pick >> 1] >> shift & 15), 0) << shift


@inline
def _weakest(cache: Any, spare: int) -> int:
    """The least used entry with no flag in `spare` among the next few, or 0."""
    best, bucket = (MAX_COUNT + 1) << COUNT_SHIFT, cache.hand
    cache.hand += cache.jump - cache.buckets * (cache.hand + cache.jump >= cache.buckets)
    for ahead in range(_SAMPLE_BUCKETS):
        machine.prefetch(cache.index + (cache.hand + 1 + ahead) * BUCKET_BYTES)
    for seen in range(_MOST_BUCKETS):
        if seen >= _SAMPLE_BUCKETS and best >> COUNT_SHIFT <= MAX_COUNT:
            break
        bucket = bucket + 1 if bucket + 1 < cache.buckets else 0
        for way in range(WAYS):
            entry = cache.index + bucket * BUCKET_BYTES + 8 * way
            word = word_of(entry)
            stays = (word == 0) | (word & spare != 0)
            # The count sits above the entry's offset, so one branch-free minimum finds both.
            best = min(best, int(stays) << 62 | word & COUNT_MASK | entry - cache.index)
    return 0 if best >> COUNT_SHIFT > MAX_COUNT else int(cache.index + (best & ~COUNT_MASK))


@inline
def _free_slot(cache: Any, stride: int) -> int:
    return take_slot(cache, stride) if cache.entries < cache.entry_limit else 0


@inline
def _win_slot(cache: Any, stride: int, uses: int) -> int:
    """A slot for a row that was used this often, or 0 if it has not earned one or none is free."""
    # While one stride is starved, the room made for it is not handed out for nothing.
    slot = _free_slot(cache, stride) if cache.starved in (0, stride) else 0
    owed = stride
    while not slot and owed > 0:
        victim = _weakest(cache, _KEPT | layout.WANTED)
        if not victim or count_of(word_of(victim)) >= uses:
            return 0
        slot = _free_slot(cache, stride)
        if not slot:
            word = word_of(victim)
            size = column_at(cache, column_of(word)).stride
            if size == stride:
                index.remove(cache, victim)
                return slot_of(word)
            discard(cache, victim)
            cache.starved = stride
            owed -= size
    return slot


@inline
def _copy_in(targets: Array, rows: Array) -> None:
    """In order, since a row may have lost its slot to a later one. A target of 0 is none."""
    width = rows.shape[1]
    for i in range(len(targets)):
        keep_ahead(address_of(targets), i, len(targets), width)
        if targets[i]:
            machine.copy_bytes(targets[i], address_of(rows) + i * width, width)


@kernel
def admit(
    state: int, column: int, keys: Ints1D, uses: Ints1D, rows: Bytes2D, flags: int, start: int
) -> int:
    """Offer distinct keys from `start` on, with their estimated uses, which this overwrites.

    The winners' uint8 `rows` are copied in. Returns where it stopped: early if the slabs need
    packing.
    """
    cache = record(state, CACHE)
    stride = column_at(cache, column).stride
    stop, skips = len(keys), 0
    for i in range(start, len(keys)):
        slot = 0
        if uses[i] <= 1 and skips:
            skips -= 1
        elif not index.find(cache, column, keys, i):
            slot = _win_slot(cache, stride, uses[i])
            skips = 0 if slot else _SKIPS
        if slot:
            count = uses[i] % FORCE
            fields = slot // layout.SLOT_UNIT | count << COUNT_SHIFT | flags
            index.insert(cache, column, keys[i], fields)
        elif cache.loose_bytes > cache.loose_limit:
            stop = i
            break
        uses[i] = slot and cache.rows + slot
    if cache.rows:
        _copy_in(uses[start:stop], rows[start:stop])
    return stop


@kernel
def evict(state: int, wanted: int) -> int:
    """Evict up to `wanted` weak rows in at most one lap of the index, and say how many went."""
    cache = record(state, CACHE)
    evicted = 0
    for _ in range(cache.buckets // _SAMPLE_BUCKETS + 1):
        if evicted == wanted:
            break
        victim = _weakest(cache, _KEPT | layout.WANTED) or _weakest(cache, _KEPT)
        if victim:
            discard(cache, victim)
            evicted += 1
    return evicted


@kernel
def halve_counts(state: int, buckets: Ints1D) -> None:
    """Age the entries of some buckets."""
    cache = record(state, CACHE)
    for bucket in buckets:
        words = at(cache.index + bucket * BUCKET_BYTES, np.int64)
        for way in range(WAYS, 2 * WAYS):
            half = count_of(words[way]) >> 1
            words[way] = words[way] & ~(COUNT_MASK | layout.WANTED) | half << COUNT_SHIFT


@kernel
def halve_sketch(state: int, buckets: Ints1D) -> None:
    """Age the share of the sketch that goes with some buckets."""
    cache = record(state, CACHE)
    for bucket in buckets:
        sketch = cache.index + cache.buckets * BUCKET_BYTES
        counters = at(sketch + bucket * layout.SKETCH_BYTES, np.int64)
        for i in range(layout.SKETCH_BYTES // 8):
            counters[i] = counters[i] >> 1 & 0x7777777777777777
