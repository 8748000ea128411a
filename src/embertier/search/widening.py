"""Changing an attribute's type: to which, and with no value lost but to the rounding of floats."""

from typing import Any

import pyarrow as pa

from embertier.search.decimals import decimal_type

_INTEGER_DIGITS = 20


def _item_type(kind: Any) -> Any:
    """That of a list's items and a dictionary's values, or else the type itself."""
    return _item_type(kind.value_type) if hasattr(kind, "value_type") else kind


def _shaped_like(kind: Any, item_type: Any) -> Any:
    return pa.large_list(item_type) if isinstance(kind, pa.LargeListType) else item_type


def has_decimals(kind: Any) -> bool:
    return bool(pa.types.is_decimal(_item_type(kind)))


def converted(column: Any, kind: Any) -> Any:
    """It raises Arrow's error if a value does not fit."""
    if column.type == kind:
        return column
    if has_decimals(column.type) and pa.types.is_floating(_item_type(kind)):
        # Arrow's direct cast often misses the nearest float, and makes 19.99 19.990000000000002.
        column = column.cast(_shaped_like(kind, pa.large_string()))
    return column.cast(kind)


def without_decimals(column: Any) -> Any:
    kind = column.type
    return converted(column, _shaped_like(kind, pa.float64())) if has_decimals(kind) else column


def _digits(kind: Any) -> tuple[int, int]:
    """Before the point and after it."""
    is_integer = pa.types.is_integer(kind)
    return (_INTEGER_DIGITS, 0) if is_integer else (kind.precision - kind.scale, kind.scale)


def stays_float32(old: Any, column: Any) -> bool:
    """Whether a float32 column holds these numbers exactly. Widened, its 0.1 would equal no 0.1."""
    new = _item_type(column.type)
    if _item_type(old) != pa.float32() or not (pa.types.is_integer(new) or new == pa.float64()):
        return False
    try:
        return bool(column.cast(old).cast(column.type).equals(column))
    except pa.ArrowException:
        return False


def wider_types(old: Any, new: Any) -> list[Any]:
    """The stored types that may hold the values of both, best first."""
    items = _item_type(old), _item_type(new)
    is_exact = [pa.types.is_decimal(kind) or pa.types.is_integer(kind) for kind in items]
    if any(map(pa.types.is_decimal, items)) and _shaped_like(old, items[1]) == new:
        if any(map(pa.types.is_floating, items)):
            return [_shaped_like(old, pa.float64())]
        if all(is_exact):
            return [_shaped_like(old, decimal_type(*map(max, *map(_digits, items))))]
    try:
        schemas = [pa.schema({"": kind}) for kind in (old, new)]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return []
    # No type holds all of int64 and uint64, or of far years and nanoseconds, yet one may do here.
    return list(dict.fromkeys([common, old, new]))
