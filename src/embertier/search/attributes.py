"""What is known of each key beside its row: a few Arrow tables, sorted by key, in mapped files.

Each write adds one, with all the columns of its keys, and takes in those of about its size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embertier.errors import BadTypeError, BadValueError
from embertier.kernels.layout import Array
from embertier.search.cells import Cells
from embertier.store.folder import Folder
from embertier.store.manifest import Blob

KEY, PREFIX = "key", "attributes."
MAX_COLUMNS = 1024
TEXTS = (pa.string(), pa.large_string(), pa.string_view())
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _stored_type(kind: Any, name: str, inner: bool = False) -> Any:
    types = pa.types
    if types.is_dictionary(kind):
        return _stored_type(kind.value_type, name, inner)
    if kind in TEXTS:
        return pa.large_string()
    if types.is_decimal(kind) or types.is_float16(kind):
        return pa.float64()
    if isinstance(kind, LISTS) and not inner:
        return pa.large_list(_stored_type(kind.value_type, name, True))
    plain = types.is_integer, types.is_floating, types.is_boolean, types.is_null
    if any(test(kind) for test in (*plain, types.is_timestamp, types.is_date)):
        return kind
    raise BadTypeError(
        f"the attribute {name!r} has {kind}; it may have integers, floats, strings, booleans, "
        "timestamps, dates, or lists of one of these"
    )


def check_types(columns: Mapping[str, Any]) -> str:
    """Refuse Arrow columns that cannot be attributes, and say what the others hold."""
    cells = {name: Cells(_stored_type(own.type, name)) for name, own in columns.items()}
    return ", ".join(f"{name} ({own.holding})" for name, own in cells.items())


def _stored(column: Any, name: str) -> Any:
    column = column.cast(_stored_type(column.type, name))
    return (
        pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column
    )


@dataclass
class _Layer:
    name: str
    table: Any

    def __post_init__(self) -> None:
        self.keys: Array = self.table[KEY].to_numpy()


def _newest(tables: Sequence[Any], schema: Any) -> Any:
    """Each key's last row, in order of key."""
    whole = pa.concat_tables([schema.empty_table(), *tables], promote_options="permissive")
    _, lasts = np.unique(whole[KEY].to_numpy()[::-1], return_index=True)
    return whole.take(len(whole) - 1 - lasts).combine_chunks()


class Attributes:
    """It never changes. Files that `earlier` has read are not read again."""

    def __init__(
        self, folder: Folder, files: Mapping[str, Blob], earlier: "Attributes | None" = None
    ) -> None:
        known = earlier._layers if earlier else {}
        self._layers: dict[Blob, _Layer] = {}
        for name in sorted(name for name in files if name.startswith(PREFIX)):
            if (blob := files[name]) not in known:
                content = pa.py_buffer(folder.map(blob.name, blob.size).whole(blob.crc))
                self._layers[blob] = _Layer(name, pa.ipc.open_file(content).read_all())
            else:
                self._layers[blob] = known[blob]
        schemas = [layer.table.schema for layer in self._layers.values()]
        self._schema = schemas[-1] if schemas else pa.schema({KEY: pa.int64()})
        self.types: dict[str, Any] = {f.name: f.type for f in self._schema if f.name != KEY}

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
            for name, own in zip(names, pieces, strict=True):
                if name in layer.table.column_names:
                    own += layer.table[name].take(rows).cast(self.types[name]).chunks
                else:
                    own.append(pa.nulls(len(rows), self.types[name]))
        return [pa.concat_arrays(own).take(order) for own in pieces]

    def differences(self, other: "Attributes") -> Array:
        """All the keys that may differ, once each."""
        layers = self._layers | other._layers
        odd = [layers[blob].keys for blob in self._layers.keys() ^ other._layers.keys()]
        return np.unique(np.concatenate([np.empty(0, np.int64), *odd]))

    def written(self, keys: Array, columns: Mapping[str, Any]) -> dict[str, memoryview | None]:
        """The change to the files that sets some columns for some keys."""
        given = {name: _stored(column, name) for name, column in columns.items()}
        types = self.types | {name: self._widened(name, own) for name, own in given.items()}
        for name, own in given.items():
            given[name] = (
                own.cast(types[name])
                if own.null_count < len(own)
                else pa.nulls(len(own), types[name])
            )
        if len(types) > MAX_COLUMNS:
            raise BadValueError(f"an index has room for {MAX_COLUMNS} attributes, not {len(types)}")
        others = [name for name in self.types if name not in given]
        kept = dict(zip(others, self.take(keys, others), strict=True)) if others else {}
        layers, size = list(self._layers.values()), len(keys)
        while layers and len(layers[-1].keys) <= 2 * size:
            size += len(layers.pop().keys)
        return self._merged(len(layers), pa.table({KEY: keys, **given, **kept}), types)

    def compacted(self) -> dict[str, memoryview | None]:
        """The change to the files that leaves no replaced value in them."""
        return (
            self._merged(0, self._schema.empty_table(), self.types) if len(self._layers) > 1 else {}
        )

    def _merged(
        self, first: int, table: Any, types: Mapping[str, Any]
    ) -> dict[str, memoryview | None]:
        taken, sink = list(self._layers.values())[first:], pa.BufferOutputStream()
        table = _newest(
            [*(own.table for own in taken), table], pa.schema({KEY: pa.int64(), **types})
        )
        with pa.ipc.new_file(sink, table.schema) as file:
            file.write_table(table)
        change: dict[str, memoryview | None] = {own.name: None for own in taken}
        return change | {f"{PREFIX}{first:02}": memoryview(sink.getvalue())}

    def _widened(self, name: str, column: Any) -> Any:
        """A type that holds the old values and the new, as when floats join integers."""
        old = self.types.get(name, column.type)
        if old == column.type or column.null_count == len(column):
            return old
        try:
            schemas = [pa.schema({name: kind}) for kind in (old, column.type)]
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            tables = [own.table for own in self._layers.values() if name in own.table.column_names]
            for values in (column, *(table[name] for table in tables)):
                values.cast(kind)
        except pa.ArrowException:
            raise BadTypeError(
                f"the attribute {name!r} has {old}, and cannot take these values of {column.type}"
            ) from None
        return kind
