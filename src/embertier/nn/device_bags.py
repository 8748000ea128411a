"""From what a layer is given to bags on the device. Their values are checked there."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embertier.api.keys import MAX_KEYS, as_keys, flat_on_device
from embertier.errors import BadValueError
from embertier.kernels.gpu.layout import FEATURE
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import Array
from embertier.nn.handles import Link
from embertier.store.upkeep.warming import Coming
from embertier.train.bags import Bags


class DeviceBags(NamedTuple):
    """The bags of some features for `size` samples. The tensors are flat."""

    keys: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    features: Array  # FEATURE records
    size: int

    def room(self, chosen: Sequence[int]) -> int:
        """The most keys that some features have together, of which one may be chosen twice."""
        times = max(Counter(chosen).values())
        room = min(int(self.features["count"][chosen].sum()), times * len(self.keys))
        if room > MAX_KEYS:
            raise BadValueError(f"a call takes at most {MAX_KEYS} keys")
        return room


def _is_there(values: Any, device: torch.device, kind: str) -> bool:
    return isinstance(values, Tensor) and values.device == device and kind in str(values.dtype)


def _features(count: int, keys: int, size: int, length: int) -> Array:
    features, each = np.zeros(count, FEATURE), np.arange(count)
    if length < 0:
        features["count"], features["at"] = keys, each * size
        features["opens"][0] = features["closes"][-1] = 1
    else:
        features["count"], features["base"] = size * length, each * size * length
    features["length"] = length
    return features


def staying(
    device: torch.device, keys: Any, offsets: Any, weights: Any, features: int = 1
) -> DeviceBags | None:
    """As `as_bags`, if all are tensors on the device with the right shapes."""
    if not _is_there(keys, device, "int") or keys.ndim != 1 + (offsets is None):
        return None
    if offsets is not None and not (_is_there(offsets, device, "int") and offsets.ndim == 1):
        return None
    if weights is not None:
        is_plain = _is_there(weights, device, "float") and weights.shape == keys.shape
        if not is_plain or (weights.requires_grad and torch.is_grad_enabled()):
            return None
        weights = weights.detach().float().reshape(-1)
    size, spare = divmod(len(keys) if offsets is None else len(offsets) - 1, features)
    if spare or size < 0:
        return None
    records = _features(features, keys.numel(), size, keys.shape[1] if offsets is None else -1)
    cuts = None if offsets is None else flat_on_device(offsets)
    return DeviceBags(flat_on_device(keys), cuts, weights, records, size)


def joined(parts: Sequence[DeviceBags]) -> DeviceBags | None:
    """One feature after another, if all have one size."""
    if len({part.size for part in parts}) > 1:
        return None
    features = np.concatenate([part.features for part in parts])
    features["base"] = np.cumsum(features["count"]) - features["count"]
    is_cut = features["length"] < 0
    features["at"] = (np.cumsum(is_cut) - is_cut) * (parts[0].size + 1)
    keys, cuts = torch.cat([part.keys for part in parts]), [p.offsets for p in parts]
    offsets, weights = [part for part in cuts if part is not None], None
    if any(part.weights is not None for part in parts):
        one = cache(partial(keys.new_ones, 1, dtype=torch.float32))
        given = (one().expand(len(p.keys)) if p.weights is None else p.weights for p in parts)
        weights = torch.cat(list(given))
    return DeviceBags(
        keys, torch.cat(offsets) if offsets else None, weights, features, parts[0].size
    )


def sent(device: torch.device, bags: Bags, features: int) -> DeviceBags | None:
    """Those of the host, unless it has a part in their pass."""
    weights = bags.weights
    learns = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    if learns or bags.texts is not None:
        return None
    keys, offsets = send(device, bags.ids, bags.offsets)
    if weights is not None:
        weights = send(device, weights.numpy(force=True))[0] if weights.is_cpu else weights.detach()
        weights = weights.to(device)
    return DeviceBags(
        keys, offsets, weights, _features(features, len(keys), bags.size, -1), bags.size
    )


def can_stay(link: Link, keys: Any) -> bool:
    """Whether look-ahead can load a table's rows without bringing these keys to the host."""
    device = link.table._backend.rows.device(link.table.name)
    is_there = device is not None and device.type == "cuda" and _is_there(keys, device, "int")
    return is_there and not link.vocabulary.hash_rows


def coming(link: Link, keys: Any) -> Coming:
    if can_stay(link, keys):
        return lambda: flat_on_device(keys).contiguous()
    return as_keys(keys, link.table.key_type).flat


def coming_features(keys: Tensor, offsets: Any, features: int) -> list[Callable[[], Tensor]]:
    """The keys of each. The first to be called waits for the device, to learn where they lie."""

    @cache
    def pieces() -> Sequence[Tensor]:
        flat = flat_on_device(keys).contiguous()
        if offsets is None:
            return list(flat.view(features, -1))
        cuts = torch.as_tensor(offsets[:: max((len(offsets) - 1) // features, 1)]).tolist()
        return [flat[start:stop] for start, stop in pairwise(cuts)]

    def piece(place: int) -> Tensor:
        return pieces()[place]

    return [partial(piece, place) for place in range(features)]
