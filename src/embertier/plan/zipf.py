"""A workload that is described and not recorded: ids are drawn independently, by Zipf's law."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embertier.api.values import check_name, real_number
from embertier.errors import BadValueError
from embertier.kernels.layout import MAX_DIM, Array
from embertier.plan import descriptions
from embertier.plan.workload import LOG_BATCH, MAX_TABLES, Curves, Dense, Point, TableLoad, Workload
from embertier.store.options import whole_number

SKEW = 1.05
_SHARED = "rows", "dim", "ids_per_sample", "skew"
_MOST_ROWS, _MOST_UNITS = 1 << 50, 1 << 16
# The policy hits as often as the best fixed set of this share of its rows.
_EARNED = 0.8


class Described(NamedTuple):
    name: str
    rows: int
    dim: int
    ids_per_sample: float = 1
    skew: float = SKEW


def _bands(table: Described) -> Array:
    """Rows of about equal popularity: how many, and each one's uses in a sample."""
    edges = np.unique(np.geomspace(1, table.rows + 1, 200).round())
    sizes, weights = np.diff(edges), ((edges[:-1] + edges[1:] - 1) / 2) ** -table.skew
    return np.array([sizes, weights * table.ids_per_sample / (sizes @ weights)])


def draw(table: Described, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Row numbers, of which the lowest are the most popular."""
    sizes, rates = _bands(table)
    ends = np.cumsum(sizes)
    shares = np.cumsum(sizes * rates) / table.ids_per_sample
    numbers = np.interp(random.random(shape), np.append(0, shares), np.append(0, ends))
    return np.asarray(numbers, np.int64).clip(max=table.rows - 1)


def workload(name: str, given: Sequence[Described], batch: int, dense: Dense | None) -> Workload:
    bands = list(map(_bands, given))
    owners = np.repeat(np.arange(len(given)), [band.shape[1] for band in bands])
    sizes, rates = np.hstack(bands)
    order = np.argsort(-rates, kind="stable")
    sizes, rates, owners = sizes[order], rates[order], owners[order]
    seen, before, rows = -np.expm1(-rates * batch), np.cumsum(sizes) - sizes, sizes.sum()

    def by_table(values: Array) -> Array:
        return np.bincount(owners, values, len(given))

    def point(capacity: float) -> list[Array]:
        held = (capacity - before).clip(0, sizes)
        earned = (_EARNED * capacity - before).clip(0, sizes)
        # The rest of the room goes to any of the other rows.
        left = (sizes - earned) * (rows - capacity) / (rows - _EARNED * capacity)
        missed = by_table(left * rates) / by_table(sizes * rates)
        return [1 - missed, by_table(left * seen), by_table(held)]

    shares = np.append(np.geomspace(1 / rows, 0.5, 80), np.linspace(0.55, 1, 10))
    capacities = np.unique(np.append(0, rows * shares).round())
    points = Point(*np.array(list(map(point, capacities))).swapaxes(0, 1))
    tables = [
        TableLoad(table.name, table.rows, table.dim, table.ids_per_sample, keys, table.skew, None)
        for table, keys in zip(given, points.fetched[0].tolist(), strict=True)
    ]
    return Workload(name, tables, batch, dense, Curves(capacities, points))


def _tables(given: Any, number: int, usual: dict[str, Any], forced: dict[str, Any]) -> list[Any]:
    where = f"table {number}"
    given = usual | descriptions.section(given, where, ("name", "count", *_SHARED)) | forced
    descriptions.section(given, where, given, "rows", "dim")
    name, count, rows = given.get("name", f"t{number}"), given.get("count"), given["rows"]
    check_name(name, "table")
    rows = int(rows) if isinstance(rows, float) and rows.is_integer() else rows  # as in 1e9
    table = Described(
        name,
        whole_number(rows, f"rows of {name}", 1, _MOST_ROWS),
        whole_number(given["dim"], f"dim of {name}", 1, MAX_DIM),
        real_number(given.get("ids_per_sample", 1), f"ids_per_sample of {name}", 1e-6, 1e6),
        real_number(given.get("skew", SKEW), f"skew of {name}", 0, 8),
    )
    if count is None:
        return [table]
    numbers = range(whole_number(count, f"count of {name}", 1, MAX_TABLES))
    return [table._replace(name=f"{name}{i + 1}") for i in numbers]


def _dense(given: Any) -> Dense:
    given = descriptions.section(given, "[dense]", [field.name for field in fields(Dense)])
    for name, value in given.items():
        if name == "interaction":
            if value not in ("dot", "dcn"):
                raise BadValueError(f'interaction must be "dot" or "dcn", not {value!r}')
        elif name in ("bottom", "top"):
            sizes = value if isinstance(value, list) else [value]
            given[name] = tuple(whole_number(n, f"a size in {name}", 1, _MOST_UNITS) for n in sizes)
        else:
            whole_number(value, name, name != "features", _MOST_UNITS)
    return Dense(**given)


def read(path: str | Path, dim: int | None, batch_size: int | None) -> Workload:
    known = "name", "assumptions", "batch_size", "dense", "tables", *_SHARED
    given = descriptions.section(descriptions.read("workloads", path), str(path), known, "tables")
    if not (isinstance(given["tables"], list) and given["tables"]):
        raise BadValueError(f"{path} needs a [[tables]] section for each table")
    usual, forced = {n: given[n] for n in _SHARED if n in given}, {"dim": dim} if dim else {}
    tables = [t for i, g in enumerate(given["tables"], 1) for t in _tables(g, i, usual, forced)]
    if len({table.name for table in tables}) < len(tables) or len(tables) > MAX_TABLES:
        raise BadValueError(f"{path} may have up to {MAX_TABLES} tables, each with its own name")
    size = whole_number(batch_size or given.get("batch_size", LOG_BATCH), "batch_size", 1, 1 << 24)
    dense = _dense(given["dense"]) if "dense" in given else None
    result = workload(str(given["name"]), tables, size, dense)
    skews = ", ".join(f"{skew:g}" for skew in sorted({table.skew for table in tables}))
    result.assumptions = [f"Ids are assumed to follow Zipf {skews}, with no drift."]
    result.assumptions += [str(given["assumptions"])] if "assumptions" in given else []
    return result
