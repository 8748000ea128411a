"""From histories to the vectors that the index is searched with, and on to the best items."""

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embertier.api import requests
from embertier.api.index import Hits, Index, Params, Where
from embertier.api.table import Table
from embertier.kernels.layout import Array
from embertier.recommender.histories import Histories
from embertier.search.masks import passing
from embertier.search.query import best

_FADING = 0.99  # what an earlier basket counts for, among a user's repeats


@dataclass(frozen=True)
class Tower:
    """An item's row ends with its popularity, and a user's vector with the weight for that.

    A model of format 1 has neither, and no `turn`.
    """

    weights: Array  # of an item, by its age; there is one for each item that counts
    turn: Array | None = None
    popularity: float = 0.0
    repeats: float = 0.0  # a seen item gains this, times the log of 1 + how often it was taken

    @classmethod
    def fading(cls, decay: float, history: int) -> "Tower":
        return cls((decay ** np.arange(history)).astype(np.float32))

    @classmethod
    def decoded(cls, content: bytes) -> "Tower":
        with np.load(io.BytesIO(content), allow_pickle=False) as saved:
            numbers = float(saved["popularity"]), float(saved["repeats"])
            return cls(saved["weights"], saved["turn"], *numbers)

    def encoded(self) -> bytes:
        np.savez(file := io.BytesIO(), **vars(self))
        return file.getvalue()

    def vectors(self, items: Table, past: Histories) -> Array:
        past = past.recent(len(self.weights))
        sums: Array = items.pool(past.keys, past.cuts, weights=self.weights[past.ages])
        tastes = sums if self.turn is None else sums[:, :-1]
        if self.turn is not None:
            # Unlike a product of matrices, this gives a user the same bits in any batch.
            tastes[:], sums[:, -1] = np.einsum("ui,ij->uj", tastes, self.turn), self.popularity
        tastes /= np.maximum(np.linalg.norm(tastes, axis=1, keepdims=True), 1e-12)
        return sums

    def search(
        self,
        index: Index,
        vectors: Array,
        past: Histories,
        k: int,
        recall: float,
        include_seen: bool = False,
        where: Where = None,
        params: Params = None,
        rescore: bool = True,
    ) -> Hits:
        """Without `rescore`, the index's int8 scores stand."""
        exclude = None if include_seen and not self.repeats else past.lists()
        with (backend := index._backend).checking():
            asked = requests.as_request(vectors, k, recall, where, params, exclude, "int")
            answer = backend.indexes.search(index.table.name, replace(asked, rescore=rescore), None)
        hits = Hits(answer, index.table, None)
        if not include_seen or not self.repeats:
            return hits
        owners, keys, counts = tally(past, _FADING)
        rows, kept = index.table.find(keys)
        scores = np.einsum("ij,ij->i", rows, vectors[owners]) + self.repeats * np.log1p(counts)
        for number, bound in enumerate(asked.filters):
            if bound and len(places := np.flatnonzero(asked.which[owners] == number)):
                are_hashes = index.table.key_type == "str"
                kept[places] &= passing(bound, answer.attributes, keys[places], are_hashes)
        valid = np.arange(k) < hits.counts[:, None]
        unseen: Any = valid.nonzero()[0], hits.keys[valid], hits.scores[valid]
        both = map(np.append, unseen, (owners[kept], keys[kept], scores[kept]))
        hits.keys, hits.scores, hits.counts = best(*both, len(past), k)  # type: ignore[call-arg,arg-type]
        return hits


def tally(past: Histories, fading: float) -> tuple[Array, Array, Array]:
    """The users and keys of distinct pairs, each with its count, in which old baskets fade."""
    firsts, pairs = past.firsts()
    return past.owners[firsts], past.keys[firsts], np.bincount(pairs, fading**past.ages)
