"""A layer's call whose keys stay on the device, where all its tables are cached.

The host sees only the keys that the cache lacks, and so it can still make the rows of new ones.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from embertier.store.engine import Engine
from embertier.store.tiers.column import Change, Column, Form
from embertier.store.tiers.gpu.misses import Lot
from embertier.store.tiers.gpu.passes import Forward, Input, Listed
from embertier.train import vocabulary
from embertier.train.batch import columns_of, growing
from embertier.train.gradients import RowGradients
from embertier.train.vocabulary import Vocabulary


class DeviceGroup(NamedTuple):
    """Tables of one store, of any forms and modes. Table i pools the parts in parts[i]."""

    tables: list[tuple[str, Vocabulary]]
    forms: list[Form]
    means: list[bool]
    parts: list[range]


class _Unsummed(RowGradients):
    """Those of one table. A step takes them as they are, and all else has them summed first."""

    def __init__(self, listed: Listed, summed: Any, parts: range, dim: int) -> None:
        self.unsummed, self._summed, self._parts = (listed, parts), summed, parts
        self.dim, self.claimed, self._are_small, self.unscaled = dim, None, False, False

    @cached_property
    def _ours(self) -> tuple[Tensor, Tensor]:
        keys, sums, bounds = self._summed()
        span = slice(bounds[self._parts.start], bounds[self._parts.stop])
        self.unsummed = self._summed = None
        return keys[span], sums[span, : self.dim].contiguous()

    @cached_property
    def keys(self) -> Tensor:
        return self._ours[0]

    @cached_property
    def _values(self) -> Tensor:
        return self._ours[1]


class DevicePass:
    """`learning` says which tables want gradients. With `makes_rows`, those get new rows too."""

    def __init__(
        self, engine: Engine, group: DeviceGroup, learning: Sequence[bool], makes_rows: bool
    ) -> None:
        self._engine, self._group, self._learning = engine, group, learning
        self._growing = [t for t, learns in zip(group.tables, learning, strict=True) if learns]
        self._growing *= makes_rows

    def forward(self, given: Input) -> Tensor:
        """Float32 [batch, the sum of the parts' dims]."""
        engine, group, catalog = self._engine, self._group, self._engine.catalog
        owners, changes = [i for i, parts in enumerate(group.parts) for _ in parts], list[Change]()
        with growing(engine, self._growing):
            with catalog.reading.shared():
                columns = columns_of(catalog, group.tables, group.forms)
                tables = {catalog.table(name).rows: (name, words) for name, words in self._growing}
                grow = partial(self._grow, tables, changes) if tables else None
                parts = [columns[i] for i in owners], [group.means[i] for i in owners]
                assert catalog.gpu
                self._forward = forward = Forward(catalog.gpu, *parts, given, grow)
                if not changes:
                    forward.admit()
            if changes:  # a new row may be cached only once it is sure to exist
                engine.writer.apply(changes)
                with catalog.reading.shared():
                    forward.admit()
        return forward.take()

    def _grow(
        self, tables: dict[Column, tuple[str, Vocabulary]], changes: list[Change], lot: Lot
    ) -> None:
        if lot.column in tables and len(unknown := np.flatnonzero(~lot.found)):
            (name, words), given = tables[lot.column], (lot.keys[unknown], lot.uses[unknown])
            table = self._engine.catalog.table(name)
            admitted, stored, made = vocabulary.admit(self._engine, table, words, *given)
            lot.rows[unknown[admitted]], lot.found[unknown[admitted]] = stored, True
            changes += made

    def backward(self, gradients: Tensor) -> dict[int, RowGradients]:
        """By the table's place."""
        listed, group = Listed(self._forward, gradients), self._group
        summed = cache(listed.summed)
        return {
            i: _Unsummed(listed, summed, group.parts[i], group.forms[i].dim)
            for i, learns in enumerate(self._learning)
            if learns
        }
