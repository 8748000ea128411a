"""How a table takes part in `model.parameters()`, with no copy of its rows.

Each table of a layer has an empty parameter, its *handle*. Code that is written for parameters that
hold their weights would do nothing to it, and say nothing. So a handle warns, and names the cure.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import _foreach_supported_types as _optimized_together

from embertier.api.table import Table
from embertier.train.vocabulary import Vocabulary

TO_SET = "give the layer init_range=, or write rows with table.upsert()"
TO_DECAY = "give its optimizer weight_decay=, or put the penalty on the rows that the layer returns"
TO_COPY = "for a copy or an average, upsert() the rows of table.scan() into another table"
_CURES = dict.fromkeys(["normal_", "uniform_", "fill_", "zero_", "erfinv_"], TO_SET)
_CURES |= dict.fromkeys(["pow", "__pow__", "square", "norm", "abs", "__mul__"], TO_DECAY)
_CURES |= dict.fromkeys(["copy_", "lerp_", "mul_", "add_", "__imul__", "__iadd__"], TO_COPY)
# The usual loops pass over a parameter of one axis, as they take it for a bias.
_TO_CHOOSE = f"to set them, {TO_SET}; to decay them, give its optimizer weight_decay="


@dataclass
class Link:
    """What a handle stands for."""

    table: Table
    vocabulary: Vocabulary
    owner: object = None  # stands for the last optimizer that took it
    # That one gathers the gradients of a table's layers in one handle, for the norm of their sum.
    gathered_in: torch.nn.Parameter | None = None
    awaits_step: bool = False
    kept: torch.Tensor | None = None  # the handle's gradient, where DDP might replace it


def _warn(table: str, act: str, cure: str, *_: object) -> None:
    warnings.warn(
        f"{act} does not reach the rows of table {table!r}, which are in the store and not in its "
        f"parameter; {cure}",
        stacklevel=3,
    )


def _is_machinery() -> bool:
    """Whether an optimizer's step is under way, or PyTorch is moving or tracing the module."""
    frame: Any = sys._getframe(2)
    module = frame.f_globals.get("__name__", "")
    if module.startswith("torch.") and not module.startswith(("torch.nn.init", "torch._tensor")):
        return not module.startswith("torch.optim.swa_utils")
    while frame and frame.f_globals.get("__name__") != "torch.optim.optimizer":
        frame = frame.f_back
    return frame is not None


class _Wary:
    """The methods of a handle, and of its `data`."""

    table_name = ""


def _wary(name: str, cure: str, act: str = "") -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.table_name and not _is_machinery():
            _warn(self.table_name, act or f"{name.strip('_')}()", cure)
        return getattr(torch.Tensor, name)(self, *args, **kwargs)

    return method


for _name, _cure in _CURES.items():
    setattr(_Wary, _name, _wary(_name, _cure))
_axes = _wary("dim", _TO_CHOOSE, "a choice of parameters by their dim()")
_Wary.dim, _Wary.ndim = _axes, property(_axes)  # type: ignore[attr-defined]


class _Data(_Wary, torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class Handle(_Wary, torch.nn.Parameter):
    @property
    def data(self) -> torch.Tensor:
        data = torch.Tensor._make_subclass(_Data, self.detach())
        data.table_name = self.table_name
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if self.table_name and not _is_machinery():
            _warn(self.table_name, "setting `data`", TO_COPY)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Outside its layer, as in an exported program, it is only an empty parameter."""
        return torch.nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


# Or a dense optimizer that is given a handle would update its other parameters one by one.
_optimized_together.append(Handle)


def make_handle(table: Table, vocabulary: Vocabulary) -> torch.nn.Parameter:
    handle = Handle(torch.empty(0))
    vars(handle).update(embertier=Link(table, vocabulary), table_name=table.name)
    handle.register_hook(partial(_of_loss, table.name))  # type: ignore[no-untyped-call]
    return handle


def _of_loss(table: str, gradient: torch.Tensor | None) -> None:
    """Our own passes give a handle no gradient through autograd."""
    if gradient is not None:
        _warn(table, "a term of the loss", TO_DECAY)


def is_handle(parameter: object) -> bool:
    return isinstance(getattr(parameter, "embertier", None), Link)


def link_of(handle: torch.Tensor) -> Link:
    link: Link = vars(handle)["embertier"]
    return link
