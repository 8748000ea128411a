"""The public `open` and Store."""

import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from embertier.api import reads, values
from embertier.api.indexes import Indexes
from embertier.api.table import Table
from embertier.errors import BadTypeError, BadValueError, NotFoundError
from embertier.kernels.cpu.jit import is_compiling
from embertier.store import ids, tables
from embertier.store.engine import Engine
from embertier.store.files.manifest import IDS, ROWS
from embertier.store.options import Options, PlacementArgument
from embertier.store.upkeep import history
from embertier.train import vocabulary

if TYPE_CHECKING:
    from embertier.api.index import Index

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
) -> "Store":
    """Open the store in a folder, and create it if need be.

    `ram` and `gpu` are budgets for all tables together, in bytes or as "512MiB". By default the
    store takes up to half of the memory that this process may use, and no GPU. `placement` maps
    table names to tiers, and `remote` is the URL of a Redis to cache rows in.

    One process may write, beside any number with `readonly=True`; a reader
    with `at` shows that tag's version.

        with embertier.open("model", ram="2GiB") as store:
            rows = store["item"].lookup(keys)
    """
    if at is not None:
        values.check_name(at, "tag")
        if not readonly:
            raise BadValueError("at= needs readonly=True; to write on from a tag, use restore()")
    options = Options(ram, gpu, device, remote, placement, threads)
    return Store(Engine(values.as_path(path), options, readonly, at))


def warn_of_loss(engine: Engine, why: str) -> None:
    if engine.catalog.pending and engine.folder.writable:
        _log.warning("%s %s, so its uncommitted writes are dropped", engine.folder.path, why)


def _abandon(engine: Engine) -> None:
    """Close a store that nothing refers to any more. Like a crash, this commits nothing."""
    warn_of_loss(engine, "was never closed")
    if threading.current_thread().name.startswith("embertier-") or is_compiling():
        # The collector ran on a thread that may hold the locks which closing needs.
        threading.Thread(target=engine.close, args=(True,)).start()
    else:
        engine.close(discard=True)


class Store:
    """Tables under one budget and one commit. Get one from `embertier.open`.

    A write is seen at once in this process, and by others once it is committed. Only `commit` and
    a clean exit from `with` commit.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._catalog = engine, engine.catalog
        self._finalizer = weakref.finalize(self, _abandon, engine)
        self._indexes = Indexes(engine)
        engine.participants.append(self._indexes.before_commit)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:
            if kind is None and self._catalog.pending and self._engine.folder.writable:
                self.commit()
            elif kind is SystemExit:  # which prints nothing itself
                warn_of_loss(self._engine, "was left by sys.exit()")
        finally:
            self._engine.close(discard=True)
            self._indexes.tidy()

    def close(self) -> None:
        """Release the folder and the memory. With pending writes it raises, and keeps them."""
        self._engine.close(discard=False)
        self._indexes.tidy()

    def __reduce__(self) -> NoReturn:
        raise BadTypeError(
            "a store cannot be pickled; open it in the other process with readonly=True"
        )

    def __repr__(self) -> str:
        state = (
            "closed" if self._catalog.unusable else f"version {self.version}, tables {list(self)}"
        )
        return f"<Store {str(self.path)!r}: {state}>"

    @property
    def path(self) -> Path:
        return self._engine.folder.path

    @property
    def version(self) -> int:
        """The number of the commit in view. A new store has 0, and each commit adds 1."""
        return self._catalog.version.number

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of what the last commit with `meta=` was given."""
        return deepcopy(self._catalog.version.meta)

    @property
    def tags(self) -> dict[str, int]:
        """The version that each tag keeps."""
        return {name: tag.version for name, tag in self._engine.folder.manifest.tags.items()}

    def __getitem__(self, name: str) -> Table:
        return Table(self, self._engine, self._catalog.table(name).name)

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        """The tables' names, in order of creation."""
        self._catalog.check_usable()
        return iter(self._catalog.tables)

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
        values.check_name(name, "table")
        spec = values.as_form(dim, dtype, default, key_type)[:3]
        if not (exist_ok and name in self):
            with self._engine.writing():
                if name not in self:
                    columns = {ROWS: spec, IDS: ids.SPEC} if key_type == "str" else {ROWS: spec}
                    self._catalog.add_columns(name, key_type, columns)
                elif not exist_ok:
                    raise BadValueError(f"table {name!r} exists; pass exist_ok=True to use it")
        table = self[name]
        form = table.dim, table.dtype, table.default, table.key_type
        if form != (*spec, key_type):
            raise BadValueError(
                f"table {name!r} exists with (dim, dtype, default, key_type) = {form}, "
                f"not {(*spec, key_type)}"
            )
        return table

    def drop_table(self, name: str) -> None:
        """Remove a table. Like any write, this can be rolled back until it is committed."""
        with self._engine.writing():
            self._catalog.drop_table(name)
        self._indexes.tidy()

    def create_index(
        self, name: str, metric: str = "dot", attributes: Any = None, *, exist_ok: bool = False
    ) -> "Index":
        """Build a table's search index, by "dot" or "cosine". It is saved with the next commit.

        `attributes` are as in `Index.set_attributes`. With `exist_ok`, an index by that metric is
        returned instead, and given the attributes.

            index = store.create_index("item", attributes={"key": keys, "year": years})
        """
        return self._indexes.create(self[name], metric, attributes, exist_ok)

    def index(self, name: str) -> "Index":
        """A table's search index."""
        return self._indexes.open(self[name])

    def drop_index(self, name: str) -> None:
        """Remove a table's index and its attributes. This too can be rolled back."""
        self._indexes.drop(self[name].name)

    def lookup(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """`Table.lookup` for many tables in one call, which sees one version of them all.

        rows = store.lookup({"item": item_keys, "user": user_keys})
        """
        if not isinstance(keys, Mapping):
            raise BadTypeError("Store.lookup takes {table: keys}; or use store[table].lookup(keys)")
        with self._catalog.reading.shared():
            return reads.lookup_many(self._catalog, keys)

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
        if tag is not None:
            values.check_name(tag, "tag")
        checked = None if meta is None else values.as_meta(meta)
        attached = {} if files is None else values.as_files(files)
        return self._commit(checked, attached, tag)

    def _commit(
        self, meta: dict[str, Any] | None, files: Mapping[str, Any], tag: str | None
    ) -> int:
        return self._engine.commit(meta, files, tag)

    def _hashing_counts(self, name: str) -> dict[str, int]:
        return vocabulary.hashing_counts(self._catalog, name)

    def rollback(self) -> None:
        """Forget all that is not committed."""
        self._engine.rollback()
        self._indexes.tidy()

    def refresh(self) -> int:
        """Move a reader to the newest commit, or to where its tag points. Returns the version."""
        version = self._engine.refresh()
        self._indexes.tidy()
        return version

    def read_file(self, name: str) -> bytes:
        """A file that was attached to a commit."""
        with self._catalog.writing:
            self._catalog.check_usable()
            files, attached = self._catalog.version.files, self._catalog.attached
        if name not in files:
            raise NotFoundError(
                f"no file {name!r} is attached; there are: {', '.join(files) or 'none'}"
            )
        return attached[files[name]].read(files[name].crc)

    def tag(self, name: str) -> None:
        """Keep the last commit under a name. A tag of that name moves here."""
        values.check_name(name, "tag")
        self._engine.set_tag(name, keep=True)

    def untag(self, name: str) -> None:
        self._engine.set_tag(name, keep=False)

    def restore(self, name: str) -> int:
        """Commit a version with the tables, `meta` and files of a tag, and return its number."""
        version = self._engine.restore(name)
        self._indexes.tidy()
        return version

    def snapshot(
        self, path: str | os.PathLike[str], *, optimizer_state: bool = True, copy: bool = False
    ) -> None:
        """Put the last commit in a folder, as a store of its own.

        Done again, it adds only what is new, and that folder's readers can `refresh` to it. On one
        file system the two share their files, and so any damage to them. For a backup, pass
        `copy=True`: it checks and copies every file that would be shared.
        """
        history.snapshot(self._catalog, values.as_path(path), optimizer_state, copy)

    def compact(self) -> None:
        """Reclaim all the space of committed deletions and overwrites, except what tags keep."""
        try:
            self._indexes.compact()  # first, so that a tag of this version gets the new files
        finally:
            self._engine.compact()

    def verify(self) -> None:
        """Check every checksum of the version in view and of all tags, or raise CorruptionError."""
        self._engine.verify()

    def warm(self) -> None:
        """Load the rows that were hot when the store was last written, as far as they fit."""
        self._catalog.check_usable()
        self._engine.warmer.warm()

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each table: `rows`, `segments`, and by tier `hits`, `cached_rows` and `bytes`."""
        with self._catalog.reading.shared():
            self._catalog.check_usable()
            stats = {n: tables.describe(self._engine, t) for n, t in self._catalog.tables.items()}
            for name, own in stats.items():
                for tier, size in self._indexes.held_bytes(name).items():
                    own["bytes"][tier] += size
        return stats
