"""How asynchronous trainers keep their dense weights together."""

import numpy as np
import torch
from torch.nn import Module

from embertier.api.values import real_number
from embertier.distributed.messages import Mail
from embertier.distributed.store import ShardedStore
from embertier.errors import BadValueError
from embertier.nn.handles import is_handle
from embertier.store.options import whole_number


class ElasticAverage:
    """Elastic-averaging SGD (Zhang et al., 2015), in place of DDP for asynchronous trainers.

    All trainers make one for equal models. Call `step` after each optimizer step: `every` so many,
    the weights and their centre on the servers each move `share` of the way towards the other.

        average = ElasticAverage(store, model)
    """

    def __init__(
        self, store: ShardedStore, model: Module, every: int = 4, share: float | None = None
    ) -> None:
        if not (isinstance(store, ShardedStore) and store._backend.calls.is_asynchronous):
            raise BadValueError("elastic averaging needs a store opened with asynchronous=True")
        calls = self._calls = store._backend.calls
        self._every = whole_number(every, "every", 1, 2**62)
        self._share = 0.9 / calls.askers if share is None else real_number(share, "share", 1e-9, 1)
        self._weights = [weight for weight in model.parameters() if not is_handle(weight)]
        self._number, self._steps = next(store._backend.averages), 0
        self.settle()

    def step(self) -> None:
        """Call this after each step of the optimizer."""
        self._steps += 1
        if not self._steps % self._every:
            self._pull(self._share)

    def settle(self) -> None:
        """Wait for all trainers, and give them the centre's weights, as before a save or a test."""
        self._calls.gather()
        self._pull(0)
        self._calls.gather()

    @torch.no_grad()
    def _pull(self, share: float) -> None:
        calls = self._calls
        flat = torch.cat([weight.flatten().float().cpu() for weight in self._weights])
        parts = np.array_split(flat.numpy(), calls.ranks.size - calls.askers)
        mail = Mail([None] * calls.askers + [[self._number, share, part] for part in parts])
        got = torch.from_numpy(np.concatenate(calls.ask("pull", mail).given()))
        new = (flat - got if share else got).split([weight.numel() for weight in self._weights])
        for weight, values in zip(self._weights, new, strict=True):
            weight.copy_(values.view_as(weight))
