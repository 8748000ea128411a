"""A shop whose synthetic customers each keep to one aisle of 20 items, and have a favourite."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import embertier as et
from embertier.models import retrieval_runs
from tests.cli.test_train import call
from tests.training import bits

USERS, AISLES = 200, 10


def write_days(path, days, users=range(USERS), more=()):
    lines = ["user,item,time", *more]
    for day in days:
        for user in users:
            picks = [user % 19, *np.random.default_rng([day, user]).integers(20, size=2)]
            lines += [f"u{user},{user % AISLES * 20 + pick:03},{day}" for pick in picks]
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    rows = [f"{item:03},{item % 2}" for item in range(AISLES * 20 + 3)]
    (folder / "items.csv").write_text("\n".join(["item,odd", *rows]))
    given = write_days(folder / "log.csv", range(5)), "--eval", write_days(folder / "5.csv", [5])
    options = "--items", folder / "items.csv", "--epochs", 2, "--dim", 16, "--batch-size", 128
    return folder, call("train", "two-tower", *given, *options, "--store", folder / "store")


def events_in(path):
    events = {}
    for line in path.read_text().splitlines()[1:]:
        events.setdefault(line.split(",")[0], set()).add(line.split(",")[1])
    return events


@pytest.mark.parametrize("name", ["all.parquet", "all.CSV"])
@pytest.mark.parametrize("repeats", [False, True])
def test_the_lists_of_all_users_have_the_score_that_training_gave(shop, tmp_path, name, repeats):
    (folder, result), flags = shop, ["--recall", 1, *["--include-seen"] * repeats]
    written = call("recommend", folder / "store", "--all-users", "--out", tmp_path / name, *flags)
    assert written == {"users": USERS, "rows": 10 * USERS}
    texts = csv.ConvertOptions(column_types={"key": "string"})
    is_text = name.endswith("CSV")
    table = (
        csv.read_csv(tmp_path / name, convert_options=texts)
        if is_text
        else pq.read_table(tmp_path / name)
    )
    rows, seen, wanted = table.to_pylist(), *map(events_in, (folder / "log.csv", folder / "5.csv"))
    assert any(row["key"] in seen[row["user"]] for row in rows) == repeats
    precision = np.mean([row["key"] in wanted[row["user"]] for row in rows])
    ours, theirs = (result["with_repeats"], "most_bought") if repeats else (result, "popularity")
    assert precision == pytest.approx(ours["precision_at_10"])
    assert precision > result[theirs]["precision_at_10"]
    one = call("recommend", folder / "store", "--user", "u7", *flags)
    assert [row["key"] for row in rows if row["user"] == "u7"] == one["keys"]
    assert (result["warnings"], one["popular"]) == ([], False)


def test_repeats_put_the_favourite_first_and_obey_a_filter(shop):
    ask = "recommend", shop[0] / "store", "--user", "u1", "--include-seen", "--recall", 1
    found = call(*ask, "-k", 200)
    assert found["keys"][0] == "021"
    assert found["scores"] == sorted(found["scores"], reverse=True)
    even = [key for key in found["keys"] if not int(key) % 2 and key != "022"]
    assert call(*ask, "--where", "ODD = 0 AND key != '022'")["keys"] == even[:10]


def test_a_history_a_stranger_and_similar_items(shop):
    store = shop[0] / "store"
    found = call("recommend", store, "--history", "041, 045,nothing")
    assert found == call("recommend", store, "--history", "041,045")
    found = found["keys"]
    assert {int(key) // 20 for key in found} == {2}
    assert not {"041", "045"} & {*found}
    first, *_ = call("recommend", store, "--user", "u3", "-k", 3)["keys"]
    assert first not in call("recommend", store, "--user", "u3", "--history", first)["keys"]
    assert [int(key) // 20 for key in call("similar", store, first, "-k", 3)["keys"]] == [3] * 3
    for stranger in (("--user", "who"), ("--history", "nothing")):
        with pytest.raises(et.Error, match="pass --or-popular"):
            call("recommend", store, *stranger)
        found = call("recommend", store, *stranger, "--or-popular")
        assert found["popular"]
        with et.open(store, readonly=True) as opened:
            counts = buyers(opened)
        assert counts[list(map(int, found["keys"]))].tolist() == sorted(counts)[:-11:-1]


def buyers(store):
    keys = [f"{item:03}" for item in range(203)]
    return np.expm1(10 * store["item"].lookup(keys)[:, -1]).round()


def test_an_update_is_one_commit_that_keeps_the_past(shop, path, tmp_path):
    shutil.copytree(shop[0] / "store", path)
    more = [f"u{user},201,6" for user in range(0, 100, AISLES)]
    day = write_days(tmp_path / "day.csv", [6, 7], [*range(0, 100, AISLES), 1000], more)
    with et.open(path, readonly=True) as store:
        version, counts, vector = store.version, buyers(store), store["user"].lookup("u1")
        result = call("train", "two-tower", day, "--store", path, "--update")
        assert (store.refresh(), result["tested_users"]) == (version + 1, 10)
        old, new = events_in(shop[0] / "log.csv"), events_in(day)
        taken = [int(key) for keys in old.values() for key in keys]
        assert counts.tolist() == np.bincount(taken, minlength=203).tolist()
        fresh = [int(key) for user, keys in new.items() for key in keys - old.get(user, set())]
        assert (buyers(store) - counts).tolist() == np.bincount(fresh, minlength=203).tolist()
        assert (store["user"].lookup("u1") == vector).all()
    for user in ("u0", "u1", "u1000"):
        unseen = call("recommend", path, "--user", user, "-k", 999)["keys"]
        everything = {*(f"{item:03}" for item in range(200)), "201"}
        assert {*unseen} == everything - old.get(user, set()) - new.get(user, set())
    assert (
        "201" in call("recommend", path, "--user", "u1000", "--where", "odd = 1", "-k", 20)["keys"]
    )
    for arguments, message in [
        ((day, "--update"), "these very events already"),
        ((shop[0] / "log.csv", "--update"), "these very events already"),
        ((shop[0] / "log.csv", "--resume"), "only --update goes on"),
        ((day, "--update", "--dim", 8), "--dim 16"),
    ]:
        with pytest.raises(et.Error, match=message):
            call("train", "two-tower", *arguments, "--store", path)


def test_an_update_that_fails_changes_nothing(shop, path, tmp_path, monkeypatch):
    shutil.copytree(shop[0] / "store", path)
    monkeypatch.setattr(retrieval_runs.Update, "_save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call("train", "two-tower", shop[0] / "5.csv", "--store", path, "--update")
    with et.open(path) as ours, et.open(shop[0] / "store", readonly=True) as theirs:
        assert (ours.version, bits(ours)) == (theirs.version, bits(theirs))


def test_a_model_that_loses_says_so(shop, path, tmp_path):
    """Everyone turns to the best sellers."""
    store = shutil.copytree(shop[0] / "store", path)
    popular = call("recommend", store, "--user", "who", "--or-popular")["keys"]
    rows = [f"u{user},{key}" for user in range(USERS) for key in popular]
    (tmp_path / "day.csv").write_text("\n".join(["user,item", *rows]))
    result = call("train", "two-tower", tmp_path / "day.csv", "--store", store, "--update")
    assert "the model loses to the popular items" in result["warnings"][0]


def test_an_update_fits_the_stored_ids_and_attributes_and_leaves_deleted_items_out(path):
    def file(name, *lines):
        path.with_name(name).write_text("\n".join(lines))
        return path.with_name(name)

    rows = [f"{user},{(user + step) % 9},{step // 2}" for user in range(9) for step in range(6)]
    log, train = file("log.csv", "user,item,n", *rows), ("train", "two-tower", "--store", path)
    items = "--items", file("items.csv", "item,title,tags", "1,Up,a|b", "2,Ran,c")
    later = "--eval", file("later.csv", "user,item,n", "guest,1,9", "1,gift,9", "1,0,9")
    assert call(*train, log, *items, *later, "--time", "n", "--epochs", 1)["tested_users"] == 1
    with pytest.raises(et.Error, match="other interactions or columns"):
        call(*train, log, *later, "--resume")
    with pytest.raises(et.Error, match="users are integers, and '007'"):
        call(*train, file("day.csv", "user,item,n", "7,1,9", "007,2,9"), "--update")
    with et.open(path) as store:
        store["item"].delete([5])
    items = "--items", file("items.csv", "item,Title,tags", "2,1984,7")
    call(*train, file("day.csv", "user,item,n", "1,8,9"), *items, "--update")
    found = call("recommend", path, "--user", "guest", "--or-popular", "--where", "key IN (2, 5)")
    assert found["attributes"] == {"title": ["1984"], "tags": [["7"]]}
