import csv
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import embertier as et
from tests.cli.test_train import call
from tests.processes import command, json_of
from tests.training import bits


@pytest.mark.slow
def test_the_defaults_learn_beauty_and_search_costs_little(data, path):
    items = data("beauty/attributes.json")
    result = call(
        "train", "two-tower", data("beauty/sequences.txt"), "--store", path, "--items", items
    )
    assert result["hit_rate_at_10"] >= 0.09
    assert 0.05 < result["ndcg_at_10"] < result["hit_rate_at_10"]
    assert result["popularity"]["hit_rate_at_10"] == pytest.approx(0.0115, abs=0.001)
    for way in ("search", "int8"):
        assert result[f"{way}_hit_rate_at_10"] >= 0.95 * result["hit_rate_at_10"]
    found = call("recommend", path, "--user", 1, "--where", "attributes = 4")
    assert [4 in listed for listed in found["attributes"]["attributes"]] == [True] * 10


@pytest.mark.slow
def test_movielens_gives_unseen_westerns(data, path):
    ratings, movies = data("movielens/ratings.csv"), data("movielens/movies.csv")
    call("train", "two-tower", ratings, "--store", path, "--items", movies, "--epochs", 1)
    rated, films = (
        list(csv.reader(file.read_text().splitlines()))[1:] for file in (ratings, movies)
    )
    westerns = {int(row[0]) for row in films if "Western" in row[2]} & {
        int(row[1]) for row in rated
    }
    unseen = westerns - {int(row[1]) for row in rated if row[0] == "1"}
    arguments = "recommend", path, "--user", 1, "--where", "genres = 'Western'"
    found = json_of(*arguments, "-k", 1000)
    assert sorted(found["keys"]) == sorted(unseen) != sorted(westerns)
    lines = command(*arguments).stdout.splitlines()
    assert lines[0].split() == ["key", "score", "title", "genres"]
    assert [int(line.split()[0]) for line in lines[1:]] == found["keys"][:10]


@pytest.fixture
def log(tmp_path):
    """Synthetic users who each walk along the items."""
    starts = np.random.default_rng(0).integers(300, size=600)
    rows = [
        f"u{user},{(start + step) % 300:03}"
        for user, start in enumerate(starts)
        for step in range(9)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["user,item", *rows]))
    return tmp_path / "log.csv"


@pytest.mark.slow
def test_a_run_that_is_killed_and_interrupted_ends_with_the_same_bits(log, tmp_path):
    arguments = (
        "train",
        "two-tower",
        log,
        "--epochs",
        8,
        "--checkpoint-every",
        7,
        "--resume",
        "--store",
    )
    whole, broken, version = call(*arguments, tmp_path / "whole"), tmp_path / "broken", 0
    assert whole["hit_rate_at_10"] > 0.9
    for stop, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        with subprocess.Popen(
            [sys.executable, "-m", "embertier", *map(str, arguments), broken]
        ) as run:
            before = version
            while version < before + 2 and run.poll() is None:
                time.sleep(0.01)
                if (broken / "MANIFEST").exists():
                    with et.open(broken, readonly=True, ram="1MiB") as store:
                        version = store.version
            run.send_signal(stop)
        assert run.returncode == status
    assert "has not ended" in command("recommend", broken, "--user", "u1").stderr
    assert call(*arguments, broken, "--ram", "1MiB")["ndcg_at_10"] == whole["ndcg_at_10"]
    with et.open(broken) as ours, et.open(tmp_path / "whole") as theirs:
        assert bits(ours) == bits(theirs)


@pytest.mark.slow
def test_string_ids_come_back_and_mistakes_are_one_message(log, path):
    call("train", "two-tower", log, "--store", path)
    last = log.read_text().splitlines()[9].split(",")[1]
    assert f"{(int(last) + 1) % 300:03}" in call("recommend", path, "--user", "u0", "-k", 3)["keys"]
    for arguments, message in [
        (("recommend", path, "--user", "u600"), "no user 'u600'"),
        (("recommend", path, "--user", "u0", "--where", "year > 1"), "no attribute 'year'"),
        (("train", "two-tower", log, "--store", path), "pass --resume"),
    ]:
        result = command(*arguments)
        assert (result.returncode, result.stdout) == (1, "")
        assert message in result.stderr
        assert "Traceback" not in result.stderr
