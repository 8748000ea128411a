"""Who took which items, in order of time: from a log, or from one line for each user."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.formats import cells, log_cells
from embertier.formats.logs import Log, Sheet, reading
from embertier.formats.sniff import head_of, open_text
from embertier.formats.times import timestamps
from embertier.kernels.layout import Array

_THINGS = ("item", "movie", "product", "article", "book", "track", "song", "video", "game")
_PEOPLE = ("user", "customer", "visitor", "reviewer", "member", "session")
USUAL = {
    "user": (*(f"{own}id" for own in _PEOPLE), *_PEOPLE, "uid"),
    "item": (*(f"{own}id" for own in _THINGS), *_THINGS, "iid", "asin", "sku", "isbn"),
    "time": (
        *("timestamp", "time", "datetime", "date", "ts", "eventtime", "eventtimestamp"),
        *("eventdate", "createdat", "unixtime", "unixreviewtime", "tdat"),
    ),
}
_GAPS = r"[\s,;|]+"
_LEAST_UNIX_TIME = 1e7


class Columns(NamedTuple):
    """What the user named: a header's name, or a position from 0."""

    user: str | None = None
    item: str | None = None
    time: str | None = None


@dataclass
class Interactions:
    """User i took items[taken[cuts[i]:cuts[i + 1]]], in that order. Ids are int64 or strings."""

    users: Array
    items: Array
    taken: Array
    cuts: Array
    description: str
    columns: Columns  # as the user gave them


def _plain(name: str) -> str:
    """Letter case, spaces and underscores make no difference, nor does RecBole's ":token"."""
    return re.sub(r":(token|float)$|[\W_]", "", name.casefold())


def column_named(names: Sequence[str], given: str | None, usual: Sequence[str]) -> int | None:
    if given in names:
        return names.index(given)
    if given and given.isascii() and given.isdecimal() and int(given) < len(names):
        return int(given)
    known, wanted = list(map(_plain, names)), map(_plain, [given] if given else usual)
    return next((known.index(own) for own in wanted if own in known), None)


def id_text(column: Any, place: cells.Place) -> Any:
    if pa.types.is_nested(column.type):
        raise BadValueError(f"{place(0)}: it has several values, and an id is one")
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.large_string())).fill_null("")
    except pa.ArrowException:
        raise BadValueError(f"{place(0)}: ids must be integers or text") from None
    if (i := pc.index(pc.is_in(text, log_cells.MISSING_IDS.cast(text.type)), True).as_py()) < 0:
        i = pc.index(text, "").as_py()
    if i >= 0:
        raise BadValueError(f"{place(i)}: the id is missing")
    return text


def _numbered(column: Any, place: cells.Place) -> tuple[Array, Array]:
    """The distinct ids in order, and each row's number among them."""
    coded = id_text(column, place).dictionary_encode()
    rows = coded.indices.to_numpy()
    try:
        ids = cells.TextKeys(None)(coded.dictionary, lambda i: place(int(np.argmax(rows == i))))
    except BadValueError as error:
        raise BadValueError(str(error).removesuffix(", or pass --key-type str")) from None
    distinct, inverse = np.unique(ids, return_inverse=True)
    return distinct, inverse.astype(np.int32)[rows]


def _times(column: Any, place: cells.Place) -> Array:
    """Numbers that rise with time."""
    if not pa.types.is_temporal((given := column).type):
        column = log_cells.present(column)
        is_number = pc.match_substring_regex(column, f"^{cells.NUMBER.pattern}$", ignore_case=True)
        if not pc.mean(is_number).as_py() or pc.mean(is_number).as_py() < 0.5:
            column = timestamps(column, place(0))
        else:
            column = pc.if_else(is_number, pc.replace_substring(column, ",", "."), None)
            whole = pc.all(pc.match_substring_regex(column, "^[0-9]{1,18}$")).as_py()
            column = column.cast(pa.int64() if whole else pa.float64())
    if column.null_count:
        bad = pc.index(column.is_null(), True).as_py()
        found = f"{given[bad].as_py()!r:.40}" if given[bad].as_py() else "missing"
        raise BadValueError(f"{place(bad)}: the time is {found}; expected a plain number or a date")
    times: Array = column.to_numpy(zero_copy_only=False)
    return times


def _lines(path: Path) -> Sheet | None:
    """A file in which each line is a new user and then items, as columns of users and items."""
    firsts = [re.split(_GAPS, line.strip())[0] for line in head_of(path) if line.strip(" \t,;|\n")]
    if len(set(firsts)) < len(firsts):
        return None
    with open_text(path) as file:
        lines = pc.utf8_trim(pa.array(file.read().split("\n"), pa.large_string()), " \t,;|")
    is_row = np.asarray(pc.not_equal(lines, ""))
    numeric = np.asarray(pc.match_substring_regex(lines, r"^[-0-9\s,;|]*$"))
    start = int(np.argmax(numeric & is_row))
    rows = np.flatnonzero(is_row)
    rows = rows[rows >= start] if start < 20 and numeric[start:].all() else rows  # past any title
    words = pc.split_pattern_regex(lines.take(rows), _GAPS)
    users, items = pc.list_element(words, 0), pc.list_slice(words, 1)
    if pc.count_distinct(users).as_py() < len(users) or len(items.flatten()) <= len(users):
        return None
    if pc.count_distinct(items.value_lengths()).as_py() == 1:
        lasts = pc.list_element(words, len(words[0]) - 1)
        if not numeric[rows[0]] or (
            _seems_time(lasts) and not _seems_time(pc.list_element(words, 1))
        ):
            return None  # more likely a table: with other names in its header, or with row numbers
    owners = pc.list_parent_indices(items).to_numpy()
    return Sheet(
        [users.take(owners), items.flatten()], [path], np.zeros_like(owners), rows[owners] + 1
    )


def _time_columns(log: Log, others: Sequence[int | None]) -> list[int]:
    """By a usual name, or else the only column whose name or values are like a time's."""
    names = list(map(_plain, log.names or ()))
    if "date" in names and "time" in names:
        first = next(log.blocks(log.width)).columns[names.index("time")][0].as_py()
        if re.match(r"\s*[0-9]+:[0-9]", str(first)):
            return [names.index("date"), names.index("time")]
    if (usual := column_named(names, None, USUAL["time"])) is not None:
        return [usual]
    alike = [
        i
        for i, column in enumerate(next(log.blocks(log.width)).columns)
        if i not in others
        and (not log.names or re.search(r"(?i)time|date|_at$", log.names[i]))
        and _seems_time(column)
    ]
    return alike if len(alike) == 1 else []


def _read(path: Path, given: Columns) -> tuple[Sheet, list[str]]:
    """The users, the items and any times, and the names of their columns."""
    log = Log(path, {*chain(*USUAL.values()), *(name.casefold() for name in given if name)})
    if not log.has_rows():
        raise BadValueError(f"{path} has no rows")
    names = log.names or [str(i) for i in range(log.width)]
    places = [column_named(names, own, USUAL[role]) for role, own in given._asdict().items()]
    if None in places[:2] and not any(given) and log.is_text:
        with reading(path):
            if sheet := _lines(path):
                return sheet, []
    if log.width == 1:
        raise BadValueError(f"{path} has one column; separate its cells by commas or tabs")
    if not log.names:
        places[:2] = (i if given[i] is None else places[i] for i in (0, 1))
    for (role, own), place in zip(given._asdict().items(), places, strict=True):
        if place is None and (own or role != "time"):
            problem = f"no column {own!r}" if own else f"no column of {role}s with a usual name"
            raise BadValueError(
                f"{path} has {problem}; give --{role} one of: {', '.join(names[:40])}"
            )
    used = [place for place in places[: 3 if given.time else 2] if place is not None]
    used += [] if given.time else _time_columns(log, used)
    if len(set(used)) < len(used):
        raise BadValueError(f"{path}: the user, the item and the time must be different columns")
    sheet = log.whole(used)
    if len(used) == 4:  # a date, and a time of day
        sheet.columns[2:] = [
            pc.binary_join_element_wise(*(c.cast(pa.string()) for c in sheet.columns[2:]), " ")
        ]
    return sheet, [names[i] for i in used]


def _seems_time(column: Any) -> bool:
    kind = log_cells.kind_of(column)
    if kind in (log_cells.Kind.WHOLE, log_cells.Kind.FRACTION):
        digits = pc.utf8_length(pc.replace_substring_regex(log_cells.present(column), "[.,].*", ""))
        return bool(10 ** pc.min(digits).as_py() > _LEAST_UNIX_TIME)
    return kind == log_cells.Kind.DATE


def read_interactions(paths: Sequence[Path], given: Columns) -> Interactions:
    sheets, (names, *_) = zip(*(_read(path, given) for path in paths), strict=True)
    if len({len(own.columns) for own in sheets}) > 1:
        raise BadValueError("some of the files have a column of times, and some have none")
    sheet = Sheet.joined(sheets)
    description = "Each line has a user, and then items in order of time."
    if names:
        time = " and ".join(names[2:]) or "none, so the order of the rows counts (see --time)"
        description = f"User: {names[0]}; item: {names[1]}; time: {time}."
    places = [sheet.place(name) for name in names or ("user", "item")]
    users, owners = _numbered(sheet.columns[0], places[0])
    items, taken = _numbered(sheet.columns[1], places[1])
    times = [_times(column, places[2]) for column in sheet.columns[2:]]
    cuts = np.append(0, np.cumsum(np.bincount(owners)))
    return Interactions(users, items, taken[np.lexsort([*times, owners])], cuts, description, given)
