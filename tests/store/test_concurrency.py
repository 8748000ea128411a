"""Readers beside a writer: in threads, in other processes and in forked children."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embertier as et
from tests import processes
from tests.expected import assert_holds, fill

DIM, SIZE = 64, 12_000


def stamped(keys, generation):
    """Each value says which key and which write it is from."""
    return np.repeat((keys * 256 + generation)[:, None], DIM, axis=1).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [None, pytest.param("1MiB", marks=pytest.mark.gpu)])
def test_no_lookup_returns_a_torn_or_superseded_row(path, gpu):
    keys, written, done = np.arange(SIZE), np.zeros(SIZE, int), threading.Event()
    group = keys[:300]  # always written in one call, so always of one generation

    def read(seed):
        random, calls = np.random.default_rng(seed), 0
        while not done.is_set() or not calls:
            asked = np.concatenate([group, random.integers(0, SIZE, 200 if gpu else 3000)])
            floor, calls = written[asked], calls + 1
            rows = table.pool(asked, range(len(asked) + 1)) if seed % 2 else table.lookup(asked)
            generations = rows[:, 0] - asked * 256
            assert (rows == rows[:, :1]).all()
            assert ((floor <= generations) & (generations < 256)).all()
            assert len(set(generations[: len(group)])) == 1
            table.prefetch(asked[-50:])

    with et.open(path, ram="1MiB", gpu=gpu, threads=2) as store, ThreadPoolExecutor(3) as threads:
        table, random = store.create_table("t", DIM), np.random.default_rng(9)
        table.upsert(keys, stamped(keys, 0))
        readers = [threads.submit(read, seed) for seed in range(3)]
        try:
            for generation in range(1, 12 if gpu else 200):
                batch = np.append(group, random.integers(0, SIZE, random.choice([10, 100, 4000])))
                table.upsert(batch, stamped(batch, generation))
                written[batch] = generation
                if generation % 7 == 0:
                    store.commit()
                if generation % 50 == 0:
                    store.compact()
        finally:
            done.set()
        for reader in readers:
            reader.result()


def test_a_reader_process_sees_whole_commits_while_files_come_and_go(path):
    keys = np.arange(8000)
    script = """
        with et.open(sys.argv[1], ram="1MiB") as store:
            for salt in range(2, 61):
                for name in "ab":
                    fill(store, name, np.arange(8000), 32, salt)
                store.commit()
    """
    with et.open(path) as store:
        for name in "ab":
            fill(store, name, keys, 32, salt=1)
    with processes.start(script, path) as writer, et.open(path, ram="1MiB", readonly=True) as old:
        while writer.poll() is None:
            with et.open(path, ram="1MiB", readonly=True) as new:
                assert_holds(new["a"], keys, salt=new.version)
            assert_holds(old["b"], keys, salt=old.refresh())
        assert old.refresh() == 60


def test_a_scan_outlives_writes_and_compaction(path):
    with et.open(path, ram="1MiB") as store:
        table = fill(store, "t", np.arange(200_000))
        scan = table.scan()
        seen = [next(scan)[0]]
        table.delete(np.arange(200_000))
        store.commit()
        store.compact()
        assert not any((path / "data").iterdir())
        seen += [keys for keys, _ in scan]
    assert sorted(np.concatenate(seen)) == list(range(200_000))


def test_a_forked_child_reads_but_neither_writes_nor_holds_the_lock(path):
    script = """
        import os
        store = et.open(sys.argv[1], ram="1MiB", threads=2)
        table = fill(store, "t", np.arange(60_000))
        store.commit()
        table.lookup(np.arange(60_000))
        wait, go = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            assert_holds(table, np.arange(60_000))
            try:
                table.delete([1])
            except et.Error as error:
                print("fork" in str(error), flush=True)
            sys.exit()
        store.close()
        with et.open(sys.argv[1]) as store:
            fill(store, "t", np.arange(60_000), salt=1)
            store.commit()
            store.compact()
        os.write(go, b"!")
        print(os.waitpid(child, 0)[1])
    """
    assert processes.run(script, path) == "True\n0\n"
    assert_holds(et.open(path, readonly=True)["t"], np.arange(60_000), salt=1)


def test_threads_read_on_after_the_main_thread_has_returned(path):
    script = """
        import threading
        table = fill(store := et.open(sys.argv[1], threads=2), "t", np.arange(50_000))
        store.commit()
        def serve():
            threading.main_thread().join()
            table.prefetch([1]).result()
            print(table.find(np.arange(50_000))[1].sum())
        threading.Thread(target=serve).start()
    """
    assert processes.run(script, path) == "50000\n"
