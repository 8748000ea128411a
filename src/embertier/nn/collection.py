"""EmbeddingBagCollection: many tables and features in one call, with or without TorchRec."""

import importlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from embertier.api.store import Store
from embertier.api.table import Table
from embertier.api.values import is_mean
from embertier.errors import BadTypeError, BadValueError
from embertier.nn import device_bags
from embertier.nn.bags import as_bags, singles
from embertier.nn.device_bags import DeviceBags
from embertier.nn.gradients import link_of
from embertier.nn.layers import Layer, as_vocabulary, check_table
from embertier.nn.pooling import Pooler
from embertier.store.upkeep.warming import Coming
from embertier.train.bags import Bags, join

_COPY_BYTES = 16 << 20
_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


def is_jagged(value: object) -> bool:
    return hasattr(value, "variable_stride_per_key")


def _by_table(names: list[str], what: str, value: Any, default: Any) -> list[Any]:
    """An option is one value for all tables, or a mapping by their names."""
    if not isinstance(value, Mapping):
        return [value] * len(names)
    if unknown := set(value) - set(names):
        raise BadValueError(f"{what} names {sorted(unknown)}, but the tables are {names}")
    return [value.get(name, default) for name in names]


class EmbeddingBagCollection(Layer):
    """Pools many features at once. Tables of one dim, dtype and mode share one fused pass.

    `features` maps a table's name to the features that it serves; by default there is one, of the
    table's own name. `mode` and the options of `Embedding` are one value, or a mapping by table.
    Per-sample weights count only if `is_weighted`.

        ebc = nn.EmbeddingBagCollection([users, items], {"item": ["viewed", "bought"]})
        rows = ebc({"user": user_ids, "viewed": (keys, offsets), "bought": (more, its_offsets)})
    """

    def __init__(
        self,
        tables: Sequence[Table],
        features: Mapping[str, Sequence[str]] | None = None,
        *,
        mode: str | Mapping[str, str] = "sum",
        is_weighted: bool = False,
        seed: int | Mapping[str, int] = 0,
        init_range: float | Mapping[str, float] = 0.05,
        min_count: int | Mapping[str, int] = 1,
        expire_after: int | Mapping[str, int] | None = None,
        hash_rows: int | Mapping[str, int] | None = None,
        local: bool = False,
    ) -> None:
        tables = list(tables)
        for table in tables:
            check_table(table)
        names = [table.name for table in tables]
        if not names or len(set(names)) < len(names):
            raise BadValueError(f"a collection needs tables of different names, not {names}")
        each = partial(_by_table, names)
        vocabularies = map(
            as_vocabulary,
            each("seed", seed, 0),
            each("init_range", init_range, 0.05),
            each("min_count", min_count, 1),
            each("expire_after", expire_after, None),
            each("hash_rows", hash_rows, None),
        )
        super().__init__(list(zip(tables, vocabularies, strict=True)), local)
        self._tables, self._is_weighted = tables, is_weighted
        self._means = list(map(is_mean, each("mode", mode, "sum")))
        served = zip(names, each("features", features or {}, None), strict=True)
        self._served = [[f] if isinstance(f, str) else list(f or [name]) for name, f in served]
        # An output is a feature pooled by a table. They go by table, then by feature.
        self._outputs = [(i, name) for i, served in enumerate(self._served) for name in served]
        if len(set(self._outputs)) < len(self._outputs):
            raise BadValueError("a table lists one feature twice")
        uses = Counter(name for _, name in self._outputs)
        self.features = list(uses)
        self._names = [f if uses[f] == 1 else f"{f}@{names[i]}" for i, f in self._outputs]
        self._dims = [tables[i].dim for i, _ in self._outputs]
        self._key_types = {name: tables[i].key_type for i, name in self._outputs}
        self._given_by: list[list[int]] = []  # for each pooler, its outputs
        for places in self._alike():
            handles = [self._handles[i] for i in places]
            sizes = [len(self._served[i]) for i in places]
            self._poolers.append(Pooler(handles, sizes, self._means[places[0]]))
            self._given_by.append([n for n, (i, _) in enumerate(self._outputs) if i in places])
        self._serve(list(map(len, self._served)), self._means)

    def _alike(self) -> list[list[int]]:
        """The places of the tables that can share a fused pass."""
        alike = defaultdict(list)
        for i, table in enumerate(self._tables):
            on_gpu = table._backend.status.options.placement(table.name).gpu
            kind = table._backend, table.dim, table.dtype, table.default, on_gpu, self._means[i]
            alike[kind].append(i)
        return list(alike.values())

    @classmethod
    def from_torchrec(cls, ebc: Any, store: Store, **options: Any) -> Self:
        """The equal of a TorchRec collection, with its weights copied into tables of `store`.

        Weights on the meta device are not copied: rows then come on first sight. `options` are the
        constructor's.
        """
        if not hasattr(ebc, "embedding_bags"):
            raise BadTypeError(f"expected an unsharded EmbeddingBagCollection, not {type(ebc)}")
        configs = ebc.embedding_bag_configs()
        tables = [
            store.create_table(
                c.name, c.embedding_dim, _DTYPES.get(c.data_type.name, "float32"), exist_ok=True
            )
            for c in configs
        ]
        copied = {
            "mode": {c.name: c.pooling.name.lower() for c in configs},
            "is_weighted": ebc.is_weighted(),
            "init_range": {c.name: c.get_weight_init_max() for c in configs},
        }
        collection = cls(tables, {c.name: c.feature_names for c in configs}, **copied | options)
        for table in tables:
            weight, step = ebc.embedding_bags[table.name].weight, _COPY_BYTES // (4 * table.dim)
            for start in range(0, 0 if weight.is_meta else len(weight), step):
                rows = weight[start : start + step]
                table.upsert(np.arange(start, start + len(rows)), rows)
        return collection

    def embedding_bag_configs(self) -> list[Any]:
        """TorchRec's description of the tables, for its models. Only this needs it installed."""
        torchrec = importlib.import_module("torchrec")
        return [
            torchrec.EmbeddingBagConfig(
                num_embeddings=max(len(table), 1),
                embedding_dim=table.dim,
                name=table.name,
                feature_names=list(features),
                pooling=torchrec.PoolingType.MEAN if mean else torchrec.PoolingType.SUM,
            )
            for table, features, mean in zip(self._tables, self._served, self._means, strict=True)
        ]

    def is_weighted(self) -> bool:
        return self._is_weighted

    def collision_rate(self) -> dict[str, float]:
        """`Embedding.collision_rate` for each table that has `hash_rows`."""
        hashed = [link.table for link in map(link_of, self._handles) if link.vocabulary.hash_rows]
        return {t.name: t._backend.training.hashing(t.name).collision_rate for t in hashed}

    def extra_repr(self) -> str:
        return "\n".join(map(repr, self._tables))

    @torch.compiler.disable
    def forward(self, features: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """Pool a batch, which comes in one of three forms.

        - A `KeyedJaggedTensor` gives a `KeyedTensor`.
        - A dict gives a dict of [batch, dim]. A feature is keys [batch] or [batch, length], or a
          tuple of `EmbeddingBag`'s arguments.
        - `EmbeddingBag`'s arguments, with the bags of one feature after those of another in the
          order of `self.features`, give [batch, the sum of the dims].
        """
        if is_jagged(features):
            self._report(self._jagged_ids, features)
            *given, names = self._from_jagged(features)
            pooled = self._pooled(self._from_flat(*given, names), names)
            return importlib.import_module("torchrec").KeyedTensor(self._names, self._dims, pooled)
        if isinstance(features, Mapping):
            self._find(list(features))
            pooled = self._pooled(self._from_entries(features), self.features)
            return dict(zip(self._names, pooled.split(self._dims, 1), strict=True))
        self._report(self._flat_ids, features, offsets)
        given = [features, offsets, self._allowed(per_sample_weights)]
        return self._pooled(self._from_flat(*given, self.features), self.features)

    def _find(self, given: list[str]) -> list[int]:
        """For each output, the place of its feature among the given ones."""
        places = {name: i for i, name in enumerate(given)}
        try:
            return [places[name] for _, name in self._outputs]
        except KeyError as error:
            raise BadValueError(f"the batch lacks the feature {error}; it has {given}") from None

    def _from_jagged(self, jagged: Any) -> tuple[Any, Any, Any, list[str]]:
        """Keys, offsets, weights, and the names of the features."""
        if jagged.variable_stride_per_key():
            raise BadValueError("all features need one batch size; this has a stride for each key")
        weights = jagged.weights_or_none() if self._is_weighted else None
        return jagged.values(), jagged.offsets(), weights, jagged.keys()

    def _from_flat(self, *given: Any) -> Bags | DeviceBags:
        """From what `_from_jagged` gives."""
        keys, offsets, weights, names = given
        count = max(len(names), 1)
        staying = self._staying(keys, offsets, weights, count)
        return staying or as_bags(keys, offsets, weights, "int", count)

    def _from_entries(self, entries: Mapping[str, Any]) -> Bags | DeviceBags:
        features, staying = {}, []
        for name in self.features:
            given = entry if isinstance(entry := entries[name], tuple) else (entry,)
            features[name] = keys, offsets, weights = (*given, None, None)[:3]
            self._report(partial(self._entry_ids, name), keys)
            if self._on_device and torch.is_tensor(keys):
                is_single = keys.ndim == 1 and offsets is None and weights is None
                keys = keys[:, None] if is_single else keys
                staying.append(self._staying(keys, offsets, self._allowed(weights), 1))
        if len(stayed := list(filter(None, staying))) == len(features) and (
            joined := device_bags.joined(stayed)
        ):
            return joined
        return join([self._from_entry(name, *given) for name, given in features.items()])

    def _from_entry(self, name: str, keys: Any, offsets: Any, weights: Any) -> Bags:
        if offsets is None and weights is None:
            bags, shape = singles(keys, self._key_types[name])
            if len(shape) == 1:
                return bags
        return as_bags(keys, offsets, self._allowed(weights), self._key_types[name])

    def _allowed(self, weights: Any) -> Any:
        if weights is not None and not self._is_weighted:
            raise BadValueError("per-sample weights need a collection with is_weighted=True")
        return weights

    def _pooled(self, bags: Any, given: list[str]) -> torch.Tensor:
        places, parts = self._find(given), dict[int, torch.Tensor]()
        if (
            self._on_device
            and (whole := self._pool_on_device(bags, len(given), places)) is not None
        ):
            return whole
        inputs = [bags.features([places[i] for i in outputs]) for outputs in self._given_by]
        results = self._pool(list(zip(self._poolers, inputs, strict=True)))
        if len(results) == 1:
            return results[0].flatten(1)
        for outputs, pooled in zip(self._given_by, results, strict=True):
            parts.update(zip(outputs, pooled.unbind(1), strict=True))
        return torch.cat([parts[i] for i in range(len(parts))], 1)

    def _ids(self, keys: Any, offsets: Any, given: list[str]) -> list[tuple[int, Coming]]:
        parts: Sequence[Coming]
        if all(device_bags.can_stay(link_of(handle), keys) for handle in self._handles):
            parts = device_bags.coming_features(keys, offsets, len(given))
        else:
            bags = as_bags(keys, offsets, None, "int", max(len(given), 1))
            parts = np.split(bags.ids, bags.offsets[np.arange(1, len(given)) * bags.size])
        places = zip(self._outputs, self._find(given), strict=True)
        return [(i, parts[place]) for (i, _), place in places]

    def _jagged_ids(self, jagged: Any) -> list[tuple[int, Coming]]:
        keys, offsets, _, names = self._from_jagged(jagged)
        return self._ids(keys, offsets, names)

    def _flat_ids(self, keys: Any, offsets: Any) -> list[tuple[int, Coming]]:
        return self._ids(keys, offsets, self.features)

    def _entry_ids(self, name: str, keys: Any) -> list[tuple[int, Coming]]:
        tables = (i for i, feature in self._outputs if feature == name)
        return [(i, device_bags.coming(link_of(self._handles[i]), keys)) for i in tables]
