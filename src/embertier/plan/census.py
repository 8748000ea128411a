"""Counting a stream's rows, skew and drift in bounded memory, from a sample of its keys."""

import numpy as np

from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array

_PERIODS, _LEAST_USES = 8, 4


def sampled(hashes: Array, rate: float) -> Array:
    """The places of a share of the keys. A smaller share is a part of a larger one."""
    return np.flatnonzero(hashes.view(np.uint64) <= np.uint64(max(int(rate * 2**64) - 1, 0)))


class Census:
    """Of one table. It counts all uses of up to `most` keys, and halves its rate to stay there."""

    def __init__(self, most: int) -> None:
        self._most, self._rate, self._period = most, 1.0, 1
        self.uses = 0
        self._keys, self._firsts = np.empty((2, 0), np.int64)
        # By key, by period of time, and apart for two random halves of the uses.
        self._counts = np.empty((0, _PERIODS, 2), np.uint32)
        self._random = np.random.default_rng(0)

    def add(self, hashes: Array, repeats: Array) -> None:
        """`repeats` says how often each use's key is in its batch."""
        start, self.uses = self.uses, self.uses + len(hashes)
        while self.uses > _PERIODS * self._period:
            pairs, self._period = self._counts[:, ::2] + self._counts[:, 1::2], 2 * self._period
            self._counts = np.hstack([pairs, np.zeros_like(pairs)])
        while True:
            places, known = sampled(hashes, self._rate), len(self._keys)
            distinct = Distinct(np.append(self._keys, hashes[places]))
            if (size := len(distinct.keys)) <= self._most:
                break
            self._rate /= 2
            kept = sampled(self._keys, self._rate)
            self._keys, self._firsts = self._keys[kept], self._firsts[kept]
            self._counts = self._counts[kept]
        numbers, firsts = distinct.inverse[known:], np.empty(size, np.int64)
        firsts[numbers[::-1]], firsts[:known] = repeats[places[::-1]], self._firsts
        counts = np.concatenate([self._counts, np.zeros((size - known, _PERIODS, 2), np.uint32)])
        cells = (numbers * _PERIODS + (start + places) // self._period) * 2
        cells += self._random.integers(2, size=len(cells), dtype=np.uint8)
        np.add.at(counts.reshape(-1), cells, np.uint32(1))
        self._keys, self._firsts, self._counts = distinct.keys.copy(), firsts, counts

    @property
    def rows(self) -> int:
        return min(round(len(self._keys) / self._rate), self.uses)

    @property
    def first_misses(self) -> float:
        """The uses that no cache can hit, since their key is new in their batch."""
        return min(int(self._firsts.sum()) / self._rate, self.uses)

    def skew(self) -> float:
        """How fast use falls from the most used key down, among those used often enough to tell."""
        uses = np.sort(self._counts.sum((1, 2)))[::-1]
        first, last = 0 if self._rate == 1 else 3, np.count_nonzero(uses >= _LEAST_USES)
        if last < first + 2:
            return 0.0
        places = np.unique(np.geomspace(first + 1, last, 64).astype(int))
        return max(-float(np.polyfit(np.log(places), np.log(uses[places - 1]), 1)[0]), 0.0)

    def drift(self) -> float | None:
        """How much more the stream's two halves differ than two random halves do, from 0 to 1."""
        middle = max(round(self.uses / 2 / self._period), 1)
        early, late = (half.sum(1, np.float64) for half in np.split(self._counts, [middle], 1))
        if not (early.sum(0).all() and late.sum(0).all()):
            return None

        def overlap(one: Array, other: Array) -> float:
            return float(np.minimum(one / one.sum(), other / other.sum()).sum())

        within = overlap(*early.T) + overlap(*late.T)
        across = overlap(early[:, 0], late[:, 0]) + overlap(early[:, 1], late[:, 1])
        return max(1 - across / within, 0.0) if within else None
