"""The rows of an index at one moment: a base that never changes, and those written since."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from embertier.kernels.cpu import bitmaps
from embertier.kernels.layout import LANES, Array
from embertier.search.memory import IndexMemory
from embertier.search.part import Coded, Part, Shape, blocks_for

_STEP = 1 << 18  # positions


def count_bits(bits: Array) -> int:
    return int(np.bitwise_count(bits.view(np.uint64)).sum())


def positions_in(bits: Array) -> Array:
    words = np.flatnonzero(bits)
    ones = np.flatnonzero(np.unpackbits(bits[words].view(np.uint8), bitorder="little"))
    positions: Array = words[ones // LANES] * LANES + ones % LANES
    return positions


def is_listed(rows: Array) -> bool:
    """Whether they are a list of positions, and no bitmap."""
    return rows.itemsize == 4


class Eligible(NamedTuple):
    bits: Array  # or a list
    rows: int
    share: float  # of the base's rows
    is_fair: bool  # whether they are spread over its blocks as if by chance


class View:
    """The delta's positions follow the base's. It is in no order, and is always scanned whole.

    A key keeps its position in the delta even while it is deleted.
    """

    def __init__(self, base: Part, unit: bool, memory: IndexMemory) -> None:
        self.base, self.unit, self._memory = base, unit, memory
        shape = Shape(base.shape.dim, 0, 1)
        self.delta = Part(np.zeros(shape.size_bytes, np.uint8), shape)
        self.delta_rows = 0  # the positions that it has given out
        self.alive = np.append(base.filled, 0)  # a bit for each position
        self.base_rows = self.rows = count_bits(base.filled)
        self.edits = 0
        self.edited = np.zeros(1, np.int64)  # for each block of the delta, its last edit

    @property
    def size(self) -> int:
        """Of the positions, in whole blocks."""
        return self.base.size + int(blocks_for(self.delta_rows)) * LANES

    @property
    def drift(self) -> int:
        """About how many rows a new base would change."""
        return max(self.delta_rows, self.base_rows + self.delta_rows - self.rows)

    def eligible(self, bits: Array) -> Eligible:
        """Describe some of the positions that are alive."""
        if is_listed(bits):
            return Eligible(bits, len(bits), 0.0, False)
        count, in_base, scatter = bitmaps.survey(bits, self.base.filled)
        share, blocks = in_base / max(self.base_rows, 1), self.base.shape.blocks
        by_chance = in_base * (1 - share) * (1.05 + 6 / blocks**0.5)
        return Eligible(bits, count, share, share > 0 and scatter <= by_chance + 1)

    def as_bits(self, rows: Array) -> Array:
        if not is_listed(rows):
            return rows
        bitmaps.set_bits(
            bits := np.zeros(self.size // LANES, np.int64), rows.astype(np.int64), True
        )
        return bits

    def locate(self, keys: Array) -> Array:
        """Each key's newest position, which may not be alive, or -1."""
        positions = self.base.locate(keys)
        if self.delta_rows:
            newer = self.delta.locate(keys)
            positions = np.where(newer < 0, positions, newer + self.base.size)
        return positions

    def keys_between(self, start: int, stop: int) -> Array:
        ends = (max(end - self.base.size, 0) for end in (start, stop))
        return np.concatenate([self.base.keys[start:stop], self.delta.keys[slice(*ends)]])

    def lowest(self, bits: Array, count: int) -> Array:
        """The list of the positions of the lowest keys in a bitmap."""
        keys = np.empty(0, np.int64)
        for start in range(0, self.size, _STEP):
            places = positions_in(bits[start // LANES : (start + _STEP) // LANES])
            keys = np.append(keys, self.keys_between(start, start + _STEP)[places])
            keys = np.partition(keys, count)[:count] if len(keys) > count else keys
        return self.locate(keys).astype(np.int32)

    def changed_keys(self) -> Array:
        """Those whose rows are not as the base has them."""
        dead = positions_in(self.base.filled & ~self.alive[: self.base.shape.blocks])
        return np.union1d(self.base.keys[dead], self.delta.keys[: self.delta_rows])

    def apply(self, keys: Array, rows: Array, deleted: Array) -> None:
        """Take on the float32 rows of distinct keys."""
        self.edits += 1
        bitmaps.set_bits(self.alive, self.locate(keys), False)
        picks = np.flatnonzero(~deleted)
        positions = self.delta.locate(keys[picks])
        new = np.flatnonzero(positions < 0)
        positions[new] = self.delta_rows + np.arange(len(new))
        self._grow_delta(self.delta_rows + len(new))
        self.delta.enter(positions[new], keys[picks[new]])
        self.delta_rows += len(new)
        self.delta.put(positions, Coded.of(rows, self.unit), picks)
        self.edited[positions // LANES] = self.edits
        bitmaps.set_bits(self.alive, positions + self.base.size, True)

    def keep_only(self, batches: Iterable[Array]) -> None:
        """Drop every key that is in none of the batches."""
        self.edits += 1
        kept = np.zeros_like(self.alive)
        for keys in batches:
            bitmaps.set_bits(kept, self.locate(keys), True)
        self.keep(kept)

    def keep(self, bits: Array) -> None:
        self.alive[: self.size // LANES] &= bits[: self.size // LANES]
        self.rows = count_bits(self.alive)

    def _grow_delta(self, rows: int) -> None:
        old = self.delta
        if rows <= old.size:
            return
        shape = old.shape._replace(blocks=blocks_for(max(rows, 2 * old.size)))
        new = Part(self._memory.zeros(shape.size_bytes), shape)
        new.codes[: old.shape.blocks], new.scales[: old.size] = old.codes, old.scales
        for start in range(0, self.delta_rows, _STEP):
            stop = min(start + _STEP, self.delta_rows)
            new.enter(np.arange(start, stop), old.keys[start:stop])
        more = 0, new.shape.blocks - old.shape.blocks
        self.delta = new
        self.alive = np.pad(self.alive, more)
        self.edited = np.pad(self.edited, more)
