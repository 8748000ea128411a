"""NumPy's .npy and .npz."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as header

from embertier.errors import BadValueError
from embertier.formats import tensors
from embertier.formats.batches import Batch, Export, Reading
from embertier.formats.tensors import Planned, Tensor
from embertier.kernels.layout import Array

_PICKLED = "it holds Python objects, which only unpickling could load; for strings use .astype(str)"


@contextmanager
def _reading_header() -> Iterator[None]:
    """A header is Python's syntax, and NumPy passes on whatever Python's parser raises."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        if "Python objects" in str(error):
            raise BadValueError(_PICKLED) from None
        raise BadValueError(f"it is cut short or is no .npy file ({error})") from None


def mapped(path: Path) -> Array:
    with _reading_header():
        array = header.open_memmap(path, "r")
    with path.open("rb") as file:
        file.seek(array.offset + array.nbytes)
        if file.read(len(header.MAGIC_PREFIX)) == header.MAGIC_PREFIX:
            raise BadValueError(
                "np.save wrote several arrays to it; join them, or name them with np.savez"
            )
    return array


def read_npy(path: Path, reading: Reading) -> Iterator[Batch]:
    """A matrix, or records with a field for the key and one for the row."""
    array = mapped(path)
    fields = {name: array[name] for name in array.dtype.names or ()} or {"row": array}
    return tensors.read({name: Tensor.of(values) for name, values in fields.items()}, reading)


def _member(file: IO[bytes], held: ExitStack) -> Tensor:
    with _reading_header():
        old = header.read_magic(file) == (1, 0)
        shape, by_column, dtype = (
            header.read_array_header_1_0(file) if old else header.read_array_header_2_0(file)
        )
    unpacked: list[Array] = []

    def take(start: int, stop: int) -> Array:
        if dtype.hasobject:
            raise BadValueError(_PICKLED)
        if not by_column:
            data = file.read((stop - start) * math.prod(shape[1:]) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])
        if not unpacked:  # its rows cannot be had in order from a stream
            copy = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(file, copy)
            copy.flush()
            unpacked.append(np.memmap(copy, dtype, "r", shape=shape, order="F"))
        return unpacked[0][start:stop]

    return Tensor(shape, dtype.kind, take, str(dtype))


def read_npz(path: Path, reading: Reading) -> Iterator[Batch]:
    if not zipfile.is_zipfile(path):
        raise BadValueError("it is cut short or is no .npz file")
    with ExitStack() as held:
        archive = held.enter_context(zipfile.ZipFile(path))
        members = {
            name.removesuffix(".npy"): _member(held.enter_context(archive.open(name)), held)
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        yield from tensors.read(members, reading)


def _write(file: IO[bytes], array: Planned) -> None:
    description = header.dtype_to_descr(array.dtype)
    fields = {"descr": description, "fortran_order": False, "shape": array.shape}
    header.write_array_header_1_0(file, fields)
    for piece in array.pieces:
        file.write(piece.astype(array.dtype, copy=False).tobytes())


def _key_dtype(table: Export) -> np.dtype[np.generic]:
    if not table.strings:
        return np.dtype("<i8")
    longest = 1
    for keys in table.key_batches():
        if any(key.endswith("\0") for key in keys):
            raise BadValueError("NumPy would drop the NUL that ends a key; use .parquet instead")
        longest = max(longest, *map(len, keys))
    return np.dtype(f"<U{longest}")


def write_npy(path: Path, table: Export) -> None:
    if table.numbered:
        array = Planned(np.dtype("<f4"), (table.count, table.dim), table.row_batches())
    else:
        dtype = np.dtype([("key", _key_dtype(table)), ("row", "<f4", (table.dim,))])
        records = (np.rec.fromarrays(batch, dtype=dtype) for batch in table.batches())
        array = Planned(dtype, (table.count,), records)
    with path.open("wb") as file:
        _write(file, array)


def write_npz(path: Path, table: Export) -> None:
    arrays = {
        "key": Planned(_key_dtype(table), (table.count,), table.key_batches()),
        "row": Planned(np.dtype("<f4"), (table.count, table.dim), table.row_batches()),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _write(file, array)
