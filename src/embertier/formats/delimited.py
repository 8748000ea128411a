"""CSV and TSV: a row's values are in columns of their own, or in one cell as a list."""

from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from embertier.errors import BadValueError
from embertier.formats import cells, columns
from embertier.formats.batches import Batch, Export, Reading
from embertier.formats.sniff import LIST_SEPARATOR, LIST_WRAPPING, MAX_LINE_BYTES, Layout

_NUMERIC = columns.Kind.WHOLE, columns.Kind.NUMBER


def _blocks(path: Path, layout: Layout) -> Iterator[list[Any]]:
    """Columns of text, less the rows that are blank or repeat the header."""
    names, ragged = [str(i) for i in range(len(layout.sample[0]))], []

    def judge(row: Any) -> str:
        if not row.text.strip(layout.separator + ' \t"'):
            return "skip"
        ragged.append(row)
        return "error"

    parsing = csv.ParseOptions(
        delimiter=layout.separator, newlines_in_values=True, invalid_row_handler=judge
    )
    reading = csv.ReadOptions(
        use_threads=False, block_size=MAX_LINE_BYTES, skip_rows=layout.skip, column_names=names
    )
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        for block in csv.open_csv(str(path), reading, parsing, as_text):
            filled = (pc.not_equal(pc.utf8_trim_whitespace(own), "") for own in block.columns)
            if not pc.all(first := next(filled)).as_py():
                block = block.filter(reduce(pc.or_, filled, first))
            if layout.header and pc.any(pc.equal(block.columns[-1], layout.header[-1])).as_py():
                differs = map(pc.not_equal, block.columns, layout.header)
                block = block.filter(reduce(pc.or_, differs))
            if len(block):
                yield block.columns
    except pa.ArrowInvalid:
        if not ragged:
            raise
        raise BadValueError(
            f"the line {ragged[0].text[:40]!r}, near line {ragged[0].number}, has "
            f"{ragged[0].actual_columns} fields, and the others have {len(names)}"
        ) from None


def _place(before: int, period: int, names: list[str], i: int) -> str:
    """Cell i of columns of `period` rows that were joined end to end."""
    return f"row {before + i % period + 1}, column {names[i // period]!r}"


def read(path: Path, layout: Layout, reading: Reading) -> Iterator[Batch]:
    kinds = list(layout.kinds)
    names = layout.header or [f"{columns.UNNAMED}{i}" for i in range(len(kinds))]
    stems = {columns.stem(n) for n, kind in zip(names, kinds, strict=True) if kind in _NUMERIC}
    for i, name in enumerate(layout.header or ()):
        numbered = name[-1:].isdigit()
        # Neither an empty column nor a v1 of text among v0 and v2 may pass in silence.
        needed = name and (numbered or columns.names_a_key(name, reading))
        among_values = i and numbered and columns.stem(name) in stems
        if (needed and kinds[i] == columns.Kind.OTHER) or (
            among_values and kinds[i] == columns.Kind.TEXT
        ):
            kinds[i] = columns.Kind.NUMBER
    key, values = columns.choose(names, kinds, reading)
    for edge in {values[0], values[-1]} if key is None and reading.key_column is None else ():
        if layout.counts_up(edge):
            reading.notes.append(f"Column {edge} counts up like an id, but was read as a value.")
    to_keys, before, dim = cells.TextKeys(reading.key_type), 0, 0
    for block in _blocks(path, layout):
        size = len(block[0])
        for i in set(range(len(names))) - set(values) if layout.separator == "\t" else ():
            cells.check_quotes(block[i], partial(_place, before, size, [names[i]]))
        place = partial(_place, before, size, [names[i] for i in values])
        if kinds[values[0]] == columns.Kind.LIST:
            text = pc.replace_substring_regex(block[values[0]], LIST_WRAPPING, "")
            text = pc.utf8_trim_whitespace(text)
            lists = pc.split_pattern_regex(text, LIST_SEPARATOR)
            dim = dim or len(lists[0])
            rows = cells.rows_in(lists, dim, place)
        else:
            rows = cells.floats(pa.concat_arrays([block[i] for i in values]), place)
            rows = rows.reshape(-1, size).T
        if key is None:
            yield Batch(None, rows)
        else:
            keys = block[key] if layout.quoted else pc.utf8_trim_whitespace(block[key])
            yield Batch(to_keys(keys, partial(_place, before, size, [names[key]])), rows)
        before += size


def write(path: Path, table: Export, separator: str) -> None:
    names = ["key", *(f"v{j}" for j in range(table.dim))]
    options = csv.WriteOptions(include_header=False, delimiter=separator)
    with pa.output_stream(str(path)) as file:
        file.write((separator.join(names) + "\n").encode())
        for keys, rows in table.batches():
            block = pa.record_batch([keys, *np.ascontiguousarray(rows.T)], names)
            csv.write_csv(block, file, options)
