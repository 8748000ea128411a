"""Click logs as batches, in flat memory. The batches do not depend on the files' form."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.errors import BadValueError
from embertier.formats import cells, ids
from embertier.formats.click_schema import Schema, locate
from embertier.formats.tabular import FORMATS, Block, TableFile, check_format, regrouped
from embertier.formats.text import NO_HINTS, Hints
from embertier.kernels.layout import Array

SHUFFLE_ROWS = 1 << 16


@dataclass
class Clicks:
    labels: Array  # float32 [batch], or zeros if they were not asked for
    dense: Array  # float32 [batch, dense columns], with NaN for a missing value
    keys: Array  # column after column
    offsets: Array


class ClickLog:
    """Every file's columns are checked at once, so that none fails hours into a run."""

    def __init__(
        self, paths: Sequence[Path], schema: Schema, with_labels: bool, hints: Hints = NO_HINTS
    ) -> None:
        check_format(hints.format, FORMATS)
        self._schema, self._with_labels = schema, with_labels
        logs = [TableFile(path, schema.known, hints) for path in paths]
        self._files = [(log, *locate(schema, log, with_labels)) for log in logs if log.has_rows]

    def count(self, most: int) -> int:
        rows = 0
        for log, _, width in self._files:
            for block in log.blocks(width):
                if (rows := rows + len(block.rows)) >= most:
                    return most
        return rows

    def batches(
        self,
        size: int,
        seed: Sequence[int] = (),
        skip: int = 0,
        part: Callable[[int], slice] = slice,
    ) -> Generator[Clicks, None, None]:
        """All but the first `skip` batches. With a seed, neighbouring rows are shuffled.

        `part` picks a batch's rows by their number. A thread reads the next stretch meanwhile.
        """
        together = max(SHUFFLE_ROWS // size, 1) if seed else 1
        first, skip = divmod(skip, together)
        chunks = regrouped(self._rows(first * together * size), together * size, _joined)
        with ThreadPoolExecutor(1, "embertier-reader") as reader:
            coming = reader.submit(next, chunks, None)
            for number in itertools.count(first):
                if (chunk := coming.result()) is None:
                    return
                coming, order = reader.submit(next, chunks, None), np.arange(len(chunk))
                if seed:
                    np.random.default_rng([*seed, number]).shuffle(order)
                for start in range(skip * size, len(chunk), size):
                    rows = order[start : start + size]
                    yield as_clicks(self._schema, [chunk.take(rows[part(len(rows))])])
                skip = 0

    def _rows(self, skip: int) -> Iterator[Any]:
        for log, places, width in self._files:
            negatives: list[float] = []
            for block in log.blocks(width):
                if skip < len(block.rows):
                    yield self._converted(log, places, block, negatives).slice(skip)
                skip = max(skip - len(block.rows), 0)

    def _converted(
        self, log: TableFile, places: dict[str, int], block: Block, negatives: list[float]
    ) -> Any:
        def given(name: str) -> tuple[Any, cells.Place]:
            column = log.names[places[name]] if log.names else name
            place = cells.numbered("row", block.rows, f" of {log.path}, column {column!r}")
            return block.columns[places[name]], place

        for name in self._schema.ids if log.layout and not self._schema.is_criteo else ():
            if name not in self._schema.lists:
                ids.check_ungrouped(*given(name))
        labels = np.zeros(len(block.rows), np.float32)
        if self._with_labels:
            labels = _labels(*given(self._schema.label), negatives)
        return converted(self._schema, labels, given, log.decimal_commas)


def _labels(column: Any, place: cells.Place, negatives: list[float]) -> Array:
    """A file may have -1 in place of 0, but not beside it. `negatives` keeps which came first."""
    values = cells.labels(column)
    negatives[:] = negatives or values[values < 1][:1].tolist()
    if not (is_label := np.isin(values, [1, *negatives])).all():
        i = int(is_label.argmin())
        found = "missing" if column[i].as_py() in (None, "") else f"{column[i].as_py()!r:.40}"
        raise BadValueError(
            f"{place(i)}: the label is {found}; expected {negatives[0] if negatives else 0:.0f} or "
            "1, true or false, or yes or no"
        )
    return values.clip(0)


def converted(
    schema: Schema, labels: Array, given: Callable[[str], tuple[Any, Any]], decimal_commas: bool
) -> Any:
    """Labels, numbers and keys as a record batch. `given` has each column and its places."""
    columns = [labels, *(cells.numbers(*given(name), decimal_commas) for name in schema.dense)]
    for name in schema.ids:
        as_lists = partial(ids.key_lists, gap=schema.gaps.get(name, ""))
        columns.append(as_lists(*given(name)) if name in schema.lists else ids.keys(*given(name)))
    return pa.record_batch(columns, list(map(str, range(len(columns)))))


def as_clicks(schema: Schema, blocks: list[Any]) -> Clicks:
    """From record batches that `converted` gave."""
    rows = _joined(blocks) if len(blocks) > 1 else blocks[0]
    columns, border = rows.columns, 1 + len(schema.dense)
    numbers = np.stack([column.to_numpy() for column in columns[:border]], axis=1)
    keys, lengths = [], np.ones((len(columns) - border, len(rows)), np.int64)
    for bag_sizes, column in zip(lengths, columns[border:], strict=True):
        if isinstance(column, pa.LargeListArray):
            bag_sizes[:], column = np.diff(column.offsets), column.flatten()
        keys.append(column.to_numpy())
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return Clicks(numbers[:, 0].copy(), numbers[:, 1:].copy(), np.concatenate(keys), offsets)


def _joined(blocks: list[Any]) -> Any:
    return pa.Table.from_batches(blocks).combine_chunks().to_batches()[0]
