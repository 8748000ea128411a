"""DLRM (Naumov et al., 2019), with dot products or DCNv2's cross layers (Wang et al., 2020)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from embertier.errors import BadTypeError, BadValueError
from embertier.kernels.cpu import interaction as kernels
from embertier.models.dense import Rectified
from embertier.nn import EmbeddingBagCollection
from embertier.store.options import whole_number
from embertier.store.system.workers import Workers
from embertier.train.buffers import Recycled

MAX_UNITS = 1 << 16
_GRAIN_VALUES = 1 << 17


def _mlp(sizes: Sequence[int]) -> torch.nn.Sequential:
    sizes = [sizes[0], *(whole_number(size, "a layer's size", 1, MAX_UNITS) for size in sizes[1:])]
    return torch.nn.Sequential(*(Rectified(*pair) for pair in pairwise(sizes)))


class _FusedDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: torch.Tensor, sparse: torch.Tensor, dot: "_Dot") -> torch.Tensor:
        ctx.save_for_backward(dense, sparse)
        ctx.dot, out = dot, dot.outputs(len(dense), dot.out_features)
        kernels.forward(*dot.span(sparse), dense.numpy(force=True), sparse.numpy(force=True), out)
        return torch.from_numpy(out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        dense, sparse = ctx.saved_tensors
        dot: _Dot = ctx.dot
        given = dense.numpy(force=True), sparse.numpy(force=True)
        outs = np.empty_like(given[0]), dot.gradients(*sparse.shape)
        incoming = gradient.contiguous().numpy(force=True)
        kernels.backward(*dot.span(sparse), given, dot.places, incoming, outs)
        return *map(torch.from_numpy, outs), None


class _Dot(torch.nn.Module):
    pairs: torch.Tensor

    def __init__(self, features: int, dim: int, workers: Workers) -> None:
        super().__init__()
        above, below = np.triu_indices(features + 1, 1)
        self.places = np.zeros((features + 1, features + 1), np.int64)
        self.places[above, below] = self.places[below, above] = dim + np.arange(len(above))
        self.register_buffer("pairs", torch.tensor(above * (features + 1) + below), False)
        self.outputs, self.gradients = Recycled(), Recycled()
        self.out_features, self._workers = dim + len(above), workers

    def span(self, sparse: torch.Tensor) -> tuple[int, int, int]:
        return self._workers.wake_in_model(sparse.numel(), _GRAIN_VALUES), 0, len(sparse)

    def forward(self, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        sparse = sparse.unflatten(1, (-1, dense.shape[1]))
        plain = dense.is_cpu and dense.dtype == sparse.dtype == torch.float32
        if plain and len(self.places) <= kernels.MAX_VECTORS and not torch.compiler.is_compiling():
            out: torch.Tensor = _FusedDot.apply(dense.contiguous(), sparse.contiguous(), self)  # type: ignore[no-untyped-call]
            return out
        vectors = torch.cat([dense.unsqueeze(1), sparse], 1)
        return torch.cat([dense, (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)], 1)


class _Cross(torch.nn.Module):
    def __init__(self, size: int, layers: int, inner: int) -> None:
        super().__init__()
        self.out_features, inner = size, min(inner, size)
        self.layers = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(size, inner, False), torch.nn.Linear(inner, size))
            for _ in range(layers)
        )

    def forward(self, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        crossed = joined = torch.cat([dense, sparse], 1)
        for layer in self.layers:
            crossed = torch.addcmul(crossed, joined, layer(crossed))
        return crossed


class DLRM(torch.nn.Module):
    """Gives each sample's logit, from its dense values and its bags of ids.

    `bottom` and `top` are the hidden sizes of the two MLPs. `interaction` is "dot", for which all
    tables need one dim, or "dcn". `dense_features` may be 0.

        model = DLRM(nn.EmbeddingBagCollection(tables), dense_features=13)
        logits = model(dense, features)
    """

    def __init__(
        self,
        sparse: EmbeddingBagCollection,
        dense_features: int,
        *,
        bottom: Sequence[int] = (512, 256),
        top: Sequence[int] = (512, 256),
        interaction: str = "dot",
        cross_layers: int = 3,
        cross_rank: int = 128,
    ) -> None:
        super().__init__()
        if not isinstance(sparse, EmbeddingBagCollection):
            raise BadTypeError(f"sparse must be an EmbeddingBagCollection, not {type(sparse)}")
        dims = sparse._dims
        self.sparse = sparse
        inputs = whole_number(dense_features, "dense_features", 0, MAX_UNITS)
        self.bottom = _mlp([max(inputs, 1), *bottom, dims[0]])
        if interaction == "dcn":
            layers = whole_number(cross_layers, "cross_layers", 1, 64)
            cross_rank = whole_number(cross_rank, "cross_rank", 1, MAX_UNITS)
            self.interaction: _Dot | _Cross = _Cross(dims[0] + sum(dims), layers, cross_rank)
        elif interaction != "dot":
            raise BadValueError(f'interaction must be "dot" or "dcn", not {interaction!r}')
        elif len(set(dims)) > 1:
            raise BadValueError(f'dot products need one dim, not {sorted(set(dims))}; use "dcn"')
        else:
            self.interaction = _Dot(len(dims), dims[0], sparse._tables[0]._backend.status.workers)
        sizes = [self.interaction.out_features, *top]
        self.top = _mlp(sizes).append(torch.nn.Linear(sizes[-1], 1))

    def forward(self, dense: torch.Tensor, *features: Any) -> torch.Tensor:
        """`dense` is [batch, dense_features], and `features` are the collection's arguments."""
        pooled = self.sparse(*features)
        if isinstance(pooled, dict):
            pooled = torch.cat(list(pooled.values()), 1)
        elif not torch.is_tensor(pooled):
            pooled = pooled.values()
        # With no dense values, a learned constant takes their place in the interaction.
        dense = self.bottom(dense if dense.shape[1] else dense.new_ones(len(dense), 1))
        logits: torch.Tensor = self.top(self.interaction(dense, pooled))
        return logits.squeeze(1)
