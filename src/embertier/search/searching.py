"""One call of search: its filters, its plan for each query, and who does the work."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from embertier.kernels.layout import Array
from embertier.search import exhaustive, query, selecting
from embertier.search.calibration import EVERYTHING
from embertier.search.loaded import LoadedIndex
from embertier.search.part import Part
from embertier.search.values import Bound
from embertier.search.view import View, count_bits, is_listed
from embertier.store.system.workers import Workers

_EXTRACT_BYTES, _EXTRACT_QUERIES = 48 << 20, 64
_FEW_SHARE = 128
_THREAD_QUERIES = 8  # fewer are not worth waking a thread for


@dataclass
class Request:
    """Checked arguments. Query i has filters[which[i]], and may not have the keys exclude[i]."""

    vectors: Array
    k: int
    recall: float
    filters: list[Bound | None]
    which: Array
    exclude: list[Array] | None = None
    rescore: bool = True  # else int8 scores stand, to measure what they cost

    @property
    def texts(self) -> Counter[str]:
        return Counter(bound.text for bound in self.filters if bound)


def exclusions(view: View, lists: list[Array]) -> tuple[Array, Array]:
    positions = view.locate(np.concatenate(lists))
    owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    both = np.unique((owners << 31 | positions)[positions >= 0])
    return both & 2**31 - 1, np.searchsorted(both, np.arange(len(lists) + 1) << 31)


def _few(view: View, request: Request, k: int) -> int:
    """Up to so many rows are quicker to score one by one than to search for under a mask."""
    is_shared = len(request.filters) == 1 and len(request.vectors) >= _EXTRACT_QUERIES
    return -1 if is_shared and view.base.shape.bits == 8 else max(view.size // _FEW_SHARE, 4 * k)


def _tasks(loaded: LoadedIndex, request: Request) -> Iterator[tuple[query.Task, Array]]:
    """The work, as tasks with the places of their queries. Their masks take bounded memory."""
    view, calibration = loaded.view, loaded.description.calibration
    k, recall, size = min(request.k, view.rows), request.recall, len(request.vectors)
    excluded, cuts = exclusions(view, request.exclude) if request.exclude else (None, None)
    depth = k if cuts is None else k + int(np.diff(cuts).max(initial=0))
    band = max(calibration.band_for(n, recall) for n in {k, depth if calibration.bands else k})
    band, useful = band * request.rescore, np.asarray(request.vectors.any(axis=1))
    for numbers, sets in selecting.shares(
        loaded.masks, view, request.filters, _few(view, request, k)
    ):
        places, which = np.arange(size), request.which
        if len(request.filters) > 1:
            (chosen := np.full(len(request.filters), -1))[numbers] = np.arange(len(numbers))
            places, which = places[chosen[which] >= 0], chosen[which].clip(0)
        if not (most := min(k, max(eligible.rows for eligible in sets))):
            continue
        z = np.array([calibration.z_for(k, recall, eligible) for eligible in sets])[which]
        if cuts is not None and (many := np.diff(cuts) > k).any():
            safe = [calibration.z_for(k, recall, rows._replace(is_fair=False)) for rows in sets]
            z = np.where(many, np.maximum(z, np.array(safe)[which]), z)
        masks = [eligible.bits for eligible in sets]
        task = query.Task(request.vectors, most, z, band, masks, which, excluded, cuts)
        if view.base.shape.bits == 1:  # few rows are all scored from the table
            are_few = np.array([eligible.rows <= 2 * depth for eligible in sets])[which]
            task.sign_bands = np.where(are_few & request.rescore, EVERYTHING, band)
        if not useful[places].all():
            # All rows tie for a query of zeros, so only the lowest keys can be among its hits.
            zeros, places = places[~useful[places]], places[useful[places]]
            count = most + (0 if cuts is None else int(np.diff(cuts).max()))
            lowest = [
                view.lowest(view.as_bits(bits), count) if i in which[zeros] else bits
                for i, bits in enumerate(masks)
            ]
            yield replace(task, masks=lowest, band=1.0, sign_bands=None), zeros
        yield task, places


def _extract(view: View, bits: Array) -> Part | None:
    """For many queries, packing the few eligible rows together is cheaper than masking the rest."""
    if is_listed(bits) or view.base.shape.bits == 1:
        return None
    rows = count_bits(bits[: view.base.shape.blocks])
    shape = view.base.extract_shape(rows)
    pays = 2 * shape.blocks < view.base.shape.blocks and shape.size_bytes <= _EXTRACT_BYTES
    return view.base.extract(bits, rows) if pays else None


def on_host(loaded: LoadedIndex, request: Request, workers: Workers) -> query.Found:
    view, found = loaded.view, query.Found.nothing(len(request.vectors), request.k)
    is_estimated, is_exact = False, request.recall == 1 or not loaded.description.calibration.ks
    for task, places in _tasks(loaded, request):
        if is_exact and task.band and view.base.shape.bits == 1:  # signs bound no error
            exhaustive.run(view, task, loaded.fetch, found, places, lambda: None)
            continue
        is_estimated |= not task.band
        if len(task.masks) == 1 and len(places) >= _EXTRACT_QUERIES:
            task.extract = _extract(view, task.masks[0])

        def work(piece: Array, task: query.Task = task) -> None:
            query.run(view, task, loaded.fetch, found, piece)

        if (threads := min(workers.threads, len(places) // _THREAD_QUERIES)) > 1:
            workers.each(work, np.array_split(places, threads))
        else:
            work(places)
    if view.unit and is_estimated:  # an int8 estimate may lie beyond any cosine
        np.clip(found.scores, -1, 1, out=found.scores, where=found.scores > -np.inf)
    loaded.waste += len(request.vectors) * view.delta_rows
    return found
