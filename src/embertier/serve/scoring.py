"""Search, and what it has in common with recommendations."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from random import randrange
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from embertier.api.index import Hits, Index
from embertier.api.keys import as_offsets
from embertier.api.values import real_number
from embertier.kernels.layout import Array
from embertier.serve import json_text
from embertier.serve.operation import BATCH_BYTES, KEY_BYTES, Job, Operation, Spec, joined, split
from embertier.serve.refusal import Refusal, TooLarge
from embertier.serve.settings import MAX_REPLY_BYTES
from embertier.serve.tensors import Call, Outputs, Texts, packed
from embertier.serve.turns import Kind
from embertier.store.options import whole_number

MAX_QUERIES = 4096
_SHORT_QUERIES, _SHORT_LETTERS = 32, 16 << 10  # a job with more of either is long
_HIT_BYTES, _USUAL_ID_BYTES, _PIECE_IDS = 12, 64, 1024
_SLICES, _LEAST_SLICE, _SLICE_SECONDS = 64, 8, 0.01
FILTERS = {"WHERE": Spec("BYTES", optional=True), "PARAMS": Spec("BYTES", optional=True)}
HITS = {"KEYS": Spec("INT64", (-1, -1)), "SCORES": Spec("FP32", (-1, -1)), "COUNTS": Spec("INT64")}
HITS |= {"IDS": Spec("BYTES", (-1, -1))}


class Queries(NamedTuple):
    """Each has an entry for each query."""

    asked: Array  # vectors, keys or users
    where: list[str]
    params: list[str]  # as JSON
    exclude: list[Any]


def _each(call: Call, name: str, size: int) -> list[str]:
    texts = call.inputs[name].reshape(-1) if name in call.inputs else [""]
    if len(texts) not in (1, size):
        raise Refusal(f"{name} must have one string, or one for each of {size} queries")
    return list(texts) if len(texts) == size else list(texts) * size


def _params(text: str) -> Any:
    try:
        return json_text.parse(text) if text else None
    except (ValueError, RecursionError):
        raise Refusal(f"PARAMS must be JSON objects, not {text[:60]!r:.60}") from None


def _shared(texts: list[str], values: dict[str, Any]) -> Any:
    """One value for all queries if they have the same, since it is then converted only once."""
    if len(set(texts)) == 1 and isinstance(value := values[texts[0]], str | dict | None):
        return value
    return [values[text] for text in texts]


class Ranking(Operation):
    kind = Kind.SEARCH
    outputs = HITS

    def check_count(self, queries: int, k: int) -> None:
        if k > self.limits.k or queries > MAX_QUERIES:
            raise TooLarge(f"a request may have {MAX_QUERIES} queries, and k up to {self.limits.k}")

    def job(self, call: Call, table: str, asked: Array, exclude: list[Any]) -> Job:
        k, size = whole_number(call.parameters.get("k", 10), "k", 1, 2**62), len(asked)
        self.check_count(size, k)
        recall = real_number(call.parameters.get("recall", 0.95), "recall", 0, 1)
        with_ids = "IDS" in call.outputs if call.outputs else self.store[table].key_type == "str"
        queries = Queries(asked, _each(call, "WHERE", size), _each(call, "PARAMS", size), exclude)
        reply_bytes = size * k * (_HIT_BYTES + with_ids * _USUAL_ID_BYTES)
        scratch_bytes = self.scratch_bytes(table, queries, sum(map(len, exclude)))
        letters = sum(map(len, {*queries.where, *queries.params}))
        work_bytes = reply_bytes + scratch_bytes
        is_long = size > _SHORT_QUERIES or letters > _SHORT_LETTERS or work_bytes > BATCH_BYTES
        group = table, k, recall, with_ids, asked.dtype, asked.shape[1:]
        return Job(call.claim, group, queries, reply_bytes, scratch_bytes, work_bytes, is_long)

    def scratch_bytes(self, table: str, queries: Queries, excluded: int) -> int:
        vector_bytes = 8 * len(queries.asked) * self.store[table].dim
        params_bytes = sum(map(json_text.parsed_bytes, set(queries.params)))
        return vector_bytes + params_bytes + KEY_BYTES * excluded

    @abstractmethod
    def finder(
        self, jobs: Sequence[Job], queries: Queries, index: Index
    ) -> tuple[Callable[..., Hits], dict[str, Array]]:
        """What searches for a slice of the queries, and any other outputs for all of them."""

    def run(self, jobs: Sequence[Job]) -> list[Outputs]:
        group: Any = jobs[0].group
        table, k, recall, with_ids, *_ = group
        parts, *lists = zip(*(job.given for job in jobs), strict=True)
        asked, where, params, _ = queries = Queries(
            joined(parts), *(list(chain(*p)) for p in lists)
        )
        filters = {text: text or None for text in where}
        values = {text: _params(text) for text in set(params)}
        (find, more), found = self.finder(jobs, queries, index := self.store.index(table)), []
        for part in self._slices(len(asked)):
            text, given = _shared(where[part], filters), _shared(params[part], values)
            hits = find(part, k=k, recall=recall, where=text, params=given)
            found.append((hits.keys, hits.scores, hits.counts))
        if len(asked):
            i = randrange(len(asked))
            one = partial(
                find, slice(i, i + 1), k=k, where=filters[where[i]], params=values[params[i]]
            )
            self.served.recall.offer(index, recall, lambda wanted: one(recall=wanted))
        keys, scores, counts = map(joined, zip(*found, strict=True))
        sizes = [len(job.given.asked) for job in jobs]
        replies = split({"KEYS": keys, "SCORES": scores, "COUNTS": counts, **more}, sizes)
        if with_ids:
            ids = self._ids(table, keys[np.arange(k) < counts[:, None]])
            for job, reply in zip(jobs, replies, strict=True):
                reply["IDS"] = _texts(job, np.arange(k) < reply["COUNTS"][:, None], ids)
        return replies

    def _slices(self, size: int) -> Iterator[slice]:
        """Ranks answer one call at a time, so there lookups go between the slices of a search."""
        start, is_alone = 0, self.served.model.ranks is None
        step = MAX_QUERIES + size if is_alone else max(size // _SLICES, _LEAST_SLICE)
        while not start or start < size:
            began = perf_counter()
            yield slice(start, start := start + step)
            step *= 2 if perf_counter() - began < _SLICE_SECONDS else 1

    def _ids(self, table: str, keys: Array) -> Iterator[str]:
        for start in range(0, len(keys), _PIECE_IDS):
            ids = self.store[table].ids(keys[start : start + _PIECE_IDS])
            yield from ("" if text is None else str(text) for text in ids)


def _texts(job: Job, valid: Array, ids: Iterator[str]) -> Texts:
    """The next ids in the valid places. Their size is known only as they come."""
    texts, size_bytes = Texts(valid.shape, []), _HIT_BYTES * valid.size
    for start in range(0, valid.size, _PIECE_IDS):
        places = valid.reshape(-1)[start : start + _PIECE_IDS]
        cells = np.full(len(places), "", object)
        cells[places] = np.array(list(islice(ids, int(places.sum()))), object)
        texts.pieces.append(packed(cells))
        if (size_bytes := size_bytes + len(texts.pieces[-1])) > MAX_REPLY_BYTES:
            raise TooLarge(
                f"with its IDS the reply would have over {MAX_REPLY_BYTES} bytes, which is the "
                "most; ask for fewer hits, or only for KEYS"
            )
        job.grow(reply_bytes=size_bytes)
    return texts


class Search(Ranking):
    parameters = "table", "k", "recall"
    inputs = {  # noqa: RUF012
        "QUERIES": Spec("FP32", (-1, -1), True),
        "KEYS": Spec("INT64 BYTES", optional=True),
        **FILTERS,
        "EXCLUDE": Spec("INT64 BYTES", optional=True),
        "EXCLUDE_OFFSETS": Spec("INT64 INT32", optional=True),
    }

    @property
    def is_offered(self) -> bool:
        return bool(self.served.indexed)

    def prepare(self, call: Call) -> Job:
        if ("QUERIES" in call.inputs) == (is_similar := "KEYS" in call.inputs):
            raise Refusal("give either QUERIES, or KEYS to find similar rows")
        asked = self.flat(call, "KEYS") if is_similar else np.atleast_2d(call.inputs["QUERIES"])
        if asked.ndim > 2 or len(asked) > MAX_QUERIES:
            status = 400 if asked.ndim > 2 else 413
            raise Refusal(f"give up to {MAX_QUERIES} queries, as [queries, dim]", status)
        keys = self.flat(call, "EXCLUDE") if "EXCLUDE" in call.inputs else np.empty(0, np.int64)
        exclude = [keys] * len(asked)
        if "EXCLUDE_OFFSETS" in call.inputs:
            offsets = as_offsets(self.flat(call, "EXCLUDE_OFFSETS"), len(keys))
            if len(offsets) != len(asked) + 1:
                raise Refusal("EXCLUDE_OFFSETS needs one entry more than there are queries")
            exclude = np.split(keys, offsets[1:-1])[: len(asked)]
        elif len(keys) * len(asked) > self.limits.keys:
            raise TooLarge(f"all queries together may exclude {self.limits.keys} keys")
        return self.job(call, self.table_in(call, self.served.indexed), asked, exclude)

    def finder(
        self, jobs: Sequence[Job], queries: Queries, index: Index
    ) -> tuple[Callable[..., Hits], dict[str, Array]]:
        asked, exclude = queries.asked, queries.exclude
        find = index.search if asked.ndim == 2 else index.similar
        return lambda part, **options: find(asked[part], exclude=exclude[part], **options), {}
