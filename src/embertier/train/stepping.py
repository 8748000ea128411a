"""An optimizer's step, on rows wherever they are. All of them change, or none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embertier.errors import StateError
from embertier.kernels.layout import ADAM, ADAMW, RULES, state_bytes
from embertier.store.engine import Engine
from embertier.store.files.manifest import ALL_STEPS, SEEN
from embertier.store.tiers.column import Column, LiveTable
from embertier.store.tiers.tier import RowUpdate
from embertier.train import expiry
from embertier.train.gradients import RowGradients
from embertier.train.vocabulary import Vocabulary, add_field, prepare

_UNKNOWN = np.empty(0, np.int64)


@dataclass(frozen=True)
class Rule:
    kind: int
    lr: float
    eps: float = 0.0
    initial: float = 0.0  # of Adagrad's accumulators
    betas: tuple[float, float] = (0.0, 0.0)
    decay: float = 0.0

    def numbers(self, step: int) -> tuple[float, ...]:
        """The last fields of a job."""
        if self.kind not in (ADAM, ADAMW):
            return self.lr, self.eps, self.initial, 0.0, self.decay
        first, second = self.betas
        corrected = self.lr * math.sqrt(1 - second**step) / (1 - first**step)
        decay = 1 - self.lr * self.decay if self.kind == ADAMW else self.decay
        return corrected, self.eps, 1 - first, 1 - second, decay


@dataclass
class Update:
    """Gradients for a table. They are finite, unless they are `unsummed`."""

    table: str
    vocabulary: Vocabulary
    rule: Rule
    gradients: RowGradients


def make_room_for_state(engine: Engine, name: str, vocabulary: Vocabulary, kind: int) -> LiveTable:
    table = prepare(engine, name, vocabulary)
    add_field(engine, table.rows, RULES[kind], state_bytes(kind, table.rows.dim))
    return table


def _for_rows(column: Column, update: Update) -> RowUpdate:
    if update.gradients.dim != column.dim:
        raise StateError(f"table {update.table!r} was replaced since its gradient was made")
    rule, name, steps = update.rule, RULES[update.rule.kind], column.steps
    salt = update.vocabulary.salt(update.table, "rounding") ^ steps[ALL_STEPS] * 0x9E3779B1
    form = column.dim, column.width, rule.kind, column.offsets.get(name, 0)
    seen = column.offsets.get(SEEN, 0), steps[SEEN] + 1
    return RowUpdate(column, update.gradients, (*form, *seen, salt, *rule.numbers(steps[name] + 1)))


def step(engine: Engine, updates: Sequence[Update]) -> bool:
    """The updates are for different tables. A key that has no row is passed over.

    False, with no row changed, if the device doubts that its `unsummed` gradients are finite.
    """
    catalog = engine.catalog
    with engine.writing():
        tables = [make_room_for_state(engine, u.table, u.vocabulary, u.rule.kind) for u in updates]
        engine.writer.make_way()
        with catalog.reading.exclusive():
            work = [_for_rows(t.rows, u) for t, u in zip(tables, updates, strict=True)]
            was_pending = catalog.pending
            catalog.pending |= bool(work)  # rows are dirty from here on, even if the step fails
            if not (prepared := catalog.caches()[0].prepare_step(work)):
                catalog.pending = was_pending
                return False
            uncached, run = prepared
            if uncached:
                engine.writer.apply(uncached, spill=False)
            for table, update in zip(tables, updates, strict=True):
                table.rows.steps[ALL_STEPS] += 1
                table.rows.steps[RULES[update.rule.kind]] += 1
                for column in table.trained:
                    if SEEN in column.fields:
                        column.steps[SEEN] += 1
                keys = None if update.gradients.unsummed else update.gradients.keys
                catalog.touch(table.rows, keys if isinstance(keys, np.ndarray) else _UNKNOWN)
            run()
        for table, update in zip(tables, updates, strict=True):
            if update.vocabulary.expire_after:
                expiry.expire(engine, table, update.vocabulary.expire_after)
    return True
