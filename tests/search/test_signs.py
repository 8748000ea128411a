"""Indexes of one bit a value."""

import numpy as np
import pytest

import embertier as et
from benchmarks.items import Topics
from tests.searching import assert_exact, recall_of

SIZE = 40_000


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    data, keys = Topics(dim=128, topics=200), np.arange(SIZE)
    rows, path = data.items(SIZE), tmp_path_factory.mktemp("signs")
    with et.open(path) as store:
        store.create_table("t", 128).upsert(keys, rows)
        store.create_index("t", attributes={"key": keys, "n": keys % 1000}, bits=1)
    return path, rows, data.queries(200)


@pytest.mark.parametrize("k", [1, 10, 500])
def test_recall_holds_in_few_bytes(world, k):
    path, rows, queries = world
    with et.open(path, readonly=True, ram="4MiB") as store:
        index = store.index("t")
        assert (index.bits, 24 * SIZE < index.stats()["bytes"]["ram"] <= 36 * SIZE) == (1, True)
        for most in (1000, 100, 20):
            hits = index.search(queries, k, where=f"n < {most}")
            assert recall_of(hits, queries, rows, "dot", np.arange(SIZE) % 1000 < most) >= 0.93
        exact = np.take_along_axis(queries @ rows.T, hits.keys, 1)
        np.testing.assert_allclose(hits.scores, exact, atol=1e-5)


def test_it_reads_few_rows_and_follows_writes(world):
    path, rows, queries = world
    with et.open(path) as store:
        index, before = store.index("t"), sum(store.stats()["t"]["hits"].values())
        best = index.search(queries).keys[:, 0]
        assert sum(store.stats()["t"]["hits"].values()) - before < len(queries) * SIZE / 50
        store["t"].upsert([SIZE], 9 * queries[:1])
        store["t"].delete(best[1:])
        hits = index.search(queries)
        assert (hits.keys[0, 0], np.isin(hits.keys, best[1:]).any()) == (SIZE, False)
        kept = ~np.isin(np.arange(SIZE + 1), [*best[1:], *hits.keys[2]])
        exact = index.search(queries[:9], 20, 1, exclude=[hits.keys[2]] * 9)
        assert_exact(exact, queries[:9], np.arange(SIZE + 1), [*rows, 9 * queries[0]], "dot", kept)
        with pytest.raises(et.Error, match="has bits=1, not 8"):
            store.create_index("t", bits=8, exist_ok=True)
        with pytest.raises(et.Error, match="8 or 1"):
            store.create_index("t", bits=4, exist_ok=True)
        store.rollback()


@pytest.mark.parametrize(("dim", "metric"), [(3, "dot"), (20, "cosine"), (300, "dot")])
def test_any_dim_and_metric(empty, dim, metric):
    data = Topics(dim=dim, topics=50)
    rows, queries = data.items(9000), data.queries(100)
    rows[:50] = 0
    empty.create_table("t", dim).upsert(np.arange(9000), rows)
    index = empty.create_index("t", metric, bits=1)
    assert recall_of(index.search(queries), queries, rows, metric) >= 0.93
    assert index.search(0 * queries[0], 3).keys.tolist() == [[0, 1, 2]]


def test_estimates_beyond_any_cosine_do_not_end_a_search(empty):
    rows = (np.random.default_rng(1).normal(size=(9100, 32)) + 30).astype(np.float32)
    empty.create_table("t", 32).upsert(np.arange(9000), rows[:9000])
    index = empty.create_index("t", "cosine", bits=1)
    for k in (1, 2000):
        assert recall_of(index.search(rows[9000:], k), rows[9000:], rows[:9000], "cosine") >= 0.93
