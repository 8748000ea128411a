"""Synthetic ids and interactions."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from embertier.kernels.layout import Array

SKEW = 1.05


def power_law(random: np.random.Generator, count: int, size: int) -> Array:
    """Numbers below `count`, whose popularity falls with their size."""
    shares = random.random(size) * (1 - (count + 1) ** (1 - SKEW))
    numbers: Array = ((1 - shares) ** (1 / (1 - SKEW)) - 1).astype(np.int64).clip(0, count - 1)
    return numbers


def write_interactions(path: Path, users: int, items: int, length: int, seed: int) -> None:
    """Each user takes `length` items from one topic of 100, half of the time its popular ones."""
    random, shape = np.random.default_rng(seed), (users, length)
    popular = power_law(random, 100, users * length).reshape(shape)
    places = np.where(random.random(shape) < 0.5, popular, random.integers(100, size=shape))
    taken = 100 * random.integers(items // 100, size=(users, 1)) + places
    csv.write_csv(pa.table({"user": np.arange(users).repeat(length), "item": taken.ravel()}), path)
