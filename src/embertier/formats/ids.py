"""From ids, typed or as text, to keys. An id has the same key in every form."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.api.keys import hash_keys
from embertier.errors import BadValueError
from embertier.formats import cells
from embertier.formats.cells import NUMBER, WHOLE, Place, first, matches
from embertier.kernels.cpu.text import keys_of
from embertier.kernels.layout import Array

_MISSING = pa.array([None, "NA", *cells.NULLS], pa.binary())
_PLAIN_INTEGER = r"0|-?[1-9][0-9]{0,19}"


class NotIntegers(Exception):
    """Keys that were taken for integers turned out to be strings: read the file again."""


def _first_not(pattern: str, text: Any) -> int:
    return first(pc.invert(matches(text, pattern)))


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


def integers(texts: Any, place: Place) -> Array:
    texts = pc.utf8_trim_whitespace(texts)
    if _first_not(r"-?[0-9]+", texts) < 0:
        with suppress(pa.ArrowInvalid):
            keys: Array = texts.cast(pa.int64()).to_numpy()
            return keys
    values = []
    for i, text in enumerate(texts.to_pylist()):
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

    def __call__(self, texts: Any, place: Place) -> Array:
        if (empty := pc.index(texts, "").as_py()) >= 0:
            raise BadValueError(f"{place(empty)}: the key is empty")
        if self._guessed and self._type != "str":
            guess = self._guess(pc.utf8_trim_whitespace(texts), place)
            if self._type not in (None, guess):
                raise NotIntegers
            self._type = guess
        if self._type == "int":
            return integers(texts, place)
        strings: Array = texts.to_numpy(zero_copy_only=False)
        return strings

    def _guess(self, texts: Any, place: Place) -> str:
        if _first_not(_PLAIN_INTEGER, texts) < 0:
            return "int"
        odd = _first_not(WHOLE.pattern, texts)
        if self._are_words or odd < 0:
            return "str"
        if 0 < odd == len(texts) - 1 and cells.share(texts[odd:], cells.SUMMARY):
            raise BadValueError(
                f"{place(odd)}: {texts[odd].as_py()!r:.40} looks like a summary of the rows above; "
                "remove that row, or pass --key-type str"
            )
        if _first_not(NUMBER.pattern, texts) >= 0:
            return "str"
        values = list(map(exact_integer, texts.to_pylist()))
        if None in values:
            odd = values.index(None)
            raise BadValueError(
                f"{place(odd)}: the key {texts[odd].as_py()!r:.40} looks like a rounded or "
                "formatted number; save the keys in full, or pass --key-type str"
            )
        return "int"


def id_text(column: Any, place: Place) -> Any:
    """Trimmed text, of which none may be missing."""
    if pa.types.is_nested(column.type):
        raise BadValueError(f"{place(0)}: it has several values, and an id is one")
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.large_string())).fill_null("")
    except pa.ArrowException:
        raise BadValueError(f"{place(0)}: ids must be integers or text") from None
    if (i := first(pc.or_(pc.is_in(text, _MISSING.cast(text.type)), pc.equal(text, "")))) >= 0:
        raise BadValueError(f"{place(i)}: the id is missing")
    return text


def keys(column: Any, place: Place) -> Array:
    """A missing id is an id like any other, with the key of the empty string."""
    if pa.types.is_nested(column.type):
        raise BadValueError(f"{place(0)}: it has several values, and the model takes one id here")
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        exact = 2.0 ** (24 if column.type == pa.float32() else 53)
        if (i := first(pc.greater(pc.abs(column), exact))) >= 0:
            raise _rounded(column, place, i)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        with suppress(pa.ArrowInvalid):  # a fraction, or beyond int64
            whole: Array = column.cast(pa.int64()).fill_null(hash_keys([""])[0]).to_numpy()
            return whole
    if "binary" not in str(column.type):
        column = _without_exponents(column.cast(pa.string()), place)
    column, found = column.cast(pa.binary()), np.empty(len(column), np.int64)
    if (missing := pc.is_in(column, _MISSING)).true_count:
        column = pc.if_else(missing, b"", column)
    _, offsets, text = column.buffers()
    keys_of(text.address if text else 0, offsets.address + 4 * column.offset, found)
    return found


def key_lists(column: Any, place: Place, gap: str = "") -> Any:
    """Lists of keys, from lists or from their text. None is empty."""
    column = column if isinstance(column.type, cells.LISTS) else cells.text_lists(column, gap)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(np.maximum(lengths, 1))])
    found = np.full(offsets[-1], hash_keys([""])[0])
    found[np.repeat(lengths > 0, np.diff(offsets))] = keys(column.flatten(), place)
    return pa.LargeListArray.from_arrays(offsets, found)


def check_ungrouped(column: Any, place: Place) -> None:
    """Among integer ids as text, "1,001" would be taken for another id than 1001."""
    if cells.may_hold(column, ","):
        i = first(matches(text := cells.present(column), cells.THOUSANDS))
        if i >= 0 and cells.share(text, f"{WHOLE.pattern}|{cells.THOUSANDS}") == 1:
            raise BadValueError(
                f"{place(i)}: the id {text[i].as_py()!r} looks like a formatted number; save ids "
                "with no thousands separator"
            )


def _rounded(column: Any, place: Place, i: int) -> BadValueError:
    return BadValueError(
        f"{place(i)}: the id {column[i].as_py()!r} is a float that may have lost digits; save ids "
        "as integers or text"
    )


def _without_exponents(text: Any, place: Place) -> Any:
    if not cells.may_hold(text, "+"):
        return text
    found = matches(text, r"-?[0-9]([.,][0-9]+)?e\+[0-9]{1,3}").fill_null(False)
    written = []
    for i in np.flatnonzero(found).tolist():
        cell = text[i].as_py()
        is_round = re.fullmatch(cells.ROUND_NUMBER, cell) and float(cell) < 2**53
        if (value := int(float(cell)) if is_round else exact_integer(cell)) is None:
            raise _rounded(text, place, i)
        written.append(str(value))
    return pc.replace_with_mask(text, found, pa.array(written, pa.string()))
