"""The layout of a text file of vectors, from its first lines."""

import csv
import io
import re
import statistics
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import dropwhile
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from embertier.errors import BadValueError
from embertier.formats.batches import Reading
from embertier.formats.cells import NUMBER, WHOLE, check_quotes, exact_integer
from embertier.formats.columns import Kind, names_a_key

MAX_LINE_BYTES = 1 << 20
LIST_WRAPPING = r"np\.float[0-9]+|[\[\](){}]"  # NumPy prints np.float32(0.5) in a list
LIST_SEPARATOR = r"\s*[,;|]\s*|\s+"
_SEPARATORS = "\t;|, "  # in order of preference
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".lz4": "lz4", ".zst": "zstd"}
_SPACED_COMMAS = re.compile(r"(?=.* \S*,)([^\s,;|]+|-?\d+,\d+)( +-?\d+(,\d+)?([eE][-+]?\d+)?)+")
_ELIDED = re.compile(r"\[[^]]*\d,? +\.\.\.,? +-?\d")  # as NumPy prints a long array
_HEAD_LINES = 200
_TELLING_ROWS = 8  # in fewer, values may look like ids by chance


def open_text(path: Path) -> TextIO:
    """UTF-8, compressed if the name says so."""
    return io.TextIOWrapper(
        pa.input_stream(str(path), _CODECS.get(path.suffix.lower())), "utf-8-sig"
    )


@dataclass
class Layout:
    separator: str
    skip: int  # lines before the first row of data
    header: list[str] | None
    sample: list[list[str]]  # the first rows of data, all of one length
    quoted: bool  # else spaces around a key are only padding

    @cached_property
    def kinds(self) -> list[Kind]:
        return [_kind(cells, first=not i) for i, cells in enumerate(zip(*self.sample, strict=True))]

    def counts_up(self, column: int) -> bool:
        numbers = [exact_integer(row[column]) for row in self.sample]
        first = numbers[0] or 0
        return len(numbers) >= _TELLING_ROWS and numbers == [*range(first, first + len(numbers))]


def _numbers_in(cell: str) -> int:
    if NUMBER.fullmatch(cell):
        return 1
    if "\t" in cell or (set(cell) & set(";|") and "." not in cell):
        return 0  # more likely a line with decimal commas, cut in the wrong places
    items = re.split(LIST_SEPARATOR, re.sub(LIST_WRAPPING, "", cell).strip())
    return len(items) if all(map(NUMBER.fullmatch, items)) else 0


def _kind(column: tuple[str, ...], first: bool) -> Kind:
    cells = list(filter(None, column))
    numbers = list(filter(NUMBER.fullmatch, cells))
    whole = sum(map(bool, map(WHOLE.fullmatch, numbers)))
    if not cells:
        return Kind.OTHER
    if 2 * (sum(map(bool, map(_numbers_in, cells))) - len(numbers)) >= len(cells):
        return Kind.LIST
    # A stray word among values must be reported, and not make its column the key.
    if 2 * len(numbers) < len(cells) or (first and whole == len(numbers) < len(cells)):
        return Kind.TEXT
    floated = len(set(cells)) >= _TELLING_ROWS and None not in map(exact_integer, cells)
    return Kind.WHOLE if whole == len(cells) or floated else Kind.NUMBER


def split_lines(
    lines: list[str], separator: str, runs_of_spaces: bool = True
) -> list[tuple[int, list[str]]]:
    """The cells of each row that has any, with the number of lines before it."""
    if separator == " " and runs_of_spaces:
        return [(i, line.split()) for i, line in enumerate(lines) if line.strip()]
    reader, rows, start = csv.reader(lines, delimiter=separator), [], 0
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((start, cells))
            start = reader.line_num
    except csv.Error:
        pass  # an unclosed quote, or the wrong separator; the rows so far must do
    return rows


def _score(rows: list[tuple[int, list[str]]], separator: str) -> tuple[int, int]:
    """How many numbers a typical row has, and how many of them have a cell to themselves."""
    scores = []
    for _, row in rows[-9:]:
        alone = sum(map(bool, map(NUMBER.fullmatch, row)))
        scores.append((alone if separator == " " else sum(map(_numbers_in, row)), alone))
    return statistics.median_high([*dropwhile(lambda own: not own[0], scores)] or [(0, 0)])


def _numbers_its_columns(row: list[str], later: list[list[str]], reading: Reading) -> bool:
    """Whether a row is a header such as "key,0,1,2", which pandas writes."""
    numbers = list(filter(NUMBER.fullmatch, row))
    words = [cell for cell in row if not NUMBER.fullmatch(cell)]
    if not numbers or numbers not in (
        [str(i + start) for i in range(len(numbers))] for start in (0, 1)
    ):
        return False
    words = words[:-1] if words and not row[-1] else words  # a separator ends each line
    if any(map(_numbers_in, words)):
        return False
    if words and all(names_a_key(word, reading) for word in words):
        return True
    # Otherwise it is told from a row of data by the rows below, whose values are not written so.
    below = [cell for cells in later[:9] for cell in cells[-len(numbers) :]]
    fractional = 2 * sum(map(bool, map(WHOLE.fullmatch, below))) < len(below)
    if not words:
        return fractional and not any(map(WHOLE.fullmatch, below))
    return fractional and numbers[0] == "0" and (len(numbers) > 2 or later[0][0].isdecimal())


def head_of(path: Path) -> list[str]:
    with open_text(path) as file:
        lines, size = list[str](), 0
        while len(lines) < _HEAD_LINES and size < MAX_LINE_BYTES:
            if len(line := file.readline(MAX_LINE_BYTES)) == MAX_LINE_BYTES:
                raise BadValueError(f"line {len(lines) + 1} is longer than 1 MiB")
            lines.append(line)
            size += len(line)
    return lines


def _has_header(rows: list[tuple[int, list[str]]]) -> bool:
    """Whether a row of names has as many cells as the rows below it."""
    width = statistics.mode(len(row) for _, row in rows[-9:])
    return width > 1 and any(
        len(row) == width and not any(map(_numbers_in, row)) for _, row in rows[:-1]
    )


def _separator(
    lines: list[str],
    splits: dict[str, list[tuple[int, list[str]]]],
    scores: dict[str, tuple[int, int]],
) -> str:
    """The one that finds the most numbers, unless it finds them by cutting numbers in two."""
    filled = [line.strip() for line in lines if line.strip()]
    if all(map(_SPACED_COMMAS.fullmatch, filled[1:][-9:] or filled)):
        return " "
    named = [own for own in _SEPARATORS[:-1] if scores[own][0] and _has_header(splits[own])]
    return max(named or scores, key=scores.__getitem__)


def sniff(path: Path, reading: Reading) -> Layout:
    lines = head_of(path)
    splits = {separator: split_lines(lines, separator) for separator in _SEPARATORS}
    if all("\t" in line for line in lines[-9:] if line.strip()):
        for before, row in splits["\t"]:
            check_quotes(pa.array(row), partial("line {}".format, before + 1))
    if cut := next(filter(_ELIDED.search, lines), None):
        raise BadValueError(f"its lists were cut short when it was saved: {cut.strip()!r:.60}")
    scores = {separator: _score(rows, separator) for separator, rows in splits.items()}
    separator = _separator(lines, splits, scores)
    rows, typical = splits[separator], scores[separator][0]
    if not typical:
        example = f", and has lines such as {lines[rows[-1][0]].strip()!r:.60}" if rows else ""
        raise BadValueError(f"it has no rows of numbers{example}")
    start = next(i for i, (_, row) in enumerate(rows) if 2 * sum(map(_numbers_in, row)) >= typical)
    cells = [row for _, row in rows]
    width = statistics.mode(map(len, reversed(cells[start:])))
    filled = statistics.mode(sum(map(bool, row)) for row in cells[start:])
    # Above the data, the first row that is full enough is the header, and the rest are titles.
    header = next(
        (
            i
            for i, row in enumerate(cells[:start])
            if len(row) == width and sum(map(bool, row[1:])) >= max(filled - 1, width > 1)
        ),
        None,
    )
    if _numbers_its_columns(cells[start], cells[start + 1 :], reading):
        header = start
    start = start if header is None else header + 1
    sample = [row for row in cells[start:] if len(row) == width]
    if not sample:
        raise BadValueError("it has no rows of numbers")
    skip, names = rows[start][0], None if header is None else cells[header]
    if names and len(names) != width:  # R and pandas may leave out the name of the index
        if len(names) != width - 1:
            raise BadValueError(f"its header has {len(names)} fields, and its rows have {width}")
        names = ["", *names]
    return Layout(separator, skip, names, sample, quoted='"' in lines[skip])
