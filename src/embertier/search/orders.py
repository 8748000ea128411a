"""An attribute's positions in order of value, which serves equality, lists and ranges alike.

Each distinct value has a number, and its *entries* are the positions that have it. The positions
that have changed since the order was made are *stale* there. A second, small level has their
values, with the numbers and entries that follow the first's.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from embertier.kernels.cpu import postings
from embertier.kernels.cpu.bitmaps import set_bits
from embertier.kernels.layout import LANES, Array
from embertier.search import decimals
from embertier.search.cells import FLOAT, NOTHING, STRING, Cells
from embertier.search.memory import IndexMemory
from embertier.search.view import positions_in

_MARKS, _LIST_MARKS = 64, 128  # a run is long if it has one in so many positions
_STALE_SHARE, _LEAST_STALE = 16, 4096
_MOST_WORDS = 1 << 20  # which a dict has, outside the budget
_STEP_WORDS, _STEP_VALUES = 256, 1 << 14


def _distinct(values: Array) -> Array:
    """This sorts them in place."""
    values.sort()
    return np.asarray(values[np.append(True, values[1:] != values[:-1])[: len(values)]])


class Level:
    """Some distinct values of a column, numbered in order from `first`."""

    def __init__(self, cells: Cells, values: Array, first: int) -> None:
        self.first, self.size = first, len(values)
        self.values = values.astype(np.float64, copy=False) if cells.kind == FLOAT else values
        self._words: dict[str, int] | None = None
        if cells.kind == STRING:  # where several values may stand for one word
            coded = cells.words.take(values).combine_chunks().dictionary_encode()
            self._words = {word: i for i, word in enumerate(coded.dictionary.to_pylist())}
            self._numbers, self.size = coded.indices.to_numpy(), len(self._words)

    def numbers(self, values: Array) -> Array:
        """Counted from 0."""
        distinct, inverse = np.unique(values, return_inverse=True)  # sorted ones are found faster
        places = self.values.searchsorted(distinct)
        return np.asarray((places if self._words is None else self._numbers[places])[inverse])

    def spans(self, asked: Sequence[Any]) -> Array:
        """[2, n]: for words, or for the pairs of `comparisons.spans`, the numbers that equal them.

        Where none does, both are the number of the next higher value.
        """
        if self._words is not None:
            found = np.array([self._words.get(word, -1) for word in asked], np.int64)
            return np.asarray(np.stack([found, found + 1]) * (found >= 0) + self.first)
        lows, highs = zip(*asked, strict=True)
        return np.asarray(
            np.add([self._rank(lows, "left"), self._rank(highs, "right")], self.first)
        )

    def _rank(self, bounds: Sequence[Any], side: Any) -> Array:
        kind: Any = self.values.dtype
        if kind.kind == "f":
            return np.asarray(self.values.searchsorted(bounds, side))
        least, most = np.iinfo(kind).min, np.iinfo(kind).max
        if least <= min(bounds) and max(bounds) <= most:
            return np.asarray(self.values.searchsorted(np.array(bounds, kind), side))
        given = np.array(bounds, object)
        ranks = self.values.searchsorted(given.clip(least, most).astype(kind), side)
        return np.where(given < least, 0, np.where(given > most, self.size, ranks))


class Order:
    """Its methods need `writing`, and no search that reads its column."""

    positions: Array  # of the entries
    starts: Array  # each value's first entry
    numbers: Array  # of each position's value, or -1; not for lists
    cuts: Array  # entries that have a *mark*: a bitmap, from which a long run's is quick to make
    stale: Array

    @classmethod
    def of(cls, cells: Cells, memory: IndexMemory) -> "Order | None":
        """None if the column is of no suitable kind, or if the budget has no room."""
        is_unsuited = cells.kind == NOTHING or decimals.is_wide(cells.values)
        if is_unsuited or len(cells.words) > _MOST_WORDS:
            return None
        size = cells.items if cells.lists else LANES * len(cells.known)
        words, spare = len(cells.known), max(size // _STALE_SHARE, _LEAST_STALE)
        level = _level(cells, cells.known, 0, memory)
        long = max(LANES * words // (_LIST_MARKS if cells.lists else _MARKS), 1)
        forms = {
            "starts": (np.int64, level.size + spare + 1),
            "cuts": (np.int64, size // long + 2),
            "stale": (np.int64, words + spare // LANES),
            "positions": (np.int32, size + spare),
        } | ({} if cells.lists else {"numbers": (np.int32, size + spare)})
        cuts = np.cumsum([0, *(np.dtype(kind).itemsize * n for kind, n in forms.values())])
        if size + spare >= 2**31 or (buffer := memory.in_budget(int(cuts[-1]))) is None:
            return None
        parts = zip(forms.items(), np.split(buffer, cuts[1:-1]), strict=True)
        order = cls(cells, buffer, {name: part.view(kind) for (name, (kind, _)), part in parts})
        order._add(cells, cells.known, level, memory)
        starts = order.starts[: level.size + 1]
        at = starts[:-1][np.diff(starts) >= long] if cells.lists else np.arange(0, starts[-1], long)
        marks = len(at := np.append(at, starts[-1]))
        order.cuts[:marks] = at
        if (bitmaps := memory.in_budget(8 * marks * words)) is None:
            return None
        order.buffers.append(bitmaps)
        fields = ["marks", "values", "words", "marked", "long"]
        order._record[fields] = bitmaps.ctypes.data, level.size, words, marks, long
        postings.make_marks(order.address)
        return order

    def __init__(self, cells: Cells, buffer: Array, arrays: dict[str, Array]) -> None:
        vars(self).update(arrays)
        self.buffers, self._dtype, self.levels = [buffer], cells.values.dtype, list[Level]()
        self._record = np.zeros(1, postings.ORDER)
        self.address: int = self._record.ctypes.data
        for name in arrays.keys() - {"stale"}:
            self._record[name] = arrays[name].ctypes.data
        if not cells.lists:
            self.numbers[:] = -1

    def follow(self, cells: Cells, changed: Array, memory: IndexMemory) -> bool:
        """Take on the new values of some positions. False if too many have changed."""
        is_roomy = len(cells.known) <= len(self.stale) and cells.values.dtype == self._dtype
        if not is_roomy or not (cells.lists or changed.max(initial=0) < len(self.numbers)):
            return False
        set_bits(self.stale, changed, True)
        self._record["stale"] = self.stale.ctypes.data
        if not cells.lists:
            self.numbers[changed] = -1
        bits, first = self.stale[: len(cells.known)] & cells.known, self.levels[0].size
        level = _level(cells, bits, first, memory)
        end = self.starts[first] + sum(len(items) for items, _ in _items(cells, bits))
        if first + level.size >= len(self.starts) or end > len(self.positions):
            return False
        del self.levels[1:]
        self._add(cells, bits, level, memory)
        return True

    def _add(self, cells: Cells, bits: Array, level: Level, memory: IndexMemory) -> None:
        def entries_of(items: Array, owners: Array) -> Array:
            numbers = level.numbers(cells.values[items]).astype(np.int64)
            if not cells.lists:
                self.numbers[items] = level.first + numbers
            return _distinct(numbers << 32 | owners)  # a list may have an item twice

        entries = _gathered(cells, bits, entries_of, np.int64, memory)
        begin = self.starts[level.first]
        entries.sort()
        self.positions[begin : begin + len(entries)] = entries  # which keeps their low halves
        for start in range(0, level.size + 1, _STEP_VALUES):
            numbers = np.arange(start, min(start + _STEP_VALUES, level.size + 1))
            self.starts[level.first + numbers] = begin + entries.searchsorted(numbers << 32)
        self.levels.append(level)


def _items(cells: Cells, bits: Array) -> Iterator[tuple[Array, Array]]:
    """`Cells.items_of` a bitmap, some at a time."""
    words = np.flatnonzero(bits)
    for start in range(0, len(words), _STEP_WORDS):
        piece = words[start : start + _STEP_WORDS]
        inside = positions_in(bits[piece])
        yield cells.items_of(piece[inside // LANES] * LANES + inside % LANES)


def _gathered(
    cells: Cells, bits: Array, make: Callable[[Array, Array], Array], kind: Any, memory: IndexMemory
) -> Array:
    """What is made of all the items, which is no more than they are."""
    whole, size = memory.scratch(sum(len(items) for items, _ in _items(cells, bits)), kind), 0
    for part in starmap(make, _items(cells, bits)):
        whole[size : (size := size + len(part))] = part
    return whole[:size]


def _level(cells: Cells, bits: Array, first: int, memory: IndexMemory) -> Level:
    values = _gathered(
        cells, bits, lambda i, _: _distinct(cells.values[i]), cells.values.dtype, memory
    )
    return Level(cells, _distinct(values), first)
