"""GloVe and word2vec text: on each line a word, then its values, with spaces between."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.formats import cells
from embertier.formats.batches import Batch, Export, Reading
from embertier.formats.columns import NO_KEY, Kind
from embertier.formats.sniff import MAX_LINE_BYTES, Layout, open_text
from embertier.kernels.layout import Array

_WORD2VEC = (".vec", ".w2v")  # these names begin with a line of "rows dim"


def _counts_line(path: Path, layout: Layout) -> int | None:
    """The number of rows that a word2vec file announces."""
    with open_text(path) as file:
        fields = next(filter(None, map(str.split, file)))
    dim = len(layout.sample[-1]) - 1
    if len(fields) == 2 and fields[0].isdecimal() and fields[1] == str(dim):
        # With one value to a row, this line could be a row.
        return int(fields[0]) if dim > 1 or set(path.suffixes) & set(_WORD2VEC) else None
    return None


def _has_words(layout: Layout, reading: Reading) -> bool:
    if reading.key_column not in (None, "0", NO_KEY, *(layout.header or [])[:1]):
        raise BadValueError(f"with spaces between fields, --key-column must be 0 or {NO_KEY}")
    if reading.key_column is not None:
        return reading.key_column != NO_KEY
    firsts = [row[0] for row in layout.sample]
    fractions = [c for c in firsts if cells.NUMBER.fullmatch(c) and not cells.WHOLE.fullmatch(c)]
    if set(layout.kinds) == {Kind.WHOLE} and not fractions and not layout.header:
        raise BadValueError(
            "it holds only whole numbers, so the first on a line may be a key or a value; "
            f"pass --key-column 0 or --key-column {NO_KEY}"
        )
    if layout.kinds[0] == Kind.WHOLE and fractions and Kind.WHOLE not in layout.kinds[1:]:
        raise BadValueError(
            "only the first number on each line is whole, so it may be the key or a value; "
            f"pass --key-column 0 or --key-column {NO_KEY}"
        )
    return 2 * len(fractions) < len(firsts)


def _line(numbers: Array, i: int) -> str:
    return f"line {numbers[i]}"


def _lines(path: Path, skip: int) -> Iterator[tuple[Any, Array]]:
    """Blocks of the lines that are not blank, with their numbers."""
    with open_text(path) as file:
        before = len(list(islice(file, skip)))
        while block := file.readlines(MAX_LINE_BYTES):
            lines = pc.ascii_trim_whitespace(pa.array(block))
            filled = np.flatnonzero(pc.binary_length(lines))
            if len(filled):
                yield lines.take(filled), before + 1 + filled
            before += len(block)


def read(path: Path, layout: Layout, reading: Reading) -> Iterator[Batch]:
    reading.total = _counts_line(path, layout)
    keyed = reading.total is not None or _has_words(layout, reading)
    are_words = layout.kinds[0] != Kind.WHOLE or layout.sample[0][0].lstrip("-").isdecimal()
    dim, to_keys = len(layout.sample[-1]) - keyed, cells.TextKeys(reading.key_type, are_words)
    if keyed:
        reading.keys_from = "the first field"
    seen = 0
    for lines, numbers in _lines(path, layout.skip if reading.total is None else 0):
        if reading.total is not None and not seen:
            lines, numbers = lines[1:], numbers[1:]
        place = partial(_line, numbers)
        # Split from the end, because a few of GloVe's words have spaces in them.
        fields = pc.ascii_split_whitespace(lines, max_splits=dim, reverse=True)
        rows = cells.rows_in(pc.list_slice(fields, int(keyed)), dim, place)
        words = pc.list_element(fields, 0)
        extra = pc.match_substring_regex(words, r"\s[-+]?[0-9]*\.[0-9]+(e[-+]?[0-9]+)?$")
        if (long := pc.index(extra, True).as_py()) >= 0:
            raise BadValueError(f"{place(long)}: expected {dim} values, and there are more")
        yield Batch(to_keys(words, place) if keyed else None, rows)
        seen += len(rows)
    if reading.total not in (None, seen):
        raise BadValueError(f"its first line announces {reading.total} rows, but it has {seen}")


def write(path: Path, table: Export) -> None:
    with pa.output_stream(str(path)) as file:
        if set(path.suffixes) & set(_WORD2VEC):
            file.write(f"{table.count} {table.dim}\n".encode())
        for keys, rows in table.batches():
            words = pa.array(keys).cast(pa.string())
            if (bad := pc.index(pc.match_substring_regex(words, r"^$|\s"), True).as_py()) >= 0:
                raise BadValueError(f"the key {keys[bad]!r:.40} is not one word; use .csv instead")
            offsets = np.arange(len(rows) + 1, dtype=np.int32) * table.dim
            values = pa.ListArray.from_arrays(offsets, pa.array(rows.ravel()).cast(pa.string()))
            lines = pc.binary_join_element_wise(words, pc.binary_join(values, " "), " ")
            file.write(("\n".join(lines.to_pylist()) + "\n").encode())
