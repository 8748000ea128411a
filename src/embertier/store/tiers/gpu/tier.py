"""The GPU tier: lookups and pools, straight from the rows on the device.

A call probes, waits to learn whether it missed, and then has one kernel decode all its rows.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.gpu import bags, gather, layout
from embertier.kernels.gpu.probe import probe
from embertier.kernels.layout import ABSENT, Array
from embertier.store.tiers import pieces
from embertier.store.tiers.column import Column
from embertier.store.tiers.gpu import steps
from embertier.store.tiers.gpu.cache import GpuCache
from embertier.store.tiers.gpu.misses import Missed
from embertier.store.tiers.gpu.requests import Request
from embertier.store.tiers.tier import Fetched, PreparedStep, RowUpdate, Values

_STAGED_BYTES = 64 << 20  # of missed rows, that a pool brings over at once
_ATTEMPTS = 4  # to find slots for rows that must come in, each time among others


def _most_used(
    column: Column, keys: Array, uses: Array, share: float
) -> tuple[Column, Array, Array]:
    picks = np.argsort(-uses, kind="stable")[: int(share * len(keys))]
    return column, keys[picks], uses[picks]


class GpuTier(GpuCache):
    """Every read of a column that is placed here comes through here."""

    def put(self, values: Values) -> Tensor:
        return self.device.put(values)

    def lookup(self, column: Column, keys: Values, out: "Values | None") -> Fetched:
        given = out if isinstance(out, Tensor) and out.device == self.device.where else None
        with self.turn():
            (rows,), slots, missed = self._fetch(Request(self.device, [column], [keys]), given)
            self.offer(missed)
        return Fetched(rows, slots)

    def lookup_many(self, columns: Sequence[Column], keys: Sequence[Values]) -> list[Tensor]:
        with self.turn():
            rows, _, missed = self._fetch(Request(self.device, columns, keys))
            self.offer(missed)
        return rows

    def gather(self, columns: Sequence[Column], batch: Distinct, flags: int) -> Fetched:
        keys, hold = [batch.keys[span] for span in batch.spans], 1 if flags else None
        with self.turn():
            request = Request(self.device, columns, keys, packed=True)
            out, request.sizes = self.device.floats(len(batch.keys), columns[0].dim), batch.sizes
            _, _, missed = self._fetch(request, out, hold, batch.repeats)
            self.offer(missed, hold)
        sources = np.full(len(out), ABSENT + 1)
        if missed:
            sources[missed.places] = missed.sources()
        return Fetched(out, sources)

    def _fetch(
        self,
        request: Request,
        out: Tensor | None = None,
        hold: int | None = None,
        uses: Array | None = None,
    ) -> tuple[list[Tensor], Tensor, Missed | None]:
        """Each part's rows, and each key's slot, which is ABSENT if it has no row."""
        until = self.arena.until(hold) if hold else -1
        slots, listed = probe(self.arena.index, request.asked, True, until)
        count = self.device.get(request.asked.status)[layout.MISSES]
        missed = self.missed(request.columns, listed, count, uses)
        self.count(request.columns, request.sizes, missed)
        return request.gather(self.sources(missed, slots), slots, out), slots, missed

    def pool(
        self, column: Column, keys: Values, offsets: Values, weights: "Values | None", mean: bool
    ) -> Tensor | None:
        with self.turn():
            request, offsets = Request(self.device, [column], [keys], mean), self.put(offsets)
            asked, weights = request.asked, None if weights is None else self.put(weights)
            slots, listed = probe(self.arena.index, asked, True, -1, offsets, weights)
            count, is_bad = self.device.get(asked.status).tolist()
            if is_bad:
                return None
            out = self.device.floats(len(offsets) - 1, column.dim)
            if count * column.width > _STAGED_BYTES:
                cuts = self.device.get(offsets).astype(np.int64)
                scales = None if weights is None else self.device.get(weights)
                self._sum_in_pieces(column, asked.keys, cuts, scales, out)
                return out.div_(self.put(pieces.mean_divisors(cuts))) if mean else out
            self.count([column], request.sizes, missed := self.missed([column], listed, count))
            rows = self.sources(missed, slots)
            gather.pool(request.shape, rows, (slots, offsets, weights), asked.records, out)
            self.offer(missed)
            return out

    def _sum_in_pieces(
        self, column: Column, keys: Tensor, cuts: Array, scales: Array | None, out: Tensor
    ) -> None:
        """As the host does. Only the last piece's rows come in, so none is a hit by mistake."""
        most, missed = _STAGED_BYTES // max(column.width, 4 * column.dim) + 1, None
        sums, rows = out.zero_(), self.device.floats(1 + most, column.dim)
        picks = self.put(np.arange(1 + most))
        for piece in pieces.pool_pieces(cuts, scales, most):
            *_, missed = self._fetch(Request(self.device, [column], [keys[piece.keys]]), rows[1:])
            rows[0] = sums[piece.bags.start]
            given = self.put(piece.offsets), self.put(piece.weights)
            sums[piece.bags] = bags.pool(rows, picks, *given, False)
        self.offer(missed)

    def lacking(
        self, columns: Sequence[Column], keys: Sequence[Values], hold: int | None
    ) -> Missed | None:
        """Hold the rows that are here for so many steps. Other calls go on while this waits."""
        request = Request(self.device, columns, keys)
        with self.turn():
            until = self.arena.until(hold) if hold else -1
            _, listed = probe(self.arena.index, request.asked, False, until)
        return self.missed(columns, listed, self.device.get(request.asked.status)[layout.MISSES])

    def load(self, wanted: Sequence[tuple[Column, Array, Array]], hold: int | None) -> bool:
        """Offer each column's distinct keys, with their uses, as `offer` does but with no lookup.

        False if some that were to be held found no slot.
        """
        size = sum(len(keys) * layout.padded(column.width) for column, keys, _ in wanted)
        if size > (most := self.arena.usable_bytes):
            wanted = [_most_used(*part, most / size) for part in wanted]
        hold = hold if self.arena.may_hold(size) else None
        columns, keys, uses = zip(*wanted, strict=True)
        until, lacking = self.arena.until(hold) if hold else -1, list[Column]()
        for attempt in range(_ATTEMPTS + 1 if hold else 1):
            request = Request(self.device, columns, keys)
            with self.turn():
                _, listed = probe(self.arena.index, request.asked, False, until)
                count = self.device.get(request.asked.status)[layout.MISSES]
                if not (missed := self.missed(columns, listed, count, np.concatenate(uses))):
                    return True
                missed.read(self.device, self.ram, counts=False)
                if not (lacking := [lot.column for lot in missed.lots if lot.found.any()]):
                    return True
                if attempt < _ATTEMPTS:
                    with self._sparing_memory():
                        missed.send(self.device, None)
                        self.offer(missed, hold)
            left = ((lot.column, lot.keys[lot.found], lot.uses[lot.found]) for lot in missed.lots)
            columns, keys, uses = zip(*left, strict=True)
        for region in filter(None, map(self.arena.region_of.get, lacking if hold else ())):
            region.offered = max(region.offered, region.capacity)  # so that it counts as crowded
        return not hold

    def end_holds(self) -> None:
        """Those that were for one step, when none is coming."""
        with self.turn():
            self.arena.tick += 1

    def prepare_step(self, updates: Sequence[RowUpdate]) -> PreparedStep | None:
        return steps.prepare(self, updates)
