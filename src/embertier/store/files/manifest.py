"""What a commit consists of, as plain immutable data, and how it is written down."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from embertier.kernels.layout import DTYPES, row_bytes
from embertier.store.files.frames import frame, unframe
from embertier.store.files.holdings import Holder
from embertier.store.files.listings import Blob, Page, Run, Segment, pages_in

_PLAIN_FORMAT, _PAGED_FORMAT = 1, 2
ROWS, IDS, COUNTS = "rows", "ids", "counts"  # the roles of a table's columns
ALL_STEPS = "all"  # the count of steps by any optimizer
SEEN = "seen"  # the field, and the count of steps, that expiry goes by
BY_ROW, EVERYWHERE = -1, -2  # the homes of a table that is not on one shard
_MAX_DROPPED, _MAX_WRITERS = 1024, 64
Pages = Callable[[Blob], Page] | None  # reads them


def random_name() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class ColumnState:
    """A map from keys to fixed-width rows: a table's rows, its string ids or its counts."""

    uid: str  # random, so that a table made anew under an old name is told apart
    dim: int
    dtype: str
    default: float
    count: int = 0
    horizon: int = 0  # the change feed is complete only from this version on
    runs: tuple[Run, ...] = ()  # oldest first
    # The bytes of training state that follow each row, in order. New fields go at the end.
    fields: dict[str, int] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)  # of training, by what counts them
    stamp: int = 0  # another after each write, so that dense weights can name their rows
    files: dict[str, Blob] = field(default_factory=dict)  # that come and go with it, as an index
    home: int = BY_ROW  # of its table's rows, whenever the store is sharded

    @property
    def row_width(self) -> int:
        return row_bytes(DTYPES.index(self.dtype), self.dim)

    @property
    def width(self) -> int:
        return self.row_width + sum(self.fields.values())

    def without_state(self) -> "ColumnState":
        steps = {name: n for name, n in self.steps.items() if name not in self.fields}
        return replace(self, fields={}, steps=steps)


@dataclass(frozen=True)
class TableState:
    key_type: str
    columns: dict[str, ColumnState]

    @property
    def rows(self) -> ColumnState:
        return self.columns[ROWS]


@dataclass(frozen=True)
class Version:
    number: int = 0
    tables: dict[str, TableState] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Blob] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()  # names that once meant another table
    writers: tuple[tuple[int, str], ...] = ()  # the last few: each one's first commit, and its id

    @property
    def commit_id(self) -> str:
        """Alike in all shards and copies of this commit, and in no other store."""
        return f"{self.number} {self.writers[-1][1] if self.writers else ''}"

    def once_had(self, table: str) -> bool:
        return table in self.tables or table in self.dropped or len(self.dropped) == _MAX_DROPPED

    def descends_from(self, earlier: "Version") -> bool:
        """False if history forked, as when a backup was written to, or if it is too long ago."""
        until = [writer for writer in self.writers if writer[0] <= earlier.number]
        return tuple(until[-1:]) == earlier.writers[-1:] and earlier.number <= self.number

    def has_forgotten(self, earlier: "Version") -> bool:
        """Whether too many writers have come since, for `descends_from` to know."""
        return len(self.writers) == _MAX_WRITERS and self.writers[0][0] > earlier.number

    def columns(self) -> Iterator[ColumnState]:
        for table in self.tables.values():
            yield from table.columns.values()

    def with_columns(
        self, change: Callable[[ColumnState], ColumnState], counts: bool = True
    ) -> "Version":
        """Without `counts`, the columns of that role are left out."""
        tables = {}
        for name, table in self.tables.items():
            columns = {r: change(c) for r, c in table.columns.items() if counts or r != COUNTS}
            tables[name] = replace(table, columns=columns)
        return replace(self, tables=tables)

    def followed_by(self, tables: dict[str, TableState], writer: str) -> "Version":
        gone = [name for name in self.tables if name not in tables]
        dropped = tuple(dict.fromkeys([*self.dropped, *gone]))[:_MAX_DROPPED]
        number, writers = self.number + 1, self.writers
        if not writers or writers[-1][1] != writer:
            writers = (*writers, (number, writer))[-_MAX_WRITERS:]
        return replace(self, number=number, tables=tables, dropped=dropped, writers=writers)

    def segments(self) -> list[Segment]:
        return [segment for column in self.columns() for run in column.runs for segment in run]

    def blobs(self) -> list[Blob]:
        return [*self.files.values(), *(b for c in self.columns() for b in c.files.values())]

    def pages(self) -> list[Page]:
        return pages_in(run for column in self.columns() for run in column.runs)

    def holders(self) -> set[Holder]:
        return {*self.pages(), *(blob.name for blob in self.blobs())}

    def file_names(self) -> set[str]:
        """Of its segments and attached files. Its pages can be written from it anywhere."""
        return {s.name for s in self.segments()} | {blob.name for blob in self.blobs()}


@dataclass(frozen=True)
class Tag:
    version: int
    file: Blob  # holds the Version, so that many tags do not swell the manifest


@dataclass(frozen=True)
class Origin:
    """The store and version that a snapshot was last copied from."""

    store: str
    version: int


@dataclass(frozen=True)
class Shard:
    """A store's place among those that make up a sharded one."""

    generation: int  # one more for each new layout
    number: int
    count: int
    servers: int  # if there are any, only so many of the last shards have rows
    turn: int  # of the changes that all shards make together


@dataclass(frozen=True)
class Manifest:
    store: str
    head: Version = field(default_factory=Version)
    tags: dict[str, Tag] = field(default_factory=dict)
    origin: Origin | None = None
    shard: Shard | None = None

    @property
    def is_copy(self) -> bool:
        """Whether it is a snapshot with no commit of its own."""
        return self.origin is not None and self.origin.version == self.head.number


@dataclass(frozen=True)
class Edit:
    """A change to a manifest. What it leaves out stays as it is."""

    head: Version | None = None
    tags: Mapping[str, Version | None] = field(default_factory=dict)  # None removes a tag
    store: str | None = None
    origin: Origin | None = None
    shard: Shard | None = None


def dump(content: Manifest | Version, whole: bool = False) -> bytes:
    """It names the files of its long pages, unless it is to be `whole` by itself."""
    version = _PLAIN_FORMAT

    def plain(value: object) -> object:
        nonlocal version
        if not isinstance(value, Run):
            return vars(value)
        entries: list[object] = []
        for page in value.pages:
            if not whole and page.file:
                entries.append(vars(page.file))
                version = _PAGED_FORMAT
            else:
                entries += map(vars, page.segments)
        return entries

    body = json.dumps(content, default=plain, separators=(",", ":")).encode()
    return frame(version, body)


def _files(fields: dict[str, Any]) -> dict[str, Blob]:
    return {name: Blob(**blob) for name, blob in fields.get("files", {}).items()}


def _run(entries: list[dict[str, Any]], width: int, read: Pages) -> Run:
    pages: list[Page] = []
    for are_files, group in groupby(entries, lambda entry: "crc" in entry):
        if are_files and read:
            pages += (read(Blob(**entry)) for entry in group)
        else:
            pages += Run.of(Segment(**{"width": width, **entry}) for entry in group).pages
    return Run(tuple(pages))


def _column(fields: dict[str, Any], read: Pages) -> ColumnState:
    width = row_bytes(DTYPES.index(fields["dtype"]), fields["dim"])
    runs = tuple(_run(entries, width, read) for entries in fields["runs"])
    return ColumnState(**{**fields, "runs": runs, "files": _files(fields)})


def _version(fields: dict[str, Any], read: Pages) -> Version:
    tables = {
        name: TableState(t["key_type"], {r: _column(c, read) for r, c in t["columns"].items()})
        for name, t in fields["tables"].items()
    }
    dropped, writers = tuple(fields["dropped"]), tuple(map(tuple, fields["writers"]))
    return Version(fields["number"], tables, fields["meta"], _files(fields), dropped, writers)


def load_version(data: bytes, place: object, read: Pages = None) -> Version:
    """One that was dumped whole needs no reader of pages, here and below."""
    return _version(json.loads(unframe(data, place, _PAGED_FORMAT)), read)


def load_manifest(data: bytes, place: object, read: Pages = None) -> Manifest:
    fields = json.loads(unframe(data, place, _PAGED_FORMAT))
    tags = {name: Tag(tag["version"], Blob(**tag["file"])) for name, tag in fields["tags"].items()}
    origin = Origin(**fields["origin"]) if fields["origin"] else None
    shard = Shard(**fields["shard"]) if fields.get("shard") else None
    return Manifest(fields["store"], _version(fields["head"], read), tags, origin, shard)
