"""The cache's memory on the device: where its regions lie, and how rows enter and leave them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from embertier.errors import BadValueError
from embertier.kernels.gpu import admit, layout
from embertier.kernels.gpu.probe import Index
from embertier.kernels.layout import MAX_COUNT, Array
from embertier.store.tiers.column import Column
from embertier.store.tiers.gpu import regions as shares
from embertier.store.tiers.gpu.device import Device
from embertier.store.tiers.gpu.regions import Region

_ROUNDING_BYTES = 512  # of the index, whose parts are whole and aligned
_MOVE_BYTES, _SCAN_SLOTS = 32 << 20, 1 << 20
_REQUESTS_PER_AGE = 16  # for each slot
_HEARD_SHARE = 4  # a call offers a full region at most so much of its size, the most used first
_TICKS = 1 << 16
# Dividing the arena anew moves its rows and rebuilds its index, so it must gain something.
_LEAST_SPARE_SHARE, _LEAST_GAIN = 256, 1.25


class Arena:
    """Its caller has the device's turn. Only `scan` and `drop` wait for the device."""

    def __init__(self, device: Device, budget_bytes: int) -> None:
        self._device, self.size_bytes = device, budget_bytes // 16 * 16
        try:
            self.words = device.floats(self.size_bytes // 4).view(torch.int32)
        except torch.OutOfMemoryError:
            problem = f"{device.where} has not {budget_bytes} bytes free; lower gpu="
            raise BadValueError(problem) from None
        self.regions: list[Region] = []  # in the order of their memory
        self.region_of: dict[Column, Region] = {}  # for each column that may have rows here
        self.tick = 0  # moves on with each step
        self.changes = 0  # moves on when rows may have come or gone
        self.is_broken = False
        self.blocked: Region | None = None  # it is due more memory, which dirty rows are in
        self._lent_bytes = self._unweighed = self._unsketched = 0
        self._lay_out(np.empty(0, np.int64))

    @property
    def usable_bytes(self) -> int:
        return self.size_bytes - self._lent_bytes - _ROUNDING_BYTES

    def release(self) -> None:
        """Give the memory back, for good."""
        del self.words, self.index
        self.regions, self.region_of, self.blocked = [], {}, None

    def may_hold(self, size_bytes: int) -> bool:
        """Holding more rows than that would wipe out the hot set."""
        return 2 * size_bytes <= self.usable_bytes

    def until(self, steps: int) -> int:
        """The tick at which a hold for so many steps ends."""
        return (self.tick + steps) % _TICKS

    def slots(self, region: Region) -> Tensor:
        """Int32 [used slots, words], each with its header."""
        words = self.words[region.start // 4 :][: region.used * region.stride // 4]
        return words.view(region.used, region.stride // 4)

    def scan(self, region: Region, test: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """The numbers of the slots whose tags pass, some at a time."""
        for start in range(0, region.used, _SCAN_SLOTS):
            tags = self.slots(region)[start : start + _SCAN_SLOTS, layout.TAG]
            if len(numbers := test(tags).nonzero()[:, 0]):
                yield numbers + start

    def note(self, column: Column, requests: int) -> None:
        if region := self.region_of.get(column):
            region.traffic += requests
            region.unaged += requests
            self._unweighed += requests

    def join(self, column: Column) -> Region:
        """The region for a column's rows."""
        if column not in self.region_of:
            kind = layout.padded(column.width), column.placement.whole == "gpu"
            alike = (r for r in self.regions if (r.row_bytes, r.is_pinned) == kind)
            if not (region := next(alike, None)):
                admit.rehearse(self.index, kind[0])
                self.regions.append(region := Region(*kind))
            region.columns.add(column)
            self.region_of[column] = region
        return self.region_of[column]

    def admit(self, region: Region, staged: Tensor, candidates: Array, steps: int | None) -> None:
        """Offer distinct rows that it lacks. With `steps` they displace any, and are then held."""
        self.make_room(region, len(candidates))
        region.offered += len(candidates)
        if (vacant := min(len(candidates), region.room)) < len(candidates):
            rarity = (MAX_COUNT - candidates[:, admit.SCORE].clip(max=MAX_COUNT)).astype(np.uint8)
            heard = region.capacity if steps else -(-region.capacity // _HEARD_SHARE)
            candidates = candidates[np.argsort(rarity, kind="stable")[: vacant + heard]]
        candidates[:vacant, admit.TARGET] = region.first + region.stride * region.vacancies(vacant)
        sent, most = self._device.put(candidates), -(-region.capacity // admit.SAMPLE)
        until = self.until(steps or 0)
        with self._changing():
            region.occupy(vacant)
            if vacant:
                admit.enter(self.index, staged, sent[:vacant], region.row_bytes, until)
            for piece in sent[vacant:].split(most) if vacant < len(sent) else ():
                self._age(region, len(piece))
                place = region.first, region.stride, region.capacity
                admit.choose(self.index, piece, place, region.hand, self.until(0), bool(steps))
                admit.unlink(self.index, piece)
                admit.enter(self.index, staged, piece, region.row_bytes, self.until(steps or 0))
                region.hand = (region.hand + admit.SAMPLE * len(piece) + 1) % region.capacity

    def drop(self, region: Region, numbers: Tensor) -> None:
        """Free some distinct slots that have rows."""
        freed, slots = self._device.get(numbers), region.first + region.stride * numbers
        with self._changing():
            admit.unlink(self.index, slots[:, None])
            region.vacate(freed)

    def lend(self, size_bytes: int) -> Tensor | None:
        """The last bytes, which rows keep out of until the next call; up to three quarters."""
        total = self.size_bytes - size_bytes - _ROUNDING_BYTES
        if 4 * size_bytes > 3 * self.size_bytes:
            return None
        if sum(region.capacity * region.cost for region in self.regions) > total:
            if (capacities := shares.with_room(self.regions, self._needs(), total)) is None:
                capacities = shares.by_traffic(self.regions, self._needs(), total)
            if not self._lay_out(capacities):
                return None
        self._lent_bytes = size_bytes
        return self.words.view(torch.uint8)[self.size_bytes - size_bytes :]

    def make_room(self, region: Region, size: int) -> None:
        """Give a region more slots if it lacks so many, and others do not use or earn theirs."""
        if region.room >= size:
            return
        regions, total, place = self.regions, self.usable_bytes, self.regions.index(region)
        kept = np.array([other.capacity if other is region else other.used for other in regions])
        spare = total - int(kept @ [other.cost for other in regions])
        is_urgent = region.is_pinned or not region.capacity or region is self.blocked
        has_spare = spare > total // _LEAST_SPARE_SHARE
        is_due = len(regions) > 1 and 2 * self._unweighed > kept.sum()
        if not (is_urgent or has_spare or is_due):
            return
        needs = self._needs()
        needs[place] = max(needs[place], region.capacity - region.room + size)
        if (capacities := shares.with_room(regions, needs, total)) is not None:
            if is_urgent or has_spare:
                self._lay_out(capacities)
            return
        kept[place] += spare // region.cost
        capacities, self._unweighed, self.blocked = (
            shares.by_traffic(regions, needs, total),
            0,
            None,
        )
        if sum(other.traffic for other in regions) > 2 * _REQUESTS_PER_AGE * kept.sum():
            for other in regions:
                other.traffic /= 2
        if capacities[place] > kept[place] * (1 if region.is_pinned else _LEAST_GAIN):
            if self._lay_out(capacities):
                return
            self.blocked = region
        if has_spare and kept[place] > region.capacity:
            self._lay_out(kept)

    def _needs(self) -> Array:
        return np.array([max(r.used, r.rows * r.is_pinned) for r in self.regions], np.int64)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Nothing in here allocates or compiles, so only a failing device leaves it half done."""
        self.is_broken, self.changes = True, self.changes + 1
        yield
        self.is_broken = False

    def _age(self, region: Region, candidates: int) -> None:
        if region.unaged > _REQUESTS_PER_AGE * region.capacity:
            self.slots(region)[:, layout.USES].clamp_(max=MAX_COUNT).bitwise_right_shift_(1)
            region.unaged, self.tick = 0, self.tick + 1  # so that holds end even with no step
        self._unsketched += candidates
        if layout.SKETCH_BYTES * self._unsketched > len(self.index.sketch):
            self.index.sketch.bitwise_right_shift_(1)
            self._unsketched = 0

    def _lay_out(self, capacities: Array) -> bool:
        """Move the regions, which lose their last rows if need be. False if those may be dirty."""
        sized = list(zip(self.regions, capacities.tolist(), strict=True))
        if any(region.is_dirty and size < region.used for region, size in sized):
            return False
        sized = [(region, size) for region, size in sized if region.columns]
        slots = sum(size for _, size in sized)
        buckets = int(slots / layout.BUCKET_ROWS) + 1
        marks, counters = (
            2 * layout.WAYS * buckets,
            min(layout.SKETCH_BYTES * slots + 16, 2**31 - 1),
        )
        sketch = layout.padded(4 * (marks + buckets))
        lengths = (size * region.stride for region, size in sized)
        *starts, _ = accumulate(lengths, initial=(end := sketch + layout.padded(counters)))
        longest = max((region.used * region.stride for region, _ in sized), default=0)
        spare = self.words.new_empty(min(longest, _MOVE_BYTES) // 4)
        with self._changing():
            for region, size in sized:
                region.cut(size)
                region.capacity, region.hand = size, 0
            self.regions = [region for region, _ in sized]
            moves = list(zip(self.regions, starts, strict=True))
            down = [(region, start) for region, start in moves if start < region.start]
            for region, start in down + [move for move in moves[::-1] if move not in down]:
                self._move(region, start, spare)
            self.words[: end // 4].zero_()
            sketched = self.words.view(torch.uint8)[sketch : sketch + counters]
            self.index = Index(self.words, self.words[marks : marks + buckets], sketched)
            for region in (region for region in self.regions if region.used):
                admit.link_all(self.index, region.first, region.stride, region.used)
        return True

    def _move(self, region: Region, start: int, spare: Tensor) -> None:
        if region.used and start != region.start:
            source = self.slots(region).view(-1)
            target = self.words[start // 4 :][: len(source)]
            pieces = list(zip(source.split(len(spare)), target.split(len(spare)), strict=True))
            for old, new in pieces if start < region.start else pieces[::-1]:
                new.copy_(spare[: len(old)].copy_(old))
        region.start = start
