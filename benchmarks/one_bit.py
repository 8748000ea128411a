"""An index of one bit a value over a table that is ten times the budget, beside Faiss."""

import os
import shutil
import time
from functools import partial

import numpy as np

import embertier as et
from benchmarks import items, pagecache
from benchmarks.measure import Result, race

ROWS = int(os.environ.get("ONE_BIT_ROWS", 20_000_000))
QUERIES, K, STEP, ASKED = 256, 10, 250_000, 0.95
BUDGET = ROWS * 2**30 // 20_000_000


def _batches():
    """The same synthetic rows each time."""
    topics = items.Topics()
    return ((np.arange(at, at + STEP), topics.items(STEP)) for at in range(0, ROWS, STEP))


class _Faiss:
    """FastScan codes with 8-byte ids, in no more RAM than ours may take.

    Candidates are scored again from a mapped file of the rows, as ours are from the table.
    """

    def __init__(self, form, rows):
        import faiss

        self._faiss, self._rows, lists = faiss, rows, 1 << round(np.log2(ROWS) / 2)
        self._index = faiss.index_factory(128, f"IVF{lists},{form}", faiss.METRIC_INNER_PRODUCT)
        faiss.omp_set_num_threads(2)
        faiss.extract_index_ivf(self._index).cp.niter = 8
        self._index.train(np.array(rows[: 48 * lists]))
        for start in range(0, ROWS, STEP):
            self._index.add(rows[start : start + STEP])
        faiss.omp_set_num_threads(1)

    def search(self, queries, probes, kept):
        faiss = self._faiss
        faiss.extract_index_ivf(self._index).nprobe = probes
        keys = self._index.search(queries, kept)[1].clip(0)
        scores = np.empty(keys.shape, np.float32)
        arrays = map(faiss.swig_ptr, (scores, queries, self._rows, keys))
        faiss.fvec_inner_products_by_idx(*arrays, 128, *keys.shape)
        return np.take_along_axis(keys, np.argpartition(scores, -K)[:, -K:], 1)

    def fastest(self, queries, true, recall):
        """(seconds, probes, kept), or None."""
        good = []
        for kept in (30, 60, 120, 250, 500, 1000):
            for probes in sorted({round(1.3**n) for n in range(5, 25)}):
                began = time.perf_counter()
                found = self.search(queries, probes, kept)
                seconds = time.perf_counter() - began
                if is_good := items.recall(found, true) >= recall:
                    good.append((seconds, probes, kept))
                if is_good or (good and seconds > min(good)[0]):
                    break
        return min(good, default=None)


def _asking():
    asking = items.Topics()
    asking.items(1)  # so that the queries' draws are not the rows'
    return asking, asking.queries(QUERIES)


def _write(path, plain):
    with et.open(path, ram=BUDGET) as store, plain.open("wb") as file:
        table = store.create_table("t", 128)
        for keys, rows in _batches():
            table.upsert(keys, rows)
            rows.tofile(file)
        store.commit()
        store.compact()
        store.create_index("t", bits=1).calibrate(_asking()[1])


def _best(rows, queries):
    keys, scores = [], []
    for start in range(0, ROWS, STEP):
        best = np.argpartition(products := queries @ rows[start : start + STEP].T, -K)[:, -K:]
        keys.append(start + best)
        scores.append(np.take_along_axis(products, best, 1))
    return np.take_along_axis(np.hstack(keys), np.argpartition(np.hstack(scores), -K)[:, -K:], 1)


def _compare(path, plain):
    """The page cache holds only one side's files, so each has it to itself in turn."""
    (asking, _), case, files = _asking(), f"{ROWS:,} rows", list((path / "data").iterdir())
    queries = asking.queries(QUERIES)
    true = _best(np.memmap(plain, np.float32, "r", shape=(ROWS, 128)), queries)

    def speed(search):
        return QUERIES / race([search], lambda: [asking.queries(QUERIES)], 7)[0]

    pagecache.drop([plain, *files])
    with et.open(path, ram=BUDGET, threads=1, readonly=True) as store:
        search = partial((index := store.index("t")).search, k=K, recall=ASKED)
        recall, size = items.recall(search(queries).keys, true), index.stats()["bytes"]["ram"]
        cold = QUERIES / race([search], lambda: [asking.queries(QUERIES)], 1)[0]
        store.verify()  # which reads all of its files
        ours = speed(search)
    yield Result(case, "the most", size / ROWS, 36, "bytes a row", 1, True)
    yield Result(case, "the least, when 0.95 is asked", recall, 0.93, "recall", 1)
    yield Result(f"{case}, from the disk", "from the page cache", cold, ours, "queries/s", None)
    pagecache.drop(files)
    rows = np.asarray(np.memmap(plain, np.float32, "r", shape=(ROWS, 128)))
    for form in ("RaBitQfs", "PQ32x4fsr"):
        peer = _Faiss(form, rows)
        for wanted in (recall, ASKED):  # one that cannot match our recall may stay below it
            if chosen := peer.fastest(queries, true, wanted):
                theirs = speed(partial(peer.search, probes=chosen[1], kept=chosen[2]))
                yield Result(case, f"Faiss {form} at {wanted:.3f}", ours, theirs, "queries/s", 3)
                break
        else:
            yield Result(case, f"Faiss {form}, which misses {ASKED}", recall, ASKED, "recall", None)


def one_bit(_work, folder):
    _write(*(places := (folder / "one-bit", folder / "rows")))
    yield from _compare(*places)
    shutil.rmtree(places[0])
    places[1].unlink()
