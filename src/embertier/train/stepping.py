"""An optimizer's step, on rows wherever they are. All of them change, or none."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from embertier.errors import StateError
from embertier.kernels.cpu import optimize
from embertier.kernels.cpu.checks import address
from embertier.kernels.layout import ADAM, RULES, Array, state_bytes
from embertier.store.engine import Engine
from embertier.store.files.manifest import SEEN
from embertier.store.files.segment import row_addresses
from embertier.store.tiers.column import Change, Column, LiveTable
from embertier.train import expiry
from embertier.train.gradients import RowGradients
from embertier.train.vocabulary import Vocabulary, add_field, prepare

if TYPE_CHECKING:
    from embertier.store.tiers.gpu import GpuTier

_ALL = "all"  # the count of steps by any optimizer
_GRAIN_KEYS = 4096


@dataclass(frozen=True)
class Rule:
    kind: int
    lr: float
    eps: float = 0.0
    initial: float = 0.0  # of Adagrad's accumulators
    betas: tuple[float, float] = (0.0, 0.0)

    def numbers(self, step: int) -> tuple[float, float, float, float]:
        """The last fields of a job."""
        if self.kind != ADAM:
            return self.lr, self.eps, self.initial, 0.0
        first, second = self.betas
        return (
            self.lr * math.sqrt(1 - second**step) / (1 - first**step),
            self.eps,
            1 - first,
            1 - second,
        )


@dataclass
class Update:
    """Finite gradients for a table."""

    table: str
    vocabulary: Vocabulary
    rule: Rule
    gradients: RowGradients


def make_room_for_state(engine: Engine, name: str, vocabulary: Vocabulary, kind: int) -> LiveTable:
    table = prepare(engine, name, vocabulary)
    add_field(engine, table.rows, RULES[kind], state_bytes(kind, table.rows.dim))
    return table


class _Work:
    """One table's share of a step: the rows on the GPU, and the others."""

    def __init__(self, engine: Engine, column: Column, update: Update) -> None:
        self.column, self.update = column, update
        self.on_host, self.on_gpu = update.gradients, np.empty(0, np.int64)
        if update.gradients.dim != column.dim:
            raise StateError(f"table {update.table!r} was replaced since its gradient was made")
        if (gpu := engine.catalog.gpu) and column.placement.gpu:
            cached = gpu.slots.words(column.number, update.gradients.keys) != 0
            self.on_host, self.on_gpu = update.gradients.only(~cached), np.flatnonzero(cached)
        self.on_host = self.on_host.on_host()
        self.keys = self.on_host.keys

    def for_gpu(self, gpu: "GpuTier") -> Callable[[], None]:
        job, own = np.array(self.job(self.keys), optimize.JOB), self.update.gradients
        return gpu.prepare_step(self.column, job, own.keys, own.values, self.on_gpu)

    def job(self, addresses: Array) -> tuple[float, ...]:
        column, update, rule = self.column, self.update, self.update.rule
        name, steps = RULES[rule.kind], column.steps
        salt = update.vocabulary.salt(update.table, "rounding") ^ steps[_ALL] * 0x9E3779B1
        arrays = address(addresses), address(self.keys), *self.on_host.addresses()
        form = column.dim, column.width, rule.kind, column.offsets.get(name, 0)
        seen = column.offsets.get(SEEN, 0), steps[SEEN] + 1
        return len(addresses), *arrays, *form, *seen, salt, *rule.numbers(steps[name] + 1)


def _run(engine: Engine, shares: Sequence[tuple[_Work, Array]]) -> None:
    jobs = defaultdict(list)
    for work, addresses in shares:
        jobs[work.column.dtype].append(work.job(addresses))
    for dtype, own in jobs.items():
        size = sum(job[0] for job in own)
        threads = engine.catalog.host.workers.wake(int(size), _GRAIN_KEYS)
        optimize.step[dtype](threads, 0, size, np.array(own, optimize.JOB))


def _write_uncached(engine: Engine, claimed: Sequence[tuple[_Work, Array]]) -> None:
    """Update the rows that only the disk has, and follow the others if that moves them."""
    shares, changes = [], []
    for work, addresses in claimed:
        places = np.flatnonzero(addresses == 0)
        stored, found = engine.catalog.host.peek(work.column, work.keys[places])
        copies = np.zeros_like(addresses)
        copies[places[found]] = row_addresses(stored)[found]
        shares.append((work, copies))
        changes.append(
            Change(work.column, work.keys[places[found]], stored, np.flatnonzero(found), 0)
        )
    _run(engine, shares)
    engine.writer.apply(changes, spill=False)
    for work, addresses in claimed:
        cached = np.flatnonzero(addresses)
        addresses[cached] = engine.writer.claim(work.column, work.keys[cached])


def step(engine: Engine, updates: Sequence[Update]) -> None:
    """The updates are for different tables. A key that has no row is passed over."""
    catalog = engine.catalog
    with engine.writing():
        tables = [make_room_for_state(engine, u.table, u.vocabulary, u.rule.kind) for u in updates]
        engine.writer.make_way()
        with catalog.reading.exclusive():
            works = [_Work(engine, t.rows, u) for t, u in zip(tables, updates, strict=True)]
            # Claimed rows cannot be evicted. Whatever can fail comes before the first is changed.
            claimed = [(work, engine.writer.claim(work.column, work.keys)) for work in works]
            launches = [
                work.for_gpu(catalog.gpu) for work in works if catalog.gpu and len(work.on_gpu)
            ]
            if not all(addresses.all() for _, addresses in claimed):
                _write_uncached(engine, claimed)
            _run(engine, claimed)
            for table, update in zip(tables, updates, strict=True):
                _count_step(table, RULES[update.rule.kind])
                catalog.touch(table.rows, update.gradients.keys)
            for launch in launches:
                launch()
        for table, update in zip(tables, updates, strict=True):
            if update.vocabulary.expire_after:
                expiry.expire(engine, table, update.vocabulary.expire_after)


def _count_step(table: LiveTable, rule: str) -> None:
    table.rows.steps[_ALL] += 1
    table.rows.steps[rule] += 1
    for column in table.trained:
        if SEEN in column.fields:
            column.steps[SEEN] += 1
