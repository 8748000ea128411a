"""What the RAM tier keeps."""

from contextlib import suppress

import numpy as np
import pytest

import embertier as et
from benchmarks import memory
from embertier.kernels.layout import BUCKET_BYTES, PASSED_SHIFT
from tests import processes
from tests.expected import assert_same_bits, fill, rows_for

ROWS, DIM, BUDGET = 160_000, 64, 4 << 20


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    path = tmp_path_factory.mktemp("big")
    with et.open(path) as store:
        fill(store, "a", np.arange(ROWS), DIM)
        fill(store, "b", np.arange(ROWS), 4)
    return path


def hit_rate(store, name, *batches):
    before = store.stats()[name]["hits"]["ram"]
    for keys in batches:
        assert_same_bits(store[name].lookup(keys), rows_for(keys, store[name].dim))
    return (store.stats()[name]["hits"]["ram"] - before) / sum(map(len, batches))


def zipf(seed):
    random, weights = np.random.default_rng(seed), np.arange(1, ROWS + 1) ** -1.05
    popular, cumulative = random.permutation(ROWS), np.cumsum(weights / weights.sum())
    best = cumulative[BUDGET // (4 * DIM) - 1]
    return best, lambda n: popular[np.searchsorted(cumulative[:-1], random.random((n, 4096)))]


def test_hits_count_every_key_under_the_tier_that_held_it(big):
    with et.open(big, readonly=True) as store:
        store["a"].lookup([1, 1, -5])
        store["a"].pool([1, 2, 2, -5, -5], [0, 5])
        assert store.stats()["a"]["hits"] == {
            "gpu": 0,
            "ram": 1,
            "remote": 0,
            "disk": 4,
            "missing": 3,
        }


@pytest.mark.parametrize("step", [97, 20_000])
def test_a_store_that_fits_never_misses_twice(big, step):
    wanted = {"a": np.arange(6000), "b": np.arange(40_000)}  # 85% of the budget
    with et.open(big, ram=BUDGET, readonly=True) as store:
        for name, keys in wanted.items():
            hit_rate(store, name, *np.split(keys, range(step, len(keys), step)))
        assert [hit_rate(store, name, keys) for name, keys in wanted.items()] == [1, 1]


def test_the_hit_rate_is_near_the_best_after_a_scan_and_after_a_shift(big):
    best, draw = zipf(0)
    with et.open(big, ram=BUDGET, readonly=True) as store:
        hit_rate(store, "a", *draw(200))
        assert hit_rate(store, "a", *draw(20)) > 0.95 * best
        hit_rate(store, "a", *np.arange(ROWS).reshape(40, -1))
        assert hit_rate(store, "a", *draw(3)) > 0.93 * best
        _, draw = zipf(1)
        hit_rate(store, "a", *draw(120))
        assert hit_rate(store, "a", *draw(3)) > 0.92 * best


def test_the_budget_moves_to_the_table_that_is_hot_now(big):
    hot = {"a": np.arange(12_000), "b": np.arange(70_000)}  # each needs most of the budget
    with et.open(big, ram=BUDGET, readonly=True) as store:
        for name in "aba":
            hit_rate(store, name, *np.tile(hot[name], 40).reshape(-1, 4000))
            assert hit_rate(store, name, hot[name]) > 0.9
            assert sum(table["bytes"]["ram"] for table in store.stats().values()) <= BUDGET


def test_rows_that_were_all_very_hot_give_way_when_none_is_read_any_more(big):
    with et.open(big, ram=BUDGET, readonly=True) as store:
        for start in (0, 50_000):
            hot = np.arange(start, start + 16_000)
            hit_rate(store, "a", *[np.tile(hot, 15)] + [hot] * 15)
        assert hit_rate(store, "a", hot) > 0.8


@pytest.mark.parametrize("writing", [False, True])
def test_probes_stay_short_while_rows_turn_over(path, writing):
    _, draw = zipf(0)
    with et.open(path, ram="2MiB") as store:
        table, slots = fill(store, "t", np.arange(ROWS), 1), store._backend._catalog.ram.slots
        for i, keys in enumerate(draw(400)):
            if writing:
                fill(store, "t", np.arange(2000 * i, 2000 * i + 2000), 1)
            table.lookup((keys + i // 40) % ROWS)
        words = slots.memory[: slots.buckets * BUCKET_BYTES].view(np.uint64)[4::8]
        gaps = np.diff(np.flatnonzero(words >> np.uint64(PASSED_SHIFT) == 0))
        assert (gaps * (gaps + 1) / 2).sum() / gaps.sum() < 4.5  # buckets that a miss reads


def test_prefetched_rows_are_hits_even_in_a_full_cache(big):
    _, draw = zipf(0)
    with et.open(big, ram=BUDGET, readonly=True) as store:
        hit_rate(store, "a", *draw(60))
        keys, before = np.arange(0, ROWS, 40), store.stats()["a"]["hits"]
        assert store["a"].prefetch([*keys, -1]).result() is None
        assert store.stats()["a"]["hits"] == before
        assert hit_rate(store, "a", keys) == 1


def test_a_restart_warms_up_from_the_remembered_hot_set(path):
    hot = np.arange(0, 100_000, 50)
    with et.open(path) as store:
        fill(store, "t", np.arange(100_000))
    with et.open(path, ram="1MiB") as store:
        store["t"].lookup(hot)
    with et.open(path, ram="1MiB", readonly=True) as store:
        assert store.stats()["t"]["cached_rows"]["ram"] == 0
        store.warm()
        assert hit_rate(store, "t", hot) == 1


def test_refresh_drops_only_the_rows_that_changed(path):
    keys = np.arange(1000)
    with et.open(path) as store:
        table = fill(store, "t", keys)
        store.commit()
        reader = et.open(path, readonly=True)
        hit_rate(reader, "t", keys)
        fill(store, "t", keys[:10], salt=1)
        store.commit()
        store.compact()
        table.delete(keys[10:15])
    assert hit_rate(reader, "t", keys) == 1  # and still the old rows
    reader.refresh()
    assert reader.stats()["t"]["cached_rows"]["ram"] == 985
    assert_same_bits(reader["t"].lookup(keys[:10]), rows_for(keys[:10], 8, salt=1))
    assert not reader["t"].find(keys[10:15])[1].any()


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "rows"), [(1, 5_000_000), (128, 400_000)])
def test_memory_stays_within_the_budget(tmp_path, dim, rows):
    assert 0 < memory.measure(tmp_path, 16 << 20, dim, rows) <= memory.bound(16 << 20)


def test_a_second_process_compiles_nothing_and_imports_no_torch(tmp_path):
    script = """
        from numba.core import event
        with event.install_recorder("numba:compile") as compiled:
            with et.open(sys.argv[1], ram="1MiB") as store:
                for start in range(0, 30_000, 1000):
                    table = fill(store, "t", np.arange(start, start + 1000), dtype="int8")
                table.delete([1])
                store.commit()
                store.compact()
                table.pool(np.arange(30_000), [0, 30_000])
                assert_holds(table, [0, *range(2, 30_000)])
        print(len(compiled.buffer), "torch" in sys.modules)
    """
    processes.run(script, tmp_path / "first")
    assert processes.run(script, tmp_path / "second") == "0 False\n"


@pytest.mark.parametrize("dim", [1, 64, 3300])
def test_a_table_that_may_be_placed_wholly_in_ram_does_fit(path, dim):
    options, size = {"ram": BUDGET, "placement": {"t": "ram"}}, BUDGET // (4 * dim + 28)
    with et.open(path) as store:
        table = fill(store, "t", np.arange(size), dim)
        while store.commit():
            with suppress(ValueError):
                reader = et.open(path, readonly=True, **options)
                break
            table.delete(np.arange(size := int(0.99 * size), len(table)))
    reader.warm()
    assert hit_rate(reader, "t", np.arange(size)) == 1
