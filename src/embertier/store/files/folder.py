"""A store's folder: its lock, its manifest, and the life of its files.

Data files never change once written. A manifest names only files that are durable, and a file is
removed only after a durable manifest has stopped naming it.
"""

import errno
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from embertier.errors import (
    CorruptionError,
    NotFoundError,
    StateError,
    StorageError,
    damaged,
    storage_errors,
)
from embertier.kernels.cpu import merge
from embertier.store.files import manifest, shards
from embertier.store.files.holdings import Holder, Holdings, names_in
from embertier.store.files.listings import Blob, Page, PageReader
from embertier.store.files.manifest import Edit, Manifest, Tag, Version, random_name
from embertier.store.files.shards import DATA, DATA_FILE, MANIFEST, PREPARED
from embertier.store.files.storage import MappedFile, Storage

Action = Callable[[], None]
Accept = Callable[[Manifest], None] | None
Files = Mapping[str, bytes | memoryview | None]  # None takes a file away
_COPY_BYTES = 8 << 20


class Folder:
    """One writer may have it open, beside any number of readers. The writer calls in turn.

    A reader sees a folder of shards as one store, and a writer makes it one. If this is a shard
    itself, it opens at the `turn` that the others have reached. A writer's `accept` may
    refuse the manifest that it finds, before anything has changed.
    """

    def __init__(
        self, storage: Storage, path: Path, writable: bool, turn: int = 0, accept: Accept = None
    ) -> None:
        self.storage, self.path, self.writable = storage, path.absolute(), writable
        self.data, self.manifest = self.path / DATA, Manifest(random_name())
        # After a failed fsync or a half-made commit, nothing on disk can be trusted.
        self.failure: BaseException | None = None
        self.read_only_because = "was opened with readonly=True"
        self._lock, self._turn = ExitStack(), turn
        self._mapped: weakref.WeakValueDictionary[str, MappedFile] = weakref.WeakValueDictionary()
        self._unsynced: set[str] = set()
        self.mapped_pages: weakref.WeakValueDictionary[Page, Any] = weakref.WeakValueDictionary()
        self._tag_files: dict[Blob, set[Holder]] = {}
        self._in_use, self._durable = Holdings(), set[Holder]()
        self._pages: set[str] = set()  # whose files are known to be whole
        self._fingerprint: object = None  # of the files that were last read
        self._shards: dict[Path, Manifest] = {}
        with storage_errors(self.path):
            shards.check_kind(storage, self.path, writable)
            try:
                if writable:
                    self._take_over(accept)
                else:
                    self.reload()
                    storage.warn_reader(self.path)
            except BaseException:
                self.close()
                raise

    def _take_over(self, accept: Accept) -> None:
        storage, path = self.storage, self.path

        def look() -> bool:
            if exists := bool(storage.entry(path / MANIFEST) or shards.survey(storage, path)):
                self.reload()
                if accept:
                    accept(self.manifest)
            return exists

        shards.make_for_good(storage, path)
        look()  # refuse what is not ours before adding a file to it
        self._lock.enter_context(storage.lock(path))
        if not look():  # another writer may have been here meanwhile
            self.publish(Edit())
            self.sync(path.parent)
        elif self._shards:
            self._take_in_shards()
        elif self._turn and shards.read(storage, path, self._turn)[1]:
            storage.rename(path / PREPARED, path / MANIFEST)  # as the other shards have done
        storage.make_folder(self.data)
        self.sync(path)  # the last writer may have died between its rename and this
        shards.check_superseded(path, self.manifest, shards.survey(storage, path))
        shards.remove(storage, path)
        self.sweep(strays=True)

    def _take_in_shards(self) -> None:
        """Their files are linked where the storage can, and then no row is copied."""
        with ExitStack() as locks:
            for folder in self._shards:
                locks.enter_context(self.storage.lock(folder))
            self.reload()
            self.storage.make_folder(self.data)
            tagged = {name: self.tagged(name) for name in self.manifest.tags}
            for version in (self.manifest.head, *tagged.values()):
                for name in version.file_names():
                    if not self.storage.entry(self.data / name):
                        self.take(self.map(name), link=True)
            self.sync(self.data)
            self._shards = {}
            self.publish(Edit(tags=tagged))

    def close(self) -> None:
        """Stop being the writer. What is mapped stays readable."""
        self.writable = False
        self._lock.close()

    def reload(self) -> bool:
        """Read the manifest if it has changed, and say whether it has."""
        storage, path = self.storage, self.path
        if (fingerprint := shards.fingerprint(storage, path)) == self._fingerprint:
            return False
        before = self.manifest, self._shards
        if not storage.entry(path / MANIFEST) and (found := shards.whole_set(storage, path)):
            parts = list(found.values())
            head = shards.joined([part.head for part in parts])
            self.manifest, self._shards = replace(parts[-1], head=head, shard=None), found
        else:
            self.manifest, self._shards = shards.read(storage, path, self._turn)[0], {}
        self._fingerprint = fingerprint
        return (self.manifest, self._shards) != before

    def map(self, name: str, size: int | None = None) -> MappedFile:
        """A data file, which must have that size if one is given."""
        if (mapped := self._mapped.get(name)) is None:
            places = (folder / DATA / name for folder in self._shards)
            with storage_errors(self.data / name):
                place = next(filter(self.storage.entry, places), self.data / name)
                if size is None and (entry := self.storage.entry(place)):
                    size = entry.size
                try:
                    mapped = self._mapped[name] = self.storage.map(place, size or 0)
                except FileNotFoundError:
                    raise damaged(place, "it is missing") from None
        return mapped

    def map_blobs(self, blobs: Iterable[Blob]) -> dict[Blob, MappedFile]:
        return {blob: self.map(blob.name, blob.size) for blob in blobs}

    def read(self, blob: Blob) -> memoryview:
        """All its bytes, checked and not copied."""
        return self.map(blob.name, blob.size).whole(blob.crc)

    def files_of_tag(self, name: str) -> list[Blob]:
        return [self.tag(name).file, *(shard.tags[name].file for shard in self._shards.values())]

    def check_pages(self) -> None:
        """Read the files of the manifest's pages and of its tags' again."""
        for folder, shard in (self._shards or {self.path: self.manifest}).items():
            shards.read(self.storage, folder, shard.shard.turn if shard.shard else 0, afresh=True)
        for name in self.manifest.tags:
            self.tagged(name, afresh=True)

    def tagged(self, name: str, afresh: bool = False) -> Version:
        pages = PageReader(str(self.data), lambda blob: bytes(self.read(blob)), afresh)
        whole, *parts = (
            manifest.load_version(bytes(self.read(blob)), self.data / blob.name, pages)
            for blob in self.files_of_tag(name)
        )
        return shards.joined(parts) if parts else whole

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
            with storage_errors(self.data / name), self.storage.create(self.data / name) as file:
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
                self.storage.link(file.path, self.data / file.path.name)
                return
        with self.create(draft := random_name() + ".copy") as copy:
            for start in range(0, file.size, _COPY_BYTES):
                stop = min(start + _COPY_BYTES, file.size)
                file.check_size()
                merge.read_ahead(file.address + start, stop - start)
                copy.write(file.view(start, stop))
            file.check_size()  # since a failed read gives zeros
        self.sync(self.data / draft)
        with storage_errors(self.data):
            self.storage.rename(self.data / draft, self.data / file.path.name)
        self._unsynced.remove(draft)

    def adopt(self, names: Iterable[str]) -> None:
        """Let the next sweep remove these new files, unless something names them by then."""
        self._in_use.add(names)

    def write_blob(self, content: bytes | memoryview, suffix: str) -> Blob:
        blob = Blob(random_name() + suffix, len(content), zlib.crc32(content))
        with self.create(blob.name) as file:
            file.write(content)
        self.adopt([blob.name])
        return blob

    def with_files(self, blobs: Mapping[str, Blob], files: Files) -> dict[str, Blob]:
        """Some named blobs, after `files` have been written over them."""
        new = {name: self.write_blob(c, ".bin") for name, c in files.items() if c is not None}
        return {name: blob for name, blob in blobs.items() if name not in files} | new

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._unsynced.discard(name)
            self._pages.discard(name)
            with suppress(OSError):  # the next writer sweeps what is left
                self.storage.remove(self.data / name)

    def sync(self, path: Path) -> None:
        with storage_errors(path):
            try:
                self.storage.sync(path)
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):  # then no flush was begun
                    self.failure = error
                raise

    def sync_files(self, names: Iterable[str]) -> None:
        waiting = self._unsynced.intersection(names)
        for name in waiting:
            self.sync(self.data / name)
        if waiting:
            self.sync(self.data)
        self._unsynced -= waiting

    def _named_by(self, listing: Manifest) -> set[Holder]:
        holders = listing.head.holders()
        for name, tag in listing.tags.items():
            if tag.file not in self._tag_files:
                self._tag_files[tag.file] = self.tagged(name).holders()
            holders |= self._tag_files[tag.file] | {tag.file.name}
        return holders

    def _write_pages(self, version: Version) -> Iterator[str]:
        """A page's file is named by its content, so it may be there already, or half of it."""
        for page in version.pages():
            if page.file and (name := page.file.name) not in self._pages:
                try:
                    self.read(page.file)
                    self._unsynced.add(name)
                except CorruptionError:
                    self._mapped.pop(name, None)
                    with self.create(name) as file:
                        file.write(page.content())
                self.adopt([name])
                yield name

    def _edited(self, edit: Edit) -> Manifest:
        old, tags = self.manifest, dict(self.manifest.tags)
        for name, version in edit.tags.items():
            if version is None:
                del tags[name]
            else:
                tags[name] = Tag(version.number, self.write_blob(manifest.dump(version), ".tag"))
                self._tag_files[tags[name].file] = version.holders()
        store, head = edit.store or old.store, edit.head or old.head
        return Manifest(store, head, tags, edit.origin or old.origin, edit.shard or old.shard)

    def publish(self, edit: Edit, then: Action | None = None, agree: Action | None = None) -> None:
        """Make a new manifest durable, with all that it names, and then visible in one step.

        Every commit, restore, compaction, tag, snapshot and change of shards ends here. `agree`
        is for a change that several shards make: it is called between the two phases, and raises
        to call the change off. `then` brings the caller's state in line, before any sweep.
        """
        self.check_writable()
        edited, prepared = self._edited(edit), self.path / PREPARED
        if agree and (shard := edited.shard):
            edited = replace(edited, shard=replace(shard, turn=shard.turn + 1))
        versions = filter(None, [edited.head, *edit.tags.values()])
        pages = [name for version in versions for name in self._write_pages(version)]
        self.sync_files(pages + names_in((named := self._named_by(edited)) - self._durable))
        self._pages.update(pages)
        with storage_errors(prepared), self.storage.create(prepared) as file:
            file.write(manifest.dump(edited))
        self.sync(prepared)
        if agree:
            self.sync(self.path)
            agree()
        try:
            with storage_errors(self.path):
                self.storage.rename(prepared, self.path / MANIFEST)
            self.sync(self.path)
            self.manifest, self._durable = edited, named
            if then:
                then()
        except BaseException as error:
            # Either manifest may be the true one, if it was renamed here or on another shard.
            is_unsure = True
            with suppress(OSError):
                is_unsure = bool(agree) or not self.storage.entry(prepared)
            if is_unsure:
                self.failure = error
            raise

    def sweep(self, spills: Iterable[Holder] = (), strays: bool = False) -> None:
        """Remove the files that neither the manifest nor `spills` names any longer.

        With `strays`, look through the folder too. Then no file may be in the making.
        """
        if self.failure or not self.writable:  # once it is closed, the files are another writer's
            return
        in_use = self._named_by(self.manifest).union(spills)
        if strays:
            self.adopt(filter(DATA_FILE.match, self.storage.names(self.data)))
        self.remove(self._in_use.keep_only(in_use))
        self._tag_files = {t: names for t, names in self._tag_files.items() if t.name in in_use}
