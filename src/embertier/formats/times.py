"""Dates and times, as people write them."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.formats import cells
from embertier.kernels.layout import Array

_STAMP = pa.timestamp("us")
_PARTS = (
    r"(?i)^(?:[a-z]{3,9},\s*)?(?P<day>.*?)"
    r"(?:[,\sT]+(?P<h>[01]?\d|2[0-4]):(?P<m>[0-5]\d)(?::(?P<s>[0-6]\d(?:[.,]\d+)?))?\s*(?P<half>[ap]m)?"
    r"\s*(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zh>\d\d):?(?P<zm>\d\d)?)?)?$"
)
_WORDED = ("%Y %m %d", "%d %b %Y", "%b %d %Y")
_PAST_12 = r"(1[3-9]|[23]\d)"
_TELLING = rf"([a-z]+,\s*)?({_PAST_12}\W+\d\d?|\d\d?\W+{_PAST_12})\W+\d\d.*"
_DAY_FIRST, _MONTH_FIRST = "%d %m %Y", "%m %d %Y"


def _days(text: Any, form: str) -> Any:
    short = form.replace("%Y", "%y")
    in_full = pc.match_substring_regex(text, r"^\d{4} " if form[1] == "Y" else r" \d{4}$")
    long, brief = (pc.strptime(text, f, "us", error_is_null=True) for f in (form, short))
    return pc.if_else(in_full, long, None if form[1] == "Y" else brief)


def timestamps(text: Any, place: cells.Place) -> Any:
    """From trimmed strings or nulls, with null for what is no date. Zones become UTC."""
    for kind in (_STAMP, pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            return text.cast(kind).cast(_STAMP)
    parts = pc.extract_regex(text, _PARTS)
    day, hour, minute, second, half, sign, *zone = (pc.struct_field(parts, i) for i in range(8))
    day = pc.replace_substring_regex(day, r"[-/.,\s]+", " ")
    days = pc.coalesce(*(_days(day, form) for form in _WORDED))
    by_day, by_month = (pc.coalesce(days, _days(day, form)) for form in (_DAY_FIRST, _MONTH_FIRST))
    # Spreadsheets take the years 30 to 68 for the last century's, and C for this one's.
    is_unclear = cells.matches(day, r"(\d\d?|[a-z]+) \w+ ([345]\d|6[0-8])")
    if (i := cells.first(pc.and_(is_unclear, pc.coalesce(by_day, by_month).is_valid()))) >= 0:
        raise BadValueError(
            f"{place(i)}: {text[i].as_py()!r} may be of this century or of the last; write years "
            "with four digits"
        )
    # Nobody puts the month first in a date with dots.
    dotted = pc.all(pc.match_substring_regex(text, r"^\d+\.")).as_py()
    if by_day.null_count == by_month.null_count and not by_day.equals(by_month) and not dotted:
        i = max(cells.first(pc.not_equal(by_day, by_month)), 0)
        raise BadValueError(
            f"{place(i)}: {text[i].as_py()!r} may have the day or the month first; write "
            "dates as 2024-05-31"
        )
    hours, minutes, seconds, zone_hours, zone_minutes = (
        pc.binary_join_element_wise("0", pc.replace_substring(part, ",", ".").fill_null(""), "")
        .cast(pa.float64())
        .to_numpy()
        for part in (hour, minute, second, *zone)
    )
    half = pc.utf8_lower(half.fill_null(""))
    hours = np.where(pc.equal(half, ""), hours, hours % 12 + 12 * np.asarray(pc.equal(half, "pm")))
    to_utc = np.where(pc.equal(sign.fill_null(""), "-"), 1, -1)
    minutes = minutes + to_utc * (60 * zone_hours + zone_minutes)
    clock = np.rint(1e6 * (3600 * hours + 60 * minutes + seconds)).astype("m8[us]")
    return pc.add(by_day if by_day.null_count <= by_month.null_count else by_month, pa.array(clock))


def seems_time(column: Any) -> bool:
    """Dates, or numbers as large as Unix times."""
    if (kind := cells.kind_of(column)) in (cells.Kind.WHOLE, cells.Kind.FRACTION):
        return cells.share(cells.present(column), r"[0-9\pZ]{8,}([.,].*)?") == 1
    return kind == cells.Kind.DATE


def are_surely_times(column: Any) -> bool:
    """Dates, or Unix times of a few years: ids may be as large, but are seldom so close."""
    text = cells.present(column)
    is_unix = cells.share(text, r"1[0-9]{9}([0-9]{3})?(\.[0-9]+)?") == 1
    are_close = len(pc.utf8_slice_codeunits(text, 0, 2).unique()) <= 5  # within 16 years
    are_distinct = 2 * len(text.unique()) > len(text)
    return cells.share(text, cells.DATE) > 0.9 or (is_unix and are_close and are_distinct)


def are_days(column: Any) -> bool:
    return not cells.share(cells.present(column), r".*:.*|[0-9]{9}.*")


def is_clock(column: Any) -> bool:
    return cells.share(cells.present(column), r"[0-9]+:[0-9].*") > 0.5


def witness(column: Any) -> str | None:
    """A date that shows whether a column of text has the day or the month first."""
    if column.type not in cells.TEXTS:
        return None
    text = cells.present(column)
    return None if (i := cells.first(cells.matches(text, _TELLING))) < 0 else text[i].as_py()


def _rising(column: Any, place: cells.Place, witness: str | None) -> Array:
    if pa.types.is_time((given := column).type):
        column = column.cast(pa.time64("ns")).cast(pa.int64())
    elif not pa.types.is_temporal(column.type):
        column = cells.present(column)
        if cells.share(column, cells.NUMBER.pattern) < 0.5:
            witnessed = pa.concat_arrays([column, pa.array([witness], column.type)])
            column = timestamps(witnessed, lambda i: place(i % len(given)))[:-1]
        else:
            is_number = cells.matches(column, cells.NUMBER.pattern)
            column = pc.if_else(is_number, pc.replace_substring(column, ",", "."), None)
            is_whole = cells.share(column, "[0-9]{1,18}") == 1
            column = column.cast(pa.int64() if is_whole else pa.float64())
    if (bad := cells.first(column.is_null())) >= 0:
        found = f"{given[bad].as_py()!r:.40}" if given[bad].as_py() else "missing"
        raise BadValueError(f"{place(bad)}: the time is {found}; expected a plain number or a date")
    return np.asarray(column.to_numpy(zero_copy_only=False))


def sort_keys(
    columns: list[Any], places: list[cells.Place], witnesses: list[str | None]
) -> list[Array]:
    """For np.lexsort, from a column of times, or of dates and then of clock or finer times.

    The columns may be parts of longer ones, each of which has its `witness`.
    """
    if len(columns) == 2 and is_clock(columns[1][:100]):
        columns = [pc.binary_join_element_wise(*map(cells.present, columns), " ")]
    return list(map(_rising, columns, places, witnesses))[::-1]


def as_floats(sort_key: Array) -> Array:
    """The same for one time in any unit."""
    return (sort_key.astype("M8[us]") if sort_key.dtype.kind == "M" else sort_key).astype(float)
