"""One store behind the server: warmed, followed, and read at one version at a time."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from embertier.api.store import Store
from embertier.errors import Error, StateError
from embertier.serve.loading import Trained
from embertier.serve.recall import RecallChecks
from embertier.serve.settings import Model
from embertier.serve.turns import Kind, Turn, Turns

T = TypeVar("T")
NO_RANK = "a rank of this server does not answer; ask another replica"
_RETRY_SECONDS, _PATIENCE_SECONDS, _RANK_TIMEOUT_SECONDS = 1.0, 5.0, 30.0
_CATCH_UP_SECONDS = 600.0

_log = logging.getLogger("embertier")


class Moved(Exception):
    """The store went to another version during a read."""


class Served:
    def __init__(self, model: Model, store: Store) -> None:
        self.model, self.store = model, store
        self.status = store._backend.status
        self._shards: Any = store._backend if store._backend.is_sharded else None
        self.trained, self.turns = Trained(model.name, store), Turns()
        self.recall = RecallChecks(self.turns.new(Kind.SEARCH, is_long=True))
        self.failures = 0
        self.hits_before: dict[str, dict[str, int]] = {}  # those of warming up
        self.problem, self._retry_at = "", math.inf
        self._refused: tuple[object, float] = None, 0.0  # a version, until some time
        store._backend.indexes.land_within(
            partial(self.turns.without, Kind.SEARCH, Kind.PREDICTION, Kind.POOL)
        )

    @property
    def is_whole(self) -> bool:
        """False once a rank is lost or does not answer."""
        return not self._shards or self._shards.ranks.waited_seconds() < _PATIENCE_SECONDS

    @property
    def tables(self) -> list[str]:
        return self.model.tables or list(self.store)

    @property
    def indexed(self) -> list[str]:
        return [name for name, table in self.status.version.tables.items() if table.rows.files]

    def unless_moved(self, read: Callable[[], T]) -> tuple[T, int]:
        """A short read goes without a turn, and is checked after. Gives its version too."""
        status = self.status
        version = status.version
        try:
            result = read()
        except Error:
            if status.version is version:
                raise
        if status.version is not version:
            raise Moved
        return result, version.number

    def in_turn(self, turn: Turn, read: Callable[[], T]) -> tuple[T, int]:
        with turn:
            return read(), self.store.version

    def warm(self) -> None:
        """Load the models, the hot rows and the indexes."""
        store, deadline = self.store, time.monotonic() + _CATCH_UP_SECONDS
        while self._shards and self.model.url and time.monotonic() < deadline:
            with suppress(StateError):  # until all hosts have fetched the same version
                store.refresh()
                break
            time.sleep(_RETRY_SECONDS)
        if self.model.module:
            self.trained.build(self.model.module, strict=not self.model.brokers)
        self.trained.load()
        for name in store if self.status.options.gpu_bytes else ():
            self._load_gpu_kernels(name)
        if self.model.warm_share:
            from embertier.compat.hps_stores import preload

            preload(store, self.model.warm_share)
        store.warm()
        for name in self.indexed:
            for k in (1, 1000):
                store.index(name).search(np.ones(store[name].dim), k)
        self.hits_before = {name: stats["hits"] for name, stats in store.stats().items()}
        if self._shards:
            seconds = (self.model.ranks or {}).get("timeout", _RANK_TIMEOUT_SECONDS)
            self._shards.all("timeout", seconds)

    def _load_gpu_kernels(self, name: str) -> None:
        for keys, _ in islice((table := self.store[name]).scan(), 1):
            table.find(keys[:1])
            table.pool(keys[:1], [0, 1])

    def follow(self) -> None:
        """Move to the newest commit. If that cannot be read, the old one is served on."""
        try:
            # Only all ranks together know whether one of them is behind.
            if self._shards or time.monotonic() > self._retry_at or self.status.is_behind():
                if self._is_refused():
                    return
                self._move()
            self.problem = ""
        except Exception as error:
            self.failures += 1
            if str(error) != self.problem:
                _log.error("%s cannot follow its store: %s", self.model.name, error)
            self.problem = str(error)

    def _is_refused(self) -> bool:
        """Trying a checkpoint stops the module, so one that did not fit is seldom tried again."""
        version, until = self._refused
        return time.monotonic() < until and self.status.newest() == version

    def _refresh(self) -> None:
        if not (module := self.trained.module):
            self.store.refresh()
            return
        self._refused = self.status.newest(), time.monotonic() + _PATIENCE_SECONDS
        module.refresh()

    def _move(self) -> None:
        """Each kind of read goes on as soon as all that it needs is at the new version."""
        status, without = self.status, self.turns.without
        with without(Kind.SEARCH, Kind.PREDICTION):
            before = status.version
            try:
                with without(Kind.POOL):
                    with without(Kind.LOOKUP):
                        self._refresh()
                    for name in self.indexed if status.version is not before else ():
                        self.store.index(name)  # catches up now, and not in a request
            finally:
                if status.version is not before or time.monotonic() > self._retry_at:
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
                    self.trained.load()
                    self._retry_at = math.inf
        for name in status.names if status.options.gpu_bytes else ():
            if name not in before.tables:
                self._load_gpu_kernels(name)
