"""The backend of one folder: a whole store, or one shard of a sharded one."""

import logging
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from embertier.api.indexes import LocalIndexes, Share
from embertier.api.records import Records
from embertier.api.rows import LocalRows
from embertier.api.status import Status
from embertier.api.values import Files, Meta
from embertier.errors import BadTypeError, StateError
from embertier.kernels.cpu.jit import is_compiling
from embertier.store import ids, tables
from embertier.store.bucket.transfers import Progress
from embertier.store.engine import Engine
from embertier.store.files.folder import Action
from embertier.store.files.manifest import IDS, ROWS, Version
from embertier.store.options import Opening, Options, SnapshotOptions
from embertier.store.tiers.column import TableInfo, TableStats
from embertier.store.upkeep.warming import Chooser
from embertier.train.training import LocalTraining

if TYPE_CHECKING:
    from embertier.store.bucket.background import Background

NO_PICKLE = "a store cannot be pickled; open it in the other process with readonly=True"

_log = logging.getLogger("embertier")


def _finalize(engine: Engine, status: Status) -> None:
    """Close a store that nothing refers to any more. Like a crash, this commits nothing."""
    if status.is_pending:
        _log.warning("%s was never closed, so its uncommitted writes are dropped", status.path)
    if threading.current_thread().name.startswith("embertier-") or is_compiling():
        # The collector ran on a thread that may hold the locks which closing needs.
        threading.Thread(target=engine.close, args=(True,)).start()
    else:
        engine.close(discard=True)


class LocalBackend:
    """`agree` is for a change that several of these make together, as in `Folder.publish`."""

    is_sharded = False

    def __init__(self, opening: Opening, options: Options, share: Share | None = None) -> None:
        engine = self._engine = Engine(opening, options)
        self._catalog, self.status = engine.catalog, Status(engine)
        weakref.finalize(self, _finalize, engine, self.status)
        self.rows, self.training = LocalRows(engine), LocalTraining(engine)
        self.indexes = LocalIndexes(engine, share)
        self.records = Records(engine, self.indexes)
        self.writing, self.verify, self.parcel = engine.writing, engine.verify, engine.parcel
        self.sender: Background | None = None

    def __reduce__(self) -> NoReturn:
        raise BadTypeError(NO_PICKLE)  # as when a table or a layer is pickled

    def checking(self) -> AbstractContextManager[object]:
        return nullcontext()

    def create_table(self, info: TableInfo) -> None:
        spec = info.dim, info.dtype, info.default
        columns = {ROWS: spec, IDS: ids.SPEC} if info.key_type == "str" else {ROWS: spec}
        self._catalog.add_columns(info.name, info.key_type, columns)

    def drop_table(self, table: str) -> None:
        with self.writing():
            self._catalog.drop_table(table)
        self.indexes.tidy()

    def commit(self, meta: Meta, files: Files, tag: str | None, agree: Action | None = None) -> int:
        version = self._engine.commit(meta, files, tag, agree)
        if self.sender and not agree:  # shards decide that together
            self.sender.send(self.parcel(self.sender.options))
        return version

    def rollback(self) -> None:
        self._engine.rollback()
        self.indexes.tidy()

    def refresh(self) -> int:
        version = self._engine.refresh()
        self.indexes.tidy()
        return version

    def refresh_if(self, accept: Callable[[Version], bool]) -> bool:
        moved = self._engine.refresh_if(accept)
        self.indexes.tidy()
        return moved

    def set_tag(self, name: str, keep: bool, agree: Action | None = None) -> None:
        self._engine.set_tag(name, keep, agree)

    def restore(self, name: str, agree: Action | None = None) -> int:
        version = self._engine.restore(name, agree)
        self.indexes.tidy()
        return version

    def snapshot(self, path: Path, options: SnapshotOptions) -> None:
        self.parcel(options).put_in(path)

    def send(self, url: str, options: SnapshotOptions, progress: Progress) -> int:
        from embertier.store.bucket.client import Bucket
        from embertier.store.bucket.sending import Sending

        self.stop_sending(finish=False)
        self._engine.have_hot_set()
        return Sending(self.parcel(options), Bucket(url), progress).run()

    def send_commits(self, url: str, options: SnapshotOptions, publishes: bool = True) -> None:
        from embertier.store.bucket.background import Background

        self.sender = Background(url, self.parcel(options), publishes)

    def stop_sending(self, finish: bool) -> None:
        sender, self.sender = self.sender, None
        if sender:
            sender.close(finish)

    def compact(self) -> None:
        try:
            self.indexes.compact()  # first, so that a tag of this version gets the new files
        finally:
            self._engine.compact()

    def warm(self, choose: Chooser = lambda *_: slice(None)) -> None:
        self._catalog.check_usable()
        self._engine.warmer.warm(choose)

    def stats(self) -> dict[str, TableStats]:
        with self._catalog.reading.shared():
            self._catalog.check_usable()
            stats = {n: tables.describe(self._engine, t) for n, t in self._catalog.tables.items()}
            for name, table in stats.items():
                for tier, size in self.indexes.held_bytes(name).items():
                    table["bytes"][tier] += size
        return stats

    def has_pending(self) -> bool:
        return self.status.is_pending

    def close(self, discard: bool) -> None:
        self._engine.close(discard)
        self.indexes.tidy()

    def abandon(self) -> None:
        self.close(discard=True)

    # The rest is what it takes for several of these to be one store.

    @property
    def has_failed(self) -> bool:
        """Whether it refuses all writes, because what is on disk is not known."""
        return bool(self._engine.folder.failure)

    def fail(self, error: BaseException) -> None:
        self._engine.folder.failure = error

    def identify(self, table: str, uid: str, home: int) -> None:
        """Inside `writing`, for a table that was just made."""
        for role, column in self._catalog.table(table).columns.items():
            column.state = replace(column.state, uid=uid if role == ROWS else uid[::-1], home=home)

    def set_stamps(self, stamps: Mapping[str, int]) -> None:
        for name, stamp in stamps.items():
            if (column := self._catalog.table(name).rows).stamp != stamp:
                column.stamp, self._catalog.pending = stamp, True

    def newest(self) -> tuple[str, str]:
        """The first half of `refresh`: the store's id, and the commit that it would move to."""
        if not (folder := self._engine.folder).storage.entry(folder.path):
            raise StateError(f"{self.status.path} has been sharded anew or joined; open it again")
        folder.reload()
        return folder.manifest.store, self._engine.newest().commit_id

    def follow(self) -> bool:
        """The second half. False if compaction has replaced a file meanwhile."""
        moved = self._engine.try_to_follow()
        self.indexes.tidy()
        return moved
