import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn
from tests.expected import fill
from tests.searching import assert_exact, indexed

ROWS = np.random.default_rng(0).normal(size=(500, 8)).astype(np.float32)
HISTORIES = torch.tensor([[1, 2], [3, 4], [5, 6]])


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.Linear(8, 2)

    def forward(self, queries, rows):
        return dict(
            zip(["click", "buy"], self.heads(queries[:, None] * rows).unbind(2), strict=True)
        )


def retriever_of(store, **options):
    tower = torch.nn.Sequential(nn.EmbeddingBag(store["t"]), torch.nn.Linear(8, 8))
    return nn.Retriever(store.index("t"), tower, k=5, recall=1, **options).eval()


def test_without_a_reranker_it_is_the_search_of_the_towers_queries(empty):
    indexed(empty, ROWS, n=np.arange(500) % 3)
    retriever = retriever_of(empty)
    hits = retriever(HISTORIES, k=7, where="n = :n", params={"n": 1}, exclude=HISTORIES)
    eligible = [(np.arange(500) % 3 == 1) & ~np.isin(range(500), seen) for seen in HISTORIES]
    assert hits.keys.shape == (3, 7)
    assert_exact(
        hits, retriever.tower(HISTORIES).detach(), range(500), ROWS, "dot", np.array(eligible)
    )


def test_the_blend_of_tasks_ranks_the_candidates_and_padding_stays_last(empty):
    index = indexed(empty, ROWS)
    retriever = retriever_of(
        empty, reranker=Ranker(), candidates=40, weights={"buy": 2, "click": -1}
    )
    where, queries = [None, "key < 3", "FALSE"], retriever.tower(HISTORIES)
    hits, candidates = retriever(HISTORIES, where=where), index.search(queries, 40, 1, where=where)
    assert hits.counts.tolist() == [5, 3, 0]
    for i, count in enumerate(hits.counts):
        keys = candidates.keys[i, : candidates.counts[i]]
        tasks = retriever.reranker(queries[i : i + 1], torch.from_numpy(ROWS)[keys][None])
        best = (2 * tasks["buy"] - tasks["click"])[0].topk(count)
        assert torch.equal(hits.keys[i, :count], keys[best.indices])
        torch.testing.assert_close(hits.scores[i, :count], best.values)
        assert hits.scores[i, count:].isneginf().all()
    assert len(hits.to_arrow()) == 8
    hits.scores[0].sum().backward()
    assert retriever.reranker.heads.weight.grad.any()


def test_it_saves_and_loads_with_the_store(path):
    with et.open(path) as store:
        indexed(store, ROWS)
        retriever = retriever_of(store, reranker=Ranker(), weights={"click": 1, "buy": 0.3})
        expected = retriever(HISTORIES)
        nn.save(store, retriever)
    with et.open(path, readonly=True) as store:
        retriever = retriever_of(store, reranker=Ranker(), weights={"buy": 5, "click": 0})
        nn.load(store, retriever)
        hits = torch.compile(retriever, backend="eager")(HISTORIES)
        assert torch.equal(hits.keys, expected.keys)
        assert torch.equal(hits.scores, expected.scores)


@pytest.mark.parametrize(
    ("reranker", "weights", "message"),
    [
        (lambda _, rows: rows, [1, 2], "one of `weights` for each task"),
        (lambda _, rows: rows[..., 0] * torch.nan, None, "NaN"),
        (Ranker(), {"like": 1}, "no task 'like'"),
        (None, [1], "none was given"),
    ],
)
def test_a_reranker_that_does_not_fit_is_refused(empty, reranker, weights, message):
    indexed(empty, ROWS)
    with pytest.raises(ValueError, match=message):
        retriever_of(empty, reranker=reranker, weights=weights)(HISTORIES)


def test_a_reranker_that_asks_for_them_gets_its_candidates_keys(empty):
    fill(empty, "keyed", range(30))
    retriever = nn.Retriever(empty.create_index("keyed"), k=3, reranker=lambda *_, keys: keys * 1.0)
    assert retriever(torch.ones(1, 8)).keys.tolist() == [[29, 28, 27]]
