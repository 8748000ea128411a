"""One fused forward and backward pass over tables of one form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from embertier.errors import BadValueError, StateError
from embertier.kernels.cpu import bags as on_cpu
from embertier.kernels.layout import FLOAT32, Array
from embertier.nn.bags import Bags
from embertier.nn.gradients import accumulate, link_of, reclaim
from embertier.store.engine import Engine
from embertier.store.files.segment import row_addresses
from embertier.train.batch import Batch
from embertier.train.buffers import Recycled
from embertier.train.gradients import RowGradients, Terms
from embertier.train.vocabulary import Vocabulary

_GRAIN_KEYS = 8192
_NO_WEIGHTS = np.empty(0, np.float32)


class Group:
    """Tables of one store, form, default, tier and mode.

    Table i pools the next `features[i]` features.
    """

    def __init__(
        self, engine: Engine, tables: list[tuple[str, Vocabulary]], features: Any, mean: bool
    ) -> None:
        self.engine, self.tables, self.mean = engine, tables, mean
        self.form = engine.catalog.table(tables[0][0]).rows.form
        self.outputs, self.sums = Recycled(), Recycled()
        self.feature_bounds = np.cumsum([0, *features])
        self.handles: Sequence[torch.nn.Parameter] = ()

    @classmethod
    def of(cls, handles: Sequence[torch.nn.Parameter], features: Sequence[int], mean: bool) -> Self:
        links = list(map(link_of, handles))
        tables = [(link.table.name, link.vocabulary) for link in links]
        group = cls(links[0].table._engine, tables, features, mean)
        group.handles = handles
        return group

    def learning(self, training: bool, local: bool) -> tuple[list[bool], bool]:
        """Which tables want gradients now, and whether unknown keys get rows."""
        for handle in self.handles:
            reclaim(handle)
        learning = [torch.is_grad_enabled() and handle.requires_grad for handle in self.handles]
        if training := training and any(learning):
            self._check_trainable(local or bool(self.engine.peers))
        return learning, training

    def batch(self, bags: Bags, learning: list[bool], training: bool) -> Batch:
        bounds = bags.offsets[self.feature_bounds * bags.size]
        batch = Batch(self.engine, self.tables, self.form, bags.ids, bounds)
        if training:
            batch.train(learning, None if bags.texts is None else bags.spelling)
        return batch

    def work(self, bags: Bags, batch: Any) -> "Work":
        return (_OnGpu if bags.device.type == "cuda" else _OnCpu)(self, bags, batch)

    def __call__(self, bags: Bags, training: bool, local: bool) -> torch.Tensor:
        """Float32 [batch, features, dim], on the bags' device."""
        learning, training = self.learning(training, local)
        work = self.work(bags, self.batch(bags, learning, training))
        weights = None if bags.weights is None else bags.weights.to(work.device).contiguous()
        pooled: torch.Tensor = _Pool.apply(work, learning, weights, *self.handles)  # type: ignore[no-untyped-call]
        return pooled.to(bags.device)

    def _check_trainable(self, local: bool) -> None:
        if not self.engine.folder.writable and not self.engine.catalog.unusable:
            raise StateError(
                f"{self.engine.folder.path} {self.engine.folder.read_only_because}, and a layer in "
                "train() mode makes rows; call eval(), or use torch.no_grad()"
            )
        ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        if ranks and torch.distributed.get_world_size() > 1 and not local:
            raise BadValueError(
                f"each rank would train its own copy of table {self.tables[0][0]!r}, and they "
                "would drift apart; use embertier.distributed.open, or give the layer local=True"
            )


class Work(ABC):
    """One call of a group, from its forward pass to its backward pass."""

    def __init__(self, group: Group, bags: Bags, batch: Batch) -> None:
        self.group, self.batch = group, batch
        self.offsets, self.inverse = bags.offsets, self.batch.distinct.inverse
        self.shape = bags.size, int(group.feature_bounds[-1]), group.form[1]
        self.device = bags.device if bags.device.type == "cuda" else torch.device("cpu")

    def put(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values).to(self.device, non_blocking=self.device.type == "cuda")

    @abstractmethod
    def pool(self, weights: torch.Tensor | None, keep_rows: bool) -> tuple[torch.Tensor, Any]:
        """The pooled rows, and if asked for, the rows themselves."""

    @abstractmethod
    def summed(self, gradients: torch.Tensor, weights: torch.Tensor | None) -> Any:
        """The gradient of each distinct key, from those of the pooled rows."""

    def spread(self, gradients: torch.Tensor, weights: torch.Tensor | None) -> list[RowGradients]:
        """Each table's gradients, for the keys that have a row."""
        sums = self._sums(gradients, weights)
        found = self.batch.found
        keys = self.batch.distinct.keys
        parts = [(RowGradients(keys[own], sums(own)), own) for own in self.batch.shares]
        return [part if found is None else part.only(found[own]) for part, own in parts]

    def _sums(
        self, gradients: torch.Tensor, weights: torch.Tensor | None
    ) -> Callable[[slice], Any]:
        return self.summed(gradients, weights).__getitem__  # type: ignore[no-any-return]

    def of_weights(self, gradients: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        places, lengths = self.places()
        products = (rows[self.put(self.inverse)] * gradients.flatten(0, 1)[places]).sum(1)
        return products if lengths is None else products / lengths

    def places(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """For each key, its bag's place among the pooled rows, and what a mean divides it by."""
        size, features, _ = self.shape
        lengths = self.put(np.diff(self.offsets))
        bags = torch.repeat_interleave(lengths, output_size=len(self.inverse))
        return bags % size * features + bags // size, lengths[bags] if self.group.mean else None


class _OnCpu(Work):
    def _wake(self) -> int:
        return self.group.engine.catalog.host.workers.wake(len(self.inverse), _GRAIN_KEYS)

    def _bags(self, weights: torch.Tensor | None) -> tuple[Array, Array, bool]:
        scales = _NO_WEIGHTS if weights is None else weights.numpy(force=True)
        return self.offsets, scales, self.group.mean

    def pool(self, weights: torch.Tensor | None, keep_rows: bool) -> tuple[torch.Tensor, Any]:
        out, rows = self.group.outputs(*self.shape), None

        def run(dtype: int, job: Array, addresses: Array) -> None:
            span = self._wake(), 0, len(self.offsets) - 1
            keys = addresses, self.inverse, np.empty_like(self.inverse)
            on_cpu.pool[dtype](
                *span, job, *keys, *self._bags(weights), self.batch.found is None, out
            )

        if keep_rows or self.batch.on_gpu:
            rows, dim = self.put(self.batch.rows()), self.shape[2]
            run(FLOAT32, np.array([FLOAT32, dim, 4 * dim, 0]), row_addresses(rows.numpy()))
        else:
            self.batch.visit(lambda column, addresses: run(column.dtype, column.job[0], addresses))
        return torch.from_numpy(out), rows

    def _sums(
        self, gradients: torch.Tensor, weights: torch.Tensor | None
    ) -> Callable[[slice], Any]:
        if 2 * (len(self.offsets) - 1) >= len(self.batch.distinct.keys):
            return super()._sums(gradients, weights)
        # The bags' gradients are far fewer than the rows', so the step sums those itself.
        return Terms(self.batch.distinct, *self._bags(weights), gradients.numpy().copy()).part

    def summed(self, gradients: torch.Tensor, weights: torch.Tensor | None) -> Array:
        distinct, span = self.batch.distinct, (self._wake(), 0, len(self.batch.shares))
        sums = self.group.sums(len(distinct.keys), self.shape[2])
        parts = np.array([self.group.feature_bounds, distinct.bounds])
        on_cpu.sum_gradients(
            *span, parts, self.inverse, *self._bags(weights), gradients.numpy(), sums
        )
        return sums


class _OnGpu(Work):
    def pool(self, weights: torch.Tensor | None, keep_rows: bool) -> tuple[torch.Tensor, Any]:
        from embertier.kernels.gpu import bags as on_gpu

        rows, cuts = self.put(self.batch.rows()), map(self.put, (self.inverse, self.offsets))
        inverse, offsets = cuts
        with torch.cuda.device_of(rows):
            return on_gpu.pool(
                rows, inverse, offsets, weights, self.group.mean, self.shape[1]
            ), rows

    def summed(self, gradients: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        from embertier.kernels.gpu import bags as on_gpu

        places, lengths = self.places()
        if lengths is not None:
            weights = (1 if weights is None else weights) / lengths.float()
        keys = self.put(self.inverse), torch.from_numpy(self.batch.distinct.repeats)
        with torch.cuda.device_of(gradients):
            return on_gpu.sum_gradients(gradients, places, weights, *keys)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, work: Work, learning: list[bool], weights: torch.Tensor | None, *_: Any
    ) -> torch.Tensor:
        ctx.work, ctx.learning, keep_rows = work, learning, ctx.needs_input_grad[2]
        pooled, rows = work.pool(weights, keep_rows)
        ctx.save_for_backward(weights, rows if keep_rows else None)
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        work, (weights, rows) = ctx.work, ctx.saved_tensors
        gradients = gradients.detach().contiguous()
        for i, own in enumerate(work.spread(gradients, weights) if any(ctx.learning) else ()):
            if ctx.learning[i]:
                accumulate(work.group.handles[i], own)
        of_weights = None if rows is None else work.of_weights(gradients, rows)
        return None, None, of_weights, *[None] * len(ctx.learning)
