"""The public ShardedStore."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from embertier.api import reads, values
from embertier.api.store import Store, warn_of_loss
from embertier.distributed import table
from embertier.distributed.calls import CLOSE, Calls, collective
from embertier.distributed.elastic import Centre
from embertier.distributed.index import Searcher, ShardedIndex
from embertier.distributed.layout import Layout
from embertier.distributed.ranks import Ranks
from embertier.distributed.shard import ShardCalls
from embertier.distributed.shard_training import ShardTraining
from embertier.distributed.table import ShardedTable
from embertier.distributed.training import ShardedTraining
from embertier.errors import BadTypeError, StateError
from embertier.store.files.manifest import BY_ROW, EVERYWHERE, random_name


class ShardedStore(Store):
    """A `Store` over all ranks. Get one from `embertier.distributed.open`.

    Whatever reads or writes rows, or changes the store, is called by all ranks in the same order,
    except those that `follow`. Properties, `read_file` and `store[name]` need no other rank.
    """

    def __init__(
        self,
        root: Path,
        local: Store,
        ranks: Ranks,
        layout: Layout,
        training: tuple[str, int, bool],
        shard_by: Mapping[str, str],
    ) -> None:
        self._root, self._ranks, self._layout, self._held = root, ranks, layout, ExitStack()
        self._local = local
        self._engine, self._catalog, self._indexes = local._engine, local._catalog, local._indexes
        wire, servers, asynchronous = training
        self._holder, centre = ShardCalls(root, local, ranks, layout), Centre()
        self._searcher = Searcher(local, ranks, layout, self._holder, shard_by)

        def own_handlers() -> Any:
            return {**ShardTraining(self._engine).handlers(), **centre.handlers()}

        handlers = {**self._holder.handlers(), **self._searcher.handlers(), **own_handlers()}
        self._calls = Calls(ranks, servers, handlers, own_handlers if asynchronous else None)
        self._engine.peers = ShardedTraining(self._engine, self._calls, layout, wire, self._wrote)
        backend = "cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "gloo"
        self._trainers = ranks.group(backend, self._calls.askers)
        if asynchronous:
            ranks.allow_direct()
        self._catalog.writer_id = ranks.gather(random_name())[0]
        self._stamps, self._averages = count(int(self._catalog.writer_id[:15], 16)), count()
        self._tables = count()
        self._copies_may_differ = False  # as those that Kafka keeps on each host do
        with suppress(StateError):  # reads will say so
            self._holder.refresh(False)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        """After an exception this waits for no other rank. Those then get an error."""
        with self._held, self._calls.turn:
            if kind is None and not self._catalog.unusable:
                if self._is_pending():
                    self.commit()
                self._close()
            elif kind is SystemExit:
                warn_of_loss(self._engine, "was left by sys.exit()")

    def _is_pending(self) -> bool:
        """On any rank, since an asynchronous trainer may have taken no batch."""
        return self._engine.folder.writable and self._any(self._catalog.pending)

    def _any(self, own: bool) -> bool:
        return any(self._calls.tell("gather", own)[0])

    def close(self) -> None:
        with self._calls.turn:
            can_commit = False
            with suppress(StateError):  # it is closed, or a rank is lost
                self._catalog.check_usable()
                has_failed = bool(self._engine.folder.failure)
                can_commit = self._is_pending() and not self._any(has_failed)
            if can_commit:
                raise StateError("there are pending writes; commit() or rollback() before close()")
            self._close()

    def _close(self) -> None:
        with self._held:
            if not (self._catalog.unusable or self._ranks.lost):
                self._all(CLOSE)
        self._indexes.tidy()

    @property
    def path(self) -> Path:
        return self._root

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def ranks(self) -> int:
        """Their number, servers included."""
        return self._ranks.size

    @property
    def is_server(self) -> bool:
        return self.rank >= self._calls.askers

    @property
    def trainer_group(self) -> Any:
        """A process group of the ranks that are no servers, for `DistributedDataParallel`."""
        return self._trainers

    @property
    def sharding(self) -> dict[str, str | int]:
        """For each table "row", "replicated" or its rank."""
        homes = {name: self[name]._home for name in self}
        return {
            n: {BY_ROW: "row", EVERYWHERE: "replicated"}.get(own, own) for n, own in homes.items()
        }

    def follow(self) -> None:
        """Hold this rank's shard for the others until they close the store, here too."""
        with self._held:
            self._calls.follow()

    def traffic(self) -> dict[str, int]:
        """The bytes that this rank has sent `within_host` and `between_hosts`, without DDP's."""
        sent = self._ranks.sent_bytes * (np.arange(self.ranks) != self.rank)
        near = self._ranks.on_this_host
        return {"within_host": int(sent[near].sum()), "between_hosts": int(sent[~near].sum())}

    def _all(self, verb: str, *arguments: Any) -> list[Any]:
        self._catalog.check_usable()
        return self._calls.tell(verb, list(arguments))

    def _wrote(self, names: Iterable[str]) -> None:
        """Weights name their rows by a stamp, which must be the same on all ranks."""
        for name in names:
            self._catalog.table(name).rows.stamp, self._catalog.pending = next(self._stamps), True

    def __getitem__(self, name: str) -> ShardedTable:
        return ShardedTable(self, self._engine, self._catalog.table(name).name)

    @collective
    def create_table(
        self,
        name: str,
        dim: int,
        dtype: str = "float32",
        default: float = 0.0,
        *,
        key_type: str = "int",
        exist_ok: bool = False,
        sharding: str | int | None = None,
    ) -> ShardedTable:
        """`sharding` is as in `open`. It does not move a table that exists."""
        values.check_name(name, "table")
        self._layout.check(sharding)
        form = values.as_form(dim, dtype, default, key_type)
        if name not in self:
            self._engine.folder.check_writable()
            uid = f"{next(self._tables):08x}"[::-1] + self._catalog.writer_id[8:]
            self._all(
                "create",
                name,
                form,
                sharding if isinstance(sharding, str | None) else int(sharding),
                uid,
            )
            return self[name]
        super().create_table(name, dim, dtype, default, key_type=key_type, exist_ok=exist_ok)
        return self[name]

    def drop_table(self, name: str) -> None:
        self._all("local", "drop_table", self[name].name)

    def create_index(
        self, name: str, metric: str = "dot", attributes: Any = None, *, exist_ok: bool = False
    ) -> ShardedIndex:
        index = ShardedIndex(self[name])
        index._create(metric, attributes, exist_ok)
        return index

    def index(self, name: str) -> ShardedIndex:
        (index := ShardedIndex(self[name])).stats()
        return index

    def drop_index(self, name: str) -> None:
        self._all("local", "drop_index", self[name].name)

    @collective
    def lookup(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(keys, Mapping):
            raise BadTypeError("Store.lookup takes {table: keys}; or use store[table].lookup(keys)")
        return {
            name: reads.like(keys[name], own[0]) for name, own in table.find(self, keys).items()
        }

    commit = collective(Store.commit)

    def _commit(
        self, meta: dict[str, Any] | None, files: Mapping[str, Any], tag: str | None
    ) -> int:
        """The first rank's `meta` and files count."""
        stamps = {name: own.rows.stamp for name, own in self._catalog.tables.items()}
        given = (json.dumps(meta), list(files.items()), tag, stamps) if not self.rank else ()
        return int(self._all("commit", *given)[0])

    def _hashing_counts(self, name: str) -> dict[str, int]:
        parts = self._all("local", "_hashing_counts", name)
        parts = [parts[rank] for rank in self._layout.counted(self[name]._home)]
        return {role: sum(part[role] for part in parts) for role in parts[0]}

    def rollback(self) -> None:
        self._all("local", "rollback")

    def refresh(self) -> int:
        return int(self._all("refresh", self._copies_may_differ)[self.rank])

    @collective
    def tag(self, name: str) -> None:
        values.check_name(name, "tag")
        self._all("joint", "tag", name)

    def untag(self, name: str) -> None:
        self._all("joint", "untag", name)

    def restore(self, name: str) -> int:
        version = int(self._all("joint", "restore", name)[0])
        self._indexes.tidy()
        return version

    @collective
    def snapshot(self, path: Any, *, optimizer_state: bool = True, copy: bool = False) -> None:
        """To one plain store. The first rank makes it, and must see all shards in its folder."""
        self._all("snapshot", str(values.as_path(path)), bool(optimizer_state), *[True][:copy])

    def compact(self) -> None:
        self._all("local", "compact")

    def verify(self) -> None:
        self._all("local", "verify")

    def warm(self) -> None:
        self._all("warm")

    def stats(self) -> dict[str, dict[str, Any]]:
        """The sums over all shards."""

        def total(parts: list[Any]) -> Any:
            if isinstance(parts[0], dict):
                return {name: total([own[name] for own in parts]) for name in parts[0]}
            return sum(parts)

        stats = total(parts := self._all("local", "stats"))
        for name, own in stats.items():
            own["rows"] = sum(
                parts[r][name]["rows"] for r in self._layout.counted(self[name]._home)
            )
        return dict(stats)
