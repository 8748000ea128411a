"""Dense layers through oneDNN, which on AMD's CPUs is twice as fast as PyTorch's default."""

import platform
from typing import Any

import torch

_AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_LEAST_PRODUCTS = 1 << 23  # fewer do not pay for the call


def _product(a: torch.Tensor, b: torch.Tensor, bias: Any = None, then: str = "none") -> Any:
    """a @ b.T + bias"""
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, then, [], "")


class _Rectified(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        out = _product(given, weight, bias, "relu")
        ctx.save_for_backward(given, weight, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given, weight, out = ctx.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradient, out, 0)
        before = _product(gradient, weight.T.contiguous()) if ctx.needs_input_grad[0] else None
        return before, _product(gradient.T, given.T), gradient.sum(0)


class Rectified(torch.nn.Linear):
    """A linear layer, and then ReLU."""

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        plain = given.is_cpu and given.dtype == self.weight.dtype == torch.float32
        pays = _AVAILABLE and plain and given.numel() * self.out_features >= _LEAST_PRODUCTS
        if pays and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")):
            out: torch.Tensor = _Rectified.apply(given, self.weight, self.bias)  # type: ignore[no-untyped-call]
            return out
        return super().forward(given).relu_()
