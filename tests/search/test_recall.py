import numpy as np
import pytest

from benchmarks.items import unit
from embertier.search import calibration
from tests.searching import indexed, recall_of, topics

SIZE = 30_000


def outliers(rows, random):
    rows[:40] *= 10 ** random.uniform(2, 5, (40, 1))
    return rows


def repeats(rows, _):
    return np.concatenate([np.tile(rows[:50], (200, 1)), 0 * rows[:10_000], rows[20_000:]])


SHAPES = {
    "plain": lambda rows, _: rows,
    "unit": lambda rows, _: unit(rows),
    "outliers": outliers,
    "large": lambda rows, _: rows * 1000,
    "small": lambda rows, _: rows / 1000,
    "repeats": repeats,
    "negative": lambda rows, _: np.abs(rows),
    "noise": lambda rows, random: random.normal(size=rows.shape),
    "offset": lambda rows, _: rows + 20,
    "one wild value": lambda rows, _: np.where(np.arange(32) == 0, 50, rows),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_recall_holds_with_and_without_filters(empty, shape):
    data, random = topics(), np.random.default_rng(1)
    rows, queries = SHAPES[shape](data.items(SIZE), random), data.queries(456)
    queries = -np.abs(queries) if shape == "negative" else queries
    queries, sample = queries[:200], queries[200:]
    side, luck = unit(rows + 1e-9) @ data.queries(1)[0], random.random(SIZE)
    index = indexed(empty, rows, side=side, luck=luck)
    index.calibrate(sample, k=1000)
    edge = float(np.quantile(side, 0.9))
    filters = {
        None: True,
        "luck < 0.1": luck < 0.1,
        "luck < 0.85": luck < 0.85,
        "luck < 0.95": luck < 0.95,
        "side >= :edge": side >= edge,
    }
    for k in (10, 1000):
        for where, eligible in filters.items():
            hits = index.search(queries, k, 0.95, where=where, params={"edge": edge})
            assert recall_of(hits, queries, rows, "dot", eligible) >= 0.93, (k, where)


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_an_uncalibrated_index_holds_any_recall_and_looks_no_further_than_it_must(empty, metric):
    data = topics()
    rows = data.items(SIZE)
    index = indexed(empty, rows, metric)
    for queries in (rows[:200], data.queries(200)):
        for k in (1, 50, 3000):
            found = [
                recall_of(index.search(queries, k, recall), queries, rows, metric)
                for recall in (0.5, 0.9, 0.99)
            ]
            assert (np.array(found) >= [0.48, 0.88, 0.98]).all()
            assert k != 50 or found[0] < 0.99


def test_all_matches_far_from_the_query_are_still_found(empty):
    data = topics()
    rows, query = data.items(SIZE), data.queries(1)
    far = (rows @ query[0]).argsort().argsort() < 2000
    index = indexed(empty, rows, far=far)
    for k in (10, 1500):
        assert recall_of(index.search(query, k, where="far"), query, rows, "dot", far) >= 0.9
    assert index.search(query, 5000, where="far").counts == 2000


def test_real_vectors(data, empty):
    rows = np.load(data("beauty/item-vectors.npy"))
    index = indexed(empty, rows)
    assert index._indexes.live("t").loaded.description.calibration != calibration.UNKNOWN
    for k in (10, 1000):
        assert recall_of(index.search(rows[::40], k), rows[::40], rows) >= 0.93


HARD = {
    "shifted by 3": lambda rows, _: rows + 0.5,
    "shifted by 100": lambda rows, _: rows + 18,
    "skewed": lambda rows, random: np.exp(4 * rows) * random.lognormal(0, 1, 32),
    "low rank": lambda rows, random: rows[:, :3] @ random.normal(size=(3, 32)),
}


@pytest.mark.parametrize("bits", [8, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", HARD)
def test_the_default_holds_for_queries_unlike_the_rows(empty, shape, bits):
    data, random = topics(), np.random.default_rng(1)
    rows = HARD[shape](plain := data.items(12_000), random).astype(np.float32)
    empty.create_table("t", 32).upsert(np.arange(len(rows)), rows)
    index = empty.create_index("t", bits=bits)
    for queries in (plain[:100], rows[:100], -rows[:100], random.normal(size=(100, 32))):
        assert recall_of(index.search(queries), queries, rows) >= 0.93
