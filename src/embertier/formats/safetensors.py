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


def _tensor(kind: str, shape: list[int], data: Array) -> Tensor:
    if kind in _DTYPES:
        return Tensor.of(data.view(_DTYPES[kind]).reshape(shape))
    if kind != "BF16":
        return Tensor.unreadable(shape, kind)
    bits = data.view("<u2").reshape(shape)
    return Tensor(bits.shape, "f", lambda a, b: (bits[a:b].astype("u4") << 16).view("f4"), kind)


def mapped(path: Path) -> dict[str, Tensor]:
    data: Array = np.memmap(path, np.uint8, "c")
    size, found = int.from_bytes(data[:8].tobytes(), "little"), {}
    if size > min(len(data) - 8, _MAX_HEADER_BYTES):
        raise BadValueError("it is cut short or is no safetensors file")
    for name, entry in json.loads(data[8 : 8 + size].tobytes()).items():
        if name != "__metadata__":
            start, stop = (8 + size + offset for offset in entry["data_offsets"])
            if stop > len(data):
                raise BadValueError(f"it is cut short, in the array {name!r}")
            found[name] = _tensor(entry["dtype"], entry["shape"], data[start:stop])
    return found


def read(path: Path, reading: Reading) -> Iterator[Batch]:
    try:
        found = mapped(path)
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
