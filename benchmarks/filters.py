"""A filter for each query, against the baseline of big-ann's filter track."""

import numpy as np
import pyarrow as pa

import embertier as et
from benchmarks import items
from benchmarks.measure import Result, race

ROWS, QUERIES, TAGS, TAGS_A_ROW, K, RECALL = 1_000_000, 256, 50_000, 8, 10, 0.9


class _Catalogue:
    """Synthetic. A filter is (tags, None or a range of prices)."""

    def __init__(self):
        self.random, self.topics = np.random.default_rng(0), items.Topics()
        self.rows, shares = self.topics.items(ROWS), 1 / np.arange(1, TAGS + 1)
        self.tags = self.random.choice(TAGS, (ROWS, TAGS_A_ROW), p=shares / shares.sum())
        self.prices = self.random.random(ROWS)
        tags, rows = np.divmod(np.unique(self.tags * ROWS + np.arange(ROWS)[:, None]), ROWS)
        self.postings = np.split(rows, np.searchsorted(tags, np.arange(1, TAGS)))
        self.shares = np.array(list(map(len, self.postings))) / ROWS

    def tags_only(self):
        """One or two of a random row's."""
        tags = self.tags[self.random.integers(ROWS)]
        return self.random.choice(tags, self.random.integers(1, 3), False).tolist(), None

    def with_range(self, share):
        """A tag of a random row, among those that are common enough, and a range to cut it down."""
        while (
            self.shares[tag := int(self.random.choice(self.tags[self.random.integers(ROWS)]))]
            < share
        ):
            pass
        low = self.random.uniform(0, 1 - (width := share / self.shares[tag]))
        return [tag], (low, float(low + width))

    def passing(self, tags, prices):
        """The shorter list is looked up in the longer, or merged with it if they are alike."""
        rows, *others = sorted((self.postings[tag] for tag in set(tags)), key=len)
        for other in others:
            if 16 * len(rows) < len(other):
                rows = rows[other[np.searchsorted(other, rows) % len(other)] == rows]
            else:
                rows = rows[np.isin(rows, other, assume_unique=True, kind="table")]
        if prices:
            values = self.prices[rows]
            rows = rows[(values >= prices[0]) & (values <= prices[1])]
        return rows

    def best(self, query, rows):
        scores = self.rows[rows] @ query if len(rows) < 50_000 else (self.rows @ query)[rows]
        return rows[np.argsort(-scores)[:K]]


class _Baseline:
    """Exact search of a rare filter's rows, and otherwise IVF with a selector."""

    def __init__(self, data):
        import faiss

        self._faiss, self._data = faiss, data
        self._index = faiss.index_factory(128, "IVF1024,Flat", faiss.METRIC_INNER_PRODUCT)
        faiss.omp_set_num_threads(2)
        self._index.train(data.rows[:100_000])
        self._index.add(data.rows)
        faiss.omp_set_num_threads(1)

    def settings(self):
        return [[(most, 2**n) for n in np.arange(1, 9.1, 0.5)] for most in (2000, 8000, 32_000)]

    def search(self, setting, queries, filters):
        faiss, found, (most, probes) = self._faiss, [], setting
        for query, given in zip(queries, filters, strict=True):
            rows = self._data.passing(*given)
            if len(rows) <= most:
                given = faiss.swig_ptr(query), faiss.swig_ptr(self._data.rows), faiss.swig_ptr(rows)
                scores = np.empty(len(rows), np.float32)
                faiss.fvec_inner_products_by_idx(faiss.swig_ptr(scores), *given, 128, 1, len(rows))
                found.append(rows[np.argpartition(scores, -K)[-K:]] if len(rows) > K else rows)
                continue
            (truths := np.zeros(ROWS, bool))[rows] = True
            selector = faiss.IDSelectorBitmap(np.packbits(truths, bitorder="little"))
            params = faiss.SearchParametersIVF(nprobe=round(probes), sel=selector)
            found.append(self._index.search(query[None], K, params=params)[1][0])
        return found


class _Ours:
    def __init__(self, store, data):
        keys, cuts = np.arange(ROWS), np.arange(ROWS + 1) * TAGS_A_ROW
        store.create_table("t", 128).upsert(keys, data.rows)
        tags = pa.LargeListArray.from_arrays(cuts, data.tags.ravel().astype(np.int32))
        self._index = store.create_index(
            "t", "dot", {"key": keys, "tags": tags, "price": data.prices}
        )
        self._index.calibrate(data.topics.queries(QUERIES))
        store.commit()

    def settings(self):
        return [[0.5, 0.6, 0.7, 0.75, 0.8, 0.84, 0.87, 0.9, 0.93, 0.95]]

    def search(self, recall, queries, filters):
        where, params = [], []
        for tags, prices in filters:
            rest = " AND price BETWEEN :b AND :c" if prices else " AND tags = :b" * (len(tags) - 1)
            where.append("tags = :a" + rest)
            params.append(dict(zip("abc", [*tags, *(prices or ())], strict=False)))
        hits = self._index.search(queries, K, recall, where=where, params=params)
        return [keys[:count] for keys, count in zip(hits.keys, hits.counts, strict=True)]


def _fastest(library, batch, true):
    """Among the first settings of its ladders that reach the recall."""

    def recall(setting):
        return items.recall(library.search(setting, *batch), true)

    good = []
    for ladder in library.settings():
        low, high = 0, len(ladder) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if recall(ladder[middle]) >= RECALL else (middle + 1, high)
        good += [(ladder[low], found)] if (found := recall(ladder[low])) >= RECALL else []
    seconds = race([lambda _, s=s: library.search(s, *batch) for s, _ in good], lambda: [None], 1)
    return good[np.argmin(seconds)]


def own_filters(_work, folder):
    data = _Catalogue()
    cases = {"Tags for each query": (data.tags_only, 10)}
    for share in (0.0001, 0.001, 0.01, 0.1, 0.5):
        cases[f"A range and a tag, {share:.2%}"] = lambda share=share: data.with_range(share), 5
    with et.open(folder / "filters", ram="4GiB", threads=1) as store:
        libraries = _Ours(store, data), _Baseline(data)
        for case, (draw, target) in cases.items():

            def batch(draw=draw):
                return data.topics.queries(QUERIES), [draw() for _ in range(QUERIES)]

            trial = batch()
            true = [
                data.best(query, data.passing(*given)) for query, given in zip(*trial, strict=True)
            ]
            chosen = [_fastest(library, trial, true) for library in libraries]
            contenders = [
                lambda given, library=library, setting=setting: library.search(setting, *given)
                for library, (setting, _) in zip(libraries, chosen, strict=True)
            ]
            rates = [QUERIES / seconds for seconds in race(contenders, lambda: [batch()], 5)]
            peer = f"the baseline (recalls {chosen[0][1]:.3f}, {chosen[1][1]:.3f})"
            yield Result(case, peer, *rates, "queries/s", target)
