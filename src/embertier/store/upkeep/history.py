"""Bringing back a tagged version, and copying a version to another folder."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from embertier.errors import BadValueError
from embertier.kernels.cpu import records
from embertier.kernels.layout import Array
from embertier.store.catalog import Catalog
from embertier.store.files import manifest
from embertier.store.files import segment as segments
from embertier.store.files.folder import Folder
from embertier.store.files.manifest import ColumnState, Edit, Origin, Segment, Version
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import SegmentFile, found_addresses, keys_in
from embertier.store.files.storage import MappedFile
from embertier.store.upkeep import hotset


def restored(catalog: Catalog, tagged: Version) -> Version:
    """The next version, with the content of a tagged one.

    Rows that changed since are written back as ordinary records. So the change feed shows the
    restore, and caches, indexes and replicas need only follow it.
    """
    folder, commit = catalog.folder, catalog.next_commit
    current = {state.uid: state for state in catalog.version.columns()}

    def undo(now: ColumnState, then: ColumnState) -> Iterator[Array]:
        old = RunSet(folder, then.width, then.runs)
        for batch in RunSet(folder, then.width, now.runs).scan(since=tagged.number):
            keys = keys_in(batch)
            rows, found = old.read(keys, catalog.ram.workers)
            records.fill(keys, found_addresses(rows, found), commit, batch)
            yield batch

    def restore(then: ColumnState) -> ColumnState:
        now = current.get(then.uid)
        if now is None or now.horizon > tagged.number:  # what changed is no longer known
            return replace(then, horizon=commit)
        run = segments.write_run(folder, then.width, undo(now, then))
        return replace(then, horizon=now.horizon, runs=(*now.runs, run) if run else now.runs)

    version = catalog.version.followed_by(tagged.with_columns(restore).tables, catalog.writer_id)
    return replace(version, meta=tagged.meta, files=tagged.files)


class Held:
    """The segments and attached files of some versions, whatever compaction does next."""

    def __init__(self, folder: Folder, *versions: Version) -> None:
        stored = (s for version in versions for s in version.segments())
        self.segments = {segment.name: SegmentFile(folder, segment) for segment in stored}
        self.blobs = folder.map_blobs(blob for version in versions for blob in version.blobs())


def snapshot(catalog: Catalog, path: Path, optimizer_state: bool, copy: bool) -> None:
    """With `copy`, the target ends up sharing no file with any other folder."""
    source, storage = catalog.folder, catalog.folder.storage
    with catalog.writing:
        catalog.check_usable()
        whole = catalog.version.with_columns(lambda column: column, counts=optimizer_state)
        store, held = catalog.store_id, Held(source, whole)
    version = whole if optimizer_state else whole.with_columns(_narrowed)
    if path.resolve().is_relative_to(source.path.resolve()):
        raise BadValueError(f"{path} is inside the store; put the snapshot somewhere else")

    def accept(found: manifest.Manifest) -> None:
        if found.head.number and found.origin != Origin(store, found.head.number):
            raise BadValueError(
                f"{path} has commits that did not come from this store, and a snapshot would "
                "lose them; use an empty folder"
            )

    def transfer(file: MappedFile, verify: Callable[[], object]) -> None:
        if not (entry := storage.entry(target.data / file.path.name)) or (copy and entry.is_shared):
            file.check_size()
            if copy:  # damage must not take the place of a sound backup
                verify()
            target.take(file, link=not copy)

    target = Folder(storage, path, writable=True, accept=accept)
    try:
        for segment, narrow in zip(whole.segments(), version.segments(), strict=True):
            if narrow == segment:
                transfer(held.segments[segment.name].file, held.segments[segment.name].verify)
            elif not storage.entry(target.data / narrow.name):
                uncut = RunSet(source, narrow.width, [(replace(segment, low=segment.first),)])
                segments.write_segment(target, narrow.width, uncut.scan(), narrow)
        for blob, file in held.blobs.items():
            transfer(file, partial(file.whole, blob.crc))
        target.sync(target.data)
        target.publish(Edit(head=version, origin=Origin(store, version.number)))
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


def _narrowed(column: ColumnState) -> ColumnState:
    """A narrowed segment is named after its source, so the next snapshot finds it in place."""

    def narrowed(segment: Segment) -> Segment:
        if segment.width == column.row_width:
            return segment
        name = hashlib.sha256(segment.name.encode()).hexdigest()[:32] + ".seg"
        return replace(segment, name=name, width=column.row_width)

    runs = tuple(tuple(map(narrowed, run)) for run in column.runs)
    return replace(column.without_state(), runs=runs)
