"""A file of items' attributes, with their types found."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadTypeError, BadValueError
from embertier.formats import cells, columns, ids
from embertier.formats.cells import NUMBER, WHOLE, Kind
from embertier.formats.tabular import Sheet, TableFile
from embertier.formats.text import NO_HINTS, Hints
from embertier.formats.times import timestamps
from embertier.search.attributes import check_types

_ID_NAMES = (*columns.USUAL["item"][:9], "key", "id", *columns.USUAL["item"][9:])
_TITLES = ("title", "name", "description")  # in which a bar is seldom more than a letter


def _typed(text: Any, place: cells.Place, decimal_commas: bool) -> Any:
    """Text stays text unless all of it is of another type. So does 007, which would lose digits."""
    if (known := cells.present(text)).null_count == len(text):
        return pa.nulls(len(text))
    if cells.share(known, "true|false") == 1:
        return known.cast(pa.bool_())
    if cells.share(known, r"-?(0|[1-9][0-9]{0,17})") == 1:
        return known.cast(pa.int64())
    if cells.share(known, NUMBER.pattern) == 1 > cells.share(known, WHOLE.pattern):
        cells.numbers(known.fill_null(""), place, decimal_commas)  # refuses an unclear comma
        return pc.replace_substring(known, ",", ".").cast(pa.float64())
    return _dated(text, place)


def _dated(text: Any, place: cells.Place) -> Any:
    if cells.share(known := cells.present(text), cells.DATE) <= 0.9:
        return text
    times = timestamps(known, place)
    return times if times.null_count == known.null_count else text


def _column(
    column: Any, name: str, place: cells.Place, file: TableFile, is_list: bool, is_text: bool
) -> Any:
    if column.type not in cells.TEXTS:
        return column
    text, declared = column.cast(pa.string()), file.types.get(name, "")
    if file.layout:
        text = pc.utf8_trim_whitespace(text)
        text = pc.if_else(pc.is_in(text, pa.array(["", *cells.NULLS])), None, text)
    is_title = columns.plain(name) in _TITLES and cells.share(text, r".*\S\|\S.*|\[.*\]") < 0.5
    may_be_list = not (declared or is_title or is_text)
    is_sequence = declared.endswith("_seq")
    if is_list or is_sequence or (may_be_list and cells.kind_of(text) in (Kind.LIST, Kind.VECTOR)):
        lists = cells.text_lists(text, " " if is_sequence else cells.gap_of(text, is_list))
        if cells.share(text, r".*\|.*") and cells.share(text, r"\[.*\]") < 1:
            lists = pc.split_pattern(text, "|")  # and "(none)" among them keeps its brackets
        parts = pc.utf8_trim_whitespace(lists.values)
        kept = np.asarray(pc.not_equal(parts, ""))
        offsets = np.append(0, np.cumsum(kept))[lists.offsets].astype(np.int32)
        parts = parts.filter(kept)
        parts = parts if is_text else _typed(parts, lambda _: place(0), file.decimal_commas)
        return pa.ListArray.from_arrays(offsets, parts, mask=text.is_null())
    if is_text:
        return text
    if file.layout:
        typed = _typed(text, place, file.decimal_commas)
        if typed.type in cells.TEXTS and cells.kind_of(text) == Kind.FRACTION:
            i = cells.first(pc.invert(cells.matches(cells.present(text), NUMBER.pattern)))
            file.hints.tell(f"Kept as text: {place(i)}: {text[i].as_py()!r:.40} is no number.")
        return typed
    with suppress(BadValueError):  # here it is text for sure, and may stay so
        return _dated(text, place)
    return text


def _keys(column: Any, place: cells.Place, key_type: str, file: TableFile) -> tuple[Any, Any]:
    """The keys, and their rows. If the log's ids are integers, a word cannot be among them."""
    text = ids.id_text(column, place)
    may_be_in_log = np.asarray(cells.matches(text, r"[-+.,0-9e\pZ]*[0-9]")) | (key_type == "str")
    rows = np.flatnonzero(may_be_in_log)
    if len(words := np.flatnonzero(~may_be_in_log)):
        file.hints.tell(
            f"The log's ids are integers, so rows with others are left out: {len(words):,}, from "
            f"{place(words[0])}: {text[words[0]].as_py()!r:.40}."
        )
    keys = ids.TextKeys(key_type)(text.take(rows), lambda i: place(rows[i]))
    if len(again := np.setdiff1d(np.arange(len(keys)), np.unique(keys, return_index=True)[1])):
        raise BadValueError(
            f"{place(rows[again[0]])}: this id came before; put its values in one row, as a|b"
        )
    return keys, rows


def read_items(
    path: Path,
    key_type: str,
    id_column: str | None,
    hints: Hints = NO_HINTS,
    given_names: Sequence[str] = (),
    lists: Sequence[str] = (),
    stored: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], str]:
    """Columns for `set_attributes`, and the ids' own name. With no usual one, they come first.

    A column that is among the `stored` types takes its name from there, and stays text or lists.
    """
    file = TableFile(path, [*_ID_NAMES, *filter(None, [id_column])], hints)
    if given_names:
        file.rename(given_names)
    if not (blocks := [(path, block) for block in file.blocks()]):
        raise BadValueError(f"{path} has no rows")
    sheet, names = Sheet(blocks), file.names or [f"{columns.UNNAMED}{i}" for i in file.labels]
    key = columns.named(names, id_column, _ID_NAMES)
    if key is None and (id_column or columns.is_index(names[0])):
        raise BadValueError(
            f"give --items-key the column of ids in {path}, one of: {', '.join(names[:40])}"
        )
    listed = [columns.named(names, name, ()) for name in lists]
    if None in listed:
        raise BadValueError(f"--lists takes columns of {path}: {', '.join(names[:40])}")
    keys, rows = _keys(sheet.columns[key := key or 0], sheet.place(names[key]), key_type, file)
    result = {"key": keys}
    for i, (name, column) in enumerate(zip(names, sheet.columns, strict=True)):
        if i == key or (columns.is_index(name) and not re.match("Unnamed: [1-9]", name)):
            continue
        kind = pa.null()
        if stored and (place := columns.position(name, list(stored))) is not None:
            name, kind = list(stored.items())[place]
        if name in result:
            raise BadValueError(f"{path} has a second column {name!r}; rename it")
        is_list = i in listed or pa.types.is_large_list(kind)
        is_text = getattr(kind, "value_type", kind) in cells.TEXTS
        found = _column(column.take(rows), name, sheet.place(name, rows), file, is_list, is_text)
        try:
            check_types({name: found})
            result[name] = found
        except BadTypeError:
            hints.tell(f"The column {name!r} is left out: no attribute can be {column.type!s:.60}.")
    return result, names[key]
