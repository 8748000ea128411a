"""Every tier keeps the same contract, wherever a row happens to be."""

import numpy as np
import pytest
import torch

import embertier as et
from embertier.kernels import layout
from embertier.kernels.cpu.hashing import Distinct
from embertier.store.tiers.disk import DiskTier
from embertier.store.tiers.tier import RowUpdate
from embertier.train.gradients import RowGradients
from tests.expected import assert_same_bits, fill, rows_for

DIM, STORED, CACHED = 8, np.arange(60), np.arange(0, 60, 3)
ASKED = np.array([3, 4, 99, 59, 0])  # cached, on disk only and missing
FOUND = ASKED != 99
ROWS = np.where(FOUND[:, None], rows_for(ASKED, DIM), 0)
CACHES = ["ram", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture
def opened(request, path, device):
    """The store, the tier and the column."""
    with et.open(path) as store:
        fill(store, "t", STORED, DIM)
    options = {"gpu": "1MiB", "device": device} if request.param == "gpu" else {}
    if request.param == "redis":
        options["remote"] = request.getfixturevalue("start_redis")().url
    with et.open(path, ram="1MiB", **options) as store:
        store["t"].lookup(CACHED)
        engine = store._backend._engine
        tiers = {"gpu": engine.catalog.gpu, "ram": engine.catalog.ram, "redis": engine.redis}
        yield store, tiers.get(request.param, DiskTier()), engine.catalog.table("t").rows


def on_host(values):
    return torch.as_tensor(values).cpu().numpy()


def assert_reads(store, tier, column, rows):
    stored = tier.read(column, ASKED, store._backend.status.workers)
    assert stored.found.tolist() == FOUND.tolist()
    assert_same_bits(stored.rows.view(np.float32)[FOUND], rows[FOUND])


@pytest.mark.parametrize("opened", [*CACHES, "redis", "disk"], indirect=True)
def test_a_read_gives_stored_bytes_and_leaves_the_caches_alone(opened):
    before = opened[0].stats()
    for _ in range(2):
        assert_reads(*opened, ROWS)
    assert opened[0].stats() == before


@pytest.mark.parametrize("opened", CACHES, indirect=True)
def test_all_lookups_of_a_cache_agree(opened):
    _, cache, column = opened
    for fetch in (
        lambda: cache.lookup(column, ASKED, None),
        lambda: cache.gather([column], Distinct(ASKED), layout.WANTED),
    ):
        fetched = fetch()
        assert_same_bits(on_host(fetched.rows), ROWS)
        assert (on_host(fetched.sources) != layout.ABSENT).tolist() == FOUND.tolist()
        assert cache.has(column, ASKED).tolist() == FOUND.tolist()
        cache.forget(column, ASKED[:2])
        assert not cache.has(column, ASKED[:2]).any()
    out = cache.put(np.empty_like(ROWS))
    assert cache.lookup(column, ASKED, out).rows is out
    assert_same_bits(on_host(out), ROWS)
    assert_same_bits(on_host(cache.lookup_many([column] * 2, [ASKED[:1], ASKED])[1]), ROWS)
    assert_same_bits(on_host(cache.pool(column, ASKED, np.arange(6), None, False)), ROWS)


@pytest.mark.parametrize("opened", CACHES, indirect=True)
def test_a_prepared_step_changes_nothing_until_it_runs(opened):
    store, cache, column = opened
    descent = DIM, column.width, layout.SGD, 0, 0, 0, 0, 0.5, 0, 0, 0, 0
    gradients = RowGradients(ASKED, np.ones_like(ROWS))
    step = cache.prepare_step([RowUpdate(column, gradients, descent)])
    assert_reads(*opened, ROWS)
    assert sorted(step.uncached[0].keys) == [4, 59]
    store._backend._engine.writer.apply(step.uncached, spill=False)
    step.run()
    assert_reads(*opened, ROWS - np.float32(0.5))


def test_a_step_with_no_update_leaves_nothing_to_commit(empty):
    empty._backend.training.step([], True)
    assert not empty._backend.has_pending()


@pytest.mark.parametrize("opened", CACHES, indirect=True)
def test_a_cache_lists_and_counts_its_rows(opened):
    _, cache, column = opened
    numbers, keys, uses = map(np.concatenate, zip(*cache.entries(), strict=True))
    assert (set(numbers), sorted(keys), set(uses)) == ({column.number}, CACHED.tolist(), {1})
    assert (cache.held(column)[0], cache.may_hold(column)) == (len(CACHED), True)
    assert not cache.holds_all(column)
    cache.forget(column, None)
    assert (cache.held(column), cache.may_hold(column)) == ((0, 0), False)
