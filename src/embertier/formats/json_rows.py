"""JSON as rows: an object on each line, which is streamed, or one document, which is not."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from embertier.errors import BadValueError
from embertier.formats import columns, text
from embertier.kernels.layout import Array

START = re.compile(r'\s*(\[\s*)?\{\s*["}]')
_FIELD, _MAX_CELLS = re.compile(r'[{,] ?"([^"]{0,99})" ?:'), 1 << 24
_UNNAMED = "attributes"  # what a document has for each id, unless that is an object too
_SHAPES = "expected an object on each line, a list of objects, or an entry for each id"


def _parsed(content: str, line: int) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        raise BadValueError(f"line {line}, column {error.colno}: {error.msg}") from None


def _check_width(names: Collection[str], rows: int) -> None:
    """Each row gets a cell for every name, which is quadratic if the names are really ids."""
    if len(names) > text.MAX_COLUMNS and len(names) * rows > _MAX_CELLS:
        raise BadValueError(
            f"its objects have {len(names):,} different fields; save ids as values, not as names"
        )


def _table(rows: Any) -> Any:
    """A field with values of several types, such as ids of which some are text, becomes text."""
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadValueError(_SHAPES)
    found = dict.fromkeys(name for row in rows for name in row)
    _check_width(found, len(rows))
    for name in found:
        values = [row.get(name) for row in rows]
        try:
            found[name] = pa.array(values)
        except (pa.ArrowException, OverflowError):
            texts = [v if isinstance(v, str | None) else json.dumps(v) for v in values]
            found[name] = pa.array(texts, pa.string())
    return pa.table(found)


def _undated(kind: Any) -> Any:
    if pa.types.is_list(kind):
        return pa.list_(_undated(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _arrow_table(data: bytes) -> Any:
    """Arrow takes some strings for times, and they must stay as written: they may be ids."""
    options = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = arrow_json.read_json(pa.py_buffer(data), options)
    schema = pa.schema((field.name, _undated(field.type)) for field in table.schema)
    if schema == table.schema:
        return table
    return arrow_json.read_json(pa.py_buffer(data), options, arrow_json.ParseOptions(schema))


def lines(path: Path, encoding: str | None) -> Iterator[tuple[Any, Array]]:
    """Tables of objects, and the line of each."""
    for block, line in text.blocks(path, encoding):
        if line == 1:
            _check_width(set(_FIELD.findall(block)), block.count("\n"))
        objects = pc.ascii_trim_whitespace(text.lines_of(block))
        filled, table = np.flatnonzero(pc.binary_length(objects)), ()
        if pc.all(pc.starts_with(objects.take(filled), "{")).as_py():
            with suppress(pa.ArrowException):
                table = _arrow_table(block.encode())
        if len(table) != len(filled):  # Arrow takes no mixed types, and names no line
            table = _table([_parsed(objects[i].as_py(), line + i) for i in filled.tolist()])
        if len(table):
            yield table, line + filled


def document(path: Path, encoding: str | None, known: Collection[str]) -> tuple[Any, Array]:
    rows = _parsed("".join(block for block, _ in text.blocks(path, encoding, ends="\n,}")), 1)
    if isinstance(rows, dict):
        are_objects = [isinstance(value, dict) for value in rows.values()]
        is_named = any(columns.plain(name) in known for name in rows)
        if any(isinstance(v, list) and v and isinstance(v[0], dict | list) for v in rows.values()):
            raise BadValueError(f"its items lie under {', '.join(rows):.60}; {_SHAPES}")
        if is_named and all(are_objects):  # {column: {row: value}}, as pandas writes
            places = dict.fromkeys(place for column in rows.values() for place in column)
            rows = [{name: column.get(place) for name, column in rows.items()} for place in places]
        elif is_named and {*map(type, rows.values())} not in ({list}, {str}):  # a single row
            rows = [rows]
        else:
            rows = [
                {"key": key, **(value if isinstance(value, dict) else {_UNNAMED: value})}
                for key, value in rows.items()
            ]
    return _table(rows), np.arange(1, len(rows) + 1)
