"""Where in a batch a layer's input came from, found by comparing their values."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from embertier.api.keys import is_tensor
from embertier.kernels.layout import Array
from embertier.nn.bags import is_jagged

Source = Callable[[Any], Any]  # takes a batch
_DEPTH = 4


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return getattr(value, "__dict__", {})


def _is_leaf(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and all(isinstance(v, int | str) for v in value)
    return is_list or is_jagged(value) or hasattr(value, "__array__")


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if _is_leaf(value):
        yield path, value
    elif len(path) < _DEPTH:
        for name, part in _parts(value).items():
            yield from _leaves(part, (*path, name))


def _array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.long() if value.is_floating_point() else value
    return np.asarray(value)


def _cuts(leaf: Array, size: int) -> Iterator[Callable[[Any], Any]]:
    """The usual ways to take `size` keys from an array."""
    if leaf.size == size:
        yield lambda array: array
        yield lambda array: array.permute(*range(array.ndim)[::-1]) if is_tensor(array) else array.T
    elif leaf.ndim > 1 and leaf.size:
        width, spare = divmod(size, leaf[:, 0].size)
        for start in range(0 if spare else leaf.shape[1] - width + 1):
            yield itemgetter((slice(None), slice(start, start + width)))
        for row in range(len(leaf) if leaf[0].size == size else 0):
            yield itemgetter(row)


def _follow(path: tuple[Any, ...], batch: Any) -> Any:
    for name in path:
        batch = _parts(batch)[name]
    return batch


def _feature(path: tuple[Any, ...], name: str, batch: Any) -> Any:
    return _follow(path, batch)[name].values()


def source_of(value: Any, batch: Any) -> Source | None:
    """How to get the like of `value` from other batches, if it is a part of this one."""
    if value is None:
        return lambda _: None
    wanted = _array(value.values() if is_jagged(value) else value)
    for path, leaf in _leaves(batch):
        if is_jagged(leaf) or is_jagged(value):
            are_both = is_jagged(leaf) and is_jagged(value)
            if are_both and np.array_equal(_array(leaf.values()), wanted):
                return partial(_follow, path)
            for name in leaf.keys() if is_jagged(leaf) and not are_both else ():
                if np.array_equal(_array(leaf[name].values()), wanted):
                    return partial(_feature, path, name)
            continue
        array = _array(leaf)
        for cut in _cuts(array, wanted.size):
            if np.array_equal(cut(array).reshape(-1), wanted.reshape(-1)):
                return partial(_take, path, cut, wanted.ndim)
    return None


def _take(path: tuple[Any, ...], cut: Callable[[Any], Any], ndim: int, batch: Any) -> Any:
    """Keys [bags, length] may come as bags of one, since only their order matters."""
    leaf = _follow(path, batch)
    stays = isinstance(leaf, torch.Tensor) and leaf.is_cuda and not leaf.is_floating_point()
    keys = cut(leaf if stays else _array(leaf))
    return keys if stays and keys.ndim == ndim == 2 else keys.reshape((-1, 1) if ndim == 2 else -1)
