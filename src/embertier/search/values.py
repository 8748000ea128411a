"""The values in a filter and its parameters, each in the one form that its kind has here."""

import decimal
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embertier.errors import BadTypeError, BadValueError
from embertier.search import cells, syntax
from embertier.search.cells import BOOLEAN, DECIMAL, FLOAT, NANOSECONDS, NOTHING, STRING, TIME
from embertier.search.syntax import Moment

MAX_VALUES, MAX_FILTER_VALUES = 1 << 20, 1 << 22  # in one list; in all of a filter's parameters
_CHARACTERS_PER_VALUE = 256
# Longer numbers are cut, so that arithmetic on them is quick. This rounding never lands on a
# shorter number, so none passes a value that a column can hold, or a midpoint of two floats.
_DIGITS = decimal.Context(1000, decimal.ROUND_05UP, -1000, 1000, traps=[])
_HUGE = 10**1000
_TINY = -_HUGE
_NUMPY_TICKS = NANOSECONDS | {"W": 7 * NANOSECONDS["D"], "h": 3600 * 10**9, "m": 60 * 10**9}
_FINER_DIGITS = {"ps": 3, "fs": 6, "as": 9}


class Value(NamedTuple):
    """An int or a Decimal has the kind DECIMAL, and a time is in nanoseconds."""

    kind: str
    value: Any

    @property
    def weight(self) -> int:
        return 1 + (len(self.value) // _CHARACTERS_PER_VALUE if self.kind == STRING else 0)


NULL = Value(NOTHING, None)


class Group:
    """Values of one kind. `fitted` keeps what comparisons have made of them, by type of column."""

    def __init__(self, kind: str, values: Iterable[Any]) -> None:
        self.kind, self.values = kind, tuple(values)
        self.fitted: dict[Any, Any] = {}


class ValueList:
    """A parameter that is a list. Many filters may share it, and it is hashed once."""

    def __init__(self, by_kind: Mapping[str, Iterable[Any]]) -> None:
        self.groups = [Group(kind, values) for kind, values in by_kind.items()]
        self._content = tuple((group.kind, group.values) for group in self.groups)
        self._hash = hash(self._content)
        characters = sum(map(len, by_kind.get(STRING, ())))
        count = sum(len(group.values) for group in self.groups)
        self.weight = count + characters // _CHARACTERS_PER_VALUE

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ValueList) and self._content == other._content


class _NoValue(Exception):
    """Its argument is nothing that a filter can compare."""


def value_of(given: Any) -> Value:
    if type(given) is int and _TINY < given < _HUGE:  # the usual ones first
        return Value(DECIMAL, given)
    if type(given) is float and given == given:
        return Value(FLOAT, given)
    if isinstance(given, str):
        given.encode()
        return Value(STRING, given)
    if isinstance(given, bool | np.bool_):
        return Value(BOOLEAN, int(given))
    if isinstance(given, Moment):
        return Value(TIME, int(given))
    if isinstance(given, Decimal):
        return _decimal(given)
    if isinstance(given, int | Integral) and not isinstance(given, np.timedelta64):
        return Value(DECIMAL, min(max(int(given), _TINY), _HUGE))
    if given is None or type(given).__name__ in ("NAType", "NaTType"):
        return NULL
    if isinstance(given, float | Real) and not isinstance(given, np.timedelta64):
        return Value(FLOAT, float(given)) if given == given else NULL
    if isinstance(given, np.datetime64) or hasattr(given, "to_datetime64"):  # the latter of pandas
        return _numpy_time(given if isinstance(given, np.datetime64) else given.to_datetime64())
    if isinstance(given, date):
        time = given if isinstance(given, datetime) else datetime(*given.timetuple()[:3])
        return Value(TIME, int(Moment.of(time, 0)))
    if isinstance(given, pa.Scalar):
        return next(iter(_arrow_values(pa.repeat(given, 1))))
    raise _NoValue(given)


def _decimal(given: Decimal) -> Value:
    if given.is_finite():
        return Value(DECIMAL, _DIGITS.create_decimal(given))
    return NULL if given.is_nan() else Value(FLOAT, float(given))


def _numpy_time(given: Any) -> Value:
    if np.isnat(given):
        return NULL
    unit, step = np.datetime_data(given.dtype)
    count = step * int(given.astype(np.int64))
    if unit in ("Y", "M"):  # the calendar repeats every 4,800 months, which NumPy cannot overflow
        cycles, months = divmod(count * (12 if unit == "Y" else 1), 4800)
        days = int(np.datetime64(months, "M").astype("M8[D]").astype(np.int64))
        unit, count = "D", 146_097 * cycles + days
    if unit in _FINER_DIGITS:
        return Value(TIME, _DIGITS.scaleb(count, -_FINER_DIGITS[unit]))
    return Value(TIME, count * _NUMPY_TICKS[unit])


def _arrow_values(column: Any) -> Iterable[Value]:
    """Python's own times have neither nanoseconds nor the years past 9999."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind, held, tick = cells.form_of(column.type)
    if kind != TIME:
        return map(value_of, column.to_pylist())
    return (NULL if n is None else Value(TIME, n * tick) for n in column.cast(held).to_pylist())


def _parameter(given: Any) -> Value | ValueList:
    if type(given) in (str, int, float):
        return value_of(given)
    given = given.tolist() if type(given).__name__ == "Tensor" else given
    given = given[()] if isinstance(given, np.ndarray) else given
    given = given.values if isinstance(given, pa.ListScalar) else given
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | bytearray | Mapping):
        return value_of(given)
    if (size := len(given)) > MAX_VALUES:  # type: ignore[arg-type]
        raise BadValueError(f"a list may have {MAX_VALUES} values, and this has {size}")
    if type(given) is np.ndarray and given.ndim == 1 and given.dtype.kind in "iu" and size:
        return ValueList({DECIMAL: given.tolist()})
    given = given.to_arrow() if hasattr(given, "to_arrow") else given  # Polars
    is_arrow, by_kind = isinstance(given, pa.Array | pa.ChunkedArray), defaultdict(list)
    for kind, value in _arrow_values(given) if is_arrow else map(value_of, given):
        by_kind[kind].append(value)
    return ValueList(by_kind)


class Bound(NamedTuple):
    """A filter with the values of its parameters, by name. It can be hashed."""

    text: str
    parameters: tuple[tuple[str, Value | ValueList], ...]


class Binder:
    """It serves one call, and converts each object once, however many filters are given it."""

    def __init__(self) -> None:
        # Each object, which keeps its id in use, with its value and weight.
        self._converted: dict[int, tuple[Any, Value | ValueList, int]] = {}
        self._named: dict[str, list[tuple[syntax.Operand, int]]] = {}

    def bind(self, text: str, params: Mapping[str, Any]) -> Bound:
        parameters, weight, converted = [], 0, self._converted
        if (named := self._named.get(text)) is None:
            named = self._named[text] = syntax.parse(text).parameters
        for (_, name, place), uses in named:
            if name not in params:
                raise BadValueError(syntax.pointing(text, place, f"params has no {name!r:.60}"))
            if not (known := converted.get(id(given := params[name]))):
                is_plain = type(given) in (int, float)
                value = value_of(given) if is_plain else _converted(given, text, place)
                known = converted[id(given)] = given, value, 1 if is_plain else value.weight
            parameters.append((name, known[1]))
            if (weight := weight + uses * known[2]) > MAX_FILTER_VALUES:
                problem = (
                    f"the parameters of a filter may have {MAX_FILTER_VALUES} values in all, and "
                    "each counts as often as it is named"
                )
                raise BadValueError(syntax.pointing(text, place, problem))
        return Bound(text, tuple(parameters))


def _converted(given: Any, text: str, place: int) -> Value | ValueList:
    try:
        return _parameter(given)
    except BadValueError as error:
        raise BadValueError(syntax.pointing(text, place, str(error))) from None
    except (_NoValue, TypeError, ValueError, OverflowError) as error:
        culprit = reprlib.repr(error.args[0] if isinstance(error, _NoValue) else given)
        problem = f"{culprit:.60} is no number, text, boolean or time, nor a list of them"
        raise BadTypeError(syntax.pointing(text, place, problem)) from None
