"""Making the base of an index from a stream of rows: lists by direction, each sorted by norm."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from embertier.kernels.cpu import codes, scan
from embertier.kernels.layout import LANES, SHRINK, Array
from embertier.search.memory import IndexMemory
from embertier.search.part import Coded, Part, Shape, blocks_for
from embertier.store.system.workers import Workers

_FLAT_ROWS = 8192  # so few are always searched exactly
_CENTRE_BYTES = 16 << 20  # bounds the lists of wide rows
_MOST_SHARDS = 4  # counted for the lists of one, since each list wastes part of a block
_SAMPLE_PER_LIST, _ROUNDS = 48, 8
_STEP_ROWS, _GRAIN_ROWS = 1 << 15, 1024


def _lists_for(size: int, whole: int, width: int) -> int:
    lists = min(blocks_for(int(1.5 * math.sqrt(whole))) * LANES, _CENTRE_BYTES // (8 * width))
    return int(lists) if size > _FLAT_ROWS else 1


def usual_shape(rows: int, dim: int, bits: int) -> Shape:
    """Of an index that is not built yet. Each list leaves over half a block empty."""
    lists = _lists_for(rows, rows, -(-dim // 4) * 4)
    return Shape(dim, lists, blocks_for(rows) + 2 * lists // 3, bits)


class Builder:
    """Whatever grows with the table is in scratch files. `check` may raise, to give up."""

    def __init__(
        self, dim: int, unit: bool, memory: IndexMemory, workers: Workers, check: Callable[[], None]
    ) -> None:
        self._dim, self._width, self._unit = dim, -(-dim // 4) * 4, unit
        self._memory, self._workers, self._check = memory, workers, check
        self._random = np.random.default_rng(0)

    def build(self, batches: Iterable[tuple[Array, Array]], most: int, whole: int) -> Part:
        """From up to `most` keys and rows in order of hash, so that any prefix is a sample.

        A shard has the directions of all the table's `whole` rows, so it needs as many lists.
        """
        keys, coded = self._quantise(batches, most)
        size = len(keys)
        lists = _lists_for(size, min(max(whole, size), _MOST_SHARDS * size), self._width)
        nearest = self._memory.scratch(size, np.int32)
        sums, counts = self._assign(coded.codes, self._centres(coded.codes, lists), nearest)
        sizes = np.zeros(lists, np.int64)
        np.add.at(sizes, nearest, 1)
        shape = Shape(self._dim, lists, max(int(blocks_for(sizes).sum()), 1))
        part = Part(self._memory.scratch(shape.size_bytes), shape)
        part.starts[1:] = np.cumsum(blocks_for(sizes))
        ends, members = np.cumsum(sizes) - sizes, self._memory.scratch(size, np.int64)
        codes.group(nearest, ends, members)
        for listed, first in zip(np.split(members, ends[:-1]), part.starts.tolist(), strict=False):
            self._check()
            _fill_list(part, first, keys, coded, listed)
        means = sums / np.maximum(sizes, 1)[:, None]
        variances = counts / np.maximum(sizes, 1) - np.square(means).sum(1)
        part.spans[0, :lists] = np.sqrt(variances.clip(0))
        used = np.flatnonzero(sizes)
        part.spans[1:, used] = (
            part.norms[part.starts[used], 0],
            part.norms[part.starts[used + 1] - 1, 1],
        )
        guide = np.zeros((len(part.guide_scales), self._width), np.float32)
        guide[:lists] = means
        if size:
            picks = np.linspace(0, size - 1, scan.PROBES).astype(np.int64)
            guide[-scan.PROBES :] = _unit(_unit(coded.codes[picks]) - means[nearest[picks]])
        _as_blocks(guide, part.guide, part.guide_scales)
        return part

    def _quantise(self, batches: Iterable[tuple[Array, Array]], most: int) -> tuple[Array, Coded]:
        scratch, size = self._memory.scratch, 0
        keys, values = scratch(most, np.int64), scratch(most * self._width, np.int8)
        whole = values.reshape(most, self._width), *(scratch(most, np.float32) for _ in range(2))
        for batch_keys, rows in batches:
            self._check()
            span = slice(size, size := size + len(batch_keys))
            keys[span] = batch_keys
            codes.quantise(rows, self._unit, *(array[span] for array in whole))
        return keys[:size], Coded(*(array[:size] for array in whole))

    def _centres(self, rows: Array, lists: int) -> Array:
        """Spherical k-means on a sample."""
        if lists == 1:
            return np.zeros((1, self._width), np.float32)
        sample = rows[: _SAMPLE_PER_LIST * lists]
        centres, nearest = _unit(sample[:lists]), np.empty(len(sample), np.int32)
        for _ in range(_ROUNDS):
            sums, counts = self._assign(sample, centres, nearest)
            idle = np.flatnonzero(counts < 2)
            sums[idle] = sample[self._random.integers(len(sample), size=len(idle))]
            centres = _unit(sums)
        return centres

    def _assign(self, rows: Array, centres: Array, nearest: Array) -> tuple[Array, Array]:
        """Fill `nearest`. Gives each list's sum of unit rows, and how many were not zero."""
        count, size = len(centres), blocks_for(len(centres))
        blocks = np.zeros((size, self._width // 4, LANES, 4), np.uint8)
        scales = np.zeros(size * LANES, np.float32)
        _as_blocks(centres, blocks, scales)
        sums, counts = np.zeros((count, self._width)), np.zeros(count, np.int64)
        work = np.empty(_STEP_ROWS, np.float32)
        for start in range(0, len(rows), _STEP_ROWS):
            self._check()
            piece, lists = rows[start : start + _STEP_ROWS], nearest[start : start + _STEP_ROWS]
            threads = self._workers.wake(len(piece), _GRAIN_ROWS)
            codes.assign(threads, 0, len(piece), piece, (blocks, scales, count), work, lists)
            codes.add_directions(piece, lists, sums, counts)
        return sums, counts


def _unit(rows: Array) -> Array:
    rows = rows.astype(np.float32)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return rows


def _as_blocks(rows: Array, blocks: Array, scales: Array) -> None:
    coded, places = Coded.of(rows, False), np.arange(len(rows))
    codes.place(coded.codes, places, places, blocks)
    scales[: len(rows)] = coded.scales / SHRINK


def _fill_list(part: Part, first: int, keys: Array, coded: Coded, members: Array) -> None:
    members = members[np.argsort(-coded.norms[members], kind="stable")]
    positions = np.arange(len(members)) + first * LANES
    part.put(positions, coded, members)
    part.enter(positions, keys[members])
    tops = np.arange(0, len(members), LANES)
    ends = np.stack([tops, np.minimum(tops + LANES, len(members)) - 1], axis=1)
    part.norms[first : first + len(tops)] = coded.norms[members[ends]]
