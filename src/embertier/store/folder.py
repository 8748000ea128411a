"""A store's folder: its lock, its manifest, and the life of its files.

Data files never change once written. A manifest names only files that are durable, and a file is
removed only after a durable manifest has stopped naming it.
"""

import fcntl
import os
import secrets
import socket
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from embertier.errors import BadValueError, LockedError, NotFoundError, StateError, StorageError
from embertier.store import shards
from embertier.store.files import MappedFile, damaged, storage_errors
from embertier.store.manifest import (
    Blob,
    Manifest,
    Tag,
    Version,
    dump,
    load_version,
)
from embertier.store.shards import MANIFEST, PREPARED

LOCK, DATA = "LOCK", "data"
_DATA_PATTERN = "[0-9a-f]" * 32 + ".*"


def random_name() -> str:
    return secrets.token_hex(16)


def _who() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def lock(path: Path, token: str = "") -> BinaryIO:
    """Be a folder's writer until the file is closed. Others find `token` in it."""
    file = (path / LOCK).open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with file:
            holder = os.pread(file.fileno(), 400, 0).decode(errors="replace").partition("\n")[0]
        holder = f"this very {holder}" if holder == _who() else holder
        raise LockedError(
            f"{path} is open for writing in {holder or 'another process'}; "
            "close it there, or open it with readonly=True"
        ) from None
    with suppress(OSError):  # a full disk must not keep out the writer who would free it
        file.truncate(0)
        file.write(f"{_who()}\n{token}".encode())
    return file


class Folder:
    """One writer may have it open, beside any number of readers. The writer calls in turn.

    A reader sees a folder of shards as one store, and a writer makes it one. If this is a shard
    itself, it opens at the `turn` that the others have reached.
    """

    def __init__(self, path: Path, writable: bool, turn: int = 0) -> None:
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
        self._shards: dict[Path, Manifest] = {}
        # Set for a change that all shards make. It returns once all have prepared theirs.
        self.vote: Callable[[], None] | None = None
        with storage_errors(self.path):
            self.check_kind(self.path, writable)
            try:
                if writable:
                    self._take_over()
                else:
                    self.reload()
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

    def _take_over(self) -> None:
        created = [level for level in (self.path, *self.path.parents) if not level.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        if (self.path / MANIFEST).exists() or shards.survey(self.path):
            self.reload()  # refuse what is not ours before adding a file to it
        self._lock = lock(self.path)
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
        """Their files are linked, and no row is copied."""
        with ExitStack() as held:
            for folder in shards.whole_set(self.path):
                held.enter_context(lock(folder))
            self.reload()
            self.data.mkdir(exist_ok=True)
            tagged = {name: self.tagged(name) for name in self.manifest.tags}
            for version in (self.manifest.head, *tagged.values()):
                for name in version.file_names():
                    if not (self.data / name).exists():
                        os.link(self._place_of(name), self.data / name)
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
        """Read the manifest, and say whether it has changed."""
        if not (self.path / MANIFEST).exists() and (found := shards.whole_set(self.path)):
            if changed := found != self._shards:
                parts = list(found.values())
                head = shards.joined([own.head for own in parts])
                self.manifest = replace(parts[-1], head=head, shard=None)
                self._shards, self._text = found, b""
            return changed
        with storage_errors(self.path):
            if (self.path / MANIFEST).read_bytes() == self._text and self._text:
                return False
        before, (self.manifest, self._text) = self._text, shards.read(self.path, self._turn)
        self._shards = {}
        return self._text != before

    def _place_of(self, name: str) -> Path:
        places = (folder / DATA / name for folder in self._shards)
        return next(filter(Path.exists, places), self.data / name)

    def map(self, name: str, size: int) -> MappedFile:
        mapped = self._mapped.get(name)
        if mapped is None:
            mapped = self._mapped[name] = MappedFile(self._place_of(name), size)
        return mapped

    def tagged(self, name: str) -> Version:
        blobs = [self.tag(name).file, *(own.tags[name].file for own in self._shards.values())]
        files = [(self.map(blob.name, blob.size), blob.crc) for blob in blobs]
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
                os.fsync(descriptor)
                if sys.platform == "darwin":  # where fsync stops at the drive's own cache
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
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
        if self.failure:
            return
        in_use = self._named_by(self.manifest).union(spills)
        if strays:
            self._in_use.update(file.name for file in self.data.glob(_DATA_PATTERN))
        self.remove(self._in_use - in_use)
        self._in_use = in_use
        self._tag_files = {t: names for t, names in self._tag_files.items() if t.name in in_use}
