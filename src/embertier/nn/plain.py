"""A model's copy with its rows in memory, made of PyTorch's own classes.

A layer that no class of PyTorch's equals becomes a `torch.fx.GraphModule`, which holds its code as
text. The modules here are only traced.
"""

import sys
import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn import Module, ModuleList, Parameter

from embertier.api.table import Table
from embertier.errors import BadTypeError, BadValueError
from embertier.kernels.layout import ORDER_A, ORDER_B
from embertier.nn.collection import EmbeddingBagCollection
from embertier.nn.converting import (
    TorchEmbedding,
    TorchEmbeddingBag,
    TorchRecBags,
    TorchRecSequences,
)
from embertier.nn.handles import Link
from embertier.nn.layers import Embedding, EmbeddingBag, Layer
from embertier.nn.retriever import Retriever
from embertier.nn.sequences import EmbeddingCollection, rows_by_feature
from embertier.store.options import default_ram_bytes

_TORCHS = TorchEmbedding, TorchEmbeddingBag
_CONVERTED = *_TORCHS, TorchRecBags, TorchRecSequences


class _Places(Module):
    """From keys to the numbers of their rows. After all those come the default, and zeros."""

    keys: torch.Tensor

    def __init__(self, keys: torch.Tensor, hash_rows: int | None, padding: int | None) -> None:
        super().__init__()
        self.register_buffer("keys", torch.cat([keys, torch.tensor([2**63 - 1])]))
        self.count, self.hash_rows, self.padding = len(keys), hash_rows, padding

    def forward(self, given: Any) -> Any:
        keys = given = given.long().contiguous()
        if self.hash_rows:
            for factor in (ORDER_A - 2**64, ORDER_B - 2**64, 1):
                keys = (keys ^ (keys >> 33 & 2**31 - 1)) * factor
            keys = (keys & 2**63 - 1) % self.hash_rows
        places = torch.searchsorted(self.keys, keys)
        places = torch.where(torch.take(self.keys, places) == keys, places, self.count)
        if self.padding is None:
            return places
        return torch.where(given == self.padding, self.count + 1, places)


class _Rows(Module):
    def __init__(self, places: _Places, rows: Module) -> None:
        super().__init__()
        self.places, self.rows = places, rows

    def forward(self, keys: Any) -> Any:
        return self.rows(self.places(keys))


class _Bags(_Rows):
    def forward(self, keys: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        return self.rows(self.places(keys), offsets, per_sample_weights)


class _TorchRows(_Rows):
    def forward(self, input: Any) -> Any:  # noqa: A002
        return super().forward(input)


class _TorchBags(_Bags):
    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:  # noqa: A002
        return super().forward(input, offsets, per_sample_weights)


class _Collection(Module):
    """A trace has no branches, so it takes a batch in the form that the layer was last given."""

    def __init__(self, layers: list[Module], source: Any) -> None:
        super().__init__()
        self.layers, self.like = ModuleList(layers), vars(source)

    def forward(self, features: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        plan, form, parts = self.like["_plan"], self.like["_last_form"], []
        for table, name in plan.outputs:
            given = self._bags(form, name, features, offsets, per_sample_weights)
            parts.append(self.layers[table](*given[: 2 + self.like["_is_weighted"]]))
        if isinstance(form, dict | None):
            return dict(zip(plan.names, parts, strict=True))
        if form != "jagged":
            return torch.cat(parts, 1)
        dims = self.like["_dims"]
        return sys.modules["torchrec"].KeyedTensor(plan.names, dims, torch.cat(parts, 1))

    def _bags(self, form: Any, name: str, batch: Any, offsets: Any, weights: Any) -> list[Any]:
        if form == "jagged":
            return [(entry := batch[name]).values(), entry.offsets(), entry.weights_or_none()]
        if isinstance(form, dict | None):
            if form and form[name]:
                return [(entry := batch[name] + (None, None))[0], entry[1], entry[2]]
            return [torch.atleast_2d(batch[name].t()).t()]
        place, count = self.like["features"].index(name), len(self.like["features"])
        size = (batch.size(0) if form == "rectangle" else offsets.size(0) - 1) // count
        if form == "rectangle":
            span, cuts = slice(place * size, (place + 1) * size), None
        else:
            cuts = offsets[place * size : (place + 1) * size + 1]
            span, cuts = slice(cuts[0], cuts[-1]), cuts - cuts[0]
        return [batch[span], cuts, *([weights[span]] if self.like["_is_weighted"] else [])]


class _Sequences(_Collection):
    def forward(self, features: Any) -> Any:  # type: ignore[override]
        jagged, indices = self.like["_last_form"] == "jagged", self.like["_need_indices"]
        return rows_by_feature(self.like["_plan"], self.layers, features, jagged, indices)


class _Copier:
    """Layers that share a table share a parameter."""

    def __init__(self) -> None:
        self._keys: Callable[..., Any] = cache(lambda *table: np.sort(Table(*table).keys()))
        self._weights: dict[Any, Parameter] = {}

    def keys(self, table: Table) -> Any:
        return self._keys(table._backend, table.name)

    def is_numbered(self, table: Table, least: int) -> bool:
        """Whether its keys are the numbers of its rows, of which it has at least so many."""
        keys = self.keys(table)
        return bool(len(keys) >= max(least, 1) and (keys[0], keys[-1]) == (0, len(keys) - 1))

    def weight(self, table: Table, handle: torch.Tensor, spare: int) -> Parameter:
        if (name := (table._backend, table.name, spare)) not in self._weights:
            keys = self.keys(table)
            rows = np.zeros((len(keys) + spare, table.dim), np.float32)
            rows[len(keys) : len(keys) + 1] = table.default
            for found, values in table.scan():
                rows[np.searchsorted(keys, found)] = values
            placed = torch.from_numpy(rows).to(handle.device, handle.dtype)
            self._weights[name] = Parameter(placed, handle.requires_grad)
        return self._weights[name]

    def keyed(self, layer: Any, place: int, mode: str | None) -> Module:
        """One of a layer's tables, for any keys. With a `mode` it pools."""
        link, handle, is_torchs = layer._links[place], layer._handles[place], type(layer) in _TORCHS
        keys, padding = torch.from_numpy(self.keys(link.table)), getattr(layer, "_padding", None)
        places = _Places(keys, link.vocabulary.hash_rows, padding).to(handle.device)
        weight = self.weight(link.table, handle, 2)
        if mode is None:
            rows = _holding(weight, torch.nn.Embedding, padding_idx=len(keys) + 1)
            return (_TorchRows if is_torchs else _Rows)(places, rows)
        last = getattr(layer, "include_last_offset", True)
        options = {"mode": mode, "padding_idx": len(keys) + 1, "include_last_offset": last}
        bags = _holding(weight, torch.nn.EmbeddingBag, **options)
        return (_TorchBags if is_torchs else _Bags)(places, bags)

    def as_it_was(self, layer: Any) -> Module | None:
        """A converted layer in its own class again, if all its keys are still numbers of rows."""
        if isinstance(layer, _TORCHS) and self.is_numbered(layer.table, layer.num_embeddings):
            names = ["padding_idx", "sparse"]
            is_bag = isinstance(layer, TorchEmbeddingBag)
            options = {
                n: getattr(layer, n) for n in names + ["mode", "include_last_offset"] * is_bag
            }
            kind = torch.nn.EmbeddingBag if is_bag else torch.nn.Embedding
            return _holding(self.weight(layer.table, layer._handles[0], 0), kind, **options)
        pairs = (
            list(zip(layer._plan.tables, layer._configs, strict=True))
            if hasattr(layer, "_configs")
            else []
        )
        if not pairs or not all(self.is_numbered(t, c.num_embeddings) for t, c in pairs):
            return None
        configs = [replace(c, num_embeddings=len(self.keys(table))) for table, c in pairs]
        torchrec, meta = sys.modules["torchrec"], torch.device("meta")
        if isinstance(layer, TorchRecBags):
            theirs: Module = torchrec.EmbeddingBagCollection(configs, layer.is_weighted(), meta)
        else:
            theirs = torchrec.EmbeddingCollection(configs, meta, layer.need_indices())
        parts = next(theirs.children()).children()
        for part, (table, _), handle in zip(parts, pairs, layer.parameters(), strict=True):
            part.weight, vars(theirs)["_device"] = self.weight(table, handle, 0), handle.device
        return theirs

    def traced(self, layer: Any) -> Module:
        if isinstance(layer, EmbeddingCollection):
            plain: Module = _Sequences([self.keyed(x, 0, None) for x in layer.layers], layer)
        elif isinstance(layer, EmbeddingBagCollection):
            modes = enumerate("mean" if mean else "sum" for mean in layer._means)
            plain = _Collection([self.keyed(layer, *mode) for mode in modes], layer)
        else:
            plain = self.keyed(layer, 0, None if isinstance(layer, Embedding) else layer._mode)
        return torch.fx.symbolic_trace(plain)


def _holding(weight: Parameter, kind: Any, **options: Any) -> Module:
    layer: Module = kind(*weight.shape, device="meta", **options)
    layer.weight = weight
    return layer


def _check_plain(layer: Module) -> None:
    owner = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise BadValueError(f"{layer!r:.200} has hooks; remove them, and add them to the copy")
    if not owner.__module__.startswith("embertier."):
        raise BadValueError(
            f"{owner.__name__} has a forward() of its own; put that in a module around the layer"
        )


def _links(model: Module) -> list[Link]:
    return [link for part in model.modules() if isinstance(part, Layer) for link in part._links]


def to_torch(model: Any) -> Any:
    """A copy of a model with all its rows in memory, which runs without Embertier.

    A layer from `convert` is again of its own class, unless its keys are no longer 0 to n - 1.
    Any other becomes a `torch.fx.GraphModule` that takes tensors of keys, and gives the table's
    default for an unknown one.

        torch.save(nn.to_torch(model), "plain.pt")
    """
    if not isinstance(model, Module):
        raise BadTypeError(f"the model must be a torch module, not {type(model).__name__}")
    if any(isinstance(module, Retriever) for module in model.modules()):
        raise BadValueError("a Retriever needs its index; give to_torch its tower or its reranker")
    links = _links(model)
    tables = {(link.table._backend, link.table.name): link.table for link in links}.values()
    if any(table._backend.is_sharded for table in tables):
        raise BadValueError("to_torch needs a store that is not sharded; open a snapshot of it")
    if (
        size := sum(len(table) * (4 * table.dim + 16) for table in tables)
    ) > 2 * default_ram_bytes():
        raise BadValueError(f"the model's rows take {size:,} bytes, more than all the memory")
    copier, made, changed = _Copier(), dict[int, Any](), list[str]()

    def visit(module: Module) -> None:
        if not isinstance(
            module, Embedding | EmbeddingBag | EmbeddingBagCollection | EmbeddingCollection
        ):
            for child in module.children():
                visit(child)
        elif id(module) not in made:
            _check_plain(module)
            plain = copier.as_it_was(module) or copier.traced(module)
            if isinstance(plain, torch.fx.GraphModule) and type(module) in _CONVERTED:
                changed.extend(link.table.name for link in _links(module))
            made[id(module)] = plain.train(module.training)

    visit(model)
    if changed:
        warnings.warn(
            f"the keys of the tables {changed} are not 0 to n - 1, so their layers become "
            "GraphModules, whose state does not fit the classes that they were converted from",
            stacklevel=2,
        )
    return deepcopy(model, made)
