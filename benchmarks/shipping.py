"""Snapshots beside AWS's own client on a real MinIO, and costs at 40 and at 40,000 segments."""

import multiprocessing
import os
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from unittest.mock import patch

import numpy as np

import embertier as et
from benchmarks import services
from benchmarks.measure import Result
from embertier.store.files import segment

DIM, STEP, SEGMENT_ROWS, COUNTS = 128, 250_000, 128, (40, 40_000)
_readers = {}


def _write(path, rows):
    random = np.random.default_rng(0)
    with et.open(path, ram="6GiB") as store:
        table = store.create_table("t", DIM)
        for start in range(0, rows, STEP):
            keys = np.arange(start, min(start + STEP, rows))
            table.upsert(keys, random.random((len(keys), DIM), np.float32))
        store.commit()
        store.compact()


def _timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def transfers(_work, folder):
    """The peer is boto3's transfer manager, which the AWS command line uses too."""
    from boto3.s3.transfer import TransferConfig, create_transfer_manager

    _write(path := folder / "shipped", 2_000_000)
    files, names = list((path / "data").iterdir()), map(str, count())
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    with (
        services.s3_server(folder / "minio") as s3,
        patch.dict(os.environ, s3.environment, clear=True),
    ):
        store, seconds = et.open(path, readonly=True), [[] for _ in range(4)]

        def copy(move):
            with create_transfer_manager(s3.client, TransferConfig()) as manager:
                for future in [move(manager, file) for file in files]:
                    future.result()

        def ours(name):
            url = f"s3://models/{name}"
            return _timed(store.snapshot, url), _timed(et.fetch, url, folder / "got")

        def theirs(name):
            (got := folder / "got").mkdir()
            up = _timed(copy, lambda m, f: m.upload(str(f), "models", f"{name}/{f.name}"))
            return up, _timed(
                copy, lambda m, f: m.download("models", f"{name}/{f.name}", str(got / f.name))
            )

        for turn in range(4):
            for which in (turn % 2, 1 - turn % 2):
                os.sync()
                for way, taken in enumerate((ours, theirs)[which](next(names))):
                    seconds[2 * way + which].append(taken)
                shutil.rmtree(folder / "got")
    speeds = [megabytes / statistics.median(taken[1:]) for taken in seconds]
    yield Result("Upload", "boto3", *speeds[:2], "MB/s", 0.8)
    yield Result("Download", "boto3", *speeds[2:], "MB/s", 0.8)
    shutil.rmtree(folder / "minio")


def _open(path):
    began = time.perf_counter()
    _readers[path] = et.open(path, ram="1MiB", threads=1, readonly=True)
    return time.perf_counter() - began


def _refresh(path):
    return _timed(_readers[path].refresh)


def _misses(path, keys):
    return _timed(_readers[path]["t"].lookup, keys)


def flat_costs(_work, folder):
    """The same rows, in large segments or in small ones. The reader is another process."""
    rows, random = COUNTS[1] * SEGMENT_ROWS, np.random.default_rng(0)
    paths = [folder / f"segments-{segments}" for segments in COUNTS]
    for path, segments in zip(paths, COUNTS, strict=True):
        sizes = {"MAX_RECORDS": rows // segments, "_BATCH_BYTES": SEGMENT_ROWS * (4 * DIM + 20)}
        with patch.multiple(segment, **sizes):
            _write(path, rows)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as reader:
        opening = [reader.submit(_open, path).result() for path in (paths[0], *paths)][1:]
        writers = [et.open(path, ram="64MiB", threads=1) for path in paths]
        assert tuple(store.stats()["t"]["segments"] for store in writers) == COUNTS
        for path in paths:  # so that every page is mapped
            for keys in np.array_split(random.permutation(rows), 50):
                reader.submit(_misses, path, keys).result()
        seconds = {name: ([], []) for name in ("A commit of 100 rows", "A refresh", "1,024 misses")}
        for turn in range(200):
            path, store = paths[which := turn % 2], writers[turn % 2]
            store["t"].upsert(random.integers(rows, size=100), random.random((100, DIM)))
            taken = [_timed(store.commit)]
            time.sleep(0.03)  # for any merge that it has set off
            taken.append(reader.submit(_refresh, path).result())
            taken.append(reader.submit(_misses, path, random.integers(rows, size=1024)).result())
            for both, value in zip(seconds.values(), taken, strict=True):
                both[which].append(value)
    for name, both in seconds.items():
        few, many = (1000 * statistics.median(taken) for taken in both)
        yield Result(f"{name}, at 40,000 segments", "At 40", many, few, "ms", 2, True)
    few, many = (1e6 * taken / segments for taken, segments in zip(opening, COUNTS, strict=True))
    yield Result("Opening, for each segment", "At 40", many, few, "µs", 1, True)
    for store, path in zip(writers, paths, strict=True):
        store.close()
        shutil.rmtree(path)
