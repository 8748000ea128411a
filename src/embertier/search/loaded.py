"""An open index from one build to the next: its view, and how that is loaded, made and saved."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from embertier.errors import BadValueError, StateError
from embertier.kernels.layout import Array
from embertier.search import calibration, exhaustive, saved, signs, sources
from embertier.search.attributes import Attributes
from embertier.search.build import Builder
from embertier.search.masks import Masks
from embertier.search.memory import IndexMemory
from embertier.search.part import MAX_ROWS, Part
from embertier.search.query import Fetch
from embertier.search.saved import CHANGED, CODES, DESCRIPTION, SAMPLE, Description
from embertier.search.view import View, positions_in
from embertier.store.engine import Engine
from embertier.store.files.manifest import BY_ROW
from embertier.store.tiers.column import LiveTable
from embertier.store.tiers.watch import Watch

if TYPE_CHECKING:
    from embertier.search.device_copy import DeviceCopy

Share = Callable[[Attributes, Array], Array]  # which keys are this rank's to search
_ROW_QUERIES = 100
_LEAST_DRIFT, _DRIFT_SHARE = 1024, 0.1
_SCANS_PER_BUILD = 10_000  # building a row costs about as much as scoring it so many times


class LoadedIndex:
    """Its methods need `writing`. Searches may read it whenever its watch is quiet."""

    def __init__(
        self,
        engine: Engine,
        memory: IndexMemory,
        table: LiveTable,
        base: Part,
        description: Description,
        sample: Array,
        watch: Watch,
    ) -> None:
        self._engine, self._memory, self.column = engine, memory, table.rows
        self.description, self.sample, self.watch = description, sample, watch
        self.view = View(base, description.metric == "cosine", memory)
        attributes = Attributes(engine.folder, {})  # none, until it follows the table
        self.masks = Masks(self.view, attributes, memory, table.key_type == "str")
        self.stands_for = table.rows.files.get(DESCRIPTION)  # what was saved when it began
        self.is_saved = False
        self.waste = 0  # rows of the delta that were scored
        self.on_device: DeviceCopy | None = None
        self.share: Share | None = None

    @classmethod
    def load(cls, engine: Engine, memory: IndexMemory, table: LiveTable) -> "LoadedIndex":
        folder, column = engine.folder, table.rows
        description = Description.among(folder, column.files)
        engine.writer.write_back()
        codes, changed = (saved.content(folder, column.files[name]) for name in (CODES, CHANGED))
        sample, watch = saved.sample_among(folder, column), sources.watch(engine, column)
        loaded = cls(engine, memory, table, Part(codes), description, sample, watch)
        loaded.is_saved = True
        loaded.settle()
        watch.quiet = False
        since = min(description.since, engine.catalog.version.number)
        sources.catch_up(engine, column, loaded.view, changed.view(np.int64), since)
        return loaded

    @property
    def is_due(self) -> bool:
        """Whether a new base would be worth its cost."""
        view = self.view
        return view.drift >= _LEAST_DRIFT and (
            view.drift > _DRIFT_SHARE * view.rows or self.waste > _SCANS_PER_BUILD * view.rows
        )

    def follow(self) -> None:
        """Take on all that was written. If this fails, the loaded index is of no more use."""
        engine, watch = self._engine, self.watch
        engine.writer.write_back()  # which tells the watch of those rows
        with engine.catalog.reading.exclusive():  # searches that began earlier have ended
            watch.lost, watch.quiet = True, False
        since = watch.version if watch.see_feed else None
        keys, before, chosen = watch.keys, self.masks.attributes, None
        attributes = Attributes(engine.folder, self.column.files, before)
        if self.share:
            chosen, changed = partial(self.share, attributes), attributes.differences(before)
            keys = np.append(keys, changed[chosen(changed) != self.share(before, changed)])
        sources.catch_up(engine, self.column, self.view, keys, since, chosen, watch.lacks_deletions)
        self.masks.follow(attributes)
        self._memory.settle()
        watch.restart(engine.catalog.version.number)

    def settle(self) -> None:
        """Move the base into the budget if it fits there."""
        base = self.view.base
        if (hot := self._memory.in_budget(size := base.shape.hot_bytes)) is not None:
            hot[:] = base.buffer[:size]
            self._move_base(Part(hot) if size == len(base.buffer) else Part(base.buffer, hot=hot))

    def _move_base(self, base: Part) -> None:
        with self._engine.catalog.reading.exclusive():
            self.view.base = base

    def check_dim(self, vectors: Array) -> None:
        if vectors.shape[1] != self.column.dim:
            raise StateError("the table was replaced by one of another dim during this call")

    def sizes(self) -> dict[str, int]:
        view, cells = self.view, self.masks.held
        arrays = [view.base.buffer, view.delta.buffer, view.alive]
        arrays += [copy for copy in (view.base.hot, view.base.by_row) if copy is not None]
        arrays += [array for column in cells for array in column.arrays]
        ram = sum(array.nbytes for array in arrays if self._memory.holds(array))
        copies = [self.on_device, *self.on_device.columns.values()] if self.on_device else []
        return {
            "gpu": sum(copy.size_bytes for copy in copies),
            "ram": ram + sum(column.words.nbytes for column in cells),
            "disk": sum(blob.size for blob in self.column.files.values()),
        }

    def fetch(self, keys: Array) -> Array:
        return np.asarray(self._engine.catalog.ram.lookup(self.column, keys, None).rows)

    def calibrate(self, sample: Array, k: int) -> None:
        view = View(self.view.base, self.view.unit, self._memory)
        view.keep(self.view.alive)
        measured = _calibration(view, self.fetch, sample, k, lambda: None)
        self.description = replace(self.description, k=k, calibration=measured)
        self.sample = sample

    def save(self, since: int) -> None:
        """Attach it to its column, as being up to date at a version."""
        engine, column, base = self._engine, self.column, self.view.base.buffer
        description = replace(self.description, since=since)
        files = {CHANGED: self.view.changed_keys().tobytes(), SAMPLE: self.sample.tobytes()}
        files |= {DESCRIPTION: description.encoded()}
        engine.catalog.attach(column, files if self.is_saved else {**files, CODES: base.data})
        self.description, self.stands_for = description, column.files[DESCRIPTION]
        hot = self.view.base.hot
        if not self.is_saved and (hot is not None or not self._memory.holds(base)):
            # Its scratch file can go.
            self._move_base(Part(saved.content(engine.folder, column.files[CODES]), hot=hot))
        self.is_saved = True


class Rebuild:
    """It is made with `writing` held. `run`, the long part, needs no lock."""

    def __init__(
        self,
        engine: Engine,
        memory: IndexMemory,
        table: LiveTable,
        description: Description,
        sample: Array,
        share: Share | None = None,
    ) -> None:
        if table.rows.count > MAX_ROWS:
            raise BadValueError(f"an index has room for {MAX_ROWS} rows, not {table.rows.count}")
        self._engine, self._memory, self._table = engine, memory, table
        self._description, self._sample, self._share = description, sample, share
        self._attributes = Attributes(engine.folder, table.rows.files if share else {})
        chosen = partial(share, self._attributes) if share else None
        self._snapshot = sources.Snapshot(engine, table.rows, chosen)
        self._stands_for = table.rows.files.get(DESCRIPTION)
        shard = engine.folder.manifest.shard if table.rows.state.home == BY_ROW else None
        self._whole_rows = table.rows.count * (shard.servers or shard.count if shard else 1)

    def run(self, check: Callable[[], None]) -> LoadedIndex:
        engine, memory, snapshot, sample = self._engine, self._memory, self._snapshot, self._sample
        unit, k = self._description.metric == "cosine", self._description.k
        builder = Builder(snapshot.column.dim, unit, memory, engine.catalog.ram.workers, check)
        base = builder.build(snapshot.batches(), snapshot.most_rows, self._whole_rows)
        base = signs.of(base, memory, check) if self._description.bits == 1 else base
        measured = _calibration(View(base, unit, memory), snapshot.fetch, sample, k, check)
        description = replace(self._description, calibration=measured)
        loaded = LoadedIndex(engine, memory, self._table, base, description, sample, snapshot.watch)
        loaded.stands_for, loaded.share = self._stands_for, self._share
        loaded.masks.attributes = self._attributes
        return loaded


def _calibration(
    view: View, fetch: Fetch, sample: Array, k: int, check: Callable[[], None]
) -> calibration.Calibration:
    """With no sample, queries may be like its rows, or like sums of them as a user's often is.

    They may also lack what all rows share, as differences of rows do, oppose it, or point anywhere.
    """
    if len(sample) or view.base.shape.lists == 1 or view.rows < 2:
        return calibration.measure(view, fetch, sample, k, check)
    random = np.random.default_rng(0)
    words = random.choice(np.flatnonzero(view.alive), 4 * _ROW_QUERIES)
    positions = [64 * i + random.choice(positions_in(view.alive[i : i + 1])) for i in words]
    rows = fetch(view.base.keys[positions])
    singles, *others = np.split(exhaustive.precise(rows, True), 4)
    differences = np.subtract(*np.split(exhaustive.precise(rows, view.unit), 4)[1:3])
    made = (
        singles,
        np.sum(others, 0),
        differences,
        -others[2],
        random.standard_normal(singles.shape),
    )
    vectors = exhaustive.precise(np.concatenate(made), True).astype(np.float32)
    kinds = np.repeat(np.arange(len(made)), _ROW_QUERIES)
    own_rows = np.where(kinds, -1, np.resize(positions, len(kinds)))
    return calibration.measure(view, fetch, vectors, k, check, kinds, own_rows)
