"""What every reader gives and every writer takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from embertier.api.table import Table
from embertier.errors import BadValueError
from embertier.formats.text import NO_HINTS, Hints
from embertier.kernels.layout import MAX_DIM, Array

_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 1 << 16


def batch_rows(dim: int) -> int:
    if not 1 <= dim <= MAX_DIM:
        raise BadValueError(f"its rows have {dim} values, and a table's have 1 to {MAX_DIM}")
    return min(_BATCH_BYTES // (4 * dim), _MAX_BATCH_ROWS)


@dataclass
class Batch:
    keys: Array | None  # integers or strings; None stands for the row numbers
    rows: Array  # [n, dim]


@dataclass
class Reading:
    """What the user said about a file, and what its reader has found out."""

    table: str
    key_column: str | None = None
    tensor: str | None = None
    key_type: str | None = None  # None lets the file decide
    hints: Hints = NO_HINTS
    total: int | None = None  # rows, where the file tells
    keys_from: str = "the row numbers"
    keys_guessed: bool = False  # then a key that repeats shows that the guess was wrong
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def take_keys_from(self, what: str, name: str) -> None:
        self.keys_from = f"the {what} {name!r}" if name.strip() else "the unnamed first column"
        certain = name.strip().casefold() in ("key", "keys", "id", "ids")
        self.keys_guessed = self.key_column is None and not certain


class Export:
    """A table that a writer may go through several times, always in the same order.

    The store must not change meanwhile.
    """

    def __init__(
        self,
        table: Table,
        as_hashes: bool,
        advance: Callable[[int], None],
        escape_formulas: bool = False,
    ) -> None:
        self.escape_formulas = escape_formulas
        self.formulas = 0  # keys that a spreadsheet would run
        self._table, self._advance = table, advance
        self.count, self.dim = len(table), table.dim
        self.strings = table.key_type == "str" and not as_hashes
        # Whether the keys are exactly the row numbers. Such a table is written in their order.
        self.numbered = not self.strings and all(
            keys.min() >= 0 and keys.max() < self.count for keys, _ in table.scan()
        )

    def _scan(self) -> Iterator[tuple[Array, Array]]:
        if not self.numbered:
            yield from self._table.scan()
            return
        step = batch_rows(self.dim)
        for start in range(0, self.count, step):
            keys = np.arange(start, min(start + step, self.count))
            yield keys, self._table.lookup(keys)

    def _original(self, keys: Array) -> Array:
        if not self.strings:
            return keys
        ids = self._table.ids(keys)
        if None in ids:
            raise BadValueError(
                f"the key {keys[ids.index(None)]} was written as a hash, so its string is unknown; "
                "pass --key-type int to export all keys as hashes"
            )
        return np.array(ids, object)

    def key_batches(self) -> Iterator[Array]:
        return (self._original(keys) for keys, _ in self._scan())

    def row_batches(self) -> Iterator[Array]:
        return (rows for _, rows in self._counted())

    def batches(self) -> Iterator[tuple[Array, Array]]:
        return ((self._original(keys), rows) for keys, rows in self._counted())

    def _counted(self) -> Iterator[tuple[Array, Array]]:
        done = 0
        for keys, rows in self._scan():
            yield keys, rows
            self._advance(done := done + len(keys))
