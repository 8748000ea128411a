"""Each library as ladders of settings, from fast to thorough.

A setting is search(queries, k, filters). `filters` is None, or has each query's lowest group.
"""

import itertools
import math
import time

import faiss
import numpy as np
import scann

faiss.omp_set_num_threads(1)


def _counts(most):
    return sorted({round(1.12**i) for i in range(int(math.log(most, 1.12)) + 1)})


def groups_of(size):
    """An attribute with a hundred values, of which each filter lets ten through."""
    return np.random.default_rng(1).integers(0, 100, size)


def passing(groups, low):
    return (groups >= low) & (groups < low + 10)


class Ours:
    name = "Embertier"

    def __init__(self, store, rows, sample):
        keys = np.arange(len(rows))
        table = store.create_table(f"t{len(list(store))}", rows.shape[1])
        table.upsert(keys, rows)
        store.commit()
        began = time.perf_counter()
        self._index = store.create_index(table.name)
        store.commit()
        self.build_seconds = time.perf_counter() - began
        self._index.set_attributes({"key": keys, "tier": groups_of(len(rows)).astype(np.int32)})
        self._index.calibrate(sample)
        self._calls = itertools.count()

    def ladders(self, _k):
        recalls = *(n / 100 for n in (50, 55, 60, 65, 70, 75, *range(78, 94, 2))), 0.95, 0.97, 0.99
        yield [self._setting(recall) for recall in recalls]

    def _setting(self, recall):
        def search(queries, k, filters):
            if filters is None:
                return self._index.search(queries, k, recall).keys
            # The bounds differ a little each time, so no bitmap is ever reused.
            lows = filters.tolist() if len(set(filters)) > 1 else filters[:1].tolist()
            params = [{"low": low - next(self._calls) / 1e9, "high": low + 9} for low in lows]
            params = params if len(params) > 1 else params[0]
            where = "tier BETWEEN :low AND :high"
            return self._index.search(queries, k, recall, where=where, params=params).keys

        return search


class Scann:
    """Trees over 4-bit codes with re-ranking, without and with SOAR, and a tree over int8."""

    name = "ScaNN"

    def __init__(self, rows):
        self._searchers, seconds, root = [], [], int(math.sqrt(len(rows)))
        for leaves, soar, hashed in (
            (root, None, True),
            (2 * root, 1.5, True),
            (2 * root, None, False),
        ):
            began = time.perf_counter()
            builder = scann.scann_ops_pybind.builder(rows, 10, "dot_product")
            builder.set_n_training_threads(1)
            builder.tree(leaves, 10, 100_000, soar_lambda=soar, quantize_centroids=True)
            if hashed:
                builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(100)
            else:
                builder.score_brute_force(quantize=True)
            self._searchers.append((builder.build(), leaves, hashed))
            seconds.append(time.perf_counter() - began)
        self.build_seconds = min(seconds)

    def ladders(self, k):
        for searcher, leaves, hashed in self._searchers:
            factors = (1.1, 1.3, 1.6, 2.2) if k > 10 else (2, 4, 8)
            for factor in factors if hashed else (1,):
                yield [self._setting(searcher, n, int(factor * k)) for n in _counts(leaves)]

    @staticmethod
    def _setting(searcher, leaves, kept):
        def search(queries, k, _filters):
            if len(queries) == 1:
                return [searcher.search(queries[0], k, kept, leaves)[0]]
            return searcher.search_batched(queries, k, kept, leaves)[0]

        return search


class Faiss:
    """IVF with 8-bit scalars, and with FastScan and refinement. Its bitmaps are made untimed."""

    name = "Faiss"

    def __init__(self, rows):
        dim, groups = rows.shape[1], groups_of(len(rows))
        self._indexes = []
        faiss.omp_set_num_threads(2)
        for form in ("IVF1024,SQ8", f"IVF1024,PQ{dim // 2}x4fs,RFlat"):
            index = faiss.index_factory(dim, form, faiss.METRIC_INNER_PRODUCT)
            index.train(rows[:100_000])
            index.add(rows)
            self._indexes.append(index)
        faiss.omp_set_num_threads(1)
        self._bitmaps = [np.packbits(passing(groups, low), bitorder="little") for low in range(91)]

    def ladders(self, _k):
        plain, refined = self._indexes
        for index, factor in ((plain, None), (refined, 1.3), (refined, 1.8), (refined, 2.6)):
            yield [self._setting(index, probes, factor) for probes in _counts(1024)]

    def _setting(self, index, probes, factor):
        def once(queries, k, low):
            selector = None if low is None else faiss.IDSelectorBitmap(self._bitmaps[low])
            params = inner = faiss.SearchParametersIVF(nprobe=probes, sel=selector)
            if factor:
                params = faiss.IndexRefineSearchParameters(k_factor=factor, base_index_params=inner)
            return index.search(queries, k, params=params)[1]

        def search(queries, k, filters):
            if filters is None or len(set(filters)) == 1:
                return once(queries, k, None if filters is None else filters[0])
            return [once(row[None], k, low)[0] for row, low in zip(queries, filters, strict=True)]

        return search


class Hnsw:
    name = "Faiss HNSW"

    def __init__(self, rows):
        self._index = faiss.index_factory(rows.shape[1], "HNSW32", faiss.METRIC_INNER_PRODUCT)
        faiss.omp_set_num_threads(2)
        self._index.add(rows)
        faiss.omp_set_num_threads(1)

    def ladders(self, k):
        yield [self._setting(k - 1 + breadth) for breadth in _counts(2048)]

    def _setting(self, breadth):
        params = faiss.SearchParametersHNSW(efSearch=breadth)
        return lambda queries, k, _: self._index.search(queries, k, params=params)[1]
