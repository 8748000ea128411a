"""The disk tier, which is the last: it has every row that is not dirty in a cache."""

from embertier.kernels.layout import Array
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import Column
from embertier.store.tiers.tier import Stored


class DiskTier:
    def read(self, column: Column, keys: Array, workers: Workers) -> Stored:
        return Stored(*column.disk.read(keys, workers))
