import signal

import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn, optim
from tests.expected import fill, rows_for
from tests.training import bits, random_bags, torch_bag, train

PAIRS = {
    "sgd": (optim.SGD, torch.optim.SGD, {}),
    "adagrad": (optim.Adagrad, torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
    "adam": (optim.Adam, torch.optim.SparseAdam, {"betas": (0.8, 0.9)}),
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


@pytest.mark.parametrize("name", PAIRS)
def test_it_equals_torch_with_shared_tables_accumulation_and_a_scheduler(empty, name):
    kind, their_kind, options = PAIRS[name]
    tables, random = [fill(empty, f"t{d}", range(40), d) for d in (3, 36)], np.random.default_rng(0)
    ebc = nn.EmbeddingBagCollection(tables, {"t3": ["a", "b"], "t36": ["a"]})
    again, theirs = (
        nn.EmbeddingBag(tables[1]),
        [torch_bag(40, d, mode="sum", sparse=True) for d in (3, 36)],
    )
    both = optim.Combined(
        kind([ebc, again], 0.1, **options),
        their_kind([bag.weight for bag in theirs], 0.1, **options),
    )
    scheduler = torch.optim.lr_scheduler.StepLR(both, 2, 0.5)
    for _ in range(6):
        for _ in range(2):
            a, b = random_bags(random, 5, 40, 12), random_bags(random, 5, 40, 1)
            ours = [*ebc({"b": b, "a": a}).values(), again(*b)]
            wanted = [theirs[0](*a), theirs[0](*b), theirs[1](*a), theirs[1](*b)]
            gradients = [torch.from_numpy(random.standard_normal(o.shape, "f4")) for o in ours]
            torch.autograd.backward([*ours, *wanted], 2 * gradients)
        both.step()
        both.zero_grad()
        scheduler.step()
    assert [group["lr"] for group in both.param_groups] == [0.0125] * 2
    for table, bag in zip(tables, theirs, strict=True):
        assert np.allclose(table.lookup(range(40)), bag.weight.detach(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("length", [1, 30])
@pytest.mark.parametrize(
    "clip",
    [
        lambda all_: torch.nn.utils.clip_grad_norm_(all_, 0.5),
        lambda all_: torch.nn.utils.clip_grad_norm_(all_, 0.5, "inf", foreach=False),
        lambda all_: torch.nn.utils.clip_grad_value_(all_, 0.1),
        lambda all_: sum(
            p.grad.data.div_(3).detach().norm() ** 2 for p in all_ if p.grad is not None
        ),
    ],
)
def test_clipping_sees_the_summed_rows(empty, clip, length):
    table, keys = fill(empty, "t", range(40)), torch.arange(90).view(-1, length) ** 2 % 37
    ours, bag = [nn.EmbeddingBag(table), nn.EmbeddingBag(table)], torch_bag(40, 8, mode="sum")
    results = []
    for layers in (ours, [bag, bag]):
        torch.manual_seed(0)
        model = torch.nn.ModuleList([*layers, torch.nn.Linear(8, 1)])
        sparse = [optim.SGD(model, 1)] if layers is ours else []
        model[2](layers[0](keys) + layers[1](keys + 1)).sum().backward()
        results.append(clip(list(model.parameters())))
        optim.Combined(*sparse, torch.optim.SGD(model.parameters(), 1)).step()
    torch.testing.assert_close(*results)
    assert np.allclose(table.lookup(range(40)), bag.weight.detach(), atol=1e-5)


def test_a_loss_scaler_unscales_once_and_skips_an_overflow(empty):
    layer = nn.Embedding(fill(empty, "t", [1]))
    scaler, sparse = torch.amp.GradScaler("cpu"), optim.SGD(layer, 1)
    dense = torch.optim.AdamW(layer.parameters())
    for factor in (1.0, float("inf")):
        scaler.scale(factor * layer([1]).sum()).backward()
        scaler.step(dense)
        scaler.step(sparse)
        scaler.update()
        layer.zero_grad()
        assert np.array_equal(layer.table.lookup([1]), rows_for([1], 8) - 1)
    assert scaler.get_scale() == 2**15


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("length", [1, 10])
def test_a_gradient_that_is_not_finite_changes_no_row_and_no_state(tmp_path, bad, length):
    results, keys = [], torch.arange(20).view(-1, length)
    for spoil in (False, True):
        with et.open(tmp_path / str(spoil)) as store:
            layers = [nn.EmbeddingBag(fill(store, name, range(20))) for name in "ab"]
            optimizer = optim.Adam(layers, 0.1)
            if spoil:
                (layers[0](keys).sum() + bad * layers[1](keys)[1, 2]).backward()
                with pytest.warns(UserWarning, match="not finite"):
                    optimizer.step()
                optimizer.zero_grad()
            train(lambda ids, layers=layers: layers[0](ids) + layers[1](ids), optimizer, keys)
            results.append(bits(store))
    assert results[0] == results[1]


@pytest.mark.parametrize("set_to_none", [False, True])
def test_any_zero_grad_clears_the_rows_and_an_early_one_is_pointed_out(empty, set_to_none):
    layer = nn.Embedding(fill(empty, "t", [1]))
    optimizer, before = optim.SGD(layer, 1), bits(empty)
    layer([1]).sum().backward()
    torch.optim.Adam(layer.parameters()).zero_grad(set_to_none)
    with pytest.warns(UserWarning, match="cleared before its step"):
        optimizer.step()
    assert bits(empty) == before


def test_a_table_that_no_optimizer_has_is_pointed_out(empty):
    layer = nn.Embedding(fill(empty, "t", [1]))
    train(layer, dense := torch.optim.Adam(layer.parameters()), [1])
    with pytest.warns(UserWarning, match="no optimizer updates table 't'"):
        train(layer, dense, [1])


def test_a_signal_waits_for_all_of_a_combined_step(empty):
    layer, weight, seen = (
        nn.Embedding(fill(empty, "t", [1])),
        torch.zeros(1, requires_grad=True),
        [],
    )
    both = optim.Combined(sparse := optim.SGD(layer), torch.optim.SGD([weight], 1))
    sparse.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(weight.item()))
    (layer([1]).sum() + weight).backward()
    both.step()
    signal.signal(signal.SIGUSR1, before)
    assert seen == [-1]


def test_a_gradient_is_kept_as_it_was_given(empty):
    layer, gradient = nn.EmbeddingBag(fill(empty, "t", range(9))), torch.ones(1, 8)
    optimizer, keys, offsets = optim.SGD(layer, 1), torch.arange(9), torch.tensor([0, 9])
    out = layer(keys, offsets)
    keys += 100
    offsets[1] = 10**9
    out.backward(gradient)
    gradient *= 5
    optimizer.step()
    assert np.array_equal(layer.table.lookup(range(9)), rows_for(range(9), 8) - 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_steps_too_small_for_the_dtype_add_up_and_large_ones_stay_finite(empty, dtype):
    table = empty.create_table("t", 64, dtype)
    table.upsert(range(100), np.ones((100, 64)))
    layer = nn.Embedding(table)
    optimizer = optim.SGD(layer, 1e-4)
    layer(torch.arange(100)).sum().backward()
    for _ in range(200):
        optimizer.step()
    assert table.lookup(range(100)).mean() == pytest.approx(0.98, abs=5e-4)
    optimizer.param_groups[0]["lr"] = 1e30
    layer.table_0.grad.mul_(1e15)
    optimizer.step()
    assert (table.lookup(range(100)) == torch.finfo(getattr(torch, dtype)).min).all()


def test_a_key_that_was_deleted_or_replaced_has_fresh_state(empty):
    table = empty.create_table("t", 8)
    layer = nn.Embedding(table)
    optimizer, initial = optim.Adagrad(layer, 0.1), layer([1, 2, 3]).detach().clone()
    train(layer, optimizer, [1, 2, 3])
    once = table.lookup([1, 2, 3])
    empty.commit()
    table.delete([1])
    table.upsert([2, 4], initial[1:])
    out = layer([1, 2, 4])
    table.delete([4])
    (out + 0.3).sin().sum().backward()
    optimizer.step()
    assert np.array_equal(table.lookup([1, 2, 3]), once)
    assert len(table) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda layer: optim.SGD(torch.nn.Linear(1, 1)), "was given none"),
        (lambda layer: optim.SGD(layer, -1), "lr must be from"),
        (lambda layer: optim.Adam(layer, eps=0), "eps must be from"),
        (lambda layer: optim.Adam(layer, betas=(0.9, 1)), "betas"),
        (lambda layer: optim.SGD([layer, nn.Embedding(layer.table, seed=1)]), "differ in"),
        (
            lambda layer: optim.SGD([{"params": layer}, {"params": nn.Embedding(layer.table)}]),
            "two groups",
        ),
        (lambda layer: optim.SGD([{"params": layer, "momentum": 0.9}]), "no momentum"),
        (lambda layer: optim.Combined(layer), "takes one or more"),
    ],
)
def test_a_mistake_is_explained(empty, make, message):
    with pytest.raises(et.Error, match=message):
        make(nn.Embedding(empty.create_table("t", 2)))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "AdamW"])
@pytest.mark.parametrize("length", [1, 6])
def test_only_rows_with_a_gradient_decay_and_as_in_torch(empty, name, length):
    """A row of one value has the same rule in both Adagrads."""
    dim, keys = 1 if name == "RowwiseAdagrad" else 19, torch.arange(12).view(-1, length) % 7
    layer, bag = nn.EmbeddingBag(fill(empty, "t", range(9), dim)), torch_bag(7, dim, mode="sum")
    options = {"lr": 0.1, "weight_decay": 0.3}
    theirs = getattr(torch.optim, name.removeprefix("Rowwise"))(bag.parameters(), **options)
    ours = getattr(optim, name)(layer, **options)
    for _ in range(4):
        train(layer, ours, keys)
        train(bag, theirs, keys)
    assert np.allclose(layer.table.lookup(range(7)), bag.weight.detach(), rtol=0, atol=2e-5)
    assert np.array_equal(layer.table.lookup([7, 8]), rows_for([7, 8], dim))
