"""The best rows for some queries, by scoring every row for all of them in one pass.

Its cost does not depend on how many rows tie, where that of a search does.
"""

from collections.abc import Callable

import numpy as np

from embertier.kernels.layout import LANES, Array
from embertier.search.query import Fetch, Found, Task
from embertier.search.view import View, positions_in

_STEP_VALUES, _MOST_BLOCKS = 1 << 20, 256


def run(
    view: View, task: Task, fetch: Fetch, found: Found, places: Array, check: Callable[[], None]
) -> None:
    """As `query.run`, on a view with no delta and a task with one mask that leaves each query k
    rows or more. Any of the rows that tie at the cut may win."""
    base, k, vectors = view.base, task.k, precise(task.vectors[places], view.unit)
    scores = np.full((len(places), k), -np.inf, np.float32)
    keys = np.zeros((len(places), k), np.int64)
    step = min(max(_STEP_VALUES // (LANES * base.shape.dim), 1), _MOST_BLOCKS)
    for block in range(0, base.shape.blocks, step):
        check()
        positions = positions_in(task.masks[0][block : block + step]) + LANES * block
        if not len(positions):
            continue
        step_keys = base.keys[positions]
        with np.errstate(over="ignore"):
            products = (vectors @ precise(fetch(step_keys), view.unit).T).astype(np.float32)
        for i, place in enumerate(places):
            better = np.flatnonzero(products[i] > scores[i].min())
            if task.excluded is not None and task.cuts is not None:
                excluded = task.excluded[task.cuts[place] : task.cuts[place + 1]]
                better = better[~np.isin(positions[better], excluded)]
            if len(better):
                both = np.append(scores[i], products[i, better])
                best = np.argpartition(-both, k - 1)[:k]
                scores[i], keys[i] = both[best], np.append(keys[i], step_keys[better])[best]
    order = np.argsort(-scores, axis=1)
    found.scores[places] = np.take_along_axis(scores, order, 1)
    found.keys[places], found.counts[places] = np.take_along_axis(keys, order, 1), k


def precise(rows: Array, unit: bool) -> Array:
    """In float64, and with `unit` at a length of 1."""
    rows = rows.astype(np.float64)
    if unit:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    return rows
