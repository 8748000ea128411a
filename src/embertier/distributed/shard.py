"""A shard's side of the calls on a store and its tables."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import embertier
from embertier.api.local import LocalBackend
from embertier.api.store import Store
from embertier.distributed.calls import CLOSE, Handlers
from embertier.distributed.joint import jointly
from embertier.distributed.layout import Layout
from embertier.distributed.messages import Mail
from embertier.distributed.ranks import Ranks
from embertier.errors import StateError
from embertier.kernels.layout import Array
from embertier.store.files.manifest import EVERYWHERE, ColumnState
from embertier.store.tiers.column import TableInfo

_REFRESH_TRIES = 20


class ShardCalls:
    def __init__(self, local: LocalBackend, ranks: Ranks, layout: Layout) -> None:
        self._local, self._status, self._store = local, local.status, Store(local)
        self._ranks, self.layout = ranks, layout
        self.is_split = False  # whether ranks have different versions in view

    def handlers(self) -> Handlers:
        each: dict[str, Callable[..., Any]] = {
            "find": self._find,
            "ids": lambda name, keys: self._store[name].ids(keys),
            "write": self._write,
            "prefetch": lambda name, keys: self._store[name].prefetch(keys).result(),
        }
        once: dict[str, Callable[..., Any]] = {
            "create": self._create,
            "commit": self._commit,
            "joint": lambda name, *given: self._jointly(getattr(self._local, name), *given),
            "local": lambda name, *given: getattr(self._local, name)(*given),
            "count": self._local.rows.count,
            "hashing": self._local.training.hashing,
            "refresh": self.refresh,
            "warm": lambda: self._local.warm(self._share),
            "snapshot": self._snapshot,
            "timeout": self._ranks.set_timeout,
            CLOSE: self._local.abandon,
        }
        handlers: dict[str, Any] = {verb: self._for_each(answer) for verb, answer in each.items()}
        handlers |= {verb: self._for_all(verb, answer) for verb, answer in once.items()}
        return {**handlers, "gather": lambda mail: Mail([mail.given()] * len(mail.messages))}

    @staticmethod
    def _for_each(answer: Callable[..., Any]) -> Callable[[Mail], Mail]:
        """In the order of the ranks, so of two that write one key the later wins."""
        return lambda mail: Mail([asked and answer(*asked) for asked in mail.messages])

    @staticmethod
    def _for_all(verb: str, answer: Callable[..., Any]) -> Callable[[Mail], Mail]:
        def handle(mail: Mail) -> Mail:
            first = mail.given()[0] if verb == "commit" else mail.agreed()
            return Mail([answer(*first)] * len(mail.messages))

        return handle

    def _share(self, state: ColumnState, keys: Array) -> Array | slice:
        """Those of the keys in this rank's folder that it answers for."""
        if not self.layout.whole or self.layout.home(state) == EVERYWHERE:
            return slice(None)
        return np.asarray(self.layout.by_hash(keys) == self._ranks.rank)

    def check_whole(self) -> None:
        if self.is_split:
            raise StateError("the ranks have different versions in view; refresh() again")

    def _find(self, *wanted: Any) -> list[Any]:
        self.check_whole()
        return [self._store[name].find(keys) for name, keys in wanted]

    def _write(self, name: str, keys: Any, rows: Array | None) -> None:
        if len(keys):
            self._store[name].delete(keys) if rows is None else self._store[name].upsert(keys, rows)

    def _create(self, info: list[Any], kind: str | int | None, uid: str) -> None:
        with self._all_writing():
            states = list(map(self._status.state, self._status.names))
            counts = map(sum, zip(*self._ranks.gather([s.count for s in states]), strict=True))
            others = [replace(state, count=n) for state, n in zip(states, counts, strict=True)]
            self._local.create_table(table := TableInfo(*info))
            self._local.identify(
                table.name, uid, self.layout.choose(table.name, kind, None, others)
            )

    @contextmanager
    def _all_writing(self) -> Iterator[None]:
        self._ranks.agreed(self._status.check_writable)
        with self._local.writing():  # which keeps the compactor's manifests out
            yield

    def _jointly(self, change: Callable[..., Any], *given: Any) -> Any:
        with self._all_writing():
            return jointly(self._ranks, partial(change, *given), self._local.fail)

    def _commit(self, meta: str, files: list[Any], tag: str | None, stamps: dict[str, int]) -> Any:
        def commit(agree: Callable[[], None]) -> int:
            self._local.set_stamps(stamps)
            return self._local.commit(json.loads(meta), dict(files), tag, agree)

        return self._jointly(commit)

    def _snapshot(self, path: str, optimizer_state: bool, copy: bool) -> None:
        if not self._ranks.rank:
            root, at = self._status.path, self._status.at
            with embertier.open(root, ram="1MiB", readonly=True, at=at) as whole:
                whole.snapshot(path, optimizer_state=optimizer_state, copy=copy)

    def refresh(self, alone: bool) -> int:
        """Move only when all can move to one version. With `alone`, copies need not agree."""
        local, status, ranks = self._local, self._status, self._ranks

        def agree(versions: list[tuple[str, int]]) -> bool:
            found = {(alone and store, number) for store, number in versions}
            return len(found) == len({store for store, _ in found})

        def show_one() -> bool:
            return agree(ranks.gather([status.store_id, status.version.number]))

        try:
            for _ in range(0 if status.is_writable else _REFRESH_TRIES):
                moved = agree(ranks.agreed(local.newest)) and all(ranks.agreed(local.follow))
                if moved or show_one():
                    break
        finally:
            self.is_split = not show_one()
        self.check_whole()
        return status.version.number
