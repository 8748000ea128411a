"""Two towers over one table: an item is its row, and a user the fading sum of recent items."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from embertier import nn
from embertier.api.table import Table
from embertier.kernels.layout import Array


@dataclass(frozen=True)
class Settings:
    dim: int = 64
    history: int = 20
    decay: float = 0.75
    temperature: float = 0.1
    batch_size: int = 1024
    lr: float = 0.05
    seed: int = 0


class Histories(NamedTuple):
    keys: Array
    offsets: Array
    ages: Array

    @classmethod
    def before(cls, keys: Array, starts: Array, stops: Array, most: int) -> "Histories":
        """The last `most` of each keys[start:stop], newest first."""
        lengths = np.minimum(stops - starts, most)
        offsets = np.append(0, np.cumsum(lengths))
        ages = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        return cls(keys[np.repeat(stops - 1, lengths) - ages], offsets, ages)


class TwoTower(torch.nn.Module):
    def __init__(self, items: Table, settings: Settings) -> None:
        super().__init__()
        self.items, self.settings = nn.EmbeddingBag(items, seed=settings.seed), settings
        if device := items._backend.status.device:
            self.to(device)

    def forward(self, histories: Histories) -> torch.Tensor:
        """The users' vectors, of unit length."""
        weights = torch.from_numpy((self.settings.decay**histories.ages).astype(np.float32))
        return normalize(self.items(histories.keys, histories.offsets, weights))

    def loss(
        self, histories: Histories, targets: Array, log_shares: Array, part: slice
    ) -> torch.Tensor:
        """Softmax over the batch's items, corrected for their frequency (Yi et al., 2019).

        `histories` are those of a `part` of the batch, and this is their share of its mean loss.
        """
        distinct, first, labels, repeats = np.unique(
            targets, return_index=True, return_inverse=True, return_counts=True
        )
        users, items = self(histories), normalize(self.items(distinct[:, None]))
        offsets = torch.from_numpy((np.log(repeats) - log_shares[first]).astype(np.float32))
        logits = torch.addmm(offsets.to(users.device), users / self.settings.temperature, items.T)
        wanted = torch.from_numpy(labels[part]).to(users.device)
        return cross_entropy(logits, wanted, reduction="sum") / len(labels)
