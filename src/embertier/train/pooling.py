"""The arithmetic of one fused forward and backward pass over tables of one form."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from embertier.kernels.cpu import bags as on_cpu
from embertier.kernels.cpu.gradients import sum_gradients
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import FLOAT32, Array
from embertier.store.files.segment import row_addresses
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import Form
from embertier.store.tiers.tier import Claimed, Values
from embertier.train.bags import Bags
from embertier.train.batch import Batch
from embertier.train.buffers import Recycled
from embertier.train.gradients import RowGradients, Terms, keep, list_terms
from embertier.train.vocabulary import Vocabulary

_GRAIN_KEYS = 8192
_NO_WEIGHTS = np.empty(0, np.float32)


class Group:
    """Tables of one store, form, default, tier and mode.

    Table i pools the next `features[i]` features.
    """

    def __init__(
        self, tables: list[tuple[str, Vocabulary]], form: Form, features: Sequence[int], mean: bool
    ) -> None:
        self.tables, self.form, self.mean = tables, form, mean
        self.outputs, self.sums = Recycled(), Recycled()
        self.feature_bounds = np.cumsum([0, *features])

    def bounds(self, bags: Bags) -> Array:
        """The cuts between the ids of its tables."""
        return np.asarray(bags.offsets[self.feature_bounds * bags.size])


class Pooled(NamedTuple):
    bags: torch.Tensor  # float32 [batch, features, dim]
    rows: torch.Tensor | None  # of the distinct keys; present at least if they were asked for


class Work(ABC):
    """One call of a group. `distinct` has its keys, with a part for each table."""

    def __init__(self, group: Group, bags: Bags, distinct: Distinct, workers: Workers) -> None:
        self.group, self.distinct, self.workers = group, distinct, workers
        self.offsets, self.inverse = bags.offsets, distinct.inverse
        self.shape = bags.size, int(group.feature_bounds[-1]), group.form.dim
        self.device = bags.device if bags.device.type == "cuda" else torch.device("cpu")
        self.weights = None if bags.weights is None else bags.weights.to(self.device).contiguous()

    def put(self, values: Values) -> torch.Tensor:
        if isinstance(values, np.ndarray) and self.device.type == "cuda":
            values = send(self.device, values)[0]
        return torch.as_tensor(values).to(self.device)

    @abstractmethod
    def pool(self, rows: Values) -> Pooled:
        """From the float32 rows of the distinct keys."""

    def pool_batch(self, batch: Batch, keep_rows: bool) -> Pooled:
        return self.pool(batch.rows())

    @abstractmethod
    def summed(self, gradients: torch.Tensor) -> Values:
        """The gradient of each distinct key, from those of the pooled rows."""

    def spread(self, gradients: torch.Tensor, batch: Batch) -> list[RowGradients]:
        """Each table's gradients, for the keys that have a row."""
        (values, are_small), known, parts = self._by_table(gradients), batch.claimed, []
        for i, (span, part) in enumerate(zip(self.distinct.spans, values, strict=True)):
            claimed = known and Claimed(known.addresses[span], known.era, known.columns[i : i + 1])
            rows = RowGradients(self.distinct.keys[span], part, are_small, claimed)
            parts.append(rows if batch.found is None else rows.only(batch.found[span]))
        return parts

    def _by_table(self, gradients: torch.Tensor) -> tuple[list[Any], bool]:
        """Their values, and whether all are sure to be below MAX_GRADIENT."""
        sums = self.summed(gradients)
        return [sums[span] for span in self.distinct.spans], False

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
        return self.workers.wake_in_model(len(self.inverse), _GRAIN_KEYS)

    def _bags(self) -> tuple[Array, Array, bool]:
        scales = _NO_WEIGHTS if self.weights is None else self.weights.numpy(force=True)
        return self.offsets, scales, self.group.mean

    def _pool(self, job: Array, addresses: Array, all_found: bool) -> torch.Tensor:
        out, span = self.group.outputs(*self.shape), (self._wake(), 0, self.shape[0])
        keys = addresses, self.inverse, np.empty_like(self.inverse)
        on_cpu.pool[job.item(0)](*span, job, *keys, *self._bags(), all_found, out)
        return torch.from_numpy(out)

    def pool(self, rows: Values) -> Pooled:
        rows, dim = self.put(rows), self.shape[2]
        job = np.array([FLOAT32, dim, 4 * dim, 0])
        return Pooled(self._pool(job, row_addresses(rows.numpy()), True), rows)

    def pool_batch(self, batch: Batch, keep_rows: bool) -> Pooled:
        if keep_rows or batch.on_gpu:
            return self.pool(batch.rows())
        return Pooled(batch.in_place(self._pool), None)

    def _by_table(self, gradients: torch.Tensor) -> tuple[list[Any], bool]:
        spans = self.distinct.spans
        if 2 * (len(self.offsets) - 1) >= len(self.distinct.keys):
            sums, are_small = self._sum(gradients)
            return [sums[span] for span in spans], are_small
        # The bags' gradients are far fewer than the rows', so the step sums those itself.
        given, kept = gradients.numpy().reshape(-1), self.group.sums(*self.shape)
        are_small = keep(self._wake(), given, kept.reshape(-1), *self._bags()[:2])
        ends, *terms = list_terms(self.distinct, *self._bags(), kept)
        return [Terms(ends[span.start : span.stop + 1], *terms) for span in spans], are_small

    def summed(self, gradients: torch.Tensor) -> Array:
        return self._sum(gradients)[0]

    def _sum(self, gradients: torch.Tensor) -> tuple[Array, bool]:
        distinct, tables = self.distinct, len(self.group.tables)
        sums = self.group.sums(len(distinct.keys), self.shape[2])
        parts = np.array([self.group.feature_bounds, distinct.bounds])
        threads, given = self._wake() if tables > 1 else 0, gradients.numpy()
        return sums, not sum_gradients(
            threads, 0, tables, parts, self.inverse, *self._bags(), given, sums
        )


class _OnGpu(Work):
    """For tables that are not all cached on the bags' device, or whose keys the host must see."""

    def _bags(self) -> tuple[Any, Any, Any, bool]:
        weights = None if self.weights is None else self.weights.detach()
        return self.put(self.inverse), self.put(self.offsets), weights, self.group.mean

    def pool(self, rows: Values) -> Pooled:
        from embertier.kernels.gpu import bags as on_gpu

        (size, features, dim), rows = self.shape, self.put(rows)
        pooled = on_gpu.pool(rows, *self._bags()).view(features, size, dim)
        return Pooled(pooled.transpose(0, 1).contiguous(), rows)

    def summed(self, gradients: torch.Tensor) -> torch.Tensor:
        from embertier.kernels.gpu import bags as on_gpu

        by_bag, repeats = gradients.transpose(0, 1).contiguous(), self.distinct.repeats
        firsts = self.put(np.cumsum(repeats) - repeats)
        return on_gpu.sum_gradients(by_bag.flatten(0, 1), *self._bags(), firsts)


def work_for(group: Group, bags: Bags, distinct: Distinct, workers: Workers) -> Work:
    return (_OnGpu if bags.device.type == "cuda" else _OnCpu)(group, bags, distinct, workers)
