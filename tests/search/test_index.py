import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

import embertier as et
from embertier import nn
from embertier.kernels.layout import DTYPES
from tests.expected import EDGE_KEYS
from tests.searching import assert_exact, indexed, topics

random = np.random.default_rng(0)


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize(("dtype", "dim"), list(zip(DTYPES, [1, 7, 64, 130, 33], strict=True)))
def test_recall_1_is_exact_for_any_form_and_any_k(empty, dtype, dim, metric):
    keys = np.append(EDGE_KEYS, np.arange(10, 9000) << 40)
    keys, queries = np.unique(keys), np.append(random.normal(size=(8, dim)), [[0] * dim], 0)
    table = empty.create_table("t", dim, dtype)
    table.upsert(keys, random.normal(size=(len(keys), dim)))
    index = empty.create_index("t", metric)
    for k in (1, 100, 20_000):
        assert_exact(index.search(queries, k, 1), queries, keys, table.lookup(keys), metric)


@pytest.mark.parametrize("scale", [1e-36, 1e-3, 1e3, 1e36])
def test_recall_1_is_exact_at_any_scale_and_when_codes_tell_nothing(empty, scale):
    rows = (scale * (1 + 1e-3 * random.normal(size=(9000, 16)))).astype(np.float32)
    queries = random.normal(size=(4, 16))
    assert_exact(indexed(empty, rows).search(queries, 20, 1), queries, range(9000), rows)


def test_an_empty_index_saves_opens_and_accepts_rows(path):
    with et.open(path) as store:
        store.create_table("t", 2)
        store.create_index("t", attributes={"key": [], "n": []}).calibrate([[1, 0]])
    with et.open(path) as store:
        index = store.index("t")
        hits = index.search([[1, 0]], 3, where="n > 1")
        assert (hits.counts.tolist(), len(hits.to_arrow())) == ([0], 0)
        index.set_attributes({"key": [5, 6], "n": [1, 2]})
        store["t"].upsert([5, 6], [[2, 0], [1, 0]])
        assert index.search([1, 0], 3, where="n > 1").to_arrow().to_pylist() == [
            {"query": 0, "key": 6, "score": 1, "n": 2}
        ]
        assert index.search(np.empty((0, 2)), 3).keys.shape == (0, 3)


def test_each_query_has_its_own_filter_parameters_and_exclusions(empty):
    data = topics()
    rows, queries, keys = data.items(20_000), data.queries(40), np.arange(20_000)
    index = indexed(empty, rows, n=keys % 100)
    where = [None, "n = :n", "n < :n", "FALSE"] * 10
    params = [None if i % 4 == 0 else {"n": i} for i in range(40)]
    exclude = [best[: 50 * i] for i, best in enumerate(index.search(queries, 2000).keys)]
    eligible = np.array(
        [[keys >= 0, keys % 100 == i, keys % 100 < i, keys < 0][i % 4] for i in range(40)]
    )
    eligible &= ~np.array([np.isin(keys, excluded) for excluded in exclude])
    options = {"where": where, "params": params, "exclude": exclude}
    assert_exact(index.search(queries, 300, 1, **options), queries, keys, rows, "dot", eligible)
    rough = index.search(queries, 300, 0.5, **options)
    assert rough.counts.tolist() == eligible.sum(1).clip(max=300).tolist()
    assert all(eligible[i, rough.keys[i, :n]].all() for i, n in enumerate(rough.counts))


@pytest.mark.parametrize("most", [0, 1, 9, 30])
def test_a_filter_that_many_queries_share_is_exact(empty, most):
    data, keys = topics(), np.arange(100_000)
    rows, queries = data.items(100_000), data.queries(70) * np.array([[1], [-1]] * 35)
    rows = np.abs(rows) if most == 9 else rows
    index = indexed(empty, rows, n=keys % 100)
    rows[:200] *= 2
    index.table.upsert(keys[:200], rows[:200])
    exclude = index.search(queries, 5, where=f"n < {most}").keys
    eligible = (keys % 100 < most) & ~np.array([np.isin(keys, excluded) for excluded in exclude])
    hits = index.search(queries, 50, 1, where=f"n < {most}", exclude=exclude)
    assert_exact(hits, queries, keys, rows, "dot", eligible)


def test_an_answer_depends_on_no_budget_or_thread(path):
    data = topics()
    queries = data.queries(64)
    with et.open(path, threads=1) as store:
        expected = indexed(store, data.items(40_000)).search(queries, 500, 0.8)
    with et.open(path, ram="1MiB", threads=3, readonly=True) as store:
        hits = store.index("t").search(queries, 500, 0.8)
        assert np.array_equal(hits.keys, expected.keys)
        assert np.array_equal(hits.scores, expected.scores)
        assert np.array_equal(store.index("t").search(queries[7], 500, 0.8).keys[0], hits.keys[7])


def test_from_a_frame_with_string_ids_to_similar_items(empty):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"key": ["007", "b", "c", "d"], "score": [1.5, None, 3, 4]})
    frame["kind"] = pd.Categorical(["x", "y", "x", "x"])
    frame["vector"] = [[1, 0], [1, 0.1], [1, 1], [0, 1]]
    empty.create_table("t", 2, key_type="str").upsert(frame.key, frame.vector)
    index = empty.create_index("t", "cosine", frame.drop(columns="vector").set_index("key"))
    found = index.similar(["007"], k=5, where="kind = 'x' AND key != 'd'").to_arrow().to_pylist()
    assert found == [
        {"query": 0, "key": "c", "score": pytest.approx(0.5**0.5), "score_": 3, "kind": "x"}
    ]
    assert index.search(frame.vector, 1, exclude=[{"007"}, [], None, ["c"]]).to_arrow([])[
        "key"
    ].to_pylist() == list("bbcd")
    with pytest.raises(TypeError, match="no hashes"):
        index.set_attributes({"key": [7], "score": [1]})
    with pytest.raises(KeyError, match="no key 'e'"):
        index.similar(["b", "e"])


def test_a_query_of_zeros_reads_only_its_hits(empty):
    index = indexed(empty, topics().items(20_000), n=np.arange(20_000) % 2)
    hits = index.search(np.zeros((2, 32)), 3, where=[None, "n = 1"], exclude=[[1], [1]])
    assert hits.keys.tolist() == [[0, 2, 3], [3, 5, 7]]
    assert sum(empty.stats()["t"]["hits"].values()) < 10


def test_an_estimate_of_a_cosine_stays_within_its_range(empty):
    rows = np.random.default_rng(0).normal(size=(6000, 32))
    index = indexed(empty, np.concatenate([rows, -rows]), "cosine")
    assert index.search(rows[:50], 300, 0.5).scores.max() == 1
    assert nn.Retriever(index, k=300, recall=0.5)(rows[:50]).scores.max() == 1
    scores = index.similar(range(50), 12_000, 0.5).scores
    assert scores[:, :-1].min() == -1
    assert np.isneginf(scores[:, -1]).all()


def test_tensors_give_tensors(empty):
    index = indexed(empty, np.eye(3))
    hits = index.search(
        torch.eye(3, requires_grad=True).bfloat16(), 1, exclude=torch.full((3, 1), 9)
    )
    assert torch.equal(hits.keys, torch.arange(3)[:, None])
    assert hits.to_arrow()["score"].to_pylist() == [1, 1, 1]
    assert torch.equal(index.similar(torch.tensor([0]), 5).counts, torch.tensor([2]))


def test_attributes_are_set_by_key_and_column_and_widen(empty):
    index = indexed(empty, np.eye(3), a=[1, 2, 3], b=[None, None, None])
    assert index.search([1, 0, 0], where="a = 1 OR b = 'x'").counts == 1
    index.set_attributes(pa.table({"key": [1, 1, 9], "a": [0, 2.5, 9], "b": ["w", "x", "y"]}))
    index.set_attributes({"key": [2], "b": [None], "c": [[1, None]]})
    empty["t"].delete([1])
    empty["t"].upsert([1, 9], [[0, 1, 0], [0, 0, 0]])
    assert index.search([3, 2, 1], where="a > 0").to_arrow(["a", "b", "c"]).drop(
        ["query", "score"]
    ).to_pydict() == {
        "key": [0, 1, 2, 9],
        "a": [1, 2.5, 3, 9],
        "b": [None, "x", None, "y"],
        "c": [None, None, [1, None], None],
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda i: i.search([[1, 2]]), "shape"),
        (lambda i: i.search(3), "must be an array"),
        (lambda i: i.search([[np.nan, 0, 0]]), "not finite"),
        (lambda i: i.search([1, 0, 0], 0), "k must be"),
        (lambda i: i.search(np.eye(3), 2**30), "at most"),
        (lambda i: i.search([1, 0, 0], recall=95), "recall must be"),
        (lambda i: i.search([1, 0, 0], recall=0), "recall must be"),
        (lambda i: i.search(np.eye(3), where=["a = 1"]), "1 entries"),
        (lambda i: i.search(np.eye(3), exclude=[1, 2, 3]), "for each query"),
        (lambda i: i.calibrate(np.zeros((2, 3))), "not all zeros"),
        (lambda i: i.set_attributes({"a": [1]}), 'column "key"'),
        (lambda i: i.set_attributes({"key": [1], "a": [1, 2]}), "2 values for 1 keys"),
        (lambda i: i.set_attributes({"key": [1], "a": ["x"]}), "has int64"),
        (lambda i: i.set_attributes({"key": [1, 2], "z": [1, "x"]}), "one type"),
        (lambda i: i.set_attributes({"key": [1], "z": [{"x": 1}]}), "struct"),
        (lambda i: et.Store(i.table._backend).create_index("t"), "exist_ok"),
        (lambda i: et.Store(i.table._backend).create_index("t", "cosine", exist_ok=True), "by dot"),
        (lambda i: et.Store(i.table._backend).create_index("t", "l2"), "metric"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(empty, call, message):
    index = indexed(empty, np.eye(3), a=[1, 2, 3])
    empty.commit()
    with pytest.raises(ValueError, match=message) as raised:
        call(index)
    assert isinstance(raised.value, et.Error)
    empty.close()  # which raises if anything is pending


def test_an_index_comes_and_goes_like_any_write(empty):
    index = indexed(empty, np.eye(3))
    empty.commit(tag="with")
    for remove in (empty.drop_index, empty.drop_table):
        remove("t")
        with pytest.raises(KeyError):
            index.search([1, 0, 0])
        empty.rollback()
        assert index.search([0, 1, 0], 1).keys == 1
    empty.drop_index("t")
    empty.commit()
    empty.create_index("t", "cosine")
    empty.rollback()
    with pytest.raises(KeyError, match="no index"):
        empty.index("t")
    empty.restore("with")
    assert index.metric == "dot"


def test_search_needs_no_torch(path):
    script = f"""if True:
        import sys; sys.modules["torch"] = None
        import embertier as et
        with et.open({str(path)!r}) as store:
            store.create_table("t", 1).upsert([4, 5], [[1], [2]])
            print(store.create_index("t").search([1], 1, where="key < 9").keys)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[5]]\n"
