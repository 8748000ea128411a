"""Keeping a table's index true to its rows: at each search and commit, and in the background."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from embertier.errors import BadValueError, Error, NotFoundError, StateError, StorageError
from embertier.kernels.layout import Array
from embertier.search.attributes import Attributes
from embertier.search.calibration import LEAST_K, UNKNOWN
from embertier.search.edition import Edition, Rebuild, Share
from embertier.search.room import Room
from embertier.search.saved import CODES, DESCRIPTION, SAMPLE, Description, content
from embertier.store.column import LiveTable
from embertier.store.engine import Engine
from embertier.store.locks import uninterrupted

Turn = Callable[[], AbstractContextManager[object]]
_RETRY_SECONDS = 30.0

_log = logging.getLogger("embertier")


class _Cancelled(Exception):
    pass


class LiveIndex:
    """All changes are made under the catalog's `writing`, and a search holds `reading` shared."""

    def __init__(
        self, engine: Engine, room: Room, name: str, share: Share | None, between_reads: Turn
    ) -> None:
        self._engine, self._catalog, self.room, self.name = engine, engine.catalog, room, name
        self.edition: Edition | None = None
        self._share, self._between_reads = share, between_reads
        self._own_sample: tuple[Array, int] | None = None  # a reader's, which no file has
        self._saved_for = 0  # the commit that the attached files claim to be up to date with
        self._thread, self._wanted = threading.Thread(), object()  # the rebuild that may land
        self._retry_at, self._process = 0.0, os.getpid()

    @property
    def is_rebuilding(self) -> bool:
        return self._thread.is_alive()

    def table(self) -> LiveTable:
        table = self._catalog.table(self.name)
        if DESCRIPTION not in table.rows.files:
            raise NotFoundError(f"table {self.name!r} has no index; make one with create_index()")
        return table

    @contextmanager
    def holding(self, filters: Collection[str] = ()) -> Iterator[Edition]:
        """The edition, up to date and ready for these filters. No write comes during the block."""
        with ExitStack() as held:
            held.enter_context(self._catalog.reading.shared())
            self._catalog.check_usable()
            own = self.edition
            if not (own and own.watch.quiet and self._is_ours() and own.masks.has(filters)):
                held.close()
                del own
                with self._changing():
                    own = self._current()
                    own.masks.load(filters)
                    held.enter_context(self._catalog.reading.shared())
            yield own
        self._keep_up(own)

    def _is_ours(self) -> bool:
        return not self.room.shares_files or self._process == os.getpid()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with uninterrupted(), self._catalog.writing:
            self._catalog.check_usable()
            yield

    def _is_valid(self, edition: Edition) -> bool:
        stands = edition.stands_for == edition.column.files.get(DESCRIPTION)
        return stands and not edition.watch.lost and self._is_ours()

    def _current(self) -> Edition:
        if self.edition and not self._is_valid(self.edition):
            self.close()
        if not self.edition:
            self._process = os.getpid()
            edition = self._loaded()
            if self._own_sample and self._own_sample[0].shape[1] == edition.column.dim:
                edition.calibrate(*self._own_sample)
            self.edition = edition
        if not self.edition.watch.quiet:
            self.edition.follow()
        return self.edition

    def _loaded(self) -> Edition:
        """If no codes were saved for these very rows, as after resharding, it is built."""
        table, folder = self.table(), self._engine.folder
        if CODES in (files := table.rows.files) and not self._share:
            return Edition.load(self._engine, self.room, table)
        sample = content(folder, files[SAMPLE]).view(np.float32).reshape(-1, table.rows.dim).copy()
        given = table, Description.among(folder, files), sample, self._share
        edition = Rebuild(self._engine, self.room, *given).run(self._catalog.check_usable)
        edition.settle()
        edition.watch.quiet = False
        return edition

    def close(self) -> None:
        """Let go of its memory. The next use loads it again."""
        with self._catalog.reading.exclusive():
            if self.edition:
                self.edition.watch.moved(onward=False)
            self.edition, self._wanted = None, object()

    def tidy(self) -> None:
        """Close it if it no longer stands for anything."""
        with uninterrupted(), self._catalog.writing:
            if self.edition and (self._catalog.unusable or not self._is_valid(self.edition)):
                self.close()
                if not self._catalog.unusable:
                    self.room.settle()

    def create(self, metric: str, attributes: tuple[Array, Mapping[str, Any]] | None) -> None:
        engine = self._engine
        with engine.writing():
            table = self._catalog.table(self.name)
            files = Attributes(engine.folder, {}).written(*attributes) if attributes else {}
            sample = np.empty((0, table.rows.dim), np.float32)
            rebuild = Rebuild(
                engine, self.room, table, Description(metric, 0, LEAST_K, UNKNOWN), sample
            )
        edition = rebuild.run(self._catalog.check_usable)
        with engine.writing():
            if not self._is_valid(edition):
                raise StateError(f"table {self.name!r} was rolled back or indexed in the meantime")
            before = edition.column.files, self._catalog.pending
            try:
                self._install(edition)
                self._save(edition)
                self.attach(files)
            except BaseException:
                edition.column.files, self._catalog.pending = before
                self._catalog.sweep()
                self.close()
                raise

    def drop(self) -> None:
        with self._engine.writing():
            column = self.table().rows
            self._catalog.attach(column, dict.fromkeys(column.files))
            self.close()
            self.room.settle()

    def set_attributes(self, keys: Array, columns: Mapping[str, Any]) -> None:
        with self._engine.writing():
            self.attach(self._attributes().written(keys, columns))

    def _attributes(self) -> Attributes:
        earlier = self.edition.masks.attributes if self.edition else None
        return Attributes(self._engine.folder, self.table().rows.files, earlier)

    def attach(self, files: Mapping[str, memoryview | None]) -> None:
        if files:
            self._catalog.attach(self.table().rows, files)
            if self.edition:
                self.edition.watch.quiet = False

    def calibrate(self, sample: Array, k: int) -> None:
        if not sample.any():
            raise BadValueError("calibration needs at least one query that is not all zeros")
        writable = self._engine.folder.writable
        with self._engine.writing() if writable else self._changing():
            edition = self._current()
            edition.calibrate(sample, k)
            self._wanted = object()
            if writable:
                self._save(edition)
            else:
                self._own_sample = sample, k

    def _save(self, edition: Edition) -> None:
        self._saved_for = self._catalog.next_commit
        edition.save(self._saved_for)

    def before_commit(self) -> None:
        """What was saved for this commit must catch up with it. A new base joins it if it can."""
        with suppress(NotFoundError):
            if self._saved_for == self._catalog.next_commit:
                self._save(self._current())
            elif self.edition and not self.edition.is_saved:
                with suppress(StorageError):  # the older files are still right
                    if not (edition := self._current()).is_saved:
                        self._save(edition)

    def compact(self) -> None:
        """Leave no code of a deleted or replaced row in the files, nor any replaced attribute."""
        with self._engine.writing():
            edition, self._wanted = self._current(), object()
            rebuild = self._rebuild(edition) if edition.view.drift else None
        if rebuild:
            self._land(rebuild.run(self._catalog.check_usable))
        with self._engine.writing():
            # A replica's attribute files must stay its source's, which updates go by.
            mirrors = self._engine.folder.manifest.origin
            edition, files = self._current(), {} if mirrors else self._attributes().compacted()
            if (files or not edition.is_saved) and not self._catalog.pending:
                with self._engine.amending():
                    edition.save(self._catalog.version.number)
                    self.attach(files)

    def _keep_up(self, edition: Edition) -> None:
        """Start a rebuild if one is due. The caller holds no lock."""
        if edition.is_due and not self.is_rebuilding and time.monotonic() > self._retry_at:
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
                rebuild, wanted = self._rebuild(old), self._wanted
                del old  # so that the new base can have its memory

            def check() -> None:
                if self._catalog.unusable or self._wanted is not wanted:
                    raise _Cancelled

            edition = rebuild.run(check)
            with self._between_reads(), self._changing():
                check()
                self._land(edition)
        except (_Cancelled, NotFoundError):
            return
        except (Error, OSError, MemoryError) as error:
            if not self._catalog.unusable:
                _log.warning(
                    "the index of %r was not rebuilt, and will be later: %s", self.name, error
                )
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _rebuild(self, old: Edition) -> Rebuild:
        return Rebuild(
            self._engine, self.room, self.table(), old.description, old.sample, self._share
        )

    def _install(self, edition: Edition) -> None:
        edition.follow()
        with self._catalog.reading.exclusive():
            self.edition, self._wanted = edition, object()
        edition.settle()

    def _land(self, edition: Edition) -> None:
        """With no write pending, it joins the last commit. Otherwise it waits for the next."""
        with self._changing():
            if not self._is_valid(edition):
                return
            self._install(edition)
            if self._engine.folder.writable and not self._catalog.pending:
                with self._engine.amending():
                    edition.save(self._catalog.version.number)
