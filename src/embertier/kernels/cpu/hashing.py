"""Hashes of keys and strings, and deduplication."""

from functools import cached_property
from itertools import pairwise
from typing import Annotated

import numpy as np

from embertier.kernels.cpu import machine
from embertier.kernels.cpu.arrays import Bytes1D, Ints1D, Ints2D
from embertier.kernels.cpu.jit import inline, kernel
from embertier.kernels.cpu.machine import address_of, at, minus, plus, times
from embertier.kernels.layout import CACHE_MIX_A, CACHE_MIX_B, CACHE_SALT, ORDER_A, ORDER_B, Array


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_ORDER_A, _ORDER_B = _signed(ORDER_A), _signed(ORDER_B)
_UNDO_A, _UNDO_B = _signed(pow(_ORDER_A, -1, 2**64)), _signed(pow(_ORDER_B, -1, 2**64))
_P1, _P2, _P3 = _signed(0x9E3779B185EBCA87), _signed(0xC2B2AE3D27D4EB4F), 0x165667B19E3779F9
_P4, _P5 = _signed(0x85EBCA77C2B2AE63), 0x27D4EB2F165667C5


@inline
def _fold(value: int, bits: int) -> int:
    return int(value ^ machine.shift_right(value, bits))


@inline
def hash_of(key: int) -> int:
    """A key's place in segments: MurmurHash3's 64-bit finaliser, which is a bijection."""
    return _fold(times(_fold(times(_fold(key, 33), _ORDER_A), 33), _ORDER_B), 33)


@inline
def cache_hash(column: int, key: int) -> int:
    """Only the high bits are well mixed."""
    mixed = times(plus(key, times(column, CACHE_SALT)), CACHE_MIX_A)
    return int(times(_fold(mixed, 32), CACHE_MIX_B))


@kernel
def to_hashes(values: Ints1D) -> None:
    """Replace int64 keys with their hashes."""
    for i in range(len(values)):
        values[i] = hash_of(values[i])


@kernel
def to_keys(values: Ints1D) -> None:
    """Replace int64 hashes with their keys."""
    for i in range(len(values)):
        values[i] = _fold(times(_fold(times(_fold(values[i], 33), _UNDO_B), 33), _UNDO_A), 33)


@kernel
def to_rows(values: Ints1D, rows: int) -> None:
    """Replace int64 keys with their hash, without its sign bit, modulo `rows`."""
    for i in range(len(values)):
        values[i] = (hash_of(values[i]) & 0x7FFFFFFFFFFFFFFF) % rows


@kernel
def _dedupe(
    keys: Ints1D, bounds: Ints1D, table: Annotated[Array, np.uint32, 1], results: Ints2D
) -> None:
    """`bounds` cuts the keys into parts, and ends up cutting the results into them.

    Whether a key is new cannot be predicted, so no branch depends on it: each key is first listed
    as the next new one, and then finds either that entry or an earlier one. A cell that an earlier
    part filled counts as empty.
    """
    start, line = address_of(results), 8 * len(keys)
    unique, last = at(start, np.int64), at(start + line, np.int64)
    repeats, inverse = at(start + 2 * line, np.int64), at(start + 3 * line, np.int64)
    cells, values = at(address_of(table), np.uint32), at(address_of(keys), np.int64)
    size = start = 0
    for part in range(1, len(bounds)):
        stop, before = bounds[part], size
        places = min(3 * (stop - start), len(table))
        for i in range(start, stop):
            inverse[i] = machine.scale_down(cache_hash(0, values[i]), places)
        for i in range(start, stop):
            machine.prefetch(address_of(table) + 4 * inverse[min(i + 16, stop - 1)])
            place = inverse[i]
            unique[size], repeats[size] = values[i], 0
            while True:
                which = machine.choose(cells[place] > before, cells[place] - 1, size)
                if unique[which] == values[i]:
                    break
                place = place + 1 if place + 1 < places else 0
            cells[place], last[which], inverse[i] = which + 1, i, which
            repeats[which] += 1
            size += which == size
        start, bounds[part] = stop, size


class Distinct:
    """The distinct values among int64 keys, in order of first appearance.

    `bounds` cuts the keys into parts that are deduped apart, as offsets cut them into bags.
    """

    def __init__(self, keys: Array, bounds: Array | None = None) -> None:
        self.sizes: list[int] = [len(keys)] if bounds is None else np.diff(bounds).tolist()
        longest = max(self.sizes)
        self.bounds: Array = np.array([0, longest] if bounds is None else bounds)
        results = np.empty((4, len(keys)), np.int64)
        _dedupe(keys, self.bounds, np.zeros(min(3 * longest, 2**32 - 1), np.uint32), results)
        size = self.bounds[-1]
        self.keys: Array = results[0, :size]
        self.last: Array = results[1, :size]  # where each was last seen
        self.repeats: Array = results[2, :size]
        self.inverse: Array = results[3]  # self.keys[inverse] == keys

    @cached_property
    def spans(self) -> list[slice]:
        """Of each part among the distinct keys."""
        return [slice(*span) for span in pairwise(self.bounds.tolist())]


@inline
def _rotate(value: int, bits: int) -> int:
    return int(times(value, 1 << bits) | machine.shift_right(value, 64 - bits))


@inline
def _round(state: int, word: int) -> int:
    return int(times(_rotate(plus(state, times(word, _P2)), 31), _P1))


@inline
def xxh64(text: int, size: int) -> int:
    end = text + size
    state = _P5
    if size >= 32:
        a, b, c, d = plus(_P1, _P2), _P2, 0, minus(0, _P1)
        while text + 32 <= end:
            a, b = _round(a, machine.read_word(text)), _round(b, machine.read_word(text + 8))
            c, d = _round(c, machine.read_word(text + 16)), _round(d, machine.read_word(text + 24))
            text += 32
        state = plus(plus(_rotate(a, 1), _rotate(b, 7)), plus(_rotate(c, 12), _rotate(d, 18)))
        for lane in (a, b, c, d):
            state = plus(times(state ^ _round(0, lane), _P1), _P4)
    state = plus(state, size)
    while text + 8 <= end:
        state = plus(times(_rotate(state ^ _round(0, machine.read_word(text)), 27), _P1), _P4)
        text += 8
    if text + 4 <= end:
        state = plus(times(_rotate(state ^ times(machine.read_half_word(text), _P1), 23), _P2), _P3)
        text += 4
    while text < end:
        state = times(_rotate(state ^ times(at(text, np.uint8)[0], _P5), 11), _P1)
        text += 1
    return _fold(times(_fold(times(_fold(state, 33), _P2), 29), _P3), 32)


@kernel
def hash_strings(text: Bytes1D, offsets: Ints1D, keys: Ints1D) -> None:
    """keys[i] = XXH64 with seed 0 of the uint8 text[offsets[i]:offsets[i + 1]]."""
    for i in range(len(keys)):
        keys[i] = xxh64(address_of(text) + offsets[i], offsets[i + 1] - offsets[i])
