"""Synthetic ids, interactions, purchases and clicks."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from embertier.kernels.layout import Array

SKEW = 1.05
# The distinct ids in each column of Criteo's Kaggle log.
KAGGLE_SIZES = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
_BLOCK_ROWS = 1 << 15
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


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


def write_purchases(path: Path, customers: int, days: Iterable[int]) -> None:
    """Each buys one of 500 products a day, mostly from a shelf of 20 that is their favourite."""
    who, parts = np.arange(customers), []
    for day in days:
        random = np.random.default_rng(day)
        usual, other = 20 * (who % 25) + power_law(random, 20, customers), random.random(customers)
        bought = np.where(other < 0.7, usual, random.integers(500, size=customers))
        dates = np.full(customers, np.datetime64("2025-01-01") + day)
        parts.append(pa.table({"customer_id": who, "product_id": bought, "date": dates}))
    csv.write_csv(pa.concat_tables(parts), path)


def _hex(numbers: Array) -> Any:
    letters = _DIGITS[numbers[:, None] >> np.arange(28, -1, -4) & 15]
    return pa.array(letters.view("S8")[:, 0]).cast(pa.string())


def write_clicks(path: Path, rows: int, seed: int) -> None:
    """In Criteo's layout. Labels follow the ids and counts alike under every seed."""
    random = np.random.default_rng(seed)
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with pa.output_stream(str(path)) as file:
        for start in range(0, rows, _BLOCK_ROWS):
            size = min(_BLOCK_ROWS, rows - start)
            logs = random.normal(2, 1.5, (13, size))
            counts = [pa.array(np.expm1(log).astype(int), mask=log < 0) for log in logs]
            draws = [power_law(random, count, size) for count in KAGGLE_SIZES]
            ids = np.array(
                [(column + (i << 24)) * 0x9E3779B1 % 2**32 for i, column in enumerate(draws)]
            )
            effects = np.sin(ids % 1000)
            logits = (
                0.3 * effects.sum(0) + effects[0] * effects[4] + 0.3 * (logs[0] - logs[1]) - 1.5
            )
            labels = (random.logistic(size=size) < logits).astype(np.int8)
            columns = [labels, *counts, *map(_hex, ids)]
            csv.write_csv(pa.record_batch(columns, [""] * len(columns)), file, options)
