"""What a process can tell of its store without changing it, and without asking another rank."""

from pathlib import Path

from embertier.api.keys import MaybeDevice
from embertier.errors import NotFoundError
from embertier.kernels.layout import Array
from embertier.store import tables
from embertier.store.engine import Engine
from embertier.store.files.manifest import ColumnState, Manifest, Version
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import TableInfo


class Status:
    """On a sharded store, `path` is the whole one's, and counts and files are this shard's."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._catalog, self._folder = engine, engine.catalog, engine.folder
        self.path: Path = engine.folder.path
        self.options, self.at = engine.catalog.options, engine.at
        self.redis = engine.redis.link if engine.redis else None
        self.check_open = engine.catalog.check_usable
        self.check_writable = engine.folder.check_writable
        self.is_behind, self.newest = engine.is_behind, engine.newest
        self.tagged, self.read = engine.folder.tagged, engine.folder.read
        # While this is held, the version stays, and no file of it or of a tag is removed.
        self.unchanging = engine.catalog.writing

    @property
    def is_open(self) -> bool:
        return not self._catalog.unusable

    @property
    def is_writable(self) -> bool:
        return self._folder.writable

    @property
    def read_only_because(self) -> str:
        return self._folder.read_only_because

    @property
    def is_pending(self) -> bool:
        return self._catalog.pending and self._folder.writable

    @property
    def version(self) -> Version:
        """The commit in view. It is another object after every move."""
        return self._catalog.version

    @property
    def store_id(self) -> str:
        """Of the store that the commit in view is from."""
        return self._catalog.store_id

    @property
    def manifest(self) -> Manifest:
        return self._folder.manifest

    @property
    def names(self) -> list[str]:
        """Of the tables, in order of creation."""
        return list(self._catalog.tables)

    @property
    def device(self) -> MaybeDevice:
        """Of the GPU tier."""
        return self._catalog.gpu.device.where if self._catalog.gpu else None

    @property
    def workers(self) -> Workers:
        return self._catalog.ram.workers

    @property
    def can_prefetch(self) -> bool:
        """Whether a prefetch would be taken at once."""
        return self._engine.warmer.has_room

    def table(self, name: str) -> TableInfo:
        return self._catalog.table(name).info

    def state(self, table: str) -> ColumnState:
        """Of its rows, pending writes included."""
        return self._catalog.table(table).rows.next_state()

    def committed(self, table: str) -> ColumnState:
        """Of its rows, as of the last commit or the table's making. This is quicker to get."""
        return self._catalog.table(table).rows.state

    def are_cached(self, table: str, keys: Array) -> Array:
        return tables.are_cached(self._engine, table, keys)

    def read_file(self, name: str) -> bytes:
        with self.unchanging:
            self.check_open()
            files, attached = self.version.files, self._catalog.attached
        if name not in files:
            raise NotFoundError(
                f"no file {name!r} is attached; there are: {', '.join(files) or 'none'}"
            )
        return bytes(attached[files[name]].whole(files[name].crc))
