"""Moving the embedding layers of PyTorch and TorchRec into a store."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from embertier.api.store import Store
from embertier.api.table import Table
from embertier.api.values import check_name
from embertier.errors import BadTypeError, BadValueError, NotFoundError
from embertier.nn.collection import EmbeddingBagCollection, copy_rows, init_range_of, options_of
from embertier.nn.layers import Embedding, EmbeddingBag, Layer
from embertier.nn.pairing import Unloaded
from embertier.nn.sequences import EmbeddingCollection

_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_COLLECTIONS = "EmbeddingBagCollection", "EmbeddingCollection"
_TIED = (
    "its weight is shared with a module that is not converted; to move it, drop that module, and "
    "score with the rows that the layer returns"
)


class TorchEmbedding(Embedding):
    """As in PyTorch, the key `padding_idx` has a row, which gets no gradient."""

    def __init__(self, table: Table, like: Any) -> None:
        super().__init__(table)
        self.num_embeddings, self.padding_idx = like.num_embeddings, like.padding_idx
        self.sparse = like.sparse

    def forward(self, input: Any) -> torch.Tensor:  # noqa: A002
        rows = super().forward(input)
        if self.padding_idx is None or not rows.requires_grad:
            return rows
        is_padding = torch.as_tensor(input, device=rows.device) == self.padding_idx
        return torch.where(is_padding[..., None], rows.detach(), rows)


def closed(keys: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor | None:
    """Offsets that end with the number of keys."""
    return offsets if offsets is None else torch.cat([offsets, offsets.new_full([1], keys.numel())])


class TorchEmbeddingBag(EmbeddingBag):
    """Its offsets are as `include_last_offset` says."""

    def __init__(self, table: Table, like: Any) -> None:
        super().__init__(table, like.mode, padding_idx=like.padding_idx)
        self.num_embeddings, self.padding_idx = like.num_embeddings, like.padding_idx
        self.mode, self.include_last_offset = like.mode, like.include_last_offset
        self.sparse = like.sparse

    def forward(
        self,
        input: Any,  # noqa: A002
        offsets: Any = None,
        per_sample_weights: Any = None,
    ) -> torch.Tensor:
        offsets = offsets if self.include_last_offset else closed(input, offsets)
        return super().forward(input, offsets, per_sample_weights)


class TorchRecBags(EmbeddingBagCollection):
    def __init__(self, tables: list[Table], like: Any) -> None:
        super().__init__(tables, **options_of(like, tables))
        self._configs, self._last_form = like.embedding_bag_configs(), "jagged"
        self._plan.name_outputs([config.name for config in self._configs])


class TorchRecSequences(EmbeddingCollection):
    def __init__(self, tables: list[Table], like: Any) -> None:
        configs = dict(zip((table.name for table in tables), like.embedding_configs(), strict=True))
        super().__init__(
            tables,
            {name: config.feature_names for name, config in configs.items()},
            need_indices=like.need_indices(),
            init_range={name: init_range_of(config) for name, config in configs.items()},
        )
        self._configs, self._last_form = like.embedding_configs(), "jagged"
        self._plan.name_outputs([config.name for config in self._configs])

    def embedding_configs(self) -> Any:
        return self._configs


def _replacements() -> dict[type, Any]:
    kinds: dict[type, Any] = {torch.nn.Embedding: TorchEmbedding}
    kinds[torch.nn.EmbeddingBag] = TorchEmbeddingBag
    if torchrec := sys.modules.get("torchrec"):
        kinds[torchrec.EmbeddingBagCollection] = TorchRecBags
        kinds[torchrec.EmbeddingCollection] = TorchRecSequences
    return kinds


def _is_candidate(module: Module) -> bool:
    """Quantised, fused and sharded layers are among them, so that they can be named."""
    kind = type(module)
    is_theirs = kind.__module__.startswith(("torch.", "torchrec.", "fbgemm_gpu."))
    is_like = is_theirs and kind.__name__.endswith(("Embedding", "EmbeddingBag", *_COLLECTIONS))
    wraps = any(_is_candidate(child) for child in module.children())
    return isinstance(module, tuple(_replacements())) or (is_like and not wraps)


def _places(module: Module, path: str) -> Iterator[tuple[str, Module]]:
    """Each place where a candidate is used, and none inside one."""
    if _is_candidate(module):
        yield path, module
        return
    for name, child in vars(module)["_modules"].items():  # `children` leaves out repeats
        if child is not None:
            yield from _places(child, f"{path}.{name}".lstrip("."))


def _parts(layer: Any) -> dict[str, Any]:
    """PyTorch's layers in it, by the names of their tables. A layer that is one has no name."""
    if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return {"": layer}
    return dict(getattr(layer, "embedding_bags", None) or layer.embeddings)


def _obstacle(layer: Any) -> str | None:
    kinds = [kind for kind in _replacements() if isinstance(layer, kind)]
    if not kinds or type(layer).forward is not kinds[0].forward:  # type: ignore[attr-defined]
        return f"it is a {type(layer).__name__} with a forward() of its own"
    parts = _parts(layer).values()
    for module in layer.modules():
        if any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks")):
            return "it has hooks, which you can add after converting"
    if [*map(id, layer.parameters()), *layer.buffers()] != [id(part.weight) for part in parts]:
        return "its parameters are not just one plain weight for each table"
    for part in parts:
        for option, usual in (("max_norm", None), ("scale_grad_by_freq", False)):
            if getattr(part, option) != usual:
                return f"it has {option}"
        if getattr(part, "mode", None) == "max":
            return 'it has mode="max"'
        if part.weight.dtype not in _DTYPES:
            return f"its weight is {part.weight.dtype}"
    return None


def _movable(model: Module, places: list[tuple[str, Module]]) -> tuple[set[Module], list[str]]:
    """The layers to convert, and why each of the others stays."""
    why = {layer: _obstacle(layer) for _, layer in places}
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    while True:  # a layer that stays keeps those that share its weight
        moving = [layer for _, layer in places if not why[layer]]
        staying = uses - Counter(weight for layer in moving for weight in layer.parameters())
        if not (tied := [x for x in moving if any(w in staying for w in x.parameters())]):
            break
        why |= dict.fromkeys(tied, _TIED)
    return set(moving), [f"{path or 'the model'}: {why[x]}" for path, x in places if why[x]]


def _names(places: list[tuple[str, Module]], prefix: str) -> dict[torch.Tensor, str]:
    """Of the table for each weight."""
    names: dict[torch.Tensor, str] = {}
    for path, layer in places:
        for title, part in _parts(layer).items():
            name = prefix + (title or path or "embedding")
            is_taken = name in names.values()
            names.setdefault(part.weight, f"{prefix}{path}.{title}" if is_taken else name)
    return names


def _tables(store: Store, names: dict[torch.Tensor, str]) -> dict[torch.Tensor, Table]:
    """Nothing is written unless all the names will do."""
    status = store._backend.status
    forms = {w: (name, w.shape[1], _DTYPES[w.dtype]) for w, name in names.items()}
    for weight, name in names.items():
        check_name(name, "table")
        if name not in store:
            if not status.is_writable:
                raise NotFoundError(
                    f"{store.path} has no table {name!r}, and a reader cannot make one; it has "
                    f"{list(store)}. Is this the store and the name= that the model trained with?"
                )
        elif name not in status.version.tables:
            raise BadValueError(
                f"table {name!r} was made since the last commit; give this model a name=, or "
                "drop that table first, as store.rollback() does"
            )
        elif (store[name].dim, store[name].key_type) != (weight.shape[1], "int"):
            raise BadValueError(
                f"table {name!r} exists, and does not have integer keys and dim "
                f"{weight.shape[1]}; give this model a name="
            )
    new = [weight for weight, name in names.items() if name not in store]
    try:
        for weight in new:
            copy_rows(weight, store.create_table(*forms[weight]))
    except BaseException:
        for name in {names[weight] for weight in new} & set(store):
            store.drop_table(name)
        raise
    return {weight: store[name] for weight, name in names.items()}


def _converted(layer: Any, tables: dict[torch.Tensor, Table], kept: set[str]) -> Module:
    weights = [part.weight for part in _parts(layer).values()]
    kind = next(ours for theirs, ours in _replacements().items() if isinstance(layer, theirs))
    if "" in _parts(layer):
        result: Module = kind(tables[weights[0]], layer).to(weights[0].dtype)
    else:
        result = kind([tables[weight] for weight in weights], layer)
    for handle, weight in zip(result.parameters(), weights, strict=True):
        handle.requires_grad_(weight.requires_grad)
    padding, table = getattr(layer, "padding_idx", None), tables[weights[0]]
    if padding is not None and weights[0].is_meta and table.name not in kept:
        table.upsert([padding], torch.zeros(1, table.dim))
    unused = [tables[w].name for w in weights if tables[w].name in kept and not w.is_meta]
    if unused:
        next(m for m in result.modules() if isinstance(m, Layer))._pairing = Unloaded(unused[0])
    return result.to("cpu" if weights[0].is_meta else weights[0].device).train(layer.training)


def convert(model: Any, store: Store, *, name: str | None = None) -> Any:
    """Move a model's embedding layers into a store, in place, and return the model.

    These are `torch.nn.Embedding` and `EmbeddingBag`, and TorchRec's two collections. Each gives
    the same outputs as before. A warning names those that cannot move, which stay as they are.

    A table is named after its layer, as "user.id", or as in TorchRec, with `name` and a dot before
    it. One that the last commit has keeps its rows, so that the same code can resume and serve.

        model = nn.convert(Ranker(), store)
    """
    if not isinstance(model, Module) or not isinstance(store, Store):
        kinds = f"{type(model).__name__} and {type(store).__name__}"
        raise BadTypeError(f"convert takes a torch module and a store, not {kinds}")
    places = list(_places(model, ""))
    moving, problems = _movable(model, places)
    places, kept = [(path, layer) for path, layer in places if layer in moving], set(store)
    tables = _tables(store, _names(places, "" if name is None else f"{name}."))
    made = {layer: _converted(layer, tables, kept) for layer in dict.fromkeys(x for _, x in places)}
    for path, layer in places:
        if path:
            model.set_submodule(path, made[layer])
    if problems:
        warnings.warn("\n  ".join(["these layers stay in memory:", *problems]), stacklevel=2)
    elif not places and not any(isinstance(module, Layer) for module in model.modules()):
        warnings.warn("the model has no embedding layer to convert", stacklevel=2)
    return made.get(model, model)
