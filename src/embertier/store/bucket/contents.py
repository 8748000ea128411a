"""What a URL holds: a manifest, and the files that it names, cut into pieces."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from embertier.errors import BadValueError, CorruptionError, NotFoundError
from embertier.store.bucket.client import Absent, Bucket, Mark, Unchanged
from embertier.store.files import manifest as manifests
from embertier.store.files.frames import frame, unframe
from embertier.store.files.listings import Blob, Page, PageReader, Segment
from embertier.store.files.manifest import Manifest, Version
from embertier.store.files.segment import layout_of
from embertier.store.files.shards import DATA, MANIFEST

File = Segment | Blob
PIECE_BYTES = 16 << 20  # part of the format
_FORMAT, _LABEL = 1, b"embertier-bucket"
_KEY = re.compile(rf"{DATA}/([0-9a-f]{{32}}\.[a-z]+)\.\d+")


class Piece(NamedTuple):
    file: str
    number: int
    start: int
    size: int

    @property
    def key(self) -> str:
        return f"{DATA}/{self.file}.{self.number}"


def pieces_of(file: str, size: int) -> list[Piece]:
    starts = enumerate(range(0, max(size, 1), PIECE_BYTES))
    return [Piece(file, i, start, min(PIECE_BYTES, size - start)) for i, start in starts]


def file_of(key: str) -> str | None:
    """None for an object that is no piece."""
    return found[1] if (found := _KEY.fullmatch(key)) else None


def files_in(versions: Iterable[Version]) -> list[File]:
    """Their segments and attached files."""
    files: list[File] = []
    for version in versions:
        files += [*version.segments(), *version.blobs()]
    return files


def size_of(file: File) -> int:
    return file.size if isinstance(file, Blob) else layout_of(file).size


def damaged_at(bucket: Bucket, key: str, how: str) -> CorruptionError:
    return CorruptionError(
        f"{bucket.url}/{key} is damaged: {how}. Delete what is left of it, and send again"
    )


def read_piece(bucket: Bucket, piece: Piece) -> memoryview:
    try:
        content = bucket.get(piece.key)[0]
    except Absent:
        raise damaged_at(bucket, piece.key, "it is missing") from None
    if len(content) != piece.size:
        raise damaged_at(bucket, piece.key, f"it does not have {piece.size} bytes")
    return content


@dataclass(frozen=True)
class Notes:
    """What is kept beside the manifest. Times are in seconds since 1970, and dicts are by file."""

    serial: int = 0  # one more with each write, so that no two have one ETag
    sent_at: float = 0  # of the version
    hot: Blob | None = None
    hot_sent_at: float = 0
    retired: dict[str, float] = field(default_factory=dict)  # since then, nothing names it
    doomed: dict[str, float] = field(default_factory=dict)  # then a writer began to remove it


def dump(manifest: Manifest, notes: Notes) -> bytes:
    text = json.dumps(notes, default=vars, separators=(",", ":")).encode()
    return frame(_FORMAT, text + b"\n" + manifests.dump(manifest), _LABEL)


def _no_page(_: Blob) -> Page:
    return Page(())


class Contents:
    """In `outline`, the head lacks what its pages list. Then no damage to those is in the way."""

    def __init__(self, bucket: Bucket, text: bytes, mark: Mark, outline: bool) -> None:
        self.bucket, self.text, self.mark, place = bucket, text, mark, f"{bucket.url}/{MANIFEST}"
        if text.startswith(b"embertier "):
            raise BadValueError(
                f"{bucket.url} has a store's folder that another tool has copied there; send the "
                "store to an empty URL with `snapshot`"
            )
        notes, _, rest = unframe(text, place, _FORMAT, _LABEL).partition(b"\n")
        fields = json.loads(notes)
        self.notes = replace(Notes(**fields), hot=fields["hot"] and Blob(**fields["hot"]))
        self._pages = PageReader(f"{bucket.url}/{DATA}", self._read)
        self.manifest = manifests.load_manifest(rest, place, _no_page if outline else self._pages)

    def _read(self, blob: Blob) -> bytes:
        parts = (read_piece(self.bucket, piece) for piece in pieces_of(blob.name, blob.size))
        return blob.checked(b"".join(parts), f"{self.bucket.url}/{DATA}")

    def version(self, tag: str | None) -> Version:
        if tag is None:
            return self.manifest.head
        if tag not in self.manifest.tags:
            known = ", ".join(self.manifest.tags) or "none, since they travel only with --tags"
            raise NotFoundError(f"{self.bucket.url} has no tag {tag!r}; its tags: {known}")
        file = self.manifest.tags[tag].file
        return manifests.load_version(self._read(file), f"{self.bucket.url}/{DATA}", self._pages)

    def tagged(self) -> dict[str, Version]:
        return {name: self.version(name) for name in self.manifest.tags}


def read(bucket: Bucket, known: Contents | None = None, outline: bool = False) -> Contents | None:
    """None if there is no snapshot. Gives `known` if that is still true."""
    before = None
    while True:
        try:
            text, mark = bucket.get(MANIFEST, known.mark if known else None)
            return Contents(bucket, bytes(text), mark, outline)
        except Absent:
            return None
        except Unchanged:
            return known
        except CorruptionError:  # a writer may have removed a page since
            if mark == before:
                raise
            before = mark


def newest(bucket: Bucket, known: Contents | None = None) -> Contents:
    if not (contents := read(bucket, known)):
        raise BadValueError(f"there is no snapshot at {bucket.url}")
    return contents


def attempts(first: Contents) -> Iterator[Contents]:
    """To try in turn if a file is missing: that, and then any that a writer puts in its place."""
    yield first
    while (later := newest(first.bucket, first)).text != first.text:
        yield (first := later)
