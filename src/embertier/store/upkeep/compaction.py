"""Merging runs, to bound the space that a column takes and the places that a read must look.

A merge goes one output segment at a time, and each step leaves a valid store: the output grows
from the low hashes while its inputs are cut back to the hashes that remain. Committed runs and
spills are never merged together, so this never commits a user's writes.
"""

import logging
import time
from dataclasses import replace
from threading import RLock, Thread

from embertier.errors import Error
from embertier.store.catalog import Catalog
from embertier.store.files.listings import Run, pages_in
from embertier.store.files.manifest import ColumnState, Edit
from embertier.store.files.mapping import mappings_share
from embertier.store.files.runs import LOWEST_HASH, RunSet
from embertier.store.files.segment import write_segment
from embertier.store.system.memory import trim_heap
from embertier.store.system.signals import uninterrupted
from embertier.store.system.workers import Workers
from embertier.store.tiers import merges
from embertier.store.tiers.column import Column
from embertier.store.tiers.merges import Erasing, Merge, position
from embertier.store.upkeep import layering
from embertier.store.upkeep.layering import Rewritten

_RETRY_SECONDS, _TRIM_SECONDS = 30.0, 0.5

_log = logging.getLogger("embertier")


class Compactor:
    """Runs merges on a thread that lives only while there is work."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._stepping = RLock()  # a signal handler may commit between steps
        self._merges: list[Merge] = []  # unfinished; the last goes on first
        self._thread: Thread | None = None
        self.stopped = False
        self._compacting = False  # while `compact` runs; only a signal's handler can find it so
        self._retry_at = self._trim_at = 0.0

    def keep_up(self) -> None:
        """Call after files were added, holding no lock. A writer that is too far ahead helps."""
        while self._overdue() and self._try_step():
            pass
        with self._catalog.writing:
            if self._thread is None and not self.stopped and self._next():
                self._thread = Thread(target=self._run, name="embertier-compactor", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        """Return once the step in progress has ended. The next writer takes up the rest."""
        self.stopped = True
        with self._stepping:
            pass

    def compact(self) -> None:
        """Leave the last commit no trace of a deleted or replaced row, and a tag none of a deleted.

        A column ends as one run, or two if it shares rows with tags.
        """
        catalog, folder = self._catalog, self._catalog.folder
        with self._stepping, catalog.writing.lock:  # handlers run between changes, and may commit
            catalog.check_usable()
            folder.check_writable()
            if self._compacting:
                return
            try:
                self._compacting = True
                self._merges.clear()
                with catalog.writing:
                    self._retag({})
                    tagged = list(map(folder.tagged, folder.manifest.tags))
                    families = layering.families(catalog.version, tagged)
                rewritten: Rewritten = {}
                for family in families:
                    rewritten.setdefault(family[0].state.uid, {}).update(self._tidy(family))
                with catalog.writing:
                    self._retag(rewritten)
            finally:
                with catalog.writing:
                    self._compacting = False
                    catalog.pinned.clear()
                    catalog.sweep(strays=True)

    def _tidy(self, family: list[layering.Member]) -> dict[layering.Runs, ColumnState]:
        """Put the head on new runs, if it is of the family. Gives what tags may have for theirs."""
        catalog, state = self._catalog, family[-1].state
        columns = (column for column in catalog.columns() if column.state.uid == state.uid)
        column = next(columns, None) if family[-1].is_head else None
        if column and len(family) == 1:
            is_untidy = len(state.runs) > 1 or merges.has_waste(state)
            return self._merge_whole(column, state) if is_untidy else {}
        if not any(member.is_untidy for member in family):
            return {}
        states = layering.Layering(catalog, family).write()
        with catalog.writing:
            if column and self._is_current(merge := Merge(column, state.runs, erase=True)):
                after = states[state.runs]
                self._install(merge, replace(merge, inputs=after.runs), after.horizon)
        return states

    def _merge_whole(self, column: Column, state: ColumnState) -> dict[layering.Runs, ColumnState]:
        """Step by step, which needs little spare disk."""
        merge: Merge | None = Merge(column, state.runs, erase=True)
        while merge and merge.inputs:
            with uninterrupted():
                if (merge := self._advance(merge)) and merge.output:
                    self._catalog.pinned.add(merge.output.last.name)
        horizon = column.state.horizon
        return {state.runs: replace(state, runs=merge.runs, horizon=horizon)} if merge else {}

    def _retag(self, rewritten: Rewritten) -> None:
        """Move the tags to the new runs. Those of the last commit get all its files."""
        self._catalog.check_usable()
        folder = self._catalog.folder
        head, moved = folder.manifest.head, {}
        for name in folder.manifest.tags:
            before = folder.tagged(name)
            after = head if before.number == head.number else layering.moved(before, rewritten)
            if after != before:
                moved[name] = after
        if moved:
            folder.publish(Edit(tags=moved))
            self._catalog.sweep()

    def _run(self) -> None:
        while True:
            worked = self._try_step()
            with self._catalog.writing:
                if self.stopped or not (worked or self._next()):
                    self._thread = None
                    return

    def _try_step(self) -> bool:
        with uninterrupted(), self._stepping:
            with self._catalog.writing:
                merge = None if self.stopped else self._next()
                if merge is None:
                    return False
                if merge not in self._merges:
                    self._merges.append(merge)
            try:
                self._advance(merge)
            except (Error, OSError, MemoryError) as error:
                _log.warning("compaction failed, and will be tried again: %s", error)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                return False
        if time.monotonic() > self._trim_at:
            self._trim_at = time.monotonic() + _TRIM_SECONDS
            trim_heap()
        return True

    def _overdue(self) -> bool:
        with self._catalog.writing:
            is_crowded = mappings_share() > 5 / 8
            return is_crowded or any(map(merges.is_overdue, self._catalog.columns()))

    def _next(self) -> Merge | None:
        """The merge to take a step of. New small runs come first, so they cannot pile up."""
        if self._compacting or self._catalog.folder.failure or time.monotonic() < self._retry_at:
            return None
        self._merges = [merge for merge in self._merges if self._is_current(merge)]
        for column in self._catalog.columns():
            busy = {run for merge in self._merges if merge.column is column for run in merge.runs}
            if merge := merges.plan(column, busy):
                return merge
        return self._merges[-1] if self._merges else None

    def _is_current(self, merge: Merge) -> bool:
        """False once a rollback, a restore or a drop has taken its runs away."""
        column = merge.column
        places = position(column.state.runs, merge.runs), position(column.spills, merge.runs)
        return places != (None, None) and column in self._catalog.columns()

    def _advance(self, merge: Merge) -> Merge | None:
        """Write one segment. Gives what is left to do, or None if the step came to nothing."""
        catalog, folder, column = self._catalog, self._catalog.folder, merge.column
        with catalog.writing:
            if not self._is_current(merge):
                self._merges = [m for m in self._merges if m is not merge]
                return None
            width = max(page.width for page in pages_in(merge.inputs))
            inputs = RunSet(folder, width, merge.inputs)
            committed = position(column.state.runs, merge.runs) is not None
            erasing = Erasing() if committed else self._forgetting(merge)
        batches = inputs.scan(start=merge.output.last.last + 1 if merge.output else LOWEST_HASH)
        batches = erasing(batches) if erasing and (merge.erase or not committed) else batches
        segment = write_segment(folder, width, batches, paced=committed)
        made = [segment.name] if segment else []
        try:
            if committed:
                folder.sync_files(made)  # the slow part, which need not hold up the writer
            with catalog.writing:
                erased = erasing.horizon if erasing else 0
                if self._is_current(merge) and (committed or not erased or self._forgot(column)):
                    after = merge.after(segment)
                    self._install(merge, after, erased if committed else 0)
                    made = []
                    self._merges = [m for m in self._merges if m is not merge]
                    self._merges += [after] if after.inputs else []
                    catalog.sweep()
                    return after
            return None
        finally:
            if not folder.failure:
                folder.remove(made)

    def _forgetting(self, merge: Merge) -> Erasing | None:
        """For a merge of spills: a tombstone is needed only over a row in an older run."""
        column, workers = merge.column, Workers(1)
        older = column.state.runs + column.spills[: position(column.spills, merge.runs)]
        disk = RunSet(self._catalog.folder, 0, older)
        can_forget = merges.may_forget_keys(column)
        return Erasing(lambda keys: disk.read(keys, workers)[1]) if can_forget else None

    def _forgot(self, column: Column) -> bool:
        """Tell those who rely on the feed that it lacks some uncommitted deletions, if it may."""
        if not merges.may_forget_keys(column):
            return False
        for watch in column.watches:
            watch.lacks_deletions |= watch.see_feed
        return True

    def _install(self, merge: Merge, after: Merge, horizon: int) -> None:
        catalog, folder, column = self._catalog, self._catalog.folder, merge.column

        def swap(runs: tuple[Run, ...]) -> tuple[Run, ...]:
            at = position(runs, merge.runs)
            return runs if at is None else runs[:at] + after.runs + runs[at + len(merge.runs) :]

        state, spills = column.state, swap(column.spills)
        state = replace(state, runs=swap(state.runs), horizon=max(state.horizon, horizon))
        disk = RunSet(folder, column.width, state.runs + spills)
        version = catalog.version.with_columns(lambda c: state if c.uid == state.uid else c)

        def take_on() -> None:
            catalog.version = version
            column.state, column.spills, column.disk = state, spills, disk

        if state == column.state:
            take_on()
        else:
            folder.publish(Edit(version), take_on)
