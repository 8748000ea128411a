"""Files of rows and columns, as text or Parquet, read in blocks of a fixed size."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embertier.errors import BadValueError
from embertier.formats import parquet
from embertier.formats.log_text import TextLog
from embertier.kernels.layout import Array

_PARQUET_CELLS = 1 << 18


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
        files += sorted(inside, key=parquet.in_order) or [path]
    return files


@dataclass
class Block:
    columns: list[Any]  # of strings, unless the file has types
    rows: Array  # the number of each in its file; in text, its line


def _joined(columns: Sequence[Any]) -> Any:
    if len({own.type for own in columns}) > 1 or columns[0].type == pa.string():
        columns = [own.cast(pa.large_string()) for own in columns]
    return pa.concat_arrays(columns)


@dataclass
class Sheet:
    """Whole columns. Row i is from paths[files[i]], where it has the number rows[i]."""

    columns: list[Any]
    paths: list[Path]
    files: Array
    rows: Array

    @classmethod
    def joined(cls, sheets: Sequence["Sheet"]) -> "Sheet":
        """Of sheets of one file each."""
        columns = zip(*(own.columns for own in sheets), strict=True)
        files = np.repeat(np.arange(len(sheets), dtype=np.int32), [len(own.rows) for own in sheets])
        rows = np.concatenate([own.rows for own in sheets])
        return cls(list(map(_joined, columns)), [own.paths[0] for own in sheets], files, rows)

    def place(self, column: str) -> Callable[[int], str]:
        return lambda i: f"row {self.rows[i]} of {self.paths[self.files[i]]}, column {column!r}"


class Log:
    """`names` is None without a header. `known` has names that can only be a header's."""

    def __init__(self, path: Path, known: Collection[str]) -> None:
        self.path, self._text = path, None
        with reading(path), path.open("rb") as file:
            if file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet":
                self.names: list[str] | None = pq.read_schema(path).names
                self.width = len(self.names or ())
            else:
                self._text = TextLog(path, known)
                self.names, self.width = self._text.names, self._text.width
        self.is_text = self._text is not None
        self.separator = self._text.separator if self._text else ""
        self.decimal_commas = self.separator == ";"  # there, "1,234" has no thousands

    def has_rows(self) -> bool:
        return self._text.has_rows if self._text else pq.read_metadata(self.path).num_rows > 0

    def blocks(self, width: int) -> Iterator[Block]:
        """Text is read as having `width` columns."""
        with reading(self.path):
            if self._text:
                yield from (Block(*block) for block in self._text.blocks(width))
                return
            done = 0
            for batch in parquet.blocks([self.path], None, max(_PARQUET_CELLS // self.width, 1)):
                columns = [
                    own.dictionary_decode() if isinstance(own, pa.DictionaryArray) else own
                    for own in batch.columns
                ]
                yield Block(columns, np.arange(done + 1, (done := done + len(batch)) + 1))

    def whole(self, places: Sequence[int]) -> Sheet:
        """All the rows of some columns, in memory."""
        blocks = [(own.rows, *(own.columns[i] for i in places)) for own in self.blocks(self.width)]
        rows, *columns = zip(*blocks, strict=True) if blocks else [[np.empty(0, int)]]
        lines = np.concatenate(rows)
        return Sheet(
            list(map(_joined, columns)), [self.path], np.zeros(len(lines), np.int32), lines
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise BadValueError(
            f"cannot read {path}: it is binary or in another encoding; save it as UTF-8 "
            "text (plain, .gz, .bz2, .lz4 or .zst) or as Parquet"
        ) from None
    except (ValueError, OSError, RecursionError, pa.ArrowException) as error:
        raise BadValueError(f"cannot read {path}: {error}") from None
