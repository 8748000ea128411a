"""The growth of anonymous memory as a table is written, read, compacted, scanned and trained."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

import embertier as et
from benchmarks.measure import Result

MIB = 1 << 20


def _anonymous_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("RssAnon:")[1].split()[0])


def _exercise(path, budget_bytes, dim, rows):
    random, step = np.random.default_rng(0), 8192
    with et.open(path, ram=budget_bytes) as store:
        table = store.create_table("t", dim)
        for start in range(0, rows, step):
            keys = np.arange(start, min(start + step, rows))
            table.upsert(keys, np.repeat(keys[:, None].astype(np.float32), dim, axis=1))
        store.commit()
        for _ in range(min(rows // step, 1000)):
            table.lookup(random.integers(0, rows, step))
        table.pool(keys, [0, len(keys)])
        table.delete(keys)
        store.commit()
        store.compact()
        assert sum(len(keys) for keys, _ in table.scan()) == len(table)


def _train(path, budget_bytes, dim, rows):
    """Every row is made in a first pass, and rows from all over are updated in a second."""
    from embertier import nn, optim

    random, step = np.random.default_rng(0), 4096
    in_order = (np.arange(start, start + step) for start in range(0, rows, step))
    at_random = (random.integers(0, rows, step) for _ in range(min(rows // step, 300)))
    with et.open(path, ram=budget_bytes) as store:
        layer = nn.Embedding(store.create_table("t", dim))
        optimizer = optim.RowwiseAdagrad(layer)
        for batches in (in_order, at_random):
            for keys in nn.lookahead(batches, layer):
                layer(keys).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            nn.save(store, layer, optimizer)
        assert len(layer.table) >= rows


def _peak_growth(work, folder, budget_bytes, dim, rows):
    work(folder / "compile", MIB, dim, 100_000 if dim < 8 else 20_000)
    before = peak = _anonymous_bytes()
    worker = threading.Thread(target=work, args=(folder / "run", budget_bytes, dim, rows))
    worker.start()
    while worker.is_alive():
        peak = max(peak, _anonymous_bytes())
        worker.join(0.002)
    with et.open(folder / "run", readonly=True) as store:
        assert store.version == 2
    return peak - before


def measure(folder, budget_bytes, dim, rows, work="store"):
    """Bytes of growth, in a process of its own."""
    arguments = map(str, (work, folder, budget_bytes, dim, rows))
    command = [sys.executable, "-m", "benchmarks.memory", *arguments]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def bound(budget_bytes):
    return 1.1 * budget_bytes + 64 * MIB


def memory(_work, folder):
    budget_bytes = 128 * MIB
    for dim, rows in ((1, 4_000_000), (1, 40_000_000), (128, 300_000), (128, 3_000_000)):
        growth = measure(folder / f"memory-{dim}-{rows}", budget_bytes, dim, rows)
        case = f"Memory growth, budget 128 MiB, {rows:,} rows of dim {dim}"
        figures = growth / MIB, bound(budget_bytes) / MIB
        yield Result(case, "1.1 budgets + 64 MiB", *figures, "MiB", 1, at_most=True)


def training_memory(_work, folder):
    budget_bytes = 64 * MIB
    growth = measure(folder / "trained", budget_bytes, 64, 20 * budget_bytes // 256, "training")
    case = "Training a table twenty times a budget of 64 MiB"
    figures = (growth, bound(budget_bytes))
    yield Result(case, "1.1 budgets + 64 MiB", *(size / MIB for size in figures), "MiB", 1, True)


if __name__ == "__main__":
    chosen = {"store": _exercise, "training": _train}[sys.argv[1]]
    print(_peak_growth(chosen, Path(sys.argv[2]), *map(int, sys.argv[3:])))
