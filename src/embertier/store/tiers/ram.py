"""The RAM tier: lookups and pools, straight from the cached rows."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from embertier.kernels.cpu import gather
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import ABSENT, FLOAT32, MISS, Array
from embertier.store.files.segment import row_addresses
from embertier.store.system.memory import buffer
from embertier.store.tiers import pieces
from embertier.store.tiers.column import RAM, Column
from embertier.store.tiers.ram_batch import Addresses, prepare_step
from embertier.store.tiers.ram_cache import Misses, RamCache, Uses
from embertier.store.tiers.tier import Fetched, PreparedStep, RowUpdate, Stored, Values

_GRAIN_KEYS = 8192  # fewer are not worth waking a thread for
_NO_WEIGHTS = np.empty(0, np.float32)


@lru_cache(16)
def _joint(packed_jobs: tuple[bytes, ...], sizes: tuple[int, ...]) -> tuple[Array, list[slice]]:
    """The jobs of a lookup in many columns, and each one's span. A model asks alike each time."""
    jobs = np.frombuffer(bytearray().join(packed_jobs), np.int64).reshape(len(sizes), -1)
    jobs[:, -1] = sizes
    return jobs, list(starmap(slice, pairwise(accumulate(sizes, initial=0))))


class RamTier(RamCache):
    """It answers from its slots, and offers them the rows that it had to read from below."""

    def put(self, values: Array) -> Array:
        return values

    def lookup(self, column: Column, keys: Any, out: "Values | None") -> Fetched:
        if out is not None and getattr(out, "is_cpu", True):
            flat = np.asarray(out).reshape(-1)
        else:
            flat = buffer(len(keys) * column.dim)
            out = flat.reshape(len(keys), column.dim)
        sources = np.empty(len(keys), np.int64)
        if self._probe(column.job, keys, sources, flat):
            self._complete(column, column.job, keys, sources, flat)
        else:
            column.hits[RAM] += len(keys)
        return Fetched(out, sources)

    def lookup_many(self, columns: Sequence[Column], keys: Sequence[Any]) -> list[Array]:
        sizes, dim = tuple(map(len, keys)), columns[0].dim
        jobs, spans = _joint(tuple([column.packed_job for column in columns]), sizes)
        joined = np.concatenate(keys)
        sources, out = np.empty(len(joined), np.int64), buffer(len(joined) * dim)
        rows = out.reshape(-1, dim)
        if not self._probe(jobs, joined, sources, out):
            for column, size in zip(columns, sizes, strict=True):
                column.hits[RAM] += size
        else:
            for column, span in zip(columns, spans, strict=True):
                if sources[span].min(initial=ABSENT + 1) > ABSENT:
                    column.hits[RAM] += span.stop - span.start
                else:
                    self._complete(
                        column, column.job, joined[span], sources[span], rows[span].ravel()
                    )
        return [rows[span] for span in spans]

    def lookup_stored(
        self, column: Column, keys: Array, out: Array | None = None, uses: Uses = None
    ) -> Stored:
        """A lookup of the stored bytes, into `out` if given."""
        rows = np.empty((len(keys), column.width), np.uint8) if out is None else out
        sources, words = np.empty(len(keys), np.int64), rows.reshape(-1).view(np.float32)
        self._probe(column.raw_job, keys, sources, words)
        self._complete(column, column.raw_job, keys, sources, words, uses)
        return Stored(rows, sources != ABSENT)

    def pool(self, column: Column, keys: Any, offsets: Any, weights: Any, mean: bool) -> Array:
        out = buffer((len(offsets) - 1) * column.dim)
        if not self._pool_at_once(column, keys, offsets, weights, mean, out):
            self._pool_in_pieces(column, keys, offsets, weights, mean, out)
        return out.reshape(-1, column.dim)

    def _pool_at_once(
        self, column: Column, keys: Array, offsets: Array, weights: Any, mean: bool, out: Array
    ) -> bool:
        """False if that would hold too many rows."""
        sources, most = np.empty(len(keys), np.int64), pieces.HELD_BYTES // column.width
        scales, kernel = _NO_WEIGHTS if weights is None else weights, gather.pool[column.dtype]
        bags = column.job[0], keys, sources, offsets, scales, mean, out
        spans = [(0, len(offsets) - 1)] if len(keys) <= most else pieces.bag_spans(offsets, most)
        lacking, changes = 0, self.changes
        for first, last in spans:  # others may have the latch in between
            with self.latch.shared():
                threads = self.workers.wake(len(keys), _GRAIN_KEYS)
                lacking += kernel(threads, first, last, self.slots.state, *bags)
        if lacking > most or not spans:
            return False
        self.slots.hits += len(keys) - lacking
        if not lacking:
            column.hits[RAM] += len(keys)
            return True
        misses = Misses(self, column, keys, sources)
        misses.count(sources)
        for first, last in spans:
            with self.latch.shared():
                threads = self.workers.wake(len(keys), _GRAIN_KEYS)
                if self.changes != changes:  # the addresses of the hits are no longer safe
                    kernel(threads, first, last, self.slots.state, *bags)
                    sources[misses.places] = misses.sources
                    span = slice(offsets[first], offsets[last])
                    evicted = Misses(self, column, keys[span], sources[span])  # noqa: F841  (holds the rows)
                kernel(threads, first, last, 0, *bags)
        misses.admit()
        return True

    def _pool_in_pieces(
        self, column: Column, keys: Array, offsets: Array, weights: Any, mean: bool, out: Array
    ) -> None:
        """Decode some rows at a time and add them to their bags, however long those are."""
        dim, uncached = column.dim, np.empty(len(keys), bool)
        most = pieces.HELD_BYTES // 4 // max(column.width, 4 * dim, 256) + 1
        for start in range(0, len(keys), most):
            with self.latch.shared():
                words = self.slots.words(column.number, keys[start : start + most])
            uncached[start : start + most] = words == 0
        sums, rows = out.reshape(-1, dim), buffer((1 + most) * dim).reshape(-1, dim)
        job, addresses = np.array([FLOAT32, dim, 4 * dim, 0, 0, 0]), row_addresses(rows)
        sums[:] = 0
        for piece in pieces.pool_pieces(offsets, weights, most):
            part, totals = keys[piece.keys], sums[piece.bags]
            sources, decoded = np.empty_like(part), rows[1 : 1 + len(part)].reshape(-1)
            self._probe(column.job, part, sources, decoded)
            sources[uncached[piece.keys]] = MISS  # what an earlier piece brought in is no hit
            self._complete(column, column.job, part, sources, decoded)
            rows[0] = totals[0]
            bags = addresses, piece.offsets, piece.weights, False, totals.reshape(-1)
            gather.pool[FLOAT32](0, 0, len(totals), 0, job, part, *bags)
        if mean:
            sums /= pieces.mean_divisors(offsets)

    def gather(self, columns: Sequence[Column], batch: Distinct, flags: int) -> Fetched:
        rows = Addresses(self, columns, batch, flags)
        return Fetched(rows.use(columns[0].decode), rows.addresses, rows.claimed)

    def prepare_step(self, updates: Sequence[RowUpdate]) -> PreparedStep:
        return prepare_step(self, updates)

    def _probe(self, jobs: Array, keys: Array, sources: Array, out: Array) -> int:
        slots, size, kernel = self.slots, len(keys), gather.lookup[jobs.item(0)]
        with self.latch.shared():
            threads = self.workers.wake(size, _GRAIN_KEYS)
            lacking: int = kernel(threads, 0, size, slots.state, jobs, keys, sources, out)
        slots.hits += size - lacking
        return lacking

    def _complete(
        self, column: Column, job: Array, keys: Array, sources: Array, out: Array, uses: Uses = None
    ) -> None:
        """Fill in the rows that a probe missed."""
        most = pieces.HELD_BYTES // column.width
        if len(keys) > most and len(missed := np.flatnonzero(sources == MISS)) > most:
            rows = out.reshape(len(keys), -1)
            for start, stop in pairwise([0, *missed[most::most], len(keys)]):
                part = keys[start:stop], sources[start:stop], rows[start:stop].reshape(-1)
                self._complete(column, job, *part, None if uses is None else uses[start:stop])
            return
        misses, kernel = Misses(self, column, keys, sources, uses), gather.decode[job.item(0)]
        size = len(misses.places)
        threads = self.workers.wake(size, _GRAIN_KEYS)
        kernel(threads, 0, size, job[0], misses.sources, misses.places, out)
        misses.count(sources, uses)
        misses.admit()
