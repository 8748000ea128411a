"""Tags, the change feed, snapshots, compaction and erasure."""

import os
import shutil

import numpy as np
import pytest

import embertier as et
from embertier.store.files import segment
from embertier.store.tiers import merges
from tests.expected import assert_holds, files_in, fill, rows_for

KEYS = np.arange(5000)


def feed(table, since):
    changes = {}
    for keys, _, deleted in table.changes(since):
        changes |= zip(keys.tolist(), deleted.tolist(), strict=True)
    return changes


def test_the_feed_lists_committed_changes_even_for_another_process(path):
    with et.open(path) as store:
        fill(store, "t", [1, 2, 3])
        store.commit(tag="start")
        fill(store, "t", [2, 4], salt=1).delete([3, 99])
        assert feed(store["t"], 1) == {}
    table = et.open(path, readonly=True)["t"]
    assert (feed(table, 1), feed(table, 2)) == ({2: False, 3: True, 4: False}, {})
    with et.open(path) as store:
        store.restore("start")
        assert feed(store["t"], 2) == {2: False, 3: False, 4: True}
        store.compact()
        with pytest.raises(et.ResyncError, match="since=0"):
            store["t"].changes(2)
        assert feed(store["t"], 0) == {1: False, 2: False, 3: False}


def test_a_table_made_anew_tells_consumers_to_resynchronise(path):
    with et.open(path) as store:
        fill(store, "t", [1])
        store.commit()
        store.drop_table("t")
        store.commit()
        fill(store, "t", [2])
        store.commit()
        with pytest.raises(et.ResyncError):
            store["t"].changes(1)


def test_a_reader_at_a_tag_follows_only_the_tag(path):
    with et.open(path) as store:
        fill(store, "t", KEYS)
        store.commit(tag="live")
        live = et.open(path, readonly=True, at="live")
        fill(store, "t", KEYS, salt=1)
        store.commit()
        store.compact()
        assert_holds(live["t"], KEYS, salt=live.refresh() - 1)
        assert live.version == 1
        store.tag("live")
        assert live.refresh() == 2
        assert_holds(live["t"], KEYS, salt=1)
        store.untag("live")
        with pytest.raises(KeyError, match="no tag"):
            live.refresh()


def test_restore_brings_back_a_dropped_table_and_refuses_to_lose_pending_writes(path):
    with et.open(path) as store:
        fill(store, "old", KEYS)
        store.commit(tag="best")
        store.drop_table("old")
        fill(store, "new", [1])
        with pytest.raises(et.Error, match="pending"):
            store.restore("best")
        store.commit()
        store.compact()
        assert store.restore("best") == 3
        assert list(store) == ["old"]
        assert_holds(store["old"], KEYS)


@pytest.mark.parametrize("link", [True, False], ids=["one disk", "another disk"])
def test_a_second_snapshot_copies_only_what_is_new(path, tmp_path, monkeypatch, link):
    def refuse(*_):
        raise OSError("cross-device link")

    def inodes():
        return {file.name: file.stat().st_ino for file in (copy / "data").iterdir()}

    copy = tmp_path / "copy"
    if not link:
        monkeypatch.setattr(os, "link", refuse)
    with et.open(path) as store:
        fill(store, "t", KEYS)
        store.commit()
        store.snapshot(copy)
        replica, first = et.open(copy, readonly=True), inodes()
        assert_holds(replica["t"], KEYS)
        fill(store, "t", [-1]).delete([0])
        store.commit()
        fill(store, "t", [-2])  # pending, so no part of it
        store.snapshot(copy)
        assert first.items() < inodes().items()
        assert len(inodes()) == len(first) + 1
        replica.refresh()
        assert_holds(replica["t"], [-1, *KEYS[1:]])
        with et.open(copy) as diverged:
            fill(diverged, "t", [-3])
        with pytest.raises(ValueError, match="would lose them"):
            store.snapshot(copy)


def test_no_byte_of_a_deleted_row_stays_unless_a_tag_keeps_it(path):
    secret = "person@example.com"
    key = et.hash_keys([secret])
    traces = secret.encode(), key.tobytes(), rows_for(key, 8).tobytes()

    def found():
        return [any(trace in file for file in files_in(path).values()) for trace in traces]

    with et.open(path) as store:
        table = store.create_table("t", 8, key_type="str")
        table.upsert([secret, "other"], rows_for([key[0], 1], 8))
        table.lookup([secret])  # puts it in the hot set
        store.commit(tag="before")
    with et.open(path) as store:
        store["t"].delete([secret])
        store.commit(tag="after")
        store.commit()
        store.compact()
        assert found() == [True] * 3
        store.untag("before")
        assert found() == [False] * 3


def test_background_compaction_bounds_space_and_segments(path):
    keys, random = np.arange(40_000), np.random.default_rng(0)
    with et.open(path, ram="1MiB") as store:
        table = fill(store, "t", keys, 32)
        store.commit()
        whole = store.stats()["t"]["bytes"]["disk"]
        for _ in range(150):
            fill(store, "t", random.choice(keys, random.choice([5, 8000])), 32)
            store.commit()
            stats = store.stats()["t"]
            assert stats["segments"] <= merges.MAX_RUNS
            assert stats["bytes"]["disk"] <= merges.MAX_SPACE * whole + (1 << 20)
        assert_holds(table, keys)
    assert sum(file.stat().st_size for file in (path / "data").iterdir()) < 4 * whole


def test_merges_go_segment_by_segment_and_never_commit_a_spill(path, monkeypatch):
    monkeypatch.setattr(segment, "MAX_RECORDS", 3000)
    monkeypatch.setattr(segment, "_BATCH_BYTES", 50_000)
    keys = np.arange(30_000)
    with et.open(path, ram="1MiB") as store:
        for salt in range(6):
            table = fill(store, "t", keys, salt=salt)
            store.commit()
        for _ in range(8):
            fill(store, "t", keys + 10, salt=9)
        store.compact()
        table.delete(keys[:10])
        assert_holds(table, keys + 10, salt=9)
        with et.open(path, readonly=True) as reader:
            assert reader.stats()["t"]["segments"] >= 8
            assert_holds(reader["t"], keys, salt=5)
        store.rollback()
        assert_holds(table, keys, salt=5)


def test_a_replicas_reader_notices_that_the_source_went_back_to_a_backup(path, tmp_path):
    with et.open(path) as store:
        fill(store, "t", KEYS)
        store.commit()
        shutil.copytree(path, tmp_path / "backup")
        fill(store, "t", KEYS, salt=1)
        store.commit()
        store.snapshot(tmp_path / "replica")
    replica = et.open(tmp_path / "replica", readonly=True)
    assert_holds(replica["t"], KEYS, salt=1)
    with et.open(tmp_path / "backup") as store:
        store.commit()
        store.commit()
        store.snapshot(tmp_path / "replica")
    assert replica.refresh() == 3
    assert_holds(replica["t"], KEYS)


def test_a_reader_verifies_after_the_writer_has_moved_a_tag(path):
    with et.open(path) as store:
        fill(store, "t", KEYS)
        store.commit(tag="best")
        reader = et.open(path, readonly=True)
        store.commit(tag="best")
        reader.verify()
        assert (reader.version, reader.refresh()) == (1, 2)
