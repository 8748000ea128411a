"""What files of named arrays have in common: finding the rows and the keys among them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from embertier.errors import BadValueError
from embertier.formats import columns
from embertier.formats.batches import Batch, Export, Reading, batch_rows
from embertier.kernels.layout import Array

# In formats that hold only numbers, string i is the UTF-8 TEXT[OFFSETS[i]:OFFSETS[i + 1]].
TEXT, OFFSETS = "key.utf8", "key.offsets"


@dataclass
class Tensor:
    shape: tuple[int, ...]
    kind: str  # as NumPy's dtype.kind
    take: Callable[[int, int], Array]  # rows start to stop; asked for in order

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(array.shape, array.dtype.kind, lambda start, stop: array[start:stop])


def _strings(text: Tensor, offsets: Tensor) -> Tensor:
    def take(start: int, stop: int) -> Array:
        ends = offsets.take(start, stop + 1)
        data, ends = text.take(ends[0], ends[-1]).tobytes(), (ends - ends[0]).tolist()
        return np.array([data[ends[i] : ends[i + 1]].decode() for i in range(stop - start)], object)

    return Tensor((offsets.shape[0] - 1,), "U", take)


def _rows_name(tensors: Mapping[str, Tensor], reading: Reading) -> str:
    names = [name for name, own in tensors.items() if len(own.shape) == 2 and own.kind in "fiu"]
    if reading.tensor is not None:
        if reading.tensor not in names:
            known = columns.listed(names) or "none"
            raise BadValueError(f"it has no matrix {reading.tensor!r}; its matrices: {known}")
        return reading.tensor
    if not names:
        shapes = (
            ", ".join(f"{own.shape}" for own in list(tensors.values())[:8])
            or "none that can be read"
        )
        raise BadValueError(f"expected a matrix of numbers [rows, dim], but it holds {shapes}")
    named = [name for name in names if reading.table in name.split(".")]
    for candidates in (names, named):
        if len(candidates) == 1:
            return candidates[0]
    raise BadValueError(f"it has the matrices {columns.listed(names)}; name one with --tensor")


def _keys_name(tensors: Mapping[str, Tensor], matrix: str, reading: Reading) -> str | None:
    flat = [name for name, own in tensors.items() if len(own.shape) == 1]
    if reading.key_column is not None:
        if reading.key_column not in (*flat, columns.NO_KEY):
            known = columns.listed(flat) or "none"
            raise BadValueError(f"it has no keys {reading.key_column!r}; its flat arrays: {known}")
        return reading.key_column if reading.key_column in flat else None
    size, (owner, *_) = tensors[matrix].shape[0], re.split(r"[_.]", matrix)
    fitting = [n for n in flat if tensors[n].shape == (size,) and tensors[n].kind in "iuUSO"]
    named = [name for name in fitting if columns.names_a_key(name, reading)]
    alone = sum(len(own.shape) == 2 for own in tensors.values()) == 1
    for candidates in (
        [name for name in flat if name.casefold() in ("key", "keys", "id", "ids")],
        [name for name in named if alone or name.startswith(owner)],
        [name for name in fitting if alone and tensors[name].kind not in "iu"],
    ):
        if len(candidates) == 1:
            return candidates[0]
    if fitting:
        raise BadValueError(
            f"{columns.listed(fitting)} may hold the keys of {matrix!r}; name an array with "
            f"--key-column, or pass --key-column {columns.NO_KEY} for the row numbers"
        )
    reading.ignored = [name for name in flat if columns.names_a_key(name, reading)]
    return None


def read(tensors: Mapping[str, Tensor], reading: Reading) -> Iterator[Batch]:
    tensors = dict(tensors)
    if TEXT in tensors and OFFSETS in tensors:
        tensors["key"] = _strings(tensors.pop(TEXT), tensors.pop(OFFSETS))
    rows = tensors[matrix := _rows_name(tensors, reading)]
    size = reading.total = rows.shape[0]
    name = _keys_name(tensors, matrix, reading)
    if name is not None:
        reading.take_keys_from("array", name)
        if tensors[name].shape != (size,):
            raise BadValueError(
                f"it has {size} rows, but {tensors[name].shape[0]} keys in {name!r}"
            )
    step = batch_rows(rows.shape[1])
    for start in range(0, max(size, 1), step):  # a matrix of no rows still tells its dim
        stop = min(start + step, size)
        keys = None if name is None else tensors[name].take(start, stop)
        if keys is not None and keys.dtype.kind == "S":
            keys = np.char.decode(keys)
        yield Batch(keys, rows.take(start, stop))


@dataclass
class Planned:
    """An array to write, of which the size is known and the content comes in pieces."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    pieces: Iterator[Array]


def _offsets(table: Export) -> Iterator[Array]:
    end = np.zeros(1, np.int64)
    yield end
    for keys in table.key_batches():
        end = end[-1] + np.cumsum([len(key.encode()) for key in keys])
        yield end


def plan_numbers(table: Export) -> dict[str, Planned]:
    """A table as arrays of numbers, with the wider types first so that each is aligned."""
    rows = Planned(np.dtype("<f4"), (table.count, table.dim), table.row_batches())
    if not table.strings:
        return {"key": Planned(np.dtype("<i8"), (table.count,), table.key_batches()), "row": rows}
    size = max(int(ends[-1]) for ends in _offsets(table))
    text = (np.frombuffer("".join(keys).encode(), np.uint8) for keys in table.key_batches())
    return {
        OFFSETS: Planned(np.dtype("<i8"), (table.count + 1,), _offsets(table)),
        "row": rows,
        TEXT: Planned(np.dtype("u1"), (size,), text),
    }
