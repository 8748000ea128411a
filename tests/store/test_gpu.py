"""The GPU tier's logic: on a CUDA device if there is one, else on the fake one."""

import weakref
from contextlib import suppress
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

import embertier as et
from benchmarks import gpu as benchmark
from benchmarks.workload import Workload
from embertier import nn, optim
from embertier.kernels import layout, reference
from embertier.store.tiers.gpu.misses import Missed
from embertier.store.tiers.gpu.regions import Region, by_traffic
from tests.expected import EDGE_KEYS, assert_holds, assert_same_bits, fill, rows_for
from tests.training import train

pytestmark = pytest.mark.gpu
DIM = 256


@pytest.fixture
def store(path):
    with et.open(path) as store:
        fill(store, "t", np.arange(4000), DIM)
        fill(store, "u", [*EDGE_KEYS, *range(2, 30_000)], 2)
    with et.open(path, ram="1MiB", gpu="1MiB") as store:
        yield store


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
    assert store._backend._catalog.gpu.is_dirty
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


@pytest.mark.slow
def test_the_benchmarks_run(tmp_path, device):
    results = list(benchmark.compare(Workload(rows=2100), tmp_path, device, size=200, rounds=1))
    results += benchmark.compare_tiles(Workload(rows=40), tmp_path, device, 16, 1, factors=[0.5])
    assert [result.ours > 0 < result.theirs for result in results] == [True] * 6


def test_a_device_that_is_out_of_memory_loses_no_write_and_gives_no_wrong_row(store, monkeypatch):
    gpu_hits(store, "t", np.arange(5))
    gpu = store._backend._catalog.gpu
    with monkeypatch.context() as patches:
        for owner, name in ((gpu.arena, "make_room"), (gpu, "_write")):
            patches.setattr(owner, name, Mock(side_effect=torch.OutOfMemoryError))
        gpu_hits(store, "t", np.arange(5, 9))
        fill(store, "t", [0, -9], DIM, salt=1)
    store.commit()
    assert gpu_hits(store, "t", np.arange(1, 9)) == 4
    for view in (store, et.open(store.path, readonly=True)):
        assert_same_bits(view["t"].lookup([0, -9]), rows_for([0, -9], DIM, salt=1))


@pytest.mark.parametrize("failures", [1, 99])
@pytest.mark.parametrize("act", ["delete", "write", "rollback"])
def test_a_failing_device_never_serves_a_stale_row(path, act, failures):
    table = fill(store := et.open(path, gpu="1MiB"), "t", range(4))
    store.commit()
    table.lookup(range(4))
    fill(store, "t", [1], salt=2)
    gpu, errors = store._backend._catalog.gpu, [RuntimeError("no pinned memory")] * failures
    acts = {"delete": lambda: table.delete([1]), "write": lambda: fill(store, "t", [1])}

    def failing(*given, real=gpu._cached):
        if errors:
            raise errors.pop()
        return real(*given)

    with patch.object(gpu, "_cached", failing), suppress(RuntimeError):
        acts.get(act, store.rollback)()
    if failures == 1:
        assert_holds(table, [0, 2, 3] if act == "delete" else range(4))
    else:
        with pytest.raises(et.StateError, match="open the store again"):
            table.lookup([1])
    store._backend.abandon()


def test_a_kernel_that_cannot_be_compiled_costs_no_pending_write(path):
    with et.open(path, gpu="1MiB") as store:
        table = fill(store, "t", range(4))
        with (
            patch("embertier.kernels.gpu.admit.choose", side_effect=OSError("full")),
            pytest.raises(OSError, match="full"),
        ):
            table.lookup([1])
        assert_holds(table, range(4))


def test_a_prefetch_of_more_than_the_cache_brings_over_only_what_fits(store):
    with patch.object(Missed, "send", autospec=True, side_effect=Missed.send) as send:
        store["t"].prefetch(np.append(np.arange(4000), [3999] * 3)).result()
    assert [call.args[0].staged.nbytes <= 1 << 20 for call in send.call_args_list] == [True]
    assert gpu_hits(store, "t", [3999]) == 1


def test_a_write_back_for_a_prefetch_keeps_compaction_up(path):
    with et.open(path, gpu="1MiB", ram="1MiB") as store:
        table, engine = fill(store, "t", range(200), 4000), store._backend._engine
        layer = nn.Embedding(table).cuda()
        train(layer, optim.SGD(layer), torch.arange(60).cuda())
        for region in engine.catalog.gpu.arena.regions:
            engine.catalog.gpu.arena.blocked = region
        with patch.object(engine.compactor, "keep_up") as keep_up:
            table.prefetch([100]).result()
        assert keep_up.called


def test_a_growing_pinned_region_has_room_to_spare():
    pinned, other = Region(32, True), Region(32, False, capacity=900, used=900, traffic=1e6)
    assert by_traffic([pinned, other], np.array([400, 900]), 1000 * other.cost)[0] == 500


def test_closing_frees_the_arena_at_once(store):
    gpu_hits(store, "t", np.arange(5))
    arena = weakref.ref(store._backend._catalog.gpu.arena.words)
    store.close()
    assert arena() is None


def test_keys_with_one_bucket_and_fingerprint_are_told_apart(store):
    def key_for(mix):
        value = mix * pow(layout.CACHE_MIX_B, -1, 2**64) % 2**64
        value = value ^ value >> 32 & 0x7FFFFFFF
        return value * pow(layout.CACHE_MIX_A, -1, 2**64) - number * layout.CACHE_SALT

    table, gpu = store.create_table("alike", 3), store._backend._catalog.gpu
    number = store._backend._catalog.table("alike").rows.number
    keys = np.array([key_for(77 << 40 | low) % 2**64 for low in range(30)], np.uint64)
    fill(store, "alike", keys := keys.view(np.int64), 3)
    assert [gpu_hits(store, "alike", keys[:20]) for _ in range(2)] == [0, 20]
    assert gpu.arena.index.marks.max() >> 8 == 12  # so they do collide
    table.delete(keys[:15:2])
    assert gpu_hits(store, "alike", keys[15:]) == 5
    assert table.find(keys)[1].tolist() == [i % 2 == 1 or i > 14 for i in range(30)]


def test_nothing_is_evicted_while_there_is_room_whatever_the_widths(path):
    tables = {"a": (1, 2000), "b": (64, 1200), "c": (300, 250), "d": (64, 500)}
    with et.open(path, gpu="1MiB") as store:
        for name, (dim, size) in tables.items():
            fill(store, name, np.arange(size), dim)
        for part in range(4):
            for name, (_, size) in tables.items():
                gpu_hits(store, name, np.arange(part, size, 4))
        store["b"].delete(np.arange(600))
        fill(store, "d", np.arange(500, 1100), 64)
        gpu_hits(store, "d", np.arange(1100))
        for name, keys in {"a": range(2000), "b": range(600, 1200), "c": range(250)}.items():
            assert gpu_hits(store, name, np.array(keys)) == len(keys)
        assert store.stats()["d"]["cached_rows"]["gpu"] == 1100
        assert 0.8 < sum(table["bytes"]["gpu"] for table in store.stats().values()) / 2**20 <= 1


def test_a_table_that_is_placed_wholly_on_the_gpu_keeps_its_rows(store, path):
    store.close()
    with et.open(path, gpu="2MiB", placement={"u": "gpu"}) as pinned:
        gpu_hits(pinned, "t", np.arange(3000))
        pinned.warm()
        for _ in range(2):
            gpu_hits(pinned, "t", np.tile(np.arange(3000), 2))
        assert gpu_hits(pinned, "u", np.arange(2, 30_000)) == 29_998


def test_the_hot_set_comes_back_after_a_restart(store, path):
    gpu_hits(store, "t", np.arange(50))
    store.close()
    with et.open(path, ram="1MiB", gpu="1MiB", placement={"t": "gpu+disk"}) as again:
        again.warm()
        assert gpu_hits(again, "t", np.arange(100)) == 50


@pytest.mark.slow
def test_the_hit_rate_is_near_that_of_ram_before_and_after_a_shift(tmp_path):
    work, rates = Workload(rows=40_000), {}
    for tier in ("gpu", "ram"):
        options = {tier: "1MiB", "placement": {"t": f"{tier}+disk"}, "readonly": True}
        with et.open(work.store(tmp_path), **options) as store:
            for phase in ("first", "shifted"):
                work.reshuffle()
                for count in (40, 20):
                    before = store.stats()["t"]["hits"][tier]
                    for _, keys in work.batches(count, 2048):
                        store["t"].lookup(keys)
                rates[tier, phase] = (store.stats()["t"]["hits"][tier] - before) / (20 * 2048)
    assert all(
        rates["gpu", phase] > 0.97 * rates["ram", phase] for phase in ("first", "shifted")
    ), rates
