"""Formats that are bare numbers: fvecs, big-ann's fbin, and the folders of NVIDIA's HPS."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embertier.errors import BadValueError
from embertier.formats import tensors
from embertier.formats.batches import Batch, Export, Reading
from embertier.formats.tensors import Tensor
from embertier.kernels.layout import Array

HPS_KEYS, HPS_ROWS = "key", "emb_vector"


def read_vecs(path: Path, reading: Reading, dtype: str) -> Iterator[Batch]:
    """Each row is its dim as int32, then its values."""
    data: Array = np.memmap(path, np.uint8, "r")
    dim = int.from_bytes(data[:4].tobytes(), "little")
    if len(data) % (row_bytes := 4 + np.dtype(dtype).itemsize * dim):
        raise BadValueError(f"it is cut short or has another format: {len(data)} bytes, dim {dim}")
    records = data.reshape(-1, row_bytes)

    def take(start: int, stop: int) -> Array:
        if len(other := np.flatnonzero(records[start:stop, :4].view("<i4") != dim)):
            raise BadValueError(
                f"row {start + other[0] + 1} has not {dim} values, as the first has"
            )
        return records[start:stop, 4:].view(dtype)

    return tensors.read({"row": Tensor((len(records), dim), "f", take)}, reading)


def _check_numbered(table: Export, name: str) -> None:
    if not table.numbered:
        raise BadValueError(
            f"{name} has no place for keys, and this table's are not 0, 1, 2...; use .npz instead"
        )


def write_fvecs(path: Path, table: Export) -> None:
    _check_numbered(table, "fvecs")
    with path.open("wb") as file:
        for rows in table.row_batches():
            file.write(np.insert(rows.view("<i4"), 0, table.dim, axis=1).tobytes())


def _big_ann_shape(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:
        return int.from_bytes(file.read(4), "little"), int.from_bytes(file.read(4), "little")


def big_ann_value_bytes(path: Path) -> float:
    """The bytes of each value, if the file began as big-ann's do."""
    return (path.stat().st_size - 8) / (math.prod(_big_ann_shape(path)) or math.inf)


def read_big_ann(path: Path, reading: Reading, dtype: str) -> Iterator[Batch]:
    """The number of rows and the dim, as uint32, then all the values."""
    shape, size = _big_ann_shape(path), path.stat().st_size
    if size != (needed := 8 + math.prod(shape) * np.dtype(dtype).itemsize):
        raise BadValueError(
            f"it is cut short or has another format: it announces {shape[0]} rows of dim "
            f"{shape[1]}, which take {needed} bytes as {np.dtype(dtype)}, and it has {size}"
        )
    rows: Array = np.memmap(path, np.uint8, "r")[8:].view(dtype).reshape(shape)
    return tensors.read({"row": Tensor.of(rows)}, reading)


def write_fbin(path: Path, table: Export) -> None:
    _check_numbered(table, "fbin")
    with path.open("wb") as file:
        file.write(struct.pack("<II", table.count, table.dim))
        for rows in table.row_batches():
            file.write(rows.tobytes())


def read_hps(path: Path, reading: Reading) -> Iterator[Batch]:
    """The dim is not stored: it follows from the two sizes."""
    key_bytes, row_bytes = ((path / name).stat().st_size for name in (HPS_KEYS, HPS_ROWS))
    if not key_bytes or not row_bytes or key_bytes % 8 or row_bytes % (key_bytes // 2):
        raise BadValueError(
            f"{HPS_KEYS} has {key_bytes} bytes and {HPS_ROWS} has {row_bytes}, which is not one "
            "float32 row for each int64 key"
        )
    keys: Array = np.memmap(path / HPS_KEYS, "<i8", "r")
    rows: Array = np.memmap(path / HPS_ROWS, "<f4", "r").reshape(len(keys), -1)
    return tensors.read({HPS_KEYS: Tensor.of(keys), HPS_ROWS: Tensor.of(rows)}, reading)


def write_hps(path: Path, table: Export) -> None:
    if table.strings:
        raise BadValueError("HPS has only integer keys; pass --key-type int to export the hashes")
    path.mkdir()
    with (path / HPS_KEYS).open("wb") as key_file, (path / HPS_ROWS).open("wb") as row_file:
        for keys, rows in table.batches():
            key_file.write(keys.tobytes())
            row_file.write(rows.tobytes())
