import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

import embertier as et
from embertier import nn, optim

ROWS = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def table(empty):
    (made := empty.create_table("item", 8)).upsert(np.arange(300), ROWS)
    return made


def batch(seed, size=32):
    """The targets are skewed, as the popular items are."""
    random = torch.Generator().manual_seed(seed)
    return torch.randn(size, 8, generator=random), (
        300 * torch.rand(size, generator=random) ** 4
    ).long()


@pytest.mark.parametrize("cosine", [False, True])
def test_with_every_row_as_a_hard_negative_it_is_the_full_softmax(empty, table, cosine):
    empty.create_index("item")
    loss = nn.SampledSoftmax(table, uniform=5, hard=300, temperature=0.5, cosine=cosine)
    (queries, targets), rows = batch(0), ROWS.clone().requires_grad_()
    exclude = torch.stack([targets, (targets + 1) % 300], 1)
    ours = loss(queries, targets, exclude)
    logits = (normalize(queries) @ normalize(rows).T if cosine else queries @ rows.T) / 0.5
    theirs = cross_entropy(logits.scatter(1, exclude[:, 1:], -torch.inf), targets)
    optimizer = optim.SGD(loss, lr=1)
    (ours + theirs).backward()
    optimizer.step()
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    np.testing.assert_allclose(table.lookup(np.arange(300)), ROWS - rows.grad, atol=1e-5)


@pytest.mark.parametrize("uniform", [0, 64])
def test_the_correction_makes_scores_follow_frequency(empty, uniform):
    """With one query for all, the best score is the log of an item's share."""
    shares = torch.arange(1, 41.0) ** -1 / (torch.arange(1, 41.0) ** -1).sum()
    loss = nn.SampledSoftmax(table := empty.create_table("item", 1), uniform=uniform)
    optimizer, random = optim.Adagrad(loss, lr=0.5), torch.Generator().manual_seed(0)
    for _ in range(300):
        loss(torch.ones(32, 1), torch.multinomial(shares, 32, True, generator=random)).backward()
        optimizer.step()
        optimizer.zero_grad()
    learnt = table.lookup(torch.arange(40))[:, 0].softmax(0)
    assert (learnt - shares).abs().sum() < 0.12


def test_padding_is_left_out_and_a_checkpoint_goes_on_alike(empty, table):
    def build():
        return nn.SampledSoftmax(nn.Embedding(table, padding_idx=-1), uniform=16)

    first, second = build(), build()
    for seed in range(3):
        first(*batch(seed))
    nn.save(empty, first)
    nn.load(empty, second)
    queries, targets = batch(3)
    padded = torch.stack([queries, queries + 1], 1), torch.stack([targets, targets * 0 - 1], 1)
    assert first(queries, targets) == second(*padded)
    assert first(queries, targets * 0 - 1) == 0


def test_strings_are_kept_and_mistakes_are_named(empty, table):
    words = empty.create_table("word", 8, key_type="str")
    nn.SampledSoftmax(words)(ROWS[:2], ["a", "b"], exclude=[["b"], []])
    assert sorted(words.ids(words.keys())) == ["a", "b"]
    with pytest.raises(et.Error, match="a target for each"):
        nn.SampledSoftmax(table)(ROWS[:2], [1])
    with pytest.raises(et.Error, match="create_index"):
        nn.SampledSoftmax(table, hard=1)(ROWS[:1], [1])
