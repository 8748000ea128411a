"""What a snapshot shares with its store, and that a refused call leaves its folder as it was."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import embertier as et
from embertier.cli import snapshots, upkeep
from embertier.store.files import folder, manifest, shards
from tests.expected import assert_holds, assert_same_bits, content, files_in, fill

KEYS = np.arange(500)


@pytest.fixture
def sharded(tmp_path):
    stores = Path(__file__).parents[1] / "stores"
    return shutil.copytree(next(stores.rglob("shard-*-0")).parent, tmp_path / "sharded")


def links(path):
    return {file.stat().st_nlink for file in (path / "data").iterdir()}


def damage(path):
    for file in (path / "data").glob("*.seg"):
        with file.open("r+b") as opened:
            opened.seek(80)
            opened.write(b"damage")


def test_a_true_copy_shares_nothing_even_over_a_linked_snapshot(path, tmp_path):
    backup = tmp_path / "backup"
    with et.open(path) as store:
        fill(store, "old", KEYS)
        store.commit(tag="kept", files={"note": b"1"})
        store.snapshot(backup)
        assert links(backup) == {2}
        with et.open(backup) as copy:
            copy.tag("monday")
        store.drop_table("old")
        fill(store, "t", KEYS)
        store.commit()
    snapshots.snapshot(path, backup, copy=True)
    assert links(backup) == links(path) == {1}
    inodes = {file: file.stat().st_ino for file in (backup / "data").iterdir()}
    snapshots.snapshot(path, backup, copy=True)
    assert {file: file.stat().st_ino for file in (backup / "data").iterdir()} == inodes
    damage(path)
    et.open(backup, readonly=True).verify()
    assert_holds(et.open(backup, readonly=True)["t"], KEYS)
    assert_holds(et.open(backup, readonly=True, at="monday")["old"], KEYS)


def test_damage_does_not_replace_a_sound_backup(path, tmp_path):
    with et.open(path) as store:
        fill(store, "t", KEYS)
        store.commit()
        store.snapshot(tmp_path / "backup", copy=True)
        fill(store, "t", KEYS, salt=1)
        store.commit()
        damage(path)
        with pytest.raises(et.CorruptionError):
            store.snapshot(tmp_path / "backup", copy=True)
    assert_holds(et.open(tmp_path / "backup", readonly=True)["t"], KEYS)


def test_refused_calls_leave_a_sharded_store_as_it_is(path, sharded, monkeypatch):
    before = files_in(sharded)
    with et.open(path) as store:
        fill(store, "t", KEYS)
        store.commit()
        with pytest.raises(ValueError, match="would lose them"):
            store.snapshot(sharded)
    for refused in (
        lambda: upkeep.restore(sharded, "unknown"),
        lambda: upkeep.tag(sharded, "unknown", delete=True),
        lambda: upkeep.tag(sharded, "a/b"),
    ):
        with pytest.raises(et.Error, match="tag"):
            refused()
    placement = dict.fromkeys(et.open(sharded, readonly=True), "ram")
    monkeypatch.setattr("embertier.store.tiers.slots.SlotMap.could_hold", lambda *_: False)
    with pytest.raises(ValueError, match="wholly in ram"):
        et.open(sharded, placement=placement)
    assert files_in(sharded) == before


def test_shards_are_joined_where_there_are_no_hard_links(sharded, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    with et.open(sharded, readonly=True) as store:
        wanted = {name: content(store[name]) for name in store}
    monkeypatch.setattr(os, "link", refuse)
    with monkeypatch.context() as patch:  # a copy that is cut short must not pass for whole
        patch.setattr(folder.merge, "read_ahead", refuse)
        with pytest.raises(et.StorageError):
            et.open(sharded)
    with et.open(sharded) as store:
        store.verify()
        assert not shards.folders_in(store._backend.status.options.storage, sharded)
        for name, (keys, rows) in wanted.items():
            assert_same_bits(store[name].lookup(keys), rows)


@pytest.mark.parametrize("url", ["hdfs://host/x", Path("gs://b/x"), Path("s3://"), "file:///x"])
def test_a_url_is_never_a_path(path, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with et.open(path) as store:
        for call in (et.open, store.snapshot):
            with pytest.raises(ValueError, match="is a URL"):
                call(url)
        assert list(tmp_path.iterdir()) == [path]
        store.snapshot(tmp_path / "s3:" / "x")
        store.snapshot("run-12:30")


@pytest.mark.parametrize("at", [None, "live"])
def test_a_refresh_with_nothing_new_parses_nothing(path, sharded, monkeypatch, at):
    with et.open(path) as store:
        fill(store, "t", KEYS)
        store.commit(tag="live")
        readers = et.open(path, readonly=True, at=at), et.open(sharded, readonly=True)
        with monkeypatch.context() as patch:
            patch.setattr(shards, "read", None)
            patch.setattr(manifest, "load_version", None)
            for reader in readers:
                assert (reader._backend.status.is_behind(), reader.refresh()) == (
                    False,
                    reader.version,
                )
        for version in range(2, 12):  # manifests of one size, in quick succession
            store.commit(tag="live")
            assert readers[0]._backend.status.is_behind()
            assert readers[0].refresh() == version
        store.commit()
        assert readers[0]._backend.status.is_behind() == (at is None)
