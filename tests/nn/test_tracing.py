"""A tracer cannot follow keys into a store, so it must fail and not keep the first rows."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import embertier as et
from embertier import nn
from tests.expected import fill

pytestmark = pytest.mark.filterwarnings("ignore")
KEYS = torch.tensor([[1, 2]])


@pytest.fixture
def table(empty):
    return fill(empty, "t", [1, 2, 3])


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag, lambda t: lambda k: t.lookup(k)])
def test_a_trace_of_a_lookup_is_refused(table, layer):
    with pytest.raises(et.Error, match="trace only the dense part"):
        torch.jit.trace(layer(table), KEYS)
    with pytest.raises(et.Error, match="trace only the dense part"):
        make_fx(layer(table))(KEYS)
    assert len(layer(table)(KEYS)) == 1


def test_a_trace_of_a_search_is_refused(empty, table):
    index = empty.create_index("t")
    with pytest.raises(et.Error, match="trace only the dense part"):
        torch.jit.trace(lambda queries: index.search(queries, 1).scores, torch.ones(1, 8))


def test_a_trace_of_a_collection_is_refused(empty):
    torchrec = pytest.importorskip("torchrec")
    config = torchrec.EmbeddingBagConfig(4, 2, "t", feature_names=["f"])
    bags = nn.EmbeddingBagCollection.from_torchrec(torchrec.EmbeddingBagCollection([config]), empty)

    def pooled(keys):
        return bags(torchrec.KeyedJaggedTensor(["f"], keys, lengths=torch.tensor([2]))).values()

    with pytest.raises(et.Error, match="trace only the dense part"):
        torch.jit.trace(pooled, KEYS[0])
