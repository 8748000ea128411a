"""How a text file is laid out, from its first lines: its separator, any titles, and its header."""

import re
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.formats import cells, columns, text
from embertier.formats.cells import NUMBER, WHOLE
from embertier.formats.text import SPACES, Hints
from embertier.kernels.layout import Array

SEPARATORS = {  # in order of preference
    "\t": "tabs",
    "\x01": "\\x01",
    ";": "semicolons",
    ",": "commas",
    "::": "::",
    "|": "bars",
    " ": "single spaces",
    SPACES: "spaces",
}
_MARKS = list(SEPARATORS)[:-2]
_NAMED = {"csv": [",", ";", "|"], "tsv": ["\t"]}
_FILLED_LINE = re.compile(r"\n*+.*+\n?")
_HEAD_LINES, _MAX_TITLES, _MAX_FOOTERS, _LAST_ROWS = 200, 20, 9, 9
_TOTAL = re.compile(r"((grand )?total|sum|mean|average)( \(.*|[^a-z]*)", re.I)
_VALUE = re.compile(rf"{cells.NUMBER_LIST}|{cells.DATE}|true|false|yes|no", re.I | re.S)
_COUNTS = re.compile(r"(?![01]$)[0-9]+( [0-9]+){,2}")
Row = list[str]


@dataclass
class Layout:
    separator: str
    names: Row | None  # as the header has them
    top: int  # the first line below any titles
    start: int  # the line at which the data begins
    rows: list[Row]  # the first ones of the data
    width: int
    head: str  # the first lines of the file
    of_numbers: bool

    def data_among(self, found: list[Any], is_end: bool) -> tuple[Array, dict[int, str]]:
        """Which rows are not empty, the header again, or a footer; and remarks on some rows."""
        first, *others = found
        is_data = np.ones(len(first), bool)
        # Where files were joined, the header comes again, and its first name may have a BOM.
        bare = [pc.utf8_trim(first, '\ufeff"'), *others]
        if self.names and pc.index(bare[0], self.names[0]).as_py() >= 0:
            is_data &= np.asarray(reduce(pc.or_, map(pc.not_equal, bare, self.names)))
        if not others:
            return is_data, {}
        if len(odd := np.flatnonzero(cells.matches(first, f"|{cells.COMMENT}"))):
            is_filled = (pc.not_equal(column.take(odd), cells.EMPTY) for column in others)
            is_data[odd] &= np.asarray(reduce(pc.or_, is_filled))
        remarked = {i: first[i].as_py() for i in odd[~is_data[odd]][-_MAX_FOOTERS:]}
        # "End of Days" and "Mean Girls" are films, so only the last rows can be footers.
        for i in np.flatnonzero(is_data)[::-1][: _MAX_FOOTERS * is_end]:
            row = [column[i].as_py() for column in found]
            is_data[i] = not self._is_footer(row)
            if not is_data[i] or re.fullmatch(cells.SUMMARY, row[0], re.I):
                remarked[i] = row[0]
            if is_data[i]:
                break
        return is_data, {i: cell for i, cell in sorted(remarked.items()) if cell}

    def _is_footer(self, row: Row) -> bool:
        """Below numbers, a total is one too, and so is any sentence that stands alone."""
        firsts = [bool(NUMBER.fullmatch(above[0])) for above in self.rows]
        below_numbers = any(firsts[:1]) and 2 * sum(firsts) >= len(firsts)
        if any(row[1:]):
            return below_numbers and not self.of_numbers and bool(_TOTAL.fullmatch(row[0]))
        sentence = r"|\D.* .*" if below_numbers else ""
        return bool(re.fullmatch(f"(?is){cells.FOOTER}|{cells.SUMMARY}{sentence}", row[0]))


def _head(path: Path, encoding: str | None) -> str:
    head = ""
    for block, _ in text.blocks(path, encoding):
        if (head := head + block).count("\n") > _HEAD_LINES or len(head) > text.MAX_LINE:
            break
    return "".join(match[0] for match in islice(_FILLED_LINE.finditer(head), _HEAD_LINES))


def _rows(head: str, separator: str) -> tuple[list[Row], list[int]]:
    rows, lines, *_ = text.split(head, 1, separator, is_last=False)
    found = [list(map(str.strip, row)) for row in rows.to_numpy(zero_copy_only=False)]
    kept = [i for i, row in enumerate(found) if any(row) or len(row) == 1]
    kept = [i for i in kept if not re.fullmatch(cells.RULE, found[i][0])]
    return [found[i] for i in kept], lines[kept].tolist()


def _values(row: Row) -> Row:
    return list(filter(_VALUE.fullmatch, row))


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _commas_are_decimal(rows: list[Row]) -> bool:
    with_commas = [cell for row in rows for cell in row if "," in cell]
    return all("," in "".join(row[1:]) for row in rows) and all(map(NUMBER.fullmatch, with_commas))


def _separator(head: str, known: Collection[str], marks: list[str], of_numbers: bool) -> str:
    """The mark that leaves the fewest lines whole. Cells often hold bars and spaces."""
    lines = [line.strip() for line in head.split("\n") if line.strip()]
    last = lines[1:][-_LAST_ROWS:] or lines
    if all(re.fullmatch(r"\[[^]]*\]", line) for line in last):
        return "\t"
    if any(re.fullmatch(cells.RULE, line) for line in lines[:_MAX_TITLES]):
        return "|"
    is_one_column = columns.plain(lines[0]) in known and not _values(lines[:1])
    unquoted = re.sub(r'"[^"\n]*"', "", head)
    choices = [m for m in (*marks, " ") if m in unquoted and not (is_one_column and m in "| ")]
    rows = {mark: _rows(head, mark)[0] for mark in choices}
    whole = {mark: sum(len(row) < 2 for row in rows[mark]) for mark in choices}
    fitting = [mark for mark in choices if 3 * whole[mark] < 2 * len(rows[mark])]
    if of_numbers:  # every key may hold a mark, as in "run|VERB 0.5 1"
        fitting = [mark for mark in fitting if any(map(_values, rows[mark][1:]))] or fitting

    def preference(mark: str) -> tuple[bool, int, bool]:
        return mark == " ", whole[mark], not NUMBER.fullmatch(rows[mark][-1][0])

    best = min(fitting, key=preference, default=marks[0])
    for mark in (mark for mark in fitting if mark in "| " and whole[mark] <= whole[best]):
        data = rows[mark][1:][-_LAST_ROWS:] or rows[mark]
        are_words = all(NUMBER.fullmatch(row[-1]) for row in data)
        is_stray = best == "|" or (are_words and not all(best in line for line in last))
        if (best == "," and _commas_are_decimal(data)) or (is_stray and whole[mark] < whole[best]):
            return mark
    return best


def _is_aligned(head: str) -> bool:
    """Whether two spaces in a row are padding, and not an empty cell."""
    singles, runs = (_rows(head, separator)[0][1:] for separator in (" ", SPACES))
    is_table = len(runs) > 1 and len(set(map(len, runs))) == 1
    return is_table and '"' not in head and any("" in row[:-1] for row in singles)


def _is_title(row: Row, below: list[Row], of_numbers: bool) -> bool:
    first, typical = next(filter(None, row), ""), statistics.median_high(map(_filled, below))
    last = below[-_LAST_ROWS:]
    if _filled(row) == 1 and _COUNTS.fullmatch(first):  # of users or rows, above a full table
        return len(row) < typical and len({len(r) for r in last if len(r) > 1}) == 1
    if of_numbers:
        key, *names = below[0]
        is_above_header = len(names) > 1 and _counts_up(names) and columns.names_a_key(key)
        width = statistics.mode(map(len, last[::-1]))
        is_full = len(row) in (width, len(below[0]) - bool(_values(below[0])))
        is_full &= _filled(row[1:]) >= typical - 2 and 2 * _filled(row) > typical
        is_full &= bool(_values(below[0])) or _filled(row[1:]) >= _filled(below[0][1:])
        numbers = statistics.median_high(len(_values(r)) for r in last)
        return (is_above_header or not is_full) and 2 * len(_values(row)) < numbers
    heads_data = _filled(row) > 1 and bool(_values(below[0])) and not _values(row)
    return 2 * _filled(row) <= typical and not _VALUE.fullmatch(first) and not heads_data


def _counts_up(numbers: Row) -> bool:
    return numbers in ([str(i + first) for i in range(len(numbers))] for first in (0, 1))


def _numbers_its_columns(row: Row, below: list[Row], known: Collection[str]) -> bool:
    """Whether a row above vectors is a header such as "key,0,1,2", which pandas writes."""
    numbers, words = _values(row), [cell for cell in row if not _VALUE.fullmatch(cell)]
    if not _counts_up(numbers):
        return False
    words = words[:-1] if words and not row[-1] else words  # a separator ends each line
    if words and all(columns.names_a_key(word) or columns.plain(word) in known for word in words):
        return True
    # Otherwise it is told from a row of data by the rows below, whose values are not written so.
    values = [cell for later in below[:_LAST_ROWS] for cell in later[-len(numbers) :]]
    whole = sum(map(bool, map(WHOLE.fullmatch, values)))
    if not words or not values:
        return bool(values) and not whole
    is_fractional = 2 * whole < len(values)
    return is_fractional and numbers[0] == "0" and (len(numbers) > 2 or below[0][0].isdecimal())


def _is_header(row: Row, below: list[Row], known: Collection[str], of_numbers: bool) -> bool:
    values, names = _values(row), list(filter(None, row))
    above_values = [
        cell
        for cell, later in zip(row, below[0] if below else (), strict=False)
        if _values([later]) and not _values([cell]) and cell.lower() not in cells.MISSING
    ]
    is_named = any(columns.plain(name) in known for name in {*names} - {*values})
    if not values:  # among ids that are all words, a name is what does not come again
        again = (a == b != "" for r in below if r != row for a, b in zip(row, r, strict=False))
        return is_named or of_numbers or not any(again)
    if len(above_values) > len(values):
        return True
    if of_numbers:
        return _numbers_its_columns(row, below, known)
    counted = list(map(str, range(len(values))))
    if values == counted and len(values) > 1:
        return is_named or (names == counted and len(names) > 2)
    return is_named and row[0] not in values


def _has_row_names(names: Row, rows: list[Row], line: str, of_numbers: bool) -> bool:
    """R writes row numbers, or names in quotes, and no name for their column."""
    if not all(len(row) == len(names) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    firsts = [row[0] for row in rows]
    return of_numbers or _counts_up(firsts) or (line[:1] == '"' and len(set(firsts)) == len(rows))


def _doubt(title: Row, row: Row, separator: str) -> str:
    """What may be wrong where vectors begin: `row` is the first, and `title` is right above it."""
    if _values(title) and not _COUNTS.fullmatch(" ".join(title).strip()):
        is_fraction = NUMBER.fullmatch(title[-1]) and not WHOLE.fullmatch(title[-1])
        if is_fraction and separator != SPACES:
            raise BadValueError(f"{title!r:.60} is a short first row or a title; mend or remove it")
        return f"{title!r:.60} is left out as a title, though it may be a short row"
    if _counts_up(numbers := _values(row)) and len(numbers) > 1:
        return f"{row!r:.60} is read as a row; if it is a header, remove it"
    return ""


def sniff(path: Path, known: Collection[str], hints: Hints, of_numbers: bool) -> Layout:
    """`known` has plain names that only a header has. With `of_numbers`, the rows are vectors."""
    head = _head(path, hints.encoding)
    separator = _separator(head, known, _NAMED.get(hints.format or "", _MARKS), of_numbers)
    if separator == " " and hints.format in _NAMED:
        separator = _NAMED[hints.format][0]
    if of_numbers and hints.format in _NAMED and separator not in head:
        other = _separator(head, known, _MARKS, of_numbers)
        if other in _MARKS and other in head:
            raise BadValueError(f"it is cut at {SEPARATORS[other]}; pass --format txt instead")
    has_runs = separator == " " and (of_numbers or _is_aligned(head))
    if has_runs or hints.format in ("glove", "vec", "w2v"):
        separator = SPACES
    (rows, lines), first = _rows(head, separator), 0
    while first < min(len(rows) - 1, _MAX_TITLES):
        row = rows[first]
        after_index = not row[0] and any(columns.plain(name) in known for name in row)
        if row[0] != "sep=" and (after_index or not _is_title(row, rows[first + 1 :], of_numbers)):
            break
        first += 1
    names, top = None, lines[first] if rows else 1
    if rows and _is_header(rows[first], rows[first + 1 :], known, of_numbers):
        names, first = rows[first], first + 1
    if not rows[first:] and text.split(head, 1, separator, is_last=False).rest:
        raise BadValueError(f"line {lines[-1] + 1 if lines else 1} has a quote that never closes")
    start = lines[first] if rows[first:] else head.count("\n") + 1
    if names and _has_row_names(names, rows[first:], head.split("\n")[start - 1], of_numbers):
        names = ["", *names]
    title = rows[first - 1] if first and not names else []
    if of_numbers and rows[first:] and (doubt := _doubt(title, rows[first], separator)):
        hints.tell(f"In {path}, {doubt}.")
    sizes = [len(row) for row in reversed(rows[first:])] or [0]
    width = len(names) if names else statistics.mode(sizes) if of_numbers else max(sizes)
    return Layout(separator, names, top, start, rows[first:], width, head, of_numbers)
