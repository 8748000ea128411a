"""The rows that each filter of a batch lets through, at a cost that follows how many they are.

A filter is cut into *branches* at its ORs, and those into *terms* at their ANDs. Filters with the
same text find their terms in the columns' orders together. Whatever else a filter has is then
tested on the rows that are left. A filter that has a branch with no term sweeps its columns.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from embertier.errors import BadTypeError
from embertier.kernels.cpu import postings
from embertier.kernels.layout import LANES, Array
from embertier.search import comparisons, filters, syntax
from embertier.search.cells import DECIMAL, NUMBERS, STRING, Cells
from embertier.search.masks import Masks
from embertier.search.orders import Order
from embertier.search.syntax import COLUMN, PARAMETER, Joined, Node, Test
from embertier.search.values import Bound, Group, Value, ValueList, value_of
from embertier.search.view import Eligible, View, is_listed, positions_in

_MASK_BYTES, _LISTED = 16 << 20, 1 << 21
_MOST_BRANCHES, _MOST_VALUES = 8, 1 << 17
_local = threading.local()
Term = list[Test]  # of one column: orders that must all hold, or equalities of which one must
Share = tuple[list[int], list[Eligible]]  # some filters' numbers, and their rows


class _Unsuited(Exception):
    """These filters are left to a sweep, which also says what is wrong with one."""


class _TooMany(_Unsuited):
    """Their values would take too much memory at once."""


class _Branch(NamedTuple):
    terms: list[Term]
    has_rest: bool


def _parts(node: Node, every: bool) -> list[Node]:
    if isinstance(node, Joined) and node.every == every:
        return [inner for part in node.parts for inner in _parts(part, every)]
    return [node]


def _as_term(node: Node) -> Term | None:
    tests = _parts(node, False)
    for test in tests:
        if not isinstance(test, Test) or test.subject.role != COLUMN or test.sign == "NULL":
            return None
        if any(other.role == COLUMN for other in test.others):
            return None
        is_alike = test.sign in ("=", "IN") and test.subject.value == tests[0].subject.value  # type: ignore[union-attr]
        if len(tests) > 1 and not is_alike:
            return None
    return tests  # type: ignore[return-value]


@lru_cache(256)
def _branches(text: str) -> list[_Branch]:
    root, branches = syntax.parse(text).root, []
    for node in [root] if _as_term(root) else _parts(root, False):
        terms, ranges = list[Term](), defaultdict[str, Term](list)
        found = list(map(_as_term, _parts(node, True)))
        for term in filter(None, found):
            if term[0].sign in ("=", "IN"):
                terms.append(term)
            else:
                ranges[term[0].subject.value] += term
        branches.append(_Branch([*terms, *ranges.values()], None in found))
    return branches if len(branches) <= _MOST_BRANCHES else [_Branch([], True)]


def _order_for(term: Term, cells: Cells) -> Order | None:
    has_no_ranges = cells.lists or cells.hashed or cells.kind == STRING
    return None if has_no_ranges and term[0].sign[0] in "<>" else cells.order


def _may_be_refused(test: Test, keys: Cells, number: Any) -> bool:
    return 0 < number < 2**32 if keys.hashed else test.sign[0] in "<>" and number >= 2**63


def _spans(test: Test, cells: Cells, order: Order, bounds: list[Bound]) -> tuple[Array, Array]:
    """For the values that a test has in some filters: whose, and their numbers [levels, 2, n]."""
    names = [name for name, _ in bounds[0].parameters]
    by_kind = defaultdict[str, tuple[list[int], list[object]]](lambda: ([], []))
    for operand in test.others:
        if operand.role == PARAMETER:
            place = names.index(operand.value)
            column = [bound.parameters[place][1] for bound in bounds]
        else:
            column = [value_of(operand.value)] * len(bounds)
        if {*map(type, column)} == {Value}:
            kinds, plain = zip(*column, strict=True)
            if len({*kinds}) == 1:
                by_kind[kinds[0]][0].extend(range(len(column)))
                by_kind[kinds[0]][1].extend(plain)
                continue
        for i, given in enumerate(column):
            if not isinstance(given, ValueList):
                owners, values = by_kind[given.kind]
                owners.append(i)
                values.append(given.value)
                continue
            if test.sign != "IN":
                raise _Unsuited
            for group in given.groups:
                by_kind[group.kind][0].extend([i] * len(group.values))
                by_kind[group.kind][1].extend(group.values)
    whose, spans = list[int](), [np.empty((len(order.levels), 2, 0), np.int64)]
    for kind, (owners, values) in by_kind.items():
        if (
            cells.is_key
            and kind in NUMBERS
            and any(_may_be_refused(test, cells, n) for n in values)
        ):
            raise _Unsuited
        for group in filters.comparable(bounds[0], test, cells, Group(kind, values)):
            asked = group.values if cells.kind == STRING else list(comparisons.spans(cells, group))
            if cells.is_key and kind == DECIMAL and test.sign in ("=", "IN"):
                asked = list(comparisons.as_keys(asked))
            whose += owners
            spans.append(np.array([level.spans(asked) for level in order.levels]))
    return np.array(whose, np.int64), np.concatenate(spans, 2)


def _intervals(term: Term, cells: Cells, order: Order, bounds: list[Bound]) -> tuple[Array, Array]:
    """Sorted intervals [n, 2] that lie apart, and for each filter where its own start and end."""
    names = {other.value for test in term for other in test.others if other.role == PARAMETER}
    places = [i for i, (name, _) in enumerate(bounds[0].parameters) if name in names]
    which: Any = slice(None)
    if any(test.sign == "IN" for test in term):  # so that a shared list is found once
        alike: dict[tuple[int, ...], tuple[int, Bound]] = {}
        identities = (tuple([id(bound.parameters[i][1]) for i in places]) for bound in bounds)
        which = [
            alike.setdefault(i, (len(alike), b))[0] for i, b in zip(identities, bounds, strict=True)
        ]
        bounds = [bound for _, bound in alike.values()]
        if sum(b.parameters[i][1].weight for b in bounds for i in places) > _MOST_VALUES:
            raise _TooMany
    found = [_spans(test, cells, order, bounds) for test in term]
    if term[0].sign in ("=", "IN"):
        whose, spans = (np.concatenate(parts, -1) for parts in zip(*found, strict=True))
        if cells.lists and (spans[:, 1] - spans[:, 0] > 1).any():  # a float equals several items
            raise _Unsuited
    else:
        ends = np.array([(level.first, level.first + level.size) for level in order.levels])
        whose, spans = np.arange(len(bounds)), np.repeat(ends[:, :, None], len(bounds), 2)
        for test, (owners, equal) in zip(term, found, strict=True):
            side, cut = int(test.sign[0] == "<"), np.zeros_like(spans[:, 0])
            cut += ends[:, 1 - side, None]  # nothing passes a null
            cut[:, owners] = equal[:, int(test.sign in (">", "<="))]
            spans[:, side] = (np.minimum if side else np.maximum)(spans[:, side], cut)
    starts, ends = (np.ravel(whose << 32 | spans[:, side]) for side in (0, 1))
    starts, ends = starts[by_start := np.argsort(starts)], np.maximum.accumulate(ends[by_start])
    starts[1:] = np.maximum(starts[1:], ends[:-1])  # a float may equal several values
    both = np.stack([starts, ends], 1)[starts < ends]
    cuts = np.searchsorted(both[:, 0], np.arange(len(bounds) + 1) << 32)
    return both & 0xFFFFFFFF, np.stack([cuts[:-1], cuts[1:]], 1)[which]


class _Plan(NamedTuple):
    """Of one branch in some filters, as `postings.select` takes it."""

    terms: Array
    intervals: Array
    has_rest: bool


def _plan(masks: Masks, branch: _Branch, bounds: list[Bound]) -> _Plan | None:
    terms, intervals, size = [], [], 0
    for term in branch.terms:
        cells = masks.spelled(term[0].subject.value)
        if cells and (order := _order_for(term, cells)):
            found, spans = _intervals(term, cells, order, bounds)
            terms.append(np.column_stack([np.full(len(bounds), order.address), spans + size]))
            intervals.append(found)
            size += len(found)
    if not terms:
        return None
    has_rest = branch.has_rest or len(terms) < len(branch.terms)
    return _Plan(np.stack(terms, 1), np.ascontiguousarray(np.concatenate(intervals)), has_rest)


def _room(words: int, few: int) -> tuple[Array, Array, Array]:
    """Memory that is kept between calls, since fresh pages cost as much as a search."""
    listed, bitmaps = max(_LISTED, 2 * few) // 2, max(_MASK_BYTES // (8 * words), 1)
    if len(room := getattr(_local, "room", ())) < (size := listed + words * (bitmaps + 3)):
        room = np.empty(size, np.int64)
        if 8 * size <= 2 * _MASK_BYTES:
            _local.room = room
    lists, lines = np.split(np.asarray(room)[:size], [listed])
    return lists.view(np.int32), *np.split(lines.reshape(-1, words), [bitmaps])  # type: ignore[return-value]


def _found(view: View, plan: _Plan, few: int, start: int, stop: int) -> list[Array]:
    """For as many of some filters as there is room. The next call overwrites them."""
    alive, results = view.alive[: view.size // LANES], np.empty((stop - start, 2), np.int64)
    listed, bitmaps, _ = room = _room(len(alive), few)
    done = postings.select(plan.terms[start:stop], plan.intervals, alive, few, room, results)
    return [listed[at : at + n] if n <= few else bitmaps[at] for n, at in results[:done].tolist()]


def _finished(masks: Masks, view: View, bound: Bound, rows: Array) -> Array:
    """Those of some rows that pass all of a filter."""
    if not is_listed(rows):
        return np.asarray(rows & filters.evaluate(bound, masks.spelled, view.size))
    names = {column.value for column in syntax.parse(bound.text).columns}
    taken = {name: cells.taken(rows) for name in names if (cells := masks.spelled(name))}
    return rows[filters.truths(bound, taken.get, len(rows))]


def _united(view: View, parts: list[Array]) -> Array:
    if all(map(is_listed, parts)):
        return np.unique(np.concatenate(parts))
    return np.asarray(np.bitwise_or.reduce([view.as_bits(part) for part in parts]))


def _in_form(view: View, rows: Eligible, few: int) -> Eligible:
    """A list or a bitmap by their number alone, so that an answer depends on no order."""
    if is_listed(rows.bits) == (rows.rows <= few):
        return rows
    if is_listed(rows.bits):
        return view.eligible(view.as_bits(rows.bits))
    return view.eligible(positions_in(rows.bits).astype(np.int32))


def _of_text(masks: Masks, view: View, bounds: list[Bound], few: int) -> Iterator[list[Eligible]]:
    """For some of the filters at a time."""
    try:
        planned = [_plan(masks, branch, bounds) for branch in _branches(bounds[0].text)]
    except (_Unsuited, BadTypeError, UnicodeError) as error:
        if isinstance(error, _TooMany) and (half := len(bounds) // 2):
            for part in bounds[:half], bounds[half:]:
                yield from _of_text(masks, view, part, few)
            return
        planned = [None]
    start, step = 0, max(_MASK_BYTES // view.alive.nbytes, 1)
    plans = list(filter(None, planned))
    while start < len(bounds):
        if len(plans) < len(planned):
            swept = map(masks.of, bounds[start : (start := start + step)])
            yield [_in_form(view, rows, few) for rows in swept]
            continue
        if len(plans) == 1:
            found = _found(view, plans[0], few, start, len(bounds))
        else:
            found = [
                _united(view, [_found(view, plan, few, i, i + 1)[0].copy() for plan in plans])
                for i in range(start, min(start + step, len(bounds)))
            ]
        if any(plan.has_rest for plan in plans):
            found = [
                _finished(masks, view, *pair) for pair in zip(bounds[start:], found, strict=False)
            ]
        start += len(found)
        eligible = list(map(view.eligible, found))
        is_plain = len(plans) == 1 and not plans[0].has_rest  # and so in form already
        yield eligible if is_plain else [_in_form(view, rows, few) for rows in eligible]


def shares(masks: Masks, view: View, bounds: Sequence[Bound | None], few: int) -> Iterator[Share]:
    """All of the filters, in bounded memory. Each share is overwritten by the next.

    Up to `few` rows come as a list of positions.
    """
    by_text, swept = defaultdict[str, list[int]](list), list[int]()
    for number, bound in enumerate(bounds):
        (by_text[bound.text] if bound else swept).append(number)
    for text, numbers in list(by_text.items()):
        if not masks.has_order(text) or (len(numbers) == 1 and masks.recent(bounds[numbers[0]])):
            swept += by_text.pop(text)
    for start in range(0, len(swept), step := max(_MASK_BYTES // view.alive.nbytes, 1)):
        numbers = swept[start : start + step]
        yield numbers, [_in_form(view, masks.of(bounds[number]), few) for number in numbers]
    for numbers in by_text.values():
        alike = [bound for number in numbers if (bound := bounds[number])]
        for found in _of_text(masks, view, alike, few):
            if len(bounds) == 1:
                masks.remember(bounds[0], found[0]._replace(bits=found[0].bits.copy()))
            yield numbers[: len(found)], found
            numbers = numbers[len(found) :]
