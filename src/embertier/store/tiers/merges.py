"""Which runs are worth merging, and what a merge consists of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from embertier.kernels.layout import RECORD_EXTRA, Array
from embertier.store.files.listings import Run, Segment, pages_in
from embertier.store.files.manifest import ColumnState
from embertier.store.files.segment import keys_in, stamps_in
from embertier.store.files.shards import DERIVED
from embertier.store.tiers.column import Column

_FAN_IN = 4
_AIM_RUNS, MAX_RUNS = 10, 20
_AIM_SPACE, MAX_SPACE = 1.5, 3.0  # records for each row
_SLACK_BYTES = 1 << 20  # less garbage than this is not worth a merge


class Erasing:
    """Drops the tombstones from a stream of records, and notes the newest.

    `needed` says of some deleted keys whose tombstones must stay.
    """

    def __init__(self, needed: Callable[[Array], Array] | None = None) -> None:
        self.horizon, self._needed = 0, needed

    def __call__(self, batches: Iterator[Array]) -> Iterator[Array]:
        for batch in batches:
            stamps = stamps_in(batch)
            dead = stamps & 1 == 1
            if self._needed and dead.any():
                dead[dead.nonzero()] = ~self._needed(keys_in(batch)[dead])
            if dead.any():
                self.horizon = max(self.horizon, int(stamps[dead].max()) >> 1)
            yield batch[~dead] if dead.any() else batch


@dataclass
class Merge:
    column: Column
    inputs: tuple[Run, ...]  # what is left of them
    erase: bool  # drop tombstones; only for a merge that includes the oldest run
    output: Run = field(default_factory=Run)

    @property
    def runs(self) -> tuple[Run, ...]:
        return (*self.inputs, self.output) if self.output else self.inputs

    def after(self, segment: Segment | None) -> "Merge":
        if segment is None:
            return replace(self, inputs=())
        left = tuple(filter(None, (run.cut(segment.last + 1) for run in self.inputs)))
        return replace(self, inputs=left, output=self.output.followed_by(segment))


def position(runs: tuple[Run, ...], part: tuple[Run, ...]) -> int | None:
    return next((i for i in range(len(runs)) if runs[i : i + len(part)] == part), None)


def has_waste(state: ColumnState) -> bool:
    """Whether its files hold any record that is not one of its rows."""
    return sum(page.count for page in pages_in(state.runs)) != state.count


def may_forget_keys(column: Column) -> bool:
    """Whether a key that came and went since the last commit may leave no tombstone.

    Files that were derived from the rows meanwhile may have it, and learn of its end from the feed.
    """
    derived = (name for name in column.files if name.endswith(DERIVED))
    return all(column.files[name] == column.state.files.get(name) for name in derived)


def _records(run: Run) -> int:
    return sum(page.in_use for page in run.pages)


def _tombstones(runs: Sequence[Run]) -> int:
    return sum(page.tombstones for page in pages_in(runs))


def _exceeds(column: Column, runs: Sequence[Run], records: float) -> bool:
    return sum(map(_records, runs)) > records + _SLACK_BYTES // (column.width + RECORD_EXTRA)


def _wasteful_commit(column: Column, ratio: float) -> bool:
    return _exceeds(column, column.state.runs, ratio * column.state.count)


def _wasteful_spills(column: Column, ratio: float, with_dirty: bool = True) -> bool:
    """Never so after a merge of them all, which keeps the rows and the tombstones that count.

    A dirty key may be a deletion, of which the spills do not know yet.
    """
    if not column.spills:
        return False
    kept = _tombstones(column.spills)
    kept = min(kept, column.state.count) if may_forget_keys(column) else kept
    kept += len(column.dirty) if with_dirty else 0
    return _exceeds(column, column.spills, ratio * column.count + kept)


def waits_for_deletions(column: Column) -> bool:
    """Whether its spills are wasteful, and a merge needs the dirty keys to be spilled first."""
    many = len(column.dirty) > column.count // 2 + _SLACK_BYTES // (column.width + RECORD_EXTRA)
    return many and _wasteful_spills(column, _AIM_SPACE, with_dirty=False)


def is_overdue(column: Column) -> bool:
    return (
        max(len(column.state.runs), len(column.spills)) > MAX_RUNS
        or _wasteful_commit(column, MAX_SPACE)
        or _wasteful_spills(column, MAX_SPACE)
    )


def _choose(runs: Sequence[Run]) -> Sequence[Run]:
    """Neighbouring runs of about one size, so that a record is rewritten once for each fourfold."""
    sizes = [_records(run) for run in runs]
    for start in range(len(runs) - _FAN_IN + 1):
        if sizes[start] * (_FAN_IN - 1.5) <= sum(sizes[start + 1 :]):
            return runs[start:]
    if len(runs) > _AIM_RUNS:
        start = min(range(len(runs) - _FAN_IN + 1), key=lambda i: sum(sizes[i : i + _FAN_IN]))
        return runs[start : start + _FAN_IN]
    return ()


def plan(column: Column, busy: set[Run]) -> Merge | None:
    """A merge that is due, of runs that no other is `busy` with."""
    state = column.state
    if not busy.intersection(state.runs) and _wasteful_commit(column, _AIM_SPACE):
        # Tombstones keep the change feed whole, so they stay until they weigh too much.
        return Merge(column, state.runs, erase=_tombstones(state.runs) > state.count // 4)
    if not busy.intersection(column.spills) and _wasteful_spills(column, _AIM_SPACE):
        return Merge(column, column.spills, erase=False)
    for runs in (column.spills, state.runs):
        start = max((i + 1 for i, run in enumerate(runs) if run in busy), default=0)
        if chosen := _choose(runs[start:]):
            return Merge(column, tuple(chosen), erase=False)
    return None
