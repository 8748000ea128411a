"""Keeping a table's index true to its rows: at each search and commit, and in the background."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import MappingProxyType
from typing import Any

import numpy as np

from embertier.errors import BadValueError, Error, NotFoundError, StateError, StorageError
from embertier.kernels.layout import Array
from embertier.search.attributes import Attributes
from embertier.search.calibration import LEAST_K, UNKNOWN
from embertier.search.loaded import LoadedIndex, Rebuild, Share
from embertier.search.memory import IndexMemory
from embertier.search.saved import CODES, DESCRIPTION, Description, sample_among
from embertier.store.engine import Engine
from embertier.store.tiers.column import LiveTable

Turn = Callable[[], AbstractContextManager[object]]
_RETRY_SECONDS = 30.0

_log = logging.getLogger("embertier")


class _Cancelled(Exception):
    pass


class LiveIndex:
    """All changes are made under the catalog's `writing`, and a search holds `reading` shared."""

    def __init__(
        self,
        engine: Engine,
        memory: IndexMemory,
        name: str,
        share: Share | None,
        between_reads: Turn,
    ) -> None:
        self._engine, self._catalog, self.memory, self.name = engine, engine.catalog, memory, name
        self.loaded: LoadedIndex | None = None
        self._share, self._between_reads = share, between_reads
        self._reader_sample: tuple[Array, int] | None = None  # which no file has
        self._saved_for = 0  # the commit that the attached files claim to be up to date with
        self._thread, self._wanted = threading.Thread(), object()  # the rebuild that may land
        self._retry_at, self._process = 0.0, os.getpid()

    @property
    def is_rebuilding(self) -> bool:
        return self._thread.is_alive()

    def table(self) -> LiveTable:
        table = self._catalog.table(self.name)
        if DESCRIPTION not in table.rows.files:
            raise NotFoundError(
                f"table {self.name!r} has no index; use create_index(), or import --index"
            )
        return table

    @contextmanager
    def holding(self, filters: Mapping[str, int] = MappingProxyType({})) -> Iterator[LoadedIndex]:
        """The index, up to date and ready for these filters. No write comes during the block."""
        with ExitStack() as held:
            held.enter_context(self._catalog.reading.shared())
            self._catalog.check_usable()
            loaded = self.loaded
            if not (loaded and self._is_ready(loaded, filters)):
                held.close()
                del loaded  # so that one which is loaded anew can have its memory
                with self._changing():
                    loaded = self._current()
                    loaded.masks.load(filters)
                    held.enter_context(self._catalog.reading.shared())
            yield loaded
        self._keep_up(loaded)

    def _is_ready(self, loaded: LoadedIndex, filters: Mapping[str, int]) -> bool:
        return loaded.watch.quiet and self._is_ours() and loaded.masks.has(filters)

    def _is_ours(self) -> bool:
        return not self.memory.shares_files or self._process == os.getpid()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._catalog.writing:
            self._catalog.check_usable()
            yield

    def _is_valid(self, loaded: LoadedIndex) -> bool:
        stands = loaded.stands_for == loaded.column.files.get(DESCRIPTION)
        return stands and not loaded.watch.lost and self._is_ours()

    def _current(self) -> LoadedIndex:
        if self.loaded and not self._is_valid(self.loaded):
            self.close()
        if not self.loaded:
            self._process = os.getpid()
            loaded = self._loaded()
            if self._reader_sample and self._reader_sample[0].shape[1] == loaded.column.dim:
                loaded.calibrate(*self._reader_sample)
            self.loaded = loaded
        if not self.loaded.watch.quiet:
            self.loaded.follow()
        return self.loaded

    def _loaded(self) -> LoadedIndex:
        """If no codes were saved for these very rows, as after resharding, it is built."""
        table, folder = self.table(), self._engine.folder
        if CODES in (files := table.rows.files) and not self._share:
            return LoadedIndex.load(self._engine, self.memory, table)
        description, sample = Description.among(folder, files), sample_among(folder, table.rows)
        loaded = self._rebuild(description, sample).run(self._catalog.check_usable)
        loaded.settle()
        loaded.watch.quiet = False
        return loaded

    def close(self) -> None:
        """Let go of its memory. The next use loads it again."""
        with self._catalog.reading.exclusive():
            if self.loaded:
                self.loaded.watch.moved(onward=False)
            self.loaded, self._wanted = None, object()

    def tidy(self) -> None:
        """Close it if it no longer stands for anything."""
        with self._catalog.writing:
            if self.loaded and (self._catalog.unusable or not self._is_valid(self.loaded)):
                self.close()
                if not self._catalog.unusable:
                    self.memory.settle()

    def create(
        self, metric: str, bits: int, attributes: tuple[Array, Mapping[str, Any]] | None
    ) -> None:
        engine = self._engine
        with engine.writing():
            table = self._catalog.table(self.name)
            files = Attributes(engine.folder, {}).written(*attributes) if attributes else {}
            sample = np.empty((0, table.rows.dim), np.float32)
            description = Description(metric, 0, LEAST_K, UNKNOWN, bits)
            rebuild = Rebuild(engine, self.memory, table, description, sample)
        loaded = rebuild.run(self._catalog.check_usable)
        with engine.writing():
            if not self._is_valid(loaded):
                raise StateError(f"table {self.name!r} was rolled back or indexed in the meantime")
            before = loaded.column.files, self._catalog.pending
            try:
                self._install(loaded)
                self._save(loaded)
                self.attach(files)
            except BaseException:
                loaded.column.files, self._catalog.pending = before
                self._catalog.sweep()
                self.close()
                raise

    def drop(self) -> None:
        with self._engine.writing():
            column = self.table().rows
            self._catalog.attach(column, dict.fromkeys(column.files))
            self.close()
            self.memory.settle()

    def set_attributes(self, keys: Array, columns: Mapping[str, Any]) -> None:
        with self._engine.writing():
            self.attach(self._attributes().written(keys, columns))

    def _attributes(self) -> Attributes:
        earlier = self.loaded.masks.attributes if self.loaded else None
        return Attributes(self._engine.folder, self.table().rows.files, earlier)

    def attach(self, files: Mapping[str, bytes | memoryview | None]) -> None:
        if files:
            self._catalog.attach(self.table().rows, files)
            if self.loaded:
                self.loaded.watch.quiet = False

    def calibrate(self, sample: Array, k: int) -> None:
        if not sample.any():
            raise BadValueError("calibration needs at least one query that is not all zeros")
        writable = self._engine.folder.writable
        with self._engine.writing() if writable else self._changing():
            loaded = self._current()
            loaded.calibrate(sample, k)
            self._wanted = object()
            if writable:
                self._save(loaded)
            else:
                self._reader_sample = sample, k

    def _save(self, loaded: LoadedIndex) -> None:
        self._saved_for = self._catalog.next_commit
        loaded.save(self._saved_for)

    def before_commit(self) -> None:
        """What was saved for this commit must catch up with it. A new base joins it if it can."""
        with suppress(NotFoundError):
            if self._saved_for == self._catalog.next_commit:
                self._save(self._current())
            elif self.loaded and not self.loaded.is_saved:
                with suppress(StorageError):  # the older files are still right
                    if not (loaded := self._current()).is_saved:
                        self._save(loaded)

    def compact(self) -> None:
        """Leave no code of a deleted or replaced row in the files, nor any replaced attribute."""
        with self._engine.writing():
            loaded, self._wanted = self._current(), object()
            is_stale = loaded.view.drift > 0
            rebuild = self._rebuild(loaded.description, loaded.sample) if is_stale else None
        if rebuild:
            self._land(rebuild.run(self._catalog.check_usable))
        with self._engine.writing():
            # A replica's attribute files must stay its source's, which updates go by.
            mirrors = self._engine.folder.manifest.origin
            loaded, files = self._current(), {} if mirrors else self._attributes().compacted()
            if (files or not loaded.is_saved) and not self._catalog.pending:
                with self._engine.amending():
                    loaded.save(self._catalog.version.number)
                    self.attach(files)

    def _keep_up(self, loaded: LoadedIndex) -> None:
        """Start a rebuild if one is due. The caller holds no lock."""
        if loaded.is_due and not self.is_rebuilding and time.monotonic() > self._retry_at:
            with self._catalog.writing:
                if not self.is_rebuilding:
                    self._thread = threading.Thread(target=self._upkeep, name="embertier-index")
                    self._thread.daemon = True
                    self._thread.start()

    def _upkeep(self) -> None:
        try:
            with self._changing():
                if not (old := self._current()).is_due:
                    return
                rebuild, wanted = self._rebuild(old.description, old.sample), self._wanted
                del old  # so that the new base can have its memory

            def check() -> None:
                if self._catalog.unusable or self._wanted is not wanted:
                    raise _Cancelled

            loaded = rebuild.run(check)
            with self._between_reads(), self._changing():
                check()
                self._land(loaded)
        except (_Cancelled, NotFoundError):
            return
        except (Error, OSError, MemoryError) as error:
            if not self._catalog.unusable:
                _log.warning(
                    "the index of %r was not rebuilt, and will be later: %s", self.name, error
                )
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _rebuild(self, description: Description, sample: Array) -> Rebuild:
        return Rebuild(self._engine, self.memory, self.table(), description, sample, self._share)

    def _install(self, loaded: LoadedIndex) -> None:
        loaded.follow()
        with self._catalog.reading.exclusive():
            self.loaded, self._wanted = loaded, object()
        loaded.settle()

    def _land(self, loaded: LoadedIndex) -> None:
        """With no write pending, it joins the last commit. Otherwise it waits for the next."""
        with self._changing():
            if not self._is_valid(loaded):
                return
            self._install(loaded)
            if self._engine.folder.writable and not self._catalog.pending:
                with self._engine.amending():
                    loaded.save(self._catalog.version.number)
