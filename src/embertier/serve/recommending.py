"""Recommendations from a trained two-tower model."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from embertier.api.index import Hits, Index
from embertier.api.keys import as_offsets
from embertier.kernels.layout import Array
from embertier.recommender.histories import Histories, cuts_for
from embertier.recommender.stored import ITEMS
from embertier.serve.lookups import int64_keys
from embertier.serve.operation import Job, Spec
from embertier.serve.refusal import Refusal
from embertier.serve.scoring import FILTERS, HITS, Queries, Ranking
from embertier.serve.tensors import Call

_SWITCHES = "include_seen", "or_popular"


class Recommend(Ranking):
    """A job's `exclude` has the keys of each history that came with the request."""

    parameters = "k", "recall", *_SWITCHES
    inputs = {  # noqa: RUF012
        "USERS": Spec("INT64 BYTES", optional=True),
        "HISTORY": Spec("INT64 BYTES", optional=True),
        "HISTORY_OFFSETS": Spec("INT64 INT32", optional=True),
        **FILTERS,
    }
    outputs = HITS | {"POPULAR": Spec("BOOL")}

    @property
    def is_offered(self) -> bool:
        return self.served.trained.recommender is not None

    def prepare(self, call: Call) -> Job:
        has_users, has_history = "USERS" in call.inputs, "HISTORY" in call.inputs
        if not has_history and (not has_users or "HISTORY_OFFSETS" in call.inputs):
            raise Refusal("give USERS, or HISTORY with any HISTORY_OFFSETS, or both")
        switches = [call.parameters.get(name, False) for name in _SWITCHES]
        if not all(isinstance(value, bool) for value in switches):
            raise Refusal(f"{' and '.join(_SWITCHES)} must be true or false")
        histories = self._histories(call) if has_history else []
        users = self.flat(call, "USERS") if has_users else np.zeros(len(histories), np.int64)
        if has_history and len(histories) != len(users):
            raise Refusal("HISTORY_OFFSETS needs one entry more than there are USERS")
        job = self.job(call, ITEMS, users, histories)
        job.group = *job.group, has_users, has_history, *switches  # type: ignore[misc]
        return job

    def _histories(self, call: Call) -> list[Array]:
        keys = int64_keys(self.flat(call, "HISTORY"), self.store[ITEMS].key_type)
        if "HISTORY_OFFSETS" not in call.inputs:
            return [keys]
        offsets = as_offsets(self.flat(call, "HISTORY_OFFSETS"), len(keys))
        self.check_count(len(offsets) - 1, 1)
        return Histories.plain(keys, offsets).lists()

    def finder(
        self, jobs: Sequence[Job], queries: Queries, index: Index
    ) -> tuple[Callable[..., Hits], dict[str, Array]]:
        if not (model := self.served.trained.recommender):
            raise Refusal("the store has no retrieval model now", 404)
        group: Any = jobs[0].group
        (*_, has_users, has_history, include_seen, or_popular), given = group, None
        if has_history:
            keys = np.concatenate([np.empty(0, np.int64), *queries.exclude])
            given = Histories.plain(
                keys, cuts_for(np.fromiter(map(len, queries.exclude), np.int64))
            )
        users, cure = queries.asked if has_users else None, "set the parameter or_popular"
        vectors, past, are_strangers = model.askers(users, given, or_popular, cure)
        lengths, row_bytes = iter(past.lengths.tolist()), 8 * index.table.dim * include_seen
        for job in jobs:
            seen = sum(islice(lengths, len(job.given.asked)))
            job.grow(scratch_bytes=self.scratch_bytes(ITEMS, job.given, seen) + seen * row_bytes)

        def find(part: slice, **options: Any) -> Hits:
            asked = vectors[part], past.of(part)
            return model.tower.search(index, *asked, include_seen=include_seen, **options)

        return find, {"POPULAR": are_strangers}
