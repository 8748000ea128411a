"""Dense weights and optimizers in the same commit as the rows."""

import warnings
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch.nn import Module, parameter

from embertier.api.store import Store
from embertier.api.values import as_meta
from embertier.errors import BadTypeError, BadValueError, StateError
from embertier.nn import packing
from embertier.nn.layers import STATE_KEY, Layer
from embertier.nn.pairing import Pairing, TrainedSince, check_state, steps_of
from embertier.store.files.listings import Blob
from embertier.store.files.manifest import Version

LIGHTNING = "lightning"  # the field that has the rest of a Lightning checkpoint
# For each model, the checkpoints that it has saved or loaded, with their names; the last one last.
_known = weakref.WeakKeyDictionary[Any, dict[Blob, str | None]]()


def _plain(model: Module) -> Module:
    """A model is the same inside DDP and torch.compile."""
    if not isinstance(model, Module):
        raise BadTypeError(f"the model must be a torch module, not {type(model).__name__}")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _plain(model.module)
    return _plain(inner) if (inner := getattr(model, "_orig_mod", None)) is not None else model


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


def _layers(model: Module) -> Iterator[tuple[str, Layer]]:
    """Each with the name of its state."""
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Layer):
            yield f"{name}.{STATE_KEY}".lstrip("."), layer


def _history(model: Module) -> dict[Blob, str | None]:
    return _known.setdefault(model, {})


def _remember(model: Module, version: Version, name: str | None) -> None:
    history, blob = _history(model), version.files[packing.file_names(name)[0]]
    history.pop(blob, None)
    history[blob] = name


def last_names(model: Module) -> list[str | None]:
    """The name under which a model was last saved or loaded, if it was."""
    return list(_history(_plain(model)).values())[-1:]


def save(
    store: Store,
    model: Module,
    *optimizers: Any,
    tag: str | None = None,
    meta: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> int:
    """Commit the rows, the dense weights and the optimizers together, and return the version.

    `optimizers` may also be schedulers, `torch.Generator`s, or anything else with a `state_dict`.
    `meta`, such as the position in the data, becomes `store.meta`. Give each of several models a
    `name`. It warns before it replaces a checkpoint that this model has not saved or loaded.

        nn.save(store, model, sparse, dense, meta={"step": step}, tag="best")
    """
    return save_with({}, store, model, optimizers, tag, meta, name)


def save_with(
    files: Mapping[str, bytes | None],
    store: Store,
    model: Module,
    optimizers: Sequence[Any],
    tag: str | None = None,
    meta: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> int:
    """`save`, with more files in the same commit."""
    model = _plain(model)
    with store._backend.writing():
        fields: dict[str, Any] = {
            "model": model.state_dict(),
            "kinds": list(map(_kind, optimizers)),
            "others": list(map(_state_of, optimizers)),
        }
        if name is not None and meta is not None:  # which the next model's save replaces
            fields["meta"] = as_meta(meta)
        files = {**files, **files_of(store, name, fields, _history(model))}
        version = store.commit(meta, files=files, tag=tag)
        _remember(model, store._backend.status.version, name)
        return version


def files_of(
    store: Store, name: str | None, fields: dict[str, Any], known: Container[Blob]
) -> dict[str, bytes]:
    """Inside `writing`, for the next commit. `known` has the checkpoints of this very model."""
    status = store._backend.status
    if (
        replaced := status.version.files.get(packing.file_names(name)[0])
    ) and replaced not in known:
        old = packing.unpacked(status, status.version, name)
        # Lightning does not say whose weights it saves, but a tag keeps each of its checkpoints.
        if LIGHTNING not in old or set(old["model"]) != set(fields["model"]):
            warnings.warn(
                f"this replaces a checkpoint in {store.path} that is not this model's; to keep "
                "both, give each a name=, or to go on from that one, call nn.load() first",
                stacklevel=4,
            )
    steps = {table: steps_of(status.state(table)) for table in status.names}
    return packing.packed(name, {**fields, "steps": steps})


def _dense_weights(
    store: Store, version: Version, saved: dict[str, Any], model: Module, strict: bool
) -> dict[str, Any]:
    """Those of a checkpoint, if it fits the model and the rows of that version."""
    weights, wanted = dict[str, Any](saved["model"]), model.state_dict()
    for prefix in ("module.", "module._orig_mod."):  # a checkpoint may have DDP's own names
        if set(weights) == {prefix + key for key in wanted}:
            weights = {key: weights[prefix + key] for key in wanted}
    _check_shapes(weights, wanted)
    for key, layer in _layers(model):
        state = weights.pop(key)
        if strict:
            check_state(layer._links, state, {store._backend: version}, saved.get("steps", {}))
    return weights


def _loaded(store: Store, model: Module, name: str | None, strict: bool) -> None:
    backend, file = store._backend, packing.file_names(name)[0]
    _remember(model, backend.status.version, name)
    for _, layer in _layers(model):
        may_part = strict and not backend.status.is_writable
        layer._pairing = Pairing(layer._links, backend, file) if may_part else None


def load(
    store: Store,
    model: Module,
    *optimizers: Any,
    tag: str | None = None,
    strict: bool = True,
    name: str | None = None,
) -> dict[str, Any]:
    """Bring back what `save` committed last, or under a tag, and return its `meta`.

    Writes that are not committed are dropped. Give the optimizers in the order that they were
    saved in; those at the end may be left out. Rows that were written or deleted after the
    checkpoint stay so. Without `strict`, it is loaded even if the rows were trained on after it.
    """
    status, model = store._backend.status, _plain(model)
    with status.unchanging:
        status.check_open()
        version = status.version if tag is None else status.tagged(tag)
        saved = packing.unpacked(status, version, name)
    if saved["kinds"][: len(optimizers)] != (given := list(map(_kind, optimizers))):
        kinds = saved["kinds"] or "no optimizer, as after `compress`"
        raise BadValueError(f"the checkpoint has the state of {kinds}, and not of {given}")
    weights = _dense_weights(store, version, saved, model, strict)
    go_back(store, version, tag, name)
    model.load_state_dict(weights, strict=False)
    for other, state in zip(optimizers, saved["others"], strict=False):
        (other.set_state if isinstance(other, torch.Generator) else other.load_state_dict)(state)
    _loaded(store, model, name, strict)
    return dict(saved.get("meta", store.meta))


def go_back(
    store: Store, version: Version, tag: str | None, name: str | None, unasked: bool = False
) -> None:
    """To the last commit, or to the version of a tag, for the model of that name.

    It is `unasked` if the user has named a file, and may not think of the store.
    """
    moves = version.number != store.version
    if moves and not store._backend.status.is_writable:
        raise StateError(f"a reader cannot move to the tag {tag!r}; open the store with at={tag!r}")
    store.rollback()
    if tag is not None and moves:
        _keep_others(store, name, unasked)
        store.restore(tag)


def _keep_others(store: Store, name: str | None, also_rows: bool) -> None:
    """Going back must not cost another model its only checkpoint, or rows that were written."""
    status, lost = store._backend.status, []
    with status.unchanging:
        now, tagged = status.version, list(map(status.tagged, store.tags))
    for other in set(packing.names_in(now)) - {name}:
        file = packing.file_names(other)[0]
        if all(kept.files.get(file) != now.files[file] for kept in tagged):
            lost.append(f"the model with name={other!r}")
    for title, table in now.tables.items() if also_rows else ():
        kept = [t.rows for v in tagged for t in v.tables.values() if t.rows.uid == table.rows.uid]
        is_trained = kept and all(steps_of(rows) != steps_of(table.rows) for rows in kept)
        if not is_trained and all(rows.stamp != table.rows.stamp for rows in kept):
            lost.append(f"what was written to table {title!r}")
    if lost:
        store.tag(tag := f"before-load-{now.number}")
        warnings.warn(
            f"this takes all of {store.path} back, also {' and '.join(lost)}; the tag {tag!r} "
            "keeps it as it was, until you remove that with store.untag()",
            stacklevel=4,
        )


def refresh(reader: Store, model: Module, *, name: str | None = None, strict: bool = True) -> int:
    """Move a reader and a model's dense weights to the newest checkpoint, and return the version.

    Both stay as they are if this raises, or if the newest commit has rows that were trained on
    after its checkpoint. No thread may run the model meanwhile. `name` is by default the one that
    the model was loaded with, and `strict` is as in `load`.
    """
    backend, model, before = reader._backend, _plain(model), dict[str, Any]()
    if backend.status.is_writable:
        raise StateError("nn.refresh is for a store opened with readonly=True; use nn.load()")
    name = next(iter(last_names(model)), None) if name is None else name
    file, loaded = packing.file_names(name)[0], next(reversed(_history(model)), None)
    pairings = [layer._pairing for _, layer in _layers(model)]

    def accept(version: Version) -> bool:
        is_new = version.files.get(file) != loaded or not loaded
        try:
            if is_new:
                saved = packing.unpacked(backend.status, version, name)
                weights = _dense_weights(reader, version, saved, model, strict)
            elif strict and any(isinstance(p, Pairing) and p.parted(version) for p in pairings):
                return False
        except TrainedSince:
            return False
        if is_new:
            if not before:
                state = model.state_dict()
                before.update(deepcopy({key: state[key] for key in weights}))
            model.load_state_dict(weights, strict=False)
        return True

    try:
        if moved := backend.refresh_if(accept):
            before.clear()
    finally:
        if before:
            model.load_state_dict(before, strict=False)
    if moved:
        _loaded(reader, model, name, strict)
    return reader.version


def without_optimizers(store: Store) -> dict[str, bytes]:
    """The files of the checkpoints, had each been saved with its model alone."""
    status, files = store._backend.status, dict[str, bytes]()
    for name in packing.names_in(status.version):
        saved = packing.unpacked(status, status.version, name)
        kept: dict[str, Any] = {key: saved[key] for key in ("model", "steps") if key in saved}
        files |= packing.packed(name, {**kept, "kinds": [], "others": []})
    return files


def _check_shapes(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name in {**saved, **wanted}:
        if name not in saved or name not in wanted:
            lacking = "model" if name in saved else "checkpoint"
            is_inside = any(name.endswith(f".{inner}") for inner in wanted)
            cure = "; load it into the module that this one was a part of" * is_inside
            raise BadValueError(
                f"the checkpoint is of another model: the {lacking} lacks {name}{cure}"
            )
        has_shape = torch.is_tensor(wanted[name]) and not parameter.is_lazy(wanted[name])
        if has_shape and saved[name].shape != wanted[name].shape:
            raise BadValueError(
                f"the checkpoint is of another model: its {name} has shape "
                f"{tuple(saved[name].shape)}, not {tuple(wanted[name].shape)}"
            )
