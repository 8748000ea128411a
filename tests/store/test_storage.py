"""Every storage keeps the same contract, and the store touches files only through one."""

import random
import zlib
from pathlib import Path

import numpy as np
import pytest

import embertier as et
from embertier.store.files import shards
from embertier.store.files.local import LocalStorage
from embertier.store.files.manifest import Manifest, Shard, dump
from embertier.store.files.storage import LOCK
from embertier.store.options import Options
from tests.disks import Faulty, MemoryDisk
from tests.expected import assert_holds, fill


@pytest.fixture(params=[LocalStorage, MemoryDisk])
def storage(request, path):
    (storage := request.param()).make_folder(path)
    return storage


def write(storage, path, content):
    with storage.create(path) as file:
        file.write(content)


def read(storage, path):
    with storage.open(path) as file:
        return file.read()


def test_what_is_absent(storage, path):
    assert (storage.entry(path / "a"), storage.names(path / "a")) == (None, [])
    storage.remove(path / "a")
    for call in (storage.open, storage.sync, lambda absent: storage.map(absent, 1)):
        with pytest.raises(FileNotFoundError):
            call(path / "a")


def test_a_rename_replaces_a_file_under_its_readers(storage, path):
    write(storage, path / "a", b"old")
    write(storage, path / "b", b"new")
    mapped, before = storage.map(path / "a", 3), storage.entry(path / "a")
    storage.rename(path / "b", path / "a")
    assert (storage.names(path), read(storage, path / "a")) == (["a"], b"new")
    assert storage.entry(path / "a") != before
    assert mapped.whole(zlib.crc32(b"old")) == b"old"


def test_a_mapping_checks_its_size_and_its_bytes(storage, path):
    write(storage, path / "a", b"abc")
    for size in (0, 2, 4):
        with pytest.raises(et.CorruptionError, match=f"instead of {size}"):
            storage.map(path / "a", size)
    with pytest.raises(et.CorruptionError, match="checksum"):
        storage.map(path / "a", 3).whole(0)


def test_a_new_file_does_not_write_through_a_link(storage, path):
    write(storage, path / "a", b"kept")
    storage.link(path / "a", path / "b")
    assert storage.entry(path / "a")[:3] == (4, False, True)
    write(storage, path / "b", b"other")
    assert (read(storage, path / "a"), storage.entry(path / "a").is_shared) == (b"kept", False)


def test_a_folder_is_made_and_removed_whole(storage, path):
    for _ in range(2):
        storage.make_folder(path / "a" / "b")
    write(storage, path / "a" / "b" / "c", b"")
    assert storage.entry(path / "a").is_folder
    storage.remove(path / "a")
    assert storage.names(path) == []


def test_a_lock_keeps_others_out_until_it_ends(storage, path):
    for token in ("first", "second"):
        with storage.lock(path, token):
            with pytest.raises(et.LockedError), storage.lock(path, "refused"):
                pass
            assert read(storage, path / LOCK).endswith(token.encode())


@pytest.mark.parametrize("prepares_again", [False, True])
def test_a_reader_finds_a_turn_that_a_shard_publishes_under_it(storage, path, prepares_again):
    old, new = (Manifest("store", shard=Shard(0, 0, 2, 0, turn)) for turn in (1, 2))
    write(storage, path / shards.MANIFEST, dump(old))
    write(storage, path / shards.PREPARED, dump(new))
    opened = []

    def publish_before_the_second(call):
        opened.append(call)
        if len(opened) == 2:
            storage.rename(path / shards.PREPARED, path / shards.MANIFEST)
            if prepares_again:
                write(storage, path / shards.PREPARED, b"")

    assert shards.read(Faulty(storage, publish_before_the_second, ["open"]), path, 2)[0] == new


def test_a_power_cut_keeps_only_what_was_synced():
    disk, root = MemoryDisk(), Path("/")
    for name in ("whole", "unsynced"):
        write(disk, root / name, b"content")
    disk.sync(root / "whole")
    disk.sync(root)
    write(disk, root / "unlisted", b"content")
    disk.sync(root / "unlisted")
    after = disk.after_power_cut(0, random.Random(0))
    assert after.names(root) == ["whole", "unsynced"]
    assert read(after, root / "whole") == b"content" != read(after, root / "unsynced")


def test_a_store_in_another_storage_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(Options, "storage", MemoryDisk())
    keys = np.arange(9000)
    with et.open(tmp_path / "store", ram="1MiB") as store:
        fill(store, "t", keys, 64).lookup(keys)
        store.create_index("t")
        store.commit(files={"a": b"a"}, tag="kept")
        store.compact()
        store.restore("kept")
    with et.open(tmp_path / "store", readonly=True) as store:
        store.snapshot(tmp_path / "copy", copy=True)
    with et.open(tmp_path / "copy") as store:
        store.verify()
        store.warm()
        assert store.stats()["t"]["cached_rows"]["ram"]
        assert_holds(store["t"], keys)
    assert not list(tmp_path.iterdir())
