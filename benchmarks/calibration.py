"""Fit the planner's weights on random shapes, none of which `step_times` checks.

It prints `WEIGHTS` for `plan/costs.py`. With a file's name, measurements are added to that file,
and all of them are fitted, so that one fit can cover several machines.
"""

import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from embertier.plan import probing, sweeping
from embertier.plan.costs import estimate

_VALUES = {
    "batch_size": (128, 512, 2048, 3072),
    "dense_features": (8, 64, 512),
    "sparse_features": (2, 8, 26, 40),
    "ids_per_sample": (1, 1, 1, 3, 10),
    "hash_size": (3000, 30_000, 100_000, 300_000),
    "dim": (4, 16, 48, 96),
    "mlp": ("32x1", "128x2", "128x4", "384x2", "768x2"),
    "placement": ("host", "host", "disk:20%", "disk:5%", "disk:2%"),
}


def _shapes(count):
    random = np.random.default_rng(1)
    while count:
        shape = sweeping.Shape(**{n: v[random.integers(len(v))] for n, v in _VALUES.items()})
        if shape.sparse_features * shape.hash_size * (shape.dim + 8) < 1.5e8:
            count -= 1
            yield shape


def lookup_seconds(layout, folder):
    """Of one batch's lookups in all tables."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        sweeping.fill(layout, Path(scratch))
        with sweeping.opened(layout, Path(scratch)) as store:
            sweeping.settle(layout, store)
            draws, taken = sweeping.draws(layout, layout.job.workload.batch_size), []
            for _ in range(60):
                keys, began = dict(zip(store, next(draws), strict=True)), time.perf_counter()
                store.lookup(keys)
                taken.append(time.perf_counter() - began)
    return statistics.median(taken)


def _samples(count):
    """Each is a stage's measured seconds, and its terms."""
    machine = probing.probe(Path())
    for shape in _shapes(count):
        trained = shape.layout(machine)
        served = replace(trained, job=replace(trained.job, training=False))
        stages = {"lookup": lookup_seconds(served, Path())}, sweeping.measure(trained, Path(), 0.6)
        for layout, measured in zip((served, trained), stages, strict=True):
            for stage, seconds in measured.items():
                terms = Counter()
                for term in estimate(layout).terms:
                    terms[term.name] += term.seconds * (term.stage == stage and " " in term.name)
                if seconds:
                    yield {"shape": str(shape), "seconds": seconds, "terms": +terms}


def fit(samples):
    """Weights of at least 0 with the least squared relative error, by coordinate descent."""
    names = list(dict.fromkeys(name for sample in samples for name in sample["terms"]))
    shares = np.array(
        [[sample["terms"].get(n, 0) / sample["seconds"] for n in names] for sample in samples]
    )
    weights, gram, wanted = np.zeros(len(names)), shares.T @ shares, shares.sum(0)
    for i in np.tile(np.arange(len(names)), 2000):
        weights[i] = max(weights[i] + (wanted[i] - gram[i] @ weights) / gram[i, i], 0)
    return dict(zip(names, weights.tolist(), strict=True)), np.abs(shares @ weights - 1)


if __name__ == "__main__":
    measured = list(_samples(60))
    for file in map(Path, sys.argv[1:2]):
        measured += json.loads(file.read_text()) if file.exists() else []
        file.write_text(json.dumps(measured))
    fitted, errors = fit(measured)
    print({name: float(f"{weight:.3g}") for name, weight in fitted.items()})
    print(f"The median error of a stage is {np.median(errors):.0%}.")
