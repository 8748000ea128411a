"""A run of the two-tower model: training, its index and users, and the test on the last items."""

import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from embertier import nn, optim
from embertier.api import requests
from embertier.api.index import Index
from embertier.api.keys import as_keys
from embertier.api.store import Store
from embertier.api.table import Table
from embertier.errors import BadValueError, Error, check_format
from embertier.formats import seen
from embertier.formats.interactions import Interactions
from embertier.kernels.layout import Array
from embertier.models.saving import check_same_settings, next_save
from embertier.models.team import Team
from embertier.models.two_tower import Histories, Settings, TwoTower

EPOCHS, TOP = 6, 10
_STEP = 8192  # users or items
_MOST_TESTS, _SAMPLE = 100_000, 512
_LEAST_BATCH, _AIM_STEPS = 32, 64


@dataclass
class Position:
    data: int  # a checksum of the interactions
    epochs: int  # to do
    epoch: int = 0  # those that have ended
    batches: int = 0  # done in this epoch
    loss: float = 0.0  # their mean


def key_type(ids: Array) -> str:
    return "str" if ids.dtype == object else "int"


class Run:
    """Each user's last item is kept out of training. Set `stop` to save and return after a step."""

    def __init__(
        self,
        store: Store,
        data: Interactions,
        given: dict[str, Any],
        epochs: int | None,
        resume: bool,
    ) -> None:
        self._store, self._data, self.stop, self._team = store, data, False, Team(store)
        self._launch = self._team.launch()
        self._keys = as_keys(data.items, key_type(data.items))[0][data.taken]
        starts = np.repeat(data.cuts[:-1], np.diff(data.cuts))
        inner = starts < np.arange(len(starts))
        inner[data.cuts[1:] - 1] = False
        self._targets, self._starts = np.flatnonzero(inner), starts
        if not len(self._targets):
            raise BadValueError("no user has three items, so there is nothing to learn; see --user")
        self._log_counts = np.log(np.bincount(data.taken[self._targets]).clip(1))
        checksum = zlib.crc32(data.cuts.data, zlib.crc32(self._keys.data))
        if saved := store.meta.get(seen.META_KEY):
            resume = resume or self._team.has_restarted(saved)
            settings, self.position = _continued(saved, given, checksum, resume)
            self.position.epochs = epochs or self.position.epochs
        else:
            if taken := {seen.ITEMS, seen.USERS} & {*store}:
                raise BadValueError(
                    f"{store.path} has a table {taken.pop()!r}; use another --store"
                )
            size = min(max(len(self._targets) // _AIM_STEPS, _LEAST_BATCH), Settings.batch_size)
            settings = Settings(**{"batch_size": size, **given})
            self.position = Position(checksum, epochs or EPOCHS)
            self._fill_items(settings)
        self.model = TwoTower(store[seen.ITEMS], settings)
        self._optimizer = optim.RowwiseAdagrad(self.model, settings.lr)
        if saved:
            nn.load(store, self.model, self._optimizer)

    def _table(self, name: str, ids: Array, dim: int) -> Table:
        return self._store.create_table(name, dim, key_type=key_type(ids), exist_ok=True)

    def _fill_items(self, settings: Settings) -> None:
        """Every item gets a row, also one that training never meets."""
        ids, random = self._data.items, np.random.default_rng(settings.seed % 2**64)
        table = self._table(seen.ITEMS, ids, settings.dim)
        for piece in _pieces(ids):
            part = self._team.part(len(piece))
            table.upsert(piece[part], random.uniform(-0.05, 0.05, (len(piece), table.dim))[part])

    def _shares(self, numbers: Array) -> Iterator[Array]:
        return (piece[self._team.part(len(piece))] for piece in _pieces(numbers))

    def _before(self, starts: Array, stops: Array) -> Histories:
        return Histories.before(self._keys, starts, stops, self.model.settings.history)

    def _batches(self) -> Iterator[tuple[Histories, Array, Array, slice]]:
        position, size = self.position, self.model.settings.batch_size
        random = np.random.default_rng([self.model.settings.seed % 2**64, position.epoch])
        order = random.permutation(self._targets)
        for start in range(position.batches * size, len(order), size):
            places = order[start : start + size]
            shares = self._log_counts[self._data.taken[places]]
            local = places[part := self._team.part(len(places))]
            yield self._before(self._starts[local], local), self._keys[places], shares, part

    def train(self, save_every: int | None, report: Callable[[int, int], None]) -> Iterator[float]:
        """Gives each epoch's loss. `report` is told the pairs that are done, and those in all."""
        position, pairs, save_at = self.position, len(self._targets), next_save(time.monotonic())

        def keys(batch: tuple[Histories, Array, Array, slice]) -> dict[str, Array]:
            return {seen.ITEMS: np.append(batch[0].keys, batch[1])}

        while position.epoch < position.epochs:
            for batch in nn.lookahead(self._batches(), self.model.train(), keys=keys):
                if not (loss := self.model.loss(*batch)).isfinite():
                    raise Error("the loss is no longer finite; lower --lr")
                (loss * self._team.size).backward()  # since ranks average their gradients
                self._optimizer.step()
                self._optimizer.zero_grad()
                position.batches += 1
                began = time.monotonic()
                local = loss.item(), self.stop, began > save_at
                total, stop, due = self._team.total(local).tolist()
                position.loss += (total - position.loss) / position.batches
                done = min(position.batches * self.model.settings.batch_size, pairs)
                report(position.epoch * pairs + done, position.epochs * pairs)
                if stop or (not position.batches % save_every if save_every else due):
                    self._save(False)
                    save_at = next_save(began)
                if stop:
                    return
            position.epoch, position.batches = position.epoch + 1, 0
            yield position.loss

    def _save(self, ready: bool) -> None:
        run = {"format": seen.FORMAT, "settings": asdict(self.model.settings), "ready": ready}
        run["columns"], run["position"] = self._data.columns, asdict(self.position)
        meta = {**self._store.meta, seen.META_KEY: {**run, "launch": self._launch}}
        nn.save(self._store, self.model, self._optimizer, meta=meta)

    @torch.no_grad()
    def _vectors(self, users: Array, held_out: int) -> Array:
        cuts = self._data.cuts
        histories = self._before(cuts[users], cuts[users + 1] - held_out)
        vectors: Array = self.model.eval()(histories).numpy(force=True)
        return vectors

    def finish(self, attributes: dict[str, Any] | None) -> Index:
        """Store all that `recommend` needs. A user's vector now takes in the last item too."""
        store, data = self._store, self._data
        self._save(False)
        if attributes and store._backend.indexes.metric(seen.ITEMS):
            store.drop_index(seen.ITEMS)  # with the attributes of an earlier file
        index = store.create_index(seen.ITEMS, "cosine", attributes, exist_ok=True)
        users = self._table(seen.USERS, data.users, index.table.dim)
        numbers = np.arange(len(data.users))
        for share in self._shares(numbers):
            users.upsert(data.users[share], self._vectors(share, 0))
        if not (sample := self._vectors(numbers[:: len(numbers) // _SAMPLE + 1], 0)).any():
            raise Error("the rows have grown out of all bounds; train anew with a lower --lr")
        index.calibrate(sample, TOP)
        keys = as_keys(data.users, users.key_type)[0]
        store.commit(files={seen.FILE: seen.encoded(keys, self._keys, data.cuts)})  # type: ignore[dict-item]
        self._save(True)
        return index

    def test(self, index: Index) -> dict[str, Any]:
        """Search all items but the seen ones: exactly, as `recommend` does, and by int8 alone."""
        cuts = self._data.cuts
        tested = np.flatnonzero(np.diff(cuts) > 1)
        tested = tested[:: (len(tested) - 1) // _MOST_TESTS + 1]
        ways = {"": (1.0, True), "search_": (0.95, True), "int8_": (1.0, False)}
        places: dict[str, list[Array]] = {way: [] for way in ways}
        for users in self._shares(tested):
            vectors, lasts = self._vectors(users, 1), cuts[users + 1] - 1
            known = [self._keys[a:b] for a, b in zip(cuts[users], lasts, strict=True)]
            request = requests.as_request(vectors, TOP, 1, None, None, known, "int")
            for way, (recall, rescore) in ways.items():
                asked = replace(request, recall=recall, rescore=rescore)
                hits = index._backend.indexes.search(index.table.name, asked, None).found
                right = (hits.keys == self._keys[lasts, None]) & (hits.scores > -np.inf)
                places[way].append(right.nonzero()[1])
        gains = (1 / np.log2(np.concatenate(places[""]) + 2)).sum()
        counts = [sum(map(len, places[way])) for way in ways]
        *rates, gain = (self._team.total([*counts, gains]) / len(tested)).tolist()
        result = {f"{way}hit_rate_at_10": rate for way, rate in zip(ways, rates, strict=True)}
        return {**result, "ndcg_at_10": gain, "tested_users": len(tested)}


def _pieces(values: Array) -> list[Array]:
    return np.split(values, range(_STEP, len(values), _STEP))


def _continued(
    saved: dict[str, Any], given: dict[str, Any], checksum: int, resume: bool
) -> tuple[Settings, Position]:
    check_format("the model", saved["format"], seen.FORMAT)
    if not resume:
        raise BadValueError("the store has a model; pass --resume, or use another --store")
    if saved["position"]["data"] != checksum:
        raise BadValueError("the run was on other interactions; give those, or use another --store")
    check_same_settings(given, saved["settings"])
    return Settings(**saved["settings"]), Position(**saved["position"])
