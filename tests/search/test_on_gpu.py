from contextlib import nullcontext
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

import embertier as et
from benchmarks import gpu as benchmark
from embertier.kernels import reference
from tests.search.test_freshness import World
from tests.searching import assert_exact, by_int8_alone, indexed

pytestmark = pytest.mark.gpu
random = np.random.default_rng(0)


@pytest.fixture
def store(path, device):
    with et.open(path, gpu="8MiB", device=device) as store:
        yield store


def on(device, values):
    return torch.tensor(values, dtype=torch.float32, device=device)


@pytest.mark.parametrize(("dim", "metric", "k"), [(5, "dot", 3), (70, "cosine", 300)])
def test_int8_scores_equal_the_cpus_and_the_reference(store, device, dim, metric, k):
    rows, queries = (random.normal(size=(n, dim)).astype(np.float32) for n in (8000, 18))
    index = indexed(store, rows, metric)
    hits, on_host = (by_int8_alone(index, given, k) for given in (on(device, queries), queries))
    assert index.stats()["bytes"]["gpu"] > rows.size
    assert hits.keys.device.type == device
    assert np.array_equal(hits.keys.cpu(), on_host.keys)
    assert np.array_equal(hits.scores.cpu(), on_host.scores)
    expected = -np.sort(-reference.estimates(queries, rows, metric == "cosine"))[:, :k]
    np.testing.assert_allclose(on_host.scores, expected, rtol=1e-6)


@pytest.mark.parametrize("k", [2, 7000])
def test_filters_exclusions_and_floods_of_ties_are_exact(store, device, k):
    rows, queries, keys = (
        -np.abs(random.normal(size=(6000, 9))),
        np.abs(random.normal(size=(3, 9))),
        np.arange(6000),
    )
    rows[500:5500] = 0
    index = indexed(store, rows, n=keys % 7)
    options = {"where": [None, "n = 3", "n > 9"], "exclude": [[500, 502], [], [1]]}
    eligible = np.array([~np.isin(keys, [500, 502]), keys % 7 == 3, keys < 0])
    assert_exact(
        index.search(on(device, queries), k, 1, **options), queries, keys, rows, "dot", eligible
    )


def test_an_estimate_of_a_cosine_stays_within_its_range(store, device):
    rows = random.normal(size=(50, 8)).astype(np.float32)
    index = indexed(store, np.concatenate([rows, -rows]), "cosine")
    scores = by_int8_alone(index, on(device, rows), 101).scores
    assert (scores.max(), scores[:, :100].min(), scores[:, 100].max()) == (1, -1, -torch.inf)


@pytest.mark.slow
def test_indexes_share_the_budget_with_rows_and_one_too_large_stays_on_the_host(path, device):
    with et.open(path, gpu="1MiB", device=device) as store:
        tables = {
            name: random.normal(size=(size, 8)).astype(np.float32)
            for name, size in [("a", 3000), ("b", 900), ("c", 20_000)]
        }
        indexes = {name: indexed(store, rows, name=name) for name, rows in tables.items()}
        for name in "abcab":
            rows = tables[name]
            assert np.array_equal(store["c"].lookup(range(20_000)), tables["c"])
            assert_exact(
                indexes[name].search(on(device, rows[:2]), 5, 1), rows[:2], range(len(rows)), rows
            )
        placed = [index.stats()["bytes"]["gpu"] > 0 for index in indexes.values()]
        assert placed == [True, True, False]
        assert sum(table["bytes"]["gpu"] for table in store.stats().values()) <= 1 << 20


def test_rows_that_change_on_the_device_show_in_the_next_search(store, device):
    index = indexed(store, np.eye(3))
    store["t"].lookup(range(3))
    store["t"].upsert([2], on(device, [[5, 0, 0]]))
    for queries in (on(device, [[1, 0, 0]]), [[1, 0, 0]]):
        assert index.search(queries, 1).scores == 5


def test_a_random_history_equals_brute_force(path, device):
    class OnDevice(World):
        def ask(self, index, queries, *arguments, **options):
            return index.search(on(device, queries), *arguments, **options)

    OnDevice(path, 1, gpu="2MiB", device=device).live(40)


def test_the_benchmark_runs(tmp_path, device):
    (result,) = benchmark.compare_search(tmp_path, device, 2000, 20, 4, rounds=1)
    assert result.ours > 0


def test_a_copy_that_moves_after_its_delta_grew_stays_in_bounds(store, device):
    rows = random.normal(size=(1800, 4)).astype(np.float32)
    index, query = indexed(store, rows[:1000]), on(device, rows[:1])
    for stop in (1600, 1700):
        store["t"].upsert(range(1000, stop), rows[1000:stop])
        index.search(query)
    indexed(store, rows, name="other").search(query)
    assert_exact(index.search(query, 5, 1), rows[:1], range(1700), rows[:1700])


def test_true_scores_have_the_cpus_bits_and_no_candidate_comes_to_the_host(store, device, fake):
    rows, queries = (random.normal(size=(n, 23)).astype(np.float32) for n in (900, 5))
    index, queries[2] = indexed(store, rows, "cosine", n=np.arange(900) % 7), 0
    wanted, sizes = index.search(queries, 200, 1, where="n > 1"), []
    for k in (200, 1, 200):
        with fake.counting() if fake else nullcontext() as log:
            hits = index.search(on(device, queries[:2]), k, 1, where="n > 1")
        sizes.append(log.bytes if fake else 0)
    assert sizes[1] == sizes[2] < 1024
    hits = index.search(on(device, queries), 200, 1, where="n > 1")
    assert np.array_equal(hits.keys.cpu(), wanted.keys)
    assert np.array_equal(hits.scores.cpu(), wanted.scores)


NUMBERS = [-(2**63), -129, -1, 0, 0.1, 1, 127, 255, 2**24 + 1, 2**63 - 1, 2**64 - 1, 1e300, np.inf]
COLUMNS = {
    "tiny": pa.array([-128, -1, 0, 127, None], pa.int8()),
    "byte": pa.array([0, 1, 127, 255, None], pa.uint8()),
    "huge": pa.array([0, 2**63 - 1, 2**63, 2**64 - 1, None], pa.uint64()),
    "long": pa.array([-(2**63), -1, 2**24 + 1, 2**63 - 1, None]),
    "real": pa.array([-np.inf, 0.1, 2**24, np.inf, None], pa.float32()),
    "price": pa.array([Decimal(text) for text in ("-1.00", "0.10", "1", "255")] + [None]),
    "wide": pa.array([Decimal(10**30), Decimal(1), Decimal(0), Decimal(-1), None]),
    "word": pa.array(["b", "a", "c", "a", None]),
    "tags": pa.array([["a", "b"], [], ["c", None], ["b"], None]),
    "day": pa.array([date(2020, 1, n) for n in range(1, 5)] + [None]),
}


@pytest.mark.slow
def test_filters_on_the_device_let_through_what_the_hosts_do(store, device):
    index = indexed(store, np.ones((5, 1)), **COLUMNS)
    cases = [
        (f"{name} {sign} :v", value)
        for name in list(COLUMNS)[:7]
        for sign in ("<", "<=", "=", ">=", ">")
        for value in NUMBERS
    ]
    cases += [(f"NOT {name} IN :v", NUMBERS) for name in list(COLUMNS)[:7]]
    cases += [(f"word {sign} :v", "b") for sign in ("<", "!=", ">=")]
    cases += [("tags IN :v", ["a", "c"]), ("tags != :v", "b"), ("day > :v", "2020-01-02")]
    cases += [("tiny < byte OR word IS NULL", 0), ("NOT tags IS NULL AND key > 0 AND 1 = 1", 0)]
    for _ in ("as they were", "changed"):
        options = {"where": [text for text, _ in cases], "params": [{"v": v} for _, v in cases]}
        queries = np.ones((len(cases), 1), np.float32)
        got, wanted = (index.search(q, 9, 1, **options) for q in (on(device, queries), queries))
        assert np.array_equal(got.counts.cpu(), wanted.counts)
        assert np.array_equal(got.keys.cpu(), wanted.keys)
        fill_in, cases = {"key": [0, 9], "word": ["d", "b"], "tags": [["c"], ["a"]]}, cases[-8:]
        store["t"].upsert([9], [[1]])
        index.set_attributes(fill_in)
    assert len(store._backend.indexes.live("t").loaded.on_device.columns) >= 4
