"""Retrieval as one module: a user tower, a filtered search, and a re-ranker."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from embertier.api.index import Hits, Index, Params, Where
from embertier.api.requests import MAX_HITS
from embertier.api.values import as_floats, real_number
from embertier.errors import BadTypeError, BadValueError
from embertier.store.options import whole_number


def _takes_keys(reranker: Any) -> bool:
    reranker = getattr(reranker, "_orig_mod", reranker)
    try:
        return "keys" in inspect.signature(getattr(reranker, "forward", reranker)).parameters
    except (TypeError, ValueError):  # it is built in
        return False


class Retriever(torch.nn.Module):
    """The best k items of an index for whatever `tower` takes. With no tower it takes queries.

    A `reranker` is called with the queries [batch, dim] and the stored rows of their `candidates`
    [batch, candidates, dim]. It gives a score for each: [batch, candidates], or for several tasks
    [batch, candidates, tasks] or a dict. `weights`, a list or a dict to match, blend the tasks.
    If it has an argument `keys`, that gets the candidates' keys [batch, candidates].

        retriever = nn.Retriever(store.index("item"), tower, reranker=ranker, weights=[1, 0.3])
        hits = retriever(histories, where="in_stock", exclude=histories)
    """

    weights: torch.Tensor

    def __init__(
        self,
        index: Index,
        tower: Callable[..., torch.Tensor] | None = None,
        *,
        k: int = 10,
        recall: float = 0.95,
        reranker: Callable[..., Any] | None = None,
        candidates: int = 1000,
        weights: Sequence[float] | Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(index, Index):
            raise BadTypeError(
                f'a retriever takes an index, as in store.index("item"), not {index!r:.60}'
            )
        if weights is not None and reranker is None:
            raise BadValueError("weights blend the scores of a reranker, and none was given")
        self.index, self.tower, self.reranker = index, tower or torch.nn.Identity(), reranker
        self.k, self.recall = whole_number(k, "k", 1, MAX_HITS), real_number(recall, "recall", 0, 1)
        self.candidates = whole_number(candidates, "candidates", 1, MAX_HITS)
        self._tasks = list(weights) if isinstance(weights, Mapping) else None
        values = list(weights.values()) if isinstance(weights, Mapping) else weights
        values = [1.0] if values is None else values
        self.register_buffer("weights", torch.tensor(as_floats(values, (len(values),), "weights")))

    def forward(
        self,
        *inputs: Any,
        k: int | None = None,
        where: Where = None,
        params: Params = None,
        exclude: Sequence[Any] | None = None,
        **more: Any,
    ) -> Hits:
        """The other arguments go to the tower. A re-ranker's scores keep their gradients."""
        k = self.k if k is None else whole_number(k, "k", 1, MAX_HITS)
        queries = torch.atleast_2d(torch.as_tensor(self.tower(*inputs, **more)))
        options = {"where": where, "params": params, "exclude": exclude}
        hits: Hits
        hits, rows = self._search(queries, max(self.candidates, k) if self.reranker else k, options)
        if self.reranker is None:
            return hits
        valid = torch.arange(rows.shape[1], device=rows.device) < hits.counts[:, None]
        named = {"keys": hits.keys} if _takes_keys(self.reranker) else {}
        scores = self._blended(self.reranker(queries, rows.to(queries.dtype), **named), valid.shape)
        scores = scores.masked_fill(~valid, -torch.inf)
        if scores.isnan().any():
            raise BadValueError("the reranker gave a score that is NaN")
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        hits.keys, hits.scores = hits.keys.gather(1, order[:, :k]), scores[:, :k]
        hits.counts = hits.counts.clamp(max=k)
        return hits

    def get_extra_state(self) -> dict[str, Any]:
        return {"tasks": self._tasks}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._tasks = state["tasks"]  # which the weights go by

    @torch.compiler.disable
    def _search(self, queries: torch.Tensor, k: int, options: dict[str, Any]) -> tuple[Hits, Any]:
        hits = self.index.search(queries, k, self.recall, **options)
        return hits, None if self.reranker is None else self.index.table.lookup(hits.keys)

    def _blended(self, given: Any, shape: torch.Size) -> torch.Tensor:
        if isinstance(given, Mapping):
            tasks = self._tasks or list(given)
            if lacking := [task for task in tasks if task not in given]:
                raise BadValueError(f"the reranker gave {list(given)}, and no task {lacking[0]!r}")
            if len(tasks) != len(self.weights):
                raise BadValueError(f"the reranker gave the tasks {tasks}; give `weights` for them")
            given = torch.stack([given[task].flatten(1) for task in tasks], 2)
        given = given.unsqueeze(2) if given.ndim == 2 else given
        if given.shape != (*shape, len(self.weights)):
            raise BadValueError(
                f"the reranker gave scores of shape {tuple(given.shape)}; expected "
                f"{(*shape, len(self.weights))}, with one of `weights` for each task"
            )
        blended: torch.Tensor = (given.float() * self.weights.to(given.device)).sum(2)
        return blended
