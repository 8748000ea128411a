"""Snapshots to and from a real S3 server, through a proxy that fails in each way that it can."""

import os
import random
import shutil
import time
import traceback
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest

import embertier as et
from benchmarks.services import until
from embertier import nn, optim
from embertier.store.files import listings
from tests import processes
from tests.buckets import KEYS, assert_has, objects, rewrite
from tests.cli.test_train import call
from tests.expected import assert_holds, assert_same_bits, content, files_in, fill, rows_for


def test_all_that_a_commit_has_travels(path, url, tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr(listings, "INLINE_SEGMENTS", 0)
    url += "/é 100%+a"
    with et.open(path) as store:
        fill(store, "t", KEYS).lookup(KEYS[:50])
        store.create_index("t", attributes={"key": KEYS, "n": KEYS % 7})
        optimizer = optim.Adagrad(layer := nn.Embedding(fill(store, "learnt", KEYS[:9])), 1)
        layer([5]).sum().backward()
        optimizer.step()
        nn.save(store, layer, optimizer, tag="saved")
        fill(store, "t", KEYS, salt=1)
        store.commit({"day": 2}, files={"empty": b""})
        store.snapshot(url, tags=True)
        store.snapshot(url + "/bare", optimizer_state=False)
        hits, learnt = (
            store.index("t").search(np.ones(8), 5, 1, where="n = 3"),
            content(store["learnt"]),
        )
        assert call("info", url) == call("info", path) | {"sent_at": ANY}
    assert call("verify", url) == {"ok": True, "version": 2}
    assert (
        call("info", url + "/bare")["tables"]["learnt"]["bytes"]
        < (call("info", url)["tables"]["learnt"]["bytes"])
    )
    assert et.fetch(url, tmp_path / "old", at="saved") == 1
    assert_holds(et.open(tmp_path / "old", readonly=True)["t"], KEYS)
    for source, tags in ((url, {"saved": 1}), (url + "/bare", {})):
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        assert call("snapshot", source, copy, "--tags")["version"] == 2
        with et.open(copy, readonly=True) as store:
            store.verify()
            store.warm()
            assert store.stats()["t"]["cached_rows"]["ram"] >= 50
            assert (store.meta, store.tags, store.read_file("empty")) == ({"day": 2}, tags, b"")
            assert_holds(store["t"], KEYS, salt=1)
            assert_same_bits(content(store["learnt"])[1], learnt[1])
            assert (
                store.index("t").search(np.ones(8), 5, 1, where="n = 3").keys == hits.keys
            ).all()


def test_a_small_change_sends_and_fetches_little_and_the_manifest_last(path, url, proxy, tmp_path):
    keys, sizes = np.arange(200_000), []
    for changed, salt in ((keys, 0), (keys[:100], 1)):
        with et.open(path) as store:  # each close leaves another list of hot keys
            fill(store, "t", changed, 4, salt).lookup(keys[salt:])
        call("snapshot", path, url)
        writes = [request for request in proxy.done if request.method == "PUT"]
        assert [write.key.endswith("/MANIFEST") for write in writes[-2:]] == [False, True]
        proxy.done.clear()
        et.fetch(url, tmp_path / "copy")
        sizes.append([sum(r.size for r in requests) for requests in (writes, proxy.done)])
        proxy.done.clear()
    assert (np.divide(sizes[1], sizes[0]) < 0.01).all()
    assert call("snapshot", path, url)["bytes"] == 0
    rows = et.open(tmp_path / "copy", readonly=True)["t"].lookup([99, 100])
    assert_same_bits(rows, [rows_for(99, 4, 1), rows_for(100, 4)])


def test_time_outs_503s_and_cut_bodies_are_outlasted(sent, url, proxy, tmp_path, monkeypatch):
    def spoil(request):
        """Every other try of each request fails."""
        tries[request] += 1
        if tries[request] % 2:
            kinds = ["503", "drop", "hang", "lose"] + ["cut"] * 2 * (request.method == "GET")
            met[kind := dice.choice(kinds)] += 1
            return kind
        return None

    monkeypatch.setattr("embertier.store.bucket.client.SILENCE_SECONDS", 0.4)
    tries, met, dice, proxy.spoil = Counter(), Counter(), random.Random(0), spoil
    for salt in (1, 2):
        rewrite(sent, salt)
        sent.snapshot(url, grace=0)
        assert_has(url, tmp_path / "copy", salt)
    assert len(met) == 5


def test_a_transfer_that_breaks_off_leaves_the_old_version_and_goes_on(
    sent, url, proxy, tmp_path, impatient
):
    assert_has(url, copy := tmp_path / "copy", 0)
    rewrite(sent, 1)
    for method, move in (("PUT", lambda: sent.snapshot(url)), ("GET", lambda: et.fetch(url, copy))):
        proxy.moved(method)
        proxy.spoil = lambda r: "503" if r.key.endswith(".seg.5") else None
        with pytest.raises(et.StorageError, match="it answers 503"):
            move()
        proxy.spoil, before = lambda _: None, proxy.moved(method)
        assert_holds(et.open(copy, readonly=True)["t"], KEYS)
        if method == "PUT":
            assert call("verify", url)["version"] == 1
        move()
        after = proxy.moved(method)
        assert before and after and not set(before) & set(after)  # noqa: PT018
    assert_holds(et.open(copy, readonly=True)["t"], KEYS, salt=1)
    assert not (copy / "incoming").exists()


@pytest.mark.slow
def test_sigkill_at_each_request_of_a_transfer(sent, url, proxy, tmp_path):
    script = """
        import os
        from embertier.store.bucket import contents
        contents.PIECE_BYTES = 20_000
        et.open(sys.argv[1], readonly=True).verify()
        for line in sys.stdin:  # each is forked, so that it starts at once
            if not (child := os.fork()):
                print(os.getpid(), flush=True)
                if line == "send\\n":
                    et.open(sys.argv[1], readonly=True).snapshot(sys.argv[2], grace=0)
                else:
                    et.fetch(sys.argv[2], sys.argv[3])
                os._exit(0)
            print(os.waitpid(child, 0)[1], flush=True)
    """

    def kill(_):
        if next(requests) == 0:
            os.kill(until(lambda: pid), 9)

    assert_has(url, copy := tmp_path / "copy", 0)
    rewrite(sent, 1)
    with processes.start(script, sent.path, url, copy) as parent:
        for move in ("send", "fetch"):
            for limit in count():
                requests, pid, proxy.spoil = count(-limit), None, kill
                print(move, file=parent.stdin, flush=True)
                pid = int(parent.stdout.readline())
                status, proxy.spoil = int(parent.stdout.readline()), lambda _: None
                if move == "send":
                    assert_has(url, tmp_path / "seen", call("info", url)["version"] - 1)
                with et.open(copy, readonly=True) as store:
                    assert_holds(store["t"], KEYS, store.version - 1)
                if not status:
                    break
                assert status == 9
            assert limit > 2
    assert_holds(et.open(copy, readonly=True)["t"], KEYS, 1)


def test_damage_is_caught_on_the_way_and_in_the_bucket(sent, url, s3, proxy, tmp_path, impatient):
    flips = iter(["flip"])
    proxy.spoil = lambda r: next(flips, None) if r.key.endswith(".seg.1") else None
    assert_has(url, tmp_path / "copy", 0)
    rewrite(sent, 1)
    flips = iter(["flip"])
    with pytest.raises(et.StorageError, match="400 XAmzContentSHA256Mismatch"):
        sent.snapshot(url)
    sent.snapshot(url, grace=0)
    key = next(key for key in objects(s3, url) if key.endswith(".seg.1"))
    for body, cause in (
        (bytes(20_000), "a checksum fails"),
        (b"short", "20000 bytes"),
        (None, "missing"),
    ):
        if body:
            s3.client.put_object(Bucket="models", Key=key, Body=body)
        else:
            s3.client.delete_object(Bucket="models", Key=key)
        for check in (lambda: call("verify", url), lambda: et.fetch(url, tmp_path / "copy")):
            with pytest.raises(et.CorruptionError, match=f"{Path(key).stem}.*{cause}"):
                check()
    assert_holds(et.open(tmp_path / "copy", readonly=True)["t"], KEYS)
    sent.snapshot(url)
    assert_has(url, tmp_path / "copy", 1)
    rewrite(sent, 2)
    for file in (sent.path / "data").glob("*.seg"):
        with file.open("r+b") as opened:
            opened.seek(80)
            opened.write(b"damage")
    with pytest.raises(et.CorruptionError):
        sent.snapshot(url)
    assert call("verify", url)["version"] == 2


def before_the_next_manifest(proxy, overtake):
    def spoil(request):
        if request.method == "PUT" and request.key.endswith("MANIFEST"):
            proxy.spoil = lambda _: None
            overtake()

    proxy.spoil = spoil


def test_of_two_writers_one_wins_whole(sent, url, proxy, tmp_path):
    et.fetch(url, tmp_path / "rival")
    with et.open(tmp_path / "rival") as rival:
        rewrite(sent, 1)
        rewrite(rival, 2)
        for target in (url, url + "-new"):
            before_the_next_manifest(proxy, partial(rival.snapshot, target, grace=0))
            with pytest.raises(ValueError, match="written to apart from this one"):
                sent.snapshot(target)
            assert_has(target, tmp_path / "copy", 2)
    sent.snapshot(url, replace=True)
    assert_has(url, tmp_path / "copy", 1)


def test_a_writer_notices_another_that_removed_its_pieces(sent, url, proxy, tmp_path):
    et.fetch(url, tmp_path / "behind")
    behind = et.open(tmp_path / "behind", readonly=True)
    before_the_next_manifest(proxy, partial(behind.snapshot, url, grace=0))
    rewrite(sent, 1)
    sent.snapshot(url)
    assert_has(url, tmp_path / "copy", 1)


def test_a_lost_page_is_sent_again_and_a_lost_hot_set_is_done_without(
    empty, url, s3, tmp_path, monkeypatch
):
    monkeypatch.setattr(listings, "INLINE_SEGMENTS", 0)
    fill(empty, "t", KEYS).lookup(KEYS)
    empty.commit()
    for suffix in (".page.0", ".hot.0"):
        empty.snapshot(url)
        (key,) = (key for key in objects(s3, url) if key.endswith(suffix))
        s3.client.delete_object(Bucket="models", Key=key)
    assert_has(url, tmp_path / "copy", 0)


def test_a_first_fetch_that_fails_is_no_empty_store(sent, url, proxy, tmp_path, impatient):
    proxy.spoil = lambda request: "503" if "/data/" in request.key else None
    with pytest.raises(et.StorageError):
        et.fetch(url, tmp_path / "copy")
    for readonly in (True, False):
        with pytest.raises(et.StateError, match="has not ended"):
            et.open(tmp_path / "copy", readonly=readonly)
    proxy.spoil = lambda _: None
    assert et.fetch(url, tmp_path / "copy", resume=True) == 1
    with et.open(tmp_path / "copy") as store:
        store.commit()
    for source in (url, url + "-empty"):
        assert et.fetch(source, tmp_path / "copy", resume=True) == 0
    assert et.open(tmp_path / "copy", readonly=True).version == 2


def test_files_outlive_their_version_by_the_grace(sent, url, s3, monkeypatch):
    s3.client.put_object(Bucket="models", Key=url[12:] + "/data/notes.txt", Body=b"not ours")
    first, now = objects(s3, url).keys(), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    now += 9000  # the grace counts from when they go out of use
    rewrite(sent, 1)
    for seconds, are_kept in ((0, True), (3599, True), (2, False)):
        now += seconds
        sent.snapshot(url)
        assert len(first & objects(s3, url).keys()) == (len(first) if are_kept else 2)
    assert call("verify", url)["version"] == 2


def test_a_download_whose_files_go_away_turns_to_the_new_version(sent, url, proxy, tmp_path):
    def move_on(request):
        if request.key.endswith(".seg.3") and not next(turns):
            rewrite(sent, 1)
            sent.snapshot(url, grace=0)

    turns, proxy.spoil = count(), move_on
    assert_has(url, tmp_path / "copy", 1)


def test_no_version_counts_on_files_that_are_being_removed(
    sent, url, proxy, impatient, monkeypatch
):
    rewrite(sent, 1)
    proxy.spoil = lambda request: "503" if request.method in ("POST", "DELETE") else None
    with pytest.raises(et.StorageError, match="cannot remove"):
        sent.snapshot(url, grace=0)
    with pytest.raises(et.LockedError, match="begun to remove"):
        call("snapshot", sent.path, url, "--at", "first")
    monkeypatch.setattr("embertier.store.bucket.sending.REMOVAL_SECONDS", 0)
    call("snapshot", sent.path, url, "--at", "first")
    assert call("verify", url)["version"] == 1


def test_settings_come_from_a_profile_and_no_secret_is_shown_or_stored(
    sent, url, s3, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", os.environ["AWS_ACCESS_KEY_ID"] + "\n")
        sent.snapshot(url)
    names = "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    endpoint, key, secret = (os.environ[name] for name in names)
    for name in names:
        monkeypatch.delenv(name)
    (config := tmp_path / "config").write_text(
        "".join(
            f"[profile {name}]\nendpoint_url = {endpoint}\n{lines}\n"
            for name, lines in {
                "good": f"aws_access_key_id = {key}\naws_secret_access_key = {secret}",
                "bad": f"aws_access_key_id = {key}\naws_secret_access_key = {secret}x",
                "none": "",
            }.items()
        )
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "good")
    assert_has(url, tmp_path / "copy", 0)
    shown = list(files_in(tmp_path / "copy").values())
    shown += (s3.client.get_object(Bucket="models", Key=k)["Body"].read() for k in objects(s3, url))
    causes = {"bad": "403 SignatureDoesNotMatch", "none": "no credentials", "typo": "ProfileNot"}
    for profile, cause in causes.items():
        monkeypatch.setenv("AWS_PROFILE", profile)
        with pytest.raises(et.Error, match=cause) as caught:
            sent.snapshot(url)
        shown.append("".join(traceback.format_exception(caught.value)).encode())
    assert not [text for text in shown for word in (key, secret, endpoint) if word.encode() in text]


def test_what_is_no_snapshot_is_refused_with_the_cause(sent, url, s3, tmp_path):
    copied = (sent.path / "MANIFEST").read_bytes()
    s3.client.put_object(Bucket="models", Key=url[12:] + "-copied/MANIFEST", Body=copied)
    refused = {"s3://absent/model": "no bucket 'absent'", url + "-not": "no snapshot"}
    refused |= {url + "-copied": "another tool"}
    odd = "s3://", "s3://me:hunter2@models/m", "s3://models/a/../b", "s3://models/m?hunter2", "m"
    for given, cause in (refused | dict.fromkeys(odd, "a URL is a string")).items():
        with pytest.raises(ValueError, match=cause) as caught:
            et.fetch(given, tmp_path / "copy")
        assert "hunter2" not in str(caught.value)
    with pytest.raises(KeyError, match="only with --tags"):
        et.fetch(url, tmp_path / "copy", at="first")
    with pytest.raises(ValueError, match="embertier snapshot URL FOLDER"):
        et.open(url)
    assert not (tmp_path / "copy").exists()


def test_a_test_without_the_fixture_gets_no_client(path):
    with pytest.raises(ValueError, match="ProfileNotFound"):
        et.fetch("s3://bucket/model", path)
