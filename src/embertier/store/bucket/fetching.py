"""Making a local store of a URL's snapshot, or bringing one up to it."""

import json
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from embertier.errors import BadValueError, CorruptionError, check_format, storage_errors
from embertier.store.bucket import contents as manifests
from embertier.store.bucket.client import Bucket
from embertier.store.bucket.contents import Contents
from embertier.store.bucket.downloads import File, download
from embertier.store.bucket.transfers import Progress, silently
from embertier.store.files.folder import Folder
from embertier.store.files.manifest import Edit, Manifest, Origin, Version
from embertier.store.files.shards import HOT
from embertier.store.options import Options
from embertier.store.upkeep.resharding import Root

T = TypeVar("T")
_RECEIPT, _INCOMING, _FORMAT = "FETCHED", "incoming", 1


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
        fields = json.loads((path / _RECEIPT).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    check_format(path / _RECEIPT, fields["format"], _FORMAT)
    return Receipt(**fields) if fields["url"] == url else None


def _files(versions: Iterable[Version]) -> list[File]:
    files: list[File] = []
    for version in versions:
        files += version.segments()
        files += version.blobs()
    return files


def _on_newest(first: Contents, attempt: Callable[[Contents], T]) -> T:
    """A writer may remove files during a long download, which then turns to the newer version."""
    for contents in manifests.attempts(first):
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
        receipt, hot = receipt_in(self.path, url), contents.notes.hot

        def is_kin(found: Manifest) -> bool:
            is_copy = found.origin == Origin(store, found.head.number)
            return is_copy or contents.manifest.head.descends_from(found.head)

        def accept(found: Manifest) -> None:
            if not (self.replace or is_kin(found) or (receipt and found.is_copy)):
                raise BadValueError(
                    f"{self.path} has commits that {url} lacks, and a fetch would lose them; use "
                    "an empty folder"
                )

        with closing(Folder(Options.storage, self.path, True, accept=accept)) as target:
            storage, incoming = target.storage, target.path / _INCOMING
            files = _files([head, *tagged.values()])
            lacking = {f.name: f for f in files if not storage.entry(target.data / f.name)}
            new_hot = [hot] if hot and not (receipt and receipt.hot == hot.name) else []
            came = download(contents.bucket, [*lacking.values(), *new_hot], incoming, self.progress)
            with storage_errors(incoming):
                for name in lacking:
                    place = incoming / name
                    target.take(storage.map(place, place.stat().st_size), link=True)
                target.sync(target.data)
                dropped = {} if is_kin(target.manifest) else dict.fromkeys(target.manifest.tags)
                edit = Edit(head, dropped | tagged, origin=Origin(store, head.number))
                target.publish(Edit(head, edit.tags, store) if self.continues else edit)
                target.sweep(strays=True)
                for file in new_hot:
                    storage.rename(incoming / file.name, target.path / HOT)
                done = Receipt(url, contents.notes.sent_at, time.time(), hot.name if hot else None)
                (incoming / _RECEIPT).write_text(json.dumps(asdict(done)))
                target.sync(incoming / _RECEIPT)
                storage.rename(incoming / _RECEIPT, target.path / _RECEIPT)
                storage.remove(incoming)
        return head.number, came


def resume(url: str, path: Path, progress: Progress) -> int | None:
    """Bring a trainer's folder up to the URL, if it is empty or behind. Gives the version then."""
    if not (contents := manifests.read(Bucket(url))):
        return None
    theirs, here = contents.manifest.head, Root(Options.storage, path).manifests()
    for found in here:
        if (
            found.shard
            or found.head.number == theirs.number
            or not theirs.descends_from(found.head)
        ):
            return None
    return Fetching(path, tags=True, continues=True, progress=progress).run(contents)[0]


def verify(url: str, progress: Progress) -> Manifest:
    """Download and check every file of the version and of all tags, and keep none."""

    def attempt(contents: Contents) -> Manifest:
        files = _files([contents.manifest.head, *contents.tagged().values()])
        with tempfile.TemporaryDirectory(prefix="embertier-") as folder:
            wanted = [*files, *filter(None, [contents.notes.hot])]
            download(contents.bucket, wanted, Path(folder), progress, keeps=False)
        return contents.manifest

    return _on_newest(manifests.newest(Bucket(url)), attempt)
