"""From a log's columns, typed or as text, to labels, numbers and keys. All forms agree."""

import re
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.api.keys import hash_keys
from embertier.errors import BadValueError
from embertier.formats import cells
from embertier.formats.cells import NUMBER, WHOLE, Place
from embertier.formats.log_text import TRUTHS
from embertier.kernels.cpu.text import keys_of
from embertier.kernels.layout import Array
from embertier.search.attributes import LISTS, TEXTS

_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "<na>"])
MISSING_IDS = pa.array(
    ["NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"], pa.binary()
)
_ROUND_NUMBER = r"[1-9]e\+[0-9]+"  # as R writes 100000
_THOUSANDS = r"^-?[1-9][0-9]{0,2}(,[0-9]{3})+$"
_FORMATTED = (  # as a spreadsheet shows a number: grouped, in brackets, with a currency or a unit
    r"[-\x{2212}(]?\p{Sc}?(([0-9]+|[0-9]{1,3}([,\pZ][0-9]{3})+)\.[0-9]+"
    r"|([0-9]+|[0-9]{1,3}([.\pZ][0-9]{3})+),[0-9]+|[0-9]{1,3}(\pZ[0-9]{3})+)[^0-9.]{0,5}"
)
_MONTH = r"[a-z]{3,9}\.?"
_DATE = (
    rf"([0-9]{{4}}[-/.][0-9][0-9]?[-/.][0-9][0-9]?|[0-9][0-9]?[-/.][0-9][0-9]?[-/.][0-9]{{2,4}}"
    rf"|[0-9][0-9]?[- ]{_MONTH}[- ][0-9]{{2,4}}|{_MONTH} [0-9][0-9]?,? [0-9]{{4}})([ T].*)?"
)


class Kind(Enum):
    EMPTY, WHOLE, FRACTION, TEXT, LIST, DATE, OTHER = range(7)


def _is_text(column: Any) -> bool:
    return column.type in TEXTS


def present(column: Any) -> Any:
    """Trimmed text, with null for every spelling of a missing value."""
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(text), _MISSING), None, text)


def kind_of(column: Any) -> Kind:
    types, kind = pa.types, column.type
    if isinstance(kind, LISTS):
        return (
            Kind.LIST
            if kind_of(column.flatten()) in (Kind.EMPTY, Kind.WHOLE, Kind.TEXT)
            else Kind.OTHER
        )
    if types.is_temporal(kind) or types.is_nested(kind):
        return Kind.DATE if types.is_temporal(kind) else Kind.OTHER
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return Kind.TEXT
    if not len(text := present(column).drop_null()):
        return Kind.EMPTY
    if types.is_floating(kind):
        return Kind.FRACTION

    def share(pattern: str) -> float:
        matches = pc.match_substring_regex(text, f"^({pattern})$", ignore_case=True)
        return float(pc.mean(matches).as_py())

    if share(r"[0-9]+(,[0-9]+){2,}") > share(_THOUSANDS[1:-1]):
        return Kind.LIST
    # A stray word among numbers is an error to report, and no reason to take them for ids.
    if (numbers := share(NUMBER.pattern)) > 0.5:
        return (
            Kind.WHOLE
            if share(f"{WHOLE.pattern}|[0-9]+e[0-9]+|{_ROUND_NUMBER}") == numbers
            else Kind.FRACTION
        )
    if share(_FORMATTED) > 0.5:
        return Kind.FRACTION
    if share(_DATE) > 0.9:
        return Kind.DATE
    if share(r"\[.*[0-9]\.[0-9].*\]") > 0.5:
        return Kind.OTHER
    wrapped = share(r"\[.*\]") > 0.5 or (share(r"[{(].*[})]") > 0.5 and share(".*,.*"))
    return Kind.LIST if wrapped or share(r".*\|.*|\[.*,.*\]") else Kind.TEXT


def has_pairs(columns: list[Any]) -> bool:
    """Whether ids come as "15,102", which by itself could be a number."""
    pair = r"^[0-9]+,[0-9]*[1-9][0-9]*$"
    return any(
        _is_text(own) and pc.any(pc.match_substring_regex(own, pair)).as_py() for own in columns
    )


def numbers(column: Any, place: Place, decimal_commas: bool) -> Array:
    """Finite float32, or NaN for a missing value."""
    if _is_text(column):
        values = _parsed(column, place, decimal_commas)
    else:
        try:
            values = column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException:
            raise BadValueError(f"{place(0)}: a {column.type} is no number") from None
    if (infinite := np.isinf(values)).any():
        i = int(infinite.argmax())
        raise BadValueError(f"{place(i)}: {column[i].as_py()!r:.40} is too large, or not finite")
    return values


def _parsed(column: Any, place: Place, decimal_commas: bool) -> Array:
    with suppress(pa.ArrowInvalid):
        plain: Array = (
            pc.if_else(pc.equal(column, ""), "nan", column).cast(pa.float32()).to_numpy(False)
        )
        return plain
    text = present(column).fill_null("nan")
    grouped = pc.match_substring_regex(text, _THOUSANDS)
    if (
        not decimal_commas
        and pc.any(grouped).as_py()
        and grouped.equals(pc.match_substring(text, ","))
    ):
        i = pc.index(grouped, True).as_py()
        raise BadValueError(
            f"{place(i)}: the comma in {text[i].as_py()!r} may mark thousands or decimals; save "
            "numbers with no thousands separator and with a decimal point"
        )
    return cells.floats(text, place)


def label_values(column: Any) -> Array:
    """Float32 0 or 1, and NaN for anything else."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.string())))
    text = pc.replace_substring_regex(text, r"^([01])([.,]0*)?(e[-+]?0+)?$", r"\1")
    spellings = {"0": 0, "1": 1, **TRUTHS}
    places = pc.index_in(text, pa.array(spellings)).fill_null(len(spellings)).to_numpy()
    values: Array = np.array([*spellings.values(), np.nan], np.float32)[places]
    return values


def labels(column: Any, place: Place) -> Array:
    values = label_values(column)
    if (bad := np.isnan(values)).any():
        i = int(bad.argmax())
        found = "missing" if column[i].as_py() in (None, "") else f"{column[i].as_py()!r:.40}"
        raise BadValueError(
            f"{place(i)}: the label is {found}; expected 0 or 1, true or false, or yes or no"
        )
    return values


def keys(column: Any, place: Place) -> Array:
    """A missing id is an id like any other, with the key of the empty string."""
    if pa.types.is_nested(column.type):
        raise BadValueError(f"{place(0)}: it has several values, and the model takes one id here")
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        exact = 2.0 ** (24 if column.type == pa.float32() else 53)
        if (i := pc.index(pc.greater(pc.abs(column), exact), True).as_py()) >= 0:
            raise _rounded(column, place, i)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        with suppress(pa.ArrowInvalid):  # a fraction, or beyond int64
            own: Array = column.cast(pa.int64()).fill_null(hash_keys([""])[0]).to_numpy()
            return own
    if "binary" not in str(column.type):
        column = _without_exponents(column.cast(pa.string()), place)
    column, own = column.cast(pa.binary()).fill_null(b""), np.empty(len(column), np.int64)
    if pc.any(missing := pc.is_in(column, MISSING_IDS)).as_py():
        column = pc.if_else(missing, b"", column)
    _, offsets, text = column.buffers()
    keys_of(text.address if text else 0, offsets.address + 4 * column.offset, own)
    return own


def check_ungrouped(column: Any, place: Place) -> None:
    """Among integer ids as text, "1,001" would be taken for another id than 1001."""
    if pc.any(pc.match_substring(column, ",")).as_py():
        grouped = pc.match_substring_regex(text := present(column), _THOUSANDS)
        whole = pc.match_substring_regex(text, f"^{WHOLE.pattern}$")
        if pc.any(grouped).as_py() and pc.all(pc.or_(grouped, whole)).as_py():
            i = pc.index(grouped, True).as_py()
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
    if not pc.any(pc.match_substring(text, "+")).as_py():
        return text
    found = pc.match_substring_regex(text, r"^-?[0-9]([.,][0-9]+)?[eE]\+[0-9]{1,3}$").fill_null(
        False
    )
    written = []
    for i in np.flatnonzero(found).tolist():
        cell = text[i].as_py()
        is_round = re.fullmatch(_ROUND_NUMBER, cell) and float(cell) < 2**53
        if (value := int(float(cell)) if is_round else cells.exact_integer(cell)) is None:
            raise _rounded(text, place, i)
        written.append(str(value))
    return pc.replace_with_mask(text, found, pa.array(written, pa.string()))


def text_lists(column: Any) -> Any:
    """Lists of strings, from text such as "a|b" or "[1, 2]". An empty one has an empty string."""
    text = pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
    inner = pc.utf8_trim(text, "[]{}() ")
    quoted = pc.match_substring_regex(inner, "^['\"]")
    by_quotes = _cut(pc.utf8_slice_codeunits(inner, 1, -1), r"['\"](\s*,\s*|\s+)['\"]")
    # With neither quotes nor commas, only NumPy's numbers are set apart by spaces.
    numbers = pc.match_substring_regex(inner, r"^[-0-9,\s]*$")
    plain = pc.if_else(numbers, _cut(inner, r"[,\s]+"), _cut(inner, ","))
    listed = pc.or_(pc.match_substring_regex(text, r"^[\[{(].*[\]})]$|^\["), numbers)
    text = pc.if_else(listed, pc.if_else(quoted, by_quotes, pc.utf8_rtrim(plain, "|")), text)
    return pc.split_pattern(text, "|")


def key_lists(column: Any, place: Place) -> Any:
    """Lists of keys, from lists or from their text. None is empty."""
    column = column if isinstance(column.type, LISTS) else text_lists(column)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(np.maximum(lengths, 1))])
    own = np.full(offsets[-1], hash_keys([""])[0])
    own[np.repeat(lengths > 0, np.diff(offsets))] = keys(column.flatten(), place)
    return pa.LargeListArray.from_arrays(offsets, own)


def _cut(text: Any, gap: str) -> Any:
    return pc.replace_substring_regex(text, gap, "|")
