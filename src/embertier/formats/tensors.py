"""What files of named arrays have in common: finding the rows and the keys among them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embertier.errors import BadValueError
from embertier.formats import columns
from embertier.formats.batches import Batch, Export, Reading, batch_rows
from embertier.kernels.layout import Array

# In formats that hold only numbers, string i is the UTF-8 TEXT[OFFSETS[i]:OFFSETS[i + 1]].
TEXT, OFFSETS = "key.utf8", "key.offsets"
_SPECIAL_ROWS = 8  # as for padding, which a list of keys may leave out


@dataclass
class Tensor:
    shape: tuple[int, ...]
    kind: str  # as NumPy's dtype.kind
    take: Callable[[int, int], Array]  # rows start to stop; asked for in order
    described: str = "numbers"  # its type, for a message

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(array.shape, array.dtype.kind, lambda a, b: array[a:b], str(array.dtype))

    @classmethod
    def unreadable(cls, shape: Sequence[int], described: str) -> "Tensor":
        """It is listed so that no other is taken in its place."""

        def refuse(_start: int, _stop: int) -> Array:
            raise BadValueError(f"an array of {described} cannot be read")

        return cls(tuple(shape), "?", refuse, described)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and self.kind in "fiu"

    def flat(self) -> "Tensor":
        return replace(self, shape=self.shape[:1], take=lambda a, b: self.take(a, b).reshape(-1))


def _strings(text: Tensor, offsets: Tensor) -> Tensor:
    def take(start: int, stop: int) -> Array:
        ends = offsets.take(start, stop + 1)
        data, ends = text.take(ends[0], ends[-1]).tobytes(), (ends - ends[0]).tolist()
        return np.array([data[ends[i] : ends[i + 1]].decode() for i in range(stop - start)], object)

    return Tensor((offsets.shape[0] - 1,), "U", take)


def _no_matrix(tensors: Mapping[str, Tensor], names: Sequence[str]) -> BadValueError:
    held = ", ".join(f"{n!r} is {tensors[n].shape} of {tensors[n].described}" for n in names[:8])
    return BadValueError(
        f"expected a matrix [rows, dim] of plain numbers, but {held or 'it holds no array'}"
    )


def _rows_name(tensors: Mapping[str, Tensor], reading: Reading) -> str:
    names = [name for name, tensor in tensors.items() if tensor.is_matrix]
    if reading.tensor is not None:
        if reading.tensor in tensors and reading.tensor not in names:
            raise _no_matrix(tensors, [reading.tensor])
        if reading.tensor not in names:
            known = columns.listed(names) or "none"
            raise BadValueError(f"it has no matrix {reading.tensor!r}; its matrices: {known}")
        return reading.tensor
    meant = [
        n for n, tensor in tensors.items() if reading.table in n.split(".") and tensor.shape[1:]
    ]
    named = [name for name in meant if name in names]
    if not (named if meant else names):
        raise _no_matrix(tensors, meant or list(tensors))
    for candidates in (names, named):
        if len(candidates) == 1:
            return candidates[0]
    raise BadValueError(f"it has the matrices {columns.listed(names)}; name one with --tensor")


def _keys_name(tensors: Mapping[str, Tensor], matrix: str, reading: Reading) -> str | None:
    flat = [name for name, tensor in tensors.items() if len(tensor.shape) == 1]
    if reading.key_column is not None:
        if reading.key_column not in (*flat, columns.NO_KEY):
            known = columns.listed(flat) or "none"
            raise BadValueError(f"it has no keys {reading.key_column!r}; its flat arrays: {known}")
        return reading.key_column if reading.key_column in flat else None
    size, (owner, *_) = tensors[matrix].shape[0], re.split(r"[_.]", matrix)
    fitting = [n for n in flat if tensors[n].shape == (size,) and tensors[n].kind in "iuUSO"]
    named = [name for name in flat if columns.names_a_key(name, reading.key_column)]
    alone = sum(len(tensor.shape) == 2 for tensor in tensors.values()) == 1
    related = [name for name in flat if alone or name.startswith(owner)]
    for candidates in (
        [name for name in flat if name.casefold() in ("key", "keys", "id", "ids")],
        [name for name in related if name in named and name in fitting],
        [name for name in fitting if alone and tensors[name].kind not in "iu"],
    ):
        if len(candidates) == 1:
            return candidates[0]
    spare = min(_SPECIAL_ROWS, size // 2)
    like_keys = (name for name in related if name in named or tensors[name].kind in "USO")
    near = [name for name in like_keys if abs(tensors[name].shape[0] - size) <= spare]
    if doubtful := fitting or near:
        raise BadValueError(
            f"{columns.listed(doubtful)} may hold the keys of {matrix!r}; name an array with "
            f"--key-column, or pass --key-column {columns.NO_KEY} for the row numbers"
        )
    reading.ignored = named
    return None


def read(tensors: Mapping[str, Tensor], reading: Reading) -> Iterator[Batch]:
    tensors = dict(tensors)
    if TEXT in tensors and OFFSETS in tensors:
        tensors["key"] = _strings(tensors.pop(TEXT), tensors.pop(OFFSETS))
    for label, tensor in tensors.items():
        is_column = tensor.shape[1:] == (1,) and label != reading.tensor
        if is_column and columns.names_a_key(label, reading.key_column):
            tensors[label] = tensor.flat()
    rows = tensors[matrix := _rows_name(tensors, reading)]
    size = reading.total = rows.shape[0]
    name = _keys_name(tensors, matrix, reading)
    if reading.tensor is None and sum(len(tensor.shape) > 1 for tensor in tensors.values()) > 1:
        reading.notes.append(f"The rows are from the matrix {matrix!r}.")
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
