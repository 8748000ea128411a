"""Lookups from a table that fits in the RAM tier."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import torch

import embertier as et
from benchmarks.measure import race, speed
from benchmarks.peers import Lmdb
from benchmarks.workload import BATCH, DIM, ROWS

BAG, TABLES = 16, 26


def _resident(work, folder, dtype="float32", threads=1):
    store = et.open(work.store(folder, dtype), ram="2GiB", threads=threads, readonly=True)
    work.read_all(store["t"])
    return store["t"]


def float32(work, folder):
    table, weights = _resident(work, folder), torch.from_numpy(work.rows)

    def theirs(batch):
        return torch.index_select(weights, 0, torch.from_numpy(batch[0]))

    (batch,) = work.batches(1)
    assert np.array_equal(table.lookup(batch[1]), theirs(batch))
    seconds = race([lambda batch: table.lookup(batch[1]), theirs], lambda: work.batches(20))
    yield speed("All in RAM, float32", "`torch.index_select`", BATCH, seconds, 1.3)


def int8(work, folder):
    table, offsets = _resident(work, folder, "int8"), np.arange(0, BATCH + 1, BAG)
    # NumPy asks for huge pages and torch does not, so this copy gives the peer the same.
    packed = torch.ops.quantized.embedding_bag_byte_prepack(torch.from_numpy(work.rows))
    packed, bags = torch.from_numpy(packed.numpy().copy()), torch.from_numpy(offsets)

    def theirs(batch):
        return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            packed, torch.from_numpy(batch[0]), bags, include_last_offset=True
        )

    hashed, order = pd.Index(work.keys), np.argsort(work.keys)
    ordered = work.keys[order]

    def by_search(keys):
        """Keys are looked for in order, so that one search follows the last one's path."""
        rows, turn = np.empty_like(keys), np.argsort(keys)
        rows[turn] = order[np.searchsorted(ordered, keys[turn])]
        return rows

    contenders = [lambda batch: table.pool(batch[1], offsets), theirs]
    contenders += [
        lambda b, find=find: theirs([find(b[1])]) for find in (hashed.get_indexer, by_search)
    ]
    (batch,) = work.batches(1)
    for peer in contenders[1:]:
        assert np.allclose(table.pool(batch[1], offsets), peer(batch), atol=1e-4)
    ours, by_row, *by_key = race(contenders, lambda: work.batches(40))
    case = "All in RAM, int8, bags of 16"
    yield speed(case, "FBGEMM, by row number", BATCH, (ours, by_row), 0.6)
    finder = ("a hash map", "`searchsorted`")[np.argmin(by_key)]
    yield speed(case, f"{finder}, then FBGEMM", BATCH, (ours, min(by_key)), 2)


def threads(work, folder):
    one, two = (_resident(work, folder, threads=count) for count in (1, 2))
    contenders = [lambda batch, table=table: table.lookup(batch[1]) for table in (two, one)]
    seconds = race(contenders, lambda: work.batches(20))
    yield speed("Two threads share each call", "one thread", BATCH, seconds, 1.5)

    def call_all(batches):
        for _, keys in batches:
            one.lookup(keys)

    with ThreadPoolExecutor(2) as callers:
        seconds = race(
            [lambda both: list(callers.map(call_all, [both[:10], both[10:]])), call_all],
            lambda: [work.batches(20)],
        )
    yield speed("Two threads make their own calls", "one thread", 20 * BATCH, seconds, 1.5)


def small_calls(work, folder):
    table, peer = _resident(work, folder), Lmdb(work, folder)
    (batch,) = work.batches(1, 64)
    assert np.array_equal(table.lookup(batch[1]), peer.lookup(batch[1]))
    ours, *theirs = race(
        [table.lookup, peer.lookup, lambda keys: peer.lookup(keys, dedupe=False)],
        lambda: list(work.keys[work.draw(64 * 4000)].reshape(-1, 64)),
    )
    peer.close()
    yield speed("64 keys a call, all in RAM", "LMDB", 64, (ours, min(theirs)), 4)


def many_tables(work, folder):
    one, share = _resident(work, folder), ROWS // TABLES
    with et.open(folder / "tables", ram="2GiB", threads=1) as store:
        for i in range(TABLES):
            span = slice(i * share, (i + 1) * share)
            store.create_table(f"t{i}", DIM).upsert(work.keys[span], work.rows[span])

        def make_batch():
            # Both sides read the same rows: 128 from each table's share.
            drawn = work.draw(128 * TABLES * 40)
            parts = [work.keys[drawn[drawn // share == i][:128]] for i in range(TABLES)]
            assert all(len(part) == 128 for part in parts)
            return {f"t{i}": part for i, part in enumerate(parts)}, np.concatenate(parts)

        seconds = race(
            [lambda batch: store.lookup(batch[0]), lambda batch: one.lookup(batch[1])],
            lambda: [make_batch() for _ in range(60)],
        )
        store.rollback()
    yield speed("26 tables of 128 keys in one call", "one table", 128 * TABLES, seconds, 0.8)
