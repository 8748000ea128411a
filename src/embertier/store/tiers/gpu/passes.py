"""A layer's forward and backward pass, with keys, rows and gradients all on the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embertier.errors import BadValueError
from embertier.kernels.gpu import gather, layout, terms
from embertier.kernels.gpu.arrange import arrange
from embertier.kernels.gpu.launch import Shape
from embertier.kernels.gpu.probe import Asked, probe
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import Array
from embertier.store.tiers.column import Column
from embertier.store.tiers.gpu.cache import GpuCache
from embertier.store.tiers.gpu.misses import Lot
from embertier.store.tiers.gpu.requests import forms_of


class Input(NamedTuple):
    """Flat tensors, and a FEATURE record for each part."""

    keys: Tensor
    offsets: Tensor
    weights: Tensor | None
    features: Array
    size: int  # of the batch
    room: int  # the parts have at most so many keys
    padding: int | None


class Listed:
    """A backward pass's gradients, before any row's are summed.

    `status` says whether a sum might pass MAX_GRADIENT, and a step counts its misses there.
    """

    def __init__(self, forward: "Forward", gradients: Tensor) -> None:
        self.shape, self.forms, bags = forward.shape, forward.forms, forward.bags
        (self.status,) = send(gradients.device, np.zeros(layout.REST, np.int32))
        kept = terms.kept(gradients, len(bags.keys), self.status)
        given = forward.slots, bags, forward.divisors, self.forms, kept, self.status
        self.terms, self._order = terms.listed(self.shape, *given)
        self.is_counted_in = False  # whether the status may have misses in it

    def summed(self) -> tuple[Tensor, Tensor, list[int]]:
        """The distinct keys in order of first appearance, their sums, and each part's first."""
        firsts = (self.terms.parts >= 0).nonzero()[:, 0]
        firsts = firsts[self._order[firsts].argsort()]
        parts = torch.arange(len(self.forms) + 1, dtype=torch.int32, device=firsts.device)
        bounds = torch.searchsorted(self.terms.parts[firsts], parts).tolist()
        sums = terms.sums(self.shape, self.terms, self.forms, firsts)
        return self.terms.keys[firsts], sums, bounds


class Forward:
    """Pools each part with its column, into `out` [batch, the sum of the dims].

    `grow` may give rows to keys that have none. They come into the cache only with `admit`.
    """

    def __init__(
        self,
        cache: GpuCache,
        columns: Sequence[Column],
        means: Sequence[bool],
        given: Input,
        grow: Callable[[Lot], None] | None,
    ) -> None:
        self._cache, self._hold, arena, device = (
            cache,
            1 if grow else None,
            cache.arena,
            cache.device,
        )
        self.shape, size = Shape.of(column.form for column in columns), given.size
        with cache.turn():
            zeros = np.zeros(layout.REST + len(columns), np.int32)
            self.forms, features, status = send(
                device.where, forms_of(columns, means), given.features, zeros
            )
            self.bags = bags = arrange(given[:3], features, size, given.room, given.padding, status)
            asked = Asked(bags.keys, given.room, self.forms, bags.parts, status)
            self.slots, listed = probe(arena.index, asked, True, arena.until(1) if grow else -1)
            count, is_bad, *sizes = device.get(status).tolist()
            if is_bad:
                shown = np.array2string(device.get(given.offsets), threshold=8)
                raise BadValueError(
                    "offsets must start at 0, never decrease and end at len(keys), with one entry "
                    f"more than there are bags; got {shown}"
                )
            self._missed, self._changes = cache.missed(columns, listed, count), arena.changes
            cache.count(columns, sizes, self._missed)
            for lot in self._missed.lots if self._missed and grow else ():
                grow(lot)  # type: ignore[misc]
            self.out = device.floats(size, sum(column.dim for column in columns))
            self.divisors = device.floats(len(columns) * size) if any(means) else None
            rows, pooled = cache.sources(self._missed, self.slots), bags[2:]
            gather.pool(
                self.shape, rows, (self.slots, *pooled), self.forms, self.out, self.divisors
            )

    def take(self) -> Tensor:
        """The pooled rows. Autograd keeps this pass for them, so it must not keep them in turn."""
        out = self.out
        del self.out
        return out

    def admit(self) -> None:
        """Offer the missed rows, unless others have come since: some could then be there twice."""
        missed, self._missed = self._missed, None
        if missed:
            with self._cache.turn():
                if self._changes == self._cache.arena.changes:
                    self._cache.offer(missed, self._hold)
