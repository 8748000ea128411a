"""Training on the store of this process."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embertier.store.engine import Engine
from embertier.store.upkeep.warming import Coming
from embertier.train import stepping, vocabulary
from embertier.train.gradients import are_finite
from embertier.train.stepping import Update
from embertier.train.vocabulary import Vocabulary

if TYPE_CHECKING:
    from embertier.train.device_pass import DeviceGroup, DevicePass
    from embertier.train.passes import Call, LocalPass
    from embertier.train.pooling import Group


class Ids(NamedTuple):
    """Those that a layer will be given for one of its tables."""

    table: str
    vocabulary: Vocabulary
    ids: Coming


class LocalTraining:
    has_servers, across = False, None

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def prepare(self, table: str, vocabulary: Vocabulary, kind: int) -> None:
        with self._engine.writing():
            stepping.make_room_for_state(self._engine, table, vocabulary, kind)

    def begin(self, calls: "Sequence[Call]") -> "LocalPass":
        from embertier.train.passes import LocalPass

        return LocalPass(self._engine, calls)

    def begin_on_device(
        self, group: "DeviceGroup", learning: Sequence[bool], makes_rows: bool
    ) -> "DevicePass":
        from embertier.train.device_pass import DevicePass

        return DevicePass(self._engine, group, learning, makes_rows)

    def stage(
        self, groups: "Sequence[Group]", batches: Sequence[Sequence[Ids]], hold: bool, depth: int
    ) -> list[Future[None]]:
        return self.load(chain.from_iterable(batches), depth * hold)

    def load(self, wanted: Iterable[Ids], hold: int) -> list[Future[None]]:
        """Their rows are kept for a step that is at most `hold` away."""
        catalog, parts, joined = self._engine.catalog, defaultdict(list), list[tuple[Any, Coming]]()
        for table, words, ids in wanted:
            column = catalog.table(table).rows
            if callable(ids):
                joined.append((column, ids))
            elif not catalog.closest(column).holds_all(column):
                parts[column].append(words.keys_for(ids))
        joined += [(column, np.concatenate(keys)) for column, keys in parts.items()]
        return [self._engine.warmer.prefetch(joined, hold)] if joined else []

    def step(self, updates: Sequence[Update], finite: bool) -> bool:
        if not finite or stepping.step(self._engine, updates):
            return finite
        gradients = [update.gradients for update in updates]
        return are_finite(gradients) and stepping.step(self._engine, updates)

    def hashing(self, table: str) -> vocabulary.Hashing:
        return vocabulary.hashing_of(self._engine.catalog, table)
