"""Sending a snapshot to a URL: the pieces that it lacks, and then the manifest.

The manifest is replaced only if it is still the one that was read, which puts all writers in one
order. A file is removed only after a manifest has said so, and no writer then counts on it.
"""

import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from threading import Event

from embertier.errors import BadValueError, CorruptionError, LockedError, StateError
from embertier.store.bucket import contents, transfers
from embertier.store.bucket.client import Bucket, Overtaken
from embertier.store.bucket.contents import Contents, Notes, Piece, file_of, pieces_of
from embertier.store.bucket.transfers import Progress
from embertier.store.files import manifest as manifests
from embertier.store.files.listings import Blob
from embertier.store.files.manifest import Manifest, Tag, Version, random_name
from embertier.store.files.shards import DATA, MANIFEST
from embertier.store.upkeep.snapshots import Parcel

REMOVAL_SECONDS = 600.0  # a writer that began to remove files so long ago has stopped
_ATTEMPTS, _REMOVAL_KEYS, _LOOK_SECONDS = 5, 1000, 0.5
_HOT_SECONDS, _HOT_SHARE = 86_400, 4
_REPLACE = "use another URL, or pass --replace or replace=True to drop what it has"


def check_follows(found: Contents | None, parcel: Parcel, cure: str = _REPLACE) -> None:
    """A URL goes on only from a version that the sender has had."""
    if not found or (ours := parcel.newest).descends_from(theirs := found.manifest.head):
        return
    if found.manifest.store == parcel.origin.store and ours.has_forgotten(theirs):
        return
    has = "of another store, or of a copy that was written to apart from this one"
    if ours.number and theirs.descends_from(ours):
        has = f"which is newer than this store's {ours.number}"
    raise BadValueError(f"{found.bucket.url} has version {theirs.number}, {has}; {cure}")


@dataclass
class Sending:
    """One rank `publishes`, once the others' pieces are there. It waits for those until `hurry`."""

    parcel: Parcel
    bucket: Bucket
    progress: Progress = transfers.silently
    publishes: bool = True
    hurry: Event | None = None
    on_sent: Callable[[], None] = lambda: None  # when its own pieces are
    sent_bytes: int = 0

    def run(self) -> int:
        """Gives the bytes that it sent."""
        for _ in range(_ATTEMPTS):
            with suppress(Overtaken):
                self._attempt()
                return self.sent_bytes
        raise LockedError(
            f"another writer keeps changing {self.bucket.url}; let one send at a time"
        )

    def _attempt(self) -> None:
        parcel, options = self.parcel, self.parcel.options
        found, listed = contents.read(self.bucket, outline=True), self.bucket.sizes(DATA)
        try:
            check_follows(found, parcel)
            tagged = found.tagged() if found and not options.tags else parcel.tags
        except (BadValueError, CorruptionError):
            if not options.replace:
                raise
            tagged = parcel.tags
        tags, texts = _listings(parcel.head, tagged)
        files = contents.files_in([parcel.head, *tagged.values()])
        sizes = {file.name: contents.size_of(file) for file in files}
        sizes |= {name: len(text) for name, text in texts.items()}
        notes = _without_old_doom(found.notes if found else Notes())
        if notes.doomed.keys() & sizes.keys():
            raise LockedError(
                f"a writer has begun to remove files from {self.bucket.url} that this version "
                f"needs; try again when it has ended, or in {REMOVAL_SECONDS / 60:g} minutes"
            )
        lacking = _lacking(sizes, listed)
        if self.publishes:
            notes, hot = self._with_hot_set(notes, listed, sum(piece.size for piece in lacking))
            lacking += _lacking({name: len(content) for name, content in hot.items()}, listed)
            texts |= hot
        else:
            texts = {}
        ours = [piece for piece in lacking if piece.file in texts or parcel.has(piece.file)]
        total = sum(piece.size for piece in ours)
        transfers.run(self._uploads(ours, texts), total, self.progress)
        self.sent_bytes += total
        self.on_sent()
        if self.publishes:
            self._wait_for(set(lacking).difference(ours))
            manifest = Manifest(parcel.origin.store, parcel.head, tags, parcel.origin)
            needed = {*sizes, *([notes.hot.name] if notes.hot else [])}
            self._publish(found, manifest, notes, [k for k in listed if file_of(k) not in needed])

    def _with_hot_set(
        self, notes: Notes, listed: Mapping[str, int], other_bytes: int
    ) -> tuple[Notes, dict[str, bytes | memoryview]]:
        """It can be far larger than an update, and an old one serves nearly as well."""
        old = notes.hot
        if old and _lacking({old.name: old.size}, listed):
            old, notes = None, replace(notes, hot=None)
        if (content := self.parcel.hot_set()) is None:
            return notes, {}
        is_due = time.time() > notes.hot_sent_at + _HOT_SECONDS
        if old and not is_due and _HOT_SHARE * len(content) > other_bytes:
            return notes, {}
        hot = Blob(random_name() + ".hot", len(content), zlib.crc32(content))
        if old and (old.size, old.crc) == (hot.size, hot.crc):
            return notes, {}
        return replace(notes, hot=hot, hot_sent_at=time.time()), {hot.name: content}

    def _uploads(
        self, pieces: list[Piece], texts: Mapping[str, bytes | memoryview]
    ) -> Iterator[Callable[[], int]]:
        def upload(piece: Piece, content: memoryview, check: Callable[[], None]) -> int:
            copy = bytes(content[piece.start : piece.start + piece.size])
            check()  # since a failed read gives zeros
            self.bucket.put(piece.key, copy)
            return piece.size

        for name, group in groupby(pieces, lambda piece: piece.file):
            if name in texts:
                content, check = memoryview(texts[name]), lambda: None
            else:
                file = self.parcel.sound_file(name)
                content, check = file.view(), file.check_size
            yield from (partial(upload, piece, content, check) for piece in group)

    def _wait_for(self, pieces: set[Piece]) -> None:
        for piece in pieces:
            is_last_look = not self.hurry
            while not self.bucket.has(piece.key):
                if is_last_look or not self.hurry:
                    raise StateError(
                        f"{self.bucket.url} lacks {piece.key}, which only another rank or one of "
                        "its tags has; send again, with --tags or tags=True if it is a tag's"
                    )
                is_last_look = self.hurry.wait(_LOOK_SECONDS)

    def _publish(
        self, found: Contents | None, manifest: Manifest, notes: Notes, spare: list[str]
    ) -> None:
        now, grace = time.time(), self.parcel.options.grace
        idle = {file for file in map(file_of, spare) if file}
        retired = {file: notes.retired.get(file, now) for file in sorted(idle)}
        doomed = {file: now for file, since in retired.items() if now - since >= grace}
        is_same = found and found.manifest.head.commit_id == manifest.head.commit_id
        notes = replace(notes, sent_at=notes.sent_at if is_same else now, retired=retired)
        if found and not doomed and contents.dump(manifest, notes) == found.text:
            return
        first = replace(notes, serial=notes.serial + 1, doomed=notes.doomed | doomed)
        text = contents.dump(manifest, first)
        mark = self.bucket.swap(MANIFEST, text, found.mark if found else None)
        self.sent_bytes += len(text)
        keys = [key for key in spare if file_of(key) in doomed]
        for start in range(0, len(keys), _REMOVAL_KEYS):
            if time.time() > now + REMOVAL_SECONDS / 2:  # the next snapshot goes on with them
                return
            self.bucket.remove(keys[start : start + _REMOVAL_KEYS])
        if doomed:
            kept = {file: since for file, since in retired.items() if file not in doomed}
            last = replace(notes, serial=notes.serial + 2, retired=kept)
            with suppress(Overtaken):
                self.bucket.swap(MANIFEST, contents.dump(manifest, last), mark)


def _listings(
    head: Version, tagged: Mapping[str, Version]
) -> tuple[dict[str, Tag], dict[str, bytes | memoryview]]:
    """The manifest's tags, and the files of those and of all pages."""
    tags, texts = {}, dict[str, bytes | memoryview]()
    for name, version in tagged.items():
        tags[name] = Tag(version.number, Blob.named_by(text := manifests.dump(version), ".tag"))
        texts[tags[name].file.name] = text
    pages = {page for version in (head, *tagged.values()) for page in version.pages()}
    return tags, texts | {page.file.name: page.content() for page in pages if page.file}


def _lacking(sizes: Mapping[str, int], listed: Mapping[str, int]) -> list[Piece]:
    pieces = (piece for name, size in sizes.items() for piece in pieces_of(name, size))
    return [piece for piece in pieces if listed.get(piece.key) != piece.size]


def _without_old_doom(notes: Notes) -> Notes:
    since = time.time() - REMOVAL_SECONDS
    return replace(notes, doomed={file: at for file, at in notes.doomed.items() if at > since})
