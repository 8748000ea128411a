"""What a loss of precision costs a model, measured on the same samples before and after."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embertier.api.store import Store
from embertier.errors import BadValueError
from embertier.formats.tabular import files_in
from embertier.formats.text import Hints
from embertier.kernels.layout import Array

AUC, ENTROPY, RECALL = "auc", "normalised_entropy", "recall"
_MOST_QUERIES = 100_000
_UNSEEN = 4  # with which a bound on no observed change is about the exact binomial one


class Change(NamedTuple):
    before: float
    after: float
    loss: float  # positive if it got worse
    deviation: float  # the standard error of that


class Evaluator(NamedTuple):
    tables: list[str]  # those that its measures depend on
    samples: int  # of the rarer label, or queries
    compare: Callable[[Store], dict[str, Change]]  # with the source


def _standings(scores: Array, labels: Array) -> list[Array]:
    """For each label, each sample's share of rightly ordered pairs. Either's mean is the AUC."""
    misses, clicks = scores[labels == 0], scores[labels == 1]

    def below(values: Array, others: Array) -> Array:
        others = np.sort(others)
        twice = others.searchsorted(values) + others.searchsorted(values, "right")  # a tie is half
        return np.asarray(twice) / (2 * len(others))

    return [1 - below(misses, clicks), below(clicks, misses)]


def auc_change(before: Array, after: Array, labels: Array) -> Change:
    """With the variance of DeLong, DeLong and Clarke-Pearson (1988)."""
    old, new = _standings(before, labels), _standings(after, labels)
    variance = sum((a - b).var() / max(len(a) - 1, 1) for a, b in zip(old, new, strict=True))
    variance += _UNSEEN / (len(old[0]) * len(old[1])) ** 2  # pairs that may yet change places
    first, second = float(old[1].mean()), float(new[1].mean())
    return Change(first, second, first - second, math.sqrt(variance))


def mean_change(before: Array, after: Array, sign: int, unseen: float = 0) -> Change:
    """A few more differences of size `unseen` are allowed for, since rare ones may not show."""
    losses = sign * (after - before)
    squares = len(losses) * losses.var() + _UNSEEN * unseen**2
    deviation = math.sqrt(squares) / max(len(losses) - 1, 1)
    return Change(float(before.mean()), float(after.mean()), float(losses.mean()), deviation)


def of_clicks(source: Store, path: Path, hints: Hints) -> Evaluator:
    from embertier import nn
    from embertier.formats.clicks import ClickLog
    from embertier.models.click_model import ClickModel

    schema = ClickModel.described_in(source).schema
    log = ClickLog(files_in([path]), schema, True, hints)

    def run(store: Store) -> Array:
        nn.load(store, model := ClickModel.described_in(store))
        return np.hstack([np.empty((2, 0)), *model.logits(log)])

    before, labels = run(source)
    if not 0 < (clicks := int(labels.sum())) < len(labels):
        counts = f"{clicks} of its {len(labels)} are 1"
        raise BadValueError(f"{path} needs rows of both labels, and {counts}")
    rate = clicks / len(labels)
    entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)

    def compare(store: Store) -> dict[str, Change]:
        after = run(store)[0]
        old, new = ((np.logaddexp(0, x) - labels * x) / entropy for x in (before, after))
        return {AUC: auc_change(before, after, labels), ENTROPY: mean_change(old, new, 1)}

    return Evaluator(schema.tables, min(clicks, len(labels) - clicks), compare)


def of_users(source: Store, path: Path, k: int, hints: Hints) -> Evaluator:
    """Whether each user's last item is among the k best, as `train two-tower` tests it."""
    from embertier.formats.interactions import Columns, read_interactions
    from embertier.recommender.logs import Log
    from embertier.recommender.stored import ITEMS, USERS, Recommender

    model, key_types = Recommender(source), (None, source[ITEMS].key_type)
    columns, tower = Columns(*model.run["columns"]), model.tower
    rows = read_interactions(files_in([path]), columns, hints, key_types=key_types).rows
    log, tests = Log(rows, has_baskets=tower.turn is not None), []
    for piece in log.pieces():
        cases = piece.last_items(piece.every(log.step_for(_MOST_QUERIES)))
        tests.append(cases.of(np.flatnonzero(source[ITEMS].find(cases.wanted.keys)[1])))
    if not (users := sum(len(cases.past) for cases in tests)):
        raise BadValueError(f"in {path}, no user has two items of which the store knows the last")

    def hits(store: Store) -> Array:
        found = []
        for cases in tests:
            vectors = store._backend.records.rounded(USERS, tower.vectors(store[ITEMS], cases.past))
            found.append(cases.hits(tower.search(store.index(ITEMS), vectors, cases.past, k, 1)))
        return np.concatenate(found).any(1).astype(float)

    def compare(store: Store) -> dict[str, Change]:
        return {RECALL: mean_change(before, hits(store), -1, 1)}

    before = hits(source)
    return Evaluator([ITEMS, USERS], users, compare)


def of_queries(source: Store, path: Path, table: str | None, k: int, hints: Hints) -> Evaluator:
    """The share of the source's k best rows that each query still finds."""
    from embertier.formats.vectors import read_rows

    indexed = [name for name in source if source._backend.indexes.metric(name)]
    if not indexed:
        raise BadValueError(
            f"{source.path} has no model and no index for --eval to judge; give --max-row-error"
        )
    if (name := table or indexed[0]) not in indexed or (not table and len(indexed) > 1):
        raise BadValueError(f"--table must name the one to search, of {', '.join(indexed)}")
    queries = read_rows(path, _MOST_QUERIES, hints)

    def best(store: Store) -> list[Array]:
        hits = store.index(name).search(queries, k, 1)
        return [keys[:n] for keys, n in zip(hits.keys, hits.counts.tolist(), strict=True)]

    before = best(source)

    def compare(store: Store) -> dict[str, Change]:
        pairs = zip(before, best(store), strict=True)
        kept = np.array([1 - len(np.setdiff1d(a, b)) / max(len(a), 1) for a, b in pairs])
        return {RECALL: mean_change(np.ones(len(kept)), kept, -1, 1 / k)}

    return Evaluator([name], len(queries), compare)
