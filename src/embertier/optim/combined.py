"""Several optimizers as one."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import embertier.nn  # noqa: F401  (says what to install if torch is missing)

# isort: split
import torch

from embertier.errors import BadTypeError, BadValueError
from embertier.nn.handles import is_handle
from embertier.optim.sparse import _Sparse
from embertier.store.system.signals import uninterrupted


def _list_tables_once(optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """A loop that clips the parameters of all groups would count and scale a table twice.

    So a dense optimizer gets an empty stand-in, which keeps the numbers in its `state_dict`.
    """
    dense = [part for part in optimizers if not isinstance(part, _Sparse | Combined)]
    groups = (group for part in optimizers if part not in dense for group in part.param_groups)
    taken = {handle for group in groups for handle in group["params"] if is_handle(handle)}
    for part in dense:
        for weights in (group["params"] for group in part.param_groups):
            for i, weight in enumerate(weights):
                if weight in taken:
                    part.state.pop(weight, None)
                    weights[i] = torch.nn.Parameter(torch.empty_like(weight.detach()))


class Combined(torch.optim.Optimizer):
    """For loops that want one optimizer. A scheduler sees the groups of all, in order.

    both = optim.Combined(optim.RowwiseAdagrad(model), torch.optim.Adam(model.parameters()))
    """

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        if not optimizers or not all(isinstance(o, torch.optim.Optimizer) for o in optimizers):
            raise BadTypeError("Combined takes one or more optimizers")
        self.optimizers = optimizers
        _list_tables_once(optimizers)
        shared = set.intersection(*(set(part.defaults) for part in optimizers))
        # This sets up the hooks, and leaves the groups and the state with their owners.
        self.__setstate__({"defaults": {name: optimizers[0].defaults[name] for name in shared}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.optimizers for group in part.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return ChainMap(*(dict(part.state) for part in self.optimizers))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise BadValueError("add the group to one of the combined optimizers")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.optimizers:
            part.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with uninterrupted():  # a signal's handler may save, and must not find half a step
            for part in self.optimizers:
                part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [part.state_dict() for part in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            part.load_state_dict(state)
