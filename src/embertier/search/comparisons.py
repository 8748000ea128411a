"""How a column compares with values, and with another column, once their kinds are known to match.

Integers, decimals and times compare exactly. As in SQL, a float on either side makes both floats.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.kernels.layout import LANES, Array
from embertier.search import decimals
from embertier.search.cells import DECIMAL, FLOAT, STRING, Cells, packed
from embertier.search.values import Group
from embertier.store.ids import Strings

SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "="}
_ARROW = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal, "=": pc.equal}
_FEW, _MOST_TABLE = 8, 1 << 21
_BEYOND = 1e150  # is past all that a column of exact numbers can hold

Sweep = Callable[[Array], Array]  # which of some of a column's values pass


def as_float(number: Any) -> float:
    """The nearest, which may be infinite."""
    return number if isinstance(number, float) else float(Decimal(number))


def is_unsigned(number: Any) -> bool:
    """Whether, as a key, it stands for a negative int64."""
    return bool(2**63 <= number < 2**64)


def as_keys(found: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Of spans. A uint64 key is read bit for bit."""
    return ((a - 2**64, b - 2**64) if is_unsigned(a) else (a, b) for a, b in found)


def spans(cells: Cells, group: Group) -> Iterator[tuple[Any, Any]]:
    """For each value, the least that the column can hold and is not below it, and the most that is
    not above it. So all from the first to the second equal it, and that may be nothing."""
    if cells.kind == FLOAT:
        return zip(rounded := _rounded(cells, group).tolist(), rounded, strict=True)
    if group.kind == FLOAT:
        return (_span_of_float(number, cells.tick) for number in group.values)
    numbers = _hashes(group.values) if group.kind == STRING else group.values
    up, down = cells.tick.denominator, cells.tick.numerator
    if up == down and {*map(type, numbers)} == {int}:
        return zip(numbers, numbers, strict=True)
    ratios = (number.as_integer_ratio() for number in numbers)
    return ((-(-n * up // (d * down)), n * up // (d * down)) for n, d in ratios)


def _hashes(texts: tuple[str, ...]) -> list[int]:
    pieces = list(map(str.encode, texts))
    ends = np.cumsum([0, *map(len, pieces)])
    return list(Strings(np.frombuffer(bytearray().join(pieces), np.uint8), ends).hashes().tolist())


def _rounded(cells: Cells, group: Group) -> Array:
    """As the column's values were, so that 0.1 finds its float32; but never to 0 or infinity."""
    numbers = np.fromiter(map(as_float, group.values), np.float64)
    with np.errstate(over="ignore", under="ignore"):
        rounded = numbers.astype(cells.values.dtype)
    return np.where(np.isinf(rounded) | (rounded == 0), numbers, rounded)


def _span_of_float(number: float, tick: int | Fraction) -> tuple[int, int]:
    """The ticks whose nearest float is this one."""
    if tick == 1 and abs(number) < 2**53:
        return math.ceil(number), math.floor(number)
    number, per_unit = min(max(number, -_BEYOND), _BEYOND), tick.denominator

    def least(target: float) -> int:
        a, b = target.as_integer_ratio()
        c, d = math.nextafter(target, -math.inf).as_integer_ratio()
        ticks = (a * d + c * b) * per_unit // (2 * b * d)  # at or below their midpoint
        return ticks + (ticks / per_unit < target)

    return least(number), -least(-number)


def sweep_for(cells: Cells, sign: str, group: Group) -> Sweep:
    """`sign` is an order, with one value, or "=" for being any of them."""
    if cells.kind == STRING:
        return _sweep_of_strings(cells, sign, group)
    if sign == "=":
        form = cells.kind, cells.tick, cells.values.dtype, cells.is_key
        if form not in group.fitted:
            group.fitted[form] = _sweep_of_equals(cells, group)
        sweep: Sweep = group.fitted[form]
        return sweep
    bound = next(spans(cells, group))[sign in ("<=", ">")]
    if decimals.is_wide(cells.values):
        bound = decimals.encoded([bound], cells.values.itemsize)
        return lambda values: decimals.compared(values, SIGNS[sign], bound)
    if cells.kind == FLOAT and not 1e-37 < abs(bound or 1) < 1e38:
        bound = np.float64(bound)  # or NumPy would round it to the type of a float32 column
    return lambda values: SIGNS[sign](values, bound)


def passing_words(cells: Cells, sign: str, group: Group) -> Array:
    """A bool for each of a column's `words`."""
    if STRING not in group.fitted:
        group.fitted[STRING] = pa.array(group.values, pa.large_string())
    texts = group.fitted[STRING]
    return np.asarray(
        _ARROW[sign](cells.words, texts[0]) if len(texts) == 1 else pc.is_in(cells.words, texts)
    )


def _sweep_of_strings(cells: Cells, sign: str, group: Group) -> Sweep:
    if np.count_nonzero(passing := passing_words(cells, sign, group)) > _FEW:
        return passing.take
    return _among(np.flatnonzero(passing).astype(np.int32))


def equal_spans(cells: Cells, group: Group) -> tuple[Array, Array]:
    """The first and last of the column's values that equal each of a group, where any does."""
    kind = cells.values.dtype
    if cells.kind == FLOAT:
        numbers = _rounded(cells, group)
        with np.errstate(over="ignore", under="ignore"):
            numbers = numbers[numbers.astype(kind) == numbers].astype(kind)
        return numbers, numbers
    found: Iterator[tuple[int, int]] = (span for span in spans(cells, group) if span[0] <= span[1])
    if cells.is_key and group.kind == DECIMAL:
        found = as_keys(found)
    if decimals.is_wide(cells.values):
        ends = decimals.encoded(chain.from_iterable(found), kind.itemsize)
    else:
        count = 1 << 8 * kind.itemsize
        least, most = (0, count - 1) if kind.kind == "u" else (-count // 2, count // 2 - 1)
        inside = (
            (low if low > least else least, high if high < most else most)
            for low, high in found
            if low <= most and high >= least
        )
        ends = np.fromiter(chain.from_iterable(inside), kind)
    return ends[::2], ends[1::2]


def _sweep_of_equals(cells: Cells, group: Group) -> Sweep:
    lows, highs = equal_spans(cells, group)
    return _among(lows) if (lows == highs).all() else _within(np.sort(lows), np.sort(highs))


def _among(wanted: Array) -> Sweep:
    if not len(wanted):
        return lambda values: np.zeros(len(values), bool)
    if decimals.is_wide(wanted) and len(wanted) == 1:
        return lambda values: decimals.compared(values, operator.eq, wanted)
    is_whole = wanted.dtype.kind in "iu"
    if len(wanted) > _FEW and is_whole and int(wanted.max()) - int(wanted.min()) < _MOST_TABLE:
        return partial(_by_table, wanted)
    if len(wanted) <= _FEW * _FEW:
        return lambda values: reduce(operator.ior, (values == one for one in wanted[:, None]))
    wanted = np.sort(wanted)
    return _within(wanted, wanted)


def _by_table(wanted: Array, values: Array) -> Array:
    """Of integers that lie close together. The table's ends stand for all others."""
    origin = wanted.min(keepdims=True).astype(np.int64) - 1  # any overflow cancels out
    places = wanted.astype(np.int64) - origin
    table = np.zeros(places.max() + 2, bool)
    table[places] = True
    truths: Array = table.take(values.astype(np.int64, copy=False) - origin, mode="clip")
    return truths


def _within(lows: Array, highs: Array) -> Sweep:
    """Of sorted spans, any two of which are the same or apart."""

    def sweep(values: Array) -> Array:
        places = np.searchsorted(highs[:-1], values)
        truths: Array = (lows[places] <= values) & (values <= highs[places])
        return truths

    return sweep


def of_columns(left: Cells, sign: str, right: Cells, size: int) -> Array:
    """A bit for each of `size` positions, which means nothing where either is null."""
    if left.kind == FLOAT or (right.kind != FLOAT and left.tick < right.tick):
        left, sign, right = right, MIRRORED[sign], left
    if left.kind == STRING and not (len(left.words) and len(right.words)):
        return np.zeros(size // LANES, np.int64)
    return packed(lambda span: _truths(left, sign, right, span), size)


def _truths(left: Cells, sign: str, right: Cells, span: slice) -> Any:
    """`right` is of floats, or else has ticks that are no longer than those of `left`."""
    x, y = left.values[span], right.values[span]
    if left.kind == STRING:
        return np.asarray(_ARROW[sign](left.words.take(x), right.words.take(y)))
    if right.kind == FLOAT:
        x = decimals.as_floats(x, left.type) if left.kind == DECIMAL else x
        with np.errstate(over="ignore", under="ignore"):
            return SIGNS[sign](x if left.kind == FLOAT else x.astype(y.dtype), y)
    ratio = left.tick // right.tick
    if decimals.is_wide(x) or decimals.is_wide(y) or ratio >= 2**63:
        x, y = decimals.as_arrow(x, left.type), decimals.as_arrow(y, right.type)
        return np.asarray(_ARROW[sign](x, y))
    if sign == "=" and (left.is_key or right.is_key):
        x, y = (side.view(np.int64) if side.dtype == np.uint64 else side for side in (x, y))
    if ratio == 1:
        return SIGNS[sign](x, y)
    whole = y // ratio  # to multiply `x` instead could overflow
    has_rest = whole * ratio != y
    if sign == "=":
        return (x == whole) & ~has_rest
    return SIGNS[sign](x, whole + has_rest if sign in ("<", ">=") else whole)
