"""A store of each format version, as that version wrote it, opens whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import embertier as et
from benchmarks.launching import on_ranks
from embertier import distributed, nn, optim
from embertier.kernels.layout import DTYPES
from tests.cli.test_train import call
from tests.expected import EDGE_KEYS, assert_holds, assert_same_bits, rows_for
from tests.processes import ROOT


def test_format_1(path):
    shutil.copytree(ROOT / "tests/stores/format-1", path)
    words = ["007", "é" * 30]
    with et.open(path) as store:
        store.verify()
        store.warm()
        assert (store.version, store.meta, store.tags) == (2, {"step": 1}, {"first": 1})
        assert store.read_file("note") == b"synthetic"
        assert_holds(store["float32"], EDGE_KEYS[3:])
        assert_holds(store["words"], et.hash_keys(words))
        assert store["words"].ids(words) == words
        store.restore("first")
        for dtype in DTYPES:
            assert_holds(store[dtype], EDGE_KEYS)
            assert (store[dtype].dtype, store[dtype].default) == (dtype, 0.5)


@pytest.fixture
def models(path):
    return shutil.copytree(ROOT / "tests/stores/format-1-models", path)


def test_a_click_model_of_format_1_predicts_and_trains_on_by_its_plan(models):
    store, log = models / "clicks", models / "clicks.csv"
    scores = call("predict", store, log)["scores"]
    assert scores[:3] == pytest.approx([0.380249353, 0.376851029, 0.375803803])
    more = "--resume", "--epochs", 2, "--plan", models / "plan.json"
    assert call("train", "dlrm", log, "--store", store, *more)["rows"] == 80


@pytest.mark.parametrize(("name", "score"), [("towers", 0.8229478), ("small", 0.8230031)])
def test_two_towers_of_format_1_recommend(models, name, score):
    where = "genres = 'g1' AND year > 1991"
    hits = call("recommend", models / name, "--user", "u1", "-k", 3, "--where", where)
    assert (hits["keys"], hits["attributes"]["year"]) == ([9, 3, 7], [1999, 1993, 1997])
    assert hits["scores"][0] == pytest.approx(score)


def test_two_towers_of_format_1_resume_and_take_a_history(models):
    store, given = models / "towers", ("train", "two-tower", models / "ratings.csv", "--store")
    before = call("recommend", store, "--user", "u1")
    call(*given, store, "--resume")
    after = call("recommend", store, "--user", "u1")
    assert (after["keys"], after["scores"]) == (before["keys"], pytest.approx(before["scores"]))
    call(*given, store, "--resume", "--epochs", 9)
    assert call("recommend", store, "--user", "u1")["scores"] != pytest.approx(before["scores"])
    assert call("recommend", store, "--history", 9, "--include-seen")["keys"][0] == 9
    with pytest.raises(et.Error, match="format 1, which has no --update"):
        call(*given, store, "--update")


@pytest.fixture
def later(path):
    return shutil.copytree(ROOT / "tests/stores/format-2", path)


def check_later(path):
    """Its manifest has pages, its index one bit a value and decimals, and its checkpoint a name."""
    keys = np.arange(600)
    with et.open(path) as store:
        store.verify()
        assert_holds(store["t"], keys)
        index, rows = store.index("t"), rows_for(keys, 8)
        assert index.bits == 1
        best = index.search(rows[:50], 1).keys[:, 0]
        assert (best == (rows[:50] @ rows.T).argmax(1)).mean() > 0.9
        assert index.search(rows[0], where="price = 0.07").keys[0, 0] == 7
        assert nn.load(store, layer := torch.nn.Linear(1, 1), name="ranker") == {"step": 3}
        assert (layer.bias.item(), store.tags) == (2.5, {"kept": 1})


def test_format_2(later):
    check_later(later / "paged")


def test_two_towers_of_format_2_recommend_and_update(later):
    hits = call("recommend", later / "towers", "--user", "u1", "-k", 3)
    assert (hits["keys"], hits["scores"][0]) == ([11, 9, 3], pytest.approx(0.2151214))
    (day := later / "day.csv").write_text("user,item\nnew,3")
    call("train", "two-tower", day, "--store", later / "towers", "--update")
    assert not call("recommend", later / "towers", "--user", "new")["popular"]


def test_a_click_model_of_format_2_cuts_its_lists_as_it_learnt_to(later):
    scores = call("predict", later / "clicks", later / "clicks.csv")["scores"]
    assert scores[:3] == pytest.approx([0.48565813, 0.48572916, 0.48541539])


def test_a_url_of_format_1(later, s3, url):
    from embertier.store.bucket import contents

    for file in filter(Path.is_file, (root := later / "url").rglob("*")):
        key = f"{url.removeprefix('s3://models/')}/{file.relative_to(root)}"
        s3.client.put_object(Bucket="models", Key=key, Body=file.read_bytes())
    et.fetch(url, later / "fetched", tags=True)
    check_later(later / "fetched")
    assert contents.PIECE_BYTES == 16 << 20  # no file here is large enough to show it


def check_shards(_rank, size, path):
    with (distributed if size > 1 else et).open(path) as store:
        store.verify()
        for name in ("rows", "small", "one"):
            assert_same_bits(store[name].lookup(EDGE_KEYS), rows_for(EDGE_KEYS, 8))
        hits = store.index("rows").search([1] * 8, where="n = 2")
        assert (hits.counts[0], hits.keys[0, 0]) == (1, EDGE_KEYS[2])
        optimizer = optim.Adagrad(layer := nn.Embedding(store["learnt"], local=True), 1)
        nn.load(store, layer, optimizer, tag="first")
        layer([5]).sum().backward()
        optimizer.step()
        assert store["learnt"].lookup([5, 6])[:, 0] == pytest.approx([-1 - 0.5**0.5, -1])


@pytest.mark.parametrize("size", [1, 2])
def test_shards_of_format_1(models, size):
    on_ranks(size, check_shards, models / "shards")
