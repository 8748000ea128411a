"""Loading the rows of coming batches while the model works on this one."""

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

import torch

from embertier.api.backend import Backend
from embertier.errors import BadValueError
from embertier.nn.device_bags import coming
from embertier.nn.handles import Link
from embertier.nn.layers import IdFinder, Layer
from embertier.nn.sources import Source, source_of
from embertier.store.options import whole_number
from embertier.store.upkeep.warming import Coming
from embertier.train.pooling import Group
from embertier.train.training import Ids

T = TypeVar("T")
Found = list[tuple[Link, Coming]]  # the ids in a batch, by table
Finder = Callable[[Any], Found]
MAX_DEPTH = 1024
_RECENT = 3  # batches that a loop may have taken before it runs the model on the first
_MOST_CALLS = 256  # of a layer in one step
_IDS = 8000  # of a table, in batches that are loaded together


def lookahead(
    loader: Iterable[T],
    model: torch.nn.Module,
    depth: int = 8,
    *,
    keys: Callable[[T], Mapping[str, Any]] | None = None,
) -> "Ahead[T]":
    """The loader's batches, with the rows of the next `depth` loaded in the background.

    Like the loader, it can be iterated again for each epoch, and has its length.

    It watches the first batch to learn which of its parts the model's layers get. If they get
    something else, give `keys`: a function from a batch to {table name: keys}. Rows are only
    brought closer, so a step always sees the newest, and results do not change.

        for batch in nn.lookahead(loader, model):
            ...
    """
    depth = whole_number(depth, "depth", 0, MAX_DEPTH)
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    if not layers:
        raise BadValueError("the model has no Embertier layer to look ahead for")
    start = partial(_ahead, layers=layers, depth=depth, find=_told(layers, keys) if keys else None)
    return (_SizedAhead if isinstance(loader, Sized) else Ahead)(loader, start)


class Ahead(Generic[T]):
    """Each loop over it is a pass over the loader.

    A pass that `next()` has begun, or one over an iterator, goes on in the next loop instead.
    """

    def __init__(self, loader: Iterable[T], start: Callable[[Iterable[T]], Iterator[T]]) -> None:
        self._loader, self._start = loader, start
        self._begun: Any = start(loader) if isinstance(loader, Iterator) else None

    def __iter__(self) -> Iterator[T]:
        is_under_way = self._begun is not None and self._begun.gi_frame is not None
        return self._begun if is_under_way else self._start(self._loader)

    def __next__(self) -> T:
        self._begun = self._begun or self._start(self._loader)
        batch: T = next(self._begun)
        return batch

    def __getattr__(self, name: str) -> Any:
        """Training loops look for these, as to tell a sampler its epoch."""
        if name not in ("dataset", "sampler", "batch_sampler", "batch_size"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def close(self) -> None:
        if self._begun:
            self._begun.close()


class _SizedAhead(Ahead[T]):
    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True


def _ahead(
    loader: Iterable[T], layers: list[Layer], depth: int, find: Finder | None
) -> Iterator[T]:
    batches = iter(loader)  # only now, since it may start workers and draw random numbers
    recent = deque[T](maxlen=_RECENT)
    while depth and find is None:
        if not (first := list(islice(batches, 1))):
            return
        try:
            for layer in layers:
                layer._calls = deque(maxlen=_MOST_CALLS)
            recent.extend(first)
            yield first[0]
            find = _learned(layers, recent)
        finally:
            for layer in layers:
                layer._calls = None
    recent.clear()
    window: deque[tuple[T, list[Future[None]]]] = deque()
    groups = defaultdict[Backend, list[Group]](list)
    for pooler in (pooler for layer in layers for pooler in layer._poolers):
        groups[pooler.backend].append(pooler.group)
    is_sharded = any(backend.is_sharded for backend in groups)
    failure, most = None, math.inf if is_sharded else _IDS  # all ranks must stage alike
    try:
        while True:
            while not failure and len(window) <= (depth + 1) // 2:
                # Small batches are loaded together, since that has a cost for each table and call.
                taken, found, size = [], [], 0.0
                try:
                    for batch in islice(batches, depth + 1 - len(window)):
                        found.append(parts := find(batch) if find and depth else [])
                        taken.append(batch)
                        sizes = (math.inf if callable(ids) else len(ids) for _, ids in parts)
                        if (size := size + max(sizes, default=0)) > most:
                            break
                except Exception as error:  # it comes in its turn, after the batches before it
                    failure = error
                hold = torch.is_grad_enabled() and any(layer.training for layer in layers)
                loads = []
                for backend in groups if taken and depth else ():
                    wanted = [_ids_in(backend, parts) for parts in found]
                    loads += backend.training.stage(groups[backend], wanted, hold, depth + 2)
                window.extend((batch, loads) for batch in taken)
                if not taken or not depth:
                    break
            if not window:
                break
            batch, loads = window.popleft()
            for load in loads:
                with suppress(CancelledError):  # the store was closed
                    load.exception()  # waits; the layer reports what it cannot read
            yield batch
    finally:
        for _, loads in window:
            for load in loads:
                load.cancel()
    if failure:
        raise failure


def _ids_in(backend: Backend, found: Found) -> list[Ids]:
    ours = [(link, ids) for link, ids in found if link.table._backend is backend]
    return [Ids(link.table.name, link.vocabulary, ids) for link, ids in ours]


def _told(layers: list[Layer], keys: Callable[[Any], Mapping[str, Any]]) -> Finder:
    links = {link.table.name: link for layer in layers for link in layer._links}

    def find(batch: Any) -> Found:
        given = keys(batch)
        if unknown := set(given) - set(links):
            raise BadValueError(f"keys= names {sorted(unknown)}; the model has {list(links)}")
        return [(links[n], coming(links[n], part)) for n, part in given.items()]

    return find


def _learned(layers: list[Layer], recent: Iterable[Any]) -> Finder | None:
    """None if no layer was called."""
    rules: list[tuple[Layer, IdFinder, list[Source]]] = []
    for layer in layers:
        for find_ids, inputs in layer._calls or ():
            for batch in recent:
                sources = [source for value in inputs if (source := source_of(value, batch))]
                if len(sources) == len(inputs):
                    rules.append((layer, find_ids, sources))
                    break
            else:
                name = layer._links[0].table.name
                warnings.warn(
                    f"lookahead cannot find in the batch the keys of table {name!r}, so their rows "
                    f"are not loaded ahead; tell it with keys=lambda batch: {{{name!r}: ...}}, "
                    "which may leave out small tables",
                    stacklevel=3,
                )

    def find(batch: Any) -> Found:
        found = []
        for layer, find_ids, sources in rules:
            with suppress(LookupError, ValueError):  # the layer will say what is wrong, if anything
                ids = find_ids(*(source(batch) for source in sources))
                found += [(layer._links[i], part) for i, part in ids]
        return found

    return find if any(layer._calls for layer in layers) else None
