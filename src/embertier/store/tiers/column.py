"""The live state of an open table: its last commit, and all that was written since."""

import weakref
from array import array
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypedDict

import numpy as np

from embertier.errors import BadValueError
from embertier.kernels.cpu import gather
from embertier.kernels.cpu.encode import encode
from embertier.kernels.layout import DTYPES, FLOAT32, RECORD_HEAD, Array
from embertier.store.files.folder import Folder
from embertier.store.files.listings import Blob, Run
from embertier.store.files.manifest import COUNTS, ROWS, SEEN, ColumnState
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import found_addresses, keys_in, row_addresses, stamps_in
from embertier.store.files.storage import MappedFile
from embertier.store.options import Placement
from embertier.store.tiers.sizing import stride_for
from embertier.store.tiers.watch import Watch

HIT_TIERS = ("gpu", "ram", "remote", "disk", "missing")
GPU, RAM, REMOTE, DISK, MISSING = range(5)
_ALL_KEYS = 1 << 40


class Form(NamedTuple):
    """Columns of one form can share a kernel's call."""

    dtype: int
    dim: int


class TableInfo(NamedTuple):
    """All that a table is made with."""

    name: str
    dim: int
    dtype: str
    default: float
    key_type: str

    @property
    def form(self) -> Form:
        return Form(DTYPES.index(self.dtype), self.dim)


class TableStats(TypedDict):
    """The dicts are by tier."""

    rows: int
    hits: dict[str, int]
    cached_rows: dict[str, int]
    bytes: dict[str, int]
    segments: int


class FeedBatch(NamedTuple):
    """A batch of the change feed."""

    keys: Array
    rows: Array
    deleted: Array


class Column:
    """A key's row is the first of: a dirty cached row, its record in `spills`, and in `state`."""

    def __init__(
        self, folder: Folder, state: ColumnState, number: int, placement: Placement
    ) -> None:
        self.number = number  # its name in the caches
        self.placement = placement
        self.dim, self.row_width = state.dim, state.row_width
        self.dtype = DTYPES.index(state.dtype)
        self.form = Form(self.dtype, self.dim)
        self.dirty = array("q")  # every key that is dirty in RAM, and perhaps some that were
        self.admitting = True  # off while stale rows are being dropped
        self.watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self.hits = [0] * len(HIT_TIERS)
        self._default = int(np.float32(state.default).view(np.uint32))
        self.lay_out(state.fields if folder.writable else {})  # a reader loads no state
        self.take_on(state, RunSet(folder, self.width, state.runs))

    def take_on(self, state: ColumnState, disk: RunSet) -> None:
        """Be as a commit has it. The caller sees to the caches."""
        self.state = state
        self.spills: tuple[Run, ...] = ()  # runs that no manifest names yet, oldest first
        self.disk = disk  # both, replaced whole on each change
        self.count, self.steps, self.stamp = state.count, Counter(state.steps), state.stamp
        self.files = state.files  # replaced whole on each change
        self.mapped: dict[Blob, MappedFile] = {}  # pending files, which a forked child may yet read
        self.derived: dict[str, Any] = {}  # what training has worked out from these rows

    def lay_out(self, fields: dict[str, int]) -> None:
        """Set the training state that follows each row, in every tier."""
        self.fields = fields
        *starts, width = accumulate([self.row_width, *fields.values()])
        self.offsets = dict(zip(fields, starts, strict=True))
        self.width, self.stride = width, stride_for(width)
        # The kernels' jobs, for decoded rows and for stored bytes.
        every_key = self.number, _ALL_KEYS
        self.job: Array = np.array([[self.dtype, self.dim, width, self._default, *every_key]])
        self.packed_job = self.job.tobytes()
        self.raw_job: Array = np.array([[FLOAT32, width // 4, width, 0, *every_key]])

    def has_fields_of(self, state: ColumnState) -> bool:
        return list(self.fields.items()) == list(state.fields.items())

    def next_state(self) -> ColumnState:
        """As it is now. Its runs are whole, for a commit, once every dirty row is spilled."""
        state = replace(self.state, fields=self.fields, steps=dict(self.steps), files=self.files)
        return replace(state, count=self.count, runs=state.runs + self.spills, stamp=self.stamp)

    def seen_in(self, stored: Array) -> Array:
        """A view of the step at which each of the uint8 rows was last seen."""
        return stored[:, self.offsets[SEEN] :][:, :8].view(np.int64)[:, 0]

    def take_dirty(self) -> Array:
        keys, self.dirty = np.frombuffer(self.dirty, np.int64), array("q")
        return keys

    def encode(self, keys: Array, rows: Array) -> Array:
        """The stored bytes of finite float32 rows [n, dim], with fresh training state."""
        if self.dtype == FLOAT32 and not self.fields:
            return rows.view(np.uint8)
        stored = np.zeros((len(rows), self.width), np.uint8)
        if self.dtype == FLOAT32:
            stored[:, : self.row_width] = rows.view(np.uint8)
        elif (bad := encode(self.dtype, rows, stored)) >= 0:
            raise BadValueError(
                f"row {bad} (key {keys[bad]}) has values up to {np.abs(rows[bad]).max():g}, which "
                f"overflow {self.state.dtype}; scale them down or use a wider dtype"
            )
        if SEEN in self.fields:
            self.seen_in(stored)[:] = self.steps[SEEN]
        return stored

    def rounded(self, rows: Array) -> Array:
        """Float32 rows as it would give them back."""
        stored = self.encode(np.arange(len(rows)), np.ascontiguousarray(rows))
        return self.decode(row_addresses(stored))

    def decode_records(self, batch: Array) -> FeedBatch:
        deleted = (stamps_in(batch) & 1).astype(bool)
        sources = found_addresses(batch, ~deleted, RECORD_HEAD)
        return FeedBatch(keys_in(batch), self.decode(sources), deleted)

    def decode(self, sources: Array) -> Array:
        """The float32 rows at some addresses."""
        rows = np.empty((len(sources), self.dim), np.float32)
        places, out = np.arange(len(sources)), rows.reshape(-1)
        gather.decode[self.dtype](0, 0, len(sources), self.job[0], sources, places, out)
        return rows


@dataclass
class LiveTable:
    name: str
    key_type: str
    columns: dict[str, Column]

    def __post_init__(self) -> None:
        self.rows = self.columns[ROWS]
        state = self.rows.state
        self.info = TableInfo(self.name, state.dim, state.dtype, state.default, self.key_type)
        self.trained = [self.columns[role] for role in (ROWS, COUNTS) if role in self.columns]


@dataclass
class Change:
    """Distinct keys of a column to set to the uint8 rows[picks], or to delete if `rows` is None."""

    column: Column
    keys: Array
    rows: Array | None = None
    picks: Array = field(default_factory=lambda: np.empty(0, np.int64))
    added: int | None = None  # to the count of rows, if the caller knows
    is_news: bool = True  # else the rows only move from the GPU
    is_uncached: bool = False  # the GPU is known to lack them all
