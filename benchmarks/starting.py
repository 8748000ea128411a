"""How long the first use takes in a process that has no saved kernels."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import embertier as et
from benchmarks.measure import Result

_KEYS, _ROWS = np.arange(5000), np.random.default_rng(0).standard_normal((5000, 32), np.float32)


def _lookups(path):
    with et.open(path) as store:
        store.create_table("t", 32).upsert(_KEYS, _ROWS)
    with et.open(path) as store:
        store["t"].lookup(_KEYS)
        store["t"].pool(_KEYS, [0, len(_KEYS)])


def _training(path):
    import torch

    from embertier import nn, optim

    with et.open(path) as store:
        bag = nn.EmbeddingBag(store.create_table("t", 32))
        optimizer = optim.RowwiseAdagrad(bag)
        for _ in range(2):
            bag(torch.arange(64).view(8, 8)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def _search(path):
    with et.open(path) as store:
        store.create_table("t", 32).upsert(_KEYS, _ROWS)
        store.create_index("t").search(_ROWS[:3], 10)


_USES = {"lookups": _lookups, "training": _training, "search": _search}


def first_use(_work, folder):
    """Whole programs, which write a small table and use it."""
    for use in _USES:
        saved, seconds = {"NUMBA_CACHE_DIR": str(folder.absolute() / f"kernels-{use}")}, []
        for _ in range(2):
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", __name__, use], env=os.environ | saved, check=True
            )
            seconds.append(time.perf_counter() - began)
        yield Result(f"The first program with {use}", "its next run", *seconds, "s", None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _USES[sys.argv[1]](Path(scratch, "store"))
