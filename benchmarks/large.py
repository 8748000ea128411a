"""A synthetic store a tenth larger than this machine's memory, and a tenth and a hundredth of it.

Each is written, looked up, trained, compacted and served under one budget, by a process of its own.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import embertier as et
from benchmarks import services
from benchmarks.serving import lookups_at
from embertier.formats.synthetic import power_law

_DIM, _RAM, _BATCH, _SECONDS, _SPREAD = 128, "2GiB", 65_536, 10, 0x5851F42D4C957F2D
_COMMIT_BATCHES = 64


def _rows(keys):
    return (keys[:, None] >> 44).astype(np.float32) + np.arange(_DIM, dtype=np.float32)


def _figure(file, name, pid="self"):
    return int(Path(f"/proc/{pid}/{file}").read_text().split(name)[1].split()[0])


def _timed(work, rows, size, check=None):
    """Thousands of keys a second, and p50 and p99 in ms, after as long a time of warming up."""
    random, taken = np.random.default_rng(size), []
    for _ in range(2):
        taken, end = [], time.perf_counter() + _SECONDS
        while time.perf_counter() < end:
            keys = power_law(random, rows, size) * _SPREAD
            began, result = time.perf_counter(), work(keys)
            taken.append(time.perf_counter() - began)
            assert not check or np.array_equal(result, check(keys))
    p50, p99 = 1e3 * np.quantile(taken, [0.5, 0.99])
    return f"{size / np.mean(taken) / 1e3:,.0f}; {p50:.1f}; {p99:.1f}"


def _write(path, rows):
    began, before = time.perf_counter(), _figure("io", "wchar:")
    with et.open(path, ram=_RAM) as store:
        table = store.create_table("t", _DIM)
        for i, start in enumerate(range(0, rows, _BATCH), 1):
            keys = np.arange(start, min(start + _BATCH, rows)) * _SPREAD
            table.upsert(keys, _rows(keys))
            if not i % _COMMIT_BATCHES:
                store.commit()
    yield "Written, thousand rows a second", f"{rows / (time.perf_counter() - began) / 1e3:,.0f}"
    yield "Write amplification", f"{(_figure('io', 'wchar:') - before) / (4 * _DIM * rows):.1f}"


def _train(store, rows):
    from embertier import nn, optim

    optimizer = optim.RowwiseAdagrad(layer := nn.EmbeddingBag(store["t"]))

    def step(keys):
        layer(keys.reshape(-1, 16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return _timed(step, rows, 4096)


def _stages(path, rows):
    yield from _write(path, rows)
    began = time.perf_counter()
    with et.open(path, ram=_RAM) as store:
        yield "Opening, ms", f"{1e3 * (time.perf_counter() - began):.0f}"
        yield "Lookups of 4,096 keys", _timed(store["t"].lookup, rows, 4096, _rows)
        yield "Training steps of 4,096 keys", _train(store, rows)
        store.commit()
        began = time.perf_counter()
        store.compact()
        yield "Compacting, s", f"{time.perf_counter() - began:.1f}"
        assert len(store["t"]) == rows
    yield "On disk, GB", f"{sum(file.stat().st_size for file in path.rglob('*')) / 1e9:.1f}"
    with services.server(path, "--model", "m", "--ram", _RAM) as server:
        yield "HTTP lookups of 1,024 keys", _timed(lookups_at(server.http, _DIM), rows, 1024)
        server.terminate()
        server.wait()


def measure(folder, rows):
    peak, result = 0, {"Rows": f"{rows:,}"}

    def watch():
        nonlocal peak
        while True:
            peak = max(peak, _figure("status", "RssAnon:"))
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="large-", dir=folder) as scratch:
        for name, value in _stages(Path(scratch), rows):
            print(name, value, sep=": ", flush=True)
            result[name] = value
    return result | {"Peak anonymous memory with PyTorch, MiB": f"{peak / 1024:,.0f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("--folder", default=".", help="on a disk with twice the memory free")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.01, 0.1, 1])
    arguments = parser.parse_args()
    size = 1.1 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if shutil.disk_usage(arguments.folder).free < (needed := 1.8 * size * max(arguments.shares)):
        parser.error(f"this needs {needed / 1e9:.0f} GB of free disk")
    results = []
    for share in arguments.shares:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(
                pool.submit(measure, arguments.folder, int(share * size / (4 * _DIM))).result()
            )
    for name in results[0]:
        print("", name, *(result[name] for result in results), "", sep=" | ")
