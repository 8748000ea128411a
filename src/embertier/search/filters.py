"""From a filter and its parameters to an exact bitmap, with SQL's rules for nulls.

NOT is pushed down to the tests, so each node needs only the rows for which it is true.
"""

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.errors import BadTypeError
from embertier.kernels.layout import LANES, Array
from embertier.search import comparisons, syntax
from embertier.search.cells import DECIMAL, FLOAT, NOTHING, NUMBERS, STRING, TIME, Cells
from embertier.search.comparisons import MIRRORED, SIGNS, as_float, is_unsigned
from embertier.search.syntax import COLUMN, PARAMETER, Joined, Moment, Node, Not, Operand, Test
from embertier.search.values import NULL, Bound, Group, Value, ValueList, value_of

Columns = Callable[[str], Any]  # gives the cells of a column, by its name as a filter spells it
Groups = list[tuple[Operand, Group]]
_NO_ORDER_OF_KEYS = (
    "keys are ordered as int64, where those from 2**63 up are negative; to order them as unsigned, "
    "set them as a uint64 attribute too"
)


def evaluate(bound: Bound, columns: Columns, size: int) -> Array:
    """A bit for each of `size` positions. `columns` has all that the filter names."""
    return Evaluation(bound, columns, size).truth(syntax.parse(bound.text).root, False)


def truths(bound: Bound, columns: Columns, count: int) -> Array:
    """A bool for each of the first positions."""
    bits = evaluate(bound, columns, -(-count // LANES) * LANES).view(np.uint8)
    return np.unpackbits(bits, count=count, bitorder="little").view(bool)


def comparable(bound: Bound, test: Test, cells: Cells, group: Group) -> Iterator[Group]:
    """Values as a column is compared with them, unless they are null. It raises if it cannot be."""
    return Evaluation(bound, lambda _: cells, 0).comparable(test, cells, [(test.others[0], group)])


def _are_alike(kind: str, other: str) -> bool:
    return kind == other or (kind in NUMBERS and other in NUMBERS)


def _all_values(cells: Cells) -> Array:
    return (cells.source or cells).values


def _mismatch(test: Test, cells: Cells, group: Group) -> str:
    """Why a column cannot be compared with some values, if it cannot."""
    if not (_are_alike(cells.kind, group.kind) or (cells.hashed and group.kind == STRING)):
        kind = "a number" if group.kind in NUMBERS else f"a {group.kind[:-1]}"
        return f"{test.subject.value!r} has {cells.kind}, and cannot be compared with {kind}"
    if cells.hashed and group.kind in NUMBERS and all(0 < n < 2**32 for n in group.values):
        return "this table has string keys, and these numbers are no hashes; give them as text"
    is_order_of_keys = cells.is_key and test.sign[0] in "<>" and group.kind == DECIMAL
    if is_order_of_keys and is_unsigned(group.values[0]) and _all_values(cells).min(initial=0) < 0:
        return _NO_ORDER_OF_KEYS
    return ""


class Evaluation:
    """Its bitmaps are arrays, or anything else with their operators."""

    def __init__(self, bound: Bound, columns: Columns, size: int) -> None:
        self._text, self._columns, self._size = bound.text, columns, size
        self._parameters = dict(bound.parameters)

    def _wrong(self, operand: Operand, problem: str) -> BadTypeError:
        given = self._parameters.get(operand.value) if operand.role == PARAMETER else None
        if isinstance(given, Value) and operand.value[0] == "_":  # as `syntax.shape_of` names them
            problem += f" (:{operand.value} is {given.value!s:.60})"
        return BadTypeError(syntax.pointing(self._text, operand.place, problem))

    def _all(self, truth: bool) -> Array:
        return np.full(self._size // LANES, -truth, np.int64)

    def _known(self, cells: Cells) -> Array:
        return cells.known[: self._size // LANES]

    def _passing(self, cells: Cells, sign: str, group: Group) -> Array:
        return cells.where(comparisons.sweep_for(cells, sign, group), self._size)

    def _compared(self, left: Cells, sign: str, right: Cells) -> Array:
        return comparisons.of_columns(left, sign, right, self._size)

    def truth(self, node: Node, negated: bool) -> Array:
        if isinstance(node, Not):
            return self.truth(node.inner, not negated)
        if isinstance(node, Joined):
            join = operator.iand if node.every != negated else operator.ior
            bits: Array = reduce(join, (self.truth(part, negated) for part in node.parts))
            return bits
        subject, sign, others = node.subject, node.sign, node.others
        named = list({other.value: other for other in others if other.role == COLUMN}.values())
        if sign == "IN" and named:
            tests: list[Node] = [Test(subject, "=", [column]) for column in named]
            tests.append(Test(subject, "IN", [other for other in others if other.role != COLUMN]))
            return self.truth(Joined(False, tests), negated)
        if named and subject.role != COLUMN:
            return self.truth(Test(named[0], MIRRORED[sign], [subject]), negated)
        if named:
            return self._of_columns(subject, sign, named[0], negated)
        if subject.role != COLUMN:
            return self._all(self._of_constants(node) is (not negated))
        return self._of_column(node, negated)

    def _given(self, operand: Operand) -> Value | ValueList:
        if operand.role == PARAMETER:
            return self._parameters[operand.value]
        try:
            return value_of(operand.value)
        except UnicodeError:
            raise self._wrong(operand, "this text is not valid Unicode") from None

    def _single(self, operand: Operand) -> Value:
        if isinstance(given := self._given(operand), ValueList):
            raise self._wrong(operand, "this parameter is a list, which goes only after IN")
        return given

    def _groups(self, test: Test) -> Groups:
        """The values on the right, each group with the operand where it begins."""
        groups: Groups = []
        singles: dict[str, tuple[Operand, list[Any]]] = {}
        for operand in test.others:
            given = self._given(operand) if test.sign == "IN" else self._single(operand)
            if isinstance(given, ValueList):
                groups += [(operand, group) for group in given.groups]
            else:
                singles.setdefault(given.kind, (operand, []))[1].append(given.value)
        return groups + [(first, Group(kind, values)) for kind, (first, values) in singles.items()]

    def _of_constants(self, test: Test) -> bool | None:
        if test.sign == "NULL":  # of a list too, as in `:ids IS NULL OR id IN :ids`
            return self._given(test.subject) == NULL
        (kind, subject), truths = self._single(test.subject), set[bool | None]()
        for operand, group in self._groups(test):
            if NOTHING in (kind, group.kind):
                truths.add(None)
            elif not _are_alike(kind, group.kind):
                raise self._wrong(operand, "expected a column, or two values of one type")
            else:
                sides = [subject, *group.values]
                first, *others = map(as_float, sides) if FLOAT in (kind, group.kind) else sides
                truths.update(SIGNS.get(test.sign, operator.eq)(first, other) for other in others)
        return True in truths or (None if None in truths else False)

    def _of_column(self, test: Test, negated: bool) -> Array:
        cells, sign = self._columns(test.subject.value), "=" if test.sign == "IN" else test.sign
        if sign == "NULL":
            return self._known(cells) | 0 if negated else ~self._known(cells)
        if (cells.lists or cells.hashed) and sign != "=":
            what = "lists" if cells.lists else "string keys"
            raise self._wrong(test.subject, f"{what} take =, != and IN, and not {sign}")
        if not (groups := self._groups(test)):  # nothing is in an empty list, not even a null
            return self._all(negated)
        bits: Array | None = None
        for group in self.comparable(test, cells, groups):
            passing = self._passing(cells, sign, group)
            bits = passing if bits is None else bits | passing
        has_null = any(group.kind == NOTHING for _, group in groups)
        if (negated and has_null) or bits is None:
            return self._known(cells) & -(negated and not has_null)
        bits = ~bits if negated else bits
        bits &= self._known(cells)
        return bits

    def comparable(self, test: Test, cells: Cells, groups: Groups) -> Iterator[Group]:
        """Those that are not null. One that the column cannot be compared with is refused."""
        for operand, group in groups:
            if NOTHING in (group.kind, cells.kind):
                continue
            if (cells.kind, group.kind) == (TIME, STRING):
                if TIME not in group.fitted:
                    group.fitted[TIME] = Group(TIME, self._times(test, operand, group))
                group = group.fitted[TIME]
            if problem := _mismatch(test, cells, group):
                raise self._wrong(operand, problem)
            yield group

    def _times(self, test: Test, first: Operand, texts: Group) -> Iterator[Moment]:
        for text in texts.values:
            try:
                yield Moment.written(text)
            except ValueError:
                alike = (other for other in test.others if self._given(other) == (STRING, text))
                raise self._wrong(next(alike, first), f"expected {syntax.A_TIME}") from None

    def _of_columns(self, left: Operand, sign: str, right: Operand, negated: bool) -> Array:
        a, b = self._columns(left.value), self._columns(right.value)
        if NOTHING in (a.kind, b.kind):
            return self._all(False)
        unlike = f"{a.holding} cannot be compared with {b.holding}"
        if a.lists or b.lists or not _are_alike(a.kind, b.kind):
            raise self._wrong(right, unlike)
        if sign != "=" and a is not b and (a.is_key or b.is_key):
            keys, other = (a, b) if a.is_key else (b, a)
            if keys.hashed:
                raise self._wrong(right, f"string keys take =, != and IN, and not {sign}")
            is_uint64 = other.values.dtype == np.uint64
            is_large = is_uint64 and is_unsigned(int(_all_values(other).max(initial=0)))
            if is_large and _all_values(keys).min(initial=0) < 0:
                raise self._wrong(right, _NO_ORDER_OF_KEYS)
        try:
            bits = self._compared(a, sign, b)
        except pa.ArrowInvalid:
            raise self._wrong(right, f"no decimal has room for {a.type} and {b.type}") from None
        return (~bits if negated else bits) & self._known(a) & self._known(b)


def reached(bound: Bound, name: str, cells: Cells, cuts: list[Any]) -> Array:
    """Which ranges of a column, cut before each of `cuts`, may have rows that pass.

    Nulls lie in the first range.
    """
    bits = _Reach(bound, name, cells, cuts).truth(syntax.parse(bound.text).root, False)
    return np.unpackbits(bits.view(np.uint8), count=len(cuts) + 1, bitorder="little").view(bool)


class _Reach(Evaluation):
    """A position stands for a range, and is true unless no row in it can pass."""

    def __init__(self, bound: Bound, name: str, cells: Cells, cuts: list[Any]) -> None:
        super().__init__(bound, {name: cells}.get, (len(cuts) // LANES + 1) * LANES)
        self._cuts = cuts

    def _of_columns(self, left: Operand, sign: str, right: Operand, negated: bool) -> Array:
        return self._all(True)

    def _of_column(self, test: Test, negated: bool) -> Array:
        cells, ordered = self._columns(test.subject.value), test.sign[0] in "<>"
        if not cells or (negated and not ordered):
            return self._all(True)
        truths = np.zeros(self._size, bool)
        truths[0] = test.sign == "NULL"
        is_below = (test.sign[0] == "<") != negated
        for group in self.comparable(test, cells, self._groups(test)):
            for first, last in self._ranges(cells, group):
                if ordered:
                    first, last = (0, last) if is_below else (first, self._size)
                truths[first : last + 1] = True
        return np.packbits(truths, bitorder="little").view(np.int64)

    def _ranges(self, cells: Cells, group: Group) -> Any:
        """The first and the last range in which each value, or what equals it, may lie."""
        if "ranges" not in group.fitted:  # a call has one column that shards go by
            ends = map(sorted, comparisons.spans(cells, group))
            range_of = partial(bisect_right, self._cuts)
            group.fitted["ranges"] = {(range_of(low), range_of(high)) for low, high in ends}
        return group.fitted["ranges"]
