"""Writes, deletions and invalidations in a cache. Each needs the cache to itself."""

from embertier.kernels.cpu import index
from embertier.kernels.cpu.arrays import Bools1D, Bytes2D, Ints1D
from embertier.kernels.cpu.index import CACHE, column_at, column_of, slot_of, word_of
from embertier.kernels.cpu.jit import kernel
from embertier.kernels.cpu.machine import address_of, copy_bytes, record
from embertier.kernels.cpu.slabs import discard, take_slot
from embertier.kernels.layout import DIRTY, GONE, SLOT_UNIT, WAYS


@kernel
def put(
    state: int, column: int, keys: Ints1D, rows: Bytes2D, picks: Ints1D, flags: int, fresh: Bools1D
) -> None:
    """Store the uint8 rows[picks[i]] for distinct keys, for which there is room.

    Without DIRTY among `flags`, only rows that are cached already are replaced. Sets bool
    fresh[i] if the key was not dirty before.
    """
    cache = record(state, CACHE)
    width = rows.shape[1]
    for i in range(len(keys)):
        entry = index.find(cache, column, keys, i)
        word = word_of(entry) if entry else 0
        fresh[i] = not word & DIRTY
        if word & GONE:
            discard(cache, entry)
            entry = 0
        if entry:
            index.set_word(entry, word | flags)
        elif flags & DIRTY:
            slot = take_slot(cache, column_at(cache, column).stride)
            entry = index.insert(cache, column, keys[i], slot // SLOT_UNIT | flags)
        else:
            continue
        copy_bytes(cache.rows + slot_of(word_of(entry)), address_of(rows) + picks[i] * width, width)


@kernel
def bury(state: int, column: int, keys: Ints1D, fresh: Bools1D) -> None:
    """Mark distinct keys as deleted; the index has room. `fresh` is as in `put`."""
    cache = record(state, CACHE)
    for i in range(len(keys)):
        entry = index.find(cache, column, keys, i)
        fresh[i] = not entry or not word_of(entry) & DIRTY
        if entry:
            discard(cache, entry)
        index.insert(cache, column, keys[i], DIRTY | GONE)


@kernel
def clean(state: int, column: int, keys: Ints1D, keep: bool) -> None:
    cache = record(state, CACHE)
    for i in range(len(keys)):
        entry = index.find(cache, column, keys, i)
        if entry and keep and not word_of(entry) & GONE:
            index.set_word(entry, word_of(entry) & ~DIRTY)
        elif entry:
            discard(cache, entry)


@kernel
def forget(state: int, column: int, keys: Ints1D, spare: int) -> None:
    """Remove the keys' entries, except those with a flag in `spare`."""
    cache = record(state, CACHE)
    for i in range(len(keys)):
        entry = index.find(cache, column, keys, i)
        if entry and not word_of(entry) & spare:
            discard(cache, entry)


@kernel
def forget_column(state: int, column: int) -> None:
    cache = record(state, CACHE)
    for position in range(WAYS * cache.buckets):
        if not column_at(cache, column).entries:
            break
        entry = index.entry_at(cache, position)
        while column_of(word_of(entry)) == column:  # another may move into its place
            discard(cache, entry)
