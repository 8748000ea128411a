"""A synthetic click log in Criteo's layout, whose labels follow its ids and counts."""

import numpy as np
import pyarrow as pa
from pyarrow import csv

from embertier.formats.synthetic import power_law

# The distinct ids in each column of Criteo's Kaggle log.
KAGGLE_SIZES = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
_BLOCK_ROWS = 1 << 15
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def _hex(numbers):
    letters = _DIGITS[numbers[:, None] >> np.arange(28, -1, -4) & 15]
    return pa.array(letters.view("S8")[:, 0]).cast(pa.string())


def write_clicks(path, rows, seed):
    """Logs of different seeds come from one world, so one can test a model of another."""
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
