"""Reads on the host: from the RAM tier, and from the remote tier or disk for what it lacks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from embertier.kernels.cpu import gather
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import ABSENT, FLOAT32, GONE, MISS, PINNED, Array
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import found_addresses, row_addresses
from embertier.store.system.locks import SharedLock
from embertier.store.system.memory import buffer
from embertier.store.system.workers import Workers
from embertier.store.tiers import pieces
from embertier.store.tiers.column import RAM, Column
from embertier.store.tiers.slots import SlotMap

if TYPE_CHECKING:
    from embertier.store.tiers.remote import Remote

_GRAIN_KEYS = 8192  # fewer are not worth waking a thread for
_EXIST_BYTES = 8 << 20
_NO_WEIGHTS = np.empty(0, np.float32)


class _Misses:
    """The rows that a probe did not find, read from disk. `sources` is pointed at them."""

    def __init__(self, column: Column, keys: Array, sources: Array, host: "RamTier") -> None:
        self.places = np.flatnonzero(sources == MISS)
        self.distinct = Distinct(keys[self.places])
        self.rows, self.found, self.remote = host.fetch(
            column.disk, self.distinct.keys, host.workers
        )
        addresses = found_addresses(self.rows, self.found)
        self.sources = sources[self.places] = addresses[self.distinct.inverse]


class RamTier:
    """Callers keep writes out for the length of a call, so what is read from disk stays true.

    The latch guards the cache itself. It is not held while the disk is read, so one thread's
    misses do not hold up another's hits.
    """

    def __init__(self, budget_bytes: int, threads: int, remote: "Remote | None") -> None:
        self.slots = SlotMap(budget_bytes, holds_rows=True)
        self.latch = SharedLock()
        self.workers = Workers(threads)
        self.remote = remote
        self.changes = 0  # moves on when a reader may have evicted a row

    def fetch(
        self, disk: RunSet, keys: Array, workers: Workers
    ) -> tuple[Array, Array, Array | None]:
        """As `RunSet.read`, through the remote tier if there is one, with the keys that it had."""
        if self.remote and self.remote.link.is_up:
            rows, found, settled = self.remote.read(disk, keys, workers)
            return rows, found, settled & found
        return *disk.read(keys, workers), None

    def lookup(self, column: Column, keys: Array, out: Array) -> Array:
        """Fill flat float32 `out`. Returns a number for each key, ABSENT if it has no row."""
        sources = np.empty(len(keys), np.int64)
        if self._probe(column.job, keys, sources, out):
            self._complete(column, column.job, keys, sources, out)
        else:
            column.hits[RAM] += len(keys)
        return sources

    def lookup_many(
        self, columns: Sequence[Column], keys: Sequence[Array], out: Array
    ) -> list[Array]:
        """Fill flat float32 `out` from columns of one form, and give each one's part of it."""
        jobs = np.concatenate([column.job for column in columns])
        jobs[:, -1] = sizes = list(map(len, keys))
        joined = np.concatenate(keys)
        sources = np.empty(len(joined), np.int64)
        lacking = self._probe(jobs, joined, sources, out)
        rows, parts, stop = out.reshape(-1, columns[0].dim), [], 0
        for column, part, size in zip(columns, keys, sizes, strict=True):
            start, stop = stop, stop + size
            parts.append(rows[start:stop])
            if lacking and size and (own := sources[start:stop]).min() <= ABSENT:
                self._complete(column, column.job, part, own, parts[-1].reshape(-1))
            else:
                column.hits[RAM] += size
        return parts

    def read(self, column: Column, keys: Array, out: Array, uses: Array) -> Array:
        """Copy stored bytes into uint8 out [n, width], and say which keys have a row.

        Key i counts as `uses[i]` requests.
        """
        sources, words = np.empty(len(keys), np.int64), out.reshape(-1).view(np.float32)
        self._probe(column.raw_job, keys, sources, words)
        self._complete(column, column.raw_job, keys, sources, words, uses)
        return np.not_equal(sources, ABSENT)

    def pool(
        self,
        column: Column,
        keys: Array,
        offsets: Array,
        weights: Array | None,
        mean: bool,
        out: Array,
    ) -> None:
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
            self._pool_in_pieces(column, keys, offsets, weights, mean, out)
            return
        self.slots.hits += len(keys) - lacking
        if not lacking:
            column.hits[RAM] += len(keys)
            return
        misses = _Misses(column, keys, sources, self)
        self._count(column, sources, misses, None)
        for first, last in spans:
            with self.latch.shared():
                threads = self.workers.wake(len(keys), _GRAIN_KEYS)
                if self.changes != changes:  # the addresses of the hits are no longer safe
                    kernel(threads, first, last, self.slots.state, *bags)
                    sources[misses.places] = misses.sources
                    span = slice(offsets[first], offsets[last])
                    evicted = _Misses(column, keys[span], sources[span], self)  # noqa: F841  (holds the rows)
                kernel(threads, first, last, 0, *bags)
        self._admit_misses(column, misses, misses.distinct.repeats)

    def _pool_in_pieces(
        self,
        column: Column,
        keys: Array,
        offsets: Array,
        weights: Array | None,
        mean: bool,
        out: Array,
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

    def exist(self, column: Column, keys: Array) -> Array:
        """Which distinct keys have a row. This neither counts as a use nor admits."""
        with self.latch.shared():
            words = self.slots.words(column.number, keys)
        exist: Array = (words != 0) & (words & GONE == 0)
        uncached, step = np.flatnonzero(words == 0), _EXIST_BYTES // column.width
        for start in range(0, len(uncached), step):
            places = uncached[start : start + step]
            exist[places] = column.disk.read(keys[places], self.workers)[1]
        return exist

    def peek(self, column: Column, keys: Array) -> tuple[Array, Array]:
        """The uint8 rows of distinct keys, and which have one. The cache stays as it is."""
        rows = np.empty((len(keys), column.width), np.uint8)
        with self.latch.shared():
            words = self.slots.words(column.number, keys)
            sources = self.slots.addresses(words)
            flat = rows.reshape(-1).view(np.float32)
            places = np.arange(len(keys))
            gather.decode[FLOAT32](0, 0, len(keys), column.raw_job[0], sources, places, flat)
        found = sources != ABSENT
        rows[words == 0], found[words == 0] = column.disk.read(keys[words == 0], self.workers)
        return rows, found

    def want(self, column: Column, keys: Array, flags: int) -> tuple[Array, RunSet]:
        """Flag the cached keys. Gives the places of the others, and where to read them."""
        with self.latch.exclusive():
            self.slots.flag(column.number, keys, add=flags)
            return np.flatnonzero(self.slots.words(column.number, keys) == 0), column.disk

    def set_aside(self, size_bytes: int) -> bool:
        """Keep so much of the budget for others, if enough rows can be evicted."""
        with self.latch.exclusive():
            self.changes += 1
            return self.slots.set_aside(size_bytes)

    def _probe(self, jobs: Array, keys: Array, sources: Array, out: Array) -> int:
        slots, size, kernel = self.slots, len(keys), gather.lookup[jobs.item(0)]
        with self.latch.shared():
            threads = self.workers.wake(size, _GRAIN_KEYS)
            lacking: int = kernel(threads, 0, size, slots.state, jobs, keys, sources, out)
        slots.hits += size - lacking
        return lacking

    def _complete(
        self,
        column: Column,
        job: Array,
        keys: Array,
        sources: Array,
        out: Array,
        uses: Array | None = None,
    ) -> None:
        """Fill in the rows that a probe missed."""
        most = pieces.HELD_BYTES // column.width
        if len(keys) > most and len(missed := np.flatnonzero(sources == MISS)) > most:
            rows = out.reshape(len(keys), -1)
            for start, stop in pairwise([0, *missed[most::most], len(keys)]):
                part = keys[start:stop], sources[start:stop], rows[start:stop].reshape(-1)
                self._complete(column, job, *part, None if uses is None else uses[start:stop])
            return
        misses, kernel = _Misses(column, keys, sources, self), gather.decode[job.item(0)]
        size = len(misses.places)
        threads = self.workers.wake(size, _GRAIN_KEYS)
        kernel(threads, 0, size, job[0], misses.sources, misses.places, out)
        self._count(column, sources, misses, uses)
        repeats = misses.distinct.repeats
        if uses is not None:
            repeats = np.maximum(repeats, uses[misses.places[misses.distinct.last]])
        self._admit_misses(column, misses, repeats)

    def _count(self, column: Column, sources: Array, misses: _Misses, uses: Array | None) -> None:
        absent, read = sources == ABSENT, misses.sources != ABSENT
        if uses is None:
            total, missing, disk = len(sources), np.count_nonzero(absent), np.count_nonzero(read)
        else:
            total, missing, disk = uses.sum(), uses[absent].sum(), uses[misses.places[read]].sum()
        remote = 0
        if misses.remote is not None:
            places = misses.places[misses.remote[misses.distinct.inverse]]
            remote = len(places) if uses is None else int(uses[places].sum())
        column.count_hits(int(total - missing - disk), remote, int(disk) - remote, int(missing))

    def _admit_misses(self, column: Column, misses: _Misses, uses: Array) -> None:
        keys, rows, found = misses.distinct.keys, misses.rows, misses.found
        if not found.all():
            keys, uses, rows = keys[found], uses[found], rows[found]
        self.admit(column, keys, uses, rows, 0)

    def admit(
        self,
        column: Column,
        keys: Array,
        uses: Array,
        rows: Array,
        flags: int,
        source: RunSet | None = None,
    ) -> bool:
        """Offer rows to the cache.

        A caller that let writes in since it read them names their `source`, and gets False if they
        may be out of date.
        """
        if len(keys) and column.placement.ram:
            with self.latch.exclusive():
                if source not in (None, column.disk):
                    return False
                if column.admitting:
                    self.changes += 1
                    flags |= PINNED if column.placement.whole == "ram" else 0
                    self.slots.admit(column.number, keys, uses, rows, flags)
        return True
