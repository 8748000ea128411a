"""The backend of a sharded store: a local one on each rank, and the calls that join them."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from embertier.api.values import Files, Meta
from embertier.distributed.calls import CLOSE, Calls, Handlers
from embertier.distributed.centre import Centre
from embertier.distributed.indexes import ShardedIndexes
from embertier.distributed.messages import total
from embertier.distributed.ranges import Ranges
from embertier.distributed.rows import ShardedRows
from embertier.distributed.shard import LocalShard
from embertier.distributed.shard_training import ShardTraining
from embertier.distributed.training import ShardedTraining
from embertier.errors import StateError
from embertier.store.bucket.transfers import Progress
from embertier.store.files.manifest import Version
from embertier.store.options import SnapshotOptions
from embertier.store.system.signals import uninterrupted
from embertier.store.tiers.column import TableInfo, TableStats


class ShardedBackend:
    """`held` has what closing must release."""

    is_sharded = True

    def __init__(
        self, shard: LocalShard, ranges: dict[str, Ranges], wire: str, asynchronous: bool
    ) -> None:
        self._local, self.shard, self.layout = shard.local, shard, shard.layout
        self.status, self.records, self.ranks = shard.status, shard.local.records, shard.ranks
        self.held, self.averages, centre = ExitStack(), count(), Centre()
        self.copies_may_differ = False  # as those that Kafka keeps on each host do

        def training() -> Handlers:
            return {**ShardTraining(shard.local).handlers(), **centre.handlers()}

        handlers, direct = {**shard.handlers(), **training()}, training if asynchronous else None
        self.calls = Calls(self.ranks, self.layout.servers, handlers, direct)
        self.training = ShardedTraining(shard, self.calls, wire)
        self.rows = ShardedRows(shard, self.calls, self.training)
        self.indexes = ShardedIndexes(shard, self.calls, self.rows, ranges)
        backend = "cpu:gloo,cuda:nccl" if self.ranks.device.type == "cuda" else "gloo"
        self.trainer_group = self.ranks.group(backend, self.calls.askers)
        if asynchronous:
            self.ranks.allow_direct()
        with suppress(StateError):  # reads will say so
            shard.refresh(False)

    def all(self, verb: str, *arguments: Any) -> list[Any]:
        """Each shard's answer."""
        self.status.check_open()
        return self.calls.tell(verb, list(arguments))

    def checking(self) -> AbstractContextManager[object]:
        return self.calls.sharing_refusals()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with uninterrupted(), self.calls.turn, self.checking():
            self.status.check_open()
            self.status.check_writable()
            yield

    def create_table(self, info: TableInfo, sharding: str | int | None = None) -> None:
        kind = sharding if isinstance(sharding, str | None) else int(sharding)
        self.all("create", info, kind, self.shard.new_uid())

    def drop_table(self, table: str) -> None:
        self.all("local", "drop_table", table)

    def commit(self, meta: Meta, files: Files, tag: str | None) -> int:
        """The first rank's `meta` and files count."""
        stamps = {name: self.status.state(name).stamp for name in self.status.names}
        given = () if self.ranks.rank else (json.dumps(meta), list(files.items()), tag, stamps)
        return int(self.all("commit", *given)[0])

    def rollback(self) -> None:
        self.all("local", "rollback")

    def refresh(self) -> int:
        return int(self.all("refresh", self.copies_may_differ)[self.ranks.rank])

    def refresh_if(self, accept: Callable[[Version], bool]) -> bool:
        """Ranks agree on a version only by moving to it, so a refusal comes too late."""
        self.refresh()
        if not accept(self.status.version):
            raise StateError("the newest commit has rows that were trained on after its checkpoint")
        return True

    def set_tag(self, name: str, keep: bool) -> None:
        self.all("joint", "set_tag", name, keep)

    def restore(self, name: str) -> int:
        return int(self.all("joint", "restore", name)[0])

    def snapshot(self, path: Path, options: SnapshotOptions) -> None:
        """To one plain store. The first rank makes it, and must see all shards in its folder."""
        self.all("snapshot", str(path), options)

    def send(self, url: str, options: SnapshotOptions, progress: Progress) -> int:
        """Each rank sends its own shard's files, and tells its own progress."""
        self.shard.shipping.progress = progress
        return sum(self.all("send", url, options))

    def send_commits(self, url: str, options: SnapshotOptions) -> None:
        self.all("send commits", url, options)

    def stop_sending(self, finish: bool) -> None:
        self._local.stop_sending(finish)

    def compact(self) -> None:
        self.all("local", "compact")

    def verify(self) -> None:
        self.all("local", "verify")

    def warm(self) -> None:
        self.all("warm")

    def stats(self) -> dict[str, TableStats]:
        """The sums over all shards."""
        stats: dict[str, TableStats] = total(parts := self.all("local", "stats"))
        for name, table in stats.items():
            table["rows"] = sum(parts[rank][name]["rows"] for rank in self.shard.counted(name))
        return stats

    def has_pending(self) -> bool:
        """On any rank, since an asynchronous trainer may have taken no batch."""
        return self.status.is_writable and any(self.calls.gather(self.status.is_pending))

    def close(self, discard: bool) -> None:
        with self.calls.turn:
            can_commit = False
            with suppress(StateError):  # a rank is lost
                is_pending = not discard and self.has_pending()
                can_commit = is_pending and not any(self.calls.gather(self._local.has_failed))
            if can_commit:
                raise StateError("there are pending writes; commit() or rollback() before close()")
            with self.held:
                if self.status.is_open and not self.ranks.lost:
                    self.all(CLOSE)

    def abandon(self) -> None:
        with self.calls.turn:
            self.held.close()
