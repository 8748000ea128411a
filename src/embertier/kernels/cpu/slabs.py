"""The slots of a cache: one pool of equal slabs, each cut into slots of one stride.

A slot is a byte offset in the arena. Slabs are taken from the top and the index grows from the
bottom, so slot 0 never exists and stands for none.
"""

from typing import Any

import numpy as np

from embertier.kernels.cpu import index
from embertier.kernels.cpu.arrays import Ints1D, Ints2D
from embertier.kernels.cpu.index import CACHE, column_of, slot_of, word_of
from embertier.kernels.cpu.jit import inline, kernel, outline
from embertier.kernels.cpu.machine import at, copy_bytes, lowest_bit, record, times, zero_bytes
from embertier.kernels.layout import GONE, SLOT_MASK, SLOT_UNIT, WAYS

# `stride` is 0 in a free slab, no bitmap word before `hint` has a free slot, and a `closing` slab
# is being emptied and gives out nothing.
SLAB = np.dtype([(name, np.int32) for name in ("stride", "used", "hint", "closing")], align=True)
# The free slots among the slabs of one stride, and the slab that last gave one.
CLASS = np.dtype([("free", np.int64), ("slab", np.int64)], align=True)
_SLAB_BYTES, _CLASS_BYTES = SLAB.itemsize, CLASS.itemsize
BITMAP_SHIFT = 6  # a slab's bitmap has one bit for each SLOT_UNIT


@inline
def _slab_at(cache: Any, number: int) -> Any:
    return record(cache.slabs + _SLAB_BYTES * number, SLAB)


@inline
def _class_at(cache: Any, stride: int) -> Any:
    return record(cache.classes + _CLASS_BYTES * (stride // SLOT_UNIT), CLASS)


@inline
def _bitmap(cache: Any, number: int) -> Any:
    return at(cache.bitmaps + (number << (cache.slab_shift - BITMAP_SHIFT)), np.int64)


@inline
def _count_free(cache: Any, stride: int, slots: int) -> None:
    _class_at(cache, stride).free += slots
    cache.loose_bytes += slots * stride


@inline
def _slab_with_room(cache: Any, stride: int) -> int:
    capacity = (1 << cache.slab_shift) // stride
    group = _class_at(cache, stride)
    if group.free:
        number = group.slab
        for _ in range(cache.slab_count):
            slab = _slab_at(cache, number)
            if slab.stride == stride and slab.used < capacity and not slab.closing:
                return int(number)
            number = number - 1 if number else cache.slab_count - 1
    if cache.free_slabs:
        for number in range(cache.top, cache.floor - 1, -1):
            slab = _slab_at(cache, number)
            if not slab.stride and not slab.closing:
                slab.stride = stride
                cache.top = number
                cache.free_slabs -= 1
                _count_free(cache, stride, capacity)
                return number
    return 0


@inline
def take_slot(cache: Any, stride: int) -> int:
    number = _slab_with_room(cache, stride)
    if not number:
        return 0
    slab, bitmap = _slab_at(cache, number), _bitmap(cache, number)
    while bitmap[slab.hint] == -1:
        slab.hint += 1
    bit = lowest_bit(~bitmap[slab.hint])
    bitmap[slab.hint] |= 1 << bit
    slab.used += 1
    _class_at(cache, stride).slab = number
    _count_free(cache, stride, -1)
    return int((number << cache.slab_shift) + times(64 * slab.hint + bit, stride))


@inline
def free_slot(cache: Any, slot: int) -> None:
    number = slot >> cache.slab_shift
    slab = _slab_at(cache, number)
    stride = int(slab.stride)
    place = (slot - (number << cache.slab_shift)) // stride
    _bitmap(cache, number)[place >> 6] &= ~(1 << (place & 63))
    slab.hint = min(slab.hint, place >> 6)
    slab.used -= 1
    _count_free(cache, stride, 1)
    if not slab.used:
        _count_free(cache, stride, -((1 << cache.slab_shift) // stride))
        slab.stride = slab.hint = 0
        cache.free_slabs += 1
        cache.top = max(cache.top, number)


@outline
def discard(cache: Any, entry: int) -> None:
    """Remove an entry and free its slot."""
    word = word_of(entry)
    if not word & GONE:
        free_slot(cache, slot_of(word))
    index.remove(cache, entry)


@kernel
def vacate(state: int, position: int, moves: Ints2D) -> tuple[int, int]:
    """Give rows in closing slabs new slots, sweeping the index from `position`.

    The other slabs have room for them. Fills int64 moves [3, n] with (from, to, stride), which
    the caller carries out. Returns the next position and the number of moves.
    """
    cache = record(state, CACHE)
    size = 0
    while position < WAYS * cache.buckets and size < moves.shape[1]:
        entry = index.entry_at(cache, position)
        position += 1
        word = word_of(entry)
        source = slot_of(word)
        if source and _slab_at(cache, source >> cache.slab_shift).closing:
            stride = int(_slab_at(cache, source >> cache.slab_shift).stride)
            target = take_slot(cache, stride)
            index.set_word(entry, word & ~SLOT_MASK | target // SLOT_UNIT)
            free_slot(cache, source)
            moves[0, size], moves[1, size], moves[2, size] = source, target, stride
            size += 1
    return position, size


@kernel
def widen(state: int, column: int, width: int, stride: int, position: int) -> int:
    """Move a column's clean rows to slots of its new `stride`, with zeros after their `width`.

    It sweeps the index from `position`, and drops the rows that find no slot. Returns where it
    stopped: early if the slabs need packing.
    """
    cache = record(state, CACHE)
    while position < WAYS * cache.buckets:
        entry = index.entry_at(cache, position)
        word = word_of(entry)
        if column_of(word) == column:
            source = target = slot_of(word)
            if _slab_at(cache, source >> cache.slab_shift).stride != stride:
                target = take_slot(cache, stride)
                if not target and cache.loose_bytes > cache.loose_limit:
                    break
                if not target:
                    discard(cache, entry)
                    continue  # another may have moved into its place
                copy_bytes(cache.rows + target, cache.rows + source, width)
                index.set_word(entry, word & ~SLOT_MASK | target // SLOT_UNIT)
                free_slot(cache, source)
            zero_bytes(cache.rows + target + width, stride - width)
        position += 1
    return position


@kernel
def move_rows(arena: int, sources: Ints1D, targets: Ints1D, strides: Ints1D) -> None:
    for i in range(len(sources)):
        copy_bytes(arena + targets[i], arena + sources[i], strides[i])
