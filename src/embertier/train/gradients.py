"""The gradients of a table's rows, between a backward pass and a step."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from embertier.kernels.cpu import gradients as kernels
from embertier.kernels.cpu.checks import largest
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import MAX_GRADIENT, Array
from embertier.store.tiers.tier import Claimed


class Terms(NamedTuple):
    """For each row, the gradients of its bags, which are not summed yet."""

    ends: Array  # row r has terms[ends[r]:ends[r + 1]]
    terms: Array  # addresses in `gradients`
    scales: Array  # their factors, unless it is empty
    gradients: Array

    def summed(self) -> Array:
        sums = np.empty((len(self.ends) - 1, self.gradients.shape[2]), np.float32)
        kernels.sum_terms(self.ends, self.terms, self.scales, sums)
        return sums


def keep(threads: int, gradients: Array, out: Array, offsets: Array, weights: Array) -> bool:
    """Copy the bags' flat gradients. Says whether every sum is sure to be below MAX_GRADIENT."""
    factor = 2 * int(offsets[-1]) * (largest(weights) if len(weights) else 1)
    blocks = -(-len(out) // kernels.BLOCK_VALUES)
    return not kernels.copy(threads, 0, blocks, gradients, out, float(factor))


def list_terms(
    distinct: Distinct, offsets: Array, weights: Array, mean: bool, gradients: Array
) -> Terms:
    size = len(distinct.inverse)
    listed = np.empty(len(distinct.keys) + 1, np.int64), np.empty(size, np.int64)
    scales = np.empty(size if mean or len(weights) else 0, np.float32)
    bags = distinct.inverse, distinct.repeats, offsets, weights, mean
    kernels.list_terms(*bags, gradients, *listed, scales)
    return Terms(*listed, scales, gradients)


class RowGradients:
    """For distinct keys: Terms, or float32 [keys, dim] as an array or a tensor on any device.

    The keys are an array, or a tensor beside the values if their pass was on the device.
    """

    unsummed: tuple[Any, Sequence[int]] | None = None

    def __init__(
        self, keys: Any, values: Any, are_small: bool = False, claimed: Claimed | None = None
    ) -> None:
        self.keys, self._values, self.claimed = keys, values, claimed
        self._are_small = are_small  # known to be below MAX_GRADIENT
        self.dim: int = (values.gradients if isinstance(values, Terms) else values).shape[-1]
        self.unscaled = False  # by a GradScaler

    @property
    def values(self) -> Any:
        """A tensor, which may be changed in place."""
        import torch

        if isinstance(self._values, Terms):
            self._values = self._values.summed()
        self._values, self._are_small = torch.as_tensor(self._values), False
        return self._values

    def __add__(self, other: "RowGradients") -> "RowGradients":
        if isinstance(self.keys, np.ndarray) and isinstance(other.keys, np.ndarray):
            both = Distinct(np.concatenate([self.keys, other.keys]))
            keys, places = both.keys, both.inverse[len(self.keys) :]
        else:
            keys, places = _joined_on(self.values.device, self.keys, other.keys)
        values = self.values.new_zeros(len(keys), self.dim)
        values[: len(self.keys)] = self.values
        values[places] += other.values.to(values.device)
        return RowGradients(keys, values)

    def only(self, kept: Array) -> "RowGradients":
        places = np.flatnonzero(kept)
        return self if kept.all() else RowGradients(self.keys[places], self.values[places])

    def on_host(self) -> "RowGradients":
        if isinstance(self._values, Terms | np.ndarray):
            return self
        return RowGradients(self.keys, self._values.numpy(force=True), claimed=self.claimed)

    def addresses(self) -> tuple[int, int, int, int]:
        """Their fields in a step's job. They are on the host."""
        if not isinstance(values := self._values, Terms):
            return values.ctypes.data, 0, 0, 0
        scales = values.scales.ctypes.data if len(values.scales) else 0
        return 0, values.ends.ctypes.data, values.terms.ctypes.data, scales

    def is_finite(self) -> Any:
        """A bool, or a tensor of one that does not make the host wait for its device yet."""
        if self._are_small:
            return True
        if isinstance(self._values, np.ndarray) or self.values.is_cpu:
            return largest(np.asarray(self._values).reshape(-1)) < MAX_GRADIENT
        return (self.values.abs() < MAX_GRADIENT).all()


def _joined_on(device: Any, *given: Any) -> tuple[Any, Any]:
    """The first keys and then the other new ones, and where each of the others is among those."""
    import torch

    keys, others = (torch.as_tensor(part, device=device) for part in given)
    if not len(keys):
        return others, torch.arange(len(others), device=device)
    rising, order = keys.sort()
    met = torch.searchsorted(rising, others).clamp_(max=len(keys) - 1)
    is_new = rising[met] != others
    places = torch.where(is_new, len(keys) - 1 + is_new.cumsum(0), order[met])
    return torch.cat([keys, others[is_new]]), places


def are_finite(gradients: Sequence[RowGradients], all_of_them: bool = True) -> bool:
    """This waits once for each device. The `unsummed` ones may be left for their step to check."""
    by_device = defaultdict(list)
    for table in gradients:
        if all_of_them or table.unsummed is None:
            answer = table.is_finite()
            by_device[getattr(answer, "is_cuda", False) and answer.device].append(answer)
    if not all(by_device.pop(False, ())):
        return False
    return all(sys.modules["torch"].stack(answers).all() for answers in by_device.values())
