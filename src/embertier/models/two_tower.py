"""Two towers over one table: an item is its row, and a user a weighted sum of recent items."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, log_softmax, normalize

from embertier import nn, optim
from embertier.api.table import Table
from embertier.kernels.layout import Array
from embertier.models.pairs import Batch, Pairs
from embertier.models.team import Team
from embertier.nn.softmax import log_chances
from embertier.recommender.histories import Histories, cuts_for
from embertier.recommender.tower import Tower

_BANDS = np.array([0, 1, 2, 3, 5, 8, 16, 32, 64, 128])  # the least age of each weight
_DROPOUT, _SHRINKAGE, _MOST_UNIFORM = 0.2, 4e-4, 1024
_BAND_LR, _TURN_LR = 0.02, 0.002


@dataclass(frozen=True)
class Settings:
    dim: int = 64
    history: int = 256
    temperature: float = 0.1
    batch_size: int = 1024
    lr: float = 0.05
    seed: int = 0
    decay: float | None = None  # of format 1 alone


class Towers(torch.nn.Module):
    def __init__(self, items: Table, settings: Settings, team: Team) -> None:
        super().__init__()
        self.items = nn.EmbeddingBag(items, seed=settings.seed)
        self.settings, self._team, self._device = settings, team, items._backend.status.device

    def _put(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """That of the rows comes first."""
        return [optim.RowwiseAdagrad(self, self.settings.lr)]

    def candidates(self, batch: Batch, pairs: Pairs) -> Array:
        """The keys that a batch's targets are to be told from, in order."""
        return np.unique(batch.targets.keys)

    @abstractmethod
    def loss(self, batch: Batch, candidates: Array, pairs: Pairs) -> torch.Tensor:
        """This rank's share of a batch's."""

    @abstractmethod
    def tower(self) -> Tower: ...


class TwoTower(Towers):
    """A row ends with the log of how many users took the item, which training leaves alone."""

    def __init__(self, items: Table, settings: Settings, team: Team) -> None:
        super().__init__(items, settings, team)
        self._bands = _BANDS[settings.history > _BANDS]
        self.log_weights = torch.nn.Parameter(-0.7 * torch.tensor(self._bands).float().log1p())
        self.turn = torch.nn.Parameter(torch.eye(items.dim - 1, dtype=torch.float32))
        self._uniform = min(settings.batch_size, _MOST_UNIFORM)
        self.to(self._device)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        groups: Any = [{"params": self.log_weights, "lr": _BAND_LR}, {"params": self.turn}]
        return [*super().optimizers(), torch.optim.Adam(groups, _TURN_LR)]

    def _band(self, ages: Array) -> Array:
        return np.searchsorted(self._bands, ages, "right") - 1

    def tower(self) -> Tower:
        weights = self.log_weights.exp().numpy(force=True)
        ages = np.arange(self.settings.history)
        return Tower(weights[self._band(ages)], self.turn.numpy(force=True).copy())

    def count_users(self, keys: Array, counts: Array, are_more: bool) -> None:
        """Set some items' popularity by steps of SGD, since an upsert would drop Adagrad's state.

        It goes by way of 0, so that the result does not depend on what it was.
        """
        part, scale = self._team.part(len(keys)), self.settings.temperature
        old = self.items.table.lookup(keys[part])[:, -1]
        users = np.expm1(old.astype(np.float64) / scale).round() * are_more + counts[part]
        optimizer = optim.SGD(self, lr=1)
        for gradient in (old, -scale * np.log1p(users)):
            shared = self._put((self._team.size * gradient).astype(np.float32))
            self.items(keys[part, None])[:, -1].backward(shared)
            optimizer.step()
            optimizer.zero_grad()

    def candidates(self, batch: Batch, pairs: Pairs) -> Array:
        return np.union1d(batch.targets.keys, batch.random.choice(pairs.items, self._uniform))

    def _dropped(self, values: torch.Tensor, batch: Batch, size: int, part: slice) -> torch.Tensor:
        kept = batch.random.random((size, values.shape[1]), np.float32)[part] >= _DROPOUT
        return values * self._put(kept / np.float32(1 - _DROPOUT))

    def loss(self, batch: Batch, candidates: Array, pairs: Pairs) -> torch.Tensor:
        """A softmax over the items that a user has not just seen, estimated from the candidates.

        Each is corrected for its chance to be among them (Yi et al., 2019).
        """
        part, bands = self._team.part(len(batch.pasts)), len(self._bands)
        pasts, targets = batch.pasts.of(part), batch.targets.of(part)
        bags = pasts.owners * bands + bands - 1 - self._band(pasts.ages)  # the oldest come first
        lengths = np.append(
            np.bincount(bags, minlength=len(pasts) * bands), np.ones_like(candidates)
        )
        pooled = self.items(np.append(pasts.keys, candidates), cuts_for(lengths))
        sums, rows = pooled.split([len(pasts) * bands, len(candidates)])
        sums = self.log_weights.exp().flip(0) @ sums.view(len(pasts), bands, self.settings.dim)
        users = self._dropped(sums[:, :-1] @ self.turn, batch, len(batch.pasts), part)
        items = self._dropped(rows := rows[:, :-1], batch, len(candidates), slice(None))
        logits = torch.addmm(
            self._put(self._corrections(batch, pasts, candidates, pairs)),
            normalize(users) / self.settings.temperature,
            items.T,
        )
        labels = self._put(targets.owners), self._put(np.searchsorted(candidates, targets.keys))
        misses = -log_softmax(logits, 1)[labels].sum()
        shrinkage = _SHRINKAGE / 2 * len(targets.keys) * rows.square().sum()
        total: torch.Tensor = misses + shrinkage - shrinkage.detach()  # the value is the misses'
        return total / self.settings.batch_size

    def _corrections(
        self, batch: Batch, pasts: Histories, candidates: Array, pairs: Pairs
    ) -> Array:
        shares = pairs.target_counts[pairs.numbers(candidates)] / pairs.size
        expected = len(batch.targets.keys) * shares + self._uniform / len(pairs.items)
        offsets = np.tile(-log_chances(expected), (len(pasts), 1))
        places = np.searchsorted(candidates, pasts.keys) % len(candidates)
        is_seen = candidates[places] == pasts.keys
        offsets[pasts.owners[is_seen], places[is_seen]] = -1e4
        return offsets


class CosineTowers(Towers):
    """The model of format 1, whose runs can be resumed: fixed weights, cosines, and no baskets."""

    def __init__(self, items: Table, settings: Settings, team: Team) -> None:
        super().__init__(items, settings, team)
        self.to(self._device)

    def tower(self) -> Tower:
        return Tower.fading(self.settings.decay or 0, self.settings.history)

    def loss(self, batch: Batch, candidates: Array, pairs: Pairs) -> torch.Tensor:
        pasts = batch.pasts.of(part := self._team.part(len(batch.pasts)))
        weights = torch.from_numpy(self.tower().weights[pasts.ages])
        users = normalize(self.items(pasts.keys, pasts.cuts, weights)) / self.settings.temperature
        labels = np.searchsorted(candidates, batch.targets.keys)
        offsets = np.log(np.bincount(labels) / pairs.target_counts[pairs.numbers(candidates)])
        items = normalize(self.items(candidates[:, None]))
        logits = torch.addmm(self._put(offsets.astype(np.float32)), users, items.T)
        return cross_entropy(logits, self._put(labels[part]), reduction="sum") / len(labels)
