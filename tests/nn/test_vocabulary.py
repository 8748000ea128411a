"""Admission, expiry and hashing, against a plain count."""

from collections import Counter

import numpy as np
import pytest

import embertier as et
from embertier import nn, optim
from embertier.kernels import reference
from tests.expected import fill, rows_for
from tests.training import keys_of, train


@pytest.mark.slow
@pytest.mark.parametrize(("min_count", "expire_after"), [(3, None), (1, 1), (1, 7), (2, 4)])
@pytest.mark.parametrize("gpu", [None, pytest.param("1MiB", marks=pytest.mark.gpu)])
def test_the_keys_with_a_row_are_exactly_those_due_one(path, min_count, expire_after, gpu):
    random, counts, seen = np.random.default_rng(0), Counter(), {}
    committed, step = (Counter(), {}, 0), 0
    for _ in range(3):
        with et.open(path, ram="1MiB", gpu=gpu) as store:
            table = store.create_table("t", 512, exist_ok=True)
            store.commit()
            layer = nn.Embedding(table, min_count=min_count, expire_after=expire_after)
            optimizer = optim.Adagrad(layer)
            for turn in range(4 if gpu else 16):
                keys = random.integers(0, 600, 12 if gpu else 150)
                train(layer, optimizer, keys)
                counts.update(keys.tolist())
                seen |= dict.fromkeys(keys.tolist(), step := step + 1)
                for key in [k for k in counts if step - seen[k] >= (expire_after or np.inf)]:
                    del counts[key]
                if turn % 5 == 0:
                    store.commit()
                    committed = counts.copy(), seen.copy(), step
                elif turn % 7 == 0:
                    store.rollback()
                    counts, seen, step = committed[0].copy(), committed[1].copy(), committed[2]
                due = sorted(key for key, count in counts.items() if count >= min_count)
                assert np.flatnonzero(table.find(np.arange(600))[1]).tolist() == due
                assert len(table) == len(due)


def test_a_key_that_waits_reads_the_default_and_starts_again_after_a_delete(empty):
    table = empty.create_table("t", 2, default=0.5)
    layer = nn.Embedding(table, min_count=3)
    for _ in range(2):
        assert (layer([7, 7]) == 0.5).all()
        assert (layer.eval()([7]) == 0.5).all()
        assert (layer.train()([7]) != 0.5).all()
        table.delete([7])


def test_rows_that_training_never_saw_expire_from_when_they_came(empty):
    table = fill(empty, "t", [1])
    layer = nn.Embedding(table, expire_after=3)
    optimizer, held = optim.SGD(layer), []
    for step in range(5):
        train(layer, optimizer, [0])
        if step == 1:
            fill(empty, "t", [2])
        held.append(keys_of(table))
    assert held == [[0, 1], [0, 1, 2], [0, 2], [0, 2], [0]]


@pytest.mark.parametrize("committed", [False, True])
def test_state_that_was_taken_back_leaves_no_trace(empty, committed):
    table = fill(empty, "t", range(9))
    empty.commit(tag="before")
    expiring, plain = nn.Embedding(table, expire_after=3), nn.Embedding(table)
    train(expiring, optim.Adam(expiring), [0, 1])
    (empty.commit if committed else empty.rollback)()
    empty.restore("before")
    for _ in range(5):
        train(plain, optim.SGD(plain), [0])
    train(expiring, optim.Adagrad(expiring, 0.5), [1])
    assert np.allclose(np.abs(table.lookup([1]) - rows_for([1], 8)), 0.5)
    assert len(table) == 9


def test_hashing_fixes_the_rows_and_counts_collisions_exactly(path):
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 3000)
    for part in (ids[:2000], ids[1000:]):
        with et.open(path, ram="1MiB") as store:
            layer = nn.Embedding(store.create_table("t", 4, exist_ok=True), hash_rows=2003)
            train(layer, optim.SGD(layer), np.tile(part, 2))
    rows = [reference.hash_of(key) % 2**63 % 2003 for key in ids.tolist()]
    layer = nn.Embedding(et.open(path, readonly=True)["t"], hash_rows=2003).eval()
    assert keys_of(layer.table) == sorted(set(rows))
    assert np.array_equal(layer(ids).detach(), layer.table.lookup(rows))
    assert layer.collision_rate() == (3000 - len(set(rows))) / 3000
