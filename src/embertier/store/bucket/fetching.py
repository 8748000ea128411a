"""Making a local store of a URL's snapshot, or bringing one up to it."""

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from embertier.errors import BadValueError, CorruptionError, check_format, storage_errors
from embertier.store.bucket.client import Bucket
from embertier.store.bucket.contents import Contents, attempts, files_in, newest, read
from embertier.store.bucket.downloads import download
from embertier.store.bucket.transfers import Progress, silently
from embertier.store.files.folder import Folder
from embertier.store.files.manifest import Edit, Manifest, Origin, Version
from embertier.store.files.shards import HOT, INCOMING, RECEIPT
from embertier.store.options import Options
from embertier.store.upkeep.resharding import Root

T = TypeVar("T")
_FORMAT = 1


@dataclass(frozen=True)
class Receipt:
    """Where a folder was last fetched from, and when."""

    url: str
    sent_at: float
    fetched_at: float
    hot: str | None
    format: int = _FORMAT


def receipt_in(path: Path, url: str) -> Receipt | None:
    try:
        fields = json.loads((path / RECEIPT).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    check_format(path / RECEIPT, fields["format"], _FORMAT)
    return Receipt(**fields) if fields["url"] == url else None


def _loses_state(old: Version, new: Version) -> bool:
    return any(
        table.columns.keys() - kept.columns.keys() or table.rows.fields.keys() - {*kept.rows.fields}
        for name, table in old.tables.items()
        if (kept := new.tables.get(name)) and kept.rows.uid == table.rows.uid
    )


def _on_newest(first: Contents, attempt: Callable[[Contents], T]) -> T:
    """A writer may remove files during a long download, which then turns to the newer version."""
    for contents in attempts(first):
        try:
            return attempt(contents)
        except CorruptionError as error:
            failure = error
    raise failure


@dataclass
class Fetching:
    """With `continues`, the folder takes the sender's place, and is not a replica of it."""

    path: Path
    at: str | None = None
    tags: bool = False
    replace: bool = False
    continues: bool = False
    progress: Progress = silently

    def run(self, contents: Contents) -> tuple[int, int]:
        """Gives the version, and the bytes that came."""
        return _on_newest(contents, self._attempt)

    def _attempt(self, contents: Contents) -> tuple[int, int]:
        url, head, store = contents.bucket.url, contents.version(self.at), contents.manifest.store
        tagged = contents.tagged() if self.tags else {}
        tagged = {name: v for name, v in tagged.items() if v.number <= head.number}
        receipt = receipt_in(self.path, url)

        def is_copy_of_it(found: Manifest) -> bool:
            return found.origin == Origin(store, found.head.number)

        def is_kin(found: Manifest) -> bool:
            """Whether nothing is lost. A copy may go back, since the URL has its rows."""
            mine, theirs = found.head, contents.manifest.head if found.is_copy else head
            is_long_past = is_copy_of_it(found) and theirs.has_forgotten(mine)
            return (theirs.descends_from(mine) or is_long_past) and not _loses_state(mine, theirs)

        def accept(found: Manifest) -> None:
            if not (self.replace or is_kin(found) or (receipt and found.is_copy)):
                raise BadValueError(
                    f"{self.path} has commits or training state that this version of {url} lacks, "
                    "and a fetch would lose them; use another folder, or --replace or replace=True"
                )

        with closing(Folder(Options.storage, self.path, True, accept=accept)) as target:
            found, incoming = target.manifest, target.path / INCOMING
            files = files_in([head, *tagged.values()])
            lacking = {f.name: f for f in files if not target.storage.entry(target.data / f.name)}
            came = download(contents.bucket, lacking.values(), incoming, self.progress)
            with storage_errors(incoming):
                for place in (incoming / name for name in lacking):
                    target.take(target.storage.map(place, place.stat().st_size), link=True)
                target.sync(target.data)
                keeps_tags = (goes_on := is_kin(found)) or is_copy_of_it(found)
                tags = ({} if keeps_tags else dict.fromkeys(found.tags)) | tagged
                is_own = goes_on and found.head.number and not found.is_copy  # and stays so
                origin = None if self.continues or is_own else Origin(store, head.number)
                target.publish(Edit(head, tags, store if self.continues else None, origin))
                target.sweep(strays=True)
                came += self._finish(contents, target, receipt, came)
        return head.number, came

    def _finish(self, contents: Contents, target: Folder, old: Receipt | None, before: int) -> int:
        """Get the hot set, which a store can do without, and leave a receipt."""
        incoming, hot, came = target.path / INCOMING, contents.notes.hot, 0

        def progress(done: int, total: int) -> None:
            self.progress(before + done, before + total)

        if hot and not (old and old.hot == hot.name):
            with suppress(CorruptionError):
                came = download(contents.bucket, [hot], incoming, progress)
                target.storage.rename(incoming / hot.name, target.path / HOT)
        url, sent_at = contents.bucket.url, contents.notes.sent_at
        receipt = Receipt(url, sent_at, time.time(), hot.name if hot else None)
        (incoming / RECEIPT).write_text(json.dumps(asdict(receipt)))
        target.sync(incoming / RECEIPT)
        target.storage.rename(incoming / RECEIPT, target.path / RECEIPT)
        target.storage.remove(incoming)
        return came


def resume(url: str, path: Path, progress: Progress = silently) -> int | None:
    """Bring a trainer's folder up to the URL, if it is empty or behind. Gives the version then."""
    if not (contents := read(Bucket(url))):
        return None
    theirs, here = contents.manifest.head, Root(Options.storage, path).manifests()
    for found in here:
        if found.shard or not theirs.descends_from(mine := found.head):
            return None
        lacks_tags = contents.manifest.tags.keys() - found.tags.keys()  # which a send would remove
        if mine.number == theirs.number and (not lacks_tags or _loses_state(mine, theirs)):
            return None
    return Fetching(path, tags=True, continues=True, progress=progress).run(contents)[0]


def verify(url: str, progress: Progress) -> Manifest:
    """Download and check every file of the version and of all tags, and keep none."""

    def attempt(contents: Contents) -> Manifest:
        files = files_in([contents.manifest.head, *contents.tagged().values()])
        with tempfile.TemporaryDirectory(prefix="embertier-") as folder:
            wanted = [*files, *filter(None, [contents.notes.hot])]
            download(contents.bucket, wanted, Path(folder), progress, keeps=False)
        return contents.manifest

    return _on_newest(newest(Bucket(url)), attempt)
