import copy
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import embertier as et
from embertier import nn, optim
from tests import processes
from tests.expected import EDGE_KEYS, assert_same_bits, fill, rows_for
from tests.training import bits, keys_of, random_bags, torch_bag, train


@pytest.fixture(
    params=["cpu", *(pytest.param(tier, marks=pytest.mark.gpu) for tier in ("ram", "gpu"))]
)
def where(request):
    """The inputs' device. A GPU's tables may be in RAM or on it."""
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def empty(request, path):
    has_gpu = "where" in request.fixturenames and request.node.callspec.params["where"] == "gpu"
    with et.open(path, ram="64MiB", gpu="1MiB" if has_gpu else None) as store:
        yield store


@pytest.mark.parametrize(("count", "keys", "longest"), [(90, 4, 8), (6, 500, 40), (0, 5, 1)])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_and_their_gradients_equal_torch(empty, where, mode, weighted, count, keys, longest):
    ours = nn.EmbeddingBag(fill(empty, "t", range(keys), 19), mode, padding_idx=2).to(where)
    theirs = torch_bag(keys, 19, mode=mode, padding_idx=2).to(where)
    inputs = [
        part.to(where) for part in random_bags(np.random.default_rng(0), count, keys, longest)
    ]
    weights, results = torch.rand(len(inputs[0]), device=where), []
    for layer, optimizer in (
        (ours, optim.SGD(ours, 1)),
        (theirs, torch.optim.SGD([theirs.weight], 1)),
    ):
        scales = weights.clone().requires_grad_() if weighted else None
        (out := layer(*inputs, scales)).sin().sum().backward()
        optimizer.step()
        results.append([out, scales.grad if weighted else out])
    torch.testing.assert_close(*results, atol=3e-5, rtol=1e-5)
    assert np.allclose(ours.table.lookup(range(keys)), theirs.weight.numpy(force=True), atol=1e-4)


@pytest.mark.parametrize("dim", [80, 83])
def test_an_output_too_large_for_the_cpus_caches_is_right(empty, dim):
    table, keys = fill(empty, "t", range(500), dim), np.arange(28_002) * 7 % 501
    with torch.no_grad():
        out = nn.EmbeddingBag(table)(keys.reshape(-1, 2))
    rows = np.where(keys[:, None] < 500, rows_for(keys, dim), np.float32(0))
    assert_same_bits(out, rows[::2] + rows[1::2])


def test_a_weighted_mean_is_the_tables_own_and_has_gradients(empty, where):
    bag = nn.EmbeddingBag(fill(empty, "t", range(9)), "mean")
    keys, offsets = (torch.tensor(part, device=where) for part in ([1, 2, 1, 8], [0, 3, 3, 4]))
    weights = torch.rand(4, device=where, requires_grad=True)
    (out := bag(keys, offsets, weights)).sum().backward()
    assert_same_bits(
        out.detach(), bag.table.pool(keys.cpu(), [0, 3, 3, 4], "mean", weights).numpy()
    )
    assert np.allclose(
        weights.grad.cpu(), rows_for([1, 2, 1, 8], 8).sum(1) / [3, 3, 3, 1], atol=1e-6
    )


def test_a_new_row_depends_only_on_seed_name_and_key(tmp_path):
    def rows(folder, name, seed, keys):
        with et.open(tmp_path / folder) as store:
            out = nn.Embedding(store.create_table(name, 8), seed=seed)(keys).detach()
            assert_same_bits(store[name].lookup(keys), out)
            assert len(store[name]) == len(set(keys))
        return out

    first = rows("a", "t", 0, EDGE_KEYS)
    assert torch.equal(rows("b", "t", 0, [99, *EDGE_KEYS[::-1], 0])[1:-1].flip(0), first)
    for other in (rows("a", "u", 0, EDGE_KEYS), rows("c", "t", 1, EDGE_KEYS)):
        assert (other != first).all()
    assert 0.04 < first.abs().max() <= 0.05


@pytest.mark.parametrize("how", ["eval", "no_grad", "inference_mode", "frozen"])
def test_outside_training_an_unknown_key_gets_the_default_and_nothing_is_written(empty, how):
    layer = nn.Embedding(fill(empty, "t", [1], default=0.5))
    empty.commit()
    layer.train(how != "eval").requires_grad_(how != "frozen")
    with getattr(torch, how, torch.enable_grad)():
        out = layer(torch.tensor([[1], [7]]))
    assert_same_bits(out.detach()[:, 0], [rows_for([1], 8)[0], [0.5] * 8])
    assert empty.stats()["t"]["hits"] == {"gpu": 0, "ram": 1, "remote": 0, "disk": 0, "missing": 1}
    empty.close()  # which raises if anything is pending


def test_strings_are_remembered_and_padding_has_no_row(empty):
    table = empty.create_table("t", 4, key_type="str")
    layer = nn.Embedding(table, padding_idx="")
    out = layer([["007", ""], ["é", "007"]])
    assert (out[0, 1] == 0).all()
    assert torch.equal(out[0, 0], out[1, 1])
    nn.EmbeddingBagCollection([table], {"t": ["a", "b"]})({"b": ["x"], "a": (["y", "z"], [0, 2])})
    assert sorted(table.ids(keys_of(table))) == ["007", "x", "y", "z", "é"]


def test_results_that_are_still_held_are_never_overwritten(empty):
    layer, batches = nn.Embedding(fill(empty, "t", range(6000), 64)), torch.arange(6000).view(3, -1)
    held = [layer(keys).detach()[5:].numpy()[1:] for keys in batches]
    assert_same_bits(np.stack(held), rows_for(batches[:, 6:], 64))


class Model(torch.nn.Module):
    def __init__(self, bag):
        super().__init__()
        torch.manual_seed(0)
        self.bag, self.linear = bag, torch.nn.Linear(8, 1)

    def forward(self, keys):
        return self.linear(self.bag(keys) * self.bag(keys + 1).tanh())


@pytest.mark.parametrize("how", ["plain", "autocast", "compile", "double"])
def test_a_layer_called_twice_in_a_model_trains_as_torch_does(empty, how):
    ours, theirs = (
        Model(nn.EmbeddingBag(fill(empty, "t", range(50)))),
        Model(torch_bag(50, 8, mode="sum")),
    )
    both = optim.Combined(optim.SGD(ours, 0.01), torch.optim.SGD(ours.parameters(), 0.01))
    for model, optimizer in ((ours, both), (theirs, torch.optim.SGD(theirs.parameters(), 0.01))):
        if how == "compile" and model is ours:
            model = torch.compile(model, backend="aot_eager")
        model.to("cpu", torch.float64 if how == "double" else None)
        for size in (7, 7, 9):
            with torch.autocast("cpu", enabled=how == "autocast"):
                train(model, optimizer, torch.arange(3 * size).view(size, 3) * 7 % 49)
    assert np.allclose(ours.bag.table.lookup(range(50)), theirs.bag.weight.detach(), atol=1e-5)
    assert not np.allclose(theirs.bag.weight.detach(), rows_for(range(50), 8), atol=1e-3)


def test_a_collection_gives_the_same_in_every_form(empty):
    tables = [fill(empty, name, range(20), dim) for name, dim in (("a", 4), ("b", 6), ("c", 4))]
    ebc = nn.EmbeddingBagCollection(tables, {"a": ["x", "y"], "b": ["x"]}, mode={"b": "mean"})
    given = {"c": [3, 4], "y": [[1, 2], [2, 2]], "x": ([5, 6, 7], [0, 0, 3]), "unused": [0]}
    wanted = {
        "x@a": tables[0].pool(*given["x"]),
        "y": tables[0].pool([1, 2, 2, 2], [0, 2, 4]),
        "x@b": tables[1].pool(*given["x"], "mean"),
        "c": tables[2].lookup([3, 4]),
    }
    out = ebc(given)
    assert (list(out), ebc.features) == (list(wanted), ["x", "y", "c"])
    flat = ebc([5, 6, 7, 1, 2, 2, 2, 3, 4], [0, 0, 3, 5, 7, 8, 9])
    for pooled in (torch.cat(list(out.values()), 1), flat):
        assert_same_bits(pooled.detach(), np.hstack(list(wanted.values())))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: nn.EmbeddingBag(t)([1, 2], [0, 1]), "end at len"),
        (lambda t: nn.EmbeddingBag(t)([1, 2]), "no offsets"),
        (lambda t: nn.EmbeddingBag(t)([[1, 2]], None, torch.ones(3)), "weights must have shape"),
        (lambda t: nn.EmbeddingBag(t, "max"), "mode must be"),
        (lambda t: nn.Embedding(t)(torch.ones(2)), "must be integers"),
        (lambda t: nn.Embedding(100), "takes tables"),
        (lambda t: nn.Embedding(t, min_count=0), "min_count"),
        (lambda t: nn.Embedding(t, hash_rows=5, min_count=2), "goes with no"),
        (lambda t: nn.EmbeddingBagCollection([t])({"u": [1]}), "lacks the feature 't'"),
        (lambda t: nn.EmbeddingBagCollection([t], {"t": ["a", "b"]})([1], [0, 1]), "divide"),
        (
            lambda t: nn.EmbeddingBagCollection([t], {"t": ["a", "b"]})({"a": [1], "b": []}),
            "one number",
        ),
        (lambda t: nn.Embedding(et.Store(t._backend)["q"])([1]), "int8, which cannot be trained"),
        (
            lambda t: nn.Embedding(et.open(et.Store(t._backend).path, readonly=True)["t"])([1]),
            "call eval",
        ),
        (lambda t: copy.deepcopy(nn.Embedding(t)), "would share table"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(empty, call, message):
    table, _ = fill(empty, "t", [5]), fill(empty, "q", [5], dtype="int8")
    empty.commit()
    before = bits(empty)
    with pytest.raises(et.Error, match=message):
        call(table)
    assert bits(empty) == before


@pytest.mark.slow
def test_several_ranks_train_their_own_tables_only_when_told_to(tmp_path):
    script = """
        import torch, torch.distributed as dist
        from embertier import nn, optim
        folder, rank = sys.argv[1:]
        dist.init_process_group("gloo", f"file://{folder}/group", rank=int(rank), world_size=2)
        with et.open(f"{folder}/{rank}") as store:
            table = fill(store, "t", [1], 2)
            try:
                nn.Embedding(table)([1])
            except et.Error as error:
                print("local=True" in str(error))
            model = torch.nn.Sequential(nn.Embedding(table, local=True), torch.nn.Linear(2, 1))
            model, optimizer = torch.nn.parallel.DistributedDataParallel(model), optim.SGD(model, 1)
            for _ in range(2):
                model(torch.tensor([1])).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            moved = rows_for([1], 2) - 2 * model.module[1].weight.detach().numpy()
            print(np.allclose(table.lookup([1]), moved, atol=1e-6))
        dist.destroy_process_group()
    """
    ranks = [processes.start(script, tmp_path, rank, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)]
    assert [rank.communicate()[0].split() for rank in ranks] == [["True", "True"]] * 2


def test_look_ahead_has_its_loaders_epochs_and_length_and_starts_it_late(empty):
    layer, loader = nn.Embedding(fill(empty, "t", range(9))), DataLoader(torch.arange(9), 3, True)
    ahead, state = nn.lookahead(loader, layer), torch.get_rng_state()
    iter(ahead)
    assert torch.equal(torch.get_rng_state(), state)
    assert [len(ahead), *(sum(len(layer(keys)) for keys in ahead) for _ in "ab")] == [3, 9, 9]
    assert not hasattr(nn.lookahead(iter([]), layer), "__len__")


@pytest.mark.filterwarnings("error")
def test_lookahead_finds_the_keys_in_a_loop_that_takes_a_batch_early(empty):
    layer = nn.Embedding(empty.create_table("t", 2))
    batches = nn.lookahead(torch.arange(40).split(4), layer)
    for batch, _ in itertools.pairwise(batches):
        layer(batch)
    assert len(empty["t"]) == 36
