from decimal import Decimal

import numpy as np
import pytest

import embertier as et
from benchmarks.launching import on_ranks
from embertier import distributed
from tests.searching import assert_exact, recall_of

KEYS = np.arange(-1500, 1500)
ROWS = np.random.default_rng(0).integers(-2, 1, (len(KEYS), 6)).astype(np.float32)  # many ties
YEARS = np.where(KEYS % 11, 1900 + KEYS % 120, np.nan)
CENTS = KEYS + 1500
PRICES = [Decimal(cents) / 100 for cents in CENTS.tolist()]
FILTERS = {
    None: True,
    "year >= :y": YEARS >= 2000,
    "NOT year >= 1910 OR key = 3": (YEARS < 1910) | (KEYS == 3),
    "year IS NULL OR year IN (1950, 2019.0)": np.isnan(YEARS) | np.isin(YEARS, [1950, 2019]),
    "year != 1950 AND year < 1960.5": (YEARS != 1950) & (YEARS < 1960.5),
    "year > 3000": False,
}


def check(index, rank, rows=ROWS):
    queries = np.random.default_rng(rank).integers(0, 3, (5 * rank + len(FILTERS), 6))
    for where, eligible in FILTERS.items():
        for k in (3, 300):
            hits = index.search(queries, k, 1, where=where, params={"y": 2000})
            assert_exact(hits, queries, KEYS, rows, eligible=eligible)
    queries, left_out = queries[: len(FILTERS)], KEYS[::2]
    options = {"where": list(FILTERS), "params": {"y": 2000}, "exclude": [left_out] * len(queries)}
    eligible = [mask & ~np.isin(KEYS, left_out) for mask in FILTERS.values()]
    assert_exact(index.search(queries, 50, 1, **options), queries, KEYS, rows, eligible=eligible)
    assert_exact(hits := index.similar([0], 9, 1), rows[KEYS == 0], KEYS, rows, eligible=KEYS != 0)
    assert hits.to_arrow().column_names == ["query", "key", "score", "year"]
    with pytest.raises(ValueError, match="no attribute"):
        index.search(queries, where="yaer > 1 AND year > 3000")
    assert index.stats()["rows"] == len(KEYS)


def build(rank, size, path, sharding):
    with distributed.open(path, sharding=sharding) as store:
        if "t" not in store:
            share = slice(rank, None, size)
            store.create_table("t", 6).upsert(KEYS[share], ROWS[share])
            store.create_index("t", attributes={"key": KEYS[share], "year": YEARS[share]})
        check(store.index("t"), rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "sharding"), [(1, None), (2, None), (3, None), (2, "table"), (2, "replicated")]
)
def test_exact_search_is_the_same_on_any_shards_and_after_resharding(path, size, sharding):
    on_ranks(size, build, path, sharding)
    check(et.open(path, readonly=True).index("t"), 0)
    on_ranks(size % 3 + 1, build, path, None)
    with et.open(path) as store:
        check(store.index("t"), 0)


def read(rank, _size, path, shard_by):
    with distributed.open(path, readonly=True, shard_by=shard_by) as store:
        index, writer = store.index("t"), None if rank else et.open(path)
        assert store.refresh() == 1
        before = et.Store(store._backend._local).index("t").stats()["rows"]
        if writer:
            writer["t"].upsert(KEYS[:1000], ROWS[:1000])
            writer.index("t").set_attributes({"key": KEYS, "year": YEARS})
            writer.commit()
        while store.refresh() != 2:
            pass
        check(index, rank)
        hits = et.Store(store._backend._local).stats()["t"]["hits"]
        index.search(np.ones(6), 500, 1, where="year > 2015")
        return before, et.Store(store._backend._local).stats()["t"]["hits"] != hits


@pytest.mark.parametrize("shard_by", [None, {"t": "year"}])
def test_readers_share_out_a_plain_store_and_follow_its_changes(path, shard_by):
    with et.open(path) as store:
        store.create_table("t", 6).upsert(KEYS[500:], ROWS[:-500])
        store["t"].upsert(KEYS[1000:], ROWS[1000:])
        store.create_index("t", attributes={"key": KEYS, "year": 1900 + KEYS * 7 % 120})
    rows, searched = zip(*on_ranks(3, read, path, shard_by), strict=True)
    assert sum(rows) == 2500
    assert min(rows) > 700
    assert searched == (not shard_by, not shard_by, True)


def by_price(_rank, _size, path):
    filters = {
        "price = 19.99": CENTS == 1999,
        "price <= :float AND price > :exact": (CENTS <= 1999) & (CENTS > 1500),
        "price IN :all AND key NOT IN :unsigned": KEYS >= 0,
        "NOT price < :exact": CENTS >= 1500,
        "price IN :all AND price < :far": CENTS >= 0,
    }
    params = {"float": 19.99, "exact": Decimal(15), "all": PRICES, "far": 10**5000}
    params["unsigned"] = KEYS[KEYS < 0].view(np.uint64)
    queries = np.ones((len(filters), 6))
    with distributed.open(path, readonly=True, shard_by={"t": "price"}) as store:
        hits = store.index("t").search(queries, len(KEYS), 1, where=[*filters], params=params)
        assert_exact(hits, queries, KEYS, ROWS, eligible=list(filters.values()))


@pytest.mark.slow
def test_decimals_and_shared_parameters_reach_the_right_shards(path):
    with et.open(path) as store:
        store.create_table("t", 6).upsert(KEYS, ROWS)
        store.create_index("t", attributes={"key": KEYS, "price": PRICES})
    on_ranks(2, by_price, path)


def lopsided(_rank, _size, path):
    with distributed.open(path) as store:
        rows = np.float32(store._backend.layout.by_hash(KEYS) * 10_000 + KEYS)[:, None]
        store.create_table("t", 1).upsert(KEYS, rows)
        assert_exact(store.create_index("t").search([[1]], 500, 1), [[1]], KEYS, rows)


def test_all_the_best_may_lie_on_one_shard(path):
    on_ranks(2, lopsided, path)


def recalls(_rank, _size, path):
    random = np.random.default_rng(0)
    topics = random.normal(size=(100, 16))
    rows, queries = (random.choice(topics, n) + random.normal(size=(n, 16)) for n in (40_000, 400))
    with distributed.open(path) as store:
        store.create_table("t", 16).upsert(np.arange(len(rows)), rows)
        index = store.create_index("t")
        with pytest.raises(ValueError, match="k must"):
            index.calibrate(queries, 10**12)
        index.calibrate(queries[200:], 100)
        best = np.argsort(-queries[:200] @ rows.T)
        for k, recall in ((1, 0.9), (10, 0.9), (100, 0.8), (100, 0.98)):
            hits = index.search(queries[:200], k, recall)
            found = [np.isin(top[:k], got) for top, got in zip(best, hits.keys, strict=True)]
            assert np.mean(found) >= recall
        store.drop_index("t")
        assert store.create_index("t", "cosine").search(rows[:50], 900, 0.5).scores.max() == 1
        store["t"].upsert(np.arange(len(rows)), shifted := (rows + 30).astype(np.float32))
        store.drop_index("t")
        index = store.create_index("t", "dot", {"key": range(40_000), "n": range(40_000)}, bits=1)
        assert (index.bits, recall_of(index.search(queries), queries, shifted) >= 0.93) == (1, True)
        params = [{"n": n} for n in range(len(queries))]
        assert index.search(queries, where="n = :n", params=params).keys[:, 0].tolist() == [
            *range(400)
        ]


def test_recall_is_met_over_shards(path):
    on_ranks(2, recalls, path)
