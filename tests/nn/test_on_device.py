"""Layers whose keys, rows and gradients stay on the device."""

import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn, optim
from tests.expected import assert_same_bits, fill, rows_for
from tests.training import bits, random_bags, train

pytestmark = pytest.mark.gpu
FORMS = {"a": (20, "float32"), "b": (3, "bfloat16"), "c": (16, "float16")}
SERVED = {"a": ["x", "y"], "b": ["y"], "c": ["z"]}


@pytest.fixture
def store(path):
    with et.open(path, gpu="1MiB") as store:
        yield store


def learn(path, kind, device, most=4, between=lambda model: None, **options):
    """Weighted bags of three features, of which one is shared, and some new keys in each step."""
    random = np.random.default_rng(0)
    with et.open(path, **options) as store:
        tables = [store.create_table(name, *form) for name, form in FORMS.items()]
        words = {"mode": {"b": "mean"}, "min_count": {"c": 2}, "expire_after": {"b": 2}}
        model = nn.EmbeddingBagCollection(tables, SERVED, is_weighted=True, **words).to(device)
        optimizer, outs = kind(model, 0.1), []
        for step in range(3):
            keys, offsets = random_bags(random, 3 * 12, 6 + 9 * step, most)
            weights = torch.from_numpy(random.random(len(keys), np.float32))
            outs.append(out := model(*(part.to(device) for part in (keys, offsets, weights))))
            out.backward(out.detach() + 1)
            between(model)
            optimizer.step()
            optimizer.zero_grad()
    return bits(et.open(path, readonly=True)), torch.cat(outs).numpy(force=True).tobytes()


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.Adam])
def test_every_optimizer_gives_the_cpus_bits(tmp_path, kind):
    assert learn(tmp_path / "gpu", kind, "cuda", gpu="1MiB") == learn(tmp_path / "cpu", kind, "cpu")


def clip_and_add(model):
    keys = torch.arange(40, 31, -1, device="cuda")[:, None] % 35
    model(keys, None, torch.ones_like(keys, dtype=torch.float32)).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)


@pytest.mark.slow
def test_hot_rows_clipping_and_added_passes_give_the_same_bits_in_any_tier(tmp_path):
    places = [{}, {"gpu": "1MiB"}, {"gpu": "1MiB", "placement": {"b": "ram"}}]
    given = optim.RowwiseAdagrad, "cuda", 60, clip_and_add
    first, *others = (learn(tmp_path / str(i), *given, **o) for i, o in enumerate(places))
    assert others == [first] * 2


def test_the_gradients_of_a_hot_row_are_added_in_pieces_of_64(store):
    counts = [1, 63, 64, 65, 200, 5, 128]
    keys = np.random.default_rng(0).permutation(np.repeat([-(2**63), *range(6)], counts))
    layer, given = nn.Embedding(store.create_table("t", 4), init_range=0), rows_for(range(526), 4)
    optimizer = optim.SGD(layer, 1)
    layer(torch.tensor(keys).cuda()).backward(torch.tensor(given).cuda())
    optimizer.step()
    for key in np.unique(keys):
        pieces = np.split(given[keys == key], range(64, (keys == key).sum(), 64))
        wanted = np.cumsum([np.cumsum(piece, 0)[-1] for piece in pieces], 0)[-1]
        assert_same_bits(layer.table.lookup([key])[0], -wanted)


def test_all_forms_of_input_give_the_same_rows(store):
    tables = [fill(store, name, range(30), 5 + i) for i, name in enumerate("abc")]
    model, keys = (
        nn.EmbeddingBagCollection(tables, SERVED).eval(),
        torch.arange(24).view(3, 4, 2) * 2,
    )
    wanted, cuts = model(keys.view(12, 2)), torch.arange(13) * 2
    on_device, offsets = keys.cuda(), cuts.int().cuda()
    features = {"z": on_device[2], "y": (on_device[1].flatten().int(), offsets[:5])}
    for got in (
        model(on_device.view(12, 2).short()),
        model(on_device.flatten().view(torch.uint64), offsets),
        model(on_device.flatten(), cuts.tolist()),
        torch.cat([*model({**features, "x": on_device[0]}).values()], 1),
        torch.cat([*model({**features, "x": keys[0].cuda().T.contiguous().T}).values()], 1),
        model.cuda()(keys.view(12, 2).numpy()),
    ):
        assert got.is_cuda
        assert_same_bits(got.detach(), wanted.numpy(force=True))
    assert model(on_device.view(12, 2)[:0]).shape == (0, 23)


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 1, 2], [0, 9, 3], [0, -1, 3], [0, 2, 1 << 40]])
def test_bad_offsets_are_refused_and_make_no_row(store, offsets):
    model = nn.EmbeddingBagCollection([store.create_table(name, 4) for name in "ab"])
    with pytest.raises(ValueError, match="offsets"):
        model(torch.arange(3).cuda(), torch.tensor(offsets).cuda())
    assert len(store["a"]) == len(store["b"]) == 0


@pytest.mark.parametrize(("value", "moves"), [(np.nan, False), (2.0**57, False), (2.0**50, True)])
def test_a_gradient_that_is_not_finite_changes_no_row(store, value, moves, recwarn):
    layers = [nn.Embedding(fill(store, name, range(4))) for name in "ab"]
    optimizer, keys = optim.SGD(layers, 2.0**-50), torch.arange(4).cuda()
    store.commit()
    before = bits(store)
    (layers[0](keys).sum() * 2.0**50 + layers[1](keys)[2, 1] * value).backward()
    optimizer.step()
    assert [bits(store)[name] != before[name] for name in "ab"] == [moves] * 2
    assert store._backend.has_pending() == moves
    assert any("not finite" in str(warning.message) for warning in recwarn) != moves


def test_rows_that_change_or_leave_between_the_passes_and_the_step_are_found_again(store):
    layer = nn.Embedding(fill(store, "t", range(6)))
    optimizer = optim.SGD(layer, 1)
    layer(torch.arange(6).cuda()).sum().backward()
    store._backend._catalog.gpu.forget(store._backend._catalog.table("t").rows, np.array([0]))
    fill(store, "t", [1], salt=1).delete([2])
    fill(store, "t", [7]).lookup([7])  # which takes a slot that they left
    for _ in range(2):
        optimizer.step()
    wanted = np.vstack([rows_for([0], 8), rows_for([1], 8, 1), rows_for([5], 8)]) - 1 - 1
    assert_same_bits(layer.table.lookup([0, 1, 5]), wanted)
    assert_same_bits(layer.table.lookup([7]), rows_for([7], 8))
    assert len(layer.table) == 6


def test_a_frozen_table_and_one_of_another_optimizer_are_left_alone(store):
    model = nn.EmbeddingBagCollection([fill(store, name, range(3)) for name in "abc"])
    first, second, third = model.parameters()
    third.requires_grad_(False)
    optimizers, before = [optim.SGD([first], 1), optim.Adagrad([second])], bits(store)
    model(torch.tensor([[0], [1], [9]]).cuda()).sum().backward()
    for i, optimizer in enumerate(optimizers):
        optimizer.step()
        assert [bits(store)[name] != before[name] for name in "abc"] == [True, i == 1, False]


@pytest.mark.parametrize("moved", [True, False])
@pytest.mark.parametrize("foreach", [True, False])
def test_clipping_reaches_gradients_on_any_device(store, moved, foreach):
    model = torch.nn.ModuleList(nn.Embedding(fill(store, name, range(3), 1)) for name in "abc")
    model[0].to("cuda" if moved else "cpu")
    optimizer, keys = optim.SGD(model, 1), torch.tensor([1])
    (3 * model[0](keys).cpu() + 4 * model[1](keys.cuda()).cpu() + 0 * model[2](keys)).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=foreach).item() == 5
    torch.nn.utils.clip_grad_value_(model.parameters(), 0.7, foreach=foreach)
    optimizer.step()
    moves = [(rows_for([1], 1) - store[name].lookup([1])).item() for name in "abc"]
    assert moves == pytest.approx([0.6, 0.7, 0], abs=1e-5)


def test_a_step_on_the_device_shows_in_the_next_search_and_goes_with_a_rollback(store):
    layer = nn.Embedding(fill(store, "t", range(9), 2))
    optimizer, index = optim.SGD(layer, 100), store.create_index("t")
    store.commit()
    best = index.search([[1, 1]], 1, 1).keys.item()
    for key in ((best + 1) % 9, (best + 2) % 9):
        (-layer(torch.tensor([key]).cuda()).sum() * (1 + (key == (best + 2) % 9))).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert index.search([[1, 1]], 1, 1).keys.item() == key
    train(layer, optimizer, torch.tensor([best]).cuda())
    store.rollback()
    assert_same_bits(layer.table.lookup(range(9)), rows_for(range(9), 2))


def test_a_batch_larger_than_the_cache_and_a_late_wide_table_train_right(store):
    layers = [nn.Embedding(fill(store, n, range(700), dim)) for n, dim in [("a", 500), ("b", 300)]]
    optimizer, keys = optim.SGD(layers, 1), torch.arange(700).cuda()
    for layer, part in [(0, keys), (0, keys[:200]), *[(1, keys[:150].repeat(3))] * 3]:
        layers[layer](part).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert store.stats()["b"]["cached_rows"]["gpu"] == 150
    assert_same_bits(
        store["a"].lookup([0, 699]), rows_for([0, 699], 500) - 1 - np.float32([[1], [0]])
    )
    assert_same_bits(store["b"].lookup([0]), rows_for([0], 300) - 3 - 3 - 3)
