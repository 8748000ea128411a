"""Where rows live never changes what training gives."""

import threading
from dataclasses import dataclass
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import embertier as et
from benchmarks import gpu as benchmark
from benchmarks import memory
from benchmarks.workload import Workload
from embertier import nn, optim
from embertier.store import writer
from tests.expected import fill
from tests.training import bits, train

FORMS = {"a": (64, "float32"), "b": (64, "float32"), "c": (33, "bfloat16"), "d": (5, "float16")}


def run(path, kind, sizes, depth=0, device="cpu", scale=1, beside=None, **options):
    random = np.random.default_rng(0)
    loader = [
        {n: torch.tensor(random.zipf(1.1, (size, 2)) % 30_000, device=device) for n in FORMS}
        for size in sizes
    ]
    with et.open(path, **options) as store:
        tables = [store.create_table(n, scale * dim, dtype) for n, (dim, dtype) in FORMS.items()]
        ebc = nn.EmbeddingBagCollection(tables, min_count={"b": 2}, expire_after={"c": 5})
        optimizer, done = kind(ebc, 0.1), threading.Event()
        reader = threading.Thread(target=beside or (lambda *_: None), args=(store, done))
        reader.start()
        try:
            for step, batch in enumerate(nn.lookahead(loader, ebc, depth)):
                train(lambda given: torch.cat(list(ebc(given).values()), 1), optimizer, batch)
                if step % 7 == 6:
                    store.commit()
        finally:
            done.set()
            reader.join()
        hits = store.stats()["a"]["hits"]
    return bits(et.open(path, readonly=True)), hits


def churn(store, done):
    random = np.random.default_rng(1)
    while not done.is_set():
        store["a"].lookup(np.tile(random.integers(0, 30_000, 500), 9))


@pytest.mark.parametrize("kind", [optim.RowwiseAdagrad, optim.Adam])
def test_any_budget_depth_and_thread_count_give_the_same_bits(tmp_path, kind):
    sizes = [300] * 12 + [20_000] + [300] * 8 + [3000] * 3
    wanted, hits = run(tmp_path / "whole", kind, sizes, ram="1GiB", threads=1)
    assert hits["disk"] == 0
    for i, options in enumerate(
        [
            {"ram": "4MiB"},
            {"ram": "4MiB", "depth": 8, "threads": 3},
            {"ram": "1MiB", "depth": 2, "beside": churn},
            {"ram": "8MiB", "depth": 3, "placement": {"a": "disk", "d": "ram"}},
        ]
    ):
        got, hits = run(tmp_path / str(i), kind, sizes, **options)
        assert got == wanted, options
        assert hits["disk"] > 0


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("kind", [optim.RowwiseAdagrad, optim.Adam])
def test_any_mix_of_tiers_with_a_gpu_gives_the_same_bits(tmp_path, device, kind):
    given = kind, [20] * 5 + [150] + [20] * 4
    wanted, _ = run(tmp_path / "host", *given, device=device, scale=8)
    mixed = {"a": "gpu+ram", "b": "ram", "c": "gpu+disk", "d": "gpu"}
    for i, options in enumerate([{"ram": "1MiB"}, {"depth": 2, "placement": mixed}]):
        got, hits = run(tmp_path / str(i), *given, device=device, scale=8, gpu="1MiB", **options)
        assert got == wanted, options
        assert hits["gpu"] > 0


@pytest.mark.gpu
def test_the_gpu_benchmark_of_training_runs(tmp_path, device):
    (result,) = benchmark.compare_training(Workload(3000), tmp_path, device, 64, rounds=1)
    assert result.ours > 0


@dataclass
class Sample:
    dense: torch.Tensor
    ids: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "take", "told"),
    [
        (lambda keys: keys, lambda batch: batch, None),
        (lambda keys: {"x": [keys.float(), keys.T]}, lambda batch: batch["x"][1].T.clone(), None),
        (lambda keys: Sample(torch.rand(3), keys), lambda batch: batch.ids[:, 1], None),
        (lambda keys: (0, keys.numpy()), lambda batch: batch[1][:, 1:].tolist(), None),
        (lambda keys: keys - 1, lambda batch: batch + 1, lambda batch: {"t": batch + 1}),
    ],
)
def test_lookahead_finds_the_keys_and_has_their_rows_ready(path, wrap, take, told):
    with et.open(path) as store:
        fill(store, "t", range(60_000), 64)
    with et.open(path, ram="4MiB") as store:
        layer = nn.Embedding(store["t"])
        optimizer, loader = (
            optim.SGD(layer),
            list(map(wrap, torch.randperm(60_000).view(-1, 100, 3))),
        )
        for i, batch in enumerate(nn.lookahead(loader, layer, 4, keys=told)):
            assert batch is loader[i]
            train(layer, optimizer, take(batch))
        hits = store.stats()["t"]["hits"]
    assert hits["disk"] < hits["ram"] / 20


def test_lookahead_says_when_it_is_blind_and_raises_a_loaders_error_in_turn(empty):
    def loader():
        yield from torch.arange(12).view(4, 3)
        raise OSError("the loader failed")

    layer, given = nn.Embedding(empty.create_table("t", 2)), []
    with pytest.warns(UserWarning, match="keys="), pytest.raises(OSError, match="loader failed"):
        given.extend(layer(batch * 5) for batch in nn.lookahead(loader(), layer))
    assert len(given) == 4


def test_a_step_that_cannot_write_changes_no_row(path, monkeypatch):
    def full(*_):
        raise et.StorageError(28, "No space left on device")

    with et.open(path, ram="1MiB") as store:
        layers = [nn.Embedding(store.create_table(name, 64)) for name in "ab"]
        optimizer, large = optim.Adagrad(layers), torch.arange(20_000)
        (layers[1](large).sum() + layers[0]([1, 2]).sum()).backward()
        before = bits(store)
        with monkeypatch.context() as patch:
            patch.setattr(writer, "write_run", full)
            with pytest.raises(et.StorageError):
                optimizer.step()
        assert bits(store) == before
        rows = store["b"].lookup(large)
        optimizer.step()
        assert np.allclose(store["b"].lookup(large), rows - 0.01)


@pytest.mark.gpu
def test_a_step_that_the_gpu_has_no_memory_for_changes_no_row(path, monkeypatch):
    with et.open(path, gpu="1MiB", placement={"a": "ram"}) as store:
        layers = [nn.Embedding(fill(store, name, [1, 2])) for name in "ab"]
        optimizer, before = optim.SGD(layers, 1), bits(store)
        sum(layer([1, 2]).sum() for layer in layers).backward()
        with monkeypatch.context() as patch:
            patch.setattr(
                store._backend._catalog.gpu.device, "put", Mock(side_effect=torch.OutOfMemoryError)
            )
            with pytest.raises(torch.OutOfMemoryError):
                optimizer.step()
        assert bits(store) == before


@pytest.mark.slow
def test_a_table_twenty_times_its_budget_trains_within_the_bound(tmp_path):
    budget_bytes = 16 << 20
    growth = memory.measure(tmp_path, budget_bytes, 64, 20 * budget_bytes // 256, "training")
    assert 0 < growth <= memory.bound(budget_bytes)
