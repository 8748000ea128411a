"""Filters that go through a column's order give what plain Python does, whatever is written."""

import numpy as np
import pytest

from embertier.search import filters, masks, orders, selecting, syntax
from tests.searching import assert_exact, indexed

SIZE = 2000
FILTERS = {
    "tags = :a": lambda row, a, b: a in row["tags"],
    "tags = :a AND tags = :b": lambda row, a, b: {a, b} <= {*row["tags"]},
    "tags IN (:a, :b, 3)": lambda row, a, b: bool({a, b, 3} & {*row["tags"]}),
    "n BETWEEN :a AND :b": lambda row, a, b: row["n"] is not None and a <= row["n"] <= b,
    "tags = :a AND n > :b": lambda row, a, b: a in row["tags"] and (row["n"] or 0) > b,
    "tags = :a AND tags != :b": lambda row, a, b: a in row["tags"] and b not in row["tags"],
    "word = 'w1' AND n < :a OR tags = :b": lambda row, a, b: (
        (row["word"] == "w1" and row["n"] is not None and row["n"] < a) or b in row["tags"]
    ),
    "key IN (:a, :b) OR key = 7": lambda row, a, b: row["key"] in (a, b, 7),
    "n = :a AND word >= 'w2'": lambda row, a, b: row["n"] == a and row["word"] >= "w2",
}


def attributes(random, keys):
    def some(size):
        return (random.zipf(1.4, size) % 60).tolist()

    return [
        {"key": key, "tags": some(key % 4), "n": n or None, "word": f"w{n % 5}"}
        for key, n in zip(keys.tolist(), some(len(keys)), strict=True)
    ]


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.parametrize("bits", [8, 1])
def test_filters_stay_exact_under_writes(empty, monkeypatch, bits):
    monkeypatch.setattr(masks, "_SWEEPS_PER_ORDER", 1)
    monkeypatch.setattr(orders, "_LEAST_STALE", 600)
    monkeypatch.setattr(selecting, "_MASK_BYTES", 2048)
    random, table = np.random.default_rng(0), empty.create_table("t", 5)
    vectors, alive = random.normal(size=(2 * SIZE, 5)), np.arange(2 * SIZE) < SIZE
    table.upsert(np.flatnonzero(alive), vectors[alive])
    rows = attributes(random, np.arange(2 * SIZE))
    index, made = empty.create_index("t", "dot", columns(rows), bits=bits), set()
    for _ in range(8):
        texts, queries = [*FILTERS] * 4, random.normal(size=(4 * len(FILTERS), 5))
        pairs = (random.zipf(1.3, (len(texts), 2)) % 60).tolist()
        params = [{"a": a, "b": b} for a, b in pairs]
        hits = index.search(queries, 6, 1, where=texts, params=params)
        passing = [[FILTERS[t](row, *p) for row in rows] for t, p in zip(texts, pairs, strict=True)]
        assert_exact(hits, queries, np.arange(2 * SIZE), vectors, "dot", passing & alive)
        made.add(index._indexes.live("t").loaded.masks.cells["tags"].order)
        changed, added, gone = random.choice(2 * SIZE, (3, 100), replace=False)
        for row in attributes(random, changed):
            rows[row["key"]] = row
        index.set_attributes(columns([rows[key] for key in changed]))
        table.upsert(added, vectors[added])
        table.delete(gone)
        alive[added], alive[gone] = True, False
    assert None not in made
    assert 1 < len(made) < 8


def test_many_filters_sweep_no_column_and_one_shape_is_parsed_once(empty, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(SIZE, 4))
    index = indexed(empty, rows, n=np.arange(SIZE) % 100, word=["it's", "b"] * (SIZE // 2))
    sizes, evaluate, parsed, parser = [], filters.evaluate, [], syntax._Parser
    monkeypatch.setattr(filters, "evaluate", lambda *a: sizes.append(a[2]) or evaluate(*a))
    monkeypatch.setattr(syntax, "_Parser", lambda text: parsed.append(text) or parser(text))
    texts = [f"n  = {n} AND NOT word = 'it''s'" for n in range(40)]
    hits = index.search(rows[:40], 30, where=texts)
    assert hits.counts.tolist() == [0, 20] * 20
    assert (max(sizes), len(parsed)) == (64, 1)
    with pytest.raises(ValueError, match=r"character 6 of the filter:\n  n IN 5"):
        index.search(rows[:40], where=[*texts[1:], "n IN 5"])


def test_an_answer_is_the_same_with_an_order_and_without(empty, monkeypatch):
    random = np.random.default_rng(0)
    rows, answers = random.normal(size=(12_000, 16)), []
    index = indexed(empty, rows, n=random.random(len(rows)))
    params = [{"n": n} for n in np.geomspace(0.001, 0.9, 40)]
    for sweeps in (1000, 1):
        monkeypatch.setattr(masks, "_SWEEPS_PER_ORDER", sweeps)
        answers.append(index.search(rows[:40], 5, 0.6, where="n < :n", params=params).keys.tolist())
        index.set_attributes({"key": [-1], "n": [0.5]})  # so that no bitmap is remembered
    assert answers[0] == answers[1]
    assert index._indexes.live("t").loaded.view.base.by_row is not None


def test_what_an_order_cannot_do_is_left_to_a_sweep(empty, monkeypatch):
    monkeypatch.setattr(masks, "_SWEEPS_PER_ORDER", 1)
    monkeypatch.setattr(selecting, "_MOST_VALUES", 5)
    keys, ones = np.arange(-5, 5), np.ones((2, 1))
    empty.create_table("t", 1).upsert(keys, np.ones((10, 1)))
    given = {"key": keys, "n": keys, "u": np.uint64(keys + 5), "big": [[2**60, 2**60 + 1]] * 10}
    index = empty.create_index("t", attributes=given)
    for where, params, counts in [
        ("big = :x AND n < 3", {"x": float(2**60)}, [8, 8]),
        ("n = 999 AND key < u", None, [0, 0]),
        ("n IN :ids OR n = :a", [{"ids": range(n), "a": -1} for n in (3, 9)], [4, 6]),
    ]:
        assert index.search(ones, 20, where=where, params=params).counts.tolist() == counts
    with pytest.raises(TypeError, match="keys are ordered as int64"):
        index.search(ones, where="key < :a", params=[{"a": 1}, {"a": 2**63 + 5}])
    with pytest.raises(TypeError, match=":_1 is oops"):
        index.search(np.ones((21, 1)), where=[*(f"n = {n}" for n in range(20)), "n = 'oops'"])
