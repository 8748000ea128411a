"""Parquet: one file, or a folder of parts as Spark writes it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embertier.errors import BadValueError
from embertier.formats import cells, columns
from embertier.formats.batches import Batch, Export, Reading, batch_rows
from embertier.formats.columns import Kind
from embertier.kernels.layout import Array
from embertier.search.attributes import LISTS, TEXTS


def parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(part for part in path.rglob("*.parquet") if part.name[0] not in "._")


def _kind(kind: Any) -> Kind:
    if isinstance(kind, pa.DictionaryType):
        return _kind(kind.value_type)
    if isinstance(kind, LISTS):
        return Kind.LIST if _kind(kind.value_type) in (Kind.WHOLE, Kind.NUMBER) else Kind.OTHER
    if kind in TEXTS:
        return Kind.TEXT
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return Kind.NUMBER
    return Kind.WHOLE if pa.types.is_integer(kind) else Kind.OTHER


def _place(before: int, name: str, i: int) -> str:
    return f"row {before + i + 1}, column {name!r}"


def _values(column: Any, place: cells.Place, per_row: int = 1) -> Array:
    if column.null_count:
        raise BadValueError(f"{place(pc.index(column.is_null(), True).as_py() // per_row)} is null")
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    values: Array = column.to_numpy(zero_copy_only=False)
    return values.astype(np.float64) if pa.types.is_decimal(column.type) else values


def blocks(files: list[Path], names: list[str] | None, size: int) -> Iterator[Any]:
    """Without these options, a whole row group would be held in memory."""
    for part in files:
        with pq.ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as file:
            yield from filter(len, file.iter_batches(size, columns=names, use_threads=False))


def _pandas_index(schema: Any, rows: int) -> tuple[list[str], range | None]:
    """The names of a DataFrame's index. One that counts evenly is no column, but only a range."""
    levels = (schema.pandas_metadata or {}).get("index_columns", [])
    if len(levels) != 1 or isinstance(levels[0], str):
        return levels, None
    span, name = range(*(levels[0][part] for part in ("start", "stop", "step"))), levels[0]["name"]
    if len(span) != rows or (span == range(rows) and name is None):
        return [], None
    return ["__index_level_0__" if name is None else str(name)], span


def read(path: Path, reading: Reading) -> Iterator[Batch]:
    files = parts(path)
    schemas = [pq.read_schema(part) for part in files]
    schema = schemas[0]
    if any(other.names != schema.names for other in schemas):
        raise BadValueError("its parts have different columns")
    total = reading.total = sum(pq.read_metadata(part).num_rows for part in files)
    kinds = list(map(_kind, schema.types))
    indexed, span = _pandas_index(schema, total)
    spanned = [] if span is None else indexed
    key, values = columns.choose(
        [*schema.names, *spanned], kinds + [Kind.WHOLE] * len(spanned), reading, indexed
    )
    values = [i for i in values if i < len(kinds)]
    if key == len(kinds):
        key = None
    else:
        span = None
    names = [schema.names[i] for i in values]
    as_lists, dim, before = kinds[values[0]] == Kind.LIST, len(values), 0
    for block in blocks(files, names, 1) if as_lists else ():
        dim = len(block[0][0].as_py() or ())
        break
    wanted = names if key is None else [*names, schema.names[key]]
    for block in blocks(files, wanted, batch_rows(dim)):
        places = {name: partial(_place, before, name) for name in wanted}
        if as_lists:
            items = cells.flatten(block[names[0]], dim, places[names[0]])
            rows = _values(items, places[names[0]], dim).reshape(-1, dim)
        else:
            rows = np.stack([_values(block[name], places[name]) for name in names], axis=1)
        if span is not None:
            yield Batch(span.start + span.step * np.arange(before, before + len(rows)), rows)
        else:
            yield Batch(
                None if key is None else _values(block[wanted[-1]], places[wanted[-1]]), rows
            )
        before += len(rows)


def write(path: Path, table: Export) -> None:
    key_type = pa.string() if table.strings else pa.int64()
    schema = pa.schema({"key": key_type, "row": pa.list_(pa.float32(), table.dim)})
    with pq.ParquetWriter(path, schema, use_dictionary=False) as file:
        for keys, rows in table.batches():
            lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), table.dim)
            file.write_batch(pa.record_batch([keys, lists], schema=schema))
