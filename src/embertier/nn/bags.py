"""From what a layer is given to checked bags."""

from typing import Any

import numpy as np
import torch

from embertier.api.keys import as_keys, as_offsets
from embertier.api.values import as_floats
from embertier.errors import BadValueError
from embertier.train.bags import Bags


def is_jagged(value: object) -> bool:
    return hasattr(value, "variable_stride_per_key")


def _parsed(keys: Any, key_type: str) -> tuple[Bags, tuple[int, ...]]:
    """Bags that still lack their offsets, and the keys' shape."""
    ids, shape, strings = as_keys(keys, key_type)
    device = keys.device if isinstance(keys, torch.Tensor) else torch.device("cpu")
    texts = np.array(np.asarray(keys, object).reshape(-1)) if strings else None
    return Bags(ids, ids, len(ids), device, None, texts), shape


def singles(keys: Any, key_type: str) -> tuple[Bags, tuple[int, ...]]:
    """A bag for each key, and the keys' shape."""
    bags, shape = _parsed(keys, key_type)
    bags.offsets = np.arange(bags.size + 1)
    return bags, shape


def as_bags(keys: Any, offsets: Any, weights: Any, key_type: str, features: int = 1) -> Bags:
    """From flat keys with offsets, or from keys [bags, length] with none."""
    bags, shape = _parsed(keys, key_type)
    if len(shape) == 2 and offsets is None:
        bags.offsets = np.arange(shape[0] + 1) * shape[1]
    elif len(shape) == 1 and offsets is not None:
        bags.offsets = as_offsets(offsets, len(bags.ids)).copy()  # the backward pass reads them
    else:
        raise BadValueError(
            "give flat keys with offsets, or keys of shape [bags, length] with none; "
            f"these have shape {shape} and {'no ' if offsets is None else ''}offsets"
        )
    bags.size, spare = divmod(len(bags.offsets) - 1, features)
    if spare:
        raise BadValueError(f"{len(bags.offsets) - 1} bags do not divide among {features} features")
    if isinstance(weights, torch.Tensor):
        if weights.shape != shape:
            raise BadValueError(f"weights must have shape {shape}, not {tuple(weights.shape)}")
        bags.weights = weights.float().reshape(-1)
    elif weights is not None:
        bags.weights = torch.tensor(as_floats(weights, shape, "weights"))
    return bags
