"""Which tables an open store has, and how they move from one version to another."""

import logging
import threading
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING

from embertier.errors import BadValueError, CorruptionError, NotFoundError, StateError
from embertier.kernels.layout import DIRTY, MAX_COLUMNS, Array
from embertier.store.files.folder import Files, Folder
from embertier.store.files.listings import Blob, pages_in
from embertier.store.files.manifest import ROWS, ColumnState, TableState, Version, random_name
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import keys_in
from embertier.store.files.storage import MappedFile
from embertier.store.options import Options, Placement
from embertier.store.system.locks import ReadingLock
from embertier.store.system.signals import Uninterrupted
from embertier.store.tiers.column import Column, LiveTable
from embertier.store.tiers.ram import RamTier
from embertier.store.tiers.tier import Cache, Stored

if TYPE_CHECKING:
    from embertier.store.tiers.gpu.tier import GpuTier

Spec = tuple[int, str, float]  # a column's dim, dtype and default
_FORGET_KEYS = 2048  # lookups wait for so many to be dropped
_HOST_ONLY = Placement(gpu=False, ram=True)

_log = logging.getLogger("embertier")


class Catalog:
    """The state that readers, the writer and the compactor share.

    `writing` puts all changes in one order. A lookup holds `reading` shared from start to end, and
    whatever changes an answer holds it exclusively, for as short a time as it can. Locks are taken
    in this order: the compactor's, `writing`, `reading`, the GPU tier's, the RAM latch. Signals'
    handlers are held back under `writing` and `reading`, so each finds the store between two calls.
    """

    def __init__(
        self, folder: Folder, options: Options, ram: RamTier, gpu: "GpuTier | None", writer_id: str
    ) -> None:
        self.folder, self.options, self.ram, self.gpu = folder, options, ram, gpu
        self.writing = Uninterrupted(threading.RLock())
        self.reading = ReadingLock()
        self.version = Version()  # the last commit
        self.store_id = folder.manifest.store
        self.writer_id = writer_id
        self.tables: dict[str, LiveTable] = {}
        self.attached: dict[Blob, MappedFile] = {}  # held, since a writer may remove them
        self.pending = False  # whether anything differs from the last commit
        self.unusable = ""  # why, once it is so
        self.sweeps = 0  # one follows each change to the set of files
        self.pinned: set[str] = set()  # files that a tag is about to name
        self._numbers: set[int] = set()
        self._stamps = count(int(random_name()[:15], 16))

    @property
    def next_commit(self) -> int:
        return self.version.number + 1

    def check_usable(self) -> None:
        if self.unusable:
            raise StateError(f"{self.folder.path} {self.unusable}")

    def table(self, name: str) -> LiveTable:
        try:
            return self.tables[name]
        except (KeyError, TypeError):
            self.check_usable()
            known = ", ".join(list(self.tables)[:20]) or "none"
            known += f" and {len(self.tables) - 20} more" if len(self.tables) > 20 else ""
            raise NotFoundError(f"there is no table {name!r}; the tables are: {known}") from None

    def columns(self) -> Iterator[Column]:
        for table in self.tables.values():
            yield from table.columns.values()

    def caches(self) -> list[Cache]:
        """Closest first."""
        return [self.gpu, self.ram] if self.gpu else [self.ram]

    def closest(self, column: Column) -> Cache:
        """Where a lookup of the column begins."""
        return self.gpu if self.gpu and column.placement.gpu else self.ram

    def read(self, column: Column, keys: Array) -> Stored:
        """The newest bytes of distinct keys, in whichever tier they are."""
        return self.closest(column).read(column, keys, self.ram.workers)

    def sweep(self, strays: bool = False) -> None:
        spills = pages_in(run for column in self.columns() for run in column.spills)
        files = [blob.name for column in self.columns() for blob in column.files.values()]
        self.folder.sweep([*spills, *files, *self.pinned], strays)
        self.sweeps += 1

    def add_columns(self, name: str, key_type: str, specs: dict[str, Spec]) -> None:
        """Give a table, new or not, empty columns by role."""
        if len(self._numbers) + len(specs) > MAX_COLUMNS // 2:  # a restore holds two versions
            raise BadValueError(f"a store has room for {MAX_COLUMNS // 2} columns of tables")
        # A consumer that knew the name's former table must start again.
        horizon = self.next_commit if self.version.once_had(name) else 0
        with self.reading.exclusive():
            columns = dict(self.tables[name].columns) if name in self.tables else {}
            for role, spec in specs.items():
                state = ColumnState(random_name(), *spec, horizon=horizon)
                columns[role] = self._open_column(name, role, state)
            self.tables = {**self.tables, name: LiveTable(name, key_type, columns)}
            self.pending = True

    def add_field(self, column: Column, name: str, size: int) -> None:
        """Give every row more state, all zeros. The column has no dirty row."""
        disk = RunSet(self.folder, column.width + size, column.state.runs + column.spills)
        with self.reading.exclusive():
            if self.gpu:
                self.gpu.forget(column, None)
            lost = self.ram.widen(column, disk.width)
            column.lay_out({**column.fields, name: size})
            column.disk = disk
        if lost and column.placement.whole == "ram":
            _log.warning(
                "with the state of %s, a table that is placed wholly in ram no longer fits, and "
                'its store will not open with this budget; raise ram=, or place it in "ram+disk"',
                name,
            )

    def touch(self, column: Column, keys: Array) -> None:
        """Note that the rows of some keys have changed, while `reading` is exclusive.

        Keys that only the GPU knows are left out, until it hands their rows to the host.
        """
        column.stamp, self.pending = next(self._stamps), True
        self.tell_watches(column, keys)

    def tell_watches(self, column: Column, keys: Array) -> None:
        if column.watches:
            for watch in column.watches:
                watch.note(keys)

    def attach(self, column: Column, files: Files) -> None:
        """Give a column files, or with None take them away. This is a write like any other."""
        try:
            blobs = self.folder.with_files(column.files, files)
            column.mapped = self.folder.map_blobs(blobs.values())
            column.files, self.pending = blobs, True
        finally:
            self.sweep()

    def drop_table(self, name: str) -> None:
        table = self.table(name)
        with self.reading.exclusive():
            self.tables = {other: live for other, live in self.tables.items() if live is not table}
            self.pending = True
            for column in table.columns.values():
                self._close_column(column)
        self.sweep()

    def next_version(self) -> Version:
        """The version that a commit would make. Every dirty row has been spilled."""
        tables = {
            name: TableState(table.key_type, {r: c.next_state() for r, c in table.columns.items()})
            for name, table in self.tables.items()
        }
        return self.version.followed_by(tables, self.writer_id)

    def mark_committed(self, version: Version, attached: dict[Blob, MappedFile]) -> None:
        """Take on what `next_version` described. No answer changes."""
        states = {state.uid: state for state in version.columns()}
        for column in self.columns():
            column.state, column.spills = states[column.state.uid], ()
        self.version, self.attached, self.pending = version, attached, False

    def move_to(self, version: Version) -> None:
        """Show another version, forgetting pending writes and only the cached rows that differ."""
        related = version.descends_from(self.version) or self.version.descends_from(version)
        attached = self.folder.map_blobs(version.blobs())
        wanted = {state.uid: state for state in version.columns()} if related else {}
        live = {column.state.uid: column for column in self.columns()}
        kept = {uid: column for uid, column in live.items() if uid in wanted}
        if self.folder.writable:  # a reader loads no state
            kept = {uid: c for uid, c in kept.items() if c.has_fields_of(wanted[uid])}
        disks = {
            c.uid: RunSet(self.folder, kept.get(c.uid, c).width, c.runs) for c in version.columns()
        }
        try:
            # Dropping clean rows changes no answer, so lookups go on during the slow part.
            with self.reading.exclusive():
                for column in kept.values():
                    column.admitting = False
            exact = {
                uid: self._drop_changed(column, wanted[uid], disks[uid], version.number)
                for uid, column in kept.items()
            }
            with self.reading.exclusive():
                for uid, column in live.items():
                    if uid in kept:
                        onward = wanted[uid].horizon <= self.version.number <= version.number
                        for watch in column.watches:
                            watch.moved(onward and column.stamp == column.state.stamp)
                        dirty = column.take_dirty()
                        self._forget(column, dirty if exact[uid] else None)
                        column.take_on(wanted[uid], disks[uid])
                    else:
                        self._close_column(column)
                if self.gpu:
                    self.gpu.forget_dirty()
                self.tables = {n: self._open_table(n, t, kept) for n, t in version.tables.items()}
                self.version, self.attached, self.pending = version, attached, False
        finally:
            for column in kept.values():
                column.admitting = True

    def _drop_changed(self, column: Column, state: ColumnState, disk: RunSet, number: int) -> bool:
        """Drop the clean cached rows that differ in another version. False if that is unknown."""
        now = self.version.number
        # History is one line, so the later version's feed lists the differences either way.
        later, feed = (state, disk) if number >= now else (column.state, column.disk)
        if number != now and later.horizon > min(number, now):
            return False
        if not any(cache.may_hold(column) for cache in self.caches()):
            return True
        try:
            for scan in (column.disk.scan(since=now), feed.scan(since=min(number, now))):
                for keys in map(keys_in, scan):
                    for start in range(0, len(keys), _FORGET_KEYS):
                        self._forget(column, keys[start : start + _FORGET_KEYS], spare=DIRTY)
        except CorruptionError:
            return False  # a lookup that needs the damaged record will report it
        return True

    def _forget(self, column: Column, keys: Array | None, spare: int = 0) -> None:
        # RAM goes first, since the GPU takes its misses from there.
        for cache in reversed(self.caches()) if column.placement.gpu else [self.ram]:
            cache.forget(column, keys, spare)

    def _open_table(self, name: str, table: TableState, kept: dict[str, Column]) -> LiveTable:
        states = table.columns.items()
        columns = {role: kept.get(c.uid) or self._open_column(name, role, c) for role, c in states}
        return LiveTable(name, table.key_type, columns)

    def _open_column(self, table: str, role: str, state: ColumnState) -> Column:
        number = next(n for n in count(len(self._numbers) + 1, -1) if n not in self._numbers)
        placement = self.options.placement(table) if role == ROWS else _HOST_ONLY
        column = Column(self.folder, state, number, placement)
        self._numbers.add(number)
        self.ram.slots.add_column(number, column.width)
        return column

    def _close_column(self, column: Column) -> None:
        self._forget(column, None)
        self._numbers.remove(column.number)
        for watch in column.watches:
            watch.moved(onward=False)
