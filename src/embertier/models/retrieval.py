"""Training the two towers on a log, and storing all that recommendations need."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from embertier import nn
from embertier.api.index import Index
from embertier.api.store import Store
from embertier.errors import Error
from embertier.formats.interactions import Interactions
from embertier.kernels.layout import Array
from embertier.models import judging
from embertier.models.pairs import Lesson, Pairs
from embertier.models.saving import next_save
from embertier.models.team import Team
from embertier.models.two_tower import CosineTowers, Settings, Towers, TwoTower
from embertier.nn.checkpoint import save_with
from embertier.recommender.histories import Histories
from embertier.recommender.logs import Log
from embertier.recommender.scores import Cases
from embertier.recommender.stored import ITEMS, META_KEY, USERS, Recommender
from embertier.recommender.tower import Tower

MOST_TESTS, POPULAR_ITEMS = 100_000, 1 << 14
_STEP_ITEMS, _INIT_RANGE = 8192, 0.02
Attributes = dict[str, Any] | None


@dataclass
class Position:
    data: int  # a checksum of the interactions
    epochs: int  # to do
    epoch: int = 0  # those that have ended
    batches: int = 0  # done in this epoch
    loss: float = 0.0  # their mean


class Training(ABC):
    """What a first run and an update share. Set `stop` to return after a step."""

    position: Position
    model: Towers
    _pairs: Pairs
    _record: dict[str, Any]  # for the store's meta
    _optimizers: list[torch.optim.Optimizer]

    def __init__(self, store: Store, data: Interactions) -> None:
        self._store, self._data, self.stop, self._team = store, data, False, Team(store)
        self._salt: list[int] = []  # of all that is random, besides the seed

    @abstractmethod
    def _checkpoint(self) -> None: ...

    @abstractmethod
    def finish(self, later: Interactions | None) -> dict[str, Any]:
        """Commit the model, and give its scores: on `later` events, if there are any."""

    def _make_pairs(self, lessons: Iterable[Lesson], items: Array, settings: Settings) -> None:
        only_new = settings.decay is None
        self._pairs = Pairs(lessons, items, settings.history, only_new, self._data.scratch)

    def _make_model(self, settings: Settings, is_saved: bool) -> None:
        kind = TwoTower if settings.decay is None else CosineTowers
        self.model = kind(self._store[ITEMS], settings, self._team)
        self._optimizers = self.model.optimizers()
        if is_saved:
            nn.load(self._store, self.model, *self._optimizers)

    def _random(self, *more: int) -> list[int]:
        return [self.model.settings.seed % 2**64, *more, *self._salt]

    def _add_items(self, ids: Array) -> None:
        table, random = self._store[ITEMS], np.random.default_rng(self._random())
        for piece in _pieces(ids):
            rows = random.uniform(-_INIT_RANGE, _INIT_RANGE, (len(piece), table.dim))
            rows[:, -1], part = 0, self._team.part(len(piece))
            table.upsert(piece[part], rows[part])

    def _count_users(self, counts: Array, are_more: bool = False) -> None:
        """For each of the pairs' items. No step of training may follow."""
        if isinstance(self.model, TwoTower):
            for numbers in _pieces(np.flatnonzero(counts) if are_more else np.arange(len(counts))):
                self.model.count_users(self._pairs.items[numbers], counts[numbers], are_more)

    def _step(self, loss: torch.Tensor) -> None:
        (loss * self._team.size).backward()  # since ranks average their gradients
        for weights in self.model.parameters(recurse=False):
            if weights.grad is not None:
                self._team.average(weights.grad)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, save_every: int | None, report: Callable[[int, int], None]) -> Iterator[float]:
        """Gives each epoch's loss. `report` is told the pairs that are done, and those in all."""
        position, pairs, save_at = self.position, self._pairs, next_save(time.monotonic())
        model, size = self.model.train(), self.model.settings.batch_size

        def keys(step: Any) -> dict[str, Array]:
            return {ITEMS: np.append(step[0].pasts.keys, step[1])}

        while position.epoch < position.epochs:
            batches = pairs.batches(size, self._random(position.epoch), position.batches)
            steps = ((batch, model.candidates(batch, pairs)) for batch in batches)
            for batch, candidates in nn.lookahead(steps, model, keys=keys):
                if not (loss := model.loss(batch, candidates, pairs)).isfinite():
                    raise Error("the loss is no longer finite; lower --lr")
                self._step(loss)
                position.batches += 1
                began = time.monotonic()
                local = loss.item(), self.stop, began > save_at
                total, stop, due = self._team.total(local).tolist()
                position.loss += (total - position.loss) / position.batches
                done = min(position.batches * size, pairs.size)
                report(position.epoch * pairs.size + done, position.epochs * pairs.size)
                if stop or (not position.batches % save_every if save_every else due):
                    self._checkpoint()
                    save_at = next_save(began)
                if stop:
                    return
            position.epoch, position.batches = position.epoch + 1, 0
            yield position.loss

    def _save(self, files: Mapping[str, bytes | None], **fields: Any) -> None:
        meta = {**self._store.meta, META_KEY: self._record | fields}
        save_with(files, self._store, self.model, self._optimizers, meta=meta)

    def _put_users(self, tower: Tower, numbers: Array, past: Histories) -> None:
        part = self._team.part(len(numbers))
        vectors = tower.vectors(self._store[ITEMS], past.of(part))
        self._store[USERS].upsert(self._data.rows.users[numbers[part]], vectors)

    def _settled_index(self) -> Index:
        """If enough rows have changed, this waits for a new base, which joins the next commit."""
        index = self._store.index(ITEMS)
        while self._team.total(index.stats()["rebuilding"]):
            time.sleep(0.05)
        return index

    def _judged(self, tower: Tower, tests: Iterable[Cases], ranked: Array) -> dict[str, Any]:
        index, has_repeats = self._store.index(ITEMS), self._record.get("has_repeats", False)
        return judging.judged(tower, index, self._team, tests, ranked, has_repeats)

    def _judged_on(self, later: Interactions, ranked: Array) -> dict[str, Any]:
        """The committed model, on those users of some events whom it knows."""
        model = Recommender(self._store)
        log = Log(later.rows, False, [self._store[name].key_type for name in (USERS, ITEMS)])
        step = log.step_for(MOST_TESTS)
        tests = (piece.later_events(piece.every(step)) for piece in log.pieces(model.seen))
        return self._judged(model.tower, tests, ranked)


def _pieces(values: Array) -> list[Array]:
    return np.split(values, range(_STEP_ITEMS, len(values), _STEP_ITEMS))
