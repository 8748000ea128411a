"""Vectors as text: in the columns or lists of a table, or as GloVe's lines of a word and values."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from embertier.errors import BadValueError
from embertier.formats import cells, columns, ids, parquet, text
from embertier.formats.batches import Batch, Export, Reading, batch_rows
from embertier.formats.cells import NUMBER, WHOLE, Kind
from embertier.formats.columns import NO_KEY
from embertier.formats.layout import Layout
from embertier.formats.tabular import TableFile, format_of
from embertier.kernels.layout import Array

WORD2VEC = ("vec", "w2v")  # these begin with a line of "rows dim"
_NEGATIVE = rf"\({NUMBER.pattern}\)|\x{{2212}}{NUMBER.pattern}|[0-9.]+-"  # in a spreadsheet
_LIST_WRAPPING = r"np\.float[0-9]+|[\[\](){}]"  # NumPy prints np.float32(0.5) in a list
_FORMULA = r"[-=+@\t\r].*"
_TELLING_ROWS = 8  # in fewer, values may look like ids by chance


def _kind(column: Any, is_first: bool) -> Kind:
    """A stray word among values must be reported, and not make its column the key."""
    if not len(filled := column.filter(pc.not_equal(column, cells.EMPTY))):
        return Kind.EMPTY
    with suppress(pa.ArrowInvalid):  # a row may have thousands of columns, which are mostly so
        if np.modf(filled.cast(pa.float64()))[0].any():
            return Kind.FRACTION
    whole, numbers = (cells.share(filled, pattern.pattern) for pattern in (WHOLE, NUMBER))
    if numbers < 1:
        values = numbers + cells.share(filled, _NEGATIVE)
        if cells.share(filled, f"{cells.NUMBER_LIST}|{_NEGATIVE}|{cells.SPARSE}") - values >= 0.5:
            return Kind.VECTOR
        if values < 0.5 or (is_first and whole == values):
            return Kind.TEXT
    floated = len(filled.unique()) >= _TELLING_ROWS and all(
        ids.exact_integer(cell.as_py()) is not None for cell in filled
    )
    return Kind.WHOLE if whole == 1 or floated else Kind.FRACTION


def _sample(layout: Layout) -> list[Any]:
    full = [row for row in layout.rows if len(row) == layout.width]
    if not any(re.search("[0-9]", "".join(row)) for row in layout.rows):
        example = f", and has rows such as {layout.rows[-1]!r:.60}" if layout.rows else ""
        raise BadValueError(f"it has no rows of numbers{example}")
    if not full:
        raise BadValueError(
            f"its header has {layout.width} fields, and its rows have {len(layout.rows[0])}"
        )
    return list(map(pa.array, zip(*full, strict=True)))


def _text_rows(
    column: Any, place: cells.Place, dim: int, is_list: bool, decimal_commas: bool
) -> Array:
    if not is_list:
        if not decimal_commas and (i := cells.first(cells.matches(column, "[0-9]+,[0-9]+"))) >= 0:
            raise BadValueError(
                f"{place(i)}: {column[i].as_py()!r:.40} may be one number or two; write numbers "
                "with a decimal point, or name a column of lists with --tensor"
            )
        return cells.floats(column, place)
    if (i := cells.first(pc.match_substring(column, "..."))) >= 0:  # as NumPy prints a long array
        raise BadValueError(f"{place(i)}: the list was cut short when it was saved")
    if (i := cells.first(cells.matches(column, cells.SPARSE))) >= 0:
        raise BadValueError(f"{place(i)} is a sparse vector of Spark's; save it as Parquet or JSON")
    bare = pc.utf8_trim_whitespace(pc.replace_substring_regex(column, _LIST_WRAPPING, ""))
    lists = pc.split_pattern_regex(bare, r"\s*[,;|]\s*|\s+")
    dim = dim or len(lists[0])
    values = parquet.flatten(lists, dim, place)
    return cells.floats(values, lambda i: place(i // dim)).reshape(-1, dim)


def _cell_of(names: list[str], before: int, rows: int, i: int) -> str:
    """Cell i of columns that were joined end to end."""
    return f"row {before + i % rows + 1}, column {names[i // rows]!r}"


def _read_table(file: TableFile, layout: Layout, reading: Reading) -> Iterator[Batch]:
    file.tell()
    sample = _sample(layout)
    names = file.names or [f"{columns.UNNAMED}{i}" for i in range(file.width)]
    kinds = [_kind(column, not i) for i, column in enumerate(sample)]
    stems = {columns.stem(names[i]) for i, kind in enumerate(kinds) if kind in columns.NUMERIC}
    for i, name in enumerate(file.names or ()):
        # Neither an empty column nor a v1 of text among v0 and v2 may pass in silence.
        is_needed = name[-1:].isdigit() or (name and columns.names_a_key(name, reading.key_column))
        among_values = i and name[-1:].isdigit() and columns.stem(name) in stems
        if (is_needed and kinds[i] == Kind.EMPTY) or (among_values and kinds[i] == Kind.TEXT):
            kinds[i] = Kind.FRACTION
    if (named := columns.position(reading.tensor or "", names)) is not None and reading.tensor:
        kinds[named] = Kind.VECTOR
    key, values = columns.choose(names, kinds, reading)
    for edge in {values[0], values[-1]} if key is None and reading.key_column is None else ():
        counts = np.array(list(map(ids.exact_integer, sample[edge].to_pylist())))
        if len(counts) >= _TELLING_ROWS and None not in counts and {*np.diff(counts)} == {1}:
            reading.notes.append(f"Column {edge} counts up like an id, but was read as a value.")
    is_list = kinds[values[0]] == Kind.VECTOR
    decimal_commas = file.decimal_commas or len(values) > 1
    to_keys, before, dim = ids.TextKeys(reading.key_type), 0, 0
    for block, lines in file.blocks():
        place = partial(_cell_of, [names[i] for i in values], before, len(lines))
        joined = pa.concat_arrays([block[i] for i in values])
        may_be_decimal = decimal_commas or not cells.may_hold(joined, ",")
        rows = _text_rows(joined, place, dim, is_list, may_be_decimal)
        rows = rows if is_list else rows.reshape(-1, len(lines)).T
        place = partial(_cell_of, [names[key or 0]], before, len(lines))
        yield Batch(None if key is None else to_keys(block[key], place), rows)
        before, dim = before + len(rows), rows.shape[1]


def _has_words(layout: Layout, sample: list[Any], reading: Reading) -> bool:
    if reading.key_column not in (None, "0", NO_KEY, *(layout.names or [])[:1]):
        raise BadValueError(f"with spaces between fields, --key-column must be 0 or {NO_KEY}")
    if reading.key_column is not None:
        return reading.key_column != NO_KEY
    fractions = cells.share(sample[0], NUMBER.pattern) - cells.share(sample[0], WHOLE.pattern)
    if _kind(sample[0], True) == Kind.WHOLE:
        are_whole = {_kind(column, False) == Kind.WHOLE for column in sample[1:]}
        if True not in are_whole if fractions else False not in are_whole and not layout.names:
            raise BadValueError(
                "the first number on each line is whole, and may be the key or a value; "
                f"pass --key-column 0 or --key-column {NO_KEY}"
            )
    return fractions < 0.5


def _read_words(file: TableFile, layout: Layout, reading: Reading) -> Iterator[Batch]:
    counts = re.match(r"\s*([0-9]{1,18})[ \t]+([0-9]{1,9})[ \t]*\n", layout.head)
    # With one value to a row, a line of counts could be a row.
    least = 1 if format_of(file.path, file.hints) in WORD2VEC else 2
    if counts and least <= int(counts[2]) < max(map(len, layout.rows), default=0):
        reading.total, dim, has_words = int(counts[1]), int(counts[2]), True
        layout.start, layout.names, file.names = counts[0].count("\n") + 1, None, None
    else:
        has_words = _has_words(layout, _sample(layout), reading)
        dim = layout.width - has_words
    batch_rows(dim)
    word = layout.rows[-1][0]  # among words, "1.5" is one too
    are_words = word.lstrip("-").isdecimal() or not ids.exact_integer(word)
    to_keys = ids.TextKeys(reading.key_type, are_words)
    reading.keys_from, seen = "the first field" if has_words else reading.keys_from, 0
    file.hints.tell(
        f"Reading {file.path} as text with {'a word and ' * has_words}{dim} values on each line, "
        f"from line {layout.start}."
    )
    for block, line in text.blocks(file.path, file.hints.encoding, layout.start):
        fields, lines, *_ = text.split_at_spaces(block, line, dim + 1 if has_words else 0)
        place = cells.numbered("line", lines)
        values = parquet.flatten(pc.list_slice(fields, int(has_words)), dim, place)
        rows = cells.floats(values, cells.numbered("line", lines.repeat(dim))).reshape(-1, dim)
        words = pc.ascii_trim_whitespace(pc.list_element(fields, 0))
        if reading.total is not None:  # a space is a token too
            words = pc.if_else(pc.equal(words, ""), " ", words)
        extra = cells.matches(words, r".*\s[-+]?[0-9]*\.[0-9]+(e[-+]?[0-9]+)?")
        if (pc.mean(extra).as_py() or 0) > (0 if reading.total is None else 0.5):
            raise BadValueError(f"{place(cells.first(extra))}: expected {dim} values, not more")
        if len(rows):
            yield Batch(to_keys(words, place) if has_words else None, rows)
        seen += len(rows)
    if reading.total not in (None, seen):
        raise BadValueError(f"its first line announces {reading.total} rows, but it has {seen}")


def read(path: Path, reading: Reading) -> Iterator[Batch]:
    file = TableFile(path, [reading.key_column or "key"], reading.hints, of_numbers=True)
    if not file.layout:
        return parquet.read_typed(file, reading)
    if file.width > text.MAX_COLUMNS:
        batch_rows(file.width)  # refuses them
    is_spaced = file.separator == text.SPACES
    return (_read_words if is_spaced else _read_table)(file, file.layout, reading)


def write_table(path: Path, table: Export, separator: str) -> None:
    names = ["key", *(f"v{j}" for j in range(table.dim))]
    options = csv.WriteOptions(include_header=False, delimiter=separator)
    with pa.output_stream(str(path)) as file:
        file.write((separator.join(names) + "\n").encode())
        for keys, rows in table.batches():
            if table.strings:
                as_text = pa.array(keys)
                is_number = cells.matches(as_text, NUMBER.pattern)
                is_formula = np.asarray(pc.and_not(cells.matches(as_text, _FORMULA), is_number))
                table.formulas += int(is_formula.sum())
                keys[is_formula] = "'" * table.escape_formulas + keys[is_formula]
            block = pa.record_batch([keys, *np.ascontiguousarray(rows.T)], names)
            csv.write_csv(block, file, options)


def write_words(path: Path, table: Export) -> None:
    with pa.output_stream(str(path)) as file:
        if format_of(path, text.NO_HINTS) in WORD2VEC:
            file.write(f"{table.count} {table.dim}\n".encode())
        for keys, rows in table.batches():
            words = pa.array(keys).cast(pa.string())
            if (bad := cells.first(pc.match_substring_regex(words, r"^$|\s"))) >= 0:
                raise BadValueError(f"the key {keys[bad]!r:.40} is not one word; use .csv instead")
            offsets = np.arange(len(rows) + 1, dtype=np.int32) * table.dim
            values = pa.ListArray.from_arrays(offsets, pa.array(rows.ravel()).cast(pa.string()))
            lines = pc.binary_join_element_wise(words, pc.binary_join(values, " "), " ")
            file.write(("\n".join(lines.to_pylist()) + "\n").encode())
