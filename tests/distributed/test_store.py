import os
import shutil
import signal
import time
from concurrent.futures.process import BrokenProcessPool
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import embertier as et
from benchmarks.launching import on_ranks
from embertier import distributed
from embertier.store.files.folder import Folder
from tests.expected import (
    EDGE_KEYS,
    assert_holds,
    assert_same_bits,
    content,
    files_in,
    fill,
    rows_for,
)

KEYS = np.append(EDGE_KEYS, np.arange(2, 500))
KINDS = "row", "table", "replicated"


def use(rank, size, path):
    with distributed.open(path) as store:
        for kind in KINDS:
            table = fill(store, kind, KEYS[rank::size], sharding=kind, default=0.5)
            table.upsert([7], rows_for([7], 8, size - 1 - rank))
            table.delete(KEYS[400 + rank :: size])
            asked = KEYS[380 : 380 + 30 * rank].reshape(-1, 2)
            rows, found = table.find(asked)
            assert np.array_equal(found, np.isin(asked, KEYS[:400]))
            assert_same_bits(rows, np.where(found[..., None], rows_for(asked, 8), 0.5))
            mean = table.pool(asked.ravel(), [0, 0, asked.size], "mean")
            np.testing.assert_allclose(mean[1], rows.sum((0, 1)) / max(asked.size, 1), atol=1e-5)
            assert len(table) == store.stats()[kind]["rows"] == 400
        words = store.create_table("words", 1, key_type="str")
        words.upsert([f"w{rank}" * 50], [[rank]])
        assert words.ids(["w0" * 50, "none"]) == ["w0" * 50, None]
        assert store.commit({"by": rank}, files={"note": b"%d" % rank}, tag="kept") == 1
        assert (store.meta, store.read_file("note")) == ({"by": 0}, b"0")
        fill(store, "row", KEYS, salt=1, default=0.5)
        store.rollback()
        store.drop_table("table")
        store.commit()
        assert store.restore("kept") == 3
        store.compact()
        store.verify()
        store.snapshot(path.with_name("copy"))
        with pytest.raises(et.LockedError):
            et.open(path)
        with pytest.raises(KeyError, match="no tag"):
            store.untag("none")
        with pytest.raises(et.Error, match="same call"):
            store.create_table("odd", 1 + rank)
        with pytest.raises(et.Error, match="same calls"):
            store.commit() if rank else store["row"].lookup([1])
        with pytest.raises(et.Error, match="same call"):
            store["replicated" if rank else "row"].pool([1], [0, 1])
        with pytest.raises(TypeError, match="float"):
            store["row"].lookup([1.5] if rank == 1 else [1])
        with pytest.raises(ValueError, match="rows"):
            store["row"].upsert([1], np.ones((1, 99 if rank == 2 else store["row"].dim)))
        return {kind: content(store[kind])[0] for kind in KINDS}


def test_ranks_share_one_store(path):
    shares = on_ranks(3, use, path)
    for kind in KINDS:
        assert sorted(np.concatenate([share[kind] for share in shares])) == sorted(KEYS[:400])
    assert min(len(share["row"]) for share in shares) > 100
    before = files_in(path)
    for folder, readonly in ((path, True), (path.with_name("copy"), True), (path, False)):
        assert files_in(path) == before
        with et.open(folder, readonly=readonly) as store:
            store.verify()
            for kind in KINDS:
                assert_holds(store[kind], KEYS[:400])


def write(rank, size, path, salts, fatal=(-1, 0)):
    """A rank dies before its n-th fsync."""
    syncs, sync = count(), Folder.sync

    def dying(*arguments):
        if (rank, next(syncs)) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        sync(*arguments)

    Folder.sync = dying
    with distributed.open(path) as store:
        for salt in salts:
            fill(store, "t", KEYS[rank::size], salt=salt)
            store.commit({"salt": salt}, tag="last")


@pytest.mark.slow
@pytest.mark.parametrize("first", ["plain", 2, 3])
def test_a_rank_that_is_killed_at_any_moment_leaves_one_whole_commit(tmp_path, first):
    if first == "plain":
        with et.open(tmp_path / "first") as store:
            fill(store, "t", KEYS, salt=1)
            store.commit({"salt": 1}, tag="last")
    else:
        on_ranks(first, write, tmp_path / "first", [1])
    seen = set()
    for moment in count(0, 1 if first == 2 else 2):
        shutil.copytree(tmp_path / "first", path := tmp_path / str(moment))
        try:
            on_ranks(2, write, path, [2], (moment % 3 % 2, moment))
            break
        except BrokenProcessPool:
            seen.add(salt := (reader := et.open(path, readonly=True)).meta["salt"])
        assert_holds(reader["t"], KEYS, salt)
        if moment % 4:
            on_ranks(2, write, path, [])
        with et.open(path) as store:
            assert store.version == store.tags["last"] == salt
            assert_holds(store["t"], KEYS, salt)
    assert 1 in seen


def test_a_commit_that_one_shard_has_published_is_finished_on_the_others(path, tmp_path):
    on_ranks(2, write, path, [1])
    shutil.copytree(shard := path / "shard-1-1", tmp_path / "before")
    on_ranks(2, write, path, [2])
    (shard / "MANIFEST").rename(shard / "MANIFEST.next")
    shutil.copytree(tmp_path / "before", shard, dirs_exist_ok=True)
    assert_holds(et.open(path, readonly=True)["t"], KEYS, 2)
    on_ranks(2, write, path, [])
    assert not (shard / "MANIFEST.next").exists()
    assert_holds(et.open(path)["t"], KEYS, 2)


def fail_on_one(rank, _size, path):
    with distributed.open(path) as store:
        table, sync_files = fill(store, "t", KEYS), Folder.sync_files

        def full(*_):
            raise et.StorageError("the disk is full")

        Folder.sync_files = full if rank else sync_files
        with pytest.raises(et.StorageError, match="full"):
            store.commit()
        assert (store.version, len(table)) == (0, len(KEYS))
        Folder.sync_files = sync_files


def fail_to_rename(rank, _size, path):
    def full(*_):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, distributed.open(path) as store:
        fill(store, "t", KEYS)
        if rank:
            patch.setattr("pathlib.Path.replace", full)


def test_a_commit_stands_once_all_have_voted_for_it(path):
    with pytest.raises(et.StorageError, match="space"):
        on_ranks(2, fail_to_rename, path)
    assert_holds(et.open(path)["t"], KEYS)


def test_a_commit_that_fails_on_one_shard_is_made_on_none(path):
    on_ranks(2, fail_on_one, path)
    assert_holds((store := et.open(path, readonly=True))["t"], KEYS)
    assert store.version == 1


def apart(rank, size, path, hosts, salts):
    write(rank, size, path / hosts[rank], salts)


def test_hosts_with_folders_of_their_own_reshard_over_the_network(path):
    with et.open(path / "b") as store:
        fill(store, "old", KEYS)
    on_ranks(2, apart, path, "ab", [1])
    with pytest.raises(et.CorruptionError, match="copy their folders here"):
        et.open(path / "a")
    on_ranks(3, apart, path, "bca", [])
    for host in "bc":
        shutil.copytree(path / host, path / "a", dirs_exist_ok=True)
    with et.open(path / "a") as store:
        assert_holds(store["old"], KEYS)
        assert_holds(store["t"], KEYS, 1)
        assert [len(keys) for keys, *_ in store["old"].changes(1)] == []


def test_a_backup_beside_newer_shards_replaces_nothing(path, tmp_path):
    with et.open(path) as store:
        fill(store, "t", KEYS)
    shutil.copytree(path, tmp_path / "backup")
    on_ranks(2, write, path, [1])
    shutil.copytree(tmp_path / "backup", path, dirs_exist_ok=True)
    for attempt in (lambda: et.open(path), lambda: on_ranks(2, write, path, [])):
        with pytest.raises(ValueError, match="out of date"):
            attempt()
    (path / "MANIFEST").unlink()
    assert_holds(et.open(path)["t"], KEYS, 1)


def policies(_rank, _size, path):
    before = set(Path("/proc/self/task").iterdir())
    with distributed.open(path):
        new = set(Path("/proc/self/task").iterdir()) - before
        return os.sched_getscheduler(0), {os.sched_getscheduler(int(task.name)) for task in new}


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has this policy")
def test_only_the_threads_of_gloo_are_unhurried(path):
    for main, others in on_ranks(2, policies, path):
        assert main == os.SCHED_OTHER
        assert os.SCHED_BATCH in others


def wait_for(file):
    while not file.exists():
        time.sleep(0.01)


def outlive(rank, _size, path):
    """Rank 1 waits for rank 0, which finds rank 2 gone and keeps the store open."""
    store = distributed.open(path / "store", servers=2, timeout=30)
    store._backend.ranks.gather(0)
    if rank == 2:
        time.sleep(0.5)
        store._backend.ranks.close()
        return (path / "gone").touch()
    if rank == 0:
        wait_for(path / "gone")
        time.sleep(0.3)
    with pytest.raises(et.Error, match="has lost another") as caught:
        store.follow() if rank else store.create_table("u", 1)
    (path / "woken").touch() if rank else wait_for(path / "woken")
    return str(caught.value)


def test_a_rank_that_has_lost_another_wakes_those_that_wait_for_it(tmp_path):
    assert "Timed out" not in on_ranks(3, outlive, tmp_path)[1]


def name_an_unknown_table(rank, _size, path):
    with distributed.open(path) as store:
        fill(store, "t", KEYS)
        store.create_index("t")
        for call in (store.drop_table, store.drop_index, store.index):
            with pytest.raises(et.NotFoundError, match="unknown"):
                call("t" if rank else "unknown")
        assert store.index("t").stats()["rows"] == len(KEYS)


def test_a_table_that_one_rank_names_wrongly_is_refused_on_all(path):
    on_ranks(2, name_an_unknown_table, path)
