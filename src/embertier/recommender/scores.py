"""How well lists predict what users took next, and the simple lists that a model must beat."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from embertier.kernels.layout import Array
from embertier.recommender.histories import Histories
from embertier.recommender.tower import tally
from embertier.search.query import Found, best

TOP = 10
MEASURES = "hit_rate_at_10", "ndcg_at_10", "precision_at_10"


class Cases(NamedTuple):
    past: Histories
    wanted: Histories  # none is empty

    def of(self, users: Array | slice) -> "Cases":
        return Cases(self.past.of(users), self.wanted.of(users))

    def hits(self, found: Any) -> Array:
        """For each place of each user's list, whether it has an item that is wanted."""
        return np.asarray(self.wanted.have(found.keys) & (found.scores > -np.inf))


class Scores:
    """Sums over users for several ways to make lists, which may also be longer than TOP."""

    def __init__(self) -> None:
        self._sums = defaultdict[Any, Array](lambda: np.zeros(1 + len(MEASURES)))

    def add(self, way: Any, cases: Cases, found: Any) -> None:
        hits, wanted = cases.hits(found), cases.wanted
        gains = 1 / np.log2(np.arange(k := hits.shape[1]) + 2)
        counts = np.bincount(wanted.owners[wanted.firsts()[0]], minlength=len(wanted))
        ndcg = (hits * gains).sum(1) / np.cumsum(gains)[counts.clip(max=k) - 1]
        self._sums[way] += len(hits), hits.any(1).sum(), ndcg.sum(), hits.sum() / k

    def means(self, total: Callable[[Any], Array]) -> tuple[dict[Any, dict[str, float]], int]:
        """By way, and the number of users. `total` adds up the ranks' sums."""
        sums = total(list(self._sums.values())).reshape(-1, 1 + len(MEASURES))
        if not (users := int(sums[:, 0].max(initial=0))):
            return {}, 0
        means = (dict(zip(MEASURES, row, strict=True)) for row in (sums[:, 1:] / users).tolist())
        return dict(zip(self._sums, means, strict=True)), users


def most_popular(ranked: Array, past: Histories) -> Found:
    """The first of the keys in `ranked` that each user has not seen."""
    order, (firsts, _) = np.argsort(ranked), past.firsts()
    places = order[np.searchsorted(ranked, past.keys[firsts], sorter=order) % len(ranked)]
    is_listed = ranked[places] == past.keys[firsts]
    owners, places = np.divmod(np.sort((past.owners[firsts] << 32 | places)[is_listed]), 1 << 32)
    unseen_above = places - (np.arange(len(owners)) - np.searchsorted(owners, owners))
    skipped = [np.bincount(owners[unseen_above <= n], minlength=len(past)) for n in range(TOP)]
    chosen = np.stack(skipped, 1) + np.arange(TOP)
    valid = chosen < len(ranked)
    return Found(ranked[chosen * valid], np.where(valid, 0.0, -np.inf), valid.sum(1))


def most_taken(past: Histories) -> Found:
    """Each user's own items by their counts. Of equal counts, the more recent win."""
    return best(*tally(past, 1 - 1e-9), len(past), TOP)
