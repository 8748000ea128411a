"""The ranks that train one model. On a plain store, that is this process alone."""

import os
import socket
import zlib
from typing import Any

import numpy as np
import torch

from embertier.api.store import Store
from embertier.distributed import ShardedStore
from embertier.kernels.layout import Array


class Team:
    def __init__(self, store: Store) -> None:
        self.store = store if isinstance(store, ShardedStore) else None
        self.rank, self.size = (
            (self.store.rank, self.store._backend.calls.askers) if self.store else (0, 1)
        )
        self.is_asynchronous = bool(self.store and self.store._backend.calls.is_asynchronous)

    def part(self, count: int) -> slice:
        """This rank's share of so many things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def total(self, values: Any) -> Array:
        """The sums over all trainers, in float64."""
        sums = np.array(values, np.float64)
        if self.store and self.size > 1:
            with self.store._backend.ranks.guarded():
                torch.distributed.all_reduce(torch.from_numpy(sums), group=self.store.trainer_group)
        return sums

    def average(self, values: torch.Tensor) -> None:
        """Over all trainers, in place."""
        if self.size > 1:
            values.copy_(torch.from_numpy(self.total(values.numpy(force=True)) / self.size))

    def launch(self) -> int:
        """The same number for each of the restarts of one `torchrun`; or 0 with no ranks."""
        who = f"{socket.gethostname()} {os.getppid()} {os.environ.get('TORCHELASTIC_RUN_ID')}"
        return int(self.total(0 if self.rank else zlib.crc32(who.encode()))) if self.store else 0

    def has_restarted(self, saved: dict[str, Any]) -> bool:
        """Whether this very command made a checkpoint, before one of its ranks died."""
        return bool(self.store) and saved.get("launch") == self.launch()
