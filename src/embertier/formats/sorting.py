"""Sorting a log by user and time, with only some of its rows in memory at once.

The rows are spooled in chunks while the distinct ids are collected. Then each chunk becomes a run
in order of user, and the runs are merged for a range of users at a time.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embertier.api.keys import hash_keys
from embertier.errors import BadValueError
from embertier.formats import cells, ids, times
from embertier.formats.spools import Scratch, Spool, Tables
from embertier.formats.tabular import Block, Sheet
from embertier.kernels.layout import Array
from embertier.store.tiers.pieces import spans

Blocks = Iterable[tuple[Path, Block]]


class Sorted(NamedTuple):
    """User i took items[taken[cuts[i]:cuts[i + 1]]], in that order. Ids are int64 or strings."""

    users: Array
    items: Array
    taken: Array
    ties: Array  # for each of `taken`, whether it has the user and the time of the one before
    cuts: Array
    time_checksum: int


class _Chunks:
    """The columns of users, items and any times. The first two are dictionaries of trimmed text."""

    def __init__(self, blocks: Blocks, names: Sequence[str], scratch: Scratch) -> None:
        self._names, self._tables, rows = names, Tables(scratch), Spool(scratch, np.int64)
        self._paths, self._ends = list[Path](), list[int]()
        self._texts: list[list[Any]] = [[], []]  # the first of each has no text twice
        self.witnesses: list[str | None] = [None] * len(names[2:])
        held, done = list[tuple[Path, Block]](), 0
        for path, block in blocks:
            rows.add(block.rows)
            self._paths.append(path)
            self._ends.append(rows.size)
            held.append((path, block))
            if rows.size - done >= scratch.rows:
                self._add(Sheet(held))
                held, done = [], rows.size
        if rows.size > done:
            self._add(Sheet(held))
        if not rows.size:
            raise BadValueError("the log has no row with a user and an item")
        self._rows = rows.whole()

    def _add(self, sheet: Sheet) -> None:
        columns = sheet.columns
        for i, texts in enumerate(self._texts):
            columns[i] = ids.id_text(columns[i], sheet.place(self._names[i])).dictionary_encode()
            texts.append(columns[i].dictionary)
            if sum(map(len, texts)) > 2 * len(texts[0]):
                texts[:] = [pa.chunked_array(texts).unique()]
        pairs = zip(self.witnesses, columns[2:], strict=True)
        self.witnesses = [known or times.witness(column) for known, column in pairs]
        self._tables.add(columns)

    def __iter__(self) -> Iterator[tuple[int, list[Any]]]:
        """Each with the number of rows before it."""
        before = 0
        for columns in self._tables:
            yield before, columns
            before += len(columns[0])

    def place(self, column: int, before: int = 0) -> cells.Place:
        def place(i: int) -> str:
            path = self._paths[bisect_right(self._ends, before + i)]
            return f"row {self._rows[before + i]} of {path}, column {self._names[column]!r}"

        return place

    def distinct(self, column: int, key_type: str | None) -> Array:
        """The ids of users or of items, in order."""
        texts = pa.chunked_array(self._texts[column]).unique()

        def place(i: int) -> str:
            found = ((n, chunk[column].dictionary_decode().index(texts[i])) for n, chunk in self)
            return next(self.place(column, n)(at.as_py()) for n, at in found if at.as_py() >= 0)

        try:
            return np.unique(ids.TextKeys(key_type)(texts, place))
        except BadValueError as error:
            raise BadValueError(str(error).removesuffix(", or pass --key-type str")) from None


class _Numbering:
    def __init__(self, distinct: Array) -> None:
        self._are_text = ids.are_text(distinct)
        self._keys = hash_keys(distinct) if self._are_text else distinct
        self._order = np.argsort(self._keys).astype(np.int32)
        self._keys = self._keys[self._order]

    def __call__(self, column: Any) -> Array:
        texts = column.dictionary
        keys = hash_keys(texts) if self._are_text else ids.integers(texts, str)
        numbers: Array = self._order[np.searchsorted(self._keys, keys)][column.indices.to_numpy()]
        return numbers


def _runs(chunks: _Chunks, users: Array, items: Array, scratch: Scratch) -> tuple[Tables, Array]:
    """Of numbers of users, numbers of items and times to sort by; and each user's count of rows."""
    runs, counts, kinds = Tables(scratch), np.zeros(len(users), np.int64), set()
    user_number, item_number = _Numbering(users), _Numbering(items)
    for before, (who, what, *when) in chunks:
        places = [chunks.place(2 + i, before) for i in range(len(when))]
        owners, moments = user_number(who), times.sort_keys(when, places, chunks.witnesses)
        kinds.add(tuple(moment.dtype.kind in "if" for moment in moments))
        if len(kinds) > 1:
            raise BadValueError(f"{places[0](0)}: the times are of another kind than those before")
        order = np.argsort(owners, kind="stable")
        runs.add([values[order] for values in (owners, item_number(what), *moments)])
        np.add.at(counts, owners, 1)
    return runs, counts


def by_user(
    blocks: Blocks, names: Sequence[str], key_types: Sequence[str | None], scratch: Scratch
) -> Sorted:
    """Among equal times, the order of the rows counts."""
    chunks = _Chunks(blocks, names, scratch)
    users, items = map(chunks.distinct, (0, 1), key_types)
    spooled, counts = _runs(chunks, users, items, scratch)
    del chunks
    runs, cuts = list(spooled), np.append(0, np.cumsum(counts))
    taken, ties, checksum = Spool(scratch, np.int32), Spool(scratch, bool), 0
    for span in spans(cuts, scratch.rows):
        parts = []
        for run in runs:
            start, stop = np.searchsorted(run[0].to_numpy(), np.array(span, np.int32)).tolist()
            parts.append([column[start:stop].to_numpy(zero_copy_only=False) for column in run])
        owners, numbers, *moments = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort([*moments, owners])
        is_tied = np.full(len(order) - 1, bool(moments))
        for values in (owners, *moments):
            is_tied &= values[order[1:]] == values[order[:-1]]
        for values in moments[-1:]:
            checksum += int(times.as_floats(values).view(np.uint64).sum())
        taken.add(numbers[order])
        ties.add(np.append(False, is_tied))
    return Sorted(users, items, taken.whole(), ties.whole(), cuts, checksum % 2**64)
