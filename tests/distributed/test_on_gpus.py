"""Ranks with a GPU each, whose rows travel over NCCL."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import embertier as et
from embertier import distributed, nn, optim
from tests import fake_device
from tests.distributed import test_search
from tests.distributed.test_training import MIXED, assert_alike, model_in, train
from tests.expected import assert_same_bits, fill, rows_for
from tests.fake_device import on_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
KEYS = np.arange(300)


def opened(rank, path, gpu="1MiB", **options):
    return distributed.open(path, gpu=gpu, device=f"cuda:{rank % 2}", **options)


def train_shard(rank, size, path, options):
    with opened(rank, path, **options) as store:
        if store.is_server:
            return store.follow()
        servers = options.get("servers", 0)
        return train(store, rank, size - servers, range(3), not servers, device="cuda")


@pytest.mark.parametrize(
    "options",
    [{"sharding": MIXED}, {"sharding": "table", "placement": {"b": "ram"}}, {"servers": 1}],
    ids=["mixed", "by table", "a server"],
)
def test_ranks_with_gpus_train_the_same_model(tmp_path, path, options):
    with et.open(tmp_path / "plain") as store:
        train(store, 0, 1, range(3), "servers" not in options)
    on_gpus(2, train_shard, path, options)
    assert_alike(model_in(path), model_in(tmp_path / "plain"))


def read(rank, _size, path):
    machine = getattr(torch.cuda.current_stream(), "machine", None)
    with opened(rank, path) as store:
        tables = [fill(store, kind, KEYS, 64, sharding=kind) for kind in ("row", "table")]
        keys = torch.tensor(KEYS[rank::2]).cuda()
        for _ in ("cold", "hot"):
            with machine.counting() if machine else nullcontext() as log:
                rows = store.lookup({table.name: keys for table in tables[: 1 + rank]})
                pooled = tables[0].pool(keys, np.arange(len(keys) + 1))
        for got in (*rows.values(), pooled):
            assert got.device.index == rank
            assert_same_bits(got, rows_for(KEYS[rank::2], 64))
        found = tables[1].find(np.array([-1, 5])[: 2 * rank])[1]
        assert found.tolist() == [False, True][: 2 * rank]
        assert store.lookup({}) == {}
    if machine:
        assert machine.used == {rank}
        assert "nccl" in log.names("launch")
        assert log.bytes < 100 * 3 * len(keys)  # keys and places, and no row of 256 bytes


def test_each_rank_uses_its_own_device_and_rows_do_not_pass_the_host(path):
    on_gpus(2, read, path)


def train_unevenly(rank, _size, path, options):
    with opened(rank, path, options["gpu"][rank], **options["more"]) as store:
        if store.is_server:
            return store.follow()
        table = fill(store, "t", KEYS[:4], 4)
        layer = nn.EmbeddingBag(table).to(store._backend.status.device or "cpu")
        optimizer = optim.SGD(layer, 1)
        for keys in (KEYS[:4], KEYS[:0], KEYS[: 4 * (not rank)]):
            layer(keys[:, None]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (rows_for(KEYS[:4], 4) - table.lookup(KEYS[:4])).mean().round(3)


@pytest.mark.parametrize(
    ("gpu", "more", "moved"),
    [
        (["1MiB", None], {}, 1.5),
        (["1MiB"] * 2, {"sharding": "table"}, 1.5),
        ([None, "1MiB"], {"servers": 1}, 2),
        (["1MiB"] * 2, {"servers": 1, "asynchronous": True}, 2),
    ],
)
def test_ranks_may_have_no_gpu_or_get_no_keys(path, gpu, more, moved):
    assert on_gpus(2, train_unevenly, path, {"gpu": gpu, "more": more})[0] == moved


def search(rank, _size, path):
    rows, keys = test_search.ROWS[:700], test_search.KEYS[:700]
    with opened(rank, path, "4MiB") as store:
        store.create_table("t", 6).upsert(keys, rows)
        index = store.create_index("t", attributes={"key": keys, "odd": keys % 2})
        queries = rows[rank : rank + 3]
        hits = index.search(torch.tensor(queries).cuda(), 5, 1, where="odd = 1")
        test_search.assert_exact(hits, queries, keys, rows, eligible=keys % 2 == 1)
        assert index.stats()["bytes"]["gpu"]
        assert index.similar(torch.tensor(keys[:2]).cuda(), 3).keys.device.index == rank


def test_shards_search_on_their_devices(path):
    on_gpus(2, search, path)


def train_alone(rank, size, path):
    train_shard(rank, size, path, {})


@pytest.mark.skipif(fake_device.IS_NEEDED, reason="it is for a machine with only one GPU")
def test_one_rank_trains_over_nccl(tmp_path, path):
    with et.open(tmp_path / "plain") as store:
        train(store, 0, 1, range(3))
    on_gpus(1, train_alone, path)
    assert_alike(model_in(path), model_in(tmp_path / "plain"))
