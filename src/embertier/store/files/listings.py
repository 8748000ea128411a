"""How a manifest lists files. A run's segments come in pages, which versions share.

A long page is a file of its own, and a manifest has only its name. What is worked out from a page
is kept with it. So the cost of a commit or a refresh follows the pages, and not the segments.
"""

import hashlib
import json
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Self

from embertier.errors import damaged
from embertier.store.files.frames import frame, unframe

PAGE_SEGMENTS, INLINE_SEGMENTS = 1024, 8
_PAGE_FORMAT = 1


@dataclass(frozen=True)
class Blob:
    name: str
    size: int
    crc: int

    @classmethod
    def named_by(cls, content: bytes, suffix: str) -> Self:
        name = hashlib.sha256(content).hexdigest()[:32] + suffix
        return cls(name, len(content), zlib.crc32(content))

    def checked(self, content: bytes, place: object) -> bytes:
        if (len(content), zlib.crc32(content)) != (self.size, self.crc):
            raise damaged(f"{place}/{self.name}", "its checksum does not match")
        return content


@dataclass(frozen=True)
class Segment:
    name: str
    width: int  # of a row and as much of its state as there was then
    count: int
    first: int  # the hashes of its first and last records
    last: int
    low: int  # records hashed below this were merged into another run
    newest: int  # the highest commit among its records
    tombstones: int


@dataclass(frozen=True)
class Page:
    segments: tuple[Segment, ...]

    def __hash__(self) -> int:
        return hash(self.segments[0].name)

    def content(self) -> bytes:
        text = json.dumps(self.segments, default=vars, separators=(",", ":"))
        return frame(_PAGE_FORMAT, text.encode())

    @cached_property
    def file(self) -> Blob | None:
        """None if it is short enough to stand in the manifest."""
        is_long = len(self.segments) > INLINE_SEGMENTS
        return Blob.named_by(self.content(), ".page") if is_long else None

    def names(self) -> list[str]:
        return [s.name for s in self.segments] + ([self.file.name] if self.file else [])

    @cached_property
    def count(self) -> int:
        return sum(segment.count for segment in self.segments)

    @cached_property
    def in_use(self) -> int:
        """About how many of its records are; hashes are spread evenly."""
        return sum(s.count * (s.last - s.low + 1) // (s.last - s.first + 1) for s in self.segments)

    @cached_property
    def tombstones(self) -> int:
        return sum(segment.tombstones for segment in self.segments)

    @cached_property
    def newest(self) -> int:
        return max(segment.newest for segment in self.segments)

    @cached_property
    def width(self) -> int:
        return max(segment.width for segment in self.segments)


@dataclass(frozen=True)
class Run:
    """Segments in order of hash, with no overlap."""

    pages: tuple[Page, ...] = ()

    @classmethod
    def of(cls, segments: Iterable[Segment]) -> Self:
        every = tuple(segments)
        starts = range(0, len(every), PAGE_SEGMENTS)
        return cls(tuple(Page(every[start : start + PAGE_SEGMENTS]) for start in starts))

    def __iter__(self) -> Iterator[Segment]:
        return chain.from_iterable(page.segments for page in self.pages)

    def __bool__(self) -> bool:
        return bool(self.pages)

    @property
    def last(self) -> Segment:
        return self.pages[-1].segments[-1]

    def followed_by(self, segment: Segment) -> "Run":
        if not self.pages or len(self.pages[-1].segments) >= PAGE_SEGMENTS:
            return Run((*self.pages, Page((segment,))))
        return Run((*self.pages[:-1], Page((*self.pages[-1].segments, segment))))

    def cut(self, low: int) -> "Run":
        """What is left of it from a hash on."""
        pages = [page for page in self.pages if page.segments[-1].last >= low]
        if pages and pages[0].segments[0].low < low:
            first, *rest = (segment for segment in pages[0].segments if segment.last >= low)
            pages[0] = Page((replace(first, low=max(first.low, low)), *rest))
        return Run(tuple(pages))


def pages_in(runs: Iterable[Run]) -> list[Page]:
    return [page for run in runs for page in run.pages]


_read: "weakref.WeakValueDictionary[tuple[str, str], Page]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class PageReader:
    """Unless it reads `afresh`, it gives a page that is still in use without reading its file."""

    place: str
    read: Callable[[Blob], bytes]  # checked
    afresh: bool = False

    def __call__(self, file: Blob) -> Page:
        if self.afresh or (page := _read.get((self.place, file.name))) is None:
            body = unframe(self.read(file), f"{self.place}/{file.name}", _PAGE_FORMAT)
            page = Page(tuple(Segment(**fields) for fields in json.loads(body)))
            vars(page)["file"] = file
            _read.setdefault((self.place, file.name), page)
        return page
