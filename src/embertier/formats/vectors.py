"""Importing and exporting a table, in the format that a file's name says."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embertier.api.store import Store
from embertier.api.table import Table
from embertier.errors import BadValueError
from embertier.formats import delimited, headerless, npy, parquet, safetensors, state_dict, word2vec
from embertier.formats.batches import Batch, Export, Reading, batch_rows
from embertier.formats.ids import NotIntegers, are_text, as_type
from embertier.formats.tabular import TEXT_FORMATS, about, check_format, format_of, kind_of_file
from embertier.formats.text import CODECS, NO_HINTS, Hints
from embertier.kernels.layout import Array

Reader = Callable[[Path, Reading], Iterator[Batch]]
Writer = Callable[[Path, Export], None]
_write_arrow = partial(parquet.write, as_arrow=True)
_FASTTEXT = (793712314).to_bytes(4, "little")


def _read_bin(path: Path, reading: Reading) -> Iterator[Batch]:
    """Torch, word2vec and big-ann all call their files .bin, but each begins in its own way."""
    with pa.input_stream(str(path)) as file:
        head = file.read(32)
    if word2vec.COUNTS_LINE.match(head):
        reading.hints.tell(f"Reading {path} as binary word2vec.")
        return word2vec.read(path, reading)
    value_bytes = headerless.big_ann_value_bytes(path)
    if value_bytes == 4:
        if 0 < np.frombuffer(head[8:], "<u4").max() < 1 << 23:  # as floats, all below 1e-38
            raise BadValueError("its values seem to be int32; if they are not, pass --format fbin")
        reading.hints.tell(f"Reading {path} as big-ann's rows, taking the values for float32.")
        return headerless.read_big_ann(path, reading, "<f4")
    if head.startswith(state_dict.MAGICS):
        reading.hints.tell(f"Reading {path} as a file of torch.")
        return state_dict.read(path, reading)
    if value_bytes == 1:
        raise BadValueError("its bytes may have signs or not; pass --format i8bin or u8bin")
    if head.startswith(_FASTTEXT):
        raise BadValueError("it is a fastText model; import the .vec file of its vectors")
    raise BadValueError(
        "it is cut short, or is none of torch's, word2vec's and big-ann's .bin files; "
        "say what it is with --format"
    )


BINARY: dict[str, tuple[Reader, Writer | None]] = {
    "npy": (npy.read_npy, npy.write_npy),
    "npz": (npy.read_npz, npy.write_npz),
    **dict.fromkeys(("parquet", "pq"), (parquet.read, parquet.write)),
    **dict.fromkeys(("arrow", "feather", "ipc"), (parquet.read, _write_arrow)),
    "safetensors": (safetensors.read, safetensors.write),
    **dict.fromkeys(("pt", "pth", "ckpt"), (state_dict.read, state_dict.write)),
    "bin": (_read_bin, state_dict.write),
    "fvecs": (partial(headerless.read_vecs, dtype="<f4"), headerless.write_fvecs),
    "bvecs": (partial(headerless.read_vecs, dtype="u1"), None),
    "fbin": (partial(headerless.read_big_ann, dtype="<f4"), headerless.write_fbin),
    "f16bin": (partial(headerless.read_big_ann, dtype="<f2"), None),
    "u8bin": (partial(headerless.read_big_ann, dtype="u1"), None),
    "i8bin": (partial(headerless.read_big_ann, dtype="i1"), None),
}
_FORMATS: dict[str, tuple[Reader, Writer | None]] = {
    **dict.fromkeys((*TEXT_FORMATS, "emb"), (delimited.read, None)),
    "csv": (delimited.read, partial(delimited.write_table, separator=",")),
    "tsv": (delimited.read, partial(delimited.write_table, separator="\t")),
    **dict.fromkeys(("txt", "glove", *delimited.WORD2VEC), (delimited.read, delimited.write_words)),
    **BINARY,
}


def _batches(path: Path, reading: Reading) -> Iterator[Batch]:
    check_format(reading.hints.format, _FORMATS)
    name = format_of(path, reading.hints)
    with suppress(ValueError, OSError):  # its reader will say what is wrong
        may_differ = name not in BINARY and path.is_file()
        if may_differ and (kind := kind_of_file(path, reading.hints)) != "text":
            name = "json" if "JSON" in kind else kind.lower()
    read: Reader
    if all((path / part).exists() for part in (headerless.HPS_KEYS, headerless.HPS_ROWS)):
        name, read = "a folder of HPS", headerless.read_hps
    elif path.is_dir():
        name, read = "a folder of Parquet files", parquet.read
    elif not path.stat().st_size:
        raise BadValueError("it is empty")
    elif name not in _FORMATS:
        raise BadValueError(
            f"its name does not tell its format; give --format one of {', '.join(_FORMATS)}"
        )
    elif name in BINARY and name != "bin" and path.suffix.lower() in CODECS:
        raise BadValueError(f"unpack it first: the format {name} cannot be read compressed")
    else:
        read = _FORMATS[name][0]
    if read not in (delimited.read, _read_bin):
        reading.hints.tell(f"Reading {path} as {name}.")
    return read(path, reading)


def _writer(path: Path) -> Writer:
    if path.is_dir() or not path.suffix:
        return headerless.write_hps
    name = format_of(path, NO_HINTS)
    is_packed = name != path.suffix[1:].lower()
    can_pack = name not in BINARY and path.suffix.lower() in (".gz", ".bz2", ".lz4", ".zst")
    if (write := _FORMATS.get(name, (None, None))[1]) and (can_pack or not is_packed):
        return write
    written = " ".join(f".{name}" for name, (_, write) in _FORMATS.items() if write)
    raise BadValueError(
        f"its name tells no format that can be written; end it in one of {written}, "
        "or name a folder for HPS's format"
    )


def read_rows(path: Path, most: int, hints: Hints = NO_HINTS) -> Array:
    """A file's first rows, without their keys."""
    parts: list[Array] = []
    with about(path):
        for batch in _batches(path, Reading("", key_type="str", hints=hints)):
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
        write = _writer(path)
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
