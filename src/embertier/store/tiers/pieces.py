"""Cutting a large read into pieces, so that its memory does not grow with keys times dim."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embertier.kernels.layout import Array

HELD_BYTES = 32 << 20  # of rows: the most that a read holds beside its result, or pools in one go


def spans(cuts: Array, most: int) -> Iterator[tuple[int, int]]:
    """Runs of the lists that `cuts` describe, each with up to `most` values or else one list."""
    first = 0
    while first < len(cuts) - 1:
        last = max(int(np.searchsorted(cuts, cuts[first] + most, "right")) - 1, first + 1)
        yield first, last
        first = last


def bag_spans(offsets: Array, most_keys: int) -> list[tuple[int, int]]:
    """Ranges of bags with up to so many keys each. There are none if one bag has more."""
    found = list(spans(offsets, most_keys))
    return [] if any(offsets[last] - offsets[first] > most_keys for first, last in found) else found


@dataclass(frozen=True)
class Piece:
    """Some keys of a pool, and the bags that they belong to. The first may have begun earlier.

    `offsets` and `weights` are for that bag's sum so far, followed by the keys' rows. So rows are
    added in the order of a whole call, and give its bits.
    """

    keys: slice
    bags: slice
    offsets: Array
    weights: Array


def pool_pieces(offsets: Array, weights: Array | None, most_keys: int) -> Iterator[Piece]:
    for start in range(0, offsets[-1], most_keys):
        stop = min(start + most_keys, offsets[-1])
        first = np.searchsorted(offsets, start, "right") - 1
        end = np.searchsorted(offsets, stop, "left")
        cuts = np.append(0, offsets[first + 1 : end + 1].clip(max=stop) - start + 1)
        factors = np.ones(1 + stop - start, np.float32)
        if weights is not None:
            factors[1:] = weights[start:stop]
        yield Piece(slice(start, stop), slice(first, end), cuts, factors)


def mean_divisors(offsets: Array) -> Array:
    """Float32 [bags, 1]."""
    return np.asarray(np.diff(offsets).clip(1)[:, None], np.float32)
