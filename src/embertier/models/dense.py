"""Dense layers through oneDNN, which on AMD's CPUs is twice as fast as PyTorch's default."""

import platform
from typing import Any

import numpy as np
import torch

from embertier.kernels.cpu import rectify
from embertier.store.system.team import torch_team
from embertier.train.buffers import Recycled

_AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_LEAST_PRODUCTS = 1 << 23  # fewer do not pay for the call


def _product(a: torch.Tensor, b: torch.Tensor, bias: Any = None, then: str = "none") -> Any:
    """a @ b.T + bias"""
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, then, [], "")


class _Rectified(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, room: Recycled
    ) -> Any:
        ctx.room = room
        out = _product(given, weight, bias, "relu")
        ctx.save_for_backward(given, weight, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given, weight, out = ctx.saved_tensors
        (size, units), tiles = out.shape, -(-len(out) // rectify.TILE)
        first, second = np.split(ctx.room(2 * out.numel()), 2)
        passed, transposed = first.reshape(size, units), second.reshape(units, size)
        arrays = gradient.contiguous().numpy(force=True), out.numpy(force=True)
        rectify.backward(torch_team(), 0, tiles, *arrays, passed, transposed)
        by_sample, by_unit = torch.from_numpy(passed), torch.from_numpy(transposed)
        before = _product(by_sample, weight.T) if ctx.needs_input_grad[0] else None
        return before, _product(by_unit, given.T), by_unit.sum(1), None


class Rectified(torch.nn.Linear):
    """A linear layer, and then ReLU."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(inputs, units)
        self._room = Recycled()

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        plain = given.is_cpu and given.dtype == self.weight.dtype == torch.float32
        pays = _AVAILABLE and plain and given.ndim == 2 and len(given) >= rectify.TILE
        pays = pays and given.numel() * self.out_features >= _LEAST_PRODUCTS
        if pays and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")):
            out: torch.Tensor = _Rectified.apply(given, self.weight, self.bias, self._room)  # type: ignore[no-untyped-call]
            return out
        return super().forward(given).relu_()
