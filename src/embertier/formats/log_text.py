"""A log as delimited text: its layout, from its first lines, and its rows as Arrow columns."""

import statistics
from collections.abc import Collection, Iterator
from functools import partial, reduce
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.formats.cells import NUMBER, check_quotes
from embertier.formats.sniff import MAX_LINE_BYTES, head_of, open_text, split_lines
from embertier.kernels.cpu import text as kernels
from embertier.kernels.layout import Array

MAX_COLUMNS = 4000
TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_SEPARATORS, _RARE_SEPARATORS = "\t\x01;,", "| "  # in order of preference
_MAX_TITLES, _PSQL_FOOTER = 20, r"^\(\d+ rows?\)$"
_CHUNK_LETTERS, _BLOCK_CELLS = 2 << 20, 1 << 18


def _is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) or cell.casefold() in TRUTHS


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _separator(lines: list[str], known: Collection[str]) -> str:
    """The one that leaves the fewest lines whole. Cells often hold the rare ones."""
    filled = [line for line in lines if line.strip()]
    one_column = (
        filled and filled[0].strip().casefold() in known and not _is_value(filled[0].strip())
    )
    for choices in (_SEPARATORS, *[_RARE_SEPARATORS] * (not one_column)):
        whole = {s: sum(len(row) < 2 for _, row in split_lines(filled, s, False)) for s in choices}
        best = min(whole, key=whole.__getitem__)
        if sum(best in line for line in filled) > len(filled) / 3 and whole[best] < len(filled):
            return best
    return "\t"


def _row_of(lines: Array, width: int, cell: int) -> str:
    return f"row {lines[cell // width]}"


def _only(kept: Any, columns: list[Any], lines: Array) -> tuple[list[Any], Array]:
    return [column.filter(kept) for column in columns], lines[np.asarray(kept)]


def _are_row_names(firsts: list[str], line: str) -> bool:
    """R writes row numbers, or names in quotes, and no name for their column."""
    counting = [list(map(str, range(start, start + len(firsts)))) for start in (0, 1)]
    return firsts in counting or (line.startswith('"') and len(set(firsts)) == len(firsts))


class TextLog:
    """`known` has names, in lower case, that can only be a header's."""

    def __init__(self, path: Path, known: Collection[str]) -> None:
        self._path = path
        lines = head_of(path)
        if any("\0" in line for line in lines):
            raise UnicodeError
        self.separator = _separator(lines, known)
        self._colons = all(
            "::" in own and self.separator not in own for own in lines if own.strip()
        )
        if self._colons:  # as MovieLens has them
            self.separator, lines = "\x01", [own.replace("::", "\x01") for own in lines]
        rows = split_lines(lines, self.separator, runs_of_spaces=False)
        cells = [row for _, row in rows]
        header = self._header(cells, known)
        start = 0 if header is None else header + 1
        while header is None and start < len(cells) - 1 and self._is_title(cells, start):
            start += 1
        self._skip = rows[start][0] if start < len(rows) else rows[-1][0] + 1 if rows else 0
        self._header_cells = self.names = None if header is None else cells[header]
        self.has_rows = start < len(rows) or bool(lines[-1])
        self.width = max(map(len, cells[start:]), default=0)
        if self.names:
            data = cells[start:]
            longer = all(len(row) == len(self.names) + 1 for row in data)
            longer &= any(row[-1] for row in data)  # or a separator only ends each line
            if longer and _are_row_names([row[0] for row in data], lines[self._skip]):
                self.names = ["", *self.names]
            self.width = len(self.names)
        if self.width > MAX_COLUMNS:
            raise BadValueError(f"it has {self.width} columns, and the most is {MAX_COLUMNS}")

    @staticmethod
    def _is_title(rows: list[list[str]], i: int) -> bool:
        typical = statistics.median_high(map(_filled, rows[i + 1 :]))
        return 2 * _filled(rows[i]) <= typical and not _is_value(next(filter(None, rows[i])))

    @classmethod
    def _header(cls, rows: list[list[str]], known: Collection[str]) -> int | None:
        for i, row in enumerate(rows[:_MAX_TITLES]):
            names = list(filter(None, row))
            named = any(name.casefold() in known and not _is_value(name) for name in names)
            after_index = named and not row[0]  # as pandas writes one column
            if i < len(rows) - 1 and cls._is_title(rows, i) and not after_index:
                below = list(filter(None, rows[i + 1]))
                if len(names) < 2 or not any(map(_is_value, below)) or row[0] == "sep=":
                    continue
            numbered = len(names) > 2 and names == list(map(str, range(len(names))))
            return i if numbered or named or not any(map(_is_value, names)) else None
        return None

    def blocks(self, width: int) -> Iterator[tuple[list[Any], Array]]:
        """Columns of strings, and each row's line. Short rows are filled up to `width`."""
        size, line, rest = max(_BLOCK_CELLS // width, 1), self._skip + 1, bytearray()
        with open_text(self._path) as file:
            for _ in islice(file, self._skip):
                pass
            while True:
                more = file.read(_CHUNK_LETTERS)
                rest += (more or "\n").encode()
                rest = rest.replace(b"::", b"\x01") if self._colons else rest
                may_swallow = self.separator == "\t" and b'"' in rest
                source = np.frombuffer(rest, np.uint8, rest.rfind(b"\n") + 1)
                used = 1
                while used and len(source):
                    cells, offsets = np.empty_like(source), np.empty(size * width + 1, np.int32)
                    lines = np.empty(size, np.int64)
                    used, rows, line, fault = kernels.split_rows(
                        source, ord(self.separator), width, cells, offsets, lines, line
                    )
                    if rows:
                        buffers = map(pa.py_buffer, (offsets, cells))
                        block = pa.StringArray.from_buffers(rows * width, *buffers)
                        if may_swallow:
                            check_quotes(block, partial(_row_of, lines, width))
                        yield self._columns(block, lines[:rows])
                    if fault == kernels.TOO_LONG:
                        raise BadValueError(f"row {line} has more than {width} cells")
                    if fault:
                        raise BadValueError(
                            f"row {line} has text after a closing quote; a cell that starts "
                            "with one must be quoted whole, with its own quotes doubled"
                        )
                    source = source[used:]
                rest = bytearray(source) + rest[rest.rfind(b"\n") + 1 :]
                if len(rest) > MAX_LINE_BYTES or (rest and not more):
                    raise BadValueError(f"row {line} never closes a quote, or is over 1 MiB long")
                if not more:
                    return

    def _columns(self, cells: Any, lines: Array) -> tuple[list[Any], Array]:
        width = len(cells) // len(lines)
        columns = [cells.take(np.arange(i, len(cells), width)) for i in range(width)]
        # Where files were joined, the header comes again, and its first name may have a BOM.
        names = [own for own in zip(columns, self._header_cells or (), strict=False) if own[1]]
        if (names := names[1:] or names) and pc.index(*names[0]).as_py() >= 0:
            kept = reduce(pc.or_, starmap(pc.not_equal, names))
            columns, lines = _only(kept, columns, lines)
        if width > 1 and pc.any(pc.starts_with(columns[0], "(")).as_py():
            kept = pc.invert(pc.match_substring_regex(columns[0], _PSQL_FOOTER))
            kept = reduce(pc.or_, (pc.not_equal(own, "") for own in columns[1:]), kept)
            columns, lines = _only(kept, columns, lines)
        return columns, lines
