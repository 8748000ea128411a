import errno
import os
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import embertier as et
from embertier.search import loaded, memory
from embertier.store.upkeep import compaction
from tests import processes
from tests.searching import assert_exact, indexed, wait_for_upkeep


def test_any_damaged_file_of_an_index_is_named(path):
    with et.open(path) as store:
        indexed(store, np.eye(4), n=range(4)).calibrate(np.eye(4))
        store["t"].delete([3])
    files = list((path / "data").glob("*.bin"))
    assert len(files) == 5
    for file in files:
        sound = file.read_bytes()
        file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        for use in (et.Store.verify, lambda store: store.index("t")):
            with (
                et.open(path, readonly=True) as store,
                pytest.raises(et.CorruptionError, match=file.name),
            ):
                use(store)
        file.write_bytes(sound)


@pytest.mark.parametrize("files", range(5))
def test_a_full_disk_leaves_no_half_of_an_index(empty, monkeypatch, files):
    empty.create_table("t", 2).upsert([1], [[1, 2]])
    empty.commit()
    folder, before = empty._backend._engine.folder, set((empty.path / "data").iterdir())
    write, calls = folder.write_blob, iter(range(files))

    def failing(*arguments):
        if next(calls, None) is None:
            raise et.StorageError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    monkeypatch.setattr(folder, "write_blob", failing)
    with pytest.raises(et.StorageError):
        empty.create_index("t", attributes={"key": [1], "n": [1]})
    with pytest.raises(KeyError):
        empty.index("t")
    assert set((empty.path / "data").iterdir()) == before
    empty.close()


@pytest.mark.slow
def test_a_killed_writer_leaves_an_index_that_matches_its_last_commit(path):
    script = """
    random = np.random.default_rng(0)
    store = et.open(sys.argv[1], ram="4MiB")
    table = store.create_table("t", 8, exist_ok=True)
    index = store.create_index("t", exist_ok=True)
    while True:
        table.upsert(keys := random.integers(12_000, size=3000), random.normal(size=(3000, 8)))
        index.set_attributes({"key": keys, "first": table.lookup(keys)[:, 0]})
        index.search(np.ones(8))
        print(store.commit(), flush=True)
    """
    for commits in (1, 9, 23):
        with processes.start(script, path) as writer:
            assert all(writer.stdout.readline() for _ in range(commits))
            writer.kill()
        with et.open(path) as store:
            store.verify()
            keys, rows = map(np.concatenate, zip(*store["t"].scan(), strict=True))
            hits = store.index("t").search(np.eye(8), 50, 1, where="first > 0")
            assert_exact(hits, np.eye(8), keys, rows, "dot", rows[:, 0] > 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_its_own_view_of_an_index_in_files(path):
    with et.open(path, ram="1MiB") as store:
        index = indexed(store, np.ones((30_000, 64)))
        store["t"].upsert(range(900), np.full((900, 64), 2))
        index.set_attributes({"key": range(30_000), **{name: range(30_000) for name in "abc"}})
        where = "a = 5 AND b = 5 AND c = 5"
        assert index.search(np.ones(64), 1, where=where).scores == 128
        wait_for_upkeep(index)
        reading, writing = os.pipe()
        if not (child := os.fork()):
            os.read(reading, 1)
            os._exit(
                int(index.search(np.ones(64), 1, where=where + " AND TRUE").scores[0, 0] == 128)
            )
        index.set_attributes({"key": [5], "c": [0]})
        assert index.search(np.ones(64), 1, where=where).counts == 0
        os.write(writing, b"!")
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_rebuilds_an_index_whose_rows_its_parent_has_deleted(path):
    with et.open(path, ram="64MiB") as store:
        index = indexed(store, np.random.default_rng(0).normal(size=(9000, 8)))
        store.commit()
        store["t"].delete(range(9000))
        if not (child := os.fork()):
            threading.excepthook = lambda _: os._exit(1)
            index.search(np.ones(8))
            index._indexes.live("t")._thread.join()
            os._exit(int(index.search(np.ones(8)).counts[0]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_pending_rows_that_spill_while_the_index_catches_up_are_not_lost(path):
    rows = np.random.default_rng(0).normal(size=(12_100, 128))
    with et.open(path, ram="8MiB") as store:
        indexed(store, rows[:100])
        store.commit()
        store["t"].upsert(range(12_100), rows)
    with et.open(path, ram="8MiB") as store:
        for start in range(0, 9000, 500):
            store["t"].upsert(np.arange(500) + start + 10**6, rows[:500])
        assert store.index("t").stats()["rows"] == 21_100


def test_a_commit_that_is_tried_again_after_a_full_disk_saves_a_fresh_index(path, monkeypatch):
    def full(*_):
        raise et.StorageError(errno.ENOSPC, "No space left on device")

    with et.open(path, ram="2MiB") as store:
        indexed(store, np.ones((100, 64))).table.upsert(range(30_000), np.ones((30_000, 64)))
        with monkeypatch.context() as patch:
            patch.setattr(memory.IndexMemory, "_in_file", full)
            for _ in range(2):
                with pytest.raises(et.StorageError):
                    store.commit()
    with et.open(path) as store:
        assert store.index("t").stats()["rows"] == 30_000


@pytest.fixture
def held_rebuild(empty, monkeypatch):
    """An index whose background rebuild has ended its work, and lands once the event is set."""
    index, built, go = indexed(empty, np.ones((100, 64))), threading.Event(), threading.Event()
    empty["t"].upsert(range(30_000), np.ones((30_000, 64)))
    empty.commit()
    wait_for_upkeep(index)
    run = loaded.Rebuild.run

    def held(rebuild, check):
        made = run(rebuild, check)
        if threading.current_thread().name == "embertier-index":
            built.set()
            go.wait()
        elif built.is_set():
            go.set()
            index._indexes.live("t")._thread.join()
        return made

    monkeypatch.setattr(loaded.Rebuild, "run", held)
    empty["t"].upsert(range(9000), np.zeros((9000, 64)))
    empty.commit()
    index.search(np.ones(64))
    assert built.wait(60)
    return index, go


def test_a_rebuild_lands_while_a_commit_helps_the_compactor(empty, held_rebuild, monkeypatch):
    (index, go), write = held_rebuild, compaction.write_segment

    def slow(*arguments, **options):
        go.set()
        index._indexes.live("t")._thread.join(20)
        assert not index._indexes.live("t").is_rebuilding
        return write(*arguments, **options)

    monkeypatch.setattr(compaction, "write_segment", slow)
    empty["t"].delete(range(100, 30_000))
    empty.commit()
    assert go.is_set()
    assert index.stats()["rows"] == 100


def test_a_rebuild_waits_for_its_turn_to_land_with_no_lock_held(empty, held_rebuild):
    (index, go), waiting, turn = held_rebuild, threading.Event(), threading.Event()

    @contextmanager
    def between_reads():
        waiting.set()
        turn.wait(60)
        yield

    empty._backend.indexes.land_within(between_reads)
    go.set()
    assert waiting.wait(60)
    empty["t"].delete([0])
    assert index.stats()["changed_rows"] >= 9000
    turn.set()
    wait_for_upkeep(index)
    assert index.stats()["changed_rows"] == 1


def test_an_earlier_rebuild_does_not_undo_what_compact_erases(empty, held_rebuild):
    empty["t"].delete([12_345])
    empty.commit()
    empty.compact()
    assert 12_345 not in held_rebuild[0]._indexes.live("t").loaded.view.base.keys


def test_a_reader_frees_the_index_of_a_dropped_table(path):
    with et.open(path) as writer, et.open(path, readonly=True) as reader:
        indexed(writer, np.ones((3000, 64)))
        writer.commit()
        reader.refresh()
        whole = reader._backend._catalog.ram.slots.arena_bytes
        reader.index("t")
        assert reader._backend._catalog.ram.slots.arena_bytes < whole
        writer.drop_table("t")
        writer.commit()
        reader.refresh()
        assert reader._backend._catalog.ram.slots.arena_bytes == whole
