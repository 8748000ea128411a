"""Containers and file systems. Files that the tests write stand in for the kernel's own."""

import errno
import fcntl
import gc
import os
from pathlib import Path

import numpy as np
import pytest

import embertier as et
from embertier.store import options
from embertier.store.files import mapping
from embertier.store.system import mounts
from tests.expected import assert_holds, fill

KEYS = np.arange(50)
_V1 = "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n1:cpuset:/\n0::/\n"


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    def write(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(mounts, "PROCESS", tmp_path)
    return write


@pytest.mark.parametrize(
    ("groups", "root", "limits", "threads", "mebibytes"),
    [
        ("0::/\n", "/", {"cpu.max": "150000 100000", "memory.max": "67108864"}, 2, 32),
        ("0::/pod/box\n", "/", {"pod/box/cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/../other\n", "/", {"cpu.max": "20000 100000"}, 1, None),
        (
            "0::/pod/box\n",
            "/",
            {"pod/cpu.max": "3000 1000", "pod/box/cpu.max": "5000 1000"}
            | {"pod/memory.max": "33554432", "pod/box/memory.max": "max"},
            3,
            16,
        ),
        (
            _V1,
            "/",
            {"c/pod/cpu.cfs_quota_us": "400000", "c/pod/cpu.cfs_period_us": "100000"}
            | {"c/pod/box/cpu.cfs_quota_us": "-1", "c/pod/box/cpu.cfs_period_us": "100000"}
            | {"m/pod/box/memory.limit_in_bytes": "67108864"},
            4,
            32,
        ),
        (
            _V1,
            "/pod",
            {"c/box/cpu.cfs_quota_us": "500000", "c/box/cpu.cfs_period_us": "100000"}
            | {"m/box/memory.limit_in_bytes": "16777216", "m/memory.limit_in_bytes": str(2**62)},
            5,
            8,
        ),
    ],
    ids=["v2", "no limit", "outside the namespace", "v2 nested", "v1 nested", "v1 in a container"],
)
def test_defaults_keep_to_the_control_groups(
    kernel, tmp_path, monkeypatch, groups, root, limits, threads, mebibytes
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    unlimited, point = options.default_ram_bytes(), rf"{tmp_path}/my\040groups"
    lines = [
        f"30 20 0:26 {root} {point} rw shared:4 - cgroup2 cgroup2 rw",
        f"31 20 0:27 {root} {point}/c rw - cgroup cgroup rw,cpu,cpuacct",
        f"32 20 0:28 {root} {point}/m rw - cgroup cgroup rw,memory",
    ]
    kernel({"cgroup": groups, "mountinfo": "\n".join(lines) + "\n"})
    kernel({f"my groups/{name}": f"{text}\n" for name, text in limits.items()})
    assert options.default_threads() == threads
    assert options.default_ram_bytes() == (mebibytes << 20 if mebibytes else unlimited)


def test_on_nfs_a_file_that_another_host_removed_is_an_error(path, kernel, caplog):
    with et.open(path) as store:
        fill(store, "here", KEYS)
        fill(store, "there", KEYS)
        store.commit()
        device = f"{os.major(path.stat().st_dev)}:{os.minor(path.stat().st_dev)}"
        kernel({"mountinfo": f"40 20 {device} / {path} rw - nfs4 files:/export rw,vers=4.2\n"})
        et.open(path, readonly=True).close()
        assert not caplog.text
        (path / "LOCK").write_text("process 1 on another-host\n")
        reader = et.open(path, readonly=True)
        assert "is on NFS" in caplog.text
        kept = store._backend._catalog.table("here").rows.disk.pages[0].files[0].file.path
        os.link(kept, path / "data" / ".nfs0001")  # as NFS does on the host that has it mapped
        fill(store, "here", KEYS, salt=1)
        fill(store, "there", KEYS, salt=1)
        store.commit()
        store.compact()
    assert_holds(reader["here"], KEYS)
    with pytest.raises(et.CorruptionError, match=r"another host.*refresh\(\)"):
        reader["there"].keys()
    reader.refresh()
    assert_holds(reader["there"], KEYS, salt=1)


@pytest.mark.parametrize("answer", [0, errno.ENOTSUP, errno.EIO])
def test_on_macos_every_fsync_goes_on_to_the_drive(path, monkeypatch, answer):
    def control(descriptor, command):
        flushed.append((descriptor, command))
        if answer:
            raise OSError(answer, os.strerror(answer))

    store, synced, flushed = et.open(path), [], []
    fill(store, "t", KEYS)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((descriptor, 51)))
    if answer == errno.EIO:
        with pytest.raises(et.StorageError):
            store.commit()
    else:
        assert (store.commit(), len(synced)) == (1, 4)
    assert flushed == synced
    store.close()


def _allow_mappings(monkeypatch, most):
    gc.collect()
    monkeypatch.setattr(mapping, "_mappings", set())
    monkeypatch.setattr(mapping, "MAX_MAPPINGS", most)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists mappings")
def test_many_small_tables_leave_the_process_most_of_its_mappings(path, monkeypatch):
    _allow_mappings(monkeypatch, 40)
    with et.open(path) as store:
        for salt in range(2):
            for name in range(30):
                fill(store, str(name), KEYS, salt=salt)
            store.commit(files={"note": b"%d" % salt})
        assert Path("/proc/self/maps").read_text().count(str(path)) <= 11
    with et.open(path, readonly=True) as reader:
        reader.verify()
        assert reader.read_file("note") == b"1"
        for name in reader:
            assert_holds(reader[name], KEYS, salt=1)


def test_too_many_large_files_are_refused_with_the_cure(path, monkeypatch):
    _allow_mappings(monkeypatch, 16)
    with et.open(path) as store:
        for name in range(20):
            fill(store, str(name), KEYS, 512)
        with pytest.raises(et.StorageError, match=r"vm\.max_map_count"):
            store.commit()
        monkeypatch.setattr(mapping, "MAX_MAPPINGS", 64)
        store.commit()
    assert_holds(et.open(path, readonly=True)["19"], KEYS)
