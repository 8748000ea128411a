"""Dense weights and optimizers in the same commit as the rows. Nothing is pickled."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.nn import Module, parameter

from embertier.api.store import Store
from embertier.errors import BadTypeError, BadValueError, NotFoundError, StateError, check_format
from embertier.formats.names import CHECKPOINT, WEIGHTS
from embertier.nn.layers import STATE_KEY, Layer
from embertier.store.files.manifest import Version

FORMAT = 1
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "counter": Counter}


def _pack(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """JSON in which every container names its type. Tensors go into `tensors`."""
    if isinstance(value, torch.Tensor):
        while name in tensors:
            name += "'"
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, Mapping):
        items = [
            [_pack(k, name, tensors), _pack(v, f"{name}.{k}", tensors)] for k, v in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        parts = [_pack(part, f"{name}.{i}", tensors) for i, part in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": parts}
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float | str | None):
        raise BadTypeError(f"{name} is a {type(value).__name__}, which only a pickle could hold")
    return value


def _unpack(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind in ("list", "tuple"):
        return _CONTAINERS[kind](_unpack(part, tensors) for part in content)
    return _CONTAINERS[kind]({_unpack(k, tensors): _unpack(v, tensors) for k, v in content})


def _plain(model: Module) -> Module:
    if not isinstance(model, Module):
        raise BadTypeError(f"the model must be a torch module, not {type(model).__name__}")
    return getattr(model, "_orig_mod", model)  # so that it loads with or without torch.compile


def _kind(other: Any) -> str:
    """All that must match for its state to load: its class, and the sizes of its groups."""
    name = f"{type(other).__module__.partition('.')[0]}.{type(other).__name__}"
    if not isinstance(other, torch.optim.Optimizer):
        return name
    sizes = [str(len(group["params"])) for group in other.param_groups]
    return f"{name}({', '.join(list(map(_kind, getattr(other, 'optimizers', ()))) or sizes)})"


def _state_of(other: Any) -> Any:
    if isinstance(other, torch.Generator):
        return other.get_state()
    if not hasattr(other, "state_dict"):
        raise BadTypeError(f"{other!r:.60} has no state_dict(); give a tag as tag=")
    return other.state_dict()


def _files(weights: Mapping[str, Any], optimizers: Sequence[Any]) -> dict[str, bytes]:
    tensors: dict[str, torch.Tensor] = {}
    tree = {
        "format": FORMAT,
        "model": _pack(weights, "model", tensors),
        "kinds": list(map(_kind, optimizers)),
        "others": _pack(list(map(_state_of, optimizers)), "others", tensors),
    }
    return {CHECKPOINT: json.dumps(tree).encode(), WEIGHTS: safetensors.torch.save(tensors)}


def save(
    store: Store,
    model: Module,
    *optimizers: Any,
    tag: str | None = None,
    meta: Mapping[str, Any] | None = None,
) -> int:
    """Commit the rows, the dense weights and the optimizers together, and return the version.

    `optimizers` may also be schedulers, `torch.Generator`s, or anything else with a `state_dict`.
    `meta`, such as the position in the data, becomes `store.meta`.

        nn.save(store, model, sparse, dense, meta={"step": step}, tag="best")
    """
    with store._backend.writing():
        return store.commit(meta, files=_files(_plain(model).state_dict(), optimizers), tag=tag)


def load(
    store: Store, model: Module, *optimizers: Any, tag: str | None = None, strict: bool = True
) -> dict[str, Any]:
    """Bring back what `save` committed last, or under a tag, and return its `meta`.

    Writes that are not committed are dropped. Give the optimizers in the order that they were
    saved in; those at the end may be left out. Without `strict`, the dense weights are loaded even
    if the rows were changed and committed after them.
    """
    status, model = store._backend.status, _plain(model)
    with status.unchanging:
        status.check_open()
        version = status.version if tag is None else status.tagged(tag)
        weights, kinds, states = _read(store, version)
    if kinds[: len(optimizers)] != (given := list(map(_kind, optimizers))):
        saved = kinds or "no optimizer, as after `compress`"
        raise BadValueError(f"the checkpoint has the state of {saved}, and not of {given}")
    _check_shapes(weights, model.state_dict())
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Layer):
            key = f"{name}.{STATE_KEY}".lstrip(".")
            if strict:
                layer._check_state(weights[key], {store._backend: version})
            del weights[key]
    moves = version.number != store.version
    if moves and not status.is_writable:
        raise StateError(f"a reader cannot move to the tag {tag!r}; open the store with at={tag!r}")
    store.rollback()
    if tag is not None and moves:
        store.restore(tag)
    model.load_state_dict(weights, strict=False)
    for other, state in zip(optimizers, states, strict=False):
        (other.set_state if isinstance(other, torch.Generator) else other.load_state_dict)(state)
    return store.meta


def without_optimizers(store: Store) -> dict[str, bytes]:
    """The files of the last checkpoint, had it been saved with the model alone."""
    return _files(_read(store, store._backend.status.version)[0], ())


def _read(store: Store, version: Version) -> tuple[dict[str, Any], list[str], list[Any]]:
    if CHECKPOINT not in version.files or WEIGHTS not in version.files:
        raise NotFoundError(f"version {version.number} of {store.path} has no model from nn.save")
    read = store._backend.status.read
    text, data = (bytes(read(version.files[name])) for name in (CHECKPOINT, WEIGHTS))
    tree, tensors = json.loads(text), safetensors.torch.load(data)
    check_format("the checkpoint", tree["format"], FORMAT)
    return _unpack(tree["model"], tensors), tree["kinds"], _unpack(tree["others"], tensors)


def _check_shapes(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name in {**saved, **wanted}:
        if name not in saved or name not in wanted:
            lacking = "model" if name in saved else "checkpoint"
            raise BadValueError(f"the checkpoint is of another model: the {lacking} lacks {name}")
        has_shape = torch.is_tensor(wanted[name]) and not parameter.is_lazy(wanted[name])
        if has_shape and saved[name].shape != wanted[name].shape:
            raise BadValueError(
                f"the checkpoint is of another model: its {name} has shape "
                f"{tuple(saved[name].shape)}, not {tuple(wanted[name].shape)}"
            )
