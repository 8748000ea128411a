"""The gradients of a table's rows, between a backward pass and a step."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from embertier.kernels.cpu import bags
from embertier.kernels.cpu.checks import largest
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import MAX_GRADIENT, Array


class Terms:
    """For each row, the gradients of its bags, which are not summed yet."""

    def __init__(
        self, distinct: Distinct, offsets: Array, weights: Array, mean: bool, gradients: Array
    ) -> None:
        size = len(distinct.inverse)
        self.gradients = gradients
        self.ends, self.terms = np.empty(len(distinct.keys) + 1, np.int64), np.empty(size, np.int64)
        self.scales = np.empty(size if mean or len(weights) else 0, np.float32)
        keys, listed = (distinct.inverse, distinct.repeats), (self.ends, self.terms, self.scales)
        bags.list_terms(*keys, offsets, weights, mean, gradients, *listed)
        scale = largest(weights) if len(weights) else 1
        self.bound = 2 * size * scale * largest(gradients.reshape(-1))  # of any sum

    def part(self, rows: slice) -> "Terms":
        part = copy.copy(self)
        part.ends = self.ends[rows.start : rows.stop + 1]
        return part

    def summed(self) -> Array:
        sums = np.empty((len(self.ends) - 1, self.gradients.shape[2]), np.float32)
        bags.sum_terms(self.ends, self.terms, self.scales, sums)
        return sums


class RowGradients:
    """For distinct keys: Terms, or float32 [keys, dim] as an array or a tensor on any device."""

    def __init__(self, keys: Array, values: Any) -> None:
        self.keys, self._values = keys, values
        self.dim: int = (values.gradients if isinstance(values, Terms) else values).shape[-1]
        self.unscaled = False  # by a GradScaler

    @property
    def values(self) -> Any:
        """A tensor, which may be changed in place."""
        import torch

        if isinstance(self._values, Terms):
            self._values = self._values.summed()
        self._values = torch.as_tensor(self._values)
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
        return RowGradients(self.keys, self._values.numpy(force=True))

    def addresses(self) -> tuple[int, int, int, int]:
        """Their fields in a step's job. They are on the host."""
        if not isinstance(values := self._values, Terms):
            return values.ctypes.data, 0, 0, 0
        scales = values.scales.ctypes.data if len(values.scales) else 0
        return 0, values.ends.ctypes.data, values.terms.ctypes.data, scales

    def is_finite(self) -> Any:
        """A bool, or a tensor of one that does not make the host wait for its device yet."""
        if isinstance(self._values, Terms) and self._values.bound < MAX_GRADIENT:
            return True
        if isinstance(self._values, np.ndarray) or self.values.is_cpu:
            return largest(np.asarray(self._values).reshape(-1)) < MAX_GRADIENT
        return (self.values.abs() < MAX_GRADIENT).all()


def are_finite(gradients: Sequence[RowGradients]) -> bool:
    answers = [table.is_finite() for table in gradients]
    return all(answers)
