"""The synthetic table and key streams that every benchmark shares."""

from pathlib import Path

import numpy as np

import embertier as et

ROWS, DIM, BATCH, SKEW = 4_000_000, 64, 65_536, 1.05


class Workload:
    """Random 64-bit keys whose popularity follows Zipf's law. Row i belongs to keys[i]."""

    def __init__(self, rows=ROWS, seed=0):
        self.random = np.random.default_rng(seed)
        self.keys = self.random.integers(-(2**63), 2**63, rows)
        self.rows = self.random.standard_normal((rows, DIM), np.float32)
        weights = np.arange(1, rows + 1) ** -SKEW
        self.cumulative = np.cumsum(weights / weights.sum())
        self.reshuffle()

    def reshuffle(self):
        self._by_popularity = self.random.permutation(len(self.keys))

    def draw(self, size=BATCH):
        """A fresh batch of row numbers."""
        places = np.searchsorted(self.cumulative[:-1], np.sort(self.random.random(size)))
        return self.random.permutation(self._by_popularity[places])  # sorted only to search faster

    def batches(self, count, size=BATCH):
        """Fresh batches of (row numbers, keys)."""
        return [(rows, self.keys[rows]) for rows in (self.draw(size) for _ in range(count))]

    def store(self, folder: Path, dtype="float32"):
        """The path of a compacted store with the table "t"."""
        path = folder / dtype
        if not path.exists():
            with et.open(path, ram="64MiB") as store:
                store.create_table("t", DIM, dtype).upsert(self.keys, self.rows)
        return path

    def read_all(self, table):
        for start in range(0, len(self.keys), BATCH):
            table.lookup(self.keys[start : start + BATCH])
