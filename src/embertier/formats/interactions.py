"""Who took which items, in order of time: from a log, or from one line for each user."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from embertier.errors import BadValueError
from embertier.formats import cells, columns, text, times
from embertier.formats.cells import Kind
from embertier.formats.columns import USUAL
from embertier.formats.layout import SEPARATORS
from embertier.formats.sorting import Sorted, by_user
from embertier.formats.spools import Scratch
from embertier.formats.tabular import FORMATS, Block, TableFile, about, check_format
from embertier.formats.text import NO_HINTS, Hints

SEQUENCES = "sequences"  # the format in which each line has a user, and then items
_TIME_NAMES = r"(?i)time|date|_at$", r"(?i)(^|_)(at|on|dt|ts|day)$"  # the surer ones first
_SETTLE = f"name its columns with --user and --item, or pass --format {SEQUENCES}"


class Columns(NamedTuple):
    """What the user named: a header's name, or a position from 0."""

    user: str | None = None
    item: str | None = None
    time: str | None = None


class Interactions(NamedTuple):
    rows: Sorted
    description: str
    columns: Columns  # as the user gave them
    scratch: Scratch


def _first_lines(file: TableFile) -> tuple[Any, int]:
    """The words of the first lines, past any titles above numbers, and where they begin."""
    assert file.layout
    rows, lines, *_ = text.words(file.layout.head, 1)
    are_numbers = np.asarray(cells.matches(pc.binary_join(rows, ""), "[-0-9]*"))
    start = int(np.argmax(are_numbers))
    start = start if start < 20 and are_numbers[start:].all() else 0
    return rows[start:], int(lines[start]) if len(lines) else 1


def _sequence_blocks(file: TableFile) -> Iterator[tuple[Path, Block]]:
    if not file.layout:
        raise BadValueError(f"{file.path} is no plain text, so it cannot be read as {SEQUENCES}")
    file.hints.tell(f"Reading {file.path} as {SEQUENCES}.")
    with about(file.path):
        for block, line in text.blocks(file.path, file.hints.encoding, _first_lines(file)[1]):
            rows, lines, *_ = text.words(block, line)
            owners = pc.list_parent_indices(items := pc.list_slice(rows, 1)).to_numpy()
            users = pc.list_element(rows, 0).take(owners)
            yield file.path, Block([users, items.flatten()], lines[owners])


def _as_sequences(file: TableFile) -> tuple[set[int], set[str]] | None:
    """The lengths of a file's lines and their users, unless it can only be a table."""
    names = {*map(columns.plain, file.names or ())}
    if not file.layout or (names & {*USUAL["user"]} and names & {*USUAL["item"]}):
        return None
    rows, start = _first_lines(file)
    users, lengths = set[str](), set[int]()
    with about(file.path):
        for block, line in text.blocks(file.path, file.hints.encoding, start):
            lines, before = text.words(block, line).cells, len(users)
            users.update(pc.list_element(lines, 0).to_pylist())
            lengths.update(lines.value_lengths().unique().to_pylist())
            if len(users) < before + len(lines):
                return None
    if len(lengths) == 1:  # more likely a table: with other names in its header, or row numbers
        second, last = (pc.list_element(rows, min(i, len(rows[0]) - 1)) for i in (1, max(lengths)))
        is_numeric = cells.share(rows[0].values, "[-0-9]*") == 1
        if not is_numeric or (times.seems_time(last) and not times.seems_time(second)):
            return None
    if file.width > 2 and any(" " in cell for row in file.layout.rows for cell in row):
        if file.names:
            return None
        raise BadValueError(
            f"{file.path} is a table with {file.width} cells a row between "
            f"{SEPARATORS[file.separator]}, whose first column never repeats, so it may not be "
            f"the user; {_SETTLE}"
        )
    return lengths, users


def _are_sequences(files: Sequence[TableFile]) -> bool:
    """One layout holds for all files. In sequences, each line starts with another user."""
    shapes = list(map(_as_sequences, files))
    lengths = {length for shape in shapes if shape for length in shape[0]}
    if None in shapes:
        for file, shape in zip(files, shapes, strict=True):
            if shape and max(shape[0]) > max(other.width for other in files if other is not file):
                table = files[shapes.index(None)].path
                raise BadValueError(
                    f"{file.path} has a user a line, and {table} is a table; {_SETTLE}"
                )
        return False
    users = [user for shape in shapes if shape for user in shape[1]]
    if len(lengths) == 1 and max(lengths) > 2 and len(set(users)) < len(users):
        raise BadValueError(f"{files[0].path} may be a table, or have a user a line; {_SETTLE}")
    return max(lengths, default=0) > 2


def _time_columns(file: TableFile, sample: list[Any], used: Sequence[int]) -> list[int]:
    """By a usual name, or else the only column like a time. A finer one may follow a date."""
    others = [i for i in range(len(sample)) if i not in used]
    dated = [i for i in others if times.seems_time(sample[i])]
    sure, possible = (
        [i for i in dated if not file.names or re.search(name, file.names[i])]
        for name in _TIME_NAMES
    )
    alike = sure or possible
    chosen = columns.named(file.names or (), None, USUAL["time"])
    date, time = (columns.position(name, file.labels) for name in ("date", "time"))
    if date is not None and time is not None and times.is_clock(sample[time]):
        return [date, time]
    found = [chosen] if chosen is not None else alike if len(alike) == 1 else []
    is_date = found and "date" in columns.plain(file.labels[found[0]])
    if is_date and times.are_days(sample[found[0]]):
        found += [i for i in alike if i not in found and not times.are_days(sample[i])][:1]
    likely = [i for i in dated if i in possible + sure or cells.kind_of(sample[i]) == Kind.DATE]
    if unused := [file.labels[i] for i in likely if i not in found]:
        file.hints.tell(f"The times in {columns.listed(unused)} are not used; see --time.")
    return found


def _places(file: TableFile, given: Columns) -> list[int]:
    """The columns of the users, the items and any times."""
    names, sample, used = file.labels, file.sample(), []
    if file.width == 1:
        raise BadValueError(f"{file.path} has one column; separate its cells by commas or tabs")
    for i, role in enumerate(given._fields[: 2 + bool(given.time)]):
        name = given[i]
        place = columns.named(names, name, USUAL[role]) if name or file.names else i
        problem = f"no column {name!r}" if name else f"no column of {role}s with a usual name"
        if not (name or file.names) and file.width > 2 and times.are_surely_times(sample[i]):
            place, problem = None, f"times in column {i}, where the {role} usually is"
        if place is None:
            raise BadValueError(
                f"{file.path} has {problem}; give --{role} one of: {', '.join(names[:40])}"
            )
        used.append(place)
    used += [] if given.time else _time_columns(file, sample, used)
    if len(set(used)) < len(used):
        raise BadValueError(
            f"{file.path}: the user, the item and the time must be different columns"
        )
    return used


def _table_blocks(
    files: Sequence[TableFile], given: Columns, first: list[int]
) -> Iterator[tuple[Path, Block]]:
    for file in files:
        is_alike = file is files[0] or (not file.names and file.width == files[0].width)
        if len(places := first if is_alike else _places(file, given)) != len(first):
            raise BadValueError("some of the files have a column of times, and some have none")
        for block in file.blocks():
            yield file.path, Block([block.columns[i] for i in places], block.rows)


def read_interactions(
    paths: Sequence[Path],
    given: Columns,
    hints: Hints = NO_HINTS,
    scratch: Scratch = Scratch(),  # noqa: B008  (it is frozen)
    key_types: Sequence[str | None] = (None, None),
) -> Interactions:
    """`key_types` are those of a store's users and items, if the ids must fit them."""
    check_format(hints.format, (*FORMATS, SEQUENCES))
    known = [*chain(*USUAL.values()), *filter(None, given)]
    files = [TableFile(path, known, hints) for path in paths]
    # A single line of words is taken for a header.
    files = [f for f in files if f.has_rows or (f.width > 2 and hints.format == SEQUENCES)]
    if not files:
        raise BadValueError(f"{paths[0]} has no rows")
    if hints.format == SEQUENCES or (not any(given) and _are_sequences(files)):
        names = ["user", "item"]
        blocks: Iterator[tuple[Path, Block]] = chain.from_iterable(map(_sequence_blocks, files))
        description = "Each line has a user, and then items in order of time."
    else:
        places = _places(files[0], given)
        names = [files[0].labels[i] for i in places]
        blocks = _table_blocks(files, given, places)
        time = " and ".join(names[2:]) or "none, so the order of the rows counts (see --time)"
        description = f"User: {names[0]}; item: {names[1]}; time: {time}."
    return Interactions(by_user(blocks, names, key_types, scratch), description, given, scratch)
