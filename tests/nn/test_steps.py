"""A step finds its rows whatever has happened to the cache since the forward pass."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn, optim
from tests import processes
from tests.expected import assert_same_bits, fill, rows_for
from tests.training import bits, train

KEYS = np.arange(3000)


def _delete_and_reuse_the_slots(store):
    store["t"].delete(KEYS[::2])
    fill(store, "other", KEYS)


MEANWHILE = {
    "nothing": lambda _: None,
    "a commit": lambda store: store.commit(),
    "a write": lambda store: fill(store, "t", KEYS[::3], salt=5),
    "a deletion": _delete_and_reuse_the_slots,
    "a rollback": lambda store: (store.rollback(), fill(store, "other", KEYS)),
    "new state": lambda store: optim.Adam(nn.Embedding(store["t"])),
    "a move": lambda store: _move_every_row(store._backend._engine.catalog.ram.slots),
}


def _move_every_row(slots):
    slots._vacate(np.flatnonzero(slots._slabs["used"]))


@pytest.mark.parametrize("what", MEANWHILE)
@pytest.mark.parametrize("length", [1, 10])
def test_a_step_changes_the_rows_as_they_are_then_and_a_commit_keeps_that(path, what, length):
    with et.open(path, ram="64MiB") as store:
        fill(store, "t", KEYS)
        store.commit()
        bag = nn.EmbeddingBag(fill(store, "t", KEYS[:2000], salt=1))  # some dirty, and some clean
        optimizer = optim.SGD(bag, lr=1)
        bag(torch.from_numpy(KEYS).view(-1, length)).sum().backward()
        MEANWHILE[what](store)
        (rows, found), before = store["t"].find(KEYS), bits(store)
        optimizer.step()
        optimizer.step()
        assert bits(store).get("other") == before.get("other")
    with et.open(path, readonly=True) as store:
        assert_same_bits(store["t"].lookup(KEYS), np.where(found[:, None], rows - 1 - 1, rows))


def test_gradients_that_are_copied_past_the_cpus_caches_are_whole_and_our_own(empty):
    bag = nn.EmbeddingBag(fill(empty, "t", keys := np.arange(4400), 1001))
    optimizer, gradient = optim.SGD(bag, lr=1), torch.randn(1100, 1001)
    wanted = rows_for(keys, 1001) - gradient.numpy().repeat(4, 0)
    bag(torch.from_numpy(keys).view(-1, 4)).backward(gradient)
    gradient.zero_()
    optimizer.step()
    assert_same_bits(empty["t"].lookup(keys), wanted)


def test_a_gradient_that_is_handed_to_another_table_changes_only_that(empty):
    source, target = (nn.Embedding(fill(empty, name, KEYS)) for name in "ab")
    optimizer = optim.SGD(target, lr=1)
    source(torch.from_numpy(KEYS)).sum().backward()
    target.table_0.grad = source.table_0.grad
    optimizer.step()
    assert_same_bits(empty["a"].lookup(KEYS), rows_for(KEYS, 8))
    assert_same_bits(empty["b"].lookup(KEYS), rows_for(KEYS, 8) - 1)


def test_a_pinned_table_that_its_state_pushes_out_of_the_budget_is_warned_of(path, caplog):
    with et.open(path, ram="10MiB", placement={"t": "ram"}) as store:
        layer = nn.Embedding(fill(store, "t", np.arange(50_000), 32))
        store.commit()
        store.warm()
        optim.RowwiseAdagrad(layer)
        assert not caplog.text
        optim.Adam(layer)
        assert "no longer fits" in caplog.text


@pytest.mark.parametrize("kind", [optim.RowwiseAdagrad, optim.Adagrad, optim.Adam])
@pytest.mark.parametrize("dim", [8, 59])  # the slots of the second have room for one more value
def test_a_new_optimizer_keeps_the_cached_rows_and_its_state_starts_at_zero(tmp_path, kind, dim):
    results = []
    for is_cached in (True, False):
        with et.open(tmp_path / str(is_cached), ram="64MiB") as store:
            fill(store, "junk", KEYS, 3 * dim)
            store.drop_table("junk")  # which leaves its bytes in the slots
            layer = nn.Embedding(store.create_table("t", dim))
            optimizer = None if is_cached else kind(layer)
            fill(store, "t", KEYS, dim)
            train(layer, optimizer or kind(layer), torch.from_numpy(KEYS))
            assert store.stats()["t"]["hits"]["ram"] == len(KEYS)
            results.append(bits(store))
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", [optim.RowwiseAdagrad, optim.Adam])
def test_a_full_cache_keeps_as_many_rows_as_fit_with_their_state(path, kind):
    keys = np.arange(40_000)
    with et.open(path, ram="8MiB") as store:
        table = fill(store, "t", keys, 64)
        for part in np.array_split(keys, 20):
            table.lookup(part)
        before = store.stats()["t"]["cached_rows"]["ram"]
        kind(nn.Embedding(table))
        share = store.stats()["t"]["cached_rows"]["ram"] / before
        assert before > 25_000
        assert 0.3 < share < 0.4 if kind is optim.Adam else 0.9 < share < 1
        assert_same_bits(table.lookup(keys), rows_for(keys, 64))


@pytest.mark.parametrize("length", [1, 10])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 2.0**55])
def test_one_bad_sum_stops_the_step_also_if_it_is_written_later(empty, length, bad):
    bag = nn.EmbeddingBag(fill(empty, "t", KEYS, 19))
    optimizer, before = optim.SGD(bag), bits(empty)
    keys = torch.from_numpy(KEYS // 3).view(-1, length)
    for column in (0, 18, None):
        gradient = torch.ones(len(keys), 19)
        gradient[-3:, column or 0] = 1 if column is None else bad
        bag(keys).backward(gradient)
        if column is None:
            bag.table_0.grad.mul_(bad)
        with pytest.warns(UserWarning, match="not finite"):
            optimizer.step()
        optimizer.zero_grad()
    assert bits(empty) == before


def test_torchs_threads_give_the_same_bits_and_a_forked_child_does_not_wait_for_them(tmp_path):
    script = """
    import os, signal, threading, torch
    from embertier import nn, optim
    from tests.training import bits, train
    batch, results = {n: torch.randint(50_000, (4000, 9)) for n in "ab"}, []
    for torchs, ours in ((1, 1), (3, 2), (2, 4)):
        torch.set_num_threads(torchs)
        with et.open(f"{sys.argv[1]}/{torchs}", threads=ours) as store:
            ebc = nn.EmbeddingBagCollection([store.create_table(n, 16) for n in "ab"])
            optimizer = optim.RowwiseAdagrad(ebc)
            for _ in range(3):
                rows = list(ebc(batch).values())
                torch.autograd.backward(rows, [part.detach() for part in rows])
                optimizer.step()
                optimizer.zero_grad()
            results.append(bits(store))
            assert not [t for t in threading.enumerate() if t.name.startswith("embertier-worker")]
    assert results[0] == results[1] == results[2]
    bag = nn.EmbeddingBag(et.open(f"{sys.argv[1]}/2", readonly=True, threads=2)["a"]).eval()
    wanted = bag(batch["a"]).detach().numpy()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not np.array_equal(bag(batch["a"]).detach().numpy(), wanted))
    assert os.waitpid(child, 0)[1] == 0
    """
    processes.run(script, tmp_path)


@pytest.mark.slow
def test_a_forked_child_that_is_the_first_to_import_the_package_does_not_wait_either(path):
    script = """if True:
    import os, signal, sys, torch
    torch.set_num_threads(2)
    torch.ones(1 << 22).sin_()
    if not (child := os.fork()):
        signal.alarm(60)
        import embertier as et, embertier.nn
        bag = et.nn.EmbeddingBag(et.open(sys.argv[1], threads=2).create_table("t", 4))
        os._exit(len(bag(torch.arange(20_000).view(-1, 100))) != 200)
    sys.exit(os.waitpid(child, 0)[1] != 0)
    """
    subprocess.run([sys.executable, "-c", script, path], check=True)
