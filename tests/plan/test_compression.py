import numpy as np
import pytest

import embertier as et
from embertier import plan
from embertier.plan.evaluators import Change, auc_change, mean_change
from embertier.plan.precision import Search
from tests.cli.test_train import call


def content(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_criteo_halves_within_its_budget_and_the_source_stays(data, path, tmp_path):
    pytest.importorskip("matplotlib")
    held_out, out = data("criteo/kaggle-eval.tsv"), tmp_path / "small"
    trained = call(
        "train", "dlrm", data("criteo/kaggle-train.tsv"), "--store", path, "--eval", held_out
    )
    before, given = content(path), ("--max-auc-drop", 0.001, "--report", tmp_path / "page.html")
    result = call("compress", path, out, "--eval", held_out, *given)
    assert content(path) == before
    assert result["bytes_after"] <= result["bytes_before"] / 2
    assert result["state_bytes"] > 4 * sum(table["rows"] for table in result["tables"].values())
    assert result["auc_before"] == pytest.approx(trained["auc"], abs=1e-4)
    scores = np.array(call("predict", out, held_out)["scores"])
    labels = np.array([line[0] == "1" for line in held_out.read_text().splitlines()])
    after = (scores[labels, None] > scores[~labels]).mean()
    assert result["auc_after"] == pytest.approx(after, abs=1e-5)
    assert trained["auc"] - after <= result["errors"]["auc"]["bound"] <= 0.001
    with et.open(out, readonly=True) as store:
        store.verify()
        assert store.meta["compression"]["budget"] == {"auc": 0.001}
        assert store.meta["compression"]["errors"] == result["errors"]
    (tmp_path / "few.tsv").write_text("".join(held_out.read_text().splitlines(True)[:60]))
    unsure = plan.compress(path, tmp_path / "same", evaluation=tmp_path / "few.tsv")
    assert unsure["too_small_to_tell"]
    assert unsure["bytes_after"] == unsure["bytes_before"]


@pytest.mark.parametrize(
    ("most", "dtype"), [(0, "float32"), (0.001, "float16"), (0.02, "int8"), (0.3, "int4")]
)
def test_a_bare_table_keeps_every_row_within_the_bound(path, tmp_path, most, dtype):
    rows, keys = np.random.default_rng(0).normal(size=(500, 64)), [f"k{i}" for i in range(500)]
    with et.open(path) as store:
        store.create_table("t", 64, key_type="str").upsert([*keys, "gone"], [*rows, rows[0]])
        store.create_table("huge", 2).upsert([1], [[1e30, 0.1]])
        store.create_table("empty", 3)
        store.commit({"mine": 1})
        store["t"].delete(["gone"])
    result = plan.compress(path, tmp_path / "out", max_row_error=most)
    with et.open(tmp_path / "out") as store:
        assert (store["t"].dtype, store.meta["mine"]) == (dtype, 1)
        assert len(store["t"]) == len(keys)
        assert sorted(store["t"].ids(next(store["t"].scan())[0])) == sorted(keys)
        errors = np.linalg.norm(store["t"].lookup(keys) - rows.astype("f"), axis=1)
        worst = (errors / np.linalg.norm(rows, axis=1)).max()
        assert result["tables"]["t"]["row_error"] == pytest.approx(worst, rel=1e-3)
        assert worst <= most
        assert store["huge"].lookup([1])[0, 0] == pytest.approx(1e30, rel=most + 1e-7)


def test_search_keeps_its_recall_and_its_attributes(path, tmp_path):
    random = np.random.default_rng(0)
    rows, queries = random.normal(size=(2000, 32)), random.normal(size=(400, 32))
    np.save(tmp_path / "queries.npy", queries)
    with et.open(path) as store:
        store.create_table("t", 32).upsert(np.arange(2000), rows)
        store.create_index("t", attributes={"key": np.arange(2000), "odd": np.arange(2000) % 2})
    given = {"evaluation": tmp_path / "queries.npy", "max_recall_drop": 0.03}
    result = plan.compress(path, tmp_path / "out", **given)
    with et.open(tmp_path / "out", readonly=True) as store:
        assert store["t"].dtype == "int8"
        found, true = store.index("t").search(queries, 10, 1).keys, np.argsort(-queries @ rows.T)
        recall = np.mean([np.isin(a, b[:10]) for a, b in zip(found, true, strict=True)])
        assert result["errors"]["recall"]["after"] == pytest.approx(recall, abs=1e-3)
        assert (store.index("t").search(queries, 5, where="odd = 1").keys % 2).all()


def test_two_towers_still_recommend(data, path, tmp_path):
    ratings = data("movielens/ratings.csv")
    trained = call("train", "two-tower", ratings, "--store", path, "--epochs", 1)
    result = call("compress", path, tmp_path / "out", "--eval", ratings, "--max-recall-drop", 0.02)
    assert result["errors"]["recall"]["before"] == pytest.approx(
        trained["hit_rate_at_10"], abs=0.005
    )
    assert result["bytes_after"] <= result["bytes_before"] / 2
    assert len(call("recommend", tmp_path / "out", "--user", 1)["keys"]) == 10


def test_a_refusal_leaves_nothing(empty, path, tmp_path):
    empty.create_table("t", 4)
    empty.commit()
    for out, given, message in [
        (tmp_path / "out", {}, "give data to judge by"),
        (path / "inner", {"max_row_error": 0.1}, "inside the store"),
        (tmp_path, {"max_row_error": 0.1}, "would be lost"),
        (tmp_path / "out", {"max_auc_drop": 0.1, "evaluation": "log"}, "does not suit"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan.compress(path, out, **given)
    assert list(tmp_path.iterdir()) == [path]


def test_the_deviation_of_a_drop_in_auc_is_that_of_fresh_samples():
    random, changes = np.random.default_rng(0), []
    for _ in range(300):
        labels = (random.random(1000) < 0.2).astype(float)
        scores = labels + random.normal(size=1000)
        changes.append(auc_change(scores, (scores + random.normal(0, 0.2, 1000)).round(1), labels))
    assert changes[-1].before == pytest.approx(
        (scores[labels == 1, None] > scores[labels == 0]).mean()
    )
    spread = np.std([change.loss for change in changes])
    assert np.mean([change.deviation for change in changes]) == pytest.approx(spread, rel=0.12)


def test_trying_many_candidates_seldom_passes_a_bad_one():
    random, options = np.random.default_rng(0), {name: ["wide", "narrow"] for name in "abcdefghij"}

    def compare(_dtypes):  # any narrow table is just over the budget
        return {"auc": Change(0, 0, random.normal(0.0011, 0.001), 0.001)}

    choices = [Search(options, {"auc": 0.001}, compare).run() for _ in range(400)]
    assert np.mean(["narrow" in chosen.values() for chosen in choices]) < 0.06


def test_no_change_in_a_few_queries_proves_little():
    same = np.ones(256)
    search = Search(
        {"t": ["float32", "int4"]}, {"r": 0.01}, lambda _: {"r": mean_change(same, same, -1, 1)}
    )
    assert search.run() == {"t": "float32"}
