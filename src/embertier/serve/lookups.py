"""Rows for keys: in HPS's layout, and pooled."""

from collections.abc import Sequence

import numpy as np

from embertier.api.keys import as_keys, as_offsets, plain
from embertier.api.table import Table
from embertier.api.values import is_mean
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array
from embertier.serve.operation import BATCH_BYTES, KEY_BYTES, Job, Operation, Spec, joined, split
from embertier.serve.refusal import Refusal
from embertier.serve.served import Served
from embertier.serve.settings import Limits
from embertier.serve.tensors import PIECE_VALUES, Call, Outputs
from embertier.serve.turns import Kind


def int64_keys(keys: Array, key_type: str) -> Array:
    """From INT64 or BYTES."""
    if keys.dtype.kind != "O":
        return plain(keys, np.int64)
    starts = range(0, max(len(keys), 1), PIECE_VALUES)
    return joined([as_keys(keys[start : start + PIECE_VALUES], key_type)[0] for start in starts])


class Lookup(Operation):
    kind = Kind.LOOKUP

    def __init__(self, served: Served, limits: Limits) -> None:
        super().__init__(served, limits)
        self._threshold = served.model.hit_rate_threshold
        self.inputs = {"KEYS": Spec("INT64 BYTES", (1, -1)), "NUMKEYS": Spec("INT32", (1, -1))}
        masks = ["FOUND"] if self._threshold is None else ["FOUND", "SKIPPED"]
        self.outputs = {"OUTPUT0": Spec("FP32"), **dict.fromkeys(masks, Spec("BOOL"))}

    def prepare(self, call: Call) -> Job:
        names, keys, counts = self.served.tables, self.flat(call, "KEYS"), call.inputs["NUMKEYS"]
        if counts.size != len(names):
            listed = ", ".join(names[:40])
            raise Refusal(f"NUMKEYS has {counts.size} entries, for the tables {listed}")
        sizes = counts.ravel().tolist()
        if min(sizes, default=0) < 0 or sum(sizes) != len(keys):
            raise Refusal(
                f"NUMKEYS must be counts that add up to the {len(keys)} KEYS, not {sizes!s:.200}"
            )
        if self._threshold is not None and call.outputs and "SKIPPED" not in call.outputs:
            call.outputs.append("SKIPPED")  # never unsaid
        parts, stop, size_bytes = {}, 0, 0
        for name, size in zip(names, sizes, strict=True):
            if size:
                table, start, stop = self.served.status.table(name), stop, stop + size
                parts[name] = int64_keys(keys[start:stop], table.key_type)
                size_bytes += 4 * size * table.dim
        work_bytes = size_bytes + (scratch_bytes := KEY_BYTES * len(keys))
        is_long = work_bytes > BATCH_BYTES
        return Job(call.claim, None, parts, size_bytes, scratch_bytes, work_bytes, is_long)

    def run(self, jobs: Sequence[Job]) -> list[Outputs]:
        if jobs[0].is_long:
            return [self._in_pieces(job) for job in jobs]
        if len(jobs) == 1 == len(jobs[0].given):  # the usual case, with nothing to share out
            ((name, keys),) = jobs[0].given.items()
            found = self._find(name, keys, self._skipped(name, [keys]))
            return [{**found, "OUTPUT0": found["OUTPUT0"].ravel()}]
        shares = {}
        for name in {name: None for job in jobs for name in job.given}:
            parts = [job.given[name] for job in jobs if name in job.given]
            found = self._find(name, joined(parts), self._skipped(name, parts))
            shares[name] = iter(split(found, list(map(len, parts))))
        replies: list[Outputs] = []
        for job in jobs:
            mine = [next(shares[name]) for name in job.given] or [_NOTHING]
            replies.append({n: joined([one[n].reshape(-1) for one in mine]) for n in self.outputs})
        return replies

    def _in_pieces(self, job: Job) -> Outputs:
        """Between two pieces the cache, and any other ranks, are free for other lookups."""
        dims = {name: self.store[name].dim for name in job.given}
        values = sum(len(keys) * dims[name] for name, keys in job.given.items())
        job.grow(reply_bytes=4 * values)  # a table may have been replaced since
        count = sum(map(len, job.given.values()))
        reply = {name: np.empty(count, bool) for name in self.outputs}
        reply["OUTPUT0"], filled = np.empty(values, np.float32), dict.fromkeys(reply, 0)
        for name, keys in job.given.items():
            skipped = self._skipped(name, [keys])
            step = max(BATCH_BYTES // (4 * dims[name] + KEY_BYTES), 1)
            for start in range(0, len(keys), step):
                piece = slice(start, start + step)
                found = self._find(name, keys[piece], None if skipped is None else skipped[piece])
                for output, part in found.items():
                    reply[output][filled[output] :][: part.size] = part.reshape(-1)
                    filled[output] += part.size
        return dict(reply)

    def _find(self, name: str, keys: Array, skipped: Array | None) -> dict[str, Array]:
        table = self.store[name]
        if skipped is None:
            rows, found = table.find(keys)
            return {"OUTPUT0": rows, "FOUND": found}
        rows = np.full((len(keys), table.dim), table.default, np.float32)
        found = np.zeros_like(skipped)
        rows[~skipped], found[~skipped] = table.find(keys[~skipped])
        if skipped.any() and self.served.status.can_prefetch:
            table.prefetch(keys[skipped])
        return {"OUTPUT0": rows, "FOUND": found, "SKIPPED": skipped}

    def _skipped(self, name: str, parts: list[Array]) -> Array | None:
        """By each request's distinct keys, so that others in its batch make no difference."""
        if self._threshold is None:
            return None
        masks = []
        for distinct in map(Distinct, parts):
            cached = self.served.status.are_cached(name, distinct.keys)
            masks.append(~cached[distinct.inverse] & (cached.mean() >= self._threshold))
        return joined(masks)


_NO_ROWS, _NO_MASK = np.empty(0, np.float32), np.empty(0, bool)
_NOTHING = {"OUTPUT0": _NO_ROWS, "FOUND": _NO_MASK, "SKIPPED": _NO_MASK}


class Pool(Operation):
    kind = Kind.POOL
    parameters = "table", "mode"

    def __init__(self, served: Served, limits: Limits) -> None:
        super().__init__(served, limits)
        self.inputs = {"KEYS": Spec("INT64 BYTES"), "OFFSETS": Spec("INT64 INT32")}
        self.inputs |= {"WEIGHTS": Spec("FP32", optional=True)}
        self.outputs = {"OUTPUT0": Spec("FP32", (-1, -1))}

    def prepare(self, call: Call) -> Job:
        table = self.store[self.table_in(call, self.served.tables)]
        mode = call.parameters.get("mode", "sum")
        keys = int64_keys(self.flat(call, "KEYS"), table.key_type)
        lengths = np.diff(as_offsets(self.flat(call, "OFFSETS"), len(keys)))
        weights = self.flat(call, "WEIGHTS") if "WEIGHTS" in call.inputs else None
        if weights is not None and len(weights) != len(keys):
            raise Refusal(f"WEIGHTS has {len(weights)} values for {len(keys)} keys")
        group = table.name, is_mean(mode), weights is None
        given, row_bytes = (table, mode, keys, lengths, weights), 4 * table.dim
        size_bytes, scratch_bytes = row_bytes * len(lengths), KEY_BYTES * (len(keys) + len(lengths))
        work_bytes = size_bytes + row_bytes * len(keys) + scratch_bytes
        is_long = work_bytes > BATCH_BYTES
        return Job(call.claim, group, given, size_bytes, scratch_bytes, work_bytes, is_long)

    def run(self, jobs: Sequence[Job]) -> list[Outputs]:
        table, mode, *_ = jobs[0].given
        *_, keys, lengths, weights = zip(*(job.given for job in jobs), strict=True)
        offsets = np.append(0, np.cumsum(joined(lengths)))
        given = joined(keys), offsets, mode, None if weights[0] is None else joined(weights)
        if len(jobs) == 1 and jobs[0].is_long and self.served.model.ranks is not None:
            return [{"OUTPUT0": self._in_pieces(jobs[0], table, *given)}]
        return split({"OUTPUT0": table.pool(*given)}, list(map(len, lengths)))

    @staticmethod
    def _in_pieces(
        job: Job, table: Table, keys: Array, offsets: Array, mode: str, weights: Array | None
    ) -> Array:
        """Of whole bags. Ranks answer one call at a time, and hold all the rows that it reads."""
        rows, row_bytes = np.empty((len(offsets) - 1, table.dim), np.float32), 4 * table.dim
        step, first = max(BATCH_BYTES // (row_bytes + KEY_BYTES), 1), 0
        longest = int(np.diff(offsets).max(initial=0))
        job.grow(scratch_bytes=KEY_BYTES * len(keys) + row_bytes * longest)
        while first < len(rows):
            fitting = int(np.searchsorted(offsets, offsets[first] + step, "right")) - 1
            last = min(max(fitting, first + 1), first + step)
            cuts = offsets[first : last + 1]
            part = slice(cuts[0], cuts[-1])
            scales = None if weights is None else weights[part]
            rows[first:last], first = table.pool(keys[part], cuts - cuts[0], mode, scales), last
        return rows
