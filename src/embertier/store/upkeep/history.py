"""Bringing back a tagged version, and holding on to a version's files."""

from collections.abc import Iterator
from dataclasses import replace

from embertier.kernels.cpu import records
from embertier.kernels.layout import Array
from embertier.store.catalog import Catalog
from embertier.store.files import segment as segments
from embertier.store.files.folder import Folder
from embertier.store.files.manifest import ColumnState, Version
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import SegmentFile, found_addresses, keys_in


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
        self.segments = {segment.name: SegmentFile(folder.map, segment) for segment in stored}
        self.blobs = folder.map_blobs(blob for version in versions for blob in version.blobs())
