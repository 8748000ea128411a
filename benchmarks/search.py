"""Search against ScaNN and Faiss, each at its fastest setting whose measured recall is 0.90."""

import time
from pathlib import Path

import numpy as np

import embertier as et
from benchmarks import items
from benchmarks.measure import Result, race

ROWS, QUERIES, RECALL = 1_000_000, 256, 0.9
PLOT = Path(__file__).parents[1] / "docs/recall.png"
_ENOUGH = 0.985


def _sweep(library, run, true, k):
    """(recall, seconds, setting) along each ladder, up to where a step no longer helps."""
    points = []
    for ladder in library.ladders(k):
        step, before = 0, 0.0
        while step < len(ladder):
            began = time.perf_counter()
            found = run(ladder[step])
            seconds, recall = time.perf_counter() - began, items.recall(found, true)
            points.append((recall, seconds, ladder[step]))
            if recall > _ENOUGH or (len(ladder) > 20 and recall > 0.7 and recall < before + 0.002):
                break
            is_close = len(ladder) < 20 or RECALL - 0.04 < recall < RECALL
            step, before = step + (1 if is_close else 3 if 0.6 < recall < RECALL else 6), recall
            if len(ladder) > 20 and recall > 0.96:
                break
    return points


class _Contest:
    def __init__(self):
        self.curves = {}

    def __call__(self, case, data, k, ours, targets, filters=None, singly=False):
        from benchmarks.searchers import groups_of, passing

        rows, queries = data
        groups = groups_of(len(rows))
        masks = None if filters is None else [passing(groups, low) for low in filters]
        true, chosen = items.best(rows, queries, k, masks), []

        def run(search):
            if singly:
                return [search(query[None], k, None)[0] for query in queries]
            return search(queries, k, filters)

        for library in (ours, *targets):
            run(next(library.ladders(k))[0])
            points = _sweep(library, run, true, k)
            self.curves.setdefault(case, {})[library.name] = [point[:2] for point in points]
            good = sorted((point for point in points if point[0] >= RECALL), key=lambda p: p[1])[:3]
            again = race(
                [lambda _, point=point: run(point[2]) for point in good], lambda: [None], 2
            )
            chosen.append(good[int(np.argmin(again))])
        seconds = race(
            [lambda _, point=point: run(point[2]) for point in chosen], lambda: [None], 9
        )
        rates = [QUERIES / taken for taken in seconds]
        for i, (peer, target) in enumerate(targets.items(), 1):
            name = f"{peer.name} (recalls {chosen[0][0]:.3f}, {chosen[i][0]:.3f})"
            yield Result(case, name, rates[0], rates[i], "queries/s", target)

    def plot(self):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(13, 6), layout="constrained")
        panels = figure.subplots(2, 4).flat
        for (case, curves), panel in zip(self.curves.items(), panels, strict=False):
            for name, points in curves.items():
                front = [p for p in points if not any(o[0] > p[0] and o[1] < p[1] for o in points)]
                recalls, seconds = np.array(sorted(front)).T
                colour = {"Embertier": "C3", "ScaNN": "C0", "Faiss": "C2"}.get(name, "C1")
                panel.semilogy(recalls, QUERIES / seconds, ".-", label=name, color=colour)
            panel.set(
                title=case, xlim=(0.75, 1), xlabel="measured recall", ylabel="queries a second"
            )
            panel.legend()
        for panel in panels:
            panel.remove()
        figure.savefig(PLOT, dpi=80)


def search(_work, folder):
    from benchmarks.searchers import Faiss, Hnsw, Ours, Scann

    contest, topics = _Contest(), items.Topics()
    rows, sample, queries = topics.items(ROWS), topics.queries(QUERIES), topics.queries(QUERIES)
    with et.open(folder / "search", ram="4GiB", threads=1) as store:
        Ours(store, rows[:20_000], sample)  # compiles the kernels
        ours, scann, faiss = Ours(store, rows, sample), Scann(rows), Faiss(rows)
        given = (rows, queries), 1000, ours
        yield from contest("No filter", *given, {scann: 4, faiss: 8})
        yield from contest("One query at a time", *given, {scann: 2.5}, singly=True)
        shared, per_query = np.full(QUERIES, 30), np.arange(QUERIES) % 91
        yield from contest("A shared 10% filter", *given, {faiss: 10}, shared)
        yield from contest("A 10% filter for each query", *given, {faiss: 1.5}, per_query)
        yield from contest("k = 10", (rows, queries), 10, ours, {scann: 4, Hnsw(rows): 1})
        yield Result("Build time", "ScaNN", ours.build_seconds, scann.build_seconds, "s", 1, True)
        del scann, faiss
        rows = items.unit(rows)
        ours = Ours(store, rows, sample)
        yield from contest("Rows of unit length", (rows, queries), 1000, ours, {Scann(rows): 2})
        sample, queries, rows = np.split(items.glove(folder), [QUERIES, 2 * QUERIES])
        ours, scann = Ours(store, rows, sample), Scann(rows)
        for k in (100, 1000):
            yield from contest(f"GloVe, k = {k}", (rows, queries), k, ours, {scann: 1.5})
    contest.plot()
