"""Where autograd meets the store: pooled rows out, and their gradients back to the handles."""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch

from embertier.errors import BadValueError, StateError
from embertier.nn.device_bags import DeviceBags
from embertier.nn.gradients import accumulate, reclaim, rows_of, target_of
from embertier.nn.handles import link_of
from embertier.train.bags import Bags
from embertier.train.passes import Call, Pass
from embertier.train.pooling import Group


class _Handles:
    """Of some tables of one store."""

    def __init__(self, handles: list[torch.nn.Parameter]) -> None:
        links = list(map(link_of, handles))
        self.backend, self.handles = links[0].table._backend, handles
        self._tables = [(link.table.name, link.vocabulary) for link in links]

    def _intent(self, training: bool, local: bool) -> tuple[list[bool], bool]:
        """Which tables want gradients, and whether those get rows for unknown keys."""
        for handle in self.handles:
            reclaim(handle)
        learning = [torch.is_grad_enabled() and handle.requires_grad for handle in self.handles]
        if makes_rows := training and any(learning):
            self._check_trainable(local or self.backend.is_sharded)
        return learning, makes_rows

    def _check_trainable(self, may_have_ranks: bool) -> None:
        if (status := self.backend.status).is_open and not status.is_writable:
            raise StateError(
                f"{status.path} {status.read_only_because}, and a layer in train() mode makes "
                "rows; call eval(), or use torch.no_grad()"
            )
        ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        if ranks and torch.distributed.get_world_size() > 1 and not may_have_ranks:
            raise BadValueError(
                f"each rank would train its own copy of table {self._tables[0][0]!r}, and "
                "they would drift apart; use embertier.distributed.open, or give the layer "
                "local=True"
            )


class Pooler(_Handles):
    """A group of a layer's tables that are alike."""

    def __init__(self, handles: list[torch.nn.Parameter], features: list[int], mean: bool) -> None:
        super().__init__(handles)
        form = self.backend.status.table(self._tables[0][0]).form
        self.group = Group(self._tables, form, features, mean)

    def call(self, bags: Bags, training: bool, local: bool) -> Call:
        return Call(self.group, bags, *self._intent(training, local))


class DevicePooler(_Handles):
    """All of a layer's tables, on their GPU. Table i pools the next `features[i]` features."""

    def __init__(
        self, handles: list[torch.nn.Parameter], features: list[int], means: list[bool]
    ) -> None:
        from embertier.train.device_pass import DeviceGroup

        super().__init__(handles)
        forms = [self.backend.status.table(name).form for name, _ in self._tables]
        parts = list(starmap(range, pairwise(np.cumsum([0, *features]).tolist())))
        self._group = DeviceGroup(self._tables, forms, means, parts)
        self.device = self.backend.status.device

    @staticmethod
    def suits(handles: list[torch.nn.Parameter]) -> bool:
        """The host counts the ids of a table with `hash_rows`, so it must see them all."""
        links = list(map(link_of, handles))
        devices = {link.table._backend.rows.device(link.table.name) for link in links}
        if len({link.table._backend for link in links}) > 1 or len(devices) > 1:
            return False
        is_hashed = any(link.vocabulary.hash_rows for link in links)
        return not is_hashed and getattr(devices.pop(), "type", None) == "cuda"

    def pool(
        self, bags: DeviceBags, chosen: list[int], padding: int | None, training: bool, local: bool
    ) -> torch.Tensor:
        """Float32 [batch, the sum of the dims]. `chosen` has the feature of each output."""
        from embertier.store.tiers.gpu.passes import Input

        run = self.backend.training.begin_on_device(self._group, *self._intent(training, local))
        keys, offsets, weights = (None if part is None else part.contiguous() for part in bags[:3])
        sizes = bags.features[chosen], bags.size, bags.room(chosen), padding
        given = Input(keys, keys if offsets is None else offsets, weights, *sizes)  # type: ignore[arg-type]
        pooled: torch.Tensor = _PoolOnDevice.apply(run, given, *self.handles)  # type: ignore[no-untyped-call]
        return pooled


class _PoolOnDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, given: Any, *handles: torch.nn.Parameter) -> Any:
        ctx.run, ctx.handles = run, handles
        return run.forward(given)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        for table, rows in ctx.run.backward(gradient.detach()).items():
            accumulate(ctx.handles[table], rows)
        return (None,) * (2 + len(ctx.handles))


def pool(poolers: Sequence[Pooler], calls: Sequence[Call]) -> list[torch.Tensor]:
    """For each call of one store, float32 [batch, features, dim] on its bags' device."""
    run = poolers[0].backend.training.begin(calls)
    handles = [handle for pooler in poolers for handle in pooler.handles]
    pooled = _Pool.apply(run, poolers, *(work.weights for work in run.works), *handles)  # type: ignore[no-untyped-call]
    return [bags.to(call.bags.device) for bags, call in zip(pooled, calls, strict=True)]


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Pass, poolers: Sequence[Pooler], *tensors: Any) -> Any:
        ctx.run, ctx.poolers, size = run, poolers, len(poolers)
        pooled = run.forward(keep_rows := ctx.needs_input_grad[2 : 2 + size])
        kept = [part.rows if keep else None for part, keep in zip(pooled, keep_rows, strict=True)]
        ctx.save_for_backward(*kept, *tensors[:size])  # so that a change to weights is noticed
        return tuple(part.bags for part in pooled)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        run, poolers, kept = ctx.run, ctx.poolers, ctx.saved_tensors
        gradients, begun = [gradient.detach().contiguous() for gradient in given], []
        handles = [handle for pooler in poolers for handle in pooler.handles]
        if poolers[0].backend.training.has_servers:
            begun = [link_of(h).table.name for h in handles if rows_of(target_of(h))]
        for call, table, rows in run.backward(gradients, begun):
            accumulate(poolers[call].handles[table], rows)
        of_weights = [
            None if rows is None else work.of_weights(gradient, rows)
            for work, gradient, rows in zip(run.works, gradients, kept, strict=False)
        ]
        return None, None, *of_weights, *[None] * len(handles)
