"""A layer's call on its tables, from the forward pass to the backward pass."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from embertier.kernels.layout import Array
from embertier.store.engine import Engine
from embertier.train.bags import Bags
from embertier.train.batch import Batch
from embertier.train.gradients import RowGradients
from embertier.train.pooling import Group, Pooled, Work, work_for


@dataclass
class Call:
    group: Group
    bags: Bags
    learning: list[bool]  # for each table, whether it wants gradients
    makes_rows: bool  # for the unknown keys of those that do
    uses: Array | None = None  # how often each id was seen, if others have deduped them


class Delivery(NamedTuple):
    """The gradients of a table, which is named by its call's place and its own in that group."""

    call: int
    table: int
    gradients: RowGradients


class Pass(Protocol):
    """All lists have an entry for each call."""

    works: list[Work]

    def forward(self, keep_rows: Sequence[bool]) -> list[Pooled]:
        """Call this once."""

    def backward(self, gradients: Sequence[Tensor], begun: Collection[str]) -> list[Delivery]:
        """From the pooled rows' gradients. Servers add them to what they hold of `begun` tables."""


class LocalPass:
    def __init__(self, engine: Engine, calls: Sequence[Call]) -> None:
        self._learning = [call.learning for call in calls]
        self._batches: list[Batch] = []
        self.works: list[Work] = []
        for call in calls:
            group, bags = call.group, call.bags
            learning = call.learning if call.makes_rows else []
            batch = Batch(engine, group.tables, group.form, bags, group.bounds(bags), learning)
            if call.uses is not None:
                batch.uses = np.bincount(batch.distinct.inverse, call.uses).astype(np.int64)
            self._batches.append(batch)
            self.works.append(work_for(group, bags, batch.distinct, engine.catalog.ram.workers))

    def forward(self, keep_rows: Sequence[bool]) -> list[Pooled]:
        jobs = zip(self.works, self._batches, keep_rows, strict=True)
        return [work.pool_batch(batch, keep) for work, batch, keep in jobs]

    def backward(self, gradients: Sequence[Tensor], begun: Collection[str] = ()) -> list[Delivery]:
        return [
            Delivery(i, j, rows)
            for i, learning in enumerate(self._learning)
            if any(learning)
            for j, rows in enumerate(self.works[i].spread(gradients[i], self._batches[i]))
            if learning[j]
        ]
