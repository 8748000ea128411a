"""One call of search: its filters, its plan for each query, and who does the work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from embertier.kernels.layout import Array
from embertier.search import query
from embertier.search.loaded import LoadedIndex
from embertier.search.part import Part
from embertier.search.values import Bound
from embertier.search.view import View, count_bits
from embertier.store.system.workers import Workers

_MASK_BYTES, _EXTRACT_BYTES, _EXTRACT_QUERIES = 16 << 20, 48 << 20, 64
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
    def texts(self) -> set[str]:
        return {bound.text for bound in self.filters if bound}


def exclusions(view: View, lists: list[Array]) -> tuple[Array, Array]:
    positions = view.locate(np.concatenate(lists))
    owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    both = np.unique((owners << 31 | positions)[positions >= 0])
    return both & 2**31 - 1, np.searchsorted(both, np.arange(len(lists) + 1) << 31)


def _tasks(loaded: LoadedIndex, request: Request) -> Iterator[tuple[query.Task, Array]]:
    """The work, as tasks with the places of their queries. Their bitmaps take bounded memory."""
    view, calibration = loaded.view, loaded.description.calibration
    k, recall, size = min(request.k, view.rows), request.recall, len(request.vectors)
    band = calibration.band_for(k, recall) if request.rescore else 0.0
    excluded, cuts = exclusions(view, request.exclude) if request.exclude else (None, None)
    step = max(_MASK_BYTES // view.alive.nbytes, 1)
    useful = np.asarray(request.vectors.any(axis=1))
    for first in range(0, len(request.filters), step):
        sets = [loaded.masks.of(bound) for bound in request.filters[first : first + step]]
        places, which = np.arange(size), request.which
        if len(request.filters) > step:
            places, which = places[which // step == first // step], which % step % len(sets)
        if not (most := min(k, max(eligible.rows for eligible in sets))):
            continue
        z = np.array([calibration.z_for(k, recall, eligible) for eligible in sets])[which]
        if cuts is not None and (many := np.diff(cuts) > k).any():
            safe = [calibration.z_for(k, recall, rows._replace(is_fair=False)) for rows in sets]
            z = np.where(many, np.maximum(z, np.array(safe)[which]), z)
        masks = [eligible.bits for eligible in sets]
        task = query.Task(request.vectors, most, z, band, masks, which, excluded, cuts)
        if not useful[places].all():
            # All rows tie for a query of zeros, so only the lowest keys can be among its hits.
            zeros, places = places[~useful[places]], places[useful[places]]
            count = most + (0 if cuts is None else int(np.diff(cuts).max()))
            lowest = [
                view.lowest(bits, count) if i in which[zeros] else bits
                for i, bits in enumerate(masks)
            ]
            yield replace(task, masks=lowest, band=1.0), zeros
        yield task, places


def _extract(view: View, bits: Array) -> Part | None:
    """For many queries, packing the few eligible rows together is cheaper than masking the rest."""
    rows = count_bits(bits[: view.base.shape.blocks])
    shape = view.base.extract_shape(rows)
    pays = 2 * shape.blocks < view.base.shape.blocks and shape.size_bytes <= _EXTRACT_BYTES
    return view.base.extract(bits, rows) if pays else None


def on_host(loaded: LoadedIndex, request: Request, workers: Workers) -> query.Found:
    view, found = loaded.view, query.Found.nothing(len(request.vectors), request.k)
    is_estimated = False
    for task, places in _tasks(loaded, request):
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
