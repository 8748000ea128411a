"""Vectors in typed columns: Parquet, a folder of its parts, Arrow or JSON."""

import itertools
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
from embertier.formats.cells import LISTS, TEXTS, Kind
from embertier.formats.columnar import blocks, describe, in_order
from embertier.formats.tabular import TableFile
from embertier.kernels.layout import Array

_SPARK_VECTOR = {
    "type": pa.int64(),
    "size": pa.int64(),
    "indices": pa.list_(pa.int64()),
    "values": pa.list_(pa.float64()),
}


def _kind(kind: Any) -> Kind:
    if isinstance(kind, pa.DictionaryType):
        return _kind(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType) and len(kind.shape) == 1:
        return _kind(kind.storage_type)
    if pa.types.is_struct(kind) and {"type", "values"} <= {f.name for f in kind} <= {
        *_SPARK_VECTOR
    }:
        return Kind.VECTOR
    if isinstance(kind, LISTS):
        return Kind.VECTOR if _kind(kind.value_type) in columns.NUMERIC else Kind.OTHER
    if kind in TEXTS:
        return Kind.TEXT
    if pa.types.is_decimal(kind):
        return Kind.FRACTION if kind.scale else Kind.WHOLE
    if pa.types.is_floating(kind):
        return Kind.FRACTION
    return Kind.WHOLE if pa.types.is_integer(kind) else Kind.OTHER


def _check_dims(dims: Array, dim: int, place: cells.Place) -> None:
    if len(wrong := np.flatnonzero(dims != dim)):
        raise BadValueError(f"{place(int(wrong[0]))}: expected {dim} values, not {dims[wrong[0]]}")


def flatten(lists: Any, dim: int, place: cells.Place) -> Any:
    """The items of lists that must all have `dim` of them."""
    _check_dims(pc.list_value_length(lists).fill_null(0).to_numpy(), dim, place)
    return lists.flatten()


def _values(column: Any, place: cells.Place, per_row: int = 1) -> Array:
    if column.null_count:
        raise BadValueError(f"{place(cells.first(column.is_null()) // per_row)} is null")
    column = cells.decoded(column)
    if pa.types.is_decimal(column.type) and not column.type.scale:  # as warehouses keep integers
        column = column.cast(pa.int64())
    values: Array = column.to_numpy(zero_copy_only=False)
    return values.astype(np.float64) if pa.types.is_decimal(column.type) else values


def _spark_rows(vectors: Any, dim: int, place: cells.Place) -> Array:
    """Spark ML keeps each vector dense (type 1) or sparse, whichever is smaller."""
    fields = dict(zip((field.name for field in vectors.type), vectors.flatten(), strict=True))
    kinds, sizes, indices, values = (  # in JSON, fields that are null are left out
        fields.get(name, pa.nulls(len(vectors))).cast(kind) for name, kind in _SPARK_VECTOR.items()
    )
    is_dense = _values(kinds, place) == 1
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    _check_dims(np.where(is_dense, counts, sizes.fill_null(0)), dim, place)
    row_of = np.repeat(np.arange(len(vectors)), counts)
    column_of = np.arange(len(row_of)) - (np.cumsum(counts) - counts)[row_of]
    listed = indices.filter(~is_dense).flatten().to_numpy()
    if len(listed) != counts[~is_dense].sum() or ((listed < 0) | (listed >= dim)).any():
        raise BadValueError(f"{place(0)} or a later one: a sparse vector's indices do not fit it")
    column_of[~is_dense[row_of]] = listed
    rows = np.zeros((len(vectors), dim))
    rows[row_of, column_of] = _values(values.flatten(), lambda i: place(int(row_of[i])))
    return rows


def _dim(cell: Any) -> int:
    if isinstance(cell, dict):
        return len(cell["values"] or ()) if cell["type"] == 1 else cell.get("size") or 0
    return len(cell or ())


def _rows(column: Any, dim: int, place: cells.Place) -> Array:
    column = getattr(column, "storage", column)
    if _kind(column.type) != Kind.VECTOR:
        raise BadValueError(f"{place(0)} or a later one is no list of numbers")
    if pa.types.is_struct(column.type):
        return _spark_rows(column, dim, place)
    return _values(flatten(column, dim, place), place, dim).reshape(-1, dim)


def _pandas_index(schemas: list[Any], sizes: list[int]) -> tuple[list[str], list[range]]:
    """The names of a DataFrame's index. One that counts evenly is no column, but only ranges."""
    levels = [(schema.pandas_metadata or {}).get("index_columns", []) for schema in schemas]
    if any(len(index) != 1 or isinstance(index[0], str) for index in levels):
        return [name for name in levels[0] if isinstance(name, str)], []
    spans = [range(level["start"], level["stop"], level["step"]) for (level,) in levels]
    if list(map(len, spans)) != sizes:  # then each part may tell the whole frame's
        spans = spans[:1] if len(spans[0]) == sum(sizes) else []
    name = levels[0][0]["name"]
    if not spans or (name is None and all(span == range(len(span)) for span in spans)):
        return [], []
    return ["__index_level_0__" if name is None else str(name)], spans


def _described(path: Path) -> tuple[list[Path], list[Any], list[int]]:
    """The parts that have rows, with their schemas and sizes."""
    parts = [part for part in path.rglob("*.parquet") if part.name[0] not in "._"]
    if path.is_dir() and not parts:
        raise BadValueError("a folder must hold HPS's key and emb_vector, or Parquet files")
    found = [(part, *describe(part)) for part in sorted(parts, key=in_order) or [path]]
    found = [entry for entry in found if entry[2]] or found
    for part, schema, _ in found:
        if odd := sorted(set(schema.names) ^ set(found[0][1].names)):
            raise BadValueError(
                f"its parts have different columns: only one of {found[0][0].name} and "
                f"{part.name} has {columns.listed(odd)}"
            )
    files, schemas, sizes = zip(*found, strict=True)
    return list(files), list(schemas), list(sizes)


def read(path: Path, reading: Reading) -> Iterator[Batch]:
    files, schemas, sizes = _described(path)
    schema, reading.total = schemas[0], sum(sizes)
    kinds = list(map(_kind, schema.types))
    indexed, spans = _pandas_index(schemas, sizes)
    spanned = indexed if spans else []
    key, values = columns.choose(
        [*schema.names, *spanned], kinds + [Kind.WHOLE] * len(spanned), reading, indexed
    )
    values, is_spanned = [i for i in values if i < len(kinds)], key == len(kinds)
    key, counted = None if is_spanned else key, itertools.chain(*spans)
    split = [folder for folder in files[0].relative_to(path).parent.parts if "=" in folder]
    if split and key is None and (is_spanned or reading.key_column is None):
        raise BadValueError(
            f"its rows were regrouped into folders such as {split[0]}, so their order gives no "
            f"keys; save the keys as a column in the files, or pass --key-column {columns.NO_KEY}"
        )
    names, dim = [schema.names[i] for i in values], len(values)
    for block in blocks(files[0], names, 1) if kinds[values[0]] == Kind.VECTOR else ():
        dim = _dim(block[0][0].as_py())
        break
    wanted = names if key is None else [*names, schema.names[key]]
    pieces = (block for file in files for block in blocks(file, wanted, batch_rows(dim)))
    found = (list(map(block.column, wanted)) for block in pieces)
    for batch in _batches(found, wanted, key is not None):
        keys = np.fromiter(counted, np.int64, len(batch.rows)) if is_spanned else batch.keys
        yield Batch(keys, batch.rows)


def read_typed(file: TableFile, reading: Reading) -> Iterator[Batch]:
    kinds = [_kind(column.type) for column in file.sample()]
    key, values = columns.choose(file.labels, kinds, reading)
    wanted = values if key is None else [*values, key]
    found = ([block.columns[i] for i in wanted] for block in file.blocks())
    return _batches(found, [file.labels[i] for i in wanted], key is not None)


def _batches(found: Iterator[list[Any]], names: list[str], has_keys: bool) -> Iterator[Batch]:
    """From blocks of the columns of values, or of one of lists, and then any keys."""
    before = dim = 0
    for block in found:
        places = [cells.counted("row", before, f", column {name!r}") for name in names]
        keys = _values(block.pop(), places.pop()) if has_keys else None
        if not before and _kind(block[0].type) == Kind.VECTOR:
            dim = _dim(block[0][0].as_py())
        if dim:
            yield Batch(keys, _rows(block[0], dim, places[0]))
        else:
            yield Batch(keys, np.stack([*map(_values, block, places)], 1))
        before += len(block[0])


def write(path: Path, table: Export, as_arrow: bool = False) -> None:
    key_type = pa.string() if table.strings else pa.int64()
    schema = pa.schema({"key": key_type, "row": pa.list_(pa.float32(), table.dim)})
    create = pa.ipc.new_file if as_arrow else partial(pq.ParquetWriter, use_dictionary=False)
    with create(str(path), schema) as file:
        for keys, rows in table.batches():
            lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), table.dim)
            file.write_batch(pa.record_batch([keys, lists], schema=schema))
