"""A store for each model of an HPS config: imported once, and opened with the config's caches."""

import hashlib
import importlib.util
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

import embertier
from embertier.api.store import Store
from embertier.api.values import as_path
from embertier.compat.hps_config import Config, ModelConfig, TableConfig
from embertier.errors import BadValueError, LockedError, check_format
from embertier.formats.batches import Reading
from embertier.formats.headerless import HPS_KEYS, HPS_ROWS
from embertier.formats.names import SUBSCRIBER, hps_topic
from embertier.formats.vectors import import_file
from embertier.store.files.shards import MANIFEST
from embertier.store.options import MIN_BUDGET_BYTES, default_ram_bytes
from embertier.store.tiers.sizing import cost_of

META_KEY, FORMAT = "hps", 1
_IMPORT_RAM_BYTES = 256 << 20
_WAIT_SECONDS = 3600.0  # for another process's import

_log = logging.getLogger("embertier")


def store_dir_of(config: Config, given: Path | None) -> Path:
    if folder := given or config.store_dir:
        return as_path(folder)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "embertier"
    folder = cache / hashlib.sha256(config.identity).hexdigest()[:16]
    _log.warning(
        "%s names no persistent_db, so its models are imported into %s", config.name, folder
    )
    return folder


def _mark(table: TableConfig) -> list[Any]:
    """Another whenever the table must be imported anew."""
    try:
        keys, rows = ((table.folder / name).stat() for name in (HPS_KEYS, HPS_ROWS))
    except OSError as error:
        raise BadValueError(
            f"table {table.name!r} needs {error.filename}: {error.strerror}"
        ) from None
    dim, spare = table.dim, rows.st_size
    if keys.st_size:
        dim, spare = divmod(2 * rows.st_size, keys.st_size)
    if spare or not dim or dim != (table.dim or dim):
        raise BadValueError(
            f"{table.folder} has {keys.st_size} bytes of keys and {rows.st_size} of rows, which is "
            f"not an int64 for each float32 row{f' of dim {table.dim}' if table.dim else ''}"
        )
    times = keys.st_mtime_ns, rows.st_mtime_ns
    return [dim, table.default, keys.st_size, *times, str(table.folder.resolve())]


def _marks_of(store: Store) -> dict[str, Any]:
    record = store.meta.get(META_KEY, {"format": FORMAT, "tables": {}})
    check_format(f"the import in {store.path}", record["format"], FORMAT)
    return dict(record["tables"])


def _marks_in(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).exists():
        return {}
    with embertier.open(path, ram=MIN_BUDGET_BYTES, readonly=True) as store:
        if list(store) and META_KEY not in store.meta:
            raise BadValueError(f"{path} is a store that no HPS config made; use another folder")
        return _marks_of(store)


def imported(model: ModelConfig, store_dir: Path, ram_bytes: int) -> Path:
    """The model's store, with all that has changed imported in one commit."""
    path, marks = store_dir / model.name, {table.name: _mark(table) for table in model.tables}
    if any(path.resolve().is_relative_to(table.folder.resolve()) for table in model.tables):
        raise BadValueError(f"{path} is inside a folder of the model, which must stay as it is")
    started = time.monotonic()
    while (held := _marks_in(path)) != marks:
        try:
            with embertier.open(path, ram=min(ram_bytes, _IMPORT_RAM_BYTES)) as store:
                _import(store, model, marks)
        except LockedError as error:
            if time.monotonic() > started + (5 if held else _WAIT_SECONDS):
                raise LockedError(
                    f"the files of {model.name} have changed and must be imported again, so stop "
                    f"its writer or use another store folder: {str(error).partition(';')[0]}"
                ) from None
            time.sleep(0.2)
    return path


def _import(store: Store, model: ModelConfig, marks: dict[str, Any]) -> None:
    held = _marks_of(store)
    for name in store:
        if held.get(name) != marks.get(name):
            store.drop_table(name)
    fresh = [table for table in model.tables if table.name not in store]
    for table in fresh:
        _log.warning("importing %s into %s", table.folder, store.path)
        dim, default, size, *_ = marks[table.name]
        store.create_table(table.name, dim, default=default)
        if size:
            import_file(store, table.folder, Reading(table.name), None, lambda _: None)
    files = {}
    if SUBSCRIBER in store._backend.status.version.files:  # as in HPS, updates apply anew
        state = json.loads(store.read_file(SUBSCRIBER))
        topics = [hps_topic(model.name, t.name) for t in fresh]
        state["offsets"] = {
            n: at for n, at in state["offsets"].items() if n.rpartition("/")[0] not in topics
        }
        files[SUBSCRIBER] = json.dumps(state).encode()
    store.commit({**store.meta, META_KEY: {"format": FORMAT, "tables": marks}}, files=files)


def _has_cuda() -> bool:
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        return False
    import torch

    return torch.cuda.is_available()


def caches(config: Config, ram_bytes: int | None, gpu_bytes: int | None) -> list[dict[str, Any]]:
    """The arguments of `open` for each model. Budgets that are given are shared by size."""
    marks = [list(map(_mark, model.tables)) for model in config.models]
    sizes = [
        sum(size // 8 * cost_of(4 * dim) for dim, _, size, *_ in tables) + MIN_BUDGET_BYTES
        for tables in marks
    ]
    on_gpu = gpu_bytes or (any(model.gpu_share > 0 for model in config.models) and _has_cuda())
    options = []
    for model, tables, size in zip(config.models, marks, sizes, strict=True):
        ram = (ram_bytes or default_ram_bytes()) * size // sum(sizes)
        if config.ram_rows and not ram_bytes:
            ram = min(ram, config.ram_rows * sum(cost_of(4 * dim) for dim, *_ in tables))
        if gpu_bytes:
            gpu = gpu_bytes * size // sum(sizes)
        else:
            gpu = int(1.05 * min(model.gpu_share, 1) * size)
        options.append({"ram": max(ram, MIN_BUDGET_BYTES), "remote": config.remote})
        if on_gpu and gpu > 0:
            options[-1] |= {"gpu": max(gpu, MIN_BUDGET_BYTES), "device": f"cuda:{model.device}"}
        elif model.gpu_share > 0:
            _log.warning("there is no GPU here, so the gpucache of %s is in RAM", model.name)
    return options


def warm_share(config: Config, model: ModelConfig) -> float:
    """The share of a model's rows that HPS has in its caches before it answers."""
    return min(max(config.initial_share, model.gpu_share), 1)


def preload(store: Store, share: float) -> None:
    """Cache that share of each table, or as much of it as the budgets hold."""
    tables, options = [store[name] for name in store], store._backend.status.options
    whole_bytes = sum(len(table) * cost_of(4 * table.dim) for table in tables)
    share = min(share, max(options.ram_bytes, options.gpu_bytes) / max(whole_bytes, 1))
    for table in tables:
        left = round(share * len(table))
        for keys, _ in table.scan() if left else ():
            table.prefetch(keys[:left]).result()
            if (left := left - len(keys)) <= 0:
                break


def report_unused(config: Config, skips_misses: bool) -> None:
    inexact = [i for i, model in enumerate(config.models) if model.is_inexact]
    names = config.unused + [
        f"models[{i}].hit_rate_threshold (lookups are exact)" for i in inexact if not skips_misses
    ]
    if names:
        _log.warning("these keys of %s have no effect here: %s", config.name, ", ".join(names))
