"""safetensors: a JSON header, then the arrays. Its own library cannot write in pieces."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from embertier.errors import BadValueError
from embertier.formats import tensors
from embertier.formats.batches import Batch, Export, Reading
from embertier.formats.tensors import Tensor
from embertier.kernels.layout import Array

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}


def _contents(path: Path) -> Iterator[tuple[str, str, Array]]:
    """Each array's name, type and mapped values. Bfloat16 comes as its bits."""
    data: Array = np.memmap(path, np.uint8, "c")
    size = int.from_bytes(data[:8].tobytes(), "little")
    if size > min(len(data) - 8, _MAX_HEADER_BYTES):
        raise BadValueError("it is cut short or is no safetensors file")
    for name, entry in json.loads(data[8 : 8 + size].tobytes()).items():
        if name != "__metadata__" and entry["dtype"] in (*_DTYPES, "BF16"):
            start, stop = (8 + size + offset for offset in entry["data_offsets"])
            if stop > len(data):
                raise BadValueError(f"it is cut short, in the array {name!r}")
            values = data[start:stop].view(_DTYPES.get(entry["dtype"], "<u2"))
            yield name, entry["dtype"], values.reshape(entry["shape"])


def arrays(path: Path) -> dict[str, Array]:
    return {name: values for name, _, values in _contents(path)}


def _bfloat16(bits: Array) -> Tensor:
    return Tensor(bits.shape, "f", lambda a, b: (bits[a:b].astype("u4") << 16).view("f4"))


def read(path: Path, reading: Reading) -> Iterator[Batch]:
    try:
        found = {
            name: _bfloat16(values) if kind == "BF16" else Tensor.of(values)
            for name, kind, values in _contents(path)
        }
    except (KeyError, TypeError, AttributeError):
        raise BadValueError("its header is not that of a safetensors file") from None
    return tensors.read(found, reading)


def write(path: Path, table: Export) -> None:
    planned, entries, end = tensors.plan_numbers(table), dict[str, Any](), 0
    for name, array in planned.items():
        start, end = end, end + array.dtype.itemsize * math.prod(array.shape)
        kind = next(kind for kind, dtype in _DTYPES.items() if dtype == array.dtype)
        entries[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in planned.values():
            for piece in array.pieces:
                file.write(piece.tobytes())
