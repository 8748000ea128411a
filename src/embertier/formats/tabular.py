"""The one reader of rows and columns: delimited text, JSON, Parquet and Arrow, in blocks."""

import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embertier.errors import BadValueError, Error
from embertier.formats import cells, columnar, columns, json_rows, text
from embertier.formats.layout import SEPARATORS, Layout, sniff
from embertier.formats.text import MAX_COLUMNS, NO_HINTS, Hints
from embertier.kernels.layout import Array

TEXT_FORMATS = "csv", "tsv", "txt", "dat", "inter", "item", "json", "jsonl", "ndjson"
FORMATS = *TEXT_FORMATS, "parquet", "pq", "arrow", "feather", "ipc"
_BLOCK_CELLS, _SAMPLE_ROWS = 1 << 18, 8192
# What libraries raise for a file that is not what its name says.
_MALFORMED = (
    *(ValueError, RuntimeError, EOFError, OSError),
    *(pa.ArrowException, zipfile.BadZipFile, zlib.error, struct.error),
)


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong with it."""
    try:
        yield
    except _MALFORMED as error:
        cause = getattr(error, "strerror", None) or str(error)
        is_named = re.search(rf"(^| ){re.escape(str(path))}[ :,]", cause)
        if isinstance(error, Error) and (is_named or not isinstance(error, ValueError)):
            raise  # the store's trouble, or the file is named already
        cure = f"; {text.ENCODING_CURE}" * isinstance(error, UnicodeError)
        raise BadValueError(f"{path}: {cause}{cure}") from error


def check_format(name: str | None, known: Iterable[str]) -> None:
    if name not in (None, *known):
        raise BadValueError(f"--format {name!r} is unknown here; give one of {', '.join(known)}")


def format_of(path: Path, hints: Hints) -> str:
    """As the user gave it, or else the suffix under any of compression."""
    name = Path(path.stem) if path.suffix.lower() in text.CODECS else path
    return hints.format or name.suffix[1:].lower()


def files_in(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for its files, with day_2 before day_10. Spark's markers are left out."""
    files = []
    for path in paths:
        if not path.exists():
            raise BadValueError(f"there is no file {path}")
        inside = [
            part
            for part in path.rglob("*")
            if part.is_file() and not any(p[0] in "._" for p in part.relative_to(path).parts)
        ]
        if not inside and not path.is_file():
            why = "has no files" if path.is_dir() else "is no regular file, and is read twice"
            raise BadValueError(f"{path} {why}")
        files += sorted(inside, key=columnar.in_order) or [path]
    return files


def kind_of_file(path: Path, hints: Hints) -> str:
    """Parquet, Arrow, JSON, JSON lines or text. The first bytes say more than the name."""
    named = format_of(path, hints)
    if (kind := columnar.kind_of(path)) or (named in FORMATS and named not in TEXT_FORMATS):
        return kind or "Parquet"
    if hints.format in ("csv", "tsv"):
        return "text"
    start = next(text.blocks(path, hints.encoding, ends="\n,;| \t"), ("", 1))[0]
    if not start.strip() or not (json_rows.START.match(start) or named == "json"):
        return "JSON lines" if named in ("jsonl", "ndjson") and start[:1] != "[" else "text"
    has_lines = re.match(r"\s*+\{.*\}[ \t]*\n\s*+\{", start) or named in ("jsonl", "ndjson")
    return "JSON lines" if has_lines and start.lstrip()[0] == "{" else "JSON"


class Block(NamedTuple):
    columns: list[Any]  # of strings, unless the file has types
    rows: Array  # the number of each in its file; in text, its line


class TableFile:
    """`names` is None without a header. `known` has names that can only be a header's."""

    def __init__(
        self, path: Path, known: Collection[str], hints: Hints = NO_HINTS, of_numbers: bool = False
    ) -> None:
        self.path, self.hints, self._of_numbers = path, hints, of_numbers
        self.layout, self._document, self._known = None, None, set(map(columns.plain, known))
        with about(path):
            self._kind = kind_of_file(path, hints)
            if self._kind == "text":
                self.layout = sniff(path, self._known, hints, of_numbers)
                names, self.has_rows = self.layout.names, bool(self.layout.rows)
            elif self._kind in ("Parquet", "Arrow"):
                schema, count = columnar.describe(path)
                names, self.has_rows = schema.names, count > 0
            else:
                if self._kind == "JSON":
                    self._document = json_rows.document(path, hints, self._known, of_numbers)
                first = next(self._json_tables(), (pa.table({}), ()))[0]
                names, self.has_rows = first.column_names, len(first) > 0
        typed = [columns.untyped(name) for name in names or ()]
        self.names = [name for name, _ in typed] or None
        self.types = {name: kind for name, kind in typed if kind}  # as RecBole declares them
        self.width = self.layout.width if self.layout else len(typed)
        self.separator = self.layout.separator if self.layout else ""
        self.decimal_commas = self.separator == ";"  # there, "1,234" has no thousands

    @property
    def labels(self) -> list[str]:
        """The names, or else the positions."""
        return self.names or list(map(str, range(self.width)))

    def rename(self, names: Sequence[str]) -> None:
        """A first line that has none of these names, nor a usual one, is a row and no header."""
        if len(names) != self.width:
            self.tell()
            raise BadValueError(f"give --items-columns all {self.width} columns of {self.path}")
        if not self.layout:
            raise BadValueError(f"{self.path} names its columns; leave out --items-columns")
        header = {*map(columns.plain, self.names or ())}
        if not header & {*self._known, *map(columns.plain, names)}:
            self.layout.start, self.layout.names, self.has_rows = self.layout.top, None, True
        self.names = list(names)

    def tell(self) -> None:
        how, header = self._kind, f"no header and {self.width} columns"
        if self.layout:
            how += f" from line {self.layout.top}, cut at {SEPARATORS[self.separator]}"
        if self.names:
            header = f"the columns {columns.listed(self.names)}"
        self.hints.tell(f"Reading {self.path} as {how}, with {header}.")

    def blocks(self, width: int | None = None) -> Iterator[Block]:
        """Text is read as having `width` columns. JSON may bring new columns in any block."""
        self.tell()
        with about(self.path):
            if (width := width or self.width) > MAX_COLUMNS and self.layout:
                raise BadValueError(f"it has {width} columns, and the most is {MAX_COLUMNS}")
            if self.has_rows:
                read = self._json_blocks if "JSON" in self._kind else self._typed_blocks
                yield from self._text_blocks(self.layout, width) if self.layout else read()

    def sample(self) -> list[Any]:
        """The first rows of each column."""
        blocks: list[Block] = []
        for block in self.blocks():
            blocks.append(block)
            if sum(len(taken.rows) for taken in blocks) >= _SAMPLE_ROWS:
                break
        if not blocks:
            raise BadValueError(f"{self.path} has no rows")
        return [column[:_SAMPLE_ROWS] for column in _joined(blocks)]

    def _typed_blocks(self) -> Iterator[Block]:
        done = 0
        for batch in columnar.blocks(self.path, None, max(_BLOCK_CELLS // self.width, 1)):
            plain = list(map(cells.decoded, batch.columns))
            yield Block(plain, np.arange(done + 1, (done := done + len(batch)) + 1))

    def _json_tables(self) -> Iterator[tuple[Any, Array]]:
        if self._document:
            return iter([self._document])
        return json_rows.lines(self.path, self.hints, self._of_numbers)

    def _json_blocks(self) -> Iterator[Block]:
        for table, rows in self._json_tables():
            found = {columns.untyped(name)[0]: table[name] for name in table.column_names}
            self.names = list(dict.fromkeys([*self.labels, *found]))
            absent = pa.chunked_array([pa.nulls(len(rows))])
            yield Block([found.get(name, absent).combine_chunks() for name in self.names], rows)

    def _text_blocks(self, layout: Layout, width: int) -> Iterator[Block]:
        least, encoding = width if layout.of_numbers else 0, self.hints.encoding
        pieces = text.columns(self.path, encoding, layout.start, layout.separator, width, least)
        piece = next(pieces, None)
        while piece:
            (found, lines), piece = piece, next(pieces, None)
            is_data, remarked = layout.data_among(found, is_end=not piece)
            for i, cell in remarked.items():
                remark = f"is no row of data, and is left out: {cell!r:.40}"
                if is_data[i]:
                    remark = f"is read as data, though {cell!r:.40} may be a summary"
                self.hints.tell(f"Line {lines[i]} of {self.path} {remark}.")
            if is_data.all():
                yield Block(found, lines)
            elif is_data.any():
                yield Block([column.filter(is_data) for column in found], lines[is_data])


def _joined(blocks: Sequence[Block]) -> list[Any]:
    """Where the blocks of a column have no type in common, it is text."""
    joined = []
    for i in range(max((len(block.columns) for block in blocks), default=0)):
        parts = [b.columns[i] if i < len(b.columns) else pa.nulls(len(b.rows)) for b in blocks]
        parts = [p.cast(pa.large_string()) if p.type in cells.TEXTS else p for p in parts]
        tables = [pa.table([part], ["cell"]) for part in parts]
        try:
            column = pa.concat_tables(tables, promote_options="permissive")["cell"]
        except pa.ArrowException:
            column = pa.chunked_array(list(map(cells.as_text, parts)))
        joined.append(column.combine_chunks())
    return joined


def regrouped(pieces: Iterable[Any], size: int, join: Callable[[list[Any]], Any]) -> Iterator[Any]:
    """The rows of all pieces, `size` at a time. Only the last group may be smaller."""
    held, lacking = list[Any](), size
    for piece in pieces:
        while len(piece) >= lacking:
            yield join([*held, piece[:lacking]])
            held, piece, lacking = [], piece[lacking:], size
        if len(piece):
            held.append(piece)
            lacking -= len(piece)
    if held:
        yield join(held)


class Sheet:
    """Whole columns in memory, from the blocks of one file or of several."""

    def __init__(self, parts: Iterable[tuple[Path, Block]]) -> None:
        self._paths, blocks = zip(*parts, strict=True)
        self._ends = np.cumsum([len(block.rows) for block in blocks])
        self._rows = np.concatenate([block.rows for block in blocks])
        self.columns = _joined(blocks)

    def place(self, column: str, taken: Array | None = None) -> cells.Place:
        def place(i: int) -> str:
            i = i if taken is None else taken[i]
            path = self._paths[np.searchsorted(self._ends, i, "right")]
            return f"row {self._rows[i]} of {path}, column {column!r}"

        return place
