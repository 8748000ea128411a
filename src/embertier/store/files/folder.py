"""A store's folder: its lock, its manifest, and the life of its files.

Data files never change once written. A manifest names only files that are durable, and a file is
removed only after a durable manifest has stopped naming it.
"""

import fcntl
import logging
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from embertier.errors import (
    BadValueError,
    NotFoundError,
    StateError,
    StorageError,
    damaged,
    storage_errors,
)
from embertier.kernels.cpu import merge
from embertier.store.files import shards
from embertier.store.files.folder_lock import LOCK as LOCK
from embertier.store.files.folder_lock import lock, was_written_here
from embertier.store.files.local import MappedFile, flush_to_device
from embertier.store.files.manifest import (
    Blob,
    Manifest,
    Tag,
    Version,
    dump,
    load_version,
    random_name,
)
from embertier.store.files.shards import MANIFEST, PREPARED
from embertier.store.system import mounts

DATA = "data"
_DATA_PATTERN = "[0-9a-f]" * 32 + ".*"
_COPY_BYTES = 8 << 20

_log = logging.getLogger("embertier")


class Folder:
    """One writer may have it open, beside any number of readers. The writer calls in turn.

    A reader sees a folder of shards as one store, and a writer makes it one. If this is a shard
    itself, it opens at the `turn` that the others have reached. A writer's `accept` may
    refuse the manifest that it finds, before anything has changed.
    """

    def __init__(
        self,
        path: Path,
        writable: bool,
        turn: int = 0,
        accept: Callable[[Manifest], None] = lambda _: None,
    ) -> None:
        self.path = path.absolute()
        self.data = self.path / DATA
        # After a failed fsync or a half-made commit, nothing on disk can be trusted.
        self.failure: BaseException | None = None
        self.read_only_because = "was opened with readonly=True"
        self._lock: BinaryIO | None = None
        self._mapped: weakref.WeakValueDictionary[str, MappedFile] = weakref.WeakValueDictionary()
        self._unsynced: set[str] = set()
        self._tag_files: dict[Blob, set[str]] = {}
        self._in_use: set[str] = set()
        self._text, self._turn = b"", turn
        self._fingerprint: object = None  # of the files that were last read
        self._shards: dict[Path, Manifest] = {}
        self._on_nfs = False  # and a reader, whose files a writer may remove
        # Set for a change that all shards make. It returns once all have prepared theirs.
        self.vote: Callable[[], None] | None = None
        with storage_errors(self.path):
            self.check_kind(self.path, writable)
            try:
                if writable:
                    self._take_over(accept)
                else:
                    self.reload()
                    self._mind_nfs()
            except BaseException:
                self.unlock()
                raise

    @staticmethod
    def check_kind(path: Path, writable: bool) -> None:
        if path.exists() and not path.is_dir():
            raise BadValueError(f"{path} is a file; a store is a folder")
        names = {entry.name for entry in path.iterdir()} if path.exists() else set()
        if MANIFEST in names or shards.survey(path):
            return
        names -= {own.name for own in shards.folders_in(path)}  # which never had a commit
        if DATA in names and any((path / DATA).glob(_DATA_PATTERN)):
            raise damaged(path / MANIFEST, "it is missing")
        if names - {PREPARED, LOCK, "lost+found"}:
            raise BadValueError(f"{path} is not empty and is not a store; use another folder")
        if not writable:
            raise BadValueError(f"there is no store at {path}")

    def _mind_nfs(self) -> None:
        self._on_nfs = mounts.is_on_nfs(self.path)
        if self._on_nfs and not was_written_here(self.path):
            _log.warning(
                "%s is on NFS, where a writer on another host can remove files under this reader, "
                "which then fails or gets SIGBUS; beside a writer, read a snapshot on a local disk",
                self.path,
            )

    def _take_over(self, accept: Callable[[Manifest], None]) -> None:
        def look() -> None:
            if (self.path / MANIFEST).exists() or shards.survey(self.path):
                self.reload()
                accept(self.manifest)

        created = [level for level in (self.path, *self.path.parents) if not level.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        look()  # refuse what is not ours before adding a file to it
        self._lock = lock(self.path)
        look()  # another writer may have been here meanwhile
        if not (self.path / MANIFEST).exists() and shards.survey(self.path):
            self._take_in_shards()
        if not (self.path / MANIFEST).exists():
            self.publish(self.prepare(Manifest(random_name())))
            for level in {self.path, *created}:
                self.sync(level.parent)
        self.reload()
        if self._text != (self.path / MANIFEST).read_bytes():
            self.publish((self.manifest, self._text))  # which the other shards have done
        self.data.mkdir(exist_ok=True)
        self.sync(self.path)  # the last writer may have died between its rename and this
        shards.check_superseded(self.path, self.manifest, shards.survey(self.path))
        shards.remove(self.path)
        self.sweep(strays=True)

    def _take_in_shards(self) -> None:
        """Their files are linked where the file system can, and then no row is copied."""
        with ExitStack() as held:
            for folder in shards.whole_set(self.path):
                held.enter_context(lock(folder))
            self.reload()
            self.data.mkdir(exist_ok=True)
            tagged = {name: self.tagged(name) for name in self.manifest.tags}
            for version in (self.manifest.head, *tagged.values()):
                for name in version.file_names():
                    if not (self.data / name).exists():
                        place = self._place_of(name)
                        self.take(MappedFile(place, place.stat().st_size), link=True)
            self.sync(self.data)
            self._shards, tags = {}, {name: self.write_tag(own) for name, own in tagged.items()}
            self.publish(self.prepare(replace(self.manifest, tags=tags)))

    @property
    def writable(self) -> bool:
        return self._lock is not None

    def unlock(self, inherited: bool = False) -> None:
        """Stop being the writer. A forked child only lets go of its `inherited` descriptor."""
        if self._lock:
            if not inherited:  # a child that has not closed its copy yet must not keep the lock
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._lock.close()
            self._lock = None

    def reload(self) -> bool:
        """Read the manifest if it has changed, and say whether it has."""
        if (fingerprint := shards.fingerprint(self.path)) == self._fingerprint:
            return False
        before = self._text, self._shards
        if not (self.path / MANIFEST).exists() and (found := shards.whole_set(self.path)):
            parts = list(found.values())
            head = shards.joined([part.head for part in parts])
            self.manifest = replace(parts[-1], head=head, shard=None)
            self._text, self._shards = b"", found
        else:
            (self.manifest, self._text), self._shards = shards.read(self.path, self._turn), {}
        self._fingerprint = fingerprint
        return (self._text, self._shards) != before

    def _place_of(self, name: str) -> Path:
        places = (folder / DATA / name for folder in self._shards)
        return next(filter(Path.exists, places), self.data / name)

    def map(self, name: str, size: int) -> MappedFile:
        mapped = self._mapped.get(name)
        if mapped is None:
            mapped = self._mapped[name] = MappedFile(self._place_of(name), size, self._on_nfs)
        return mapped

    def files_of_tag(self, name: str) -> list[Blob]:
        return [self.tag(name).file, *(shard.tags[name].file for shard in self._shards.values())]

    def tagged(self, name: str) -> Version:
        files = [(self.map(blob.name, blob.size), blob.crc) for blob in self.files_of_tag(name)]
        own, *parts = (load_version(file.read(crc), file.path) for file, crc in files)
        return shards.joined(parts) if parts else own

    def tag(self, name: str) -> Tag:
        if name not in self.manifest.tags:
            known = ", ".join(self.manifest.tags) or "none"
            raise NotFoundError(f"{self.path} has no tag {name!r}; its tags: {known}")
        return self.manifest.tags[name]

    def check_writable(self) -> None:
        if self.failure:
            raise StorageError(
                f"writes to {self.path} are refused since a flush or a commit failed "
                f"({self.failure!r}); close the store and open it again"
            )
        if not self.writable:
            raise StateError(f"{self.path} {self.read_only_because}")

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Write a new data file, which becomes durable when a manifest first names it."""
        try:
            with storage_errors(self.data / name), (self.data / name).open("xb") as file:
                yield file
        except BaseException:
            self.remove([name])
            raise
        self._unsynced.add(name)

    def take(self, file: MappedFile, link: bool) -> None:
        """Have another folder's data file under its name. The caller syncs `data`.

        A copy replaces any file of that name, and only once it is whole and durable.
        """
        if link:
            with suppress(OSError):  # another file system, one with no links, or the file is gone
                os.link(file.path, self.data / file.path.name)
                return
        with self.create(draft := random_name() + ".copy") as copy:
            for start in range(0, file.size, _COPY_BYTES):
                stop = min(start + _COPY_BYTES, file.size)
                file.check_size()
                merge.read_ahead(file.address + start, stop - start)
                copy.write(file.view(start, stop))
        self.sync(self.data / draft)
        with storage_errors(self.data):
            (self.data / draft).replace(self.data / file.path.name)
        self._unsynced.remove(draft)

    def adopt(self, names: Iterable[str]) -> None:
        """Let the next sweep remove these new files, unless something names them by then."""
        self._in_use.update(names)

    def write_blob(self, content: bytes | memoryview, suffix: str) -> Blob:
        blob = Blob(random_name() + suffix, len(content), zlib.crc32(content))
        with self.create(blob.name) as file:
            file.write(content)
        self.adopt([blob.name])
        return blob

    def write_tag(self, version: Version) -> Tag:
        blob = self.write_blob(dump(version), ".tag")
        self._tag_files[blob] = version.file_names()
        return Tag(version.number, blob)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._unsynced.discard(name)
            with suppress(OSError):  # the next writer sweeps what is left
                (self.data / name).unlink()

    def sync(self, path: Path) -> None:
        with storage_errors(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                flush_to_device(descriptor)
            except OSError as error:
                self.failure = error
                raise
            finally:
                os.close(descriptor)

    def sync_files(self, names: Iterable[str]) -> None:
        waiting = self._unsynced.intersection(names)
        for name in waiting:
            self.sync(self.data / name)
        if waiting:
            self.sync(self.data)
        self._unsynced -= waiting

    def _named_by(self, manifest: Manifest) -> set[str]:
        names = manifest.head.file_names()
        for name, tag in manifest.tags.items():
            if tag.file not in self._tag_files:
                self._tag_files[tag.file] = self.tagged(name).file_names()
            names |= self._tag_files[tag.file] | {tag.file.name}
        return names

    def prepare(self, manifest: Manifest) -> tuple[Manifest, bytes]:
        """Make a manifest and all that it names durable, without anyone seeing it yet."""
        self.check_writable()
        self.sync_files(self._named_by(manifest))
        if self.vote and (shard := manifest.shard):
            manifest = replace(manifest, shard=replace(shard, turn=shard.turn + 1))
        text = dump(manifest)
        with storage_errors(self.path / PREPARED):
            (self.path / PREPARED).write_bytes(text)
        self.sync(self.path / PREPARED)
        if self.vote:
            self.sync(self.path)
            self.vote()
        return manifest, text

    def publish(
        self, prepared: tuple[Manifest, bytes], then: Callable[[], None] | None = None
    ) -> None:
        """`then` brings the caller's own state in line. Until it has, no file may be swept."""
        try:
            with storage_errors(self.path):
                (self.path / PREPARED).replace(self.path / MANIFEST)
            self.sync(self.path)
            self.manifest, self._text = prepared
            if then:
                then()
        except BaseException as error:
            # Either manifest may be the true one, if it was renamed here or on another shard.
            if self.vote or not os.path.lexists(self.path / PREPARED):
                self.failure = error
            raise

    def sweep(self, spills: Iterable[str] = (), strays: bool = False) -> None:
        """Remove the files that neither the manifest nor `spills` names any longer.

        With `strays`, look through the folder too. Then no file may be in the making.
        """
        if self.failure or not self.writable:  # once it is closed, the files are another writer's
            return
        in_use = self._named_by(self.manifest).union(spills)
        if strays:
            self._in_use.update(file.name for file in self.data.glob(_DATA_PATTERN))
        self.remove(self._in_use - in_use)
        self._in_use = in_use
        self._tag_files = {t: names for t, names in self._tag_files.items() if t.name in in_use}
