"""What the planner knows of a workload: its tables, its dense model and how it fills a cache."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embertier.kernels.layout import DTYPES, ROWWISE_ADAGRAD, Array, row_bytes, state_bytes

LOG_BATCH, MAX_TABLES = 2048, 1024


def width_of(dtype: str, dim: int, training: bool) -> int:
    """Of a row, in training with the state of row-wise Adagrad."""
    return row_bytes(DTYPES.index(dtype), dim) + training * state_bytes(ROWWISE_ADAGRAD, dim)


@dataclass(frozen=True)
class TableLoad:
    name: str
    rows: int
    dim: int
    ids_per_sample: float
    distinct_per_batch: float
    skew: float  # the exponent of Zipf's law
    drift: float | None  # the share of reads that moves to other keys, from one half to the next


@dataclass(frozen=True)
class Dense:
    """The rest of a DLRM."""

    features: int = 13
    bottom: tuple[int, ...] = (512, 256)
    top: tuple[int, ...] = (512, 256)
    interaction: str = "dot"
    cross_layers: int = 3
    cross_rank: int = 128

    def layers(self, dims: list[int]) -> list[tuple[int, int]]:
        """The inputs and outputs of each matrix."""
        joined, crossing = dims[0] + len(dims) * (len(dims) + 1) // 2, []
        if self.interaction == "dcn":
            joined = dims[0] + sum(dims)
            inner = min(self.cross_rank, joined)
            crossing = [(joined, inner), (inner, joined)] * self.cross_layers
        bottom = pairwise([max(self.features, 1), *self.bottom, dims[0]])
        return [*bottom, *crossing, *pairwise([joined, *self.top, 1])]


class Point(NamedTuple):
    """By table, in a cache that all tables share."""

    hit_rate: Array
    fetched: Array  # distinct missed keys in a batch
    held: Array  # rows


@dataclass
class Curves:
    """Each of `points` is [capacities, tables]. The capacities, in rows, rise from 0."""

    capacities: Array
    points: Point

    def sizes(self, costs: Array) -> Array:
        """The bytes of each capacity, if a cached row of each table costs so many."""
        held = self.points.held + 1e-9
        return np.maximum.accumulate(self.capacities * (held @ costs) / held.sum(1))

    def at(self, size_bytes: float, costs: Array) -> Point:
        steps = np.arange(len(self.capacities))
        sizes = np.log(self.sizes(costs) + costs.min())
        place = np.interp(np.log(size_bytes + costs.min()), sizes, steps)
        weights = (1 - np.abs(steps - place)).clip(0)
        return Point(*(weights @ curve for curve in self.points))


@dataclass
class Workload:
    name: str
    tables: list[TableLoad]
    batch_size: int
    dense: Dense | None
    curves: Curves
    # Of the data that was profiled, whose hit rates are those of one pass from an empty cache. A
    # described workload has none, and its hit rates are those that the cache settles at.
    samples: int | None = None
    rows_are_known: bool = True  # else there may be more than the data shows
    assumptions: list[str] = field(default_factory=list)

    @property
    def layers(self) -> list[tuple[int, int]]:
        return self.dense.layers([table.dim for table in self.tables]) if self.dense else []

    @property
    def weights(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.layers)

    def each(self, name: str) -> Array:
        return np.array([getattr(table, name) for table in self.tables], float)
