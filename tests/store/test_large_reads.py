"""A large read goes in pieces: with the bits and the counts of a whole one, in bounded memory."""

import tracemalloc

import numpy as np
import pytest

import embertier as et
from embertier.store.tiers import pieces
from tests.expected import as_stored, assert_same_bits, fill, rows_for

STORED, CACHED = 300, 100


def pooled(rows, offsets, weights, mode):
    sums = np.zeros((len(offsets) - 1, rows.shape[1]), np.float32)
    for bag, members in enumerate(map(range, offsets[:-1], offsets[1:])):
        for i in members:
            sums[bag] += rows[i] * (np.float32(1) if weights is None else weights[i])
        sums[bag] /= np.float32(max(len(members), 1) if mode == "mean" else 1)
    return sums


@pytest.mark.parametrize("gpu", [None, pytest.param("1MiB", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("lengths", "known", "dtype", "mode"),
    [
        ([0, 0, 3, 130, 0, 1, 70, 0], STORED + 20, "int8", "mean"),
        ([200], STORED + 20, "float32", "sum"),
        ([5, 0, 11] * 12, STORED + 20, "float32", "mean"),
        ([5, 0, 11] * 12, CACHED + 8, "float32", "sum"),
        ([0, 200], CACHED, "float32", "mean"),
    ],
    ids=["long bags", "one bag", "many misses", "few misses", "no miss"],
)
def test_pieces_give_the_bits_and_the_hits_of_a_whole_call(
    path, monkeypatch, gpu, lengths, known, dtype, mode
):
    random, offsets = np.random.default_rng(0), np.cumsum([0, *lengths])
    keys = random.integers(0, known, offsets[-1])
    weights = random.normal(size=len(keys)).astype(np.float32) if mode == "sum" else None
    rows = np.where(keys[:, None] < STORED, as_stored(dtype, rows_for(keys, 64)), np.float32(0.3))
    with et.open(path) as store:
        fill(store, "t", np.arange(STORED), 64, dtype=dtype, default=0.3)
    monkeypatch.setattr(pieces, "HELD_BYTES", 8192)
    if gpu:
        monkeypatch.setattr("embertier.store.tiers.gpu.tier._STAGED_BYTES", 8192)
    reads = [(lambda t: t.pool(keys, offsets, mode, weights), pooled(rows, offsets, weights, mode))]
    for read, wanted in reads if gpu else [*reads, (lambda t: t.lookup(keys), rows)]:
        placement = {"t": "gpu+disk"} if gpu else None
        with et.open(path, ram="1MiB", gpu=gpu, placement=placement, readonly=True) as store:
            store["t"].prefetch(np.arange(CACHED)).result()
            assert_same_bits(read(store["t"]), wanted)
            hits = store.stats()["t"]["hits"]
            counts = np.histogram(keys, [0, CACHED, STORED, 2 * STORED])[0].tolist()
            assert [hits["gpu" if gpu else "ram"], hits["disk"], hits["missing"]] == counts


@pytest.mark.parametrize("bags", [1, 50])
def test_rows_that_miss_the_cache_are_not_all_held_at_once(path, monkeypatch, bags):
    keys, dim = np.arange(10_000), 512  # 20 MB
    monkeypatch.setattr(pieces, "HELD_BYTES", 1 << 20)
    with et.open(path, ram="1MiB") as store:
        table, out = fill(store, "t", keys, dim), np.empty((len(keys), dim), np.float32)
        offsets = np.arange(bags + 1) * (len(keys) // bags)
        for read in (lambda: table.pool(keys, offsets), lambda: table.lookup(keys, out)):
            read()  # which loads the kernels
            tracemalloc.start()
            read()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 3 << 20
        assert_same_bits(out, rows_for(keys, dim))
