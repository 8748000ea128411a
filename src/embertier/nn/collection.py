"""EmbeddingBagCollection: many tables and features in one call, with or without TorchRec."""

import importlib
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from embertier.api.store import Store
from embertier.api.table import Table
from embertier.api.values import is_mean
from embertier.errors import BadTypeError, BadValueError
from embertier.nn import device_bags, operators
from embertier.nn.bags import as_bags, is_jagged, singles
from embertier.nn.device_bags import DeviceBags
from embertier.nn.features import Features
from embertier.nn.layers import Layer
from embertier.nn.pooling import Pooler
from embertier.store.upkeep.warming import Coming
from embertier.train.bags import Bags, join

_COPY_BYTES = 16 << 20
_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}
_BY_FEATURE = "by feature"  # the operator's form for a dict. Any other is names, each after a NUL


def init_range_of(config: Any) -> float:
    """Of a table of TorchRec's."""
    least, most = config.get_weight_init_min(), config.get_weight_init_max()
    if least != -most:
        warnings.warn(
            f"new rows of table {config.name!r} will lie between {-most:g} and {most:g}, since "
            f"their range is symmetric; its weight_init_min of {least:g} is not used",
            stacklevel=1,
        )
    return float(most)


def copy_rows(weight: torch.Tensor, table: Table) -> None:
    """Each row's number is its key. The meta device has none to copy."""
    step = _COPY_BYTES // (4 * table.dim)
    for start in range(0, 0 if weight.is_meta else len(weight), step):
        rows = weight.detach()[start : start + step]
        table.upsert(np.arange(start, start + len(rows)), rows)


def options_of(ebc: Any, tables: Sequence[Table]) -> dict[str, Any]:
    """Those that make a collection of these tables like TorchRec's."""
    configs = dict(zip((table.name for table in tables), ebc.embedding_bag_configs(), strict=True))
    return {
        "features": {name: c.feature_names for name, c in configs.items()},
        "mode": {name: c.pooling.name.lower() for name, c in configs.items()},
        "is_weighted": ebc.is_weighted(),
        "init_range": {name: init_range_of(config) for name, config in configs.items()},
    }


def _arguments(entry: Any) -> tuple[Any, ...]:
    """A feature's keys, offsets and weights."""
    return (*(entry if isinstance(entry, tuple) else (entry,)), None, None)[:3]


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
        tables = (plan := Features(tables, features)).tables
        words = plan.vocabularies(seed, init_range, min_count, expire_after, hash_rows)
        super().__init__(list(zip(tables, words, strict=True)), local)
        self._plan, self._tables, self._is_weighted = plan, tables, is_weighted
        self._means = list(map(is_mean, plan.each("mode", mode, "sum")))
        self._outputs, self.features = plan.outputs, plan.inputs
        self._last_form: Any = None  # of a batch; for a dict, which of its entries are tuples
        self._dims = [tables[i].dim for i, _ in self._outputs]
        self._key_types = {name: tables[i].key_type for i, name in self._outputs}
        self._given_by: list[list[int]] = []  # for each pooler, its outputs
        for places in self._alike():
            handles = [self._handles[i] for i in places]
            sizes = [len(plan.served[i]) for i in places]
            self._poolers.append(Pooler(handles, sizes, self._means[places[0]]))
            self._given_by.append([n for n, (i, _) in enumerate(self._outputs) if i in places])
        self._serve(list(map(len, plan.served)), self._means)
        names = [table.name for table in tables]
        self._describe(
            "EmbeddingBagCollection",
            features=dict(zip(names, plan.served, strict=True)),
            mode={n: "mean" for n, mean in zip(names, self._means, strict=True) if mean},
            is_weighted=bool(is_weighted),
            hash_rows={n: w.hash_rows for n, w in zip(names, words, strict=True)},
        )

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
        collection = cls(tables, **options_of(ebc, tables) | options)
        for table in tables:
            copy_rows(ebc.embedding_bags[table.name].weight, table)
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
            for table, features, mean in zip(
                self._tables, self._plan.served, self._means, strict=True
            )
        ]

    def is_weighted(self) -> bool:
        return self._is_weighted

    def collision_rate(self) -> dict[str, float]:
        """`Embedding.collision_rate` for each table that has `hash_rows`."""
        hashed = [link.table for link in self._links if link.vocabulary.hash_rows]
        return {t.name: t._backend.training.hashing(t.name).collision_rate for t in hashed}

    def extra_repr(self) -> str:
        return "\n".join(map(repr, self._tables))

    def forward(self, features: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """Pool a batch, which comes in one of three forms.

        - A `KeyedJaggedTensor` gives a `KeyedTensor`.
        - A dict gives a dict of [batch, dim]. A feature is keys [batch] or [batch, length], or a
          tuple of `EmbeddingBag`'s arguments.
        - `EmbeddingBag`'s arguments, with the bags of one feature after those of another in the
          order of `self.features`, give [batch, the sum of the dims].
        """
        if torch.compiler.is_compiling() and not self.training:
            return self._traced(features, offsets, per_sample_weights)
        return self._eager(features, offsets, per_sample_weights)

    @torch.compiler.disable
    def _eager(self, features: Any, offsets: Any, weights: Any) -> Any:
        if is_jagged(features):
            self._report(self._jagged_ids, features)
            vars(self)["_last_form"], (*given, names) = "jagged", self._from_jagged(features)
            return self._keyed(self._pooled(self._from_flat(*given, names), names))
        if isinstance(features, Mapping):
            self._plan.places(list(features))
            vars(self)["_last_form"] = {f: isinstance(features[f], tuple) for f in self.features}
            return self._named(self._pooled(self._from_entries(features), self.features))
        self._report(self._flat_ids, features, offsets)
        vars(self)["_last_form"] = "rectangle" if offsets is None else "flat"
        given = [features, offsets, self._allowed(weights)]
        return self._pooled(self._from_flat(*given, self.features), self.features)

    def _traced(self, features: Any, offsets: Any, weights: Any) -> Any:
        if is_dict := isinstance(features, Mapping):
            given = [part for name in self.features for part in _arguments(features[name])]
            form, count = _BY_FEATURE, 1
        else:
            flat = features, offsets, weights, self.features
            *given, names = self._from_jagged(features) if is_jagged(features) else flat
            form, count = "".join(["\0" + name for name in names]), len(names)
        if not self._is_operator(*given):
            return self._eager(features, offsets, weights)
        bags = given[0].shape[0] if given[1] is None else given[1].shape[0] - 1
        pooled = self._as_operator(form, given, [bags // count, sum(self._dims)])
        if is_dict:
            return self._named(pooled)
        return self._keyed(pooled) if is_jagged(features) else pooled

    def _run(self, form: str, inputs: Sequence[Any]) -> torch.Tensor:
        if form == _BY_FEATURE:
            entries = {f: tuple(inputs[3 * i : 3 * i + 3]) for i, f in enumerate(self.features)}
            return self._pooled(self._from_entries(entries), self.features)
        (keys, offsets, weights), names = inputs, form.split("\0")[1:]
        self._report(partial(self._ids, given=names), keys, offsets)
        return self._pooled(self._from_flat(keys, offsets, self._allowed(weights), names), names)

    def _named(self, pooled: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(self._plan.names, pooled.split(self._dims, 1), strict=True))

    def _keyed(self, pooled: torch.Tensor) -> Any:
        return sys.modules["torchrec"].KeyedTensor(self._plan.names, self._dims, pooled)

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
            features[name] = keys, offsets, weights = _arguments(entries[name])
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
        places, parts = self._plan.places(given), dict[int, torch.Tensor]()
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
        if all(device_bags.can_stay(link, keys) for link in self._links):
            parts = device_bags.coming_features(keys, offsets, len(given))
        else:
            bags = as_bags(keys, offsets, None, "int", max(len(given), 1))
            parts = np.split(bags.ids, bags.offsets[np.arange(1, len(given)) * bags.size])
        places = zip(self._outputs, self._plan.places(given), strict=True)
        return [(i, parts[place]) for (i, _), place in places]

    def _jagged_ids(self, jagged: Any) -> list[tuple[int, Coming]]:
        keys, offsets, _, names = self._from_jagged(jagged)
        return self._ids(keys, offsets, names)

    def _flat_ids(self, keys: Any, offsets: Any) -> list[tuple[int, Coming]]:
        return self._ids(keys, offsets, self.features)

    def _entry_ids(self, name: str, keys: Any) -> list[tuple[int, Coming]]:
        tables = (i for i, feature in self._outputs if feature == name)
        return [(i, device_bags.coming(self._links[i], keys)) for i in tables]


operators.MAKERS["EmbeddingBagCollection"] = EmbeddingBagCollection
