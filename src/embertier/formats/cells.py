"""From Arrow columns, of text or of lists, to keys and rows."""

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.kernels.layout import Array

Place = Callable[[int], str]  # says where in the file a cell is
NUMBER = re.compile(r"[-+]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf(inity)?)", re.I)
WHOLE = re.compile(r"[-+]?[0-9]+")
_SUMMARY = re.compile(r"(grand )?total|sum|mean|average", re.I)
_PLAIN_INTEGER = r"0|-?[1-9][0-9]{0,19}"


class NotIntegers(Exception):
    """Keys that were taken for integers turned out to be strings: read the file again."""


def _first_not(pattern: str, cells: Any) -> int:
    """The first cell that does not match, or -1."""
    matches = pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)
    return int(pc.index(matches, False).as_py())


def floats(cells: Any, place: Place) -> Array:
    """Cells have been split already, so a comma in one is a decimal comma."""
    try:
        values: Array = cells.cast(pa.float32()).to_numpy()
    except pa.ArrowInvalid:
        cells = pc.utf8_trim_whitespace(cells)
        if (bad := _first_not(NUMBER.pattern, cells)) >= 0:
            raise BadValueError(f"{place(bad)}: {cells[bad].as_py()!r:.40} is no number") from None
        point, comma = (pc.index(pc.match_substring(cells, own), True).as_py() for own in ".,")
        if point >= 0 <= comma:
            raise BadValueError(
                f"{place(point)}: {cells[point].as_py()!r:.40} has a point, and "
                f"{cells[comma].as_py()!r:.40} a comma, so one may mark thousands or decimals; "
                "save numbers with no thousands separator"
            ) from None
        values = pc.replace_substring(cells, ",", ".").cast(pa.float32()).to_numpy()
    return values


def check_quotes(cells: Any, place: Place) -> None:
    """Many programs write tab-separated text with no quoting, where a quote is only a letter."""
    swallowed = pc.match_substring_regex(cells, r"(?s)\t.*\n|\n.*\t")
    if (i := pc.index(swallowed, True).as_py()) >= 0:
        raise BadValueError(
            f"{place(i)} has a quote that runs on over other rows; a cell that starts with one "
            "must be quoted whole, with its own quotes doubled"
        )


def exact_integer(text: str) -> int | None:
    """Also from "17.0" or "1.70e+01", unless it may have lost digits as a float."""
    if WHOLE.fullmatch(text) and len(text) < 100:
        return int(text)
    if not NUMBER.fullmatch(text) or len(text) > 40:
        return None
    try:
        value = Decimal(text.replace(",", "."))
        exact = value.is_finite() and abs(value) < 2**53 and int(value.as_tuple().exponent) <= 0
    except ArithmeticError:
        return None
    thousands = re.fullmatch(r"-?[1-9][0-9]{0,2}[.,]000", text)
    return int(value) if exact and value == int(value) and not thousands else None


def integers(cells: Any, place: Place) -> Array:
    cells = pc.utf8_trim_whitespace(cells)
    if _first_not(r"-?[0-9]+", cells) < 0:
        with suppress(pa.ArrowInvalid):
            keys: Array = cells.cast(pa.int64()).to_numpy()
            return keys
    values = []
    for i, text in enumerate(cells.to_pylist()):
        if (value := exact_integer(text)) is None or not -(2**63) <= value < 2**64:
            raise BadValueError(f"{place(i)}: the key {text!r:.40} is no 64-bit integer")
        values.append(value % 2**64)
    return np.array(values, np.uint64).view(np.int64)


def are_text(keys: Array) -> bool:
    return keys.dtype.kind == "U" or str in map(type, keys[:1])


def as_type(keys: Array, key_type: str, place: Place) -> Array:
    """Ids in a file are read as the table's type, so 7 finds "7" and "7" finds 7."""
    if key_type == "int":
        return integers(pa.array(keys.tolist(), pa.string()), place) if are_text(keys) else keys
    return keys.astype(str) if keys.dtype.kind in "iu" or int in map(type, keys[:1]) else keys


class TextKeys:
    """Reads keys as a given type. With none given they are integers if that loses nothing."""

    def __init__(self, key_type: str | None, are_words: bool = False) -> None:
        self._type, self._guessed, self._are_words = key_type, key_type is None, are_words

    def __call__(self, cells: Any, place: Place) -> Array:
        if (empty := pc.index(cells, "").as_py()) >= 0:
            raise BadValueError(f"{place(empty)}: the key is empty")
        if self._guessed and self._type != "str":
            guess = self._guess(pc.utf8_trim_whitespace(cells), place)
            if self._type not in (None, guess):
                raise NotIntegers
            self._type = guess
        if self._type == "int":
            return integers(cells, place)
        strings: Array = cells.to_numpy(zero_copy_only=False)
        return strings

    def _guess(self, cells: Any, place: Place) -> str:
        if _first_not(_PLAIN_INTEGER, cells) < 0:
            return "int"
        odd = _first_not(WHOLE.pattern, cells)
        if self._are_words or odd < 0:
            return "str"
        if 0 < odd == len(cells) - 1 and _SUMMARY.match(cells[odd].as_py()):
            raise BadValueError(
                f"{place(odd)}: {cells[odd].as_py()!r:.40} looks like a summary of the rows above; "
                "remove that row, or pass --key-type str"
            )
        if _first_not(NUMBER.pattern, cells) >= 0:
            return "str"
        values = list(map(exact_integer, cells.to_pylist()))
        if None in values:
            odd = values.index(None)
            raise BadValueError(
                f"{place(odd)}: the key {cells[odd].as_py()!r:.40} looks like a rounded or "
                "formatted number; save the keys in full, or pass --key-type str"
            )
        return "int"


def flatten(lists: Any, dim: int, place: Place) -> Any:
    """The items of lists that must all have `dim` of them."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if len(wrong := np.flatnonzero(lengths != dim)):
        raise BadValueError(
            f"{place(int(wrong[0]))}: expected {dim} values, not {lengths[wrong[0]]}"
        )
    return lists.flatten()


def rows_in(lists: Any, dim: int, place: Place) -> Array:
    """Float32 [n, dim] from lists of text."""
    return floats(flatten(lists, dim, place), lambda i: place(i // dim)).reshape(-1, dim)
