"""An index of one bit a value over a table that is ten times the budget, beside Faiss."""

import os
import time

import numpy as np

import embertier as et
from benchmarks import items
from benchmarks.measure import Result, race

ROWS = int(os.environ.get("ONE_BIT_ROWS", 20_000_000))
QUERIES, K, STEP, ASKED = 256, 10, 250_000, 0.95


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


def one_bit(_work, folder):
    asking = items.Topics()
    asking.items(1)  # so that the queries' draws are not the rows'
    sample, queries = asking.queries(QUERIES), asking.queries(QUERIES)
    true, scores = np.empty((QUERIES, 0), np.int64), np.empty((QUERIES, 0), np.float32)
    with (
        et.open(folder / "one-bit", ram=ROWS * 2**30 // 20_000_000) as store,
        (folder / "rows").open("wb") as file,
    ):
        table = store.create_table("t", 128)
        for keys, rows in _batches():
            table.upsert(keys, rows)
            rows.tofile(file)
            products = queries @ rows.T
            best = np.argpartition(products, -K)[:, -K:]
            true = np.append(true, keys[best], 1)
            scores = np.append(scores, np.take_along_axis(products, best, 1), 1)
        store.commit()
        store.compact()
        index = store.create_index("t", bits=1)
        index.calibrate(sample)
        budget = store._backend.status.options.ram_bytes
    true = np.take_along_axis(true, np.argpartition(scores, -K)[:, -K:], 1)
    rows = np.asarray(np.memmap(folder / "rows", np.float32, "r", shape=(ROWS, 128)))
    with et.open(folder / "one-bit", ram=budget, threads=1, readonly=True) as store:
        index, case = store.index("t"), f"{ROWS:,} rows"
        recall = items.recall(index.search(queries, K, ASKED).keys, true)
        yield Result(
            case, "the most", index.stats()["bytes"]["ram"] / ROWS, 36, "bytes a row", 1, True
        )
        yield Result(case, "the least, when 0.95 is asked", recall, 0.93, "recall", 1)
        for form in ("RaBitQfs", "PQ32x4fsr"):
            peer = _Faiss(form, rows)
            if chosen := peer.fastest(queries, true, recall):
                contenders = [
                    lambda fresh: index.search(fresh, K, ASKED),
                    lambda fresh, peer=peer, setting=chosen[1:]: peer.search(fresh, *setting),
                ]
                seconds = race(contenders, lambda: [asking.queries(QUERIES)], 7)
                yield Result(case, f"Faiss {form}", *(QUERIES / s for s in seconds), "queries/s", 3)
            else:
                yield Result(
                    case, f"Faiss {form}, which misses that", recall, recall, "recall", None
                )
