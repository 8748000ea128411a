"""Lookups from a table ten times the RAM tier."""

import json
import statistics
import subprocess
import time

import numpy as np

import embertier as et
from benchmarks import pagecache
from benchmarks.measure import Result, race, speed
from benchmarks.peers import Lmdb, RocksDb
from benchmarks.workload import BATCH, DIM, ROWS

BUDGET_BYTES = ROWS * DIM * 4 // 10
_COLD_KEYS = 16_384


def _open(work, folder):
    return et.open(work.store(folder), ram=BUDGET_BYTES, threads=1, readonly=True)


def _run(work, store, batches):
    """Look up fresh batches, and give their hit rate."""
    before = store.stats()["t"]["hits"]["ram"]
    for _ in range(batches):
        store["t"].lookup(work.keys[work.draw()])
    return (store.stats()["t"]["hits"]["ram"] - before) / (batches * BATCH)


def page_cache(work, folder):
    store = _open(work, folder)
    peers = Lmdb(work, folder), *(RocksDb(work, folder, BUDGET_BYTES, t) for t in (True, False))
    for contender in (store["t"], *peers):
        work.read_all(contender)
        (batch,) = work.batches(1)
        assert np.array_equal(contender.lookup(batch[1]), work.rows[batch[0]])
    _run(work, store, 100)
    ours, *theirs = race(
        [contender.lookup for contender in (store["t"], *peers)],
        lambda: [keys for _, keys in work.batches(10)],
        rounds=9,
    )
    for peer in peers:
        peer.close()
    case = "RAM holds 10%, files in the page cache"
    targets = {"LMDB": 7, "RocksDB, tuned": 18, "RocksDB, default options": 18}
    for (peer, target), seconds in zip(targets.items(), theirs, strict=True):
        yield speed(case, peer, BATCH, (ours, seconds), target)


def hit_rate(work, folder):
    store = _open(work, folder)
    best = work.cumulative[BUDGET_BYTES // (DIM * 4) - 1]

    def result(case, batches, target):
        rate = _run(work, store, batches)
        return Result(case, "the best fixed set", 100 * rate, 100 * best, "% hits", target)

    _run(work, store, 300)
    yield result("Hit rate at 10%", 50, 0.96)
    work.read_all(store["t"])
    yield result("The batch after a lookup of every row", 1, 0.93)
    _run(work, store, 100)
    work.reshuffle()
    _run(work, store, 100)
    yield result("100 batches after popularity is reshuffled", 1, 0.93)


def partly_cached(work, folder):
    """Each side reads until the page cache holds its share, as under a limit on memory.

    So it has the pages that were used last. Those that a batch adds are evicted before the next.
    LMDB has no cache of its own, so its share is larger by our budget.
    """
    store, peer, sides = _open(work, folder), Lmdb(work, folder), []
    _run(work, store, 100)
    ours = store["t"], sorted((work.store(folder) / "data").glob("*.seg")), 0
    for reader, files, more_bytes in (ours, (peer, [folder / "lmdb/data.mdb"], BUDGET_BYTES)):
        share = 0.5 + more_bytes / sum(path.stat().st_size for path in files)
        (mapped := pagecache.Mapped(files)).empty()
        assert mapped.cached().mean() < 0.05
        while (kept := mapped.cached()).mean() < share:
            reader.lookup(work.keys[work.draw(BATCH // 4)])
        sides.append((reader, mapped, kept, []))
    for rows, keys in work.batches(15):
        for reader, mapped, kept, seconds in sides:
            mapped.keep_only(kept)
            assert mapped.cached().mean() < kept.mean() + 0.005
            began = time.perf_counter()
            got = reader.lookup(keys)
            seconds.append(time.perf_counter() - began)
            assert np.array_equal(got, work.rows[rows])
    peer.close()
    store.close()
    medians = [statistics.median(seconds) for *_, seconds in sides]
    yield speed("RAM holds 10%, and the page cache half of the files", "LMDB", BATCH, medians, 4)


def _fio_iops(files):
    command = ["fio", "--name=peer", "--readonly", "--rw=randread", "--bs=4k", "--iodepth=64"]
    command += ["--ioengine=libaio", "--direct=1", "--runtime=1", "--time_based", "--randrepeat=0"]
    command += ["--output-format=json", "--filename=" + ":".join(map(str, files))]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return json.loads(output)["jobs"][0]["read"]["iops"]


def cold(work, folder):
    """Each round reads 6% of the pages, so that nearly every key needs the device."""
    files = sorted((work.store(folder) / "data").glob("*.seg"))
    ours, theirs = [], []
    for _ in range(8):
        pagecache.drop(files)
        rows = work.random.choice(ROWS, _COLD_KEYS + 64, replace=False)
        with _open(work, folder) as store:
            store["t"].lookup(work.keys[rows[:64]])  # reads the directories, once for each open
            began = time.perf_counter()
            got = store["t"].lookup(work.keys[rows[64:]])
            ours.append(_COLD_KEYS / (time.perf_counter() - began))
        assert np.array_equal(got, work.rows[rows[64:]])
        theirs.append(_fio_iops(files))
    rates = (statistics.median(rates[1:]) / 1e3 for rates in (ours, theirs))
    yield Result("Cold files, uniform keys", "fio, 4 KiB at depth 64", *rates, "k reads/s", 0.8)
