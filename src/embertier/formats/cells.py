"""The rules for cells, in every file: what is missing, a number, a date, a label or a list."""

import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.kernels.layout import Array
from embertier.search.attributes import LISTS as LISTS
from embertier.search.attributes import TEXTS as TEXTS

Place = Callable[[int], str]  # says where in the file a cell is

# A number or a date may be missing in any of these ways, and in any letter case. Text could be
# one of those words, so there only what databases and data frames write counts.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "<na>")
NULLS = ("N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")

_NUMBER = r"[-+]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf(inity)?)"
NUMBER, WHOLE = re.compile(_NUMBER, re.I), re.compile(r"[-+]?[0-9]+")
_MORE_NUMBERS = r"[\s,;|)\]}]([-+.,;|\s0-9e()\]}]|np\.float|nan|inf)*"
NUMBER_LIST = rf"[\[({{\s]*(np\.float[0-9]+\()?{_NUMBER}({_MORE_NUMBERS})?"
SPARSE = r"\([0-9]+, ?\[[0-9, ]*\], ?\[.*\]\)"  # Spark's size, indices and values
ROUND_NUMBER = r"[1-9]e\+[0-9]+"  # as R writes 100000
THOUSANDS = r"-?[1-9][0-9]{0,2}(,[0-9]{3})+"
SUMMARY = r"((grand )?total|sum|mean|average)\b.*"
RULE = r"-+(\+-+)+"  # under psql's header
COMMENT = rf"\([0-9]+ rows?\)|```|# .*|{RULE}"  # alone in its row, it is no data wherever it stands
FOOTER = (
    rf"{COMMENT}|\(?[0-9,]+ (rows?|records?)\b.*|(rows|records|count):.*"
    r"|(end of|generated|exported|source:) .*"
)
_FORMATTED = (  # as a spreadsheet shows a number: grouped, in brackets, with a currency or a unit
    r"[-\x{2212}(]?\p{Sc}?(([0-9]+|[0-9]{1,3}([,\pZ][0-9]{3})+)\.[0-9]+"
    r"|([0-9]+|[0-9]{1,3}([.\pZ][0-9]{3})+),[0-9]+|[0-9]{1,3}(\pZ[0-9]{3})+)[^0-9.]{0,5}"
)
_MONTH = r"[a-z]{3,9}\.?"
DATE = (
    rf"([0-9]{{4}}[-/.][0-9][0-9]?[-/.][0-9][0-9]?|[0-9][0-9]?[-/.][0-9][0-9]?[-/.][0-9]{{2,4}}"
    rf"|[0-9][0-9]?[- ]{_MONTH}[- ][0-9]{{2,4}}|{_MONTH} [0-9][0-9]?,? [0-9]{{4}})([ T].*)?"
)
# Words have spaces and commas too, so only between ids do those make a list unasked.
_ID = r"([a-z]+_?[0-9]+|0|[1-9][0-9]*)"
_GAPS = {"^": r"[\w-]+", ";": _ID, ",": r"[a-z]+_?[0-9]+", " ": _ID}
_SPACED_NUMBER = r"[0-9]{1,2}( [0-9]{3})+|[0-9]{3} [0-9]{3}|([0-9]{3} ){1,2}[0-9]{4}"  # or phone
EMPTY, _NAN = pa.scalar(""), pa.scalar("nan")  # to make one costs more than a call that takes it
_LABELS = {"0": 0, "1": 1, "true": 1, "yes": 1, "false": 0, "no": 0, "-1": -1}


class Kind(Enum):
    """A LIST is of ids or words, and a VECTOR of numbers."""

    EMPTY, WHOLE, FRACTION, TEXT, LIST, VECTOR, DATE, OTHER = range(8)


def numbered(what: str, numbers: Array, after: str = "") -> Place:
    return lambda i: f"{what} {numbers[i]}{after}"


def counted(what: str, before: int, after: str = "") -> Place:
    return lambda i: f"{what} {before + i + 1}{after}"


def matches(text: Any, pattern: str) -> Any:
    return pc.match_substring_regex(text, f"(?is)^({pattern})$")


def share(text: Any, pattern: str) -> float:
    return float(pc.mean(matches(text, pattern)).as_py() or 0)


def first(mask: Any) -> int:
    """The first place that is true, or -1."""
    return int(pc.index(mask, True).as_py())


def may_hold(text: Any, letter: str) -> bool:
    """Far quicker than a search of each cell. A slice has all the text of its array."""
    return letter.encode() in bytes(text.buffers()[2] or b"")


def decoded(column: Any) -> Any:
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def as_text(column: Any) -> Any:
    with suppress(pa.ArrowException):  # it is nested, or has bytes that are no UTF-8
        return column.cast(pa.large_string())
    return pa.array([c if c is None else str(c) for c in column.to_pylist()], pa.large_string())


def present(column: Any) -> Any:
    """Trimmed text, with null for every spelling of a missing value."""
    text = pc.utf8_trim_whitespace(as_text(column).cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING)), None, text)


def kind_of(column: Any) -> Kind:
    types, kind = pa.types, column.type
    if isinstance(kind, LISTS):
        are_ids = kind_of(column.flatten()) in (Kind.EMPTY, Kind.WHOLE, Kind.TEXT)
        return Kind.LIST if are_ids else Kind.OTHER
    if types.is_temporal(kind) or types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return Kind.DATE if types.is_temporal(kind) else Kind.OTHER
    if "binary" in str(kind):
        return Kind.TEXT
    if not len(text := present(column).drop_null()):
        return Kind.EMPTY
    if types.is_floating(kind):
        return Kind.FRACTION
    has_commas = may_hold(text, ",")
    if gap_of(text) or (has_commas and share(text, r"\d+(,\d+){2,}") > share(text, THOUSANDS)):
        return Kind.LIST
    # A stray word among numbers is an error to report, and no reason to take them for ids.
    if (numbers := share(text, _NUMBER)) > 0.5:
        if may_hold(text, "|") and share(text, rf"{_NUMBER}(\|{_NUMBER})+"):
            return Kind.LIST
        whole = share(text, f"{WHOLE.pattern}|[0-9]+e[0-9]+|{ROUND_NUMBER}")
        return Kind.WHOLE if whole == numbers else Kind.FRACTION
    if share(text, _FORMATTED) > 0.5:
        return Kind.FRACTION
    if share(text, DATE) > 0.9:
        return Kind.DATE
    if not any(may_hold(text, letter) for letter in "[{(|"):
        return Kind.TEXT
    if share(text, r"""(\[\s*)?\{\s*['"][^'"]*['"]\s*:.*|\[\s*\[.*""") > 0.1:
        return Kind.TEXT  # objects, or lists in lists
    if share(text, SPARSE):
        return Kind.OTHER
    if share(text, r"\[.*[0-9]\.[0-9].*\]") > 0.5:
        return Kind.VECTOR
    is_wrapped = share(text, r"\[.*\]") > 0.5 or (has_commas and share(text, r"[{(].*[})]") > 0.5)
    return Kind.LIST if is_wrapped or _has_several(text) else Kind.TEXT


def _has_several(text: Any) -> bool:
    """A rare bar with spaces around it is part of a title, unless its parts also stand alone."""
    is_spaced = matches(text, r".*\s\|\s.*")
    spaced, others = text.filter(is_spaced), text.filter(pc.invert(is_spaced))
    if share(others, r".*\|.*|\[.*,.*\]") or len(spaced) >= len(others):
        return True
    parts = pc.utf8_trim_whitespace(pc.split_pattern(spaced, "|").flatten())
    return (pc.mean(pc.is_in(parts, others)).as_py() or 0) >= 0.2


def gap_of(column: Any, is_list: bool = False) -> str:
    """What stands between the ids in a cell, as in "3^1^4", if that is not a bar or a bracket."""
    gaps = [gap for gap in ("|", *_GAPS) if column.type in TEXTS and may_hold(column, gap)]
    if is_list:
        return "" if gaps[:1] in ([], ["|"]) else gaps[0]
    for gap in filter(_GAPS.get, gaps):
        text, part = present(column), _GAPS[gap]
        several = share(text, f"{part}({re.escape(gap)}{part})+")
        is_number = gap == " " and share(text, _SPACED_NUMBER) >= several
        if several > 0.05 and several + share(text, part) > 0.99 and not is_number:
            return gap
    return ""


def text_lists(column: Any, gap: str = "") -> Any:
    """Lists of strings, from text such as "a|b" or "[1, 2]". An empty one has an empty string."""

    def cut(text: Any, at: str) -> Any:
        return pc.replace_substring_regex(text, at, "|")

    text = pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
    inner = pc.utf8_trim(text, "[]{}() ")
    quoted = pc.match_substring_regex(inner, "^['\"]")
    by_quotes = cut(pc.utf8_slice_codeunits(inner, 1, -1), r"['\"](\s*,\s*|\s+)['\"]")
    # With neither quotes nor commas, only NumPy's numbers are set apart by spaces.
    numbers = pc.match_substring_regex(inner, r"^[-0-9,\s]*$")
    plain = pc.if_else(numbers, cut(inner, r"[,\s]+"), cut(inner, ","))
    listed = pc.or_(pc.match_substring_regex(text, r"^[\[{(].*[\]})]$|^\["), numbers)
    text = pc.if_else(listed, pc.if_else(quoted, by_quotes, pc.utf8_rtrim(plain, "|")), text)
    return pc.split_pattern(cut(text, re.escape(gap) + "+") if gap else text, "|")


def floats(text: Any, place: Place, decimal_commas: bool = True) -> Array:
    """Cells have been split already, so a comma in one is a decimal comma, or a mistake."""
    with suppress(pa.ArrowInvalid):
        return np.asarray(text.cast(pa.float32()))
    text = pc.utf8_trim_whitespace(text)
    if (bad := first(pc.invert(matches(text, _NUMBER)))) >= 0:
        raise BadValueError(f"{place(bad)}: {text[bad].as_py()!r:.40} is no number")
    has_comma = pc.match_substring(text, ",")
    point, comma = first(pc.match_substring(text, ".")), first(has_comma)
    if comma >= 0 and (
        point >= 0 or (not decimal_commas and matches(text, THOUSANDS).equals(has_comma))
    ):
        beside = f", and {text[point].as_py()!r:.40} has a point" if point >= 0 else ""
        raise BadValueError(
            f"{place(comma)}: the comma in {text[comma].as_py()!r:.40} may mark thousands or "
            f"decimals{beside}; save numbers with no thousands separator and with a decimal point"
        )
    return np.asarray(pc.replace_substring(text, ",", ".").cast(pa.float32()))


def numbers(column: Any, place: Place, decimal_commas: bool) -> Array:
    """Finite float32, or NaN for a missing value."""
    plain = pc.if_else(pc.equal(column, EMPTY), _NAN, column) if column.type in TEXTS else column
    try:
        values: Array = plain.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        if column.type not in TEXTS:
            raise BadValueError(f"{place(0)}: a {column.type} is no number") from None
        values = floats(present(column).fill_null("nan"), place, decimal_commas)
    if (infinite := np.isinf(values)).any():
        i = int(infinite.argmax())
        raise BadValueError(f"{place(i)}: {column[i].as_py()!r:.40} is too large, or not finite")
    return values


def labels(column: Any) -> Array:
    """Float32 0, 1 or -1, and NaN for anything else."""
    coded = as_text(column).fill_null("").dictionary_encode()
    text = pc.utf8_lower(pc.utf8_trim_whitespace(coded.dictionary))
    text = pc.replace_substring_regex(text, r"^(?:\+|(-))?([01])([.,]0*)?(e[-+]?0+)?$", r"\1\2")
    places = pc.index_in(text, pa.array(_LABELS, text.type)).fill_null(len(_LABELS)).to_numpy()
    known: Array = np.array([*_LABELS.values(), np.nan], np.float32).take(places)
    return known.take(np.asarray(coded.indices))
