"""An open store: its life from open to close, and its commits."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from embertier.errors import CorruptionError, Error, StateError
from embertier.store.catalog import Catalog
from embertier.store.files.folder import Action, Folder
from embertier.store.files.listings import Blob
from embertier.store.files.manifest import Edit, Version, random_name
from embertier.store.files.shards import HOT, INCOMING
from embertier.store.options import Opening, Options, SnapshotOptions
from embertier.store.system import forking
from embertier.store.system.signals import uninterrupted
from embertier.store.system.workers import Workers
from embertier.store.tiers.disk import DiskTier
from embertier.store.tiers.placing import settle_placement
from embertier.store.tiers.ram import RamTier
from embertier.store.tiers.tier import Tier
from embertier.store.upkeep import hotset
from embertier.store.upkeep.compaction import Compactor
from embertier.store.upkeep.history import Held, restored
from embertier.store.upkeep.snapshots import Parcel
from embertier.store.upkeep.warming import Warmer
from embertier.store.writer import Writer

T = TypeVar("T")
Files = Mapping[str, bytes | None]
_HOT_SET_SECONDS = 300.0
_PENDING = "there are pending writes; commit() or rollback()"


class Engine:
    """Arguments arrive here already checked."""

    def __init__(self, opening: Opening, options: Options) -> None:
        path, readonly, at, turn, writer_id = opening
        below: Tier = DiskTier()
        gpu = self.redis = None
        if options.remote is not None:
            from embertier.store.tiers.remote import RedisTier

            below = self.redis = RedisTier(options.remote, below)
        ram = RamTier(options.ram_bytes, options.threads, below)
        if options.gpu_bytes:
            from embertier.store.tiers.gpu.tier import GpuTier

            gpu = GpuTier(options.gpu_bytes, options.device, ram)
        accept = partial(settle_placement, options, ram.slots, writable=not readonly)
        self.folder = Folder(options.storage, path, not readonly, turn, lambda m: accept(m.head))
        self.catalog = Catalog(self.folder, options, ram, gpu, writer_id or random_name())
        self.writer = Writer(self.catalog)
        self.compactor = Compactor(self.catalog)
        self.warmer = Warmer(self.catalog, self.writer, self.writing)
        # Each is called as a commit begins, and may still write.
        self.participants: list[Callable[[], None]] = []
        self.at = at
        self._tagged: tuple[list[Blob], Version] = [], Version()  # as it was last read
        self._depth = 0
        self._hot_set_saved = time.monotonic()
        try:
            if not self.folder.manifest.head.number and options.storage.entry(path / INCOMING):
                raise StateError(f"the first fetch into {path} has not ended; run it again")
            if readonly:
                accept(self._on_newest(self.newest))
            self._on_newest(self._follow)
        except BaseException:
            self.folder.close()
            raise
        forking.watch(self)

    def _on_newest(self, attempt: Callable[[], T]) -> T:
        """A writer may remove a file after a reader has read its name; the reader tries again."""
        while True:
            try:
                return attempt()
            except CorruptionError:
                if not self.folder.reload():
                    raise

    def newest(self) -> Version:
        """The version of the manifest as it was last read, or the tagged one."""
        if self.at is None:
            return self.folder.manifest.head
        if (files := self.folder.files_of_tag(self.at)) != self._tagged[0]:
            self._tagged = files, self.folder.tagged(self.at)
        return self._tagged[1]

    def _differs(self, version: Version) -> bool:
        if version is not self.catalog.version and version == self.catalog.version:
            self.catalog.version = version  # so that the next comparison is one of identity
        return version is not self.catalog.version or self.catalog.pending

    def is_behind(self) -> bool:
        """Whether `refresh` would move, or fail. No lookup waits for this."""
        with self.catalog.writing:
            self.catalog.check_usable()
            if self.folder.writable:
                return False
            try:
                self.folder.reload()
                return self._differs(self.newest())
            except Error:
                return True

    def _follow(self) -> None:
        if self._differs(version := self.newest()):
            self.catalog.move_to(version)
        self.catalog.store_id = self.folder.manifest.store

    def try_to_follow(self) -> bool:
        """Move to `newest`, unless a writer has removed one of its files since."""
        try:
            with self.catalog.writing:
                self._follow()
        except CorruptionError:
            if not self.folder.reload():
                raise
            return False
        return True

    def refresh(self) -> int:
        with self.catalog.writing:
            self.catalog.check_usable()
            if not self.folder.writable:
                self.folder.reload()
                self._on_newest(self._follow)
            return self.catalog.version.number

    def refresh_if(self, accept: Callable[[Version], bool]) -> bool:
        def attempt() -> bool:
            if is_wanted := accept(self.newest()):
                self._follow()
            return is_wanted

        with self.catalog.writing:
            self.catalog.check_usable()
            self.folder.reload()
            return self._on_newest(attempt)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The frame of every call that writes."""
        with self.catalog.writing:
            self.catalog.check_usable()
            self.folder.check_writable()
            sweeps = self.catalog.sweeps
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
            # A participant's write is inside a commit, whose lock the compactor may be waiting for.
            files_changed = sweeps != self.catalog.sweeps and not self._depth
        if files_changed:
            self.compactor.keep_up()

    def commit(
        self, meta: dict[str, Any] | None, files: Files, tag: str | None, agree: Action | None
    ) -> int:
        """`agree` is as in `Folder.publish`, here and below."""
        catalog, folder = self.catalog, self.folder
        with self.writing():
            try:
                for participant in self.participants:
                    participant()
                self.writer.flush(catalog.columns())
                version = catalog.next_version()
                blobs = folder.with_files(version.files, files)
                version = replace(version, files=blobs, meta=version.meta if meta is None else meta)
                self._publish(version, {tag: version} if tag else {}, agree)
            finally:
                catalog.sweep()
            if time.monotonic() > self._hot_set_saved + _HOT_SET_SECONDS:
                self._save_hot_set()
            return version.number

    def _publish(self, version: Version, tags: dict[str, Version], agree: Action | None) -> None:
        attached = self.folder.map_blobs(version.blobs())
        take_on = partial(self.catalog.mark_committed, version, attached)
        self.folder.publish(Edit(version, tags), take_on, agree)

    @contextmanager
    def amending(self) -> Iterator[None]:
        """Put what the block attaches to columns in the last commit, which keeps its number.

        Like a compaction, this must change no answer. Nothing is pending when it begins.
        """
        catalog, folder = self.catalog, self.folder
        # Not `writing()`, whose end may wait for the compactor while the caller holds this lock.
        with catalog.writing:
            catalog.check_usable()
            folder.check_writable()
            try:
                yield
                files = {column.state.uid: column.files for column in catalog.columns()}
                version = catalog.version.with_columns(lambda c: replace(c, files=files[c.uid]))
                self._publish(version, {}, None)
            finally:
                for column in catalog.columns():
                    column.files = column.state.files
                catalog.pending = False
                catalog.sweep()

    def rollback(self) -> None:
        with self.catalog.writing:
            self.catalog.check_usable()
            if self.catalog.pending:
                self.catalog.move_to(self.catalog.version)
                if self.folder.writable:
                    self.catalog.sweep()

    def set_tag(self, name: str, keep: bool, agree: Action | None) -> None:
        with self.writing():
            if not keep:
                self.folder.tag(name)  # which raises if there is none
            edit = Edit(tags={name: self.catalog.version if keep else None})
            self.folder.publish(edit, None, agree)
            self.catalog.sweep()

    def restore(self, name: str, agree: Action | None) -> int:
        catalog, folder = self.catalog, self.folder
        with self.writing():
            tagged = folder.tagged(name)
            if catalog.pending:
                raise StateError(f"{_PENDING} before restore()")
            try:
                version = restored(catalog, tagged)
                held = Held(folder, version)  # a lost file must stop the commit
                folder.publish(Edit(version), lambda: catalog.move_to(version), agree)
                del held
            finally:
                catalog.sweep()
            return version.number

    def parcel(self, options: SnapshotOptions) -> Parcel:
        with self.catalog.writing:
            self.catalog.check_usable()
            return self._on_newest(lambda: Parcel(self.catalog, options))

    def have_hot_set(self) -> None:
        """Save it, if this is a writer and there is none yet."""
        folder = self.folder
        with self.catalog.writing:
            if folder.writable and not (folder.failure or folder.storage.entry(folder.path / HOT)):
                self._save_hot_set()

    def compact(self) -> None:
        self.compactor.compact()
        with self.writing():
            hotset.prune(self.catalog)

    def verify(self) -> None:
        """Check every byte of the version in view and of every tag."""
        catalog, folder = self.catalog, self.folder
        with catalog.writing:
            catalog.check_usable()
            self._on_newest(folder.check_pages)
            held = self._on_newest(
                lambda: Held(folder, catalog.version, *map(folder.tagged, folder.manifest.tags))
            )
        for segment in held.segments.values():
            segment.verify()
        for blob, file in held.blobs.items():
            file.whole(blob.crc)
        for _ in hotset.load(folder):
            pass

    def close(self, discard: bool) -> None:
        with uninterrupted():
            self.compactor.stop()
            with self.catalog.writing:
                if not self.catalog.unusable:
                    self._close(discard)

    def _close(self, discard: bool) -> None:
        can_write = self.folder.writable and not self.folder.failure
        if self.catalog.pending and can_write and not discard:
            self.compactor.stopped = False
            raise StateError(f"{_PENDING} before close()")
        try:
            if can_write:
                self._save_hot_set()
        finally:
            self._shut_down("is closed")

    def _shut_down(self, reason: str) -> None:
        catalog = self.catalog
        with catalog.reading.exclusive():
            catalog.unusable, catalog.tables, catalog.attached = reason, {}, {}
            if self.folder.writable:
                catalog.sweep()
            self.folder.close()
            self.warmer.close()
            catalog.ram.workers.close()
            catalog.ram.slots.release()
            if self.redis:
                self.redis.link.close()
            if catalog.gpu:
                catalog.gpu.close()
            catalog.gpu = None

    def _save_hot_set(self) -> None:
        # A process that only wrote knows nothing of what is hot.
        if any(any(table.rows.hits) for table in self.catalog.tables.values()):
            hotset.save(self.catalog)
        self._hot_set_saved = time.monotonic()

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        with self.catalog.writing, self.catalog.reading.exclusive():
            yield

    def become_child(self) -> None:
        """The parent's threads and its GPU context do not exist here."""
        catalog = self.catalog
        self.folder.close()
        self.folder.read_only_because = "was inherited through fork(), so it is read-only here"
        self.compactor, self.warmer = Compactor(catalog), Warmer(catalog, self.writer, self.writing)
        catalog.ram.workers = Workers(catalog.options.threads)
        self._parents_gpu, catalog.gpu = catalog.gpu, None  # kept, as freeing it would call CUDA
        if self._parents_gpu and self._parents_gpu.is_dirty:
            self._shut_down("was forked while its newest rows were on the GPU; commit first")
