"""The gradients of a table's rows, between a backward pass and a step."""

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
    """For distinct keys: Terms, or float32 [keys, dim] as an array or a tensor on any device."""

    def __init__(
        self, keys: Array, values: Any, are_small: bool = False, claimed: Claimed | None = None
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
        both, size = Distinct(np.concatenate([self.keys, other.keys])), len(self.keys)
        values = self.values.new_zeros(len(both.keys), self.dim)
        values[:size] = self.values
        values[both.inverse[size:]] += other.values.to(values.device)
        return RowGradients(both.keys, values)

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


def are_finite(gradients: Sequence[RowGradients]) -> bool:
    answers = [table.is_finite() for table in gradients]
    return all(answers)
