"""Training whose checkpoints outlive its machine."""

import os
import shutil
import sys
import time
from subprocess import PIPE
from unittest.mock import patch

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from benchmarks.launching import on_ranks
from benchmarks.services import until
from embertier import distributed
from embertier.formats.synthetic import write_clicks, write_interactions
from embertier.store.options import SnapshotOptions
from tests.buckets import use
from tests.cli.test_train import SMALL, call, model_in
from tests.distributed.test_commands import result_of
from tests.expected import assert_holds, fill

KEYS = np.arange(2000)


def version_at(url):
    time.sleep(0.1)  # since this is asked again and again
    try:
        return call("info", url)["version"]
    except ValueError:
        return 0


@pytest.fixture
def training(tmp_path):
    write_clicks(log := tmp_path / "clicks.tsv", 3000, 0)
    return "train", "dlrm", log, "--eval", log, *SMALL, "--batch-size", 64, "--resume"


@pytest.mark.slow
def test_a_run_resumes_on_an_empty_disk_with_the_same_bits(training, url, proxy, tmp_path):
    line, path = [*training, "--epochs", 3, "--store"], tmp_path / "store"
    call(*line, tmp_path / "unbroken")
    given = *line, path, "--snapshot", url, "--checkpoint-every", 5
    with services.running(sys.executable, "-m", "embertier", *given, stderr=PIPE) as process:
        until(lambda: version_at(url) > 3)
        proxy.spoil = lambda _: "hang"
        process.terminate()
        until(lambda: b"Sending the last" in process.stderr.readline())
        process.terminate()
        assert b"saved, but not sent" in process.communicate(timeout=15)[1]
    proxy.spoil, store_id = lambda _: None, et.open(path, readonly=True)._backend.status.store_id
    assert call("info", url)["meta"]["dlrm"]["position"]["rows"] < 9000
    shutil.rmtree(path)
    assert call(*given)["version"] == version_at(url)
    et.fetch(url, tmp_path / "fetched", tags=True)
    assert model_in(path) == model_in(tmp_path / "fetched") == model_in(tmp_path / "unbroken")
    assert et.open(path, readonly=True)._backend.status.store_id == store_id  # so is its topic
    assert "best" in et.open(tmp_path / "fetched", readonly=True).tags
    with pytest.raises(ValueError, match="--resume and an empty --store"):
        call(*line, tmp_path / "unbroken", "--snapshot", url)


def test_a_bucket_that_fails_stops_no_training(training, url, proxy, path, impatient, caplog):
    proxy.spoil = lambda request: "503" if request.method == "PUT" else None
    with pytest.raises(et.Error, match=r"saved, but not sent.*503"):
        call(*training, "--store", path, "--snapshot", url, "--checkpoint-every", 5)
    assert caplog.text.count("was not sent") == 1
    assert et.open(path, readonly=True).meta["dlrm"]["position"]["rows"] == 3000


@pytest.mark.slow
def test_two_towers_are_updated_on_another_machine(url, tmp_path):
    for day, more in enumerate([("--epochs", 1), ("--update",)]):
        write_interactions(log := tmp_path / f"{day}.csv", 30, 100, 8, day)
        call("train", "two-tower", log, "--store", tmp_path / str(day), "--snapshot", url, *more)
    et.fetch(url, tmp_path / "fetched")
    assert call("info", url)["meta"]["two_tower"]["updates"] == 1
    asked = "--history", et.open(tmp_path / "1", readonly=True)["item"].keys()[0]
    assert call("recommend", tmp_path / "fetched", *asked) == call(
        "recommend", tmp_path / "1", *asked
    )


def send_shards(rank, _size, path, url, variables):
    """Each rank has a folder of its own, as on hosts that share no disk."""
    use(variables)
    with distributed.open(path / str(rank), sharding={"copied": "replicated"}) as store:
        for salt in range(2):
            for name in ("cut", "copied"):
                fill(store, name, KEYS[rank::2], salt=salt)
            if not salt:
                store.commit(tag="first")
                store.snapshot(url, optimizer_state=False)
                store._backend.send_commits(url + "-each", SnapshotOptions(tags=True))
        store.create_index("cut", attributes={"key": KEYS, "n": KEYS})
        store.commit()
        until(lambda: version_at(url + "-each") == 2)


@pytest.mark.slow
def test_each_rank_sends_its_own_shard(url, s3, proxy, path, tmp_path):
    on_ranks(2, send_shards, path, url, s3.variables | proxy.variables)
    for salt, source in enumerate([url, url + "-each"]):
        et.fetch(source, copy := tmp_path / f"copy-{salt}", tags=True)
        with et.open(copy, readonly=True) as store:
            store.verify()
            for name in store:
                assert_holds(store[name], KEYS, salt)
    assert_holds(et.open(copy, readonly=True, at="first")["cut"], KEYS)
    assert (
        et.open(copy, readonly=True).index("cut").search(np.ones(8), where="n = 7").keys[0, 0] == 7
    )


def train_on(rank, size, variables, *lines):
    use(variables)
    with patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(size)):
        for line in lines:
            call(*line)


@pytest.mark.slow
def test_ranks_resume_from_a_url_with_the_same_bits(training, url, s3, proxy, tmp_path):
    first = *training, "--store", tmp_path / "first"
    sent = *first, "--snapshot", url, "--checkpoint-every", 9
    on_ranks(2, train_on, s3.variables | proxy.variables, sent, (*first, "--epochs", 2))
    result_of(2, *training, "--store", tmp_path / "second", "--snapshot", url, "--epochs", 2)
    et.fetch(url, tmp_path / "fetched")
    assert model_in(tmp_path / "fetched") == model_in(tmp_path / "first")
