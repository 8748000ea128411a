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
from embertier.formats.columns import names_a_key
from embertier.formats.text import Hints
from embertier.kernels.layout import Array

# A line such as "{} 0.5 1.5" is GloVe's.
START = re.compile(r'(?!\S++([ \t][-+.,0-9eE]++)++ *\r?\n)\s*(\[\s*)?\{\s*["}]')
_BEYOND_INT64 = r"[:,\[]\s*-?(9[2-9][0-9]{17}|[0-9]{20})"  # Arrow would round it to a float
_MAX_LINE = 64 << 20
_OUTER, _INNER = "outer", "inner"  # as a column of keys, the names at that depth of a document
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


def _column(values: list[Any], of_numbers: bool) -> Any:
    """Values of several types are text. So are integers beyond int64, except as vectors' keys."""
    with suppress(pa.ArrowException, OverflowError):
        is_unsigned = of_numbers and all(type(v) is int for v in values) and max(values) >= 2**63
        return pa.array(values, pa.uint64() if is_unsigned else None)
    return pa.array([v if isinstance(v, str | None) else json.dumps(v) for v in values])


def _table(rows: Any, of_numbers: bool) -> Any:
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadValueError(_SHAPES)
    names = dict.fromkeys(name for row in rows for name in row)
    _check_width(names, len(rows))
    return pa.table({name: _column([row.get(name) for row in rows], of_numbers) for name in names})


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


def lines(path: Path, hints: Hints, of_numbers: bool) -> Iterator[tuple[Any, Array]]:
    """Tables of objects, and the line of each."""
    for block, line in text.blocks(path, hints.encoding, longest=_MAX_LINE):
        if line == 1:
            _check_width(set(_FIELD.findall(block)), block.count("\n"))
        objects = pc.ascii_trim_whitespace(text.lines_of(block))
        filled, table = np.flatnonzero(pc.binary_length(objects)), ()
        may_round = pc.any(pc.match_substring_regex(objects, _BEYOND_INT64)).as_py()
        if pc.all(pc.starts_with(objects.take(filled), "{")).as_py() and not may_round:
            with suppress(pa.ArrowException):
                table = _arrow_table(block.encode())
        if len(table) != len(filled):  # Arrow takes no mixed types, and names no line
            rows = [_parsed(objects[i].as_py(), line + i) for i in filled.tolist()]
            table = _table(rows, of_numbers)
        if len(table):
            yield table, line + filled


def _ids(names: Collection[str], of_numbers: bool) -> dict[str, int | str]:
    """A name can only be a string, so as a vector's key it may stand for an integer."""
    are_integers = of_numbers and all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in names)
    return {name: int(name) if are_integers else name for name in names}


def _rows_of(content: dict[str, Any], known: Collection[str], of_numbers: bool) -> list[Any]:
    """The names of one object are columns if one of them is known, and otherwise ids."""
    values, types = content.values(), {*map(type, content.values())}
    key = _OUTER if _OUTER in known else "key"
    usual = (n for n in content if columns.plain(n) in known or (of_numbers and names_a_key(n)))
    named = [] if key == _OUTER or _INNER in known else [content[name] for name in usual]
    has_ids = of_numbers and types == {list} and any(float not in map(type, v) for v in named)
    if has_ids or any(isinstance(v, list) and v and isinstance(v[0], dict | list) for v in values):
        raise BadValueError(f"its items lie under {', '.join(content):.60}; {_SHAPES}")
    if types == {dict} and (named or _INNER in known):  # {column: {row: value}}, as pandas writes
        places = dict.fromkeys(place for column in values for place in column)
        content = content if named else {_INNER: _ids(places, of_numbers), **content}
        return [{name: column.get(place) for name, column in content.items()} for place in places]
    if named and types not in ({list}, {str}):
        return [content]
    may_be_columns = of_numbers and types == {dict} and key != _OUTER
    if may_be_columns and any([*map(type, entry.values())].count(list) != 1 for entry in values):
        raise BadValueError(
            f"its outer names, {columns.listed([*content])}, may be keys or columns; pass "
            f"--key-column {_OUTER}, or for pandas' to_json(), --key-column {_INNER} or a column"
        )
    return [
        {key: entry_id, **(value if isinstance(value, dict) else {_UNNAMED: value})}
        for entry_id, value in zip(_ids(content, of_numbers).values(), values, strict=True)
    ]


def document(
    path: Path, hints: Hints, known: Collection[str], of_numbers: bool
) -> tuple[Any, Array]:
    pieces = text.blocks(path, hints.encoding, ends="\n,}", longest=_MAX_LINE)
    content = _parsed("".join(block for block, _ in pieces), 1)
    rows = _rows_of(content, known, of_numbers) if isinstance(content, dict) else content
    return _table(rows, of_numbers), np.arange(1, len(rows) + 1)
