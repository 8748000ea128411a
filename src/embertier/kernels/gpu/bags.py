"""What `cpu.bags` does, for float32 rows that are on a device but not in its cache.

The bits are those that the same rows would give from the cache.
"""

from typing import Any

import numpy as np
import torch

from embertier.kernels.gpu import gather, layout, terms
from embertier.kernels.gpu.arrange import Arranged
from embertier.kernels.gpu.launch import Shape
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import FLOAT32


def _described(device: torch.device, dim: int, mean: bool) -> tuple[Shape, Any, Any]:
    """As one part, with a status."""
    form = np.array([(0, FLOAT32, dim, 0, mean, 0)], layout.FORM)
    forms, status = send(device, form, np.zeros(layout.REST, np.int32))
    return Shape.of([(FLOAT32, dim)]), forms, status


def pool(rows: Any, picks: Any, offsets: Any, weights: Any, mean: bool) -> torch.Tensor:
    """A row for each bag of rows[picks]."""
    shape, forms, _ = _described(rows.device, dim := rows.shape[1], mean)
    out: torch.Tensor = rows.new_empty(len(offsets) - 1, dim)
    rows = torch.nn.functional.pad(rows, (0, -dim % 4)) if dim % 4 else rows.contiguous()
    words, slots = rows.view(torch.int32), -1 - layout.padded(4 * dim) * picks
    gather.pool(shape, (words, words), (slots, offsets, weights), forms, out)
    return out


def sum_gradients(
    gradients: Any, picks: Any, offsets: Any, weights: Any, mean: bool, firsts: Any
) -> torch.Tensor:
    """From those of the bags to those of the rows. firsts[r] keys have a row below r."""
    shape, forms, status = _described(gradients.device, gradients.shape[1], mean)
    divisors = offsets.diff().clamp(min=1).float() if mean else None
    bags, slots = Arranged(picks, None, offsets, weights), picks + (layout.SKIP + 1)
    listed, _ = terms.listed(shape, slots, bags, divisors, forms, gradients, status)
    sums: torch.Tensor = terms.sums(shape, listed, forms, firsts)
    return sums
