"""The public `open` and Store."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from embertier.api import opened, reads, values
from embertier.api.backend import Backend
from embertier.api.local import NO_PICKLE, LocalBackend
from embertier.api.table import Table
from embertier.errors import BadTypeError, BadValueError
from embertier.store.bucket.transfers import silently
from embertier.store.options import GRACE_SECONDS, Opening, Options, PlacementArgument, whole_number
from embertier.store.system.locations import is_bucket, split_url
from embertier.store.tiers.column import TableInfo

if TYPE_CHECKING:
    from embertier.api.index import Index

_BUDGETS = "ram_bytes", "gpu_bytes"

_log = logging.getLogger("embertier")


def open(  # noqa: A001
    path: str | os.PathLike[str],
    *,
    ram: int | str | None = None,
    gpu: int | str | None = None,
    device: Any = None,
    remote: str | None = None,
    placement: PlacementArgument = None,
    threads: int | None = None,
    readonly: bool = False,
    at: str | None = None,
    reuse: bool = False,
) -> "Store":
    """Open the store in a folder, and create it if need be.

    `ram` and `gpu` are budgets for all tables together, in bytes or as "512MiB". By default the
    store takes up to half of the memory that this process may use, and no GPU. `placement` maps
    table names to tiers, and `remote` is the URL of a Redis to cache rows in.

    One process may write, beside any number with `readonly=True`; a reader
    with `at` shows that tag's version. With `reuse`, a writer that this process has open already
    is returned as it is, with its budgets and pending writes, as a notebook's cell may want.

        with embertier.open("model", ram="2GiB") as store:
            rows = store["item"].lookup(keys)
    """
    if at is not None:
        values.check_name(at, "tag")
        if not readonly:
            raise BadValueError("at= needs readonly=True; to write on from a tag, use restore()")
    options = Options(ram, gpu, device, remote, placement, threads)
    folder = values.as_path(path)
    writer = _writer_of(folder) if reuse and not readonly else None
    if writer and not folder.exists():  # the cell has removed it, to start afresh
        writer.abandon()
    elif writer:
        if any(getattr(options, n) != getattr(writer.status.options, n) for n in _BUDGETS):
            _log.warning("%s keeps the budgets that it was opened with, until close()", folder)
        return Store(writer)
    opened.note(backend := LocalBackend(Opening(folder, readonly, at), options))
    return Store(backend)


def _writer_of(folder: Path) -> Backend | None:
    writers = (b for b in opened.newest_first() if b.status.is_writable and not b.is_sharded)
    return next((b for b in writers if b.status.path.resolve() == folder.resolve()), None)


class Store:
    """Tables under one budget and one commit. Get one from `embertier.open`.

    A write is seen at once in this process, and by others once it is committed. Only `commit` and
    a clean exit from `with` commit.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._status = backend, backend.status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Commit any pending writes unless the block has raised, and close the store.

        After an exception a sharded store waits for no other rank. Those then get an error.
        """
        try:
            if kind is None and self._status.is_open:
                if self._backend.has_pending():
                    self.commit()
                self._backend.close(discard=True)
            elif kind is SystemExit and self._status.is_pending:  # which prints nothing itself
                _log.warning(
                    "%s was left by sys.exit(), so its uncommitted writes are dropped", self.path
                )
        finally:
            self._backend.abandon()

    def close(self) -> None:
        """Release the folder and the memory. With pending writes it raises, and keeps them."""
        self._backend.close(discard=False)

    def __reduce__(self) -> NoReturn:
        raise BadTypeError(NO_PICKLE)

    def __repr__(self) -> str:
        state = f"version {self.version}, tables {list(self)}" if self._status.is_open else "closed"
        return f"<Store {str(self.path)!r}: {state}>"

    @property
    def path(self) -> Path:
        """The store's folder, as an absolute path."""
        return self._status.path

    @property
    def version(self) -> int:
        """The number of the commit in view. A new store has 0, and each commit adds 1."""
        return self._status.version.number

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of what the last commit with `meta=` was given."""
        return deepcopy(self._status.version.meta)

    @property
    def tags(self) -> dict[str, int]:
        """The version that each tag keeps."""
        return {name: tag.version for name, tag in self._status.manifest.tags.items()}

    def __getitem__(self, name: str) -> Table:
        """The table of that name. `name in store` tells whether there is one."""
        return Table(self._backend, self._status.table(name).name)

    def _known(self, table: str) -> str:
        with self._backend.checking():
            return self._status.table(table).name

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        """The tables' names, in order of creation."""
        self._status.check_open()
        return iter(self._status.names)

    def create_table(
        self,
        name: str,
        dim: int,
        dtype: str = "float32",
        default: float = 0.0,
        *,
        key_type: str = "int",
        exist_ok: bool = False,
    ) -> Table:
        """Add an empty table. With `exist_ok`, a table of that name and form is returned instead.

        `dtype` is float32, float16, bfloat16, int8 or int4, and `key_type` is "int" or "str".
        """
        with self._backend.checking():
            info = values.as_table(name, dim, dtype, default, key_type)
            return self._add_table(info, exist_ok, self._backend.create_table)

    def _add_table(
        self, info: TableInfo, exist_ok: bool, create: Callable[[TableInfo], None]
    ) -> Table:
        if not (exist_ok and info.name in self):
            with self._backend.writing():
                if info.name not in self:
                    create(info)
                elif not exist_ok:
                    raise BadValueError(f"table {info.name!r} exists; pass exist_ok=True to use it")
        if (existing := self._status.table(info.name)) != info:
            raise BadValueError(
                f"table {info.name!r} exists with (dim, dtype, default, key_type) = "
                f"{existing[1:]}, not {info[1:]}"
            )
        return self[info.name]

    def drop_table(self, name: str) -> None:
        """Remove a table. Like any write, this can be rolled back until it is committed."""
        self._backend.drop_table(self._known(name))

    def create_index(
        self,
        name: str,
        metric: str = "dot",
        attributes: Any = None,
        *,
        exist_ok: bool = False,
        bits: int | None = None,
    ) -> "Index":
        """Build a table's search index, by "dot" or "cosine". It is saved with the next commit.

        `attributes` are as in `Index.set_attributes`. With `exist_ok`, an index by that metric is
        returned instead, and given the attributes.
        It keeps 8 `bits` of each value, or 1 to save RAM.

            index = store.create_index("item", attributes={"key": keys, "year": years})
        """
        from embertier.api.index import Index
        from embertier.api.requests import as_attributes

        with self._backend.checking():
            table = self[name]
            if metric not in ("dot", "cosine"):
                raise BadValueError(f'metric must be "dot" or "cosine", not {metric!r}')
            if bits is not None and whole_number(bits, "bits", 1, 8) not in (1, 8):
                raise BadValueError(f"bits must be 8 or 1, not {bits}")
            given = None if attributes is None else as_attributes(attributes, table.key_type)
        self._backend.indexes.create(table.name, metric, bits and int(bits), given, bool(exist_ok))
        return Index(table)

    def index(self, name: str) -> "Index":
        """A table's search index."""
        from embertier.api.index import Index

        self._backend.indexes.load(self._known(name))
        return Index(self[name])

    def drop_index(self, name: str) -> None:
        """Remove a table's index and its attributes. This too can be rolled back."""
        self._backend.indexes.drop(self._known(name))

    def lookup(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """`Table.lookup` for many tables in one call, which sees one version of them all.

        rows = store.lookup({"item": item_keys, "user": user_keys})
        """
        backend, flats, shapes = self._backend, {}, {}
        with backend.rows.reading():
            if not isinstance(keys, Mapping):
                raise BadTypeError(
                    "Store.lookup takes {table: keys}; or use store[table].lookup(keys)"
                )
            if reads.needs_no_conversion(backend, keys.values()):
                return backend.rows.lookup_many(keys)
            for name, given in keys.items():
                try:
                    flats[name], shapes[name] = reads.flat_keys(backend, name, given)
                except (BadTypeError, BadValueError) as error:
                    raise type(error)(f"table {name!r}: {error}") from None
            rows = backend.rows.lookup_many(flats)
        return {name: reads.shaped(given, shapes[name], rows[name]) for name, given in keys.items()}

    def commit(
        self,
        meta: Mapping[str, Any] | None = None,
        *,
        files: Mapping[str, bytes | None] | None = None,
        tag: str | None = None,
    ) -> int:
        """Make all pending writes durable, across all tables, and return the new version.

        `meta` and each of `files` are saved with them and carry forward until they are replaced.
        A file given as None is removed. `tag` keeps this version.
        """
        with self._backend.checking():
            if tag is not None:
                values.check_name(tag, "tag")
            checked = None if meta is None else values.as_meta(meta)
            attached = {} if files is None else values.as_files(files)
        return self._backend.commit(checked, attached, tag)

    def rollback(self) -> None:
        """Forget all that is not committed."""
        self._backend.rollback()

    def refresh(self) -> int:
        """Move a reader to the newest commit, or to where its tag points. Returns the version."""
        return self._backend.refresh()

    def read_file(self, name: str) -> bytes:
        """A file that was attached to a commit."""
        return self._status.read_file(name)

    def tag(self, name: str) -> None:
        """Keep the last commit under a name. A tag of that name moves here."""
        with self._backend.checking():
            values.check_name(name, "tag")
        self._backend.set_tag(name, keep=True)

    def untag(self, name: str) -> None:
        """Remove a tag. Files that only it has kept are deleted."""
        self._backend.set_tag(name, keep=False)

    def restore(self, name: str) -> int:
        """Commit a version with the tables, `meta` and files of a tag, and return its number."""
        return self._backend.restore(name)

    def snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        optimizer_state: bool = True,
        copy: bool = False,
        tags: bool = False,
        replace: bool = False,
        grace: float = GRACE_SECONDS,
    ) -> None:
        """Put the last commit in a folder, as a store of its own, or at a URL like "s3://b/model".

        Done again, it adds only what is new, and that folder's readers can `refresh` to it. On one
        file system the two share their files, and so any damage to them. For a backup, pass
        `copy=True`: it checks and copies every file that would be shared.

        `tags` takes the tags along. A target that has other commits is refused, unless it is to
        `replace` them. A URL keeps a file for `grace` seconds after it has gone out of use.
        """
        with self._backend.checking():
            options = values.as_snapshot_options(optimizer_state, copy, tags, replace, grace)
            folder = None if is_bucket(path) and split_url(path) else values.as_path(path)
        if folder:
            self._backend.snapshot(folder, options)
        else:
            self._backend.send(str(path), options, silently)

    def compact(self) -> None:
        """Reclaim all the space of committed deletions and overwrites, except what tags keep."""
        self._backend.compact()

    def verify(self) -> None:
        """Check every checksum of the version in view and of all tags, or raise CorruptionError."""
        self._backend.verify()

    def warm(self) -> None:
        """Load the rows that were hot when the store was last written, as far as they fit."""
        self._backend.warm()

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each table: `rows`, `segments`, and by tier `hits`, `cached_rows` and `bytes`."""
        return {name: dict(table) for name, table in self._backend.stats().items()}
