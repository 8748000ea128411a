"""SGD, Adagrad, row-wise Adagrad, Adam and AdamW: one fused pass over the rows with a gradient.

Only those rows decay. In all but AdamW, `weight_decay * w` is first added to a row's gradient.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import embertier.nn  # noqa: F401  (says what to install if torch is missing)

# isort: split
import torch

from embertier.api.backend import Backend
from embertier.api.values import real_number
from embertier.errors import BadTypeError, BadValueError
from embertier.kernels import layout
from embertier.nn.gradients import rows_of
from embertier.nn.handles import is_handle, link_of
from embertier.train.gradients import RowGradients, are_finite
from embertier.train.stepping import Rule, Update

Layers = torch.nn.Module | Iterable[Any]
_LARGEST, _MOST_DECAY = 1e30, 1e6
_INITIAL = "initial_accumulator_value"
_OPTIONS = "lr", "eps", "betas", _INITIAL
_UNSUPPORTED = "momentum", "nesterov", "lr_decay", "amsgrad", "maximize"


def _handles(layers: Any) -> list[torch.nn.Parameter]:
    if isinstance(layers, torch.nn.Module):
        return list(filter(is_handle, layers.parameters()))
    if isinstance(layers, torch.Tensor):
        return [layers] if is_handle(layers) else []  # type: ignore[list-item]
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise BadTypeError(f"an optimizer takes modules or their parameters, not {layers!r:.60}")
    return list(dict.fromkeys(handle for part in layers for handle in _handles(part)))


class _Sparse(torch.optim.Optimizer):
    """Takes modules, their parameters or groups of either, and leaves the dense ones alone."""

    _kind: int

    def __init__(self, layers: Layers, **defaults: Any) -> None:
        parts: list[Any] = [layers]
        if isinstance(layers, Iterable) and not isinstance(layers, torch.nn.Module | torch.Tensor):
            parts = list(layers)
        if not parts or not all(isinstance(part, dict) for part in parts):
            parts = [{"params": parts}]
        super().__init__(parts, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        handles = _handles(param_group["params"])
        if not handles:
            raise BadValueError("this optimizer is for embertier.nn layers, and was given none")
        if given := [name for name in _UNSUPPORTED if param_group.get(name)]:
            raise BadValueError(f"this optimizer has no {given[0]}; leave it out of the group")
        rule = self._rule({**self.defaults, **param_group})
        taken = {_table(handle) for group in self.param_groups for handle in group["params"]}
        if twice := taken & set(map(_table, handles)):
            raise BadValueError(
                f"table {twice.pop()[1]!r} is in two groups; keep its layers in one"
            )
        owner = object()
        firsts: dict[tuple[Backend, str], torch.nn.Parameter] = {}
        for handle in handles:
            link, (backend, name) = link_of(handle), _table(handle)
            first = firsts.setdefault((backend, name), handle)
            if link.vocabulary != link_of(first).vocabulary:
                raise BadValueError(f"the layers of table {name!r} differ in their seed or options")
            link.owner, link.gathered_in = owner, None if first is handle else first
            if handle.requires_grad:
                backend.training.prepare(name, link.vocabulary, rule.kind)
        super().add_param_group({**param_group, "params": handles})

    def _rule(self, group: dict[str, Any]) -> Rule:
        """Checked at every step, since a scheduler may set anything."""
        decay = real_number(group.get("weight_decay", 0), "weight_decay", 0, _MOST_DECAY)
        group = {name: group[name] for name in self.defaults if name in _OPTIONS}
        lr = float(group["lr"]) if torch.is_tensor(group["lr"]) else group["lr"]
        lr = real_number(lr, "lr", 0, _LARGEST)
        eps = real_number(group.get("eps", 1), "eps", 1 / _LARGEST, _LARGEST)
        first, second = (real_number(b, "betas", 0, 1 - 1e-9) for b in group.get("betas", (0, 0)))
        initial = real_number(group.get(_INITIAL, 0), _INITIAL, 0, _LARGEST)
        return Rule(self._kind, lr, eps, initial, (first, second), decay)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for handle in group["params"]:
                link = link_of(handle)
                handle.grad, link.kept, link.awaits_step = None, None, False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows that have a gradient. If any is not finite, warn and change none."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step()
        return loss

    @torch.compiler.disable
    def _step(self) -> None:
        updates = defaultdict(list)
        for group in self.param_groups:
            rule = self._rule(group)
            for handle, rows in _gradients(group["params"]):
                (backend, name), vocabulary = _table(handle), link_of(handle).vocabulary
                updates[backend].append(Update(name, vocabulary, rule, rows))
        gradients = [update.gradients for part in updates.values() for update in part]
        finite = are_finite(gradients, all_of_them=len(updates) > 1)
        # Sharded stores go first, since only they can tell that another rank's gradient is bad.
        for backend in sorted(updates, key=lambda backend: not backend.is_sharded):
            finite = backend.training.step(updates[backend], finite)
        if not finite:
            warnings.warn("a gradient is not finite, so this step changed no row", stacklevel=5)


def _table(handle: torch.Tensor) -> tuple[Backend, str]:
    table = link_of(handle).table
    return table._backend, table.name


def _gradients(handles: list[torch.Tensor]) -> Iterable[tuple[torch.Tensor, RowGradients]]:
    """One for each table, summed over its layers."""
    sums: dict[tuple[Backend, str], tuple[torch.Tensor, RowGradients]] = {}
    for handle in handles:
        link, rows, table = link_of(handle), rows_of(handle), _table(handle)
        if rows:
            sums[table] = handle, sums[table][1] + rows if table in sums else rows
        elif link.awaits_step:
            warnings.warn(
                f"the gradient of table {table[1]!r} was cleared before its step; call every "
                "optimizer's step() before any zero_grad(), and change a grad only in place",
                stacklevel=6,
            )
        link.awaits_step = False
    return sums.values()


class SGD(_Sparse):
    """`w -= lr * g`, where `g` is the sum of a row's gradients."""

    _kind = layout.SGD

    def __init__(self, layers: Layers, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(layers, lr=lr, weight_decay=weight_decay)


class Adagrad(_Sparse):
    """As `torch.optim.Adagrad`: `m += g²`, then `w -= lr * g / (sqrt(m) + eps)`."""

    _kind = layout.ADAGRAD

    def __init__(
        self,
        layers: Layers,
        lr: float = 1e-2,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        initial = {_INITIAL: initial_accumulator_value}
        super().__init__(layers, lr=lr, eps=eps, weight_decay=weight_decay, **initial)


class RowwiseAdagrad(_Sparse):
    """As FBGEMM's, with one accumulator for a row: `m += mean(g²)`, then as `Adagrad`."""

    _kind = layout.ROWWISE_ADAGRAD

    def __init__(
        self,
        layers: Layers,
        lr: float = 1e-2,
        eps: float = 1e-8,
        initial_accumulator_value: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        initial = {_INITIAL: initial_accumulator_value}
        super().__init__(layers, lr=lr, eps=eps, weight_decay=weight_decay, **initial)


class Adam(_Sparse):
    """As `torch.optim.SparseAdam`: a row's moments move only when it has a gradient."""

    _kind = layout.ADAM

    def __init__(
        self,
        layers: Layers,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(layers, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


class AdamW(_Sparse):
    """A row that has a gradient is multiplied by `1 - lr * weight_decay`, and then as `Adam`."""

    _kind = layout.ADAMW

    def __init__(
        self,
        layers: Layers,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(layers, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
