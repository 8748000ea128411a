"""The work of a call follows its job. It is counted, and never timed."""

import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pytest

import embertier as et
from embertier.search import attributes, comparisons, masks, selecting, sources, values
from embertier.search.masks import Masks
from tests.searching import indexed, recall_of


@pytest.fixture
def count(monkeypatch):
    """Gives a list, which gets the size of each later call of a function."""

    def watch(owner, name, size=lambda *_: 1):
        sizes, function = [], getattr(owner, name)

        def counted(*arguments):
            sizes.append(size(*arguments))
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)
        return sizes

    return watch


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_list_that_queries_share_is_converted_and_fitted_once(empty, count):
    index, ids = indexed(empty, np.ones((100, 1)), n=range(100)), list(range(0, 2000, 2))
    converted = count(values, "value_of")
    fitted = count(comparisons, "spans", lambda _, group: len(group.values))
    params = [{"ids": ids, "n": n} for n in range(25)] * 2
    hits = index.search(np.ones((50, 1)), 100, where="key IN :ids AND n < :n", params=params)
    assert hits.counts.tolist() == [(n + 1) // 2 for n in range(25)] * 2
    assert len(converted) == sum(fitted) == len(ids) + 25


def test_a_filter_for_each_query_takes_bounded_memory(empty, monkeypatch):
    monkeypatch.setattr(selecting, "_MASK_BYTES", 1 << 16)
    monkeypatch.setattr(selecting, "_LISTED", 1 << 14)
    monkeypatch.setattr("embertier.search.query._WORK_BYTES", 1 << 18)
    monkeypatch.setattr("embertier.search.masks._RECENT_BYTES", 1 << 16)
    index, size = indexed(empty, np.zeros((100_000, 1)), n=np.arange(100_000)), 600
    params, found = [{"n": n} for n in range(size)], []
    index.search(np.ones((40, 1)), where="n = :n", params=params[:40])  # which orders the column
    peak = peak_bytes(
        lambda: found.append(index.search(np.ones((size, 1)), 1, where="n = :n", params=params))
    )
    assert found[0].keys[:, 0].tolist() == list(range(size))
    assert peak < size * 100_000 // 8 // 4


def test_a_write_costs_a_filtered_list_only_its_own_items(empty):
    size = 100_000
    tags = pa.ListArray.from_arrays(np.arange(size + 1) * 5, np.arange(5 * size))
    index = indexed(empty, np.zeros((size, 1)), tags=tags)

    def change(key):
        empty["t"].upsert([key], [[1]])
        index.set_attributes({"key": [key + 1], "tags": [[7, None, -key]]})
        index.search([1], 1, where="tags = -1")

    index.search([1], where="tags = 7")
    change(10)
    assert peak_bytes(lambda: change(20)) < 5 * size
    hits = index.search([1], where="tags IN (7, 100) AND tags != -10 OR tags = 106")
    assert hits.keys[0, : hits.counts[0]].tolist() == [20, 1, 21]


def test_a_search_pays_only_for_the_columns_that_it_names(empty, count):
    index = indexed(empty, np.ones((9, 1)), a=range(9), b=range(9))
    index.search([1], where="a = b")
    taken = count(masks, "_values", lambda _, name, keys: (name, keys.tolist()))
    for key in (3, 5):
        empty["t"].upsert([key], [[2]])
        index.search([1])
    assert index.search([1], where="a = 3").keys[0, 0] == 3
    assert taken == [("a", [3, 5])]


def test_columns_are_read_again_only_once_the_changes_have_paid_for_it(empty, count):
    index = indexed(empty, np.ones((200, 1)), word=["w"] * 200, words=[["w"]] * 200)
    reads = count(Masks, "_read")

    def change(step, size):
        word = f"w{step}"
        index.set_attributes({"key": [step % 7], "word": [word], "words": [[word] * size]})
        hits = index.search([1], where="word = :w AND words = :w", params={"w": word})
        assert hits.keys[0, : hits.counts[0]].tolist() == [step % 7]

    for step in range(270):
        change(step, 1)
    assert len(reads) == 2
    for step in range(270, 300):
        change(step, 3000)
    assert 2 < len(reads) < 20
    assert len(index._indexes.live("t").loaded.masks.cells["words"].values) < 100_000


def test_setting_one_row_reads_and_converts_no_others(path, count):
    keys = np.arange(50_000)
    with et.open(path) as store:
        indexed(store, np.ones((1, 1))).set_attributes({"key": keys, "n": keys})
    with et.open(path) as store:
        index = store.index("t")
        index.set_attributes({"key": [0], "n": [0.5]})
        summed = count(zlib, "crc32", lambda content, *_: memoryview(content).nbytes)
        converted = count(attributes, "converted", lambda column, _: len(column))
        for key in range(10):
            index.set_attributes({"key": [key], "n": [-1]})
        assert sum(converted) < 1000
        assert sum(summed) < keys.nbytes // 4


def test_attributes_that_came_after_the_last_search_are_checked_once(empty, count):
    index, keys = indexed(empty, np.ones((1, 1))), np.arange(50_000)
    index.set_attributes({"key": keys, "n": keys})
    summed = count(zlib, "crc32", lambda content, *_: memoryview(content).nbytes)
    for key in range(10):
        index.set_attributes({"key": [key], "n": [-1]})
    assert index.search([1], where="n = -1").counts == 1
    assert 2 * keys.nbytes < sum(summed) < 3 * keys.nbytes


def degenerate(kind, size=20_000):
    random = np.random.default_rng(0)
    rows = random.normal(size=(size, 8))
    return {
        "equal": np.ones_like(rows),
        "few": rows[np.arange(size) % 2],
        "nearly equal": 1 + 1e-4 * rows,
        "half equal": np.where(np.arange(size)[:, None] % 2, rows, 3.0),
        "parallel": np.abs(rows[:, :1]) * rows[0],
    }[kind].astype(np.float32)


@pytest.mark.parametrize("kind", ["equal", "few", "nearly equal", "half equal", "parallel"])
def test_floods_of_ties_are_not_read_once_for_each_query_of_a_calibration(empty, count, kind):
    fetched = count(sources.Snapshot, "fetch", lambda _, keys: len(keys))
    rows, metric = degenerate(kind), "cosine" if kind == "parallel" else "dot"
    index = indexed(empty, rows, metric)
    assert sum(fetched) < 75 * len(rows)  # of 384 queries
    queries = rows[:20]
    for k in (10, 500):
        assert recall_of(index.search(queries, k, 0.95), queries, rows, metric) >= 0.93
