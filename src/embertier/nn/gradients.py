"""How the gradients of a table's rows take part in clipping and loss scaling.

After a backward pass, the `grad` of a table's handle is a `Gradient`: an empty tensor that carries
the summed gradients of the rows that were used. Norms, scaling and clamping reach those. To
anything else, such as a dense optimizer, it is just empty.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from embertier.errors import BadValueError
from embertier.nn.handles import link_of
from embertier.train.gradients import RowGradients

_READS = {"norm", "linalg_norm", "linalg_vector_norm", "isfinite", "isinf", "isnan"}
_WRITES = {"mul_", "div_", "clamp_", "clamp_min_", "clamp_max_", "clip_", "nan_to_num_"}
_WRITES |= {"__imul__", "__idiv__", "__itruediv__"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_USES = _READS | _WRITES | {_UNSCALE}


class Gradient(torch.Tensor):
    rows: RowGradients | None
    # For a sharded table: from this rank's number about its gradient, those of all its shards.
    across: Callable[[torch.Tensor], torch.Tensor] | None = None
    on_servers = False

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__.removeprefix("_foreach_"), kwargs or {}
        subject = args[0] if args else None
        subjects: Any = subject if isinstance(subject, list | tuple) else [subject]
        with torch._C.DisableTorchFunctionSubclass():
            if name == "detach" or func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
                return subject
            if name == "zero_":
                for gradient in subjects:
                    if isinstance(gradient, Gradient):
                        gradient.rows = None
            elif name in _USES and any(getattr(tensor, "on_servers", False) for tensor in subjects):
                raise BadValueError(
                    "the servers hold the gradients of rows, so these cannot be clipped or "
                    "unscaled; pass only the dense parameters"
                )
            elif name == _UNSCALE:
                return _unscale(func, *args)
            elif name in _READS or name in _WRITES:
                real, is_list = list(map(_values, subjects)), subjects is subject

                def apply(tensors: list[Any]) -> Any:
                    return func(tensors if is_list else tensors[0], *args[1:], **kwargs)

                for i, tensor in enumerate(subjects if name in _READS else ()):
                    if isinstance(tensor, Gradient) and tensor.across:
                        # The norm of norms is the norm.
                        part = apply([real[i]]) if "norm" in name else real[i].abs().max()
                        real[i] = tensor.across(part[0] if isinstance(part, list | tuple) else part)
                if all(a.device == b.device for a, b in zip(real, subjects, strict=True)):
                    result = apply(real)
                else:
                    each = enumerate(zip(real, subjects, strict=True))
                    result = [_apart(func, is_list, i, *pair, args[1:], kwargs) for i, pair in each]
                    result = result if is_list else result[0]
                return result if name in _READS or is_list else subject
            return func(*args, **kwargs)


def _apart(func: Any, is_list: bool, i: int, real: Any, handle: Any, args: Any, kwargs: Any) -> Any:
    """For rows' gradients that are not on their handle's device, where callers expect them."""

    def moved(value: Any) -> Any:
        if is_list and isinstance(value, list | tuple):
            return [moved(value[i])]
        return value.to(real.device) if isinstance(value, torch.Tensor) else value

    named = {name: moved(value) for name, value in kwargs.items()}
    result = func([real] if is_list else real, *map(moved, args), **named)
    result = result[0] if is_list and result else result
    return handle if result is None or result is real else result.to(handle.device)


def _values(tensor: Any) -> Any:
    if not isinstance(tensor, Gradient):
        return tensor
    rows = tensor.rows
    return rows.values.view(-1) if rows and len(rows.keys) else tensor.new_zeros(1)


def _unscale(func: Callable[..., Any], tensors: Any, found: torch.Tensor, factor: Any) -> None:
    """A dense optimizer may hold the handles too, and a gradient must be unscaled only once."""
    func([t for t in tensors if not isinstance(t, Gradient)] or [found.new_zeros(1)], found, factor)
    for tensor in tensors:
        if isinstance(tensor, Gradient) and (rows := tensor.rows):
            if not rows.unscaled:
                rows.values.mul_(factor.to(rows.values.device))
                rows.unscaled = True
            bad = ~rows.values.isfinite().all()
            bad = tensor.across(bad.float()).any() if tensor.across else bad
            found.copy_(found.maximum(bad.to(found.device)))


def rows_of(handle: torch.Tensor) -> RowGradients | None:
    return gradient.rows if isinstance(gradient := handle.grad, Gradient) else None


def target_of(handle: torch.nn.Parameter) -> torch.nn.Parameter:
    """The handle that gets this one's gradients."""
    link = link_of(handle)
    other = link.gathered_in
    shared = other is not None and other.requires_grad and link_of(other).owner is link.owner
    return other if shared and other is not None else handle


def accumulate(handle: torch.nn.Parameter, rows: RowGradients) -> None:
    link = link_of(handle)
    if link.awaits_step and not link.owner and not rows_of(handle):
        warnings.warn(
            f"no optimizer updates table {link.table.name!r}; give its layer to one from "
            "embertier.optim, or freeze it with requires_grad_(False)",
            stacklevel=1,
        )
    handle = target_of(handle)
    gradient, before = torch.Tensor._make_subclass(Gradient, handle.detach()), rows_of(handle)
    gradient.rows = before + rows if before else rows
    if (training := link.table._backend.training).across:
        gradient.across = partial(training.across, link.table.name)
        gradient.on_servers = training.has_servers
    handle.grad, link_of(handle).awaits_step = gradient, True
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        link_of(handle).kept = gradient
        later = torch.autograd.Variable._execution_engine.queue_callback
        later(partial(later, partial(reclaim, handle)))  # after DDP's own last callback


def reclaim(handle: torch.nn.Parameter) -> None:
    """DDP may put a view of its bucket in `grad`: after a backward pass, and before a forward."""
    link = link_of(handle)
    if link.kept is not None:
        handle.grad = link.kept = None if handle.grad is None else link.kept
