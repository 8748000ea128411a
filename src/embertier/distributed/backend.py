"""The backend of a sharded store: a local one on each rank, and the calls that join them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from embertier.api.local import LocalBackend
from embertier.distributed.calls import CLOSE, Calls, Handlers
from embertier.distributed.centre import Centre
from embertier.distributed.indexes import ShardedIndexes
from embertier.distributed.layout import Layout
from embertier.distributed.ranges import Shares
from embertier.distributed.ranks import Ranks
from embertier.distributed.rows import ShardedRows
from embertier.distributed.shard import ShardCalls
from embertier.distributed.shard_search import ShardSearch
from embertier.distributed.shard_training import ShardTraining
from embertier.distributed.training import ShardedTraining
from embertier.errors import StateError
from embertier.store.tiers.column import TableInfo, TableStats


class Mode(NamedTuple):
    """How the ranks train."""

    wire: str
    servers: int
    asynchronous: bool


def _total(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: _total([part[name] for part in parts]) for name in parts[0]}
    return sum(parts)


class ShardedBackend:
    """`writer_id` is the same on all ranks, and `held` has what closing must release."""

    is_sharded = True

    def __init__(
        self, local: LocalBackend, ranks: Ranks, shares: Shares, mode: Mode, writer_id: str
    ) -> None:
        self._local, self.status, self.records = local, local.status, local.records
        self.ranks, self.held, self._writer_id = ranks, ExitStack(), writer_id
        self.layout: Layout = shares.layout
        self.copies_may_differ = False  # as those that Kafka keeps on each host do
        self._stamps, self._tables, self.averages = count(int(writer_id[:15], 16)), count(), count()
        shard, centre = ShardCalls(local, ranks, self.layout), Centre()

        def direct() -> Handlers:
            return {**ShardTraining(local).handlers(), **centre.handlers()}

        handlers = {**shard.handlers(), **ShardSearch(local, shard).handlers(), **direct()}
        calls = self.calls = Calls(
            ranks, mode.servers, handlers, direct if mode.asynchronous else None
        )
        self.training = ShardedTraining(local, calls, self.layout, mode.wire, self._wrote)
        self.rows = ShardedRows(local, calls, shard, self.training, self._wrote)
        self.indexes = ShardedIndexes(local, calls, self.rows, shares)
        backend = "cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "gloo"
        self.trainer_group = ranks.group(backend, calls.askers)
        if mode.asynchronous:
            ranks.allow_direct()
        with suppress(StateError):  # reads will say so
            shard.refresh(False)

    def all(self, verb: str, *arguments: Any) -> list[Any]:
        """Each shard's answer."""
        self.status.check_open()
        return self.calls.tell(verb, list(arguments))

    def _any(self, is_so: bool) -> bool:
        return any(self.calls.gather(is_so))

    def _wrote(self, names: Iterable[str]) -> None:
        """Weights name their rows by a stamp, which must be the same on all ranks."""
        self._local.set_stamps({name: next(self._stamps) for name in names})

    def checking(self) -> AbstractContextManager[object]:
        return self.calls.sharing_refusals()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self.calls.turn, self.checking():
            yield

    def create_table(self, info: TableInfo, sharding: str | int | None = None) -> None:
        self.status.check_writable()
        uid = f"{next(self._tables):08x}"[::-1] + self._writer_id[8:]
        self.all(
            "create", info, sharding if isinstance(sharding, str | None) else int(sharding), uid
        )

    def drop_table(self, table: str) -> None:
        self.all("local", "drop_table", self.status.table(table).name)

    def commit(
        self, meta: dict[str, Any] | None, files: Mapping[str, bytes | None], tag: str | None
    ) -> int:
        """The first rank's `meta` and files count."""
        stamps = {name: self.status.state(name).stamp for name in self.status.names}
        given = () if self.ranks.rank else (json.dumps(meta), list(files.items()), tag, stamps)
        return int(self.all("commit", *given)[0])

    def rollback(self) -> None:
        self.all("local", "rollback")

    def refresh(self) -> int:
        return int(self.all("refresh", self.copies_may_differ)[self.ranks.rank])

    def set_tag(self, name: str, keep: bool) -> None:
        self.all("joint", "set_tag", name, keep)

    def restore(self, name: str) -> int:
        return int(self.all("joint", "restore", name)[0])

    def snapshot(self, path: Path, optimizer_state: bool, copy: bool) -> None:
        """To one plain store. The first rank makes it, and must see all shards in its folder."""
        self.all("snapshot", str(path), optimizer_state, copy)

    def compact(self) -> None:
        self.all("local", "compact")

    def verify(self) -> None:
        self.all("local", "verify")

    def warm(self) -> None:
        self.all("warm")

    def stats(self) -> dict[str, TableStats]:
        """The sums over all shards."""
        stats: dict[str, TableStats] = _total(parts := self.all("local", "stats"))
        for name, table in stats.items():
            counted = self.layout.counted(self.status.state(name))
            table["rows"] = sum(parts[rank][name]["rows"] for rank in counted)
        return stats

    def has_pending(self) -> bool:
        """On any rank, since an asynchronous trainer may have taken no batch."""
        return self.status.is_writable and self._any(self.status.is_pending)

    def close(self, discard: bool) -> None:
        with self.calls.turn:
            can_commit = False
            with suppress(StateError):  # a rank is lost
                is_pending = not discard and self.has_pending()
                can_commit = is_pending and not self._any(self._local.has_failed)
            if can_commit:
                raise StateError("there are pending writes; commit() or rollback() before close()")
            with self.held:
                if self.status.is_open and not self.ranks.lost:
                    self.all(CLOSE)

    def abandon(self) -> None:
        with self.calls.turn:
            self.held.close()
