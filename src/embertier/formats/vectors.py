"""Importing and exporting a table, in the format that a file's name says."""

import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embertier.api.store import Store
from embertier.api.table import Table
from embertier.errors import BadValueError, Error
from embertier.formats import delimited, headerless, npy, parquet, safetensors, state_dict, words
from embertier.formats.batches import Batch, Export, Reading, batch_rows
from embertier.formats.cells import NotIntegers, are_text, as_type
from embertier.formats.sniff import sniff
from embertier.kernels.layout import Array

Reader = Callable[[Path, Reading], Iterator[Batch]]
Writer = Callable[[Path, Export], None]
_NOT_TEXT = "it is binary or in another encoding; save it as UTF-8 text"
_COMPRESSED = (".gz", ".bz2", ".zst")
# What libraries raise for a file that is not what its name says.
_MALFORMED = (
    *(ValueError, RuntimeError, EOFError, OSError),
    *(pa.ArrowException, zipfile.BadZipFile, zlib.error, struct.error),
)


def _read_text(path: Path, reading: Reading) -> Iterator[Batch]:
    layout = sniff(path, reading)
    read = words.read if layout.separator == " " else delimited.read
    return read(path, layout, reading)


_TEXT: dict[str, Writer] = {
    ".csv": partial(delimited.write, separator=","),
    ".tsv": partial(delimited.write, separator="\t"),
    **dict.fromkeys((".txt", ".glove", ".vec", ".w2v"), words.write),
}
_FORMATS: dict[str, tuple[Reader, Writer]] = {
    ".npy": (npy.read_npy, npy.write_npy),
    ".npz": (npy.read_npz, npy.write_npz),
    **dict.fromkeys((".parquet", ".pq"), (parquet.read, parquet.write)),
    ".safetensors": (safetensors.read, safetensors.write),
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), (state_dict.read, state_dict.write)),
    ".fvecs": (headerless.read_fvecs, headerless.write_fvecs),
    **{suffix: (_read_text, write) for suffix, write in _TEXT.items()},
}
_HPS = headerless.read_hps, headerless.write_hps


def _format(path: Path) -> tuple[Reader, Writer]:
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED and Path(path.stem).suffix.lower() in _TEXT:
        suffix = Path(path.stem).suffix.lower()
    if suffix not in _FORMATS:
        raise BadValueError(
            f"its name does not tell its format; end it in one of {' '.join(_FORMATS)}, "
            "or name a folder for HPS's format"
        )
    return _FORMATS[suffix]


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong with it."""
    try:
        yield
    except UnicodeDecodeError:
        raise BadValueError(f"{path}: {_NOT_TEXT}") from None
    except _MALFORMED as error:
        if isinstance(error, Error) and not isinstance(error, ValueError):
            raise  # the store's trouble, not the file's
        cause = getattr(error, "strerror", None) or str(error)
        if "UTF8" in cause:
            cause = _NOT_TEXT
        raise BadValueError(f"{path}: {cause}") from error


def _batches(path: Path, reading: Reading) -> Iterator[Batch]:
    if not path.is_dir():
        if not path.stat().st_size:
            raise BadValueError("it is empty")
        return _format(path)[0](path, reading)
    if all((path / name).exists() for name in (headerless.HPS_KEYS, headerless.HPS_ROWS)):
        return headerless.read_hps(path, reading)
    if not parquet.parts(path):
        raise BadValueError("a folder must hold HPS's key and emb_vector, or Parquet files")
    return parquet.read(path, reading)


def read_rows(path: Path, most: int) -> Array:
    """A file's first rows, without their keys."""
    parts: list[Array] = []
    with about(path):
        for batch in _batches(path, Reading("")):
            parts.append(np.array(batch.rows, np.float32))
            if sum(map(len, parts)) >= most:
                break
        if not sum(map(len, parts)):
            raise BadValueError("it has no rows")
        return np.concatenate(parts)[:most]


def _table_for(store: Store, batch: Batch, reading: Reading, dtype: str | None) -> Table:
    dim = batch.rows.shape[1]
    batch_rows(dim)
    if reading.table not in store:
        strings = batch.keys is not None and are_text(batch.keys)
        key_type = reading.key_type or ("str" if strings else "int")
        return store.create_table(reading.table, dim, dtype or "float32", key_type=key_type)
    table = store[reading.table]
    if dim != table.dim:
        raise BadValueError(f"its rows have {dim} values, but {table.name!r} has dim {table.dim}")
    return table


def _upsert(table: Table, batch: Batch, before: int) -> None:
    keys = np.arange(before, before + len(batch.rows)) if batch.keys is None else batch.keys
    keys = as_type(keys, table.key_type, lambda i: f"row {before + i + 1}")
    with np.errstate(over="ignore"):
        rows = batch.rows.astype(np.float32, copy=False)
    if len(bad := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
        raise BadValueError(
            f"row {before + bad[0] + 1} (key {keys[bad[0]]}) has a value that is NaN, infinite or "
            "too large for float32"
        )
    table.upsert(keys, rows)


def _repeats(batch: Batch) -> bool:
    return batch.keys is not None and len(set(batch.keys.tolist())) < len(batch.keys)


def import_file(
    store: Store, path: Path, reading: Reading, dtype: str | None, advance: Callable[[int], None]
) -> int:
    """Write a file's rows to a table, new or not, and return their number. Nothing is committed.

    The store must have no pending writes, because this may roll back and start again.
    """
    if reading.table in store:
        table = store[reading.table]
        if dtype not in (None, table.dtype) or reading.key_type not in (None, table.key_type):
            raise BadValueError(
                f"table {table.name!r} exists, with {table.dtype} rows and {table.key_type} keys; "
                "leave out --dtype and --key-type, or use another name"
            )
        reading.key_type = table.key_type
    count, held = 0, len(store[reading.table]) if reading.table in store else 0
    try:
        with about(path):
            for batch in _batches(path, reading):
                _upsert(_table_for(store, batch, reading, dtype), batch, count)
                count += len(batch.rows)
                new = len(store[reading.table]) - held
                if reading.keys_guessed and (_repeats(batch) if held else new < count):
                    raise BadValueError(
                        f"values repeat in {reading.keys_from}, so it may not hold the keys; "
                        "name them with --key-column, or pass --key-column none"
                    )
                advance(count)
            if reading.table not in store:
                raise BadValueError("it has no rows")
    except NotIntegers:
        store.rollback()
        reading.key_type = "str"
        reading.notes.clear()
        return import_file(store, path, reading, dtype, advance)
    if replaced := held + count - len(store[reading.table]):
        reading.notes.append(f"{replaced:,} rows replaced earlier ones with the same keys.")
    return count


def export_file(table: Export, path: Path) -> None:
    """Write beside the target and then rename, so that a failure leaves it as it was."""
    with about(path):
        _, write = _HPS if path.is_dir() or not path.suffix else _format(path)
        ours = {path / headerless.HPS_KEYS, path / headerless.HPS_ROWS}
        if path.is_dir() and set(path.iterdir()) - ours:
            raise BadValueError("it is a folder that holds other files than HPS's")
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as scratch:
            draft = Path(scratch) / ("draft" + "".join(path.suffixes[-2:]).lower())
            write(draft, table)
            if path.is_dir():
                for part in draft.iterdir():
                    part.replace(path / part.name)
            else:
                draft.replace(path)
