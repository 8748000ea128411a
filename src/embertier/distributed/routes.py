"""What one rank asks of each shard for a batch, in tables of one form.

It asks for *items*, and gets a row for each. An item is a distinct id or, where that moves fewer
bytes, the part of a bag that one shard has, which that shard pools.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from embertier.distributed.layout import Layout
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array
from embertier.store.files.manifest import EVERYWHERE
from embertier.train.bags import Bags
from embertier.train.pooling import Group


def spans(starts: Array, sizes: Array) -> Array:
    """range(start, start + size) for each, joined."""
    return np.asarray(np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum()))


class Route:
    """With `learning`, a replicated table's items go to all its holders, and one answers."""

    def __init__(
        self, layout: Layout, group: Group, homes: Array, ids: Array, bounds: Array, learning: bool
    ) -> None:
        self._layout, self.group, self.ids, self.bounds = layout, group, ids, bounds
        self.learning, self.items = learning, Distinct(ids, bounds)
        self.homes, keys = homes, self.items.keys
        if any(words.hash_rows for _, words in group.tables):
            parts = zip(group.tables, self.items.spans, strict=True)
            keys = np.concatenate([words.keys_for(keys[span]) for (_, words), span in parts])
        self._owners = layout.owners(keys, np.repeat(self.homes, np.diff(self.items.bounds)))
        self._pooled: Array | None = None  # for each id, whether its shard pools it
        self._arrange()

    def _arrange(self) -> None:
        layout, size, count = self._layout, len(self._owners), len(self.homes)
        tables = np.repeat(np.arange(count), np.diff(self.items.bounds))
        self.order = answered = np.argsort(self._owners.astype(np.uint16), kind="stable")
        cells = np.bincount(self._owners * count + tables, minlength=layout.size * count)
        self.sent = self.answered = cells.reshape(layout.size, count)  # items, by rank and table
        if self.learning and (replicated := self.homes == EVERYWHERE).any():
            copied, others = np.flatnonzero(replicated[tables]), [*layout.holders]
            others.remove(layout.replica)
            entries = [self._owners * size + np.arange(size), *(r * size + copied for r in others)]
            self.order = np.sort(np.concatenate(entries)) % max(size, 1)
            self.sent = self.sent.copy()
            self.sent[others] += self.answered[layout.replica] * replicated
        self.places = np.empty(size, np.int64)  # of each item among the rows that come back
        self.places[answered] = np.arange(size)

    def pool_at_shards(self, bags: Bags, row_bytes: int) -> Bags | None:
        """Have the shards pool where that is cheaper. Then gives bags of items, to be summed."""
        layout, lengths, inverse = self._layout, np.diff(bags.offsets), self.items.inverse
        if lengths.max(initial=0) < 2 or (bags.weights is not None and bags.weights.requires_grad):
            return None
        tables = np.repeat(np.arange(len(self.homes)), np.diff(self.bounds))
        owners = self._owners[inverse]
        labels = np.repeat(np.arange(len(lengths)), lengths) * layout.size + owners
        away, lasts = owners != layout.rank, Distinct(labels).last
        ids, parts, distinct = (
            np.bincount(tables[picks], away[picks], len(self.homes))
            for picks in (slice(None), lasts, self.items.last)
        )
        pooling = (8 if bags.weights is None else 12) * ids + (4 + row_bytes) * parts
        chosen = (pooling < (8 + row_bytes) * distinct) & (self.homes != EVERYWHERE)
        if not chosen.any():
            return None
        self._pooled = pooled = chosen[tables]
        self.items = items = Distinct(np.where(pooled, labels, inverse), self.bounds)
        self._owners = owners[items.last]
        self._arrange()
        first = np.diff(np.maximum.accumulate(items.inverse), prepend=-1) > 0
        kept, self._members = ~pooled | first, np.flatnonzero(pooled | first)
        self._members = self._members[np.argsort(items.inverse[self._members], kind="stable")]
        weights = np.ones(len(kept), np.float32)
        if bags.weights is not None:
            weights[~pooled] = bags.weights.numpy(force=True)[~pooled]
        if self.group.mean:
            weights /= np.repeat(lengths, lengths)
        offsets = np.append(0, np.cumsum(kept))[bags.offsets]
        scales = torch.from_numpy(weights[kept])
        return replace(bags, ids=items.inverse[kept], offsets=offsets, weights=scales)

    def requests(self, bags: Bags | None) -> list[dict[str, Any]]:
        """For each rank. Those of a batch that is only staged come without its bags."""
        items, ends = self.items, np.cumsum(self.sent.sum(1))
        fields: dict[str, Array] = {}
        picks, uses, cuts, lengths = items.last[self.order], items.repeats[self.order], ends, None
        if self._pooled is not None:
            sizes = np.where(self._pooled[items.last], items.repeats, 1)
            lengths = sizes[self.order]
            picks = self._members[spans((np.cumsum(sizes) - sizes)[self.order], lengths)]
            uses, cuts = np.repeat(uses // lengths, lengths), np.append(0, np.cumsum(lengths))[ends]
            if bags and bags.weights is not None:
                fields["weights"] = np.where(self._pooled, bags.weights.numpy(force=True), 1)[picks]
        fields["ids"] = self.ids[picks]
        if any(words.min_count > 1 for _, words in self.group.tables):
            fields["uses"] = uses.astype(np.int32)
        if bags and bags.texts is not None and self.learning:
            fields["texts"] = bags.texts[picks]
        requests = []
        for rank, (start, stop) in enumerate(pairwise([0, *cuts])):
            request: dict[str, Any] = {name: field[start:stop] for name, field in fields.items()}
            if "texts" in request:
                request["texts"] = request["texts"].tolist()
            request["counts"] = np.array([self.sent[rank], self.answered[rank]], np.int32)
            if lengths is not None:
                first = ends[rank] - self.sent[rank].sum()
                request["lengths"] = lengths[first : ends[rank]].astype(np.int32)
            requests.append(request)
        return requests
