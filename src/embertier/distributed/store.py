"""The public ShardedStore."""

from functools import partial
from typing import Any

import numpy as np

from embertier.api import values
from embertier.api.store import Store
from embertier.api.table import Table
from embertier.distributed.backend import ShardedBackend
from embertier.store.files.manifest import BY_ROW, EVERYWHERE


class ShardedStore(Store):
    """A `Store` over all ranks. Get one from `embertier.distributed.open`.

    Whatever reads or writes rows, or changes the store, is called by all ranks in the same order,
    except those that `follow`. Properties, `read_file` and `store[name]` need no other rank.
    """

    _backend: ShardedBackend

    @property
    def rank(self) -> int:
        """This process's number among the ranks, from 0."""
        return self._backend.ranks.rank

    @property
    def ranks(self) -> int:
        """Their number, servers included."""
        return self._backend.ranks.size

    @property
    def is_server(self) -> bool:
        """Whether this rank only holds rows, and so should call `follow`."""
        return self.rank >= self._backend.calls.askers

    @property
    def trainer_group(self) -> Any:
        """A process group of the ranks that are no servers, for `DistributedDataParallel`."""
        return self._backend.trainer_group

    @property
    def sharding(self) -> dict[str, str | int]:
        """For each table "row", "replicated" or its rank."""
        homes = {name: self._backend.shard.home(name) for name in self}
        kinds = {BY_ROW: "row", EVERYWHERE: "replicated"}
        return {name: kinds.get(home, home) for name, home in homes.items()}

    def follow(self) -> None:
        """Hold this rank's shard for the others until they close the store, here too."""
        with self._backend.held:
            self._backend.calls.follow()

    def traffic(self) -> dict[str, int]:
        """The bytes that this rank has sent `within_host` and `between_hosts`, without DDP's."""
        sent = self._backend.ranks.sent_bytes * (np.arange(self.ranks) != self.rank)
        near = self._backend.ranks.on_this_host
        return {"within_host": int(sent[near].sum()), "between_hosts": int(sent[~near].sum())}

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
    ) -> Table:
        """`sharding` is as in `open`. It does not move a table that exists."""
        with self._backend.checking():
            info = values.as_table(name, dim, dtype, default, key_type)
            self._backend.layout.check(sharding)
            create = partial(self._backend.create_table, sharding=sharding)
            return self._add_table(info, exist_ok, create)
