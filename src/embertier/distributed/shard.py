"""A shard's side of the calls on a store and its tables."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import embertier
from embertier.api.store import Store
from embertier.distributed.calls import CLOSE, Handlers
from embertier.distributed.joint import jointly
from embertier.distributed.layout import Layout
from embertier.distributed.messages import Mail
from embertier.distributed.ranks import Ranks
from embertier.errors import CorruptionError, StateError
from embertier.kernels.layout import Array
from embertier.store.files.manifest import EVERYWHERE, ROWS
from embertier.store.tiers.column import Column

_REFRESH_TRIES = 20


class ShardCalls:
    def __init__(self, root: Path, local: Store, ranks: Ranks, layout: Layout) -> None:
        self._root = root
        self._local, self._engine, self._ranks, self._layout = local, local._engine, ranks, layout
        self.is_split = False  # whether ranks have different versions in view

    def handlers(self) -> Handlers:
        each: dict[str, Callable[..., Any]] = {
            "find": self._find,
            "ids": self._ids,
            "write": self._write,
            "prefetch": self._prefetch,
        }
        once: dict[str, Callable[..., Any]] = {
            "create": self._create,
            "commit": self._commit,
            "joint": lambda name, *given: self._jointly(lambda: getattr(self._local, name)(*given)),
            "local": lambda name, *given: getattr(self._local, name)(*given),
            "counts": lambda name: self._local[name]._counts(),
            "refresh": self.refresh,
            "warm": lambda: self._engine.warmer.warm(self.share),
            "snapshot": self._snapshot,
            "timeout": self._ranks.set_timeout,
            CLOSE: lambda: self._engine.close(discard=True),
        }
        handlers: dict[str, Any] = {verb: self._for_each(own) for verb, own in each.items()}
        handlers |= {verb: self._for_all(verb, own) for verb, own in once.items()}
        return {**handlers, "gather": lambda mail: Mail([mail.given()] * len(mail.messages))}

    @staticmethod
    def _for_each(answer: Callable[..., Any]) -> Callable[[Mail], Mail]:
        """In the order of the ranks, so of two that write one key the later wins."""
        return lambda mail: Mail([own and answer(*own) for own in mail.messages])

    @staticmethod
    def _for_all(verb: str, answer: Callable[..., Any]) -> Callable[[Mail], Mail]:
        def handle(mail: Mail) -> Mail:
            first = mail.given()[0] if verb == "commit" else mail.agreed()
            return Mail([answer(*first)] * len(mail.messages))

        return handle

    def share(self, column: Column, keys: Array) -> Array | slice:
        """Those of the keys in this rank's folder that it answers for."""
        if not self._layout.whole or self._layout.home(column.state) == EVERYWHERE:
            return slice(None)
        return np.asarray(self._layout.by_hash(keys) == self._ranks.rank)

    def check_whole(self) -> None:
        if self.is_split:
            raise StateError("the ranks have different versions in view; refresh() again")

    def _find(self, *wanted: Any) -> list[Any]:
        self.check_whole()
        return [self._local[name].find(keys) for name, keys in wanted]

    def _ids(self, name: str, keys: Array) -> list[Any]:
        return self._local[name].ids(keys)

    def _write(self, name: str, keys: Any, rows: Array | None) -> None:
        if len(keys):
            self._local[name].delete(keys) if rows is None else self._local[name].upsert(keys, rows)

    def _prefetch(self, name: str, keys: Array) -> None:
        self._local[name].prefetch(keys).result()

    def _create(self, name: str, form: list[Any], kind: Any, uid: str) -> None:
        catalog = self._engine.catalog
        with self._all_writing():
            sizes = self._ranks.gather([own.rows.count for own in catalog.tables.values()])
            totals = zip(catalog.tables.values(), map(sum, zip(*sizes, strict=True)), strict=True)
            others = [replace(own.rows.state, count=count) for own, count in totals]
            home = self._layout.choose(name, kind, None, others)
            self._local.create_table(name, *form[:3], key_type=form[3])
            for role, column in catalog.table(name).columns.items():
                shared = uid if role == ROWS else uid[::-1]
                column.state = replace(column.state, uid=shared, home=home)

    @contextmanager
    def _all_writing(self) -> Iterator[None]:
        self._ranks.agreed(self._engine.folder.check_writable)
        with self._engine.writing():  # which keeps the compactor's manifests out
            yield

    def _jointly(self, change: Callable[[], Any]) -> Any:
        with self._all_writing():
            return jointly(self._ranks, self._engine.folder, change)

    def _commit(self, meta: str, files: list[Any], tag: str | None, stamps: dict[str, int]) -> Any:
        def commit() -> int:
            for name, stamp in stamps.items():
                self._engine.catalog.table(name).rows.stamp = stamp
            return self._engine.commit(json.loads(meta), dict(files), tag)

        return self._jointly(commit)

    def _snapshot(self, path: str, optimizer_state: bool, copy: bool = False) -> None:
        if not self._ranks.rank:
            with embertier.open(self._root, ram="1MiB", readonly=True, at=self._engine.at) as whole:
                whole.snapshot(path, optimizer_state=optimizer_state, copy=copy)

    def refresh(self, alone: bool) -> int:
        """Move only when all can move to one version. With `alone`, copies need not agree."""
        engine, ranks = self._engine, self._ranks

        def look() -> list[Any]:
            if not engine.folder.path.exists():
                raise StateError(f"{self._root} has been sharded anew or joined; open it again")
            engine.folder.reload()
            return [alone and engine.folder.manifest.store, engine.newest().number]

        def move() -> bool:
            try:
                with engine.catalog.writing:
                    engine.follow()
            except CorruptionError:
                if not engine.folder.reload():
                    raise
                return False  # compaction has replaced a file meanwhile
            self._local._indexes.tidy()
            return True

        def versions(found: list[Any]) -> bool:
            return len(set(map(tuple, found))) == len({store for store, _ in found})

        def in_view() -> list[Any]:
            return [alone and engine.catalog.store_id, engine.catalog.version.number]

        try:
            for _ in range(0 if engine.folder.writable else _REFRESH_TRIES):
                if (versions(ranks.agreed(look)) and all(ranks.agreed(move))) or versions(
                    ranks.gather(in_view())
                ):
                    break
        finally:
            self.is_split = not versions(ranks.gather(in_view()))
        self.check_whole()
        return engine.catalog.version.number
