"""What is known of each key beside its row: a few Arrow tables, sorted by key, in mapped files.

Each write adds one, with all the columns of its keys, and takes in those of about its size.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadTypeError, BadValueError, check_format
from embertier.kernels.layout import Array
from embertier.search.cells import Cells
from embertier.search.decimals import decimal_type
from embertier.search.widening import (
    converted,
    has_decimals,
    stays_float32,
    wider_types,
    without_decimals,
)
from embertier.store.files.folder import Folder
from embertier.store.files.listings import Blob

KEY, PREFIX = "key", "attributes."
MAX_COLUMNS = 1024
Change = dict[str, memoryview | None]  # to some files, by name: new content, or None to remove one
_FORMAT = 2  # that of a file with decimals, which says so. The others are of format 1
TEXTS = (pa.string(), pa.large_string(), pa.string_view())
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _stored_type(kind: Any, name: str, inner: bool = False) -> Any:
    types = pa.types
    if types.is_dictionary(kind):
        return _stored_type(kind.value_type, name, inner)
    if kind in TEXTS:
        return pa.large_string()
    if types.is_decimal(kind):
        return decimal_type(max(kind.precision - kind.scale, 0), max(kind.scale, 0))
    if types.is_float16(kind):
        return pa.float64()
    if isinstance(kind, LISTS) and not inner:
        return pa.large_list(_stored_type(kind.value_type, name, True))
    plain = types.is_integer, types.is_floating, types.is_boolean, types.is_null
    if any(test(kind) for test in (*plain, types.is_timestamp, types.is_date)):
        return kind
    raise BadTypeError(
        f"the attribute {name!r} has {kind}; it may have integers, decimals, floats, strings, "
        "booleans, timestamps, dates, or lists of one of these"
    )


def check_types(columns: Mapping[str, Any]) -> str:
    """Refuse Arrow columns that cannot be attributes, and say what the others hold."""
    by_name = {name: Cells(_stored_type(column.type, name)) for name, column in columns.items()}
    return ", ".join(f"{name} ({cells.holding})" for name, cells in by_name.items())


def _stored(column: Any, name: str) -> Any:
    column = converted(column, _stored_type(column.type, name))
    is_float = pa.types.is_floating(column.type)
    return pc.if_else(pc.is_nan(column), None, column) if is_float else column


@dataclass
class _Layer:
    name: str
    table: Any

    def __post_init__(self) -> None:
        self.keys: Array = self.table[KEY].to_numpy()
        self.names = set(self.table.column_names)


def _read(folder: Folder, blob: Blob) -> Any:
    """A file's checksum is checked once for as long as it is mapped, whoever asks for it."""
    file = folder.map(blob.name, blob.size)
    file.check_size()
    content, file.checked = file.view() if file.checked else file.whole(blob.crc), True
    table = pa.ipc.open_file(pa.py_buffer(content)).read_all()
    check_format(file.path, int((table.schema.metadata or {}).get(b"format", 1)), _FORMAT)
    return table


def _in_type(table: Any, name: str, kind: Any) -> Any:
    is_there = table.schema.get_field_index(name) >= 0
    return converted(table[name], kind) if is_there else pa.nulls(len(table), kind)


def _newest(tables: Sequence[Any], types: Mapping[str, Any]) -> Any:
    """Each key's last row, in order of key."""
    types = {KEY: pa.int64(), **types}
    whole = pa.concat_tables(
        pa.table({name: _in_type(table, name, kind) for name, kind in types.items()})
        for table in tables
    )
    _, lasts = np.unique(whole[KEY].to_numpy()[::-1], return_index=True)
    return whole.take(len(whole) - 1 - lasts).combine_chunks()


class Attributes:
    """It never changes. Files that `earlier` has opened are not opened again."""

    def __init__(
        self, folder: Folder, files: Mapping[str, Blob], earlier: "Attributes | None" = None
    ) -> None:
        known = earlier._layers if earlier else {}
        self._layers: dict[Blob, _Layer] = {}
        for name in sorted(name for name in files if name.startswith(PREFIX)):
            blob = files[name]
            self._layers[blob] = known.get(blob) or _Layer(name, _read(folder, blob))
        schemas = [layer.table.schema for layer in self._layers.values()]
        self._schema = schemas[-1] if schemas else pa.schema({KEY: pa.int64()})
        self.types: dict[str, Any] = {f.name: f.type for f in self._schema if f.name != KEY}

    @cached_property
    def _by_folded_name(self) -> dict[str, str | None]:
        names: dict[str, str | None] = {}
        for name in (KEY, *self.types):
            names[name.casefold()] = None if name.casefold() in names else name
        return names

    def named(self, spelling: str) -> str | None:
        """The column that a filter means. As in SQL, case matters only if it tells two apart."""
        if spelling in self.types or spelling == KEY:
            return spelling
        return self._by_folded_name.get(spelling.casefold())

    def take(self, keys: Array, names: Sequence[str]) -> list[Any]:
        """An Arrow array for each name, with null where nothing is known."""
        pieces = [[pa.nulls(1, self.types[name])] for name in names]
        order, size = np.zeros(len(keys), np.int64), 1
        left = np.argsort(keys)  # sorted keys are found several times faster
        for layer in reversed(self._layers.values()):
            rows = np.searchsorted(layer.keys, keys[left]).clip(max=len(layer.keys) - 1)
            found = layer.keys[rows] == keys[left] if len(layer.keys) else np.zeros(len(left), bool)
            rows = rows[found]
            order[left[found]], left = np.arange(size, size := size + len(rows)), left[~found]
            for name, parts in zip(names, pieces, strict=True):
                if name in layer.names:
                    parts += converted(layer.table[name].take(rows), self.types[name]).chunks
                else:
                    parts.append(pa.nulls(len(rows), self.types[name]))
        return [pa.concat_arrays(parts).take(order) for parts in pieces]

    def shown(self, keys: Array, names: Sequence[str]) -> list[Any]:
        """As `take`, with the nearest floats for decimals."""
        return list(map(without_decimals, self.take(keys, names)))

    def differences(self, other: "Attributes") -> Array:
        """All the keys that may differ, once each."""
        layers = self._layers | other._layers
        unshared = [layers[blob].keys for blob in self._layers.keys() ^ other._layers.keys()]
        return np.unique(np.concatenate([np.empty(0, np.int64), *unshared]))

    def written(self, keys: Array, columns: Mapping[str, Any]) -> Change:
        """The change to the files that sets some columns for some keys."""
        given = {name: _stored(column, name) for name, column in columns.items()}
        types = self.types | {name: self._widened(name, column) for name, column in given.items()}
        for name, column in given.items():
            kind, is_null = types[name], column.null_count == len(column)
            given[name] = pa.nulls(len(column), kind) if is_null else converted(column, kind)
        if len(types) > MAX_COLUMNS:
            raise BadValueError(f"an index has room for {MAX_COLUMNS} attributes, not {len(types)}")
        others = [name for name in self.types if name not in given]
        kept = dict(zip(others, self.take(keys, others), strict=True)) if others else {}
        layers, size = list(self._layers.values()), len(keys)
        while layers and len(layers[-1].keys) <= 2 * size:
            size += len(layers.pop().keys)
        tables = [*self._tables(len(layers)), pa.table({KEY: keys, **given, **kept})]
        return self._replaced(len(layers), _newest(tables, types))

    def compacted(self) -> Change:
        """The change to the files that leaves no replaced value, and no key with only nulls."""
        table = _newest([self._schema.empty_table(), *self._tables(0)], self.types)
        has_value = np.zeros(len(table), bool)
        for name in self.types:
            has_value |= np.asarray(table[name].is_valid())
        if len(self._layers) <= 1 and has_value.all():
            return {}
        return self._replaced(0, table.filter(has_value))

    def _tables(self, first: int) -> list[Any]:
        return [layer.table for layer in self._layers.values()][first:]

    def _replaced(self, first: int, table: Any) -> Change:
        taken, sink = list(self._layers.values())[first:], pa.BufferOutputStream()
        if any(map(has_decimals, table.schema.types)):
            table = table.replace_schema_metadata({"format": str(_FORMAT)})
        with pa.ipc.new_file(sink, table.schema) as file:
            file.write_table(table)
        removed: Change = {layer.name: None for layer in taken}
        return removed | {f"{PREFIX}{first:02}": memoryview(sink.getvalue())}

    def _widened(self, name: str, column: Any) -> Any:
        """A type that holds the old values and the new, as when floats join integers."""
        old = self.types.get(name, column.type)
        if old == column.type or column.null_count == len(column) or stays_float32(old, column):
            return old
        held = [layer.table[name] for layer in self._layers.values() if name in layer.names]
        for kind in wider_types(old, column.type):
            with suppress(pa.ArrowException):
                for values in (column, *(held if kind != old else ())):
                    converted(values, kind)
                return kind
        raise BadTypeError(
            f"the attribute {name!r} has {old}, and cannot take these values of {column.type}; "
            "convert them, or give them another name"
        )
