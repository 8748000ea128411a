"""A layer in eval mode as an operator, which `torch.compile` and `torch.export` keep whole.

The graph names its layer by a text. A process that has no such layer makes one from the text, on
the newest store that it has opened with those tables.
"""

import json
import weakref
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from embertier.api import opened
from embertier.api.table import Table
from embertier.errors import StateError, check_format

FORMAT = 1
MAKERS: dict[str, Callable[..., Any]] = {}  # of a layer from its tables and options, by its kind
_live: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_made: dict[str, Any] = {}  # since the last store was opened
opened.on_open.append(_made.clear)
_numbers = count()


def describe(layer: Any, kind: str, tables: Sequence[Table], options: dict[str, Any]) -> str:
    """The text is the same in each run of a program, so that compiled graphs can be cached."""
    uids = {table.name: table._backend.status.committed(table.name).uid for table in tables}
    about = {"format": FORMAT, "kind": kind, "tables": uids, "options": options}
    _live[text := json.dumps({**about, "number": next(_numbers)})] = layer
    return text


def _table(name: str, uid: str) -> Table:
    for backend in opened.newest_first():
        if name in backend.status.names and backend.status.committed(name).uid == uid:
            return Table(backend, name)
    raise StateError(
        f"this program reads table {name!r} of a store that is not open; open that store or a "
        "snapshot of it with embertier.open(), and keep it"
    )


def _layer(text: str) -> Any:
    for layer in (_live.get(text), _made.get(text)):
        if layer is not None and layer._links[0].table._backend.status.is_open:
            return layer
    check_format("the exported program", (about := json.loads(text))["format"], FORMAT)
    tables = [_table(*table) for table in about["tables"].items()]
    made = MAKERS[about["kind"]](tables, **about["options"]).eval().requires_grad_(False)
    _made[text] = made
    return made


def _run(layer: str, form: str, tensors: Sequence[Tensor], present: Sequence[bool]) -> Tensor:
    given = iter(tensors)
    rows: Tensor = _layer(layer)._run(form, [next(given) if is_so else None for is_so in present])
    return rows


@torch.library.custom_op("embertier::pool", mutates_args=())
def pool(
    layer: str,
    form: str,
    tensors: Sequence[Tensor],
    present: Sequence[bool],
    shape: Sequence[int],
    anchor: Tensor | None,
) -> Tensor:
    """Float32 rows on the device of the first tensor.

    `present` says which of the layer's inputs the tensors are. `anchor` stands for its tables in
    autograd.
    """
    with torch.no_grad():
        rows = _run(layer, form, tensors, present)
    return rows.to(tensors[0].device, torch.float32).contiguous().view(shape)


@pool.register_fake
def _(layer: str, form: str, tensors: Any, present: Any, shape: Any, anchor: Any) -> Any:
    return tensors[0].new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("embertier::pool_backward", mutates_args=())
def _pool_backward(
    layer: str, form: str, tensors: Sequence[Tensor], present: Sequence[bool], gradient: Tensor
) -> list[Tensor]:
    """Gives the anchor's gradient and then the weights'. The tables get theirs as in eager mode."""
    with torch.inference_mode(False):  # an operator runs with autograd switched off
        given = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        if (rows := _run(layer, form, given, present)).requires_grad:
            torch.autograd.backward(rows, gradient.to(rows).view(rows.shape))
    weights = [x for x in given if x.requires_grad]
    return [torch.zeros(()), *(torch.zeros_like(x) if x.grad is None else x.grad for x in weights)]


@_pool_backward.register_fake
def _(layer: str, form: str, tensors: Any, present: Any, gradient: Tensor) -> list[Tensor]:
    return [torch.empty(()), *(torch.empty_like(x) for x in tensors if x.is_floating_point())]


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.layer, ctx.form, tensors, ctx.present, _, anchor = inputs
    ctx.has_anchor = anchor is not None
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    anchor, *weights = _pool_backward(ctx.layer, ctx.form, tensors, ctx.present, gradient)
    of_tensors = [weights.pop(0) if x.is_floating_point() else None for x in tensors]
    return None, None, of_tensors, None, None, anchor if ctx.has_anchor else None


pool.register_autograd(_backward, setup_context=_remember)
