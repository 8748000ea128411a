"""A batch of queries on the CPU: from vectors and bitmaps to the best keys, in order."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embertier.kernels.cpu import scan, select
from embertier.kernels.cpu.lanes import ROW_ALIGN
from embertier.kernels.layout import LANES, Array
from embertier.search import signs
from embertier.search.part import Part, blocks_for
from embertier.search.view import View, is_listed
from embertier.store.system.memory import address_of

_WORK_BYTES, _ROW_BYTES = 16 << 20, 256 << 10
_MOST_QUERIES = 512
_NONE = np.empty(0, np.int64)
_local = threading.local()

Fetch = Callable[[Array], Array]  # gives the float32 rows of keys


class Found(NamedTuple):
    keys: Array
    scores: Array
    counts: Array

    @classmethod
    def nothing(cls, queries: int, k: int) -> "Found":
        scores = np.full((queries, k), -np.inf, np.float32)
        return cls(np.zeros((queries, k), np.int64), scores, np.zeros(queries, np.int64))


def best(owners: Array, keys: Array, scores: Array, size: int, k: int) -> Found:
    """Each query's k best among some candidates. Of equal scores, low keys win."""
    order, found = np.lexsort([keys, -scores, owners]), Found.nothing(size, k)
    owners = owners[order]
    places = np.arange(len(order)) - np.searchsorted(owners, owners)
    kept, cells = order[places < k], (owners[places < k], places[places < k])
    found.keys[cells], found.scores[cells] = keys[kept], scores[kept]
    found.counts[:] = np.bincount(cells[0], minlength=size)
    return found


@dataclass
class Task:
    """Query i may have the positions in masks[which[i]], except excluded[cuts[i]:cuts[i + 1]].

    A mask is a bitmap, or an int32 list of positions.
    """

    vectors: Array
    k: int
    z: Array  # for each query
    band: float  # the share of the worst int8 error within which rows are scored again
    masks: list[Array]
    which: Array
    excluded: Array | None = None  # sorted for each query
    cuts: Array | None = None
    extract: Part | None = None  # of the base, for the only mask
    sign_bands: Array | None = None  # for each query, if they are not `band`


def prepared(vectors: Array, unit: bool, band: float) -> tuple[Array, Array]:
    """The QUERY records of some vectors, and the int8 codes that they point to."""
    queries = np.zeros(len(vectors), select.QUERY)
    width = -(-vectors.shape[1] // 4) * 4
    codes = np.empty(len(vectors) * width + ROW_ALIGN, np.int8)[:-ROW_ALIGN].reshape(-1, width)
    scan.prepare(vectors, unit, band, codes, queries)
    return queries, codes


def pieces(places: Array, step: int) -> list[Array]:
    return [places[start : start + step] for start in range(0, len(places), step)]


def run(
    view: View, task: Task, fetch: Fetch, found: Found, places: Array, most_read: int = 1 << 62
) -> Array:
    """Answer the queries at `places`. Those with more close calls than they keep get another try.

    It gives the places of those that are left once together they would keep over `most_read`.
    """
    kept = (4 if task.band else 2) * task.k + 4 * LANES
    kept *= 4 if task.band and view.base.shape.bits == 1 else 1
    first = kept
    while len(places) and (kept == first or kept * len(places) <= most_read):
        cost = 12 * kept + 24 * view.base.shape.lists
        step = min(max(_WORK_BYTES // cost, 1), _MOST_QUERIES)
        left = [_answer(view, task, fetch, found, piece, kept) for piece in pieces(places, step)]
        places, kept = left[0] if len(left) == 1 else np.concatenate(left), 4 * kept
    return places


def _work(size_bytes: int) -> Array:
    """Memory that is kept between calls, since fresh pages cost as much as a search."""
    if len(work := getattr(_local, "work", ())) < size_bytes:
        work = np.empty(size_bytes, np.uint8)
        if size_bytes <= 2 * _WORK_BYTES:
            _local.work = work
    return work  # type: ignore[return-value]


def _described(mask: Array) -> tuple[int, int]:
    """Its address, and its length if it is a list."""
    address = address_of(mask) if len(mask) else 0
    return address, len(mask) if is_listed(mask) else -1


def _answer(view: View, task: Task, fetch: Fetch, found: Found, places: Array, kept: int) -> Array:
    size, lists, base = len(places), blocks_for(view.base.shape.lists) * LANES, view.base.address
    vectors = task.vectors[places]
    has_signs = view.base.shape.bits == 1  # whose delta has int8 codes, with their worst error
    queries, codes = prepared(vectors, view.unit, float(task.band > 0) if has_signs else task.band)
    if has_signs:
        bands = task.band if task.sign_bands is None else task.sign_bands[places]
        _tables = signs.prepare(view.base, queries, codes, bands)
    cell = size * lists
    work = _work(24 * cell + 8 * lists + 12 * size * (kept + LANES))
    visits = np.ndarray((lists, size), scan.VISIT, work)
    means = np.ndarray((size, lists), np.float32, work, 16 * cell)
    taken = np.ndarray((size, lists), np.int32, work, 20 * cell)
    hopes = np.ndarray(lists, np.float32, work, 24 * cell)
    booked = np.ndarray(lists, np.int32, work, 24 * cell + 4 * lists)
    masks = np.array([_described(mask) for mask in task.masks])
    excluded = (_NONE, _NONE) if task.excluded is None else (task.excluded, task.cuts)
    given: Any = task.z, masks, task.which, *excluded
    buffers = work[24 * cell + 8 * lists :]
    select.equip(queries, places, given, task.k, kept, buffers)
    scan.orient(base, queries, means)
    parts = base, view.delta.address
    if masks[:, 1].max() >= 0:
        scan.score_listed(parts, queries)
    scanned = (task.extract or view.base).address
    delta = (view.base.shape.blocks, blocks_for(view.delta_rows))
    most = scan.search((scanned, parts[1]), delta, queries, means, (taken, hopes, visits, booked))
    entries, counts = np.empty((size, most), np.int64), queries["count"]
    if task.band:
        select.list_keys(parts, queries, entries)
        rescore(view, vectors, entries, counts, task.k, fetch, found, places)
    else:
        select.list_estimates(queries, entries)
        entries.sort()
        select.give_estimates(parts, queries, entries, places, found[:])
    left: Array = places[counts < 0]
    return left


def rescore(
    view: View,
    vectors: Array,
    keys: Array,
    counts: Array,
    k: int,
    fetch: Fetch,
    found: Found,
    places: Array,
) -> None:
    """Order each query's first `counts` keys by their true rows. Of equal scores, low keys win."""
    keys.sort()
    cells = np.flatnonzero(np.arange(keys.shape[1]) < counts[:, None])
    entries, step = np.full_like(keys, select.NO_KEY), max(_ROW_BYTES // vectors[0].nbytes, 256)
    for piece in pieces(cells, step):
        select.list_scores(vectors, fetch(keys.take(piece)), piece, view.unit, entries)
    entries.sort()
    select.give_scores(keys, entries, k, places, found[:])
