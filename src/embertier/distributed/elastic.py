"""What asynchronous trainers also share: the centre of their dense weights, and a counter."""

import threading
from typing import TYPE_CHECKING

import numpy as np
import torch

from embertier.api.values import real_number
from embertier.distributed.calls import Handlers
from embertier.distributed.messages import Mail
from embertier.errors import BadValueError
from embertier.kernels.layout import Array
from embertier.nn.gradients import is_handle
from embertier.store.options import whole_number

if TYPE_CHECKING:
    from embertier.distributed.store import ShardedStore


class Centre:
    """A server's part of it."""

    def __init__(self) -> None:
        self._weights: dict[int, Array] = {}
        self._taken: dict[str, int] = {}
        self._lock = threading.Lock()

    def handlers(self) -> Handlers:
        return {"pull": self._pull, "take": self._take}

    def _pull(self, mail: Mail) -> Mail | None:
        if not (given := mail.messages[0]):
            return None
        number, share, weights = given
        with self._lock:
            centre = self._weights.setdefault(number, weights.copy())
            centre += (move := np.float32(share) * (weights - centre))
            return Mail([move if share else centre.copy()])

    def _take(self, mail: Mail) -> Mail | None:
        if not (given := mail.messages[0]):
            return None
        name, least, most = given
        with self._lock:
            number = max(self._taken.get(name, 0), least)
            self._taken = {name: min(number + 1, most)}
        return Mail([number])


class ElasticAverage:
    """Elastic-averaging SGD (Zhang et al., 2015), in place of DDP for asynchronous trainers.

    All trainers make one for equal models. Call `step` after each optimizer step: `every` so many,
    the weights and their centre on the servers each move `share` of the way towards the other.

        average = ElasticAverage(store, model)
    """

    def __init__(
        self,
        store: "ShardedStore",
        model: torch.nn.Module,
        every: int = 4,
        share: float | None = None,
    ) -> None:
        if not (hasattr(store, "_calls") and store._calls.is_asynchronous):
            raise BadValueError("elastic averaging needs a store opened with asynchronous=True")
        self._store, self._every = store, whole_number(every, "every", 1, 2**62)
        self._share = (
            0.9 / store._calls.askers if share is None else real_number(share, "share", 1e-9, 1)
        )
        self._weights = [own for own in model.parameters() if not is_handle(own)]
        self._number, self._steps = next(store._averages), 0
        self.settle()

    def step(self) -> None:
        self._steps += 1
        if not self._steps % self._every:
            self._pull(self._share)

    def settle(self) -> None:
        """Wait for all trainers, and give them the centre's weights, as before a save or a test."""
        self._store._calls.tell("gather")
        self._pull(0)
        self._store._calls.tell("gather")

    @torch.no_grad()
    def _pull(self, share: float) -> None:
        calls = self._store._calls
        flat = torch.cat([own.flatten().float().cpu() for own in self._weights])
        parts = np.array_split(flat.numpy(), calls.ranks.size - calls.askers)
        mail = Mail([None] * calls.askers + [[self._number, share, own] for own in parts])
        got = torch.from_numpy(np.concatenate(calls.ask("pull", mail).given()))
        new = (flat - got if share else got).split([own.numel() for own in self._weights])
        for own, values in zip(self._weights, new, strict=True):
            own.copy_(values.view_as(own))
