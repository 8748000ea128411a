"""One store behind the server: warmed, followed, and read at one version at a time."""

import importlib.util
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from embertier.api.store import Store
from embertier.errors import Error
from embertier.formats import seen
from embertier.formats.names import CLICK_MODEL, WEIGHTS
from embertier.serve.settings import Model

if TYPE_CHECKING:
    from embertier.models.click_model import ClickModel

T = TypeVar("T")
_RETRY_SECONDS, _PATIENCE_SECONDS, _RANK_TIMEOUT_SECONDS = 1.0, 5.0, 30.0

_log = logging.getLogger("embertier")


class Served:
    def __init__(self, model: Model, store: Store) -> None:
        self.model, self.store = model, store
        self._shards: Any = None if model.ranks is None else store
        self.click_model: ClickModel | None = None
        self.seen: seen.Seen | None = None
        self.moving = threading.RLock()  # held while the version and the models change
        self.failures = 0
        self.hits_before: dict[str, dict[str, int]] = {}  # those of warming up
        self._loaded: dict[str, Any] = {}
        self._problem, self._retry_at = "", math.inf

    @property
    def is_whole(self) -> bool:
        """False once a rank is lost or does not answer."""
        return not self._shards or self._shards._ranks.waited_seconds() < _PATIENCE_SECONDS

    @property
    def tables(self) -> list[str]:
        return self.model.tables or list(self.store)

    @property
    def indexed(self) -> list[str]:
        return [name for name, table in self.store._catalog.tables.items() if table.rows.files]

    def at_one_version(self, read: Callable[[], T], with_model: bool) -> tuple[T, int]:
        """A refresh is seldom under way, so most reads go without a lock and are checked after."""
        if not with_model:
            with suppress(Error):
                version, result = self.store.version, read()
                if version == self.store.version:
                    return result, version
        with self.moving:
            return read(), self.store.version

    def warm(self) -> None:
        """Load the hot rows, the indexes and the models, and the kernels that they need."""
        store = self.store
        with self.moving:
            self._load()
        for table in map(store.__getitem__, store):
            for keys, _ in islice(table.scan(), 1):
                table.find(keys[:1])
                table.pool(keys[:1], [0, 1])
        store.warm()
        for name in self.indexed:
            for k in (1, 1000):
                store.index(name).search(np.ones(store[name].dim), k)
        self.hits_before = {name: own["hits"] for name, own in store.stats().items()}
        if self._shards:
            self._shards._all(
                "timeout", (self.model.ranks or {}).get("timeout", _RANK_TIMEOUT_SECONDS)
            )

    def follow(self) -> None:
        """Move to the newest commit. If that cannot be read, the old one is served on."""
        try:
            with self.moving:
                before = self.store._catalog.version
                self.store.refresh()
                if self.store._catalog.version is not before or time.monotonic() > self._retry_at:
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
                    self._load()
                    self._retry_at = math.inf
            for name in self.indexed if self.store._catalog.version is not before else ():
                self.store.index(name)  # catches up now, and not in a request
            self._problem = ""
        except Exception as error:
            self.failures += 1
            if str(error) != self._problem:
                _log.error("%s cannot follow its store: %s", self.model.name, error)
            self._problem = str(error)

    def _load(self) -> None:
        version = self.store._catalog.version
        ready = isinstance(run := version.meta.get(seen.META_KEY), dict) and run.get("ready")
        if self._loaded.get(seen.FILE) != (blob := version.files.get(seen.FILE) if ready else None):
            # While it trains on, the last whole model's users stay in use.
            self.seen = seen.Seen(self.store) if ready else self.seen if run else None
            self._loaded[seen.FILE] = blob
        blob = version.files.get(WEIGHTS) if CLICK_MODEL in version.meta else None
        if self._loaded.get(WEIGHTS) != blob:
            try:
                self.click_model = self._click_model() if blob else None
            except BaseException:
                self.click_model = self._loaded[WEIGHTS] = None  # they go with other rows
                raise
            self._loaded[WEIGHTS] = blob

    def _click_model(self) -> "ClickModel | None":
        if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
            _log.warning("%s has a click model, which needs PyTorch to be served", self.model.name)
            return None
        from embertier import nn
        from embertier.models.click_model import ClickModel

        model = ClickModel.described_in(self.store)
        nn.load(self.store, model, strict=False)  # a replica's rows may be ahead of the weights
        return model.eval()
