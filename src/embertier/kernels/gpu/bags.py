"""What `cpu.bags` does, for tensors on a device.

Each sum has a fixed order, so a run repeats bit for bit. One program adding all the gradients of a
hot row would hold up the rest, so they are added in pieces first. Such a sum may differ from the
CPU's in its last bits.
"""

from typing import Any

import torch

from embertier.kernels.gpu import gather
from embertier.kernels.layout import FLOAT32

_PIECE = 64


def _pool(rows: Any, picks: Any, offsets: Any, weights: Any, mean: bool) -> torch.Tensor:
    dim, words = rows.shape[-1], rows.view(torch.int32)
    out: torch.Tensor = rows.new_empty(len(offsets) - 1, dim)
    if not len(picks):
        return out.zero_()
    form, slots = (FLOAT32, dim, 4 * dim, 0), -1 - 4 * dim * picks
    gather.pool(form, words, words, slots, offsets, weights, mean, out)
    return out


def pool(
    rows: Any, inverse: Any, offsets: Any, weights: Any, mean: bool, features: int
) -> torch.Tensor:
    """Gives [batch, features, dim]."""
    pooled = _pool(rows, inverse, offsets, weights, mean)
    by_feature = pooled.view(features, len(pooled) // max(features, 1), pooled.shape[1])
    return by_feature.transpose(0, 1).contiguous()


def _offsets(lengths: Any) -> Any:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def sum_gradients(
    gradients: Any, places: Any, scales: Any, inverse: Any, repeats: Any
) -> torch.Tensor:
    """Key i adds row places[i] of `gradients` to row inverse[i]. `repeats` is on the host."""
    pieces = (repeats + _PIECE - 1) // _PIECE
    ends = _offsets(pieces)
    lengths = torch.full((int(ends[-1]),), _PIECE)
    lengths[ends[1:] - 1] = repeats - _PIECE * (pieces - 1)
    cuts, ends = (part.to(inverse.device, non_blocking=True) for part in (_offsets(lengths), ends))
    order = inverse.argsort(stable=True)
    scales = None if scales is None else scales[order]
    partial = _pool(gradients, places[order], cuts, scales, False)
    return _pool(partial, torch.arange(len(partial), device=inverse.device), ends, None, False)
