"""Brute force, to hold searches to."""

import time

import numpy as np

import embertier as et
from benchmarks import items
from embertier.api import requests
from embertier.api.keys import is_tensor


def scores_of(queries, rows, metric):
    queries, rows = (np.asarray(given, np.float32).astype(np.float64) for given in (queries, rows))
    if metric == "cosine":
        queries, rows = (
            vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)
            for vectors in (queries, rows)
        )
    return (queries @ rows.T).astype(np.float32)


def assert_exact(hits, queries, keys, rows, metric="dot", eligible=True):
    """Of equal scores the lower key comes first."""
    scores, keys = scores_of(queries, rows, metric), np.asarray(keys, np.int64)
    found = [
        np.asarray(array.cpu() if hasattr(array, "cpu") else array)
        for array in (hits.keys, hits.scores, hits.counts)
    ]
    for i, allowed in enumerate(np.broadcast_to(eligible, scores.shape)):
        order = np.lexsort([keys[allowed], -scores[i, allowed]])[: found[0].shape[1]]
        assert found[2][i] == len(order)
        assert found[0][i, : len(order)].tolist() == keys[allowed][order].tolist()
        np.testing.assert_allclose(
            found[1][i, : len(order)], scores[i, allowed][order], 1e-6, 1e-30
        )
        assert np.isneginf(found[1][i, len(order) :]).all()


def recall_of(hits, queries, rows, metric="dot", eligible=True):
    """For a table whose keys are row numbers. Any of several equal scores counts."""
    scores = np.where(eligible, scores_of(queries, rows, metric), -np.inf)
    k = hits.keys.shape[1]
    assert (hits.counts == k).all()
    assert (np.diff(np.sort(hits.keys), axis=1) > 0).all()
    cut = -np.partition(-scores, k - 1)[:, k - 1 : k]
    return (np.take_along_axis(scores, hits.keys, 1) >= cut).mean()


def indexed(store, rows, metric="dot", name="t", **attributes):
    keys = np.arange(len(rows))
    store.create_table(name, rows.shape[1]).upsert(keys, rows)
    return store.create_index(name, metric, {"key": keys, **attributes} if attributes else None)


def by_int8_alone(index, queries, k):
    request = requests.as_request(
        np.asarray(queries.tolist(), np.float32), k, 1, None, None, None, "int"
    )
    request.rescore = False
    device = queries.device if is_tensor(queries) else None
    return et.Hits(index._indexes.search(index.table.name, request, device), index.table, device)


def topics(seed=0):
    return items.Topics(dim=32, topics=200, seed=seed)


def wait_for_upkeep(index):
    deadline = time.monotonic() + 120
    while index.stats()["rebuilding"]:
        assert time.monotonic() < deadline
        time.sleep(0.005)
