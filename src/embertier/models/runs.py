"""Starting a run of training, or taking one up where its last checkpoint stands."""

import math
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embertier.api.store import Store
from embertier.errors import BadValueError
from embertier.formats.click_schema import Roles, Schema, infer
from embertier.formats.clicks import ClickLog
from embertier.formats.tabular import FORMATS, TableFile, check_format, files_in
from embertier.formats.text import NO_HINTS, Hints
from embertier.models.click_model import ClickModel, Settings, saved_run
from embertier.models.saving import check_same_settings
from embertier.models.team import Team
from embertier.models.team_trainers import Asynchronous, InStep
from embertier.models.trainer import Position, Trainer

_LEAST_BATCH, _LEAST_BATCH_LR, _AIM_STEPS = 32, 3e-4, 256


@dataclass
class Request:
    """What the user said. `settings` has only the fields of Settings that were given."""

    data: list[Path]
    evaluation: Path | None = None
    resume: bool = False
    roles: Roles = field(default_factory=Roles)
    settings: dict[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    hints: Hints = NO_HINTS


def start(store: Store, request: Request) -> Trainer:
    check_format(request.hints.format, FORMATS)
    files, saved = files_in(request.data), saved_run(store)
    size_bytes = sum(file.stat().st_size for file in files)
    position = Position(list(map(_fingerprint, files)), size_bytes, request.epochs or 1)
    team = Team(store)
    if saved and not (request.resume or team.has_restarted(saved)):
        raise BadValueError(f"{store.path} has a model; pass --resume, or use another --store")
    if saved:
        model = ClickModel.described_in(store)
        _check_same(model, request, files)
        position = _continued(Position(**saved["position"]), position, request.epochs)
        log = _labelled(files, model.schema, request.hints)
    else:
        schema = _inferred(files, request)
        log = _labelled(files, schema, request.hints)
        planned = {"dim": dim} if (dim := store._backend.status.options.plan.dim) else {}
        model = ClickModel(store, schema, _settings(planned | request.settings, log))
        model.calibrate(log)
    evaluation = None
    if request.evaluation:
        evaluation = _labelled(files_in([request.evaluation]), model.schema, request.hints)
    kind = Asynchronous if team.is_asynchronous else InStep if team.store else Trainer
    return kind(store, model, log, evaluation, position, resume=bool(saved))


def _labelled(files: list[Path], schema: Schema, hints: Hints) -> ClickLog:
    log = ClickLog(files, schema, True, hints)
    if next(log.batches(1), None) is None:  # which also finds an early bad row before training
        raise BadValueError(f"{files[0]} has no rows")
    return log


def _inferred(files: list[Path], request: Request) -> Schema:
    for file in files:
        if (log := TableFile(file, request.roles.known, request.hints)).has_rows:
            return infer(log, request.roles)
    raise BadValueError(f"{files[0]} has no rows")


def _settings(given: dict[str, Any], log: ClickLog) -> Settings:
    """A small log needs small batches, to have enough steps, and their noise needs a lower rate."""
    usual, size = Settings(), given.get("batch_size")
    if size is None:
        most = log.count(usual.batch_size * _AIM_STEPS) // _AIM_STEPS
        size = max(1 << most.bit_length() >> 1, _LEAST_BATCH)
    rate = min(_LEAST_BATCH_LR * math.sqrt(size / _LEAST_BATCH), usual.dense_lr)
    return replace(usual, **{"batch_size": size, "dense_lr": round(rate, 6), **given})


def _fingerprint(path: Path) -> int:
    """Of a file's start only, so that a run can go on after a bad row was mended."""
    with path.open("rb") as file:
        return zlib.crc32(file.read(4096))


def _check_same(model: ClickModel, request: Request, files: list[Path]) -> None:
    dtype = model.dlrm.sparse._tables[0].dtype  # which the settings may leave to a plan
    check_same_settings(request.settings, {**vars(model.settings), "dtype": dtype})
    if request.roles != Roles():
        new, old = _inferred(files, request), model.schema
        if (new.label, {*new.dense}, {*new.ids}) != (old.label, {*old.dense}, {*old.ids}):
            raise BadValueError(
                "the run has other columns; to resume, leave out the flags that name them"
            )


def _continued(saved: Position, fresh: Position, epochs: int | None) -> Position:
    """A run that has ended may go on with new data, as with each day's log."""
    if saved.data == fresh.data:
        if saved.data_bytes != fresh.data_bytes and saved.epoch >= (epochs or saved.epochs):
            raise BadValueError(
                "the run has ended, and its files have changed since; put new rows in a file of "
                "their own, or add a pass with --epochs"
            )
        return replace(saved, data_bytes=fresh.data_bytes, epochs=epochs or saved.epochs)
    if saved.batches:
        raise BadValueError(
            "the run stopped in the middle of other files; resume with those, in the same order"
        )
    return replace(fresh, rows=saved.rows, best_loss=saved.best_loss)
