"""A workload from one streaming pass over a key trace or a click log."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from embertier.api.keys import as_keys
from embertier.errors import BadValueError
from embertier.formats import columns
from embertier.formats.click_schema import Roles, Schema, infer, sparse_format
from embertier.formats.clicks import ClickLog
from embertier.formats.tabular import TableFile, check_format, files_in, format_of
from embertier.formats.text import Hints
from embertier.formats.traces import FORMATS, KEY_NAMES, KEYS, read_trace
from embertier.kernels.cpu.hashing import Distinct, to_hashes
from embertier.kernels.layout import CACHE_SALT, Array
from embertier.plan.census import Census
from embertier.plan.miniature import Miniature, Uses
from embertier.plan.workload import MAX_TABLES, Curves, Point, TableLoad, Workload
from embertier.store.options import MIN_BUDGET_BYTES
from embertier.store.tiers.sizing import cost_of

Batch = tuple[Array, Array, int]  # keys table after table, how many each has, and the samples
_BLOCK_KEYS, _CENSUS_KEYS, _MOST_CENSUS_KEYS = 1 << 20, 1 << 21, 1 << 18
_LADDER = 1 << 12, *(1 << i for i in range(14, 35))  # of capacities, in rows
_LADDER_ROWS, _EXACT_ROWS = 1 << 14, 1 << 18  # that their copies have, and those of given budgets
_LADDER_WIDTH = 256


def schema_of(path: Path, roles: Roles, hints: Hints) -> Schema | None:
    """None for a trace: an array, or a file that has no label beside its keys."""
    check_format(hints.format, FORMATS)
    first, must_be_log = files_in([path])[0], roles != Roles() or path.is_dir()
    if format_of(first, hints) in ("npy", KEYS):
        return None
    try:
        log = TableFile(first, [*roles.known, *KEY_NAMES], replace(hints, tell=lambda _: None))
        has_keys, has_label = (
            columns.named(log.names or (), None, usual) is not None
            for usual in (KEY_NAMES, roles.known)
        )
        if not must_be_log and has_keys and not has_label:
            return None
        must_be_log |= log.width > 1 and (bool(log.names) or bool(sparse_format(log)))
        log.hints = hints if must_be_log else log.hints  # so that a refusal says how it read
        return infer(log, roles) if must_be_log or log.width > 1 else None
    except BadValueError:
        if must_be_log:
            raise
        return None


def trace_batches(path: Path, key_type: str, size: int, hints: Hints) -> Iterator[Batch]:
    for keys in read_trace(path, key_type, size, hints):
        yield as_keys(keys, key_type)[0], np.array([len(keys)]), len(keys)


def log_batches(path: Path, schema: Schema, size: int, hints: Hints) -> Iterator[Batch]:
    for batch in ClickLog(files_in([path]), schema, False, hints).batches(size):
        yield batch.keys, np.diff(batch.offsets[:: len(batch.labels)]), len(batch.labels)


def _blocks(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    block, size = list[Batch](), 0
    for batch in batches:
        block.append(batch)
        if (size := size + len(batch[0]) + 64) >= _BLOCK_KEYS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _rung(rows: int, tables: int) -> Miniature:
    budget_bytes = max(rows * cost_of(_LADDER_WIDTH), MIN_BUDGET_BYTES)
    return Miniature(budget_bytes, _LADDER_WIDTH, min(rows // 2, _LADDER_ROWS), tables)


class Profile:
    """Caches of the given `budgets`, for rows of `width`, are followed most closely."""

    def __init__(self, names: Sequence[str], width: int, budgets: Iterable[int]) -> None:
        if (size := len(names)) > MAX_TABLES:
            raise BadValueError(
                f"there are {size} tables, and the most to plan for is {MAX_TABLES}"
            )
        self._names, self._batches, self._samples = names, 0, 0
        self._distinct = np.zeros(size)
        self._censuses = [Census(min(_CENSUS_KEYS // size, _MOST_CENSUS_KEYS)) for _ in names]
        self._exact = [Miniature(budget, width, _EXACT_ROWS, size) for budget in {*budgets}]
        ladder = [
            _rung(rows, size)
            for rows in _LADDER
            if all(not 0.7 < rows / cache.capacity < 1.4 for cache in self._exact)
        ]
        self._caches = sorted(self._exact + ladder, key=lambda cache: -cache.rate)

    def read(self, batches: Iterable[Batch], report: Callable[[int], None]) -> None:
        for block in _blocks(batches):
            keys, sizes, samples = zip(*block, strict=True)
            self._add(np.concatenate(keys), np.array(sizes))
            self._batches += len(block)
            self._samples += sum(samples)
            report(sum(census.uses for census in self._censuses))

    def _add(self, keys: Array, sizes: Array) -> None:
        count, size = sizes.shape
        tables = np.repeat(np.tile(np.arange(size, dtype=np.int16), count), sizes.flat)
        to_hashes(hashes := keys + (tables + np.int64(1)) * CACHE_SALT)
        distinct = Distinct(hashes, np.append(0, np.cumsum(sizes)))
        self._distinct += np.diff(distinct.bounds).reshape(sizes.shape).sum(0)
        repeats, is_last = distinct.repeats[distinct.inverse], np.zeros(len(keys), bool)
        is_last[distinct.last] = True
        by_table = np.split(np.argsort(tables, kind="stable"), np.cumsum(sizes.sum(0)))
        for census, places in zip(self._censuses, by_table, strict=False):
            census.add(hashes[places], repeats[places])
        batches = np.repeat(np.arange(count, dtype=np.int32), sizes.sum(1))
        uses = Uses(hashes, batches, tables, is_last)
        for cache in self._caches:
            cache.run(uses := uses.share(cache.rate), count, len(keys) / count)

    def workload(self, name: str, dim: int, batch_size: int) -> Workload:
        if not (uses := np.array([census.uses for census in self._censuses])).any():
            raise BadValueError(f"{name} has no keys; if they are strings, add --key-type str")
        rows = np.array([census.rows for census in self._censuses])
        whole = np.array([[census.first_misses for census in self._censuses], rows, rows])
        full = [cache for cache in self._caches if cache.overflowed and cache.capacity < rows.sum()]
        full.sort(key=lambda cache: cache.capacity)
        empty = np.array([uses, self._distinct, 0 * rows])
        totals = np.array([empty, *(cache.totals() for cache in full), whole])
        totals = totals.clip(np.minimum(empty, whole), np.maximum(empty, whole))
        # Sampling must not let a larger cache miss more, nor move the figures that matter most.
        misses = totals[:, :2]
        for i in (i for i, cache in enumerate(full, 1) if cache in self._exact):
            misses[:i] = np.maximum(misses[:i], misses[i])
        misses[:] = np.minimum.accumulate(misses)
        batch_size = min(batch_size, self._samples)
        batches = self._samples / batch_size
        points = Point(1 - misses[:, 0] / uses.clip(1), misses[:, 1] / batches, totals[:, 2])
        curves = Curves(np.array([0, *(cache.capacity for cache in full), rows.sum()]), points)
        tables, distinct = [], (self._distinct / batches).tolist()
        for table, census, per_batch in zip(self._names, self._censuses, distinct, strict=True):
            ids, skew, drift = census.uses / self._samples, census.skew(), census.drift()
            tables.append(TableLoad(table, census.rows, dim, ids, per_batch, skew, drift))
        return Workload(name, tables, batch_size, None, curves, self._samples, False)
