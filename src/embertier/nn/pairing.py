"""Which rows a model's dense weights go with."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from embertier.api.backend import Backend
from embertier.errors import StateError
from embertier.nn.handles import Link
from embertier.store.files.manifest import ALL_STEPS, ColumnState, Version

_STAMP = 1  # its place among a table's numbers


class TrainedSince(StateError):
    """The rows have changed since the dense weights were saved."""


def steps_of(rows: ColumnState) -> int:
    return rows.steps.get(ALL_STEPS, 0)


def _rows(link: Link, versions: Mapping[Backend, Version]) -> ColumnState | None:
    name, backend = link.table.name, link.table._backend
    if backend not in versions:
        return backend.status.state(name)
    return table.rows if (table := versions[backend].tables.get(name)) else None


def state_of(links: Sequence[Link], versions: Mapping[Backend, Version] = {}) -> torch.Tensor:
    """Each table's identity, stamp and hashing: now, or in a version of its store."""
    numbers = []
    for link in links:
        uid, stamp = (rows.uid, rows.stamp) if (rows := _rows(link, versions)) else ("0", 0)
        numbers.append([int(uid[:15], 16), stamp, link.vocabulary.hash_rows or 0])
    return torch.tensor(numbers, device="cpu")


def check_state(
    links: Sequence[Link],
    saved: Any,
    versions: Mapping[Backend, Version] = {},
    steps: Mapping[str, int] = {},
) -> None:
    """The rows of a table in `versions` may differ if it still has that count of `steps`."""
    now = state_of(links, versions)
    if not torch.is_tensor(saved) or (saved.shape, saved.dtype) != (now.shape, now.dtype):
        raise StateError("these weights were saved from a layer with other tables")
    for i, field in (saved.cpu() != now).nonzero().tolist():
        table, rows = links[i].table, _rows(links[i], versions)
        is_counted = field == _STAMP and table._backend in versions
        if is_counted and rows and steps.get(table.name) == steps_of(rows):
            continue
        problems = (
            "belong to another table of that name; open their store, or a snapshot of it",
            "were saved when it had other rows. Keep the two together with "
            "nn.save(store, model, tag=...) and nn.load(store, model, tag=...), or first go "
            "back with store.rollback() or store.restore(tag). Under Lightning, give the trainer "
            "plugins=[CheckpointIO(store)], and end with its load_checkpoint(best_model_path)",
            f"were trained with hash_rows={int(saved[i, 2]) or None}; give the layer the same",
        )
        raise (TrainedSince if field == _STAMP else StateError)(
            f"table {table.name!r} of {table._backend.status.path} does not go with these "
            f"weights, which {problems[field]}"
        )


class Pairing:
    """A layer's tables in a reader, as they were when its model was loaded from a checkpoint."""

    def __init__(self, links: Sequence[Link], reader: Backend, file: str | None) -> None:
        self._status, self._file = reader.status, file
        self._tables = [link.table.name for link in links if link.table._backend is reader]
        self._loaded = self._checked = reader.status.version
        self._has_warned = False

    def parted(self, version: Version) -> list[str]:
        """The tables whose rows in a version go with other dense weights."""
        is_new = self._file and version.files.get(self._file) != self._loaded.files[self._file]

        def has_parted(name: str) -> bool:
            if name not in version.tables:
                return True
            then, now = self._loaded.tables[name].rows, version.tables[name].rows
            is_trained = is_new or steps_of(now) != steps_of(then)
            return now.uid != then.uid or bool(now.stamp != then.stamp and is_trained)

        return list(filter(has_parted, self._tables))

    def check(self) -> None:
        if (version := self._status.version) is self._checked or self._has_warned:
            return
        self._checked = version
        if names := self.parted(version):
            self._has_warned = True
            warnings.warn(
                f"{self._status.path} has moved to version {version.number} without this model, "
                f"so table {names[0]!r} no longer goes with its dense weights, which are of "
                f"version {self._loaded.number}; move both with nn.refresh(store, model)",
                stacklevel=2,
            )


class Unloaded:
    """A converted layer that found its table there, in a model that was not loaded since."""

    def __init__(self, table: str) -> None:
        self._table: str | None = table

    def check(self) -> None:
        if table := self._table:
            self._table = None
            warnings.warn(
                f"nn.convert kept the rows that table {table!r} had, and did not copy this "
                "model's; to go on from them, call nn.load(store, model), or for tables of its "
                "own, give nn.convert a name=",
                stacklevel=2,
            )
