"""The rows that a probe missed: read on the host, sent in one copy, and offered to the cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.gpu import layout
from embertier.kernels.gpu.transfer import pinned
from embertier.kernels.layout import ABSENT, Array
from embertier.store.tiers.column import Column
from embertier.store.tiers.gpu.arena import Arena
from embertier.store.tiers.gpu.device import Device
from embertier.store.tiers.gpu.regions import Region
from embertier.store.tiers.ram import RamTier


class Lot(NamedTuple):
    """The distinct keys that one column missed."""

    column: Column
    keys: Array
    uses: Array
    found: Array
    rows: Array  # uint8 [keys, width]; garbage where none was found
    starts: Array  # of each among all the staged bytes


class Missed:
    """From a probe's list on the host, whose parts have these columns.

    With `uses`, the keys of a column are distinct, and key i of the call stands for uses[i].
    """

    def __init__(self, columns: Sequence[Column], listed: Array, uses: Array | None = None) -> None:
        numbers = {column: number for number, column in enumerate(dict.fromkeys(columns))}
        owners = np.array([numbers[column] for column in columns], np.uint16)[listed[:, 1] >> 32]
        listed = listed[np.argsort(owners, kind="stable")] if len(numbers) > 1 else listed
        bounds = np.append(0, np.bincount(owners, minlength=len(numbers)).cumsum())
        self._distinct = distinct = Distinct(np.ascontiguousarray(listed[:, 0]), bounds)
        self.places = listed[:, 1] & 0xFFFFFFFF
        self._uses = distinct.repeats if uses is None else uses[self.places[distinct.last]]
        spans = zip(numbers, distinct.spans, strict=True)
        self._spans = {column: span for column, span in spans if span.stop > span.start}
        self.lots: list[Lot] = []

    def by_column(self) -> Iterator[tuple[Column, Array, Array]]:
        """Each column's distinct keys, and their uses."""
        for column, span in self._spans.items():
            yield column, self._distinct.keys[span], self._uses[span]

    def read(self, device: Device, ram: RamTier, counts: bool) -> None:
        """Fill `lots`, which may be changed until `send`. With `counts`, the host has the hits."""
        pitches = [layout.padded(column.width) for column in self._spans]
        sizes = (p * (s.stop - s.start) for p, s in zip(pitches, self._spans.values(), strict=True))
        *starts, self._border = accumulate(sizes, initial=0)
        self._pinned = pinned(device.where, self._border + 16 * len(self.places))
        memory = self._pinned.numpy()
        for (column, keys, uses), pitch, start in zip(
            self.by_column(), pitches, starts, strict=True
        ):
            rows = memory[start:][: pitch * len(keys)].reshape(-1, pitch)[:, : column.width]
            direct = rows if pitch == column.width else None
            stored = ram.lookup_stored(column, keys, direct, uses * counts)
            if direct is None:
                rows[:] = stored.rows
            places = start + pitch * np.arange(len(keys))
            self.lots.append(Lot(column, keys, uses, stored.found, rows, places))

    def sources(self) -> Array:
        """For each of `places`, its slot among the staged rows, or ABSENT."""
        slots = [np.where(lot.found, -1 - lot.starts, ABSENT) for lot in self.lots]
        return np.concatenate(slots)[self._distinct.inverse]

    def send(self, device: Device, slots: Tensor | None) -> Tensor:
        """Gives the staged rows as int32, and points the probe's `slots` at them."""
        pairs = self._pinned.numpy()[self._border :].view(np.int64).reshape(2, -1)
        pairs[0], pairs[1] = self.places, self.sources()
        sent = self._pinned.to(device.where, non_blocking=True)
        if slots is not None:
            slots.scatter_(0, *sent[self._border :].view(torch.int64).view(2, -1))
        self.staged = sent[: self._border].view(torch.int32)
        return self.staged

    def candidates(self, arena: Arena) -> dict[Region, Array]:
        """As `kernels.gpu.admit` takes them."""
        parts = defaultdict(list)
        for column, keys, uses, found, _, starts in self.lots:
            if column.admitting and found.any():
                is_new, region = column not in arena.region_of, arena.join(column)
                arena.note(column, int(uses.sum()) * is_new)
                fields = np.broadcast_arrays(keys, column.number, uses, starts, 0)
                parts[region].append(np.stack(fields, 1)[found])
        return {region: np.concatenate(part) for region, part in parts.items()}
