"""Sharing out a table's search by ranges of an attribute, so that a filter can skip shards."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.api.local import LocalBackend
from embertier.distributed.layout import Layout
from embertier.distributed.ranks import Ranks
from embertier.errors import BadValueError
from embertier.kernels.layout import Array
from embertier.search import filters
from embertier.search.attributes import Attributes
from embertier.search.cells import FLOAT, INTEGER, TIME, Cells
from embertier.search.values import Bound

_SAMPLE_BATCHES = 16


def _cells(attributes: Attributes, name: str) -> Cells | None:
    """Decimals go by their nearest floats, which keep their order and do not depend on a scale."""
    kind = attributes.types.get(name, pa.null())
    cells = Cells(pa.float64() if pa.types.is_decimal(kind) else kind)
    return cells if cells.kind in (INTEGER, FLOAT, TIME) and not cells.lists else None


def _values(attributes: Attributes, name: str, cells: Cells, keys: Array) -> tuple[Array, Array]:
    column = attributes.shown(keys, [name])[0]
    return cells.plain(column, True), np.asarray(column.is_valid())


def _quantiles(local: LocalBackend, table: str, name: str, count: int) -> list[Any]:
    """The cuts that give `count` ranges of about one size. Times are in nanoseconds."""
    batches = islice(local.rows.scan(table), _SAMPLE_BATCHES)  # in no order of use
    sample = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in batches)])
    attributes = local.indexes.attributes(table)
    if not (cells := _cells(attributes, name)):
        raise BadValueError(
            f"shards go by an attribute of numbers or times, and {name!r} is none; "
            f"the index has: {', '.join(attributes.types) or 'no attribute'}"
        )
    values, known = _values(attributes, name, cells, sample)
    values = np.sort(values[known & np.isfinite(values)])
    if not len(values):
        return [0] * (count - 1)
    return [cut * cells.tick for cut in values[np.arange(1, count) * len(values) // count].tolist()]


class Ranges:
    """Shard i has the values from cuts[i - 1] to just below cuts[i]. The first has the nulls."""

    def __init__(self, name: str, cuts: list[Any]) -> None:
        self._name, self._cuts = name, cuts

    def _in_units_of(self, cells: Cells) -> list[Any]:
        if cells.kind == FLOAT:
            return list(np.array(self._cuts, cells.values.dtype).tolist())
        return [-(-Fraction(cut) // cells.tick) for cut in self._cuts]

    def owners(self, attributes: Attributes, keys: Array) -> Array:
        owners = np.zeros(len(keys), np.int64)
        if cells := _cells(attributes, self._name):
            values, known = _values(attributes, self._name, cells, keys)
            for cut in self._in_units_of(cells):
                owners += known & (values >= cut)
        return owners

    def reached(self, attributes: Attributes, bound: Bound | None) -> Array:
        """Which shards a filter must be sent to. One always is, to find any mistake in it."""
        if not bound or not (cells := _cells(attributes, self._name)):
            return np.ones(len(self._cuts) + 1, bool)
        shards = filters.reached(bound, self._name, cells, self._in_units_of(cells))
        shards[0] |= not shards.any()
        return shards


def choose_ranges(
    local: LocalBackend, ranks: Ranks, layout: Layout, shard_by: Mapping[str, str]
) -> dict[str, Ranges]:
    """By table, from the first rank's sample."""
    wanted, count = {} if ranks.rank else shard_by, len(layout.holders)
    cuts = ranks.agreed(lambda: {t: _quantiles(local, t, by, count) for t, by in wanted.items()})
    return {table: Ranges(name, cuts[0][table]) for table, name in shard_by.items()}


def are_ours(
    layout: Layout, ranges: Mapping[str, Ranges], table: str, attributes: Attributes, keys: Array
) -> Array:
    """Which rows this rank searches, if all can read all: by an attribute's ranges, or by hash."""
    if table in ranges:
        return np.asarray(layout.holders[0] + ranges[table].owners(attributes, keys) == layout.rank)
    return np.asarray(layout.by_hash(keys) == layout.rank)
