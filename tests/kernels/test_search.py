import platform

import numpy as np
import pytest

from embertier.kernels import reference
from embertier.kernels.cpu.hits import merge_best
from tests import processes
from tests.searching import by_int8_alone, indexed


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize("dim", [2, 50, 131, 4096])
def test_int8_scores_and_their_selection_equal_the_reference(empty, dim, metric):
    random = np.random.default_rng(dim)
    rows, queries = (random.normal(size=(n, dim)).astype(np.float32) for n in (900, 5))
    rows[:2], queries[0] = [[1], [-1]], 1  # the largest sums that there can be
    hits = by_int8_alone(indexed(empty, rows, metric), queries, 70)
    expected = reference.estimates(queries, rows, metric == "cosine")
    np.testing.assert_allclose(hits.scores, -np.sort(-expected)[:, :70], rtol=1e-6)
    np.testing.assert_allclose(hits.scores, np.take_along_axis(expected, hits.keys, 1), rtol=1e-6)


def best_of(keys, scores, k):
    order = np.lexsort((keys, -scores))[:k]
    filled = np.full(k, -1), np.full(k, -np.inf, np.float32)
    filled[0][: len(order)], filled[1][: len(order)] = keys[order], scores[order]
    return filled[0][None], filled[1][None], np.array([len(order)])


@pytest.mark.parametrize(("k", "share"), [(1, 1), (7, 7), (40, 23)])
def test_merged_hits_are_the_best_of_both_with_ties_by_key(k, share):
    random = np.random.default_rng(k)
    for _ in range(300):
        old, new = random.integers(k + 1), random.integers(share + 1)
        keys = random.permutation(old + new) - 5
        scores = random.choice(np.float32([-np.inf, -1, 0, 0.5, 2]), old + new)
        hits, spare = best_of(keys[:old], scores[:old], k), best_of(keys, scores, k)
        merge_best(best_of(keys[old:], scores[old:], share), np.array([0]), hits, spare)
        np.testing.assert_equal(hits, best_of(keys, scores, k))


SCRIPT = """
import hashlib
from tests.searching import *
random = np.random.default_rng(0)
rows, queries = random.normal(size=(9000, 37)), random.normal(size=(20, 37))
rows[:2], queries[0] = [[3], [-3]], 1
with et.open(sys.argv[1]) as store:
    hits = by_int8_alone(indexed(store, rows), queries, 300)
print(hashlib.sha256(hits.scores.tobytes()).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
def test_every_instruction_set_gives_the_same_bits(tmp_path):
    plain = {"NUMBA_CPU_NAME": "generic"}
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+sse4.2"}
    outputs = {
        processes.run(SCRIPT, tmp_path / str(i), **cpu) for i, cpu in enumerate([{}, plain, avx2])
    }
    assert len(outputs) == 1
