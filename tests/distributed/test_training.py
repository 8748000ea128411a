import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import embertier as et
from benchmarks.launching import on_ranks
from embertier import distributed, nn, optim
from tests.expected import assert_holds, content, fill

SIZES = {"a": 101, "b": 7, "c": 997, "d": 13, "words": 53}
MIXED = {"a": "row", "b": "replicated", "c": "row", "d": "table", "words": "row"}
BATCHES = 23, 23, 1, 23, 23, 10  # one leaves ranks with no sample


class Model(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        tables = [store.create_table(n, 4 if n in "ab" else 6, exist_ok=True) for n in "abcd"]
        options = {"mode": {"a": "mean", "c": "mean"}, "min_count": {"a": 2}, "hash_rows": {"d": 5}}
        self.bags = nn.EmbeddingBagCollection(
            tables, {"a": ["a", "again"]}, is_weighted=True, **options
        )
        words = store.create_table("words", 3, key_type="str", exist_ok=True)
        self.words = nn.EmbeddingBag(words, expire_after=3)
        torch.manual_seed(0)
        self.scale, self.top = torch.nn.Parameter(torch.ones(())), torch.nn.Linear(27, 1)

    def forward(self, batch):
        features, (words, offsets) = dict(batch[0]), batch[1]
        pooled = [
            *self.bags(features).values(),
            self.words(words, offsets, self.scale.expand(len(words))),
        ]
        return self.top(torch.cat(pooled, 1).tanh())[:, 0]


def batches(rank, size, steps):
    for step in steps:
        random, count = np.random.default_rng(step), BATCHES[step]
        start, stop, features = count * rank // size, count * (rank + 1) // size, {}
        for name, most in {"a": 3, "again": 2, "b": 3, "c": 60, "d": 2, "words": 3}.items():
            cuts = np.append(0, np.cumsum(random.integers(most, size=count)))
            keys = random.integers(SIZES.get(name, 101), size=cuts[-1])[cuts[start] : cuts[stop]]
            weights = random.random(cuts[-1], np.float32)[cuts[start] : cuts[stop]]
            features[name] = keys, cuts[start : stop + 1] - cuts[start], weights
        keys, offsets, _ = features.pop("words")
        words = np.array([f"{key}" * key for key in keys], object)
        yield (
            features,
            (words, offsets),
            torch.tensor(random.random(count, np.float32)[start:stop]),
            count,
        )


def train(store, rank, size, steps, clip=True, ahead=2, device="cpu"):
    model = Model(store).to(device)
    dense = [model.scale, *model.top.parameters()]
    optimizer = optim.Combined(optim.Adam(model, 0.05, eps=1e-3), torch.optim.SGD(dense, 0.1))
    if steps[0]:
        nn.load(store, model, optimizer)
    forward = (
        DistributedDataParallel(
            model, process_group=store.trainer_group, gradient_as_bucket_view=size == 3
        )
        if size > 1
        else model
    )
    for batch in nn.lookahead(batches(rank, size, steps), model, ahead):
        for _ in range(2):  # gradients add up
            ((forward(batch) - batch[2].to(device)).square().sum() * size / batch[3]).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    nn.save(store, model, optimizer, tag=f"at{steps[-1]}")


def train_shard(rank, size, path, steps, options):
    with distributed.open(path, **options) as store:
        if store.is_server:
            return store.follow()
        servers = options.get("servers", 0)
        train(store, rank, size - servers, steps, not servers)
        return store.sharding, store.traffic()


def model_in(path, at=None):
    with et.open(path, readonly=True, at=at) as store:
        nn.load(store, model := Model(store))
        tables = {name: content(store[name]) for name in store}
        assert [len(store[name]) for name in store] == [len(keys) for keys, _ in tables.values()]
        return tables, store["words"].ids(tables["words"][0]), model.top.weight.detach()


def assert_alike(got, wanted, tolerance=2e-5):
    assert got[1] == wanted[1]
    assert None not in got[1]
    torch.testing.assert_close(got[2], wanted[2], atol=tolerance, rtol=0)
    for name, (keys, rows) in wanted[0].items():
        np.testing.assert_array_equal(got[0][name][0], keys)
        np.testing.assert_allclose(got[0][name][1], rows, atol=tolerance)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The stores of one process, by whether it clipped."""
    paths = {clip: tmp_path_factory.mktemp("plain") for clip in (False, True)}
    for clip, path in paths.items():
        with et.open(path) as store:
            for steps in (range(2), range(2, 6)):
                train(store, 0, 1, steps, clip)
    return paths


@pytest.mark.parametrize(
    ("size", "sharding"),
    [(1, MIXED), *((n, kind) for n in (2, 3) for kind in ("row", "table", "replicated", MIXED))],
)
def test_any_ranks_and_sharding_train_the_same_model(plain, path, size, sharding):
    (homes, sent), *_ = on_ranks(size, train_shard, path, range(6), {"sharding": sharding})
    assert_alike(model_in(path), model_in(plain[True]))
    assert (bool(sent["within_host"]), sent["between_hosts"]) == (size > 1, 0)
    if sharding == "table":
        assert set(homes.values()) == set(range(size))


@pytest.mark.parametrize("servers", [1, 2])
def test_servers_hold_the_tables_of_trainers_in_step(plain, path, servers):
    on_ranks(3, train_shard, path, range(6), {"servers": servers, "sharding": MIXED})
    assert_alike(model_in(path), model_in(plain[False]))
    with et.open(path / "shard-1-0", readonly=True) as trainers:
        assert not any(len(trainers[name]) for name in trainers)


@pytest.mark.slow
@pytest.mark.parametrize("then", [1, 3, "plain"])
def test_a_checkpoint_outlives_its_layout(plain, path, then):
    on_ranks(2, train_shard, path, range(2), {"sharding": MIXED})
    if then == "plain":
        with et.open(path) as store:
            train(store, 0, 1, range(2, 4))
        assert not list(path.glob("shard-*"))
    else:
        on_ranks(then, train_shard, path, range(2, 4), {"ram": "1MiB"})
    (homes, _), _ = on_ranks(2, train_shard, path, range(4, 6), {})
    assert (homes["b"], type(homes["d"])) == ("replicated", int)
    assert len(list(path.iterdir())) == 3  # two shards and the lock
    for tag in ("at1", None):
        assert_alike(model_in(path, tag), model_in(plain[True], tag))


@pytest.mark.parametrize(("wire", "tolerance"), [("bfloat16", 0.02), ("int8", 0.04)])
def test_a_narrow_wire_costs_little_and_keeps_replicas_equal(plain, path, wire, tolerance):
    on_ranks(2, train_shard, path, range(6), {"sharding": MIXED, "wire": wire})
    assert_alike(model_in(path), model_in(plain[True]), tolerance)
    first, second = (
        content(et.open(shard, readonly=True)["b"])[1] for shard in path.glob("shard-*")
    )
    assert first.tobytes() == second.tobytes()


def sent_for(rank, _size, path, keys, wire):
    with distributed.open(path, wire=wire) as store:
        bag, before = nn.EmbeddingBag(store.create_table("t", 64)), store.traffic()["within_host"]
        bag(keys + rank).sum().backward()
        return store.traffic()["within_host"] - before


@pytest.mark.parametrize(
    ("keys", "wire", "rows"),
    [
        (np.arange(8000).reshape(-1, 1), "float32", 8000),
        (np.arange(8000).reshape(-1, 1), "int8", 2200),
        (np.arange(8000).reshape(-1, 1) % 500, "float32", 500),  # deduped
        (np.arange(8000).reshape(-1, 40), "float32", 520),  # pooled by the shards
    ],
)
def test_few_bytes_travel(path, keys, wire, rows):
    assert np.mean(on_ranks(2, sent_for, path, keys, wire)) == pytest.approx(rows * 260, rel=0.15)


def step_with_one_bad_gradient(rank, _size, path):
    with distributed.open(path) as store:
        layer = nn.Embedding(table := store.create_table("t", 4))
        optimizer, rows = optim.SGD(layer, 1), layer(np.arange(20))
        (rows * torch.tensor([np.nan if rank else 1] + [1] * 19)[:, None]).sum().backward()
        with pytest.warns(match="not finite"):
            optimizer.step()
        assert np.array_equal(table.lookup(np.arange(20)), rows.detach())


def test_a_gradient_that_is_not_finite_on_one_shard_changes_no_row_on_any(path):
    on_ranks(2, step_with_one_bad_gradient, path)


def beside_torchrec(rank, _size, path):
    import torchrec
    from torchrec.distributed import DistributedModelParallel
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    torch.manual_seed(0)
    configs = [
        torchrec.EmbeddingBagConfig(n, 8, f"t{n}", feature_names=[f"f{n}"]) for n in (101, 7)
    ]
    theirs = torchrec.EmbeddingBagCollection(configs)
    with distributed.open(path) as store:
        ours = nn.EmbeddingBagCollection.from_torchrec(theirs, store)
        optimizer, weights = optim.RowwiseAdagrad(ours, 0.1), theirs.state_dict()
        apply_optimizer_in_backward(
            torchrec.optim.RowWiseAdagrad, theirs.parameters(), {"lr": 0.1, "eps": 1e-8}
        )
        theirs = DistributedModelParallel(
            theirs, device=torch.device("cpu"), plan=table_wise(theirs)
        )
        for name, weight in theirs.state_dict().items():
            for shard in weight.local_shards():
                shard.tensor.copy_(weights[name])
        torch.manual_seed(rank)
        for _ in range(5):
            keys = torch.cat([torch.randint(n, (24,)) for n in (101, 7)])
            batch = torchrec.KeyedJaggedTensor(["f101", "f7"], keys, offsets=torch.arange(0, 49, 3))
            outputs = [model(batch).values() for model in (ours, theirs)]
            torch.testing.assert_close(*outputs)
            for output in outputs:
                (output - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def table_wise(collection):
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.types import ShardingPlan

    homes = {
        c.name: sharding_plan.table_wise(i)
        for i, c in enumerate(collection.embedding_bag_configs())
    }
    return ShardingPlan(
        {
            "": sharding_plan.construct_module_sharding_plan(
                collection, homes, device_type="cpu", local_size=2
            )
        }
    )


def test_two_ranks_match_torchrec(path):
    pytest.importorskip("torchrec")
    on_ranks(2, beside_torchrec, path)


def train_loosely(rank, _size, path):
    with distributed.open(path, servers=1, asynchronous=True) as store:
        if store.is_server:
            return store.follow()
        torch.manual_seed(0)
        model = torch.nn.Sequential(nn.Embedding(store.create_table("t", 4)), torch.nn.Linear(4, 1))
        optimizer = optim.Combined(
            optim.Adagrad(model, 0.2), torch.optim.SGD(model[1].parameters(), 0.1)
        )
        average, keys = distributed.ElasticAverage(store, model), torch.arange(50)
        for _ in range(150 if rank else 3):  # in step, this would never end
            (model(keys)[:, 0] - keys % 2).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            average.step()
        average.settle()
        nn.save(store, model, optimizer)
        return (model.eval()(keys)[:, 0] - keys % 2).abs().max().item()


def test_asynchronous_trainers_keep_their_own_pace_and_end_with_one_model(path):
    first, second, _ = on_ranks(3, train_loosely, path)
    assert first == second < 0.1


def one_is_idle(rank, _size, path):
    with distributed.open(path, servers=1, asynchronous=True) as store:
        if store.is_server:
            return store.follow()
        store.create_table("t", 1).upsert([1], [[0]])
        optimizer = optim.SGD(layer := nn.EmbeddingBag(store["t"]), 1)
        store.commit()
        if not rank:
            layer([[1]]).sum().backward()
            with pytest.raises(ValueError, match="servers hold"):
                torch.nn.utils.clip_grad_value_(layer.parameters(), 0.5)
            optimizer.step()
    return None


def test_a_clean_exit_commits_what_any_trainer_has_learnt(path):
    on_ranks(3, one_is_idle, path)
    assert et.open(path)["t"].lookup(1) == -1


def place_a_table(_rank, _size, path, commits):
    """Only the trainer knows of the optimizer's state, with which "a" would outweigh "b"."""
    with distributed.open(path, servers=2) as store:
        if store.is_server:
            return store.follow()
        for name, home, count in (("a", 1, 1000), ("b", 2, 1500)):
            fill(store, name, np.arange(count), sharding=home)
        optim.Adam(nn.Embedding(store["a"]))
        if commits:
            store.commit()
        fill(store, "c", [1], sharding="table")
        return store.sharding["c"]


@pytest.mark.parametrize("commits", [False, True])
def test_trainers_and_servers_give_a_new_table_one_home(path, commits):
    assert on_ranks(3, place_a_table, path, commits)[0] == 1
    assert_holds(et.open(path / "shard-1-1", readonly=True)["c"], [1])
