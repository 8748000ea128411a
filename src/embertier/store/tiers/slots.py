"""The bookkeeping of the RAM tier: which key has which slot. It does no I/O."""

import mmap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from math import gcd

import numpy as np

from embertier.errors import BadValueError
from embertier.kernels import layout
from embertier.kernels.cpu import claims, index, policy, slabs, update
from embertier.kernels.layout import ABSENT, BUCKET_BYTES, SLOT_MASK, SLOT_UNIT, WAYS, Array
from embertier.store.system.memory import anonymous
from embertier.store.tiers import sizing
from embertier.store.tiers.sizing import AIM_LOAD, ENTRY_BYTES, MAX_LOAD, SPARSE_LOAD, ZONE_BYTES

_MAX_INDEX_BYTES = 4_000_000_000 * ZONE_BYTES  # kernels count buckets in 32 bits

# Counts halve after this many hits for each cached row. A miss is worth a quarter of a hit, so a
# scan ages little; but four hits if its key keeps returning, a sign that the hot set has moved.
_HITS_PER_AGE = 16
_RETURNING_USES = 4
# The sketch halves after this many missed keys for each cached row, so a scan cannot fill it.
_MISSES_PER_AGE = 2
# Counting a hit writes to its bucket. While no eviction is near, one in this many is enough.
_ROOMY_SAMPLE = 16
_AGE_BUCKETS = 1 << 16  # the most that one call ages, which bounds its pause

Demand = Mapping[int, int]  # new entries by stride; stride 0 needs no slot


class SlotMap:
    """Divides an arena between an index and slabs of slots, and decides which rows get one.

    The index and its sketch fill the slabs below `floor`, and that border follows the mix of row
    sizes. `memory` is the arena; without `holds_rows` only its index is written, which is enough to
    predict hits. The caller does the locking: `words` and `listed` only read, and every other
    method needs the map to itself.
    """

    def __init__(self, budget_bytes: int, holds_rows: bool = True) -> None:
        total, shift = sizing.slabs_in(budget_bytes)
        self._slab_bytes = 1 << shift
        bitmap_bytes = self._slab_bytes >> slabs.BITMAP_SHIFT
        self.arena_bytes = total << shift
        try:
            self._mapping = anonymous(self.arena_bytes)
        except OSError as error:
            problem = f"cannot reserve a budget of {budget_bytes} bytes: {error}"
            raise BadValueError(problem) from None
        self.memory: Array = np.frombuffer(self._mapping, np.uint8)
        self.base: int = self.memory.ctypes.data
        self._columns: Array = np.zeros(layout.MAX_COLUMNS + 1, index.COLUMN)
        self._classes: Array = np.zeros(layout.MAX_WIDTH // SLOT_UNIT + 1, slabs.CLASS)
        self._slabs: Array = np.zeros(total, slabs.SLAB)
        self._bitmaps: Array = np.zeros(total * bitmap_bytes, np.uint8)
        self._record: Array = np.zeros(1, index.CACHE)
        self.state: int = self._record.ctypes.data
        now = self._now = self._record[0]
        now["index"], now["rows"] = self.base, self.base if holds_rows else 0
        for name in ("columns", "classes", "slabs", "bitmaps"):
            now[name] = getattr(self, f"_{name}").ctypes.data
        now["slab_shift"], now["slab_count"] = shift, total
        now["top"], now["free_slabs"] = total - 1, total
        self.hits = 0  # since the counts were last aged; readers add to it
        self.era = 0  # while this stands, every dirty row stays dirty and in its slot
        self.overflowed = False  # whether a row has ever lacked room
        self._misses = 0
        self._age_hands = [0, 0]
        self._resize_index(1)
        self._pack()

    @property
    def buckets(self) -> int:
        return int(self._now["buckets"])

    @property
    def entries(self) -> int:
        return int(self._now["entries"])

    def add_column(self, column: int, width: int) -> None:
        self._columns["stride"][column] = sizing.stride_for(width)

    def widen(self, column: int, before: int, width: int) -> int:
        """Give a column's clean rows in `memory` zeros up to a greater width. Counts those lost."""
        self.add_column(column, width)
        stride, rows = self._columns[column].item()
        position, end = 0, WAYS * self.buckets if rows else 0
        while position < end:
            if (position := slabs.widen(self.state, column, before, stride, position)) < end:
                self._pack()
        self.overflowed |= (lost := int(rows) - self.held(column)[0]) > 0
        return lost

    def held(self, column: int) -> tuple[int, int]:
        """The entries of a column, and about how much of the budget they take."""
        stride, entries = self._columns[column].item()
        return entries, entries * (stride + ENTRY_BYTES)

    def allowed(self, flags: int, width: int, rows: int) -> int:
        """The flags, unless so many WANTED rows at once would wipe out the hot set."""
        return flags if rows * sizing.cost_of(width) <= self.arena_bytes // 2 else 0

    def could_hold(self, groups: Iterable[tuple[int, int]]) -> bool:
        """Whether so many rows of each stride would fit in an empty arena."""
        rows: Counter[int] = Counter()
        for stride, size in groups:
            rows[stride] += size
        needed = sum(-(-size // (self._slab_bytes // stride)) for stride, size in rows.items())
        return bool(needed + self._index_slabs(rows.total()) <= self._now["slab_count"])

    def words(self, column: int, keys: Array) -> Array:
        """The index word of each key, or 0 if it is not cached."""
        words = np.empty(len(keys), np.int64)
        index.read_words(self.state, column, keys, words)
        return words

    def listed(self, start: int, stop: int) -> tuple[Array, Array, Array]:
        """The columns, keys and uses of the rows in some buckets."""
        zone = self.memory[start * BUCKET_BYTES : min(stop, self.buckets) * BUCKET_BYTES]
        keys, words = zone.view(np.int64).reshape(-1, 2, WAYS).transpose(1, 0, 2)
        keys, words = keys[words & SLOT_MASK != 0], words[words & SLOT_MASK != 0]
        columns = words >> layout.COLUMN_SHIFT & layout.MAX_COLUMNS
        return columns, keys, words >> layout.COUNT_SHIFT & layout.MAX_COUNT

    def addresses(self, words: Array) -> Array:
        """Where the rows of some words are in `memory`, or ABSENT."""
        return np.where(words & SLOT_MASK, self.base + (words & SLOT_MASK) * SLOT_UNIT, ABSENT)

    def contains(self, addresses: Array) -> Array:
        return (addresses >= self.base) & (addresses < self.base + self.arena_bytes)

    def flag(self, column: int, keys: Array, add: int = 0, clear: int = 0) -> None:
        index.change_flags(self.state, column, keys, add, clear)

    def want(self, column: int, keys: Array, flags: int) -> Array:
        """Flag the cached keys, and give the places of the others."""
        self.flag(column, keys, add=flags)
        return np.flatnonzero(self.words(column, keys) == 0)

    def use(self, column: int, keys: Array, flags: int, out: Array, threads: int = 0) -> int:
        """Count a use of distinct keys, and say how many have no row here.

        Fills int64 out [2, keys] with their places and the claimed ones, as `claims.use` does.
        """
        lacking = claims.use(threads, 0, len(keys), self.state, column, keys, flags, out[0], out[1])
        self.hits += len(keys) - lacking
        return lacking

    def claim(self, column: int, keys: Array, places: Array) -> Array:
        """Make cached rows dirty, to change them in place. Gives the keys that were not before.

        `places` has those that were claimed in this era, and 0 for others. It gets each key's
        address, and keeps 0 if it has no cached row.
        """
        fresh = np.empty_like(keys)
        return fresh[: claims.claim(self.state, column, keys, places, fresh)]

    def bury(self, column: int, keys: Array, fresh: Array) -> None:
        """Mark distinct keys as deleted. Sets bool `fresh` for those that were not dirty."""
        self.era += 1
        update.bury(self.state, column, keys, fresh)

    def forget(self, column: int, keys: Array | None, spare: int = 0) -> None:
        """Drop the entries of some keys, unless they have a flag in `spare`, or of all (None)."""
        self.era += 1
        if keys is None:
            update.forget_column(self.state, column)
        else:
            update.forget(self.state, column, keys, spare)

    def clean(self, column: int, keys: Array, keep: bool) -> None:
        """Note that the tier below has these dirty keys now. Without `keep` they leave."""
        self.era += 1
        update.clean(self.state, column, keys, keep)

    def admit(self, column: int, keys: Array, uses: Array, rows: Array, flags: int) -> None:
        """Offer distinct missed keys, each used `uses` times, and their uint8 rows.

        With PINNED or WANTED as `flags`, they come in whatever they displace.
        """
        stride = int(self._columns["stride"][column])
        scores = np.minimum(uses, layout.MAX_COUNT)
        if not self.has_room({stride: len(keys)}):
            self._age()
            self._misses += len(keys)
            policy.estimate(self.state, column, keys, scores)
            self.hits += len(keys) // 4 + 4 * int(np.count_nonzero(scores > _RETURNING_USES))
        elif self._now["free_slabs"] > self._now["slab_count"] // 16:
            self._now["starved"] = 0
        if flags:
            scores += policy.FORCE
        done, size = 0, len(keys)
        while (done := policy.admit(self.state, column, keys, scores, rows, flags, done)) < size:
            self._pack()
            self.has_room({stride: size - done})

    def has_room(self, demand: Demand) -> bool:
        """Whether new entries fit with no eviction, once the index has the size that suits them."""
        now = self._now
        roomy = now["free_slabs"] > now["slab_count"] // 8
        now["unsampled"] = (_ROOMY_SAMPLE - 1) * BUCKET_BYTES if roomy else 0
        sparse = self._index_slabs((self.entries + sum(demand.values())) * AIM_LOAD / SPARSE_LOAD)
        if now["rows"] and now["floor"] < sparse < now["free_slabs"] // 5 and not self.overflowed:
            self._resize_index(2 * sparse)
        if now["stuck"] > self._stuck_limit:
            self._resize_index(int(now["floor"]))
        if not self._fits(demand):
            if now["loose_bytes"] > now["loose_limit"]:
                self._pack()
            floor, entries = int(now["floor"]), self.entries + sum(demand.values())
            best = self._best_floor(entries, demand)
            most = floor + int(now["free_slabs"]) - self._new_slabs(demand)
            if entries > now["entry_limit"] and best > floor and now["free_slabs"]:
                self._resize_index(min(best, floor + int(now["free_slabs"])))
            elif not self.overflowed and floor > most >= self._index_slabs(entries):
                self._resize_index(min(best, most))  # with a smaller index, all may yet fit
            elif best < 0.85 * floor:
                self._resize_index(best)
            if not self._fits(demand):
                self.overflowed = True
                return False
        return True

    def make_room(self, demand: Callable[[], Demand]) -> bool:
        """Evict until the demand fits. It is asked anew each time, since evictions can raise it."""
        batch = 0
        while not self.has_room(wanted := demand()):
            batch = max(2 * batch, sum(wanted.values()) // 4, 1)
            if not policy.evict(self.state, batch):
                self._pack()
                return self.has_room(demand())
        return True

    def set_aside(self, size_bytes: int) -> bool:
        """Keep rows out of so much of the arena's end. False if too few can be evicted."""
        now = self._now
        before, after = int(now["slab_count"]), len(self._slabs) + -size_bytes // self._slab_bytes
        batch = 1024
        while now["free_slabs"] < before - after:
            self._pack()
            if (best := self._index_slabs(max(self.entries, 1) * 1.1)) < 0.85 * now["floor"]:
                self._resize_index(best)
            if now["free_slabs"] < before - after:
                self.overflowed = True
                if not policy.evict(self.state, batch := max(batch, self.entries // 16)):
                    return False
        self._vacate(np.arange(after, before))
        now["slab_count"], now["top"] = after, after - 1
        now["free_slabs"] += after - before
        self._classes["slab"][self._classes["slab"] >= after] = 0
        self.arena_bytes = after * self._slab_bytes
        if after < before:
            self._mapping.madvise(mmap.MADV_DONTNEED, self.arena_bytes)
        return True

    def release(self) -> None:
        """Give the memory back, for good."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def _index_slabs(self, entries: float) -> int:
        return -int(-min(entries * ENTRY_BYTES, _MAX_INDEX_BYTES) // self._slab_bytes)

    def _new_slabs(self, demand: Demand) -> int:
        needed = 0
        for stride, rows in demand.items():
            if stride:
                lacking = rows - int(self._classes["free"][stride // SLOT_UNIT])
                needed += max(-(-lacking // (self._slab_bytes // stride)), 0)
        return needed

    def _fits(self, demand: Demand) -> bool:
        now = self._now
        entries = now["entries"] + sum(demand.values())
        return bool(self._new_slabs(demand) <= now["free_slabs"] and entries <= now["entry_limit"])

    def _best_floor(self, entries: int, demand: Demand) -> int:
        """Room for twice the entries, or for as many as fill the arena at this mix of sizes."""
        now = self._now
        taken = int(now["slab_count"] - now["floor"] - now["free_slabs"]) * self._slab_bytes
        rows = taken - int(now["loose_bytes"]) + sum(size * n for size, n in demand.items())
        scale = min(2.0, self.arena_bytes / (rows + entries * ENTRY_BYTES + 1))
        return self._index_slabs(max(entries * scale, self.entries, 1))

    def _resize_index(self, floor: int) -> None:
        now = self._now
        before = int(now["floor"])
        self._vacate(np.arange(before, floor))
        now["floor"] = floor
        now["free_slabs"] -= floor - before
        now["top"] = max(int(now["top"]), before - 1)
        buckets = floor * self._slab_bytes // ZONE_BYTES // 4 * 4
        if before:  # fresh memory is an empty index already
            index.rehash(self.state, buckets)
            self.memory[buckets * BUCKET_BYTES : buckets * ZONE_BYTES] = 0
        now["buckets"], now["hand"] = buckets, 0
        now["entry_limit"] = int(WAYS * buckets * MAX_LOAD)
        self._stuck_limit = 2 * int(now["stuck"]) + buckets // 32
        now["jump"] = scattering_step(buckets)

    def _pack(self) -> None:
        """Move each stride's rows into as few slabs as hold them, which frees the rest."""
        strides, used = self._slabs["stride"], self._slabs["used"]
        spare = [np.empty(0, np.int64)]
        for stride in np.unique(strides[strides > 0]).tolist():
            numbers = np.flatnonzero(strides == stride)
            keep = -(-int(used[numbers].sum()) // (self._slab_bytes // stride))
            spare.append(numbers[np.argsort(-used[numbers])[keep:]])
        self._vacate(np.concatenate(spare))
        step = max(self._slab_bytes, self.arena_bytes // 64)
        self._now["loose_limit"] = self._now["loose_bytes"] + step

    def _vacate(self, numbers: Array) -> None:
        if not self._slabs["used"][numbers].any():
            return
        self.era += 1
        self._slabs["closing"][numbers] = 1
        moves, position = np.empty((3, 1 << 16), np.int64), 0
        while position < WAYS * self.buckets:
            position, size = slabs.vacate(self.state, position, moves)
            if self._now["rows"]:
                slabs.move_rows(self.base, *moves[:, :size])
        self._slabs["closing"][numbers] = 0

    def _age(self) -> None:
        self.hits = self._halve(0, policy.halve_counts, self.hits, _HITS_PER_AGE)
        self._misses = self._halve(1, policy.halve_sketch, self._misses, _MISSES_PER_AGE)

    def _halve(self, hand: int, halve: Callable[[int, Array], None], due: int, rate: int) -> int:
        """Age as many buckets as `due` events pay for, and return the events left over."""
        buckets, jump = self.buckets, self._now["jump"]
        cost = max(rate * self.entries // buckets, 1)
        due = min(due, cost * buckets)
        if size := min(due // cost, _AGE_BUCKETS):
            chosen = (self._age_hands[hand] + np.arange(1, size + 1) * jump) % buckets
            halve(self.state, chosen)
            self._age_hands[hand] = int(chosen[-1])
        return due - size * cost


def scattering_step(size: int) -> int:
    """Steps of this length, modulo `size`, reach every place and stay evenly spread meanwhile."""
    return next(n for n in count(int(0.618 * size)) if gcd(n, size) == 1)
