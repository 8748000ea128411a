"""A state as JSON and safetensors, so that nothing is pickled."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from embertier.api.values import check_name
from embertier.errors import BadTypeError, NotFoundError, check_format
from embertier.formats.names import CHECKPOINT, WEIGHTS
from embertier.store.files.manifest import Version

FORMAT = 1
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "counter": Counter}
_PLAIN = "format", "kinds", "steps"  # the fields that are JSON as they are


def _pack(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """JSON in which every container names its type. Tensors go into `tensors`."""
    if isinstance(value, torch.Tensor):
        while name in tensors:
            name += "'"
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.name, value.tolist()]}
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
    if kind == "array":
        return np.array(content[1], content[0])
    if kind in ("list", "tuple"):
        return _CONTAINERS[kind](_unpack(part, tensors) for part in content)
    return _CONTAINERS[kind]({_unpack(k, tensors): _unpack(v, tensors) for k, v in content})


def can_pack(value: Any) -> bool:
    try:
        _pack(value, "", {})
    except BadTypeError:
        return False
    return True


def file_names(name: str | None) -> tuple[str, str]:
    """Of a model's JSON and tensors."""
    if name is None:
        return CHECKPOINT, WEIGHTS
    check_name(name, "model")
    return f"{name}/{CHECKPOINT}", f"{name}/{WEIGHTS}"


def names_in(version: Version) -> list[str | None]:
    found = (file.rpartition("/") for file in version.files)
    return [name or None for name, _, last in found if last == CHECKPOINT]


def packed(name: str | None, fields: Mapping[str, Any]) -> dict[str, bytes]:
    tensors: dict[str, torch.Tensor] = {}
    tree = {key: v if key in _PLAIN else _pack(v, key, tensors) for key, v in fields.items()}
    text = json.dumps({**tree, "format": FORMAT}).encode()
    return dict(zip(file_names(name), (text, safetensors.torch.save(tensors)), strict=True))


def unpacked(status: Any, version: Version, name: str | None) -> dict[str, Any]:
    if not all(file in version.files for file in file_names(name)):
        others = ", ".join(f"name={other!r}" for other in names_in(version))
        raise NotFoundError(
            f"version {version.number} of {status.path} has no model from nn.save"
            + f" with name={name!r}" * (name is not None)
            + f"; it has {others}" * bool(others)
        )
    text, data = (bytes(status.read(version.files[file])) for file in file_names(name))
    tree, tensors = json.loads(text), safetensors.torch.load(data)
    check_format("the checkpoint", tree["format"], FORMAT)
    return {key: v if key in _PLAIN else _unpack(v, tensors) for key, v in tree.items()}
