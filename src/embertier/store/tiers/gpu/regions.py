"""How the arena is divided among rows of different widths. This holds no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from embertier.kernels.gpu.layout import ENTRY_BYTES, HEADER_BYTES
from embertier.kernels.layout import Array
from embertier.store.tiers.column import Column

_CROWDED_SHARE = 4
_PINNED_GROWTH = 4  # a pinned region has room for one more row in so many


@dataclass(eq=False)
class Region:
    """Equal slots, side by side. Tables that are placed wholly on the GPU have regions apart."""

    row_bytes: int
    is_pinned: bool
    columns: set[Column] = field(default_factory=set)
    start: int = 0  # in the arena, of the first header
    capacity: int = 0
    used: int = 0  # the slots before this one have a header
    free: Array = field(default_factory=lambda: np.empty(0, np.int64))  # those of them with no row
    hand: int = 0  # the slot where the search for victims goes on
    is_dirty: bool = False  # whether any row may be
    offered: int = 0  # rows, since all were last clean
    overwritten: int = 0  # likewise
    traffic: float = 0  # requests, of which old ones count less
    unaged: int = 0  # requests since the uses were last halved

    @property
    def stride(self) -> int:
        return HEADER_BYTES + self.row_bytes

    @property
    def cost(self) -> int:
        """What a slot takes of the budget."""
        return ENTRY_BYTES + self.row_bytes

    @property
    def first(self) -> int:
        """The name of its first row."""
        return self.start + HEADER_BYTES

    @property
    def room(self) -> int:
        return self.capacity - self.used + len(self.free)

    @property
    def is_crowded(self) -> bool:
        """Whether dirty rows may leave too few that can be evicted."""
        return self.is_dirty and not self.room and self.offered > self.capacity // _CROWDED_SHARE

    @property
    def rows(self) -> int:
        """Those of its tables, in whichever tier."""
        return sum(column.count for column in self.columns)

    def vacancies(self, size: int) -> Array:
        """The next slots that `occupy` gives away."""
        reused = self.free[:size]
        return np.append(reused, self.used + np.arange(size - len(reused)))

    def occupy(self, size: int) -> None:
        self.used, self.free = self.used + max(size - len(self.free), 0), self.free[size:]

    def vacate(self, numbers: Array) -> None:
        self.free = np.append(self.free, numbers)
        if len(self.free) == self.used:
            self.cut(0)

    def cut(self, used: int) -> None:
        """Forget the slots from this one on."""
        self.used, self.free = min(self.used, used), self.free[self.free < used]


def _costs(regions: Sequence[Region]) -> Array:
    return np.array([region.cost for region in regions], np.int64)


def with_room(regions: Sequence[Region], needs: Array, total_bytes: int) -> Array | None:
    """Capacities for those needs, if they fit. Half of the rest goes evenly, and half by size."""
    sizes = needs * _costs(regions)
    if (spare := total_bytes - int(sizes.sum())) < 0:
        return None
    shares = (1 / max(len(regions), 1) + sizes / max(sizes.sum(), 1)) / 2
    return np.asarray(needs + (spare * shares).astype(np.int64) // _costs(regions))


def by_traffic(regions: Sequence[Region], needs: Array, total_bytes: int) -> Array:
    """Capacities with bytes in proportion to requests, which is best if keys follow Zipf's law.

    Pinned tables come first, and no other region gets more than it has rows for.
    """
    costs = _costs(regions)
    least = np.array([region.is_pinned for region in regions]) * needs
    if (roomy := least + least // _PINNED_GROWTH) @ costs <= total_bytes:
        least = roomy
    least *= least @ costs <= total_bytes
    is_growing = needs >= [region.capacity for region in regions]
    most = np.maximum(needs, is_growing * [region.rows for region in regions]).clip(least)
    rates = np.array([region.traffic + 1 for region in regions]) / costs
    low, high = 0.0, float(total_bytes)
    for _ in range(64):
        middle = (low + high) / 2
        fits = (middle * rates).clip(least, most) @ costs <= total_bytes
        low, high = (middle, high) if fits else (low, middle)
    return np.asarray((low * rates).clip(least, most), np.int64)
