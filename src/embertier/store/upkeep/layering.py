"""Rewriting several versions of a column without their waste, so that they still share files.

The versions are the leaves of a binary tree, and each has the runs on its path from the root. A
node's run has the rows of its first version whose keys are in all its versions, less those that
the runs above give already. So no version holds a byte of a key that it lacks, each has about
log2(versions) runs, and a row that never changed is stored once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from embertier.kernels.layout import RECORD_HEAD, Array
from embertier.store.catalog import Catalog
from embertier.store.files.listings import Run
from embertier.store.files.manifest import ColumnState, Version
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import keys_in, stamps_in, write_segment
from embertier.store.tiers.merges import Erasing, has_waste

Runs = tuple[Run, ...]
Rewritten = dict[str, dict[Runs, ColumnState]]  # by a column's uid and its former runs


@dataclass
class Member:
    """A column as some versions have it; `version` is the newest of them."""

    version: Version
    state: ColumnState
    is_head: bool

    def continues(self, earlier: "Member") -> bool:
        names = {segment.name for run in earlier.state.runs for segment in run}
        return (
            any(segment.name in names for run in self.state.runs for segment in run)
            and list(self.state.fields.items()) == list(earlier.state.fields.items())
            and self.version.descends_from(earlier.version)
        )

    @property
    def is_untidy(self) -> bool:
        """A tag may keep replaced rows, since rewriting it would mostly cost space."""
        if self.is_head:
            return has_waste(self.state) or len(self.state.runs) > 2
        return any(s.tombstones or s.low > s.first for run in self.state.runs for s in run)


def families(head: Version, tagged: Sequence[Version]) -> list[list[Member]]:
    """For each column, the stretches of its history that share files, each oldest first."""
    found: dict[str, list[list[Member]]] = {}
    older = sorted((v for v in tagged if v.number != head.number), key=lambda v: v.number)
    for version in (*older, head):
        for state in (state for state in version.columns() if state.runs):
            member, known = Member(version, state, version is head), found.setdefault(state.uid, [])
            if not known or not member.continues(known[-1][-1]):
                known.append([])
            elif known[-1][-1].state.runs == state.runs:
                known[-1].pop()
            known[-1].append(member)
    return [family for known in found.values() for family in known]


def moved(version: Version, rewritten: Rewritten) -> Version:
    def move(state: ColumnState) -> ColumnState:
        new = rewritten.get(state.uid, {}).get(state.runs, state)
        horizon = max(state.horizon, min(new.horizon, version.number))
        return replace(state, runs=new.runs, horizon=horizon)

    return version.with_columns(move)


class Layering:
    """It only reads files that never change, and adds the new ones to the catalog's `pinned`."""

    def __init__(self, catalog: Catalog, family: list[Member]) -> None:
        folder, self._workers = catalog.folder, catalog.ram.workers
        self._catalog, self._folder, self._family = catalog, folder, family
        self._width = max(s.width for member in family for run in member.state.runs for s in run)
        self._disks = [RunSet(folder, self._width, member.state.runs) for member in family]
        self._states: dict[Runs, ColumnState] = {}

    def write(self) -> dict[Runs, ColumnState]:
        """The new state for each member's runs. The head gets at most two runs, and no waste."""
        *tags, last = members = range(len(self._family))
        if self._family[last].is_head and tags:
            oldest = self._family[0].version.number
            rows = Erasing()(self._disks[last].scan())
            unchanged = (batch[stamps_in(batch) >> 1 <= oldest] for batch in rows)
            root = self._run(self._in_all(unchanged, tags))
            self._descend(tags, root, oldest)
            self._descend([last], root, oldest)
        else:
            self._descend(members, (), 0)
        return self._states

    def _descend(self, members: Sequence[int], above: Runs, as_of: int) -> None:
        """`above` has rows of the version `as_of`."""
        first, erasing = self._family[members[0]], Erasing()
        rows = self._not_in(erasing(self._disks[members[0]].scan()), above, as_of)
        runs = above + self._run(self._in_all(rows, members[1:]))
        if half := len(members) // 2:
            self._descend(members[:half], runs, first.version.number)
            self._descend(members[half:], runs, first.version.number)
        else:
            horizon = max(first.state.horizon, erasing.horizon)
            self._states[first.state.runs] = replace(first.state, runs=runs, horizon=horizon)

    def _not_in(self, batches: Iterator[Array], runs: Runs, as_of: int) -> Iterator[Array]:
        """A row that was written again with the same bytes keeps its place in the change feed."""
        disk = RunSet(self._folder, self._width, runs)
        for batch in batches:
            rows, found = disk.read(keys_in(batch), self._workers)
            same = (rows == batch[:, RECORD_HEAD:][:, : self._width]).all(axis=1)
            yield batch[~(found & same & (stamps_in(batch) >> 1 <= as_of))]

    def _in_all(self, batches: Iterator[Array], members: Sequence[int]) -> Iterator[Array]:
        keys_only = [RunSet(self._folder, 0, self._family[i].state.runs) for i in members]
        for batch in batches:
            self._catalog.check_usable()
            for disk in keys_only:
                found = disk.read(keys_in(batch), self._workers)[1]
                batch = batch if found.all() else batch[found]
            yield batch

    def _run(self, batches: Iterator[Array]) -> Runs:
        run = []
        while segment := write_segment(self._folder, self._width, batches, paced=True):
            self._catalog.pinned.add(segment.name)
            run.append(segment)
        return (Run.of(run),) if run else ()
