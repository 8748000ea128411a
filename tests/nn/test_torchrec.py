import copy

import numpy as np
import pytest
import torch

from embertier import nn, optim
from tests.training import random_bags

torchrec = pytest.importorskip("torchrec")
FEATURES = ["b", "unused", "c", "a"]


def collection(dims, **options):
    config, mean = torchrec.EmbeddingBagConfig, torchrec.PoolingType.MEAN
    pooling = torchrec.PoolingType.SUM if options.get("is_weighted") else mean
    tables = [
        config(30, dims[0], "first", feature_names=["c", "a"]),
        config(30, dims[1], "second", feature_names=["b"], pooling=pooling),
        config(30, dims[0], "third", feature_names=["a"]),
    ]
    return torchrec.EmbeddingBagCollection(tables, **options)


def jagged(random, names=FEATURES, size=16):
    keys, offsets = random_bags(random, len(names) * size, 30, 3)
    weights = torch.from_numpy(random.random(len(keys), np.float32))
    return torchrec.KeyedJaggedTensor(names, keys, weights, lengths=offsets.diff().int())


def assert_same_rows(store, theirs):
    for name, bag in theirs.embedding_bags.items():
        assert np.allclose(store[name].lookup(range(30)), bag.weight.detach(), atol=2e-6)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_copy_gives_the_same_keyed_tensor_and_gradients(empty, is_weighted):
    theirs, random = collection((8, 20), is_weighted=is_weighted), np.random.default_rng(0)
    ours = nn.EmbeddingBagCollection.from_torchrec(theirs, empty)
    both = optim.Combined(optim.SGD(ours, 0.1), torch.optim.SGD(theirs.parameters(), 0.1))
    for _ in range(4):
        batch = jagged(random, list(random.permutation(FEATURES)))
        got, wanted = ours(batch), theirs(batch)
        assert isinstance(got, torchrec.KeyedTensor)
        assert (got.keys(), got.length_per_key()) == (wanted.keys(), wanted.length_per_key())
        torch.testing.assert_close(got.values(), wanted.values())
        (got.values().sin().sum() + wanted.values().sin().sum()).backward()
        both.step()
        both.zero_grad()
    assert_same_rows(empty, theirs)


def test_it_trains_inside_torchrecs_dlrm(empty):
    from torchrec.models.dlrm import DLRM

    configs = [
        torchrec.EmbeddingBagConfig(30, 8, f"t{name}", feature_names=[name]) for name in "abc"
    ]
    tables, random = torchrec.EmbeddingBagCollection(configs), np.random.default_rng(0)
    theirs = DLRM(tables, 3, [8], [16, 1])
    ours = DLRM(nn.EmbeddingBagCollection.from_torchrec(tables, empty), 3, [8], [16, 1])
    ours.dense_arch, ours.over_arch = copy.deepcopy((theirs.dense_arch, theirs.over_arch))
    dense = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], 0.05)
    both = optim.Combined(optim.SGD(ours, 0.05), dense)
    for batch in nn.lookahead([(torch.rand(16, 3), jagged(random)) for _ in range(5)], ours):
        (ours(*batch).square().sum() + theirs(*batch).square().sum()).backward()
        both.step()
        both.zero_grad()
    assert_same_rows(empty, tables)


def test_weights_on_the_meta_device_are_not_copied(empty):
    ours = nn.EmbeddingBagCollection.from_torchrec(collection((4, 4), device="meta"), empty)
    assert len(empty["first"]) == 0
    ours(jagged(np.random.default_rng(0)))
    assert 0.15 < np.abs(empty["first"].lookup(range(30))).max() <= 30**-0.5


def test_rowwise_adagrad_equals_fbgemm(empty):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    dims, serves, random = [8, 36], [0, 0, 1], np.random.default_rng(0)
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(30, dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for dim in dims],
        feature_table_map=serves,
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
    )
    tables = [empty.create_table(f"t{dim}", dim) for dim in dims]
    for table, weights in zip(tables, theirs.split_embedding_weights(), strict=True):
        table.upsert(range(30), weights.uniform_(-1, 1))
    ours = nn.EmbeddingBagCollection(tables, {"t8": ["a", "b"], "t36": ["c"]})
    optimizer = optim.RowwiseAdagrad(ours, lr=0.1)
    for _ in range(8):
        batch, gradient = jagged(random, ["a", "b", "c"]), torch.randn(16, 52)
        theirs(batch.values(), batch.offsets().long()).backward(gradient)
        ours(batch.permute(random.permutation(3).tolist())).values().backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
    for table, weights in zip(tables, theirs.split_embedding_weights(), strict=True):
        assert np.allclose(table.lookup(range(30)), weights, rtol=0, atol=1e-6)


def test_a_range_for_new_rows_that_is_not_symmetric_is_warned_of(empty):
    config = torchrec.EmbeddingBagConfig(9, 4, name="t", weight_init_min=0.0, weight_init_max=0.1)
    with pytest.warns(UserWarning, match="weight_init_min of 0 is not used"):
        nn.convert(torchrec.EmbeddingBagCollection([config], device=torch.device("meta")), empty)
