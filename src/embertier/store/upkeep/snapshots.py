"""Taking a version out of a store, and putting it in another folder."""

import hashlib
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from embertier.errors import BadValueError, CorruptionError, storage_errors
from embertier.store.catalog import Catalog
from embertier.store.files import manifest, shards
from embertier.store.files.folder import Folder
from embertier.store.files.listings import Run, Segment
from embertier.store.files.manifest import ColumnState, Edit, Origin
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import write_segment
from embertier.store.files.storage import MappedFile
from embertier.store.options import SnapshotOptions
from embertier.store.upkeep import hotset
from embertier.store.upkeep.history import Held


class Parcel:
    """The commit in view, and perhaps its tags. It holds their files, whatever the store does next.

    The caller holds `writing` while it is made.
    """

    def __init__(self, catalog: Catalog, options: SnapshotOptions) -> None:
        source, number = catalog.folder, catalog.version.number
        self.options, self._source, listing = options, source, source.manifest
        names = [
            name for name, tag in listing.tags.items() if options.tags and tag.version <= number
        ]
        versions = [catalog.version, *map(source.tagged, names)]
        whole = [v.with_columns(lambda c: c, counts=options.optimizer_state) for v in versions]
        self._held = Held(source, *whole)
        self._blobs = {blob.name: blob for blob in self._held.blobs}
        self.head, *tagged = (
            v if options.optimizer_state else v.with_columns(_bare) for v in whole
        )
        self.tags = dict(zip(names, tagged, strict=True))
        self._narrowed = {
            narrow.name: (segment, narrow)
            for before, after in zip(whole, [self.head, *tagged], strict=True)
            for segment, narrow in zip(before.segments(), after.segments(), strict=True)
            if narrow is not segment
        }
        self.newest = listing.head  # that the source is known to have had
        self.store = catalog.store_id
        # A copy that is sent on stands for the store that it is a copy of.
        first = listing.origin if listing.is_copy else None
        self.origin = Origin(first.store if first else self.store, number)
        self.is_shard = listing.shard is not None

    def dumps(self) -> list[bytes]:
        return [manifest.dump(version, whole=True) for version in (self.head, *self.tags.values())]

    def join(self, dumps: Sequence[Sequence[bytes]]) -> None:
        """Stand for a sharded store, given the `dumps` of all its shards."""
        self.head, *tagged = (
            shards.joined([manifest.load_version(text, "a shard's manifest") for text in texts])
            for texts in zip(*dumps, strict=True)
        )
        self.tags = dict(zip(self.tags, tagged, strict=True))

    def has(self, name: str) -> bool:
        return name in self._narrowed or name in self._held.segments or name in self._blobs

    def _file(self, name: str, verify: bool) -> MappedFile:
        if blob := self._blobs.get(name):
            file = self._held.blobs[blob]
            file.whole(blob.crc) if verify else file.check_size()
            return file
        segment = self._held.segments[name]
        segment.verify() if verify else segment.file.check_size()
        return segment.file

    def _write_narrowed(self, name: str, target: Folder) -> None:
        segment, narrow = self._narrowed[name]
        uncut = Run.of([replace(segment, low=segment.first)])
        write_segment(
            target, narrow.width, RunSet(self._source, narrow.width, [uncut]).scan(), narrow
        )

    def sound_file(self, name: str) -> MappedFile:
        """One that it `has`. Damage must not take the place of a sound copy."""
        if name not in self._narrowed:
            return self._file(name, verify=True)
        with (
            tempfile.TemporaryDirectory(prefix="embertier-") as path,
            closing(Folder(self._source.storage, Path(path), writable=True)) as scratch,
        ):
            self._write_narrowed(name, scratch)
            return scratch.map(name)

    def hot_set(self) -> memoryview | None:
        path, storage = self._source.path / shards.HOT, self._source.storage
        with suppress(OSError, CorruptionError):  # it may be replaced meanwhile
            if not self.is_shard and (entry := storage.entry(path)):
                return storage.map(path, entry.size).view()
        return None

    def put_in(self, path: Path) -> None:
        """With `copy`, the target ends up sharing no file with any other folder."""
        source, storage, copy = self._source, self._source.storage, self.options.copy
        if path.resolve().is_relative_to(source.path.resolve()):
            raise BadValueError(f"{path} is inside the store; put the snapshot somewhere else")

        def is_ours(found: manifest.Manifest) -> bool:
            return not found.head.number or found.origin == Origin(self.store, found.head.number)

        def accept(found: manifest.Manifest) -> None:
            if not (is_ours(found) or self.options.replace):
                raise BadValueError(
                    f"{path} has commits that did not come from this store, and a snapshot would "
                    "lose them; use an empty folder"
                )

        target = Folder(storage, path, writable=True, accept=accept)
        try:
            for name in set().union(*(v.file_names() for v in (self.head, *self.tags.values()))):
                entry = storage.entry(target.data / name)
                if name in self._narrowed:
                    if not entry:
                        self._write_narrowed(name, target)
                elif not entry or (copy and entry.is_shared):
                    target.take(self._file(name, verify=copy), link=not copy)
            target.sync(target.data)
            dropped = {} if is_ours(target.manifest) else dict.fromkeys(target.manifest.tags)
            origin = Origin(self.store, self.head.number)
            if storage.entry(receipt := path / shards.RECEIPT):  # no URL may have this version
                with storage_errors(receipt):
                    storage.remove(receipt)
            target.publish(Edit(self.head, dropped | self.tags, origin=origin))
            if copy:
                target.sweep()
                for name in storage.names(target.data):  # which its own tags keep
                    if (entry := storage.entry(target.data / name)) and entry.is_shared:
                        target.take(target.map(name), link=False)
                target.sync(target.data)
            hotset.copy(source, target)
        finally:
            target.sweep(strays=True)
            target.close()


def _bare(column: ColumnState) -> ColumnState:
    """A narrowed segment is named after its source, so the next snapshot finds it in place."""

    def narrowed(segment: Segment) -> Segment:
        if segment.width == column.row_width:
            return segment
        name = hashlib.sha256(segment.name.encode()).hexdigest()[:32] + ".seg"
        return replace(segment, name=name, width=column.row_width)

    runs = tuple(Run.of(map(narrowed, run)) for run in column.runs)
    return replace(column.without_state(), runs=runs)
