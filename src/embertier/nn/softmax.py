"""A softmax over all of a table's rows, estimated from a few of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from embertier.api.index import Index
from embertier.api.keys import as_keys
from embertier.api.table import Table
from embertier.api.values import real_number
from embertier.errors import BadTypeError, BadValueError
from embertier.kernels.cpu.hashing import to_rows
from embertier.kernels.layout import Array
from embertier.nn.layers import Embedding
from embertier.store.options import whole_number

_MOST_NEGATIVES, _POOL_KEYS, _CELLS = 1 << 16, 1 << 18, 1 << 18
_REMEMBERED = 1 << 24  # past so many targets, the counts are halved


def log_chances(expected: Array) -> Array:
    """Of being drawn at least once, from how often an item is drawn on average."""
    return np.asarray(np.log(-np.expm1(-expected)), np.float32)


class SampledSoftmax(torch.nn.Module):
    """The mean cross-entropy of picking each query's target among all of a table's rows.

    `items` is a table, or the model's `Embedding` of it. A query is compared with the batch's
    targets, with `uniform` keys drawn evenly, and with its `hard` best rows by the table's index.
    Each is corrected for its chance to be there, so the scores need no correction in a search.
    A score is the dot product, or with `cosine` the cosine, divided by `temperature`.

        loss = nn.SampledSoftmax(model.items, uniform=1024)
        loss(model(histories), next_items, exclude=histories).backward()
    """

    def __init__(
        self,
        items: Table | Embedding,
        *,
        uniform: int = 1024,
        hard: int = 0,
        temperature: float = 1.0,
        cosine: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(items, Table | Embedding):
            raise BadTypeError(f"items must be a table or an nn.Embedding, not {items!r:.60}")
        self.items = items if isinstance(items, Embedding) else Embedding(items, seed=seed)
        if self.items._links[0].vocabulary.hash_rows:
            raise BadValueError("with hash_rows, a table has no keys of items to draw")
        self.uniform = whole_number(uniform, "uniform", 0, _MOST_NEGATIVES)
        self.hard = whole_number(hard, "hard", 0, 1024)
        self.temperature = real_number(temperature, "temperature", 1e-6, 1e6)
        self.cosine, self._seed = bool(cosine), whole_number(seed, "seed", -(2**63), 2**64 - 1)
        self._counts = np.zeros(_CELLS, np.float32)  # of targets, by a hash of their keys
        self._pool = np.empty(0, np.int64)  # drawing from the table itself would read all of it
        self._steps = self._pool_step = self._pool_rows = 0

    def get_extra_state(self) -> dict[str, Any]:
        numbers = [self._steps, self._pool_step, self._pool_rows]
        arrays = {"counts": torch.tensor(self._counts), "pool": torch.tensor(self._pool)}
        return {"numbers": numbers, **arrays}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._steps, self._pool_step, self._pool_rows = state["numbers"]
        self._counts, self._pool = (state[n].numpy(force=True).copy() for n in ("counts", "pool"))

    def forward(
        self, queries: torch.Tensor, targets: Any, exclude: Sequence[Any] | None = None
    ) -> torch.Tensor:
        """For queries [..., dim] and a key for each. A target that is `padding_idx` is left out.

        `exclude` has, for each place along the first dimension, keys that are not its negatives.
        """
        table = self.items.table
        keys, shape, strings = as_keys(targets, table.key_type)
        if not torch.is_tensor(queries) or queries.shape != (*shape, table.dim) or not shape:
            given = tuple(getattr(queries, "shape", ()))
            raise BadValueError(
                f"queries must be a tensor [batch, ..., {table.dim}] with a target for each, and "
                f"these have the shape {given}, and the targets {shape}"
            )
        if exclude is not None and len(exclude) != shape[0]:
            raise BadValueError(f"exclude has {len(exclude)} entries for a batch of {shape[0]}")
        kept = np.flatnonzero(keys != self.items._padding)
        queries = queries.reshape(-1, table.dim)[kept]
        candidates, labels, offsets = self._candidates(queries, keys[kept])
        if exclude is not None:
            own = offsets[np.arange(len(kept)), labels]
            offsets[
                self._excluded(exclude, candidates)[kept // max(np.prod(shape[1:], dtype=int), 1)]
            ] = -np.inf
            offsets[np.arange(len(kept)), labels] = own
        if strings:  # so that the table keeps the strings of new targets
            self.items(targets)
        rows = self.items(torch.from_numpy(candidates).to(queries.device)).to(queries.dtype)
        if self.cosine:
            queries, rows = normalize(queries), normalize(rows)
        logits = (queries @ rows.T).float() / self.temperature
        logits = logits + torch.from_numpy(offsets).to(logits.device)
        wanted = torch.from_numpy(labels).to(logits.device)
        return cross_entropy(logits, wanted, reduction="sum") / max(len(labels), 1)

    @torch.compiler.disable
    def _candidates(self, queries: torch.Tensor, targets: Array) -> tuple[Array, Array, Array]:
        """Their keys in order, each target's place, and what to add to [queries, candidates]."""
        drawn, counts = self._drawn(), self._counts if self.training else self._counts.copy()
        np.add.at(counts, _cells(targets), 1)
        if (total := float(counts.sum())) > _REMEMBERED:
            counts *= 0.5
            total /= 2
        sampled = np.append(targets, drawn)
        owners, hard = self._hardest(queries)
        candidates, places = np.unique(np.append(sampled, hard), return_inverse=True)
        expected = counts[_cells(candidates)] * (len(targets) / max(total, 1))
        expected = expected + len(drawn) / max(self._pool_rows, 1)
        shared, places, hard = (
            np.full(len(candidates), -np.inf, np.float32),
            *np.split(places, [len(sampled)]),
        )
        shared[places] = -log_chances(expected[places])
        offsets = np.tile(shared, (len(targets), 1))
        offsets[owners, hard] = 0  # they are sure to be there, and only for their own query
        self._steps += self.training
        return candidates, places[: len(targets)], offsets

    def _drawn(self) -> Array:
        if not self.uniform:
            return self._pool[:0]
        table, seed = self.items.table, [self._seed % 2**64, self._steps]
        rows, random = len(table), np.random.default_rng(seed)
        is_spent = (self._steps - self._pool_step) * self.uniform > rows
        if is_spent or abs(rows - self._pool_rows) > self._pool_rows // 10:
            few, other_seed = rows <= _POOL_KEYS, int(np.random.default_rng(seed).integers(2**63))
            self._pool = np.sort(table.keys()) if few else table.sample(_POOL_KEYS, other_seed)
            self._pool_step, self._pool_rows = self._steps, rows
        return random.choice(self._pool, self.uniform) if len(self._pool) else self._pool

    def _hardest(self, queries: torch.Tensor) -> tuple[Array, Array]:
        """Queries' numbers, and keys."""
        if not self.hard:
            return np.empty((2, 0), np.int64)  # type: ignore[return-value]
        vectors = queries.detach().float().nan_to_num(0, 0, 0).numpy(force=True)
        hits = Index(self.items.table).search(vectors, self.hard, 0.9)
        valid = hits.scores > -np.inf
        return valid.nonzero()[0], hits.keys[valid]

    def _excluded(self, exclude: Any, candidates: Array) -> Array:
        """Bools [batch, candidates]."""
        exclude = exclude.numpy(force=True) if torch.is_tensor(exclude) else exclude
        lists = [as_keys(keys, self.items.table.key_type).flat for keys in exclude]
        keys, masks = (
            np.concatenate([candidates[:0], *lists]),
            np.zeros((len(lists), len(candidates)), bool),
        )
        owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        found = np.isin(keys, candidates)
        masks[owners[found], np.searchsorted(candidates, keys[found])] = True
        return masks


def _cells(keys: Array) -> Array:
    to_rows(cells := keys.copy(), _CELLS)
    return cells
