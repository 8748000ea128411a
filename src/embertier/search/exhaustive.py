"""The best rows for some queries, by scoring every eligible row of the table for all in one pass.

Its cost does not depend on how many rows tie, where that of a search does. It needs no codes.
"""

from collections.abc import Callable

import numpy as np

from embertier.kernels.layout import LANES, Array
from embertier.search.query import Fetch, Found, Task, best, pieces
from embertier.search.view import View, is_listed, positions_in

_STEP_VALUES, _MOST_QUERIES, _MOST_HITS = 1 << 20, 512, 1 << 19
_MASK_BYTES = 16 << 20


def run(
    view: View, task: Task, fetch: Fetch, found: Found, places: Array, check: Callable[[], None]
) -> None:
    """As `query.run`."""
    step = min(_MOST_HITS // task.k, _MOST_QUERIES)
    if sum(map(is_listed, task.masks)) > 1:  # each becomes a bitmap
        step = min(step, _MASK_BYTES // view.alive.nbytes)
    for piece in pieces(places, max(step, 1)):
        keys, scores, counts = _best(view, task, fetch, piece, check)
        found.keys[piece, : task.k], found.scores[piece, : task.k] = keys, scores
        found.counts[piece] = counts


def _best(view: View, task: Task, fetch: Fetch, places: Array, check: Callable[[], None]) -> Found:
    k, size, vectors = task.k, len(places), precise(task.vectors[places], view.unit)
    used, which = np.unique(task.which[places], return_inverse=True)
    masks, excluded = [view.as_bits(task.masks[i]) for i in used], _excluded(task, places)
    found, held = Found.nothing(size, k), list[tuple[Array, Array, Array]]()
    step = max(_STEP_VALUES // (LANES * max(vectors.shape[1], size // 2)), 1)
    for block in range(0, blocks := view.size // LANES, step):
        check()
        span = slice(block, min(block + step, blocks))
        words = np.array([mask[span] for mask in masks])
        if len(inside := positions_in(np.bitwise_or.reduce(words))):
            keys = view.keys_between(LANES * span.start, LANES * span.stop)[inside]
            with np.errstate(over="ignore"):
                scores = (vectors @ precise(fetch(keys), view.unit).T).astype(np.float32)
            kept = scores >= found.scores[:, -1:]
            if len(masks) > 1:
                kept &= (words[:, inside // LANES] >> inside % LANES & 1).astype(bool)[which]
            low, high = np.searchsorted(excluded[0], (LANES * span.start, LANES * span.stop))
            columns = np.searchsorted(inside, gone := excluded[0][low:high] - LANES * block)
            is_there = inside[columns % len(inside)] == gone
            kept[excluded[1][low:high][is_there], columns[is_there]] = False
            if np.count_nonzero(kept) > 2 * size * k:
                kept &= scores >= np.partition(np.where(kept, scores, -np.inf), -k)[:, -k, None]
            owners, columns = np.nonzero(kept)
            held.append((owners, keys[columns], scores[owners, columns] + np.float32(0)))
        if span.stop == blocks or 2 * sum(len(part[0]) for part in held) > size * k:
            valid = np.arange(k) < found.counts[:, None]
            held.append((valid.nonzero()[0], found.keys[valid], found.scores[valid]))
            owners, keys, scores = map(np.concatenate, zip(*held, strict=True))
            found, held = best(owners, keys, scores, size, k), []
    return found


def _excluded(task: Task, places: Array) -> tuple[Array, Array]:
    """Positions in order, and the query of each."""
    if task.excluded is None or task.cuts is None:
        return places[:0], places[:0]
    lists = [task.excluded[task.cuts[i] : task.cuts[i + 1]] for i in places.tolist()]
    order = np.argsort(positions := np.concatenate(lists))
    return positions[order], np.repeat(np.arange(len(places)), list(map(len, lists)))[order]


def precise(rows: Array, unit: bool) -> Array:
    """In float64, and with `unit` at a length of 1."""
    rows = rows.astype(np.float64)
    if unit:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    return rows
