"""An attribute in the order of an index's positions, as plain arrays that filters can sweep."""

import copy
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.kernels.cpu.bitmaps import set_bits
from embertier.kernels.layout import LANES, Array
from embertier.search import decimals

NUMBERS = INTEGER, DECIMAL, FLOAT = "integers", "decimals", "floats"
STRING, BOOLEAN, TIME, NOTHING = "strings", "booleans", "timestamps", "only nulls"
NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
Zeros = Callable[[int, Any], Array]
_STEP = 1 << 18  # values whose truths stay in the cache until they are packed
_LEAST_GARBAGE = 1024


def form_of(kind: Any) -> tuple[str, Any, int | Fraction]:
    """What the values are, the type that holds them here, and what 1 in that type stands for."""
    if pa.types.is_timestamp(kind):
        return TIME, pa.int64(), NANOSECONDS[kind.unit]
    if pa.types.is_date32(kind):
        return TIME, pa.int32(), NANOSECONDS["D"]
    if pa.types.is_date64(kind):
        return TIME, pa.int64(), NANOSECONDS["ms"]
    if pa.types.is_decimal(kind):
        return DECIMAL, pa.int64(), Fraction(10) ** -kind.scale
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return INTEGER if pa.types.is_integer(kind) else FLOAT, kind, 1
    if kind == pa.large_string():
        return STRING, pa.int32(), 1
    return BOOLEAN if kind == pa.bool_() else NOTHING, pa.uint8(), 1


class Cells:
    """A string is its number in `words`, where it may stand more than once. A time or a decimal
    is a whole number of `tick`, which for a time is in nanoseconds.

    In a column of lists, `values` has all their items, and `owners` the position of each, or -1
    for one that is null or was replaced. A position's items lie together.
    """

    def __init__(self, kind: Any, zeros: Zeros = np.zeros) -> None:
        self.type, self._zeros = kind, zeros
        self.lists = isinstance(kind, pa.LargeListType)
        self.kind, self._held, self.tick = form_of(kind.value_type if self.lists else kind)
        self.values: Array = np.zeros(0, pa.array([], self._held).to_numpy().dtype)
        self.owners, self.items = np.zeros(0, np.int32), 0
        self._firsts, self._lengths = np.zeros(0, np.int64), np.zeros(0, np.int32)  # by position
        self.known = np.zeros(0, np.int64)  # a bit for each position that is not null
        self.words = pa.chunked_array([], pa.large_string())
        self.is_key = False
        self.edits = 0
        self.source: Cells | None = None  # the whole column, if this was `taken` from one
        self.order: Any = None  # a `search.orders.Order`, once enough filters have asked
        self.asked = 0  # filters that it has swept for since it last tried to make one
        self.hashed = False  # whether the integers are the keys of strings
        self._late_words = self._dead_items = 0

    @property
    def holding(self) -> str:
        held = f"lists of {self.kind}" if self.lists else self.kind
        return "string keys" if self.hashed else held

    @property
    def arrays(self) -> list[Array]:
        ordered = (
            [*self.order.buffers, *(level.values for level in self.order.levels)]
            if self.order
            else []
        )
        return [self.values, self.owners, self._firsts, self._lengths, self.known, *ordered]

    @property
    def has_much_garbage(self) -> bool:
        """Whether replaced values have left enough behind to pay for reading it all again."""
        garbage = 32 * self._late_words + 4 * self._dead_items
        return garbage > max(self.items, LANES * len(self.known), 32 * _LEAST_GARBAGE)

    def fit(self, size: int) -> None:
        """Have room for so many positions."""
        if size <= LANES * len(self.known):
            return
        size += size // 64 // LANES * LANES
        self.known = np.pad(self.known, (0, size // LANES - len(self.known)))
        if self.lists:
            self._firsts = self._grown(self._firsts, size)
            self._lengths = self._grown(self._lengths, size)
        else:
            self.values = self._grown(self.values, size)

    def _grown(self, old: Array, size: int) -> Array:
        new = self._zeros(size, old.dtype)
        new[: len(old)] = old
        return new

    def put(self, positions: Array, column: Any, fresh: bool = False) -> None:
        """Set distinct positions from an Arrow array. `fresh` ones were never set."""
        self.edits += 1
        set_bits(self.known, positions, False)
        set_bits(self.known, positions[np.asarray(column.is_valid())], True)
        if not self.lists:
            values = self.plain(column, fresh)  # which may replace `self.values`
            self.values[positions] = values
            return
        if not fresh:
            self._forget_items(positions)
        items, start = column.flatten(), self.items
        values, lengths = self.plain(items, fresh), column.value_lengths().fill_null(0).to_numpy()
        self._firsts[positions] = start + np.cumsum(lengths) - lengths
        self._lengths[positions] = lengths
        end = self.items = start + len(items)
        if end > len(self.values):
            self.values = self._grown(self.values, end + end // 4)
            self.owners = self._grown(self.owners, end + end // 4)
        self.values[start:end] = values
        self.owners[start:end] = np.where(items.is_valid(), np.repeat(positions, lengths), -1)

    def _forget_items(self, positions: Array) -> None:
        self.owners[items := self._item_places(positions)] = -1
        self._dead_items += len(items)

    def _item_places(self, positions: Array) -> Array:
        lengths = self._lengths[positions]
        shifts = np.repeat(self._firsts[positions] - (np.cumsum(lengths) - lengths), lengths)
        return np.asarray(shifts + np.arange(len(shifts)))

    def items_of(self, positions: Array) -> tuple[Array, Array]:
        """Where `values` has some positions' own, but for nulls in lists; and their owners."""
        if not self.lists:
            return positions, positions
        owners = self.owners[items := self._item_places(positions)]
        return items[owners >= 0], owners[owners >= 0]

    def taken(self, positions: Array) -> "Cells":
        """A column to sweep, which has just these positions."""
        part, size = copy.copy(self), -(-len(positions) // LANES) * LANES
        part.source, known = self, np.zeros(size, bool)
        known[: len(positions)] = self.known[positions // LANES] >> positions % LANES & 1
        part.known = np.packbits(known, bitorder="little").view(np.int64)
        if self.lists:
            items = self._item_places(positions)
            owners = np.repeat(np.arange(len(positions), dtype=np.int32), self._lengths[positions])
            part.values, part.items = self.values[items], len(items)
            part.owners = np.where(self.owners[items] < 0, -1, owners)
        else:
            part.values = self.values[np.resize(positions, size)]
        return part

    def plain(self, column: Any, fresh: bool) -> Array:
        """An Arrow array in the form of `values`."""
        if self.kind == STRING:
            return self._coded(column, fresh)
        if self.kind == DECIMAL:
            return self._unscaled(column)
        values: Array = column.cast(self._held).fill_null(0).to_numpy()
        return values

    def _coded(self, column: Any, fresh: bool) -> Array:
        coded, before = column.dictionary_encode(), len(self.words)
        chunks = [*self.words.chunks, coded.dictionary]
        while not fresh and len(chunks) > 1 and len(chunks[-2]) <= 2 * len(chunks[-1]):
            chunks[-2:] = [pa.concat_arrays(chunks[-2:])]
        self.words = pa.chunked_array([chunk for chunk in chunks if len(chunk)], pa.large_string())
        self._late_words += 0 if fresh else len(coded.dictionary)
        return np.asarray(coded.indices.fill_null(-before).to_numpy() + before)

    def _unscaled(self, column: Any) -> Array:
        values, width = decimals.unscaled(column), column.type.byte_width
        if decimals.is_wide(values) and not decimals.is_wide(self.values):
            narrow, self.values = self.values, self._zeros(len(self.values), values.dtype)
            for start in range(0, len(narrow), _STEP):
                span = slice(start, start + _STEP)
                self.values[span] = decimals.widened(narrow[span], width)
        return values if values.dtype == self.values.dtype else decimals.widened(values, width)

    def where(self, test: Callable[[Array], Array], size: int) -> Array:
        """A bit for each of `size` positions: whether its value, or any item of it, passes."""
        if not self.lists:
            return packed(lambda span: test(self.values[span]), size)
        bits = np.zeros(size // LANES, np.int64)
        for start in range(0, self.items, _STEP):
            span = slice(start, min(start + _STEP, self.items))
            set_bits(bits, self.owners[span][test(self.values[span])].astype(np.int64), True)
        return bits


def packed(truths_in: Callable[[slice], Array], size: int) -> Array:
    """A bit for each of `size` positions, from the truths of one span after another."""
    bits = np.empty(size // 8, np.uint8)
    for start in range(0, size, _STEP):
        stop = min(start + _STEP, size)
        bits[start // 8 : stop // 8] = np.packbits(truths_in(slice(start, stop)), bitorder="little")
    return bits.view(np.int64)
