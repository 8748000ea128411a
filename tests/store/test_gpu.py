"""The GPU tier's logic: on a CUDA device if there is one, else in Triton's interpreter."""

import warnings
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import embertier as et
from benchmarks import gpu as benchmark
from benchmarks.workload import Workload
from embertier.kernels import reference
from tests.expected import EDGE_KEYS, assert_holds, assert_same_bits, fill, rows_for

pytestmark = pytest.mark.gpu
DIM = 256


@pytest.fixture
def store(path):
    with et.open(path) as store:
        fill(store, "t", np.arange(4000), DIM)
        fill(store, "u", [*EDGE_KEYS, *range(2, 30_000)], 2)
    with et.open(path, ram="1MiB", gpu="1MiB") as store:
        yield store


def spy(monkeypatch, store, method):
    device, calls = store._backend._catalog.gpu.device, []
    real = getattr(device, method)
    monkeypatch.setattr(device, method, lambda value: calls.append(value) or real(value))
    return calls


def gpu_hits(store, name, keys):
    before = store.stats()[name]["hits"]["gpu"]
    assert_same_bits(store[name].lookup(keys), rows_for(keys, store[name].dim))
    return store.stats()[name]["hits"]["gpu"] - before


def test_hits_count_every_key_and_answers_stay_on_the_device(store, device):
    keys = torch.tensor([[5, 5], [-7, 6]], device=device)
    for _ in range(2):
        rows, found = store["t"].find(keys)
    assert (rows.device.type, found.tolist()) == (device, [[True, True], [False, True]])
    assert_same_bits(rows[found], rows_for([5, 5, 6], DIM))
    assert store.stats()["t"]["hits"] == {"gpu": 3, "ram": 0, "remote": 0, "disk": 3, "missing": 2}
    assert [gpu_hits(store, "u", EDGE_KEYS) for _ in range(2)] == [0, len(EDGE_KEYS)]


def test_a_batch_of_hits_waits_for_the_device_once(store, device, monkeypatch):
    keys, offsets = torch.arange(40, device=device), torch.tensor([0, 9, 40], device=device)
    calls = [
        lambda: store["t"].lookup(keys),
        lambda: store["t"].pool(keys, offsets, "mean", torch.ones(40, device=device)),
        lambda: store.lookup({"t": keys, "u": keys}),
    ]
    for call in calls:
        call()
    waits = spy(monkeypatch, store, "get")
    for call in calls:
        waits.clear()
        with warnings.catch_warnings(record=True) as synchronised:
            warnings.simplefilter("always")
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("warn")
            call()
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
        assert len(waits) == 1
        assert sum("called a synchronizing" in str(w.message) for w in synchronised) <= 1


def test_misses_are_deduped_and_come_in_one_copy(store, device, monkeypatch):
    keys = torch.arange(10, device=device).repeat(30)
    copies = spy(monkeypatch, store, "pinned")
    assert_same_bits(store["t"].lookup(keys), rows_for(keys.cpu(), DIM))
    assert copies == [10 * (4 * DIM + 8)]


def test_writes_and_deletes_reach_the_device_at_once(store):
    keys = np.arange(10)
    gpu_hits(store, "t", keys)
    fill(store, "t", keys[:5], DIM, salt=1).delete([9])
    rows, found = store["t"].find(keys)
    assert_same_bits(rows[:9], np.vstack([rows_for(keys[:5], DIM, 1), rows_for(keys[5:9], DIM)]))
    assert (found.sum(), store.stats()["t"]["hits"]["gpu"]) == (9, 9)


@pytest.mark.parametrize("keep", [True, False], ids=["commit", "rollback"])
def test_rows_written_on_the_device_survive_eviction_until_the_end(store, path, device, keep):
    keys = np.arange(100)
    gpu_hits(store, "t", keys)
    store["t"].upsert(keys, torch.from_numpy(rows_for(keys, DIM, salt=1)).to(device))
    assert store._backend._catalog.gpu.dirty_bytes
    for _ in range(4):
        gpu_hits(store, "t", np.arange(1000, 2200))
    assert_same_bits(store["t"].lookup(keys), rows_for(keys, DIM, salt=1))
    store.commit() if keep else store.rollback()
    for view in (store, et.open(path, readonly=True)):
        assert_same_bits(view["t"].lookup(keys), rows_for(keys, DIM, salt=int(keep)))


def test_hot_rows_outlast_a_scan_and_the_budget_moves_between_tables(store):
    hot = np.arange(0, 4000, 8)
    for _ in range(4):
        gpu_hits(store, "t", hot)
    for keys in np.arange(4000).reshape(4, -1):
        gpu_hits(store, "t", keys)
    assert gpu_hits(store, "t", hot) > 0.95 * len(hot)
    other = np.arange(9000)
    assert [gpu_hits(store, "u", np.tile(other, 2)) for _ in range(4)][-1] > 0.9 * 2 * len(other)
    assert_holds(store["t"], np.arange(4000))


def test_prefetch_and_refresh_reach_the_device(store, path):
    keys = np.arange(20)
    with et.open(path, gpu="1MiB", readonly=True) as reader:
        reader["t"].prefetch(keys).result()
        assert gpu_hits(reader, "t", keys) == 20
        fill(store, "t", [0], DIM, salt=1)
        store.commit()
        reader.refresh()
        assert gpu_hits(reader, "t", keys[1:]) == 19
        assert_same_bits(reader["t"].lookup([0]), rows_for([0], DIM, salt=1))


@pytest.mark.parametrize("offsets", [[1, 3], [0, 2], [0, 9, 3], [0, -1, 3]])
def test_bad_offsets_on_the_device_are_refused(store, device, offsets):
    keys = torch.arange(3, device=device)
    with pytest.raises(ValueError, match="offsets"):
        store["t"].pool(keys, torch.tensor(offsets, device=device))
    pooled = store["t"].pool(keys, torch.tensor([0, 3], device=device))
    assert_same_bits(pooled, reference.pool(rows_for([0, 1, 2], DIM), [0, 3], None, False))


def test_the_benchmark_runs(tmp_path, device):
    results = list(benchmark.compare(Workload(rows=2100), tmp_path, device, size=200, rounds=1))
    assert [result.ours > 0 < result.theirs for result in results] == [True, True]


def test_a_device_that_is_out_of_memory_loses_no_write_and_gives_no_wrong_row(store, monkeypatch):
    gpu_hits(store, "t", np.arange(5))
    with monkeypatch.context() as patch:
        patch.setattr(
            store._backend._catalog.gpu, "_store", Mock(side_effect=torch.OutOfMemoryError)
        )
        gpu_hits(store, "t", np.arange(5, 9))
        fill(store, "t", [0, -9], DIM, salt=1)
    store.commit()
    assert gpu_hits(store, "t", np.arange(1, 9)) == 4
    for view in (store, et.open(store.path, readonly=True)):
        assert_same_bits(view["t"].lookup([0, -9]), rows_for([0, -9], DIM, salt=1))


def test_closing_frees_the_arena_at_once(store):
    gpu_hits(store, "t", np.arange(5))
    arena = weakref.ref(store._backend._catalog.gpu._arena)
    store.close()
    assert arena() is None
