"""The attributes that filters have named, kept in step with a view, and their recent bitmaps."""

import difflib
from array import array
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.errors import BadValueError, StorageError
from embertier.kernels.layout import LANES, Array
from embertier.search import filters, syntax
from embertier.search.attributes import KEY, Attributes
from embertier.search.cells import Cells
from embertier.search.memory import IndexMemory
from embertier.search.orders import Order
from embertier.search.part import blocks_for
from embertier.search.values import Bound
from embertier.search.view import Eligible, View, positions_in

_STEP_BLOCKS = 1 << 14
_LEAST_BEHIND = 4096  # changed keys that a column of any size may wait with
_RECENT_BYTES, _RECENT, _RECENT_VALUES = 8 << 20, 256, 64
_SWEEPS_PER_ORDER = 32
_RETRY = 1 << 16  # more filters, before a column that got no order tries again
_HINTED_LENGTH = 100  # difflib is quadratic


def passing(bound: Bound, attributes: Attributes, keys: Array, text_keys: bool) -> Array:
    """A bool for each of a few keys, by a filter that a search has accepted."""
    size, columns = blocks_for(len(keys)) * LANES, {}
    for spelling in {column.value for column in syntax.parse(bound.text).columns}:
        name = attributes.named(spelling) or spelling
        columns[spelling] = cells = _cells(attributes, name, text_keys, np.zeros)
        cells.fit(size)
        cells.put(np.arange(len(keys)), _values(attributes, name, keys), fresh=True)
    return filters.truths(bound, columns.get, len(keys))


def _type(attributes: Attributes, name: str) -> Any:
    return pa.int64() if name == KEY else attributes.types.get(name)


def _values(attributes: Attributes, name: str, keys: Array) -> Any:
    return pa.array(keys) if name == KEY else attributes.take(keys, [name])[0]


def _cells(attributes: Attributes, name: str, text_keys: bool, zeros: Any) -> Cells:
    cells = Cells(_type(attributes, name), zeros)
    cells.is_key, cells.hashed = name == KEY, text_keys and name == KEY
    return cells


def _is_due(cells: Cells, filters: int) -> bool:
    """Whether to make its order, which costs about as much as so many sweeps."""
    return not cells.order and cells.asked + filters >= _SWEEPS_PER_ORDER


class Masks:
    """`load` and `follow` are called with `writing` held. Searches may call the others."""

    def __init__(
        self, view: View, attributes: Attributes, memory: IndexMemory, text_keys: bool
    ) -> None:
        self._view, self.attributes = view, attributes
        self._memory, self._text_keys = memory, text_keys
        self.cells: dict[str, Cells] = {}  # those that are up to date, which searches may read
        self._behind: dict[str, tuple[Cells, array[int]]] = {}  # with the keys that have changed
        self._delta_rows = view.delta_rows
        self._recent: dict[Bound | None, Eligible] = {}

    @property
    def held(self) -> list[Cells]:
        return [*self.cells.values(), *(cells for cells, _ in list(self._behind.values()))]

    def spelled(self, spelling: str) -> Cells | None:
        name = self.attributes.named(spelling)
        return None if name is None else self.cells.get(name)

    def _named(self, text: str) -> list[Cells | None]:
        return [self.spelled(column.value) for column in syntax.parse(text).columns]

    def has(self, texts: Mapping[str, int]) -> bool:
        """`texts` says how many filters have each."""
        return all(
            cells and not _is_due(cells, count)
            for text, count in texts.items()
            for cells in self._named(text)
        )

    def has_order(self, text: str) -> bool:
        return any(cells and cells.order for cells in self._named(text))

    def recent(self, bound: Bound | None) -> Eligible | None:
        return self._recent.get(bound)

    def of(self, bound: Bound | None) -> Eligible:
        view = self._view
        if not (known := self._recent.get(bound)):
            bits = view.alive
            if bound:
                bits = filters.evaluate(bound, self.spelled, view.size)
                bits &= view.alive[: len(bits)]
            self.remember(bound, known := view.eligible(bits))
        for cells in filter(None, self._named(bound.text) if bound else ()):
            cells.asked += 1
        return known

    def remember(self, bound: Bound | None, rows: Eligible) -> None:
        if len(self._recent) >= min(_RECENT_BYTES // self._view.alive.nbytes + 2, _RECENT):
            self._recent.clear()
        if not bound or sum(given.weight for _, given in bound.parameters) < _RECENT_VALUES:
            self._recent[bound] = rows

    def load(self, texts: Mapping[str, int]) -> None:
        """Have the columns that these filters name, with their orders if those are due."""
        for text, count in texts.items():
            for _, spelling, place in syntax.parse(text).columns:
                if (name := self.attributes.named(spelling)) is None:
                    raise self._unknown(spelling, text, place)
                if name not in self.cells:
                    self.cells[name] = self._caught_up(name) or self._read(name)
                if _is_due(cells := self.cells[name], count):
                    cells.asked = -_RETRY
                    with suppress(StorageError):  # of a scratch file; sweeps need none
                        cells.order = Order.of(cells, self._memory)
                    if cells.order:
                        self._view.base.copy_by_row(self._memory.in_budget)

    def follow(self, attributes: Attributes) -> None:
        """Take on the view's new positions, and other attributes. No search is running.

        A column only notes what has changed, until a filter names it again.
        """
        view, before = self._view, self.attributes
        self.attributes, self._recent = attributes, {}
        keys = view.delta.keys[self._delta_rows : view.delta_rows]
        self._delta_rows = view.delta_rows
        behind = self._behind | {name: (cells, array("q")) for name, cells in self.cells.items()}
        keys = np.append(keys, attributes.differences(before)) if behind else keys
        self.cells, self._behind = {}, {}
        for name, (cells, changed) in behind.items():
            is_cheaper = len(changed) + len(keys) <= max(view.size // 16, _LEAST_BEHIND)
            if is_cheaper and cells.type == _type(attributes, name) and not cells.has_much_garbage:
                changed.frombytes(keys.tobytes())
                self._behind[name] = cells, changed

    def _caught_up(self, name: str) -> Cells | None:
        if name not in self._behind:
            return None
        cells, changed = self._behind.pop(name)
        keys = np.unique(np.frombuffer(changed, np.int64))
        positions = self._view.locate(keys)
        cells.fit(self._view.size)
        if (found := positions >= 0).any():
            cells.put(positions[found], _values(self.attributes, name, keys[found]))
        if order := cells.order:
            cells.order, cells.asked = None, 0
            with suppress(StorageError):
                cells.order = order if order.follow(cells, positions[found], self._memory) else None
        return cells

    def _unknown(self, spelling: str, text: str, place: int) -> BadValueError:
        names = [KEY, *self.attributes.types]
        alike = [name for name in names if name.casefold() == spelling.casefold()]
        close = alike or difflib.get_close_matches(spelling[:_HINTED_LENGTH], names)
        hint = f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(names[:20])}"
        quotes = "; text goes in single quotes" if text[place] == '"' else ""
        problem = f"there is no attribute {spelling!r:.60} ({hint}{quotes})"
        return BadValueError(syntax.pointing(text, place, problem))

    def _read(self, name: str) -> Cells:
        view, cells = self._view, _cells(self.attributes, name, self._text_keys, self._memory.zeros)
        cells.fit(view.size)
        for part, before in ((view.base, 0), (view.delta, view.base.size)):
            for block in range(0, part.shape.blocks, _STEP_BLOCKS):
                positions = LANES * block + positions_in(part.filled[block : block + _STEP_BLOCKS])
                if len(positions):
                    column = _values(self.attributes, name, part.keys[positions])
                    cells.put(before + positions, column, fresh=True)
        return cells
