"""A file of items' attributes, as CSV, Parquet or JSON, with their types found."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.formats import cells, log_cells
from embertier.formats.interactions import USUAL, column_named, id_text
from embertier.formats.logs import Log, Sheet, reading
from embertier.formats.sniff import open_text
from embertier.formats.times import timestamps
from embertier.search.attributes import TEXTS

_ID_NAMES = (*USUAL["item"][:9], "key", "id", *USUAL["item"][9:])
_PANDAS_INDEX = r"|Unnamed: 0|__index_level_0__"
_UNNAMED = "attributes"  # what a JSON object has for each id, unless that is an object too


def _is_by_column(content: dict[str, Any]) -> bool:
    """As pandas writes it: {column: {row: value}}."""
    named = column_named(list(content), None, _ID_NAMES) is not None
    return named and all(isinstance(own, dict) for own in content.values())


def _is_wrapped(content: dict[str, Any]) -> bool:
    """As in {"items": [{...}]}, or in pandas' orient="split"."""
    firsts = (own[0] for own in content.values() if isinstance(own, list) and own)
    return any(isinstance(first, dict | list) for first in firsts)


def _json_lines(file: Iterable[str]) -> list[Any]:
    rows = []
    for number, line in enumerate(file, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}, column {error.colno}: {error.msg}") from None
    return rows


def _from_json(path: Path) -> tuple[list[str], Sheet]:
    """An object with an entry for each id, a list of objects, or an object on each line."""
    with reading(path), open_text(path) as file:
        lines = {".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes))
        rows = _json_lines(file) if lines else json.load(file)
        if isinstance(rows, dict) and _is_wrapped(rows):
            raise ValueError(f"its items lie under {', '.join(rows):.60}; save a list of objects")
        if isinstance(rows, dict) and _is_by_column(rows):
            places = dict.fromkeys(place for column in rows.values() for place in column)
            rows = [{name: column.get(place) for name, column in rows.items()} for place in places]
        elif isinstance(rows, dict):
            rows = [
                {"key": key, **(own if isinstance(own, dict) else {_UNNAMED: own})}
                for key, own in rows.items()
            ]
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise ValueError("expected an object with an entry for each id, or a list of objects")
    names, columns = list({name: None for row in rows for name in row}), []
    for name in names:
        try:
            columns.append(pa.array([row.get(name) for row in rows]))
        except (pa.ArrowException, OverflowError) as error:
            raise BadValueError(f"{path}: {name!r} must have values of one type: {error}") from None
    return names, Sheet(columns, [path], np.zeros(len(rows), int), np.arange(len(rows)) + 1)


def _typed(text: Any, place: cells.Place, decimal_commas: bool) -> Any:
    """Text stays text unless all of it is of another type. So does 007, which would lose digits."""
    if (known := log_cells.present(text)).null_count == len(text):
        return pa.nulls(len(text))

    def all_are(pattern: str) -> bool:
        return bool(
            pc.all(pc.match_substring_regex(known, f"^({pattern})$", ignore_case=True)).as_py()
        )

    if all_are("true|false"):
        return known.cast(pa.bool_())
    if all_are(r"-?(0|[1-9][0-9]{0,17})"):
        return known.cast(pa.int64())
    if all_are(cells.NUMBER.pattern) and not all_are(cells.WHOLE.pattern):
        log_cells.numbers(known.fill_null(""), place, decimal_commas)  # refuses an unclear comma
        return pc.replace_substring(known, ",", ".").cast(pa.float64())
    if log_cells.kind_of(known) == log_cells.Kind.DATE:
        times = timestamps(known, place(0))
        return times if times.null_count == known.null_count else text
    return text


def _column(column: Any, place: cells.Place, untyped: bool, decimal_commas: bool) -> Any:
    if column.type not in TEXTS:
        return column
    text = column.cast(pa.string())
    if untyped:
        text = pc.utf8_trim_whitespace(text)
        text = pc.if_else(pc.equal(text, ""), None, text)
    in_brackets = untyped and pc.all(pc.match_substring_regex(text, r"^\[.*\]$")).as_py()
    if in_brackets or pc.any(pc.match_substring(text, "|")).as_py():
        lists = log_cells.text_lists(text) if in_brackets else pc.split_pattern(text, "|")
        items = pc.utf8_trim_whitespace(lists.values)
        kept = np.asarray(pc.not_equal(items, ""))
        offsets = np.append(0, np.cumsum(kept))[lists.offsets].astype(np.int32)
        items = _typed(items.filter(kept), lambda _: place(0), decimal_commas)
        return pa.ListArray.from_arrays(offsets, items, mask=text.is_null())
    if untyped:
        return _typed(text, place, decimal_commas)
    with suppress(pa.ArrowInvalid):  # JSON has no dates of its own
        return (
            text.cast(pa.timestamp("us"))
            if log_cells.kind_of(text) == log_cells.Kind.DATE
            else text
        )
    return text


def read_items(path: Path, key_type: str, id_column: str | None) -> tuple[dict[str, Any], str]:
    """Columns for `set_attributes`, and the ids' own name. With no usual one, they come first."""
    untyped = decimal_commas = False
    if {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)):
        names, sheet = _from_json(path)
    else:
        log = Log(path, {*_ID_NAMES, *([id_column.casefold()] if id_column else [])})
        if not log.names:
            raise BadValueError(f"{path} needs a header that names its columns")
        names, sheet = [name.strip() for name in log.names], log.whole(range(log.width))
        untyped, decimal_commas = log.is_text, log.decimal_commas
    if not len(sheet.rows):
        raise BadValueError(f"{path} has no rows")
    if (own := column_named(names, id_column, _ID_NAMES)) is None:
        if id_column or re.fullmatch(_PANDAS_INDEX, names[0]):
            raise BadValueError(
                f"give --items-key the column of ids in {path}, one of: {', '.join(names[:40])}"
            )
        own = 0
    place = sheet.place(names[own])
    result = {"key": cells.TextKeys(key_type)(id_text(sheet.columns[own], place), place)}
    firsts = np.unique(result["key"], return_index=True)[1]
    if len(again := np.setdiff1d(np.arange(len(sheet.rows)), firsts)):
        raise BadValueError(
            f"{place(again[0])}: this id came before; put its values in one row, as a|b"
        )
    for i, (name, column) in enumerate(zip(names, sheet.columns, strict=True)):
        if name in result and i != own:
            raise BadValueError(f"{path} has a second column {name!r}; rename it")
        if i != own and not re.fullmatch(_PANDAS_INDEX, name):
            result[name] = _column(column, sheet.place(name), untyped, decimal_commas)
    return result, names[own]
