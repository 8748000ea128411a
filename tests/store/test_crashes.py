"""Whatever stops a writer, the store opens at a whole commit."""

import errno
import itertools
import os
import random
import signal
import time
from unittest.mock import Mock

import numpy as np
import pytest

import embertier as et
from embertier.kernels.cpu import records
from embertier.store.options import Options
from tests import processes
from tests.disks import Faulty, MemoryDisk
from tests.expected import assert_holds, files_in, fill


def keys_at(version):
    return np.arange(1000 * version, 1000 * version + 6000)


def advance(store, tell=lambda version: None):
    """Commit the next version: both tables move on, and its number is in every row."""
    version = store.version + 1
    for name, piece in (("direct", 6000), ("cached", 500)):
        for keys in keys_at(version).reshape(-1, piece):
            fill(store, name, keys, 24, salt=version)
        store[name].delete(np.arange(1000 * version - 1000, 1000 * version))
    store.commit({"v": version}, files={"v": b"%d" % version}, tag="kept" if version % 3 else None)
    tell(version)
    if version % 4 == 0:
        store.compact()
    return version


def whole_version(path):
    with et.open(path, ram="1MiB") as store:
        store.verify()
        version = store.version
        assert list(store) == (["direct", "cached"] if version else [])
        for name in store:
            assert_holds(store[name], keys_at(version), salt=version)
            assert not store[name].find(np.arange(1000 * version))[1].any()
            assert (store.meta, store.read_file("v")) == ({"v": version}, b"%d" % version)
    return version


@pytest.mark.slow
def test_sigkill_at_any_moment(path):
    script = """
        import os
        from tests.store.test_crashes import advance
        with et.open(sys.argv[1] + "-warm", ram="1MiB") as store:
            for _ in range(4):
                advance(store)
        while sys.stdin.readline():  # each writer is forked, so that it starts at once
            if not (child := os.fork()):
                print("pid", os.getpid(), flush=True)
                store = et.open(sys.argv[1], ram="1MiB")
                while True:
                    advance(store, lambda version: os.write(1, b"%d\\n" % version))
            os.waitpid(child, 0)
            print("ended", flush=True)
    """
    delays, version = random.Random(0), 0
    with processes.start(script, path) as parent:
        for _ in range(40):
            print(file=parent.stdin, flush=True)
            writer = int(parent.stdout.readline().split()[1])
            time.sleep(delays.random() ** 2 * 0.4)
            os.kill(writer, signal.SIGKILL)
            acknowledged = max([version, *map(int, iter(parent.stdout.readline, "ended\n"))])
            version = whole_version(path)
            assert version in (acknowledged, acknowledged + 1)
    assert version > 5


def test_a_power_cut_at_each_step_of_a_commit(monkeypatch):
    def cut_power(_):
        images.extend((acknowledged, disk.after_power_cut(luck, dice)) for luck in (0, 0.5))

    disk, dice, images, acknowledged = MemoryDisk(), random.Random(0), [], 0
    monkeypatch.setattr(Options, "storage", Faulty(disk, cut_power))
    with et.open("/store", ram="1MiB") as store:
        store._backend._engine.compactor.stop()  # its thread would add steps by chance
        for _ in range(4):
            acknowledged = advance(store)
            cut_power(None)
    assert len(images) > 200
    for least, image in images:
        monkeypatch.setattr(Options, "storage", image)
        assert whole_version("/store") in (least, least + 1)


def test_a_disk_that_takes_no_more_keeps_the_last_commit_and_the_pending_writes(path):
    script = """
        import resource
        from tests.store.test_crashes import advance
        def limit(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        with et.open(sys.argv[1] + "-warm", ram="1MiB") as store:
            advance(store)
        with et.open(sys.argv[1], ram="1MiB") as store:
            advance(store)
            for size in (0, 100, 30_000, 300_000):
                limit(size)
                try:
                    advance(store)
                except et.StorageError:
                    store.rollback()
                    print(store.version)
            limit(300)
            fill(store, "small", [1])
            try:
                store.commit()
            except OSError:
                limit(resource.RLIM_INFINITY)
                store.commit()
                assert_holds(et.open(sys.argv[1], readonly=True)["small"], [1])
                store.restore("kept")
                print(store.version)
    """
    assert processes.run(script, path).split() == ["1"] * 4 + ["3"]
    with et.open(path, readonly=True) as store:
        store.verify()
        assert_holds(store["cached"], keys_at(1), salt=1)


def test_a_full_disk_at_each_file_of_a_commit(path, monkeypatch):
    def fill_up(call):
        nonlocal left
        if call in ("create", "write") and (left := left - 1) == -1:
            raise OSError(errno.ENOSPC, "No space left on device")

    left = -1
    monkeypatch.setattr(Options, "storage", Faulty(Options.storage, fill_up))
    with et.open(path, ram="1MiB") as store:
        advance(store)
        store._backend._engine.compactor.stop()
        before = files_in(path / "data")
        for failures in range(100):
            left = failures
            try:
                advance(store)
            except et.StorageError as error:
                assert error.errno == errno.ENOSPC  # noqa: PT017
            else:
                break
            store.rollback()
            assert files_in(path / "data") == before
            assert_holds(store["cached"], keys_at(1), salt=1)
        left = -1
    assert failures >= 5
    assert whole_version(path) == 2


@pytest.mark.parametrize("failing", range(7))
def test_after_a_failed_fsync_writes_are_refused_until_reopening(path, monkeypatch, failing):
    calls, real = iter(range(99)), os.fsync

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    store = et.open(path, ram="4MiB")
    advance(store)
    store._backend._engine.compactor.stop()
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(et.StorageError):
        advance(store)
    for write in (store.commit, store.compact, lambda: store["direct"].delete([1])):
        with pytest.raises(et.StorageError, match="open it again"):
            write()
    store.close()
    assert whole_version(path) in (1, 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGALRM])
@pytest.mark.parametrize("commits", [False, True], ids=["raises", "commits"])
def test_a_signal_handler_runs_between_changes(path, monkeypatch, number, commits):
    def handle(*_):
        if commits and not handled:
            handled.append(store.version)
            store.commit()
        raise KeyboardInterrupt

    def signalling(real):
        def call(*arguments):
            if next(calls) == moment:
                signal.raise_signal(number)
            return real(*arguments)

        return call

    previous, moment, calls = signal.signal(number, handle), -1, itertools.count()
    monkeypatch.setattr(os, "fsync", signalling(os.fsync))
    monkeypatch.setattr(records, "seal", signalling(records.seal))
    try:
        for salt in range(1, 9):
            with pytest.raises(KeyboardInterrupt), et.open(path, ram="1MiB") as store:  # noqa: PT012
                fill(store, "t", np.arange(100), salt=salt)
                store.commit()
                fill(store, "t", np.arange(100, 200), salt=salt)
                moment, calls, handled = salt - 1, itertools.count(), []
                store.commit()
                store.compact()
            assert signal.getsignal(number) is handle
            with et.open(path, readonly=True) as reader:
                assert_holds(reader["t"], np.arange(200), salt=salt)
    finally:
        signal.signal(number, previous)


def test_a_restore_that_fails_after_it_is_published_stops_further_writes(path, monkeypatch):
    with et.open(path) as store:
        fill(store, "old", [1])
        store.commit(tag="kept")
        fill(store, "new", [2])
        store.commit()
        monkeypatch.setattr(store._backend._catalog, "move_to", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            store.restore("kept")
        with pytest.raises(et.StorageError, match="open it again"):
            store.commit()
    assert list(et.open(path)) == ["old"]


def test_a_prepared_commit_is_unseen_until_published_and_has_participants_writes(path):
    with et.open(path) as store:
        store._backend._engine.participants.append(lambda: fill(store, "t", [2]))
        fill(store, "t", [1])
        seen = []
        version = store._backend.commit(
            None, {}, None, lambda: seen.append(et.open(path, readonly=True).version)
        )
        assert (version, seen) == (1, [0])
        assert_holds(et.open(path, readonly=True)["t"], [1, 2])
