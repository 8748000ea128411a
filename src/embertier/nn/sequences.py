"""EmbeddingCollection: a row for each key of many features, with or without TorchRec."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from embertier.api.table import Table
from embertier.errors import BadTypeError
from embertier.nn.bags import is_jagged
from embertier.nn.features import Features
from embertier.nn.layers import Embedding


class EmbeddingCollection(torch.nn.Module):
    """`Embedding` for many features, such as a user's histories. Nothing is pooled.

    `features` and the options are as in `EmbeddingBagCollection`. With `need_indices`, the keys
    come back as the `weights` of each `JaggedTensor`, as in TorchRec.

        rows = nn.EmbeddingCollection([items], {"item": ["viewed", "bought"]})(batch)
    """

    def __init__(
        self,
        tables: Sequence[Table],
        features: Mapping[str, Sequence[str]] | None = None,
        *,
        need_indices: bool = False,
        padding_idx: int | str | Mapping[str, int | str] | None = None,
        seed: int | Mapping[str, int] = 0,
        init_range: float | Mapping[str, float] = 0.05,
        min_count: int | Mapping[str, int] = 1,
        expire_after: int | Mapping[str, int] | None = None,
        hash_rows: int | Mapping[str, int] | None = None,
        local: bool = False,
    ) -> None:
        super().__init__()
        self._plan = plan = Features(tables, features)
        words = plan.vocabularies(seed, init_range, min_count, expire_after, hash_rows)
        each = zip(plan.tables, words, plan.each("padding_idx", padding_idx, None), strict=True)
        self.layers = torch.nn.ModuleList(
            Embedding(table, padding_idx=padding, local=local, **vars(options))
            for table, options, padding in each
        )
        self.features, self._need_indices = plan.inputs, need_indices
        self._last_form = "dict"

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        """The dim of the first table."""
        return self._plan.tables[0].dim

    def forward(self, features: Any) -> dict[str, Any]:
        """A `KeyedJaggedTensor` gives `JaggedTensor`s, and a dict of keys gives their rows."""
        if not (jagged := is_jagged(features)) and not isinstance(features, Mapping):
            raise BadTypeError(f"give a dict or a KeyedJaggedTensor, not {type(features).__name__}")
        self._plan.places(list(features.keys()))
        if not torch.compiler.is_compiling():
            self._last_form = "jagged" if jagged else "dict"
        return rows_by_feature(self._plan, self.layers, features, jagged, self._need_indices)


def rows_by_feature(
    plan: Features, layers: Any, features: Any, jagged: bool, need_indices: bool
) -> dict[str, Any]:
    results, entries = {}, features.to_dict() if jagged else features
    for (table, feature), name in zip(plan.outputs, plan.names, strict=True):
        keys = entries[feature].values() if jagged else entries[feature]
        results[name] = rows = layers[table](keys)
        if jagged:
            given = keys if need_indices else None, entries[feature].lengths()
            results[name] = sys.modules["torchrec"].JaggedTensor(rows, *given)
    return results
