"""One rank's shard, and its side of the calls on a store, its tables and its indexes."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embertier.api import reads
from embertier.api.indexes import Columns
from embertier.api.local import LocalBackend
from embertier.api.store import Store
from embertier.distributed import wire
from embertier.distributed.calls import CLOSE, Handlers, for_all, for_each
from embertier.distributed.joint import jointly
from embertier.distributed.layout import Layout
from embertier.distributed.messages import Mail
from embertier.distributed.queries import unpacked
from embertier.distributed.ranks import Ranks
from embertier.distributed.shipping import Shipping
from embertier.errors import StateError
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import Array
from embertier.search.attributes import KEY
from embertier.store.files.manifest import EVERYWHERE, ColumnState
from embertier.store.tiers.column import TableInfo

_REFRESH_TRIES = 20


class LocalShard:
    """`writer_id` is the same on all ranks."""

    def __init__(self, local: LocalBackend, ranks: Ranks, layout: Layout, writer_id: str) -> None:
        self.local, self.status, self.ranks, self.layout = local, local.status, ranks, layout
        self._store, self._writer_id = Store(local), writer_id
        self._stamps, self._tables = count(int(writer_id[:15], 16)), count()
        self.shipping = Shipping(local, ranks)
        self._is_split = False  # whether ranks have different versions in view

    def home(self, table: str) -> int:
        return self.layout.home(self.status.committed(table))

    def counted(self, table: str) -> range:
        """The ranks whose rows add up to a table."""
        is_copied = self.layout.whole or self.home(table) == EVERYWHERE
        return range(self.ranks.size - 1 if is_copied else 0, self.ranks.size)

    def new_uid(self) -> str:
        return f"{next(self._tables):08x}"[::-1] + self._writer_id[8:]

    def wrote(self, tables: Iterable[str]) -> None:
        """Weights name their rows by a stamp, which must be the same on all ranks."""
        self.local.set_stamps({name: next(self._stamps) for name in tables})

    def handlers(self) -> Handlers:
        local, store = self.local, self._store
        return {
            "find": self._find_on_device
            if self.ranks.device.type == "cuda"
            else for_each(self._find),
            "ids": for_each(lambda name, keys: store[name].ids(keys)),
            "keys": for_each(local.rows.keys),
            "write": for_each(self._write),
            "prefetch": for_each(lambda name, keys: store[name].prefetch(keys).result()),
            "search": for_each(self._search),
            "index": self._change_index,
            "index stats": for_all(local.indexes.stats),
            "drop index": for_all(local.indexes.drop),
            "create": for_all(self._create),
            "commit": lambda mail: mail.reply(self._commit(*mail.given()[0])),
            "joint": for_all(lambda name, *given: self._jointly(getattr(local, name), *given)),
            "local": for_all(lambda name, *given: getattr(local, name)(*given)),
            "count": for_all(local.rows.count),
            "hashing": for_all(local.training.hashing),
            "refresh": for_all(self.refresh),
            "warm": for_all(lambda: local.warm(self._share)),
            "snapshot": for_all(self.shipping.snapshot),
            "send": for_all(self.shipping.send),
            "send commits": for_all(self.shipping.send_commits),
            "timeout": for_all(self.ranks.set_timeout),
            CLOSE: for_all(local.abandon),
        }

    def _share(self, state: ColumnState, keys: Array) -> Array | slice:
        """Those of the keys in this rank's folder that it answers for."""
        if not self.layout.whole or self.layout.home(state) == EVERYWHERE:
            return slice(None)
        return np.asarray(self.layout.by_hash(keys) == self.ranks.rank)

    def check_whole(self) -> None:
        if self._is_split:
            raise StateError("the ranks have different versions in view; refresh() again")

    def _find(self, *wanted: Any) -> list[Any]:
        self.check_whole()
        return [self._store[name].find(keys) for name, keys in wanted]

    def _find_on_device(self, mail: Mail) -> Mail:
        """One lookup of each table for all the ranks that ask. Its rows go back over NCCL."""
        self.check_whole()
        asked, answers = [wanted or () for wanted in mail.messages], {}
        for name in dict.fromkeys(name for wanted in asked for name, _ in wanted):
            parts = [keys for wanted in asked for table, keys in wanted if table == name]
            rows, found = self._store[name].find(*send(self.ranks.device, np.concatenate(parts)))
            sizes = list(map(len, parts))
            answers[name] = zip(rows.split(sizes), found.cpu().split(sizes), strict=True)
        by_rank = [[next(answers[name]) for name, _ in wanted] for wanted in asked]
        replies = [[[None, found.numpy()] for _, found in parts] for parts in by_rank]
        flat = [wire.encode(rows, "float32").flatten() for parts in by_rank for rows, _ in parts]
        sizes = [sum(rows.nbytes for rows, _ in parts) for parts in by_rank]
        return Mail(replies, torch.cat(flat), sizes) if flat else Mail(replies)

    def _write(self, name: str, keys: Any, rows: Array | None) -> None:
        if len(keys):
            self._store[name].delete(keys) if rows is None else self._store[name].upsert(keys, rows)

    def _search(self, table: str, *asked: Any) -> list[Array]:
        self.check_whole()
        answer = self.local.indexes.search(table, unpacked(*asked), self.status.device)
        keys, scores, counts = (reads.like(None, part) for part in answer.found)
        most = int(counts.max(initial=0))
        return [keys[:, :most], scores[:, :most], counts]

    def _change_index(self, mail: Mail) -> None:
        """Ranks may each give a part of the attributes or queries, or all the same ones.

        Every shard keeps all the attributes.
        """
        indexes, (table, act, options, _) = self.local.indexes, mail.agreed(0, 1, 2)
        streams = dict.fromkeys(message[3] for message in mail.given())
        parts = [pa.ipc.open_stream(stream).read_all() for stream in streams if stream]
        if act == "create":
            indexes.create(table, options[0], options[1], None, options[2])
        indexes.load(table)
        if act == "calibrate":
            queries = pa.concat_tables(parts)[KEY].to_numpy()
            indexes.calibrate(table, queries.reshape(-1, self.status.table(table).dim), *options)
        for part in parts if act != "calibrate" else ():
            values = {name: part[name] for name in part.column_names if name != KEY}
            indexes.set_attributes(table, Columns(part[KEY].to_numpy(), values))

    def _create(self, info: list[Any], kind: str | int | None, uid: str) -> None:
        """The last rank's choice counts: a trainer may know of optimizer state before a server."""
        names, table = self.status.names, TableInfo(*info)
        with self._all_writing():
            counts = zip(*self.ranks.gather([*map(self.local.rows.count, names)]), strict=True)
            states = zip(map(self.status.committed, names), counts, strict=True)
            others = [replace(state, count=sum(by_rank)) for state, by_rank in states]
            home = self.ranks.gather(self.layout.choose(table.name, kind, None, others))[-1]
            self.local.create_table(table)
            self.local.identify(table.name, uid, home)

    @contextmanager
    def _all_writing(self) -> Iterator[None]:
        self.ranks.agreed(self.status.check_writable)
        with self.local.writing():  # which keeps the compactor's manifests out
            yield

    def _jointly(self, change: Callable[..., Any], *given: Any) -> Any:
        with self._all_writing():
            return jointly(self.ranks, partial(change, *given), self.local.fail)

    def _commit(self, meta: str, files: list[Any], tag: str | None, stamps: dict[str, int]) -> Any:
        def commit(agree: Callable[[], None]) -> int:
            self.local.set_stamps(stamps)
            return self.local.commit(json.loads(meta), dict(files), tag, agree)

        version = self._jointly(commit)
        self.shipping.committed()
        return version

    def refresh(self, alone: bool) -> int:
        """Move only when all can move to one version. With `alone`, copies need not agree."""
        local, status, ranks = self.local, self.status, self.ranks

        def agree(versions: list[tuple[str, str]]) -> bool:
            found = {(alone and store, commit) for store, commit in versions}
            return len(found) == len({store for store, _ in found})

        def show_one() -> bool:
            return agree(ranks.gather([status.store_id, status.version.commit_id]))

        try:
            for _ in range(0 if status.is_writable else _REFRESH_TRIES):
                moved = agree(ranks.agreed(local.newest)) and all(ranks.agreed(local.follow))
                if moved or show_one():
                    break
        finally:
            self._is_split = not show_one()
        self.check_whole()
        return status.version.number
