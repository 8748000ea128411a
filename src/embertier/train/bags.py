"""A layer's input in one checked form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from embertier.errors import BadValueError
from embertier.kernels.layout import Array
from embertier.store.ids import Strings


@dataclass
class Bags:
    """The bags of some features for `size` samples, feature after feature."""

    ids: Array
    offsets: Array  # features * size + 1
    size: int
    device: torch.device
    weights: torch.Tensor | None = None  # one for each id
    texts: Array | None = None  # for each id its string or None, if any came as strings

    def spelling(self, places: Array) -> Strings | None:
        texts = [] if self.texts is None else self.texts[places].tolist()
        texts = [text for text in texts if text is not None]
        return Strings.of(texts) if texts else None

    def without(self, padding: int | None) -> "Bags":
        if padding is None or (kept := self.ids != padding).all():
            return self
        offsets = np.concatenate([[0], np.cumsum(kept)])[self.offsets]
        return self._taken(np.flatnonzero(kept), offsets)

    def features(self, chosen: list[int]) -> "Bags":
        """The bags of some features, in that order."""
        if not self.size or chosen == [*range((len(self.offsets) - 1) // self.size)]:
            return self
        cuts = [self.offsets[i * self.size : (i + 1) * self.size + 1] for i in chosen]
        places = np.concatenate([np.arange(cut[0], cut[-1]) for cut in cuts])
        return self._taken(places, _joined(cuts))

    def _taken(self, places: Array, offsets: Array) -> "Bags":
        weights, texts = (None if v is None else v[places] for v in (self.weights, self.texts))
        return Bags(self.ids[places], offsets, self.size, self.device, weights, texts)  # type: ignore[arg-type]


def _joined(offsets: Sequence[Array]) -> Array:
    return np.cumsum(np.concatenate([[0], *map(np.diff, offsets)]))


def join(features: Sequence[Bags]) -> Bags:
    if len(sizes := {bags.size for bags in features}) > 1:
        raise BadValueError(f"all features need one number of bags, and these have {sorted(sizes)}")
    ids, device = np.concatenate([bags.ids for bags in features]), features[0].device
    joined = Bags(ids, _joined([bags.offsets for bags in features]), sizes.pop(), device)
    if any(bags.weights is not None for bags in features):
        parts = (
            torch.ones(len(b.ids)).float() if b.weights is None else b.weights for b in features
        )
        joined.weights = torch.cat([part.to(device) for part in parts])
    if any(bags.texts is not None for bags in features):
        texts = [np.full(len(b.ids), None) if b.texts is None else b.texts for b in features]
        joined.texts = np.concatenate(texts)
    return joined
