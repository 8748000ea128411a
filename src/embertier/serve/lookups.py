"""Rows for keys: in HPS's layout, and pooled."""

from collections.abc import Sequence

import numpy as np

from embertier.api.keys import as_keys, as_offsets
from embertier.api.values import is_mean
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array
from embertier.serve.operation import Job, Operation, Outputs, Spec, joined, split
from embertier.serve.served import Served
from embertier.serve.settings import Limits
from embertier.serve.tensors import Call, Refusal
from embertier.store import tables


class Lookup(Operation):
    def __init__(self, served: Served, limits: Limits) -> None:
        super().__init__(served, limits)
        self._threshold = served.model.hit_rate_threshold
        self.inputs = {"KEYS": Spec("INT64 BYTES", (1, -1)), "NUMKEYS": Spec("INT32", (1, -1))}
        masks = ["FOUND"] if self._threshold is None else ["FOUND", "SKIPPED"]
        self.outputs = {"OUTPUT0": Spec("FP32"), **dict.fromkeys(masks, Spec("BOOL"))}

    def prepare(self, call: Call) -> Job:
        names, keys, counts = self.served.tables, self.flat(call, "KEYS"), call.inputs["NUMKEYS"]
        if counts.size != len(names):
            raise Refusal(
                f"NUMKEYS has {counts.size} entries, for the tables {', '.join(names[:40])}"
            )
        sizes = counts.reshape(-1).tolist()
        if min(sizes, default=0) < 0 or sum(sizes) != len(keys):
            raise Refusal(
                f"NUMKEYS must be counts that add up to the {len(keys)} KEYS, not {sizes!s:.200}"
            )
        if self._threshold is not None and call.outputs and "SKIPPED" not in call.outputs:
            call.outputs.append("SKIPPED")  # never unsaid
        parts, stop, size_bytes = {}, 0, 0
        for name, size in zip(names, sizes, strict=True):
            if size:
                table, start, stop = self.store._catalog.table(name), stop, stop + size
                parts[name] = as_keys(keys[start:stop], table.key_type)[0]
                size_bytes += 4 * size * table.rows.dim
        return Job(None, size_bytes, parts)

    def run(self, jobs: Sequence[Job]) -> list[Outputs]:
        shares = {}
        for name in {name: None for job in jobs for name in job.given}:
            parts = [job.given[name] for job in jobs if name in job.given]
            shares[name] = iter(split(self._find(name, parts), list(map(len, parts))))
        replies = []
        for job in jobs:
            own = [next(shares[name]) for name in job.given] or [_NOTHING]
            replies.append({n: joined([part[n].reshape(-1) for part in own]) for n in self.outputs})
        return replies

    def _find(self, name: str, parts: list[Array]) -> Outputs:
        table, keys = self.store[name], joined(parts)
        if self._threshold is None:
            return dict(zip(self.outputs, table.find(keys), strict=True))
        skipped = joined([self._skipped(name, own, self._threshold) for own in parts])
        rows = np.full((len(keys), table.dim), table.default, np.float32)
        found = np.zeros_like(skipped)
        rows[~skipped], found[~skipped] = table.find(keys[~skipped])
        if skipped.any() and self.store._engine.warmer.has_room:
            table.prefetch(keys[skipped])
        return {"OUTPUT0": rows, "FOUND": found, "SKIPPED": skipped}

    def _skipped(self, name: str, keys: Array, threshold: float) -> Array:
        """By one request's distinct keys, so that others in its batch make no difference."""
        distinct = Distinct(keys)
        cached = tables.are_cached(self.store._engine, name, distinct.keys)
        skipped: Array = ~cached[distinct.inverse] & (cached.mean() >= threshold)
        return skipped


_NOTHING = {
    "OUTPUT0": np.empty(0, np.float32),
    "FOUND": np.empty(0, bool),
    "SKIPPED": np.empty(0, bool),
}


class Pool(Operation):
    parameters = "table", "mode"

    def __init__(self, served: Served, limits: Limits) -> None:
        super().__init__(served, limits)
        self.inputs = {"KEYS": Spec("INT64 BYTES"), "OFFSETS": Spec("INT64 INT32")}
        self.inputs |= {"WEIGHTS": Spec("FP32", optional=True)}
        self.outputs = {"OUTPUT0": Spec("FP32", (-1, -1))}

    def prepare(self, call: Call) -> Job:
        table = self.store[self.table_in(call, self.served.tables)]
        mode = call.parameters.get("mode", "sum")
        keys = as_keys(self.flat(call, "KEYS"), table.key_type)[0]
        lengths = np.diff(as_offsets(self.flat(call, "OFFSETS"), len(keys)))
        weights = self.flat(call, "WEIGHTS") if "WEIGHTS" in call.inputs else None
        if weights is not None and len(weights) != len(keys):
            raise Refusal(f"WEIGHTS has {len(weights)} values for {len(keys)} keys")
        group = table.name, is_mean(mode), weights is None
        return Job(group, 4 * len(lengths) * table.dim, (table, mode, keys, lengths, weights))

    def run(self, jobs: Sequence[Job]) -> list[Outputs]:
        (table, *_), (mode, *_), keys, lengths, weights = zip(
            *(job.given for job in jobs), strict=True
        )
        offsets = np.append(0, np.cumsum(joined(lengths)))
        rows = table.pool(
            joined(keys), offsets, mode, None if weights[0] is None else joined(weights)
        )
        return split({"OUTPUT0": rows}, list(map(len, lengths)))
