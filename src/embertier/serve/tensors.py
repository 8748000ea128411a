"""Tensors as both protocols carry them. BYTES come in as arrays of Python strings."""

import io
import math
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from embertier.kernels.layout import Array
from embertier.serve.memory import Claim
from embertier.serve.refusal import Refusal, TooLarge

_NAMES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "BYTES": "O"}
_NAMES |= {f"{u.upper()}INT{8 * n}": f"<{u or 'i'}{n}" for u in ("", "u") for n in (1, 2, 4, 8)}
DTYPES = {name: np.dtype(code) for name, code in _NAMES.items()}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_VALUE_TYPES = {"b": (bool,), "i": (int,), "u": (int,), "f": (int, float), "O": (str,)}
_MAX_AXES, _MAX_SIZE, MAX_TENSORS = 8, 2**31, 4096
_SIZE_TYPES = {int}
PIECE_VALUES, PIECE_BYTES = 16_384, 1 << 20  # for one call that holds the GIL
_STRING_BYTES = 96  # of a Python string and its place in an array, without its letters


@dataclass
class Texts:
    """An output of BYTES, already as it travels: each string after its length."""

    shape: tuple[int, ...]
    pieces: list[bytes]  # of whole strings
    dtype: ClassVar[np.dtype[Any]] = DTYPES["BYTES"]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))


Outputs = dict[str, Array | Texts]


@dataclass
class Call:
    claim: Claim
    most_strings: int  # in one input
    id: str | None = None
    inputs: dict[str, Array] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)  # none stands for all

    def set_parameter(self, name: str, value: Any) -> None:
        if isinstance(value, list | dict) or len(self.parameters) == MAX_TENSORS:
            raise Refusal(
                f"each of up to {MAX_TENSORS} parameters must be a string, a number or a boolean, "
                f"and {name!r:.60} is {reprlib.repr(value)}"
            )
        if value is not None:
            self.parameters[name] = value

    def ask_for(self, name: str) -> None:
        if len(self.outputs) == MAX_TENSORS:
            raise Refusal(f"a request may name {MAX_TENSORS} outputs")
        self.outputs.append(name)

    def add(self, name: Any, datatype: Any, shape: Any, content: Any) -> None:
        """`content` is raw bytes, or a sequence of values."""
        if not isinstance(name, str) or name in self.inputs or len(self.inputs) == MAX_TENSORS:
            raise Refusal(f"each of up to {MAX_TENSORS} inputs needs a name of its own")
        if not isinstance(datatype, str) or datatype not in DTYPES:
            raise Refusal(
                f"{name!r:.60} has the datatype {reprlib.repr(datatype)}; "
                f"there are: {', '.join(DTYPES)}"
            )
        if (
            not isinstance(shape, list)
            or len(shape) > _MAX_AXES
            or not _SIZE_TYPES.issuperset(map(type, shape))
            or min(shape, default=0) < 0
            or math.prod(filter(None, shape)) > _MAX_SIZE
        ):
            raise Refusal(f"{name!r:.60} has no shape that can be: {reprlib.repr(shape)}")
        dtype, size = DTYPES[datatype], math.prod(shape)
        if datatype == "BYTES" and size > self.most_strings:
            raise TooLarge(f"{name!r:.60} has {size} strings, and the most is {self.most_strings}")
        try:
            convert = self._raw if isinstance(content, memoryview) else self._listed
            self.inputs[name] = convert(content, dtype, size).reshape(shape)
        except (ValueError, TypeError, OverflowError, FloatingPointError):
            raise Refusal(f"the data of {name!r:.60} is not {size} values of {datatype}") from None

    def _raw(self, content: memoryview, dtype: np.dtype[Any], size: int) -> Array:
        if dtype.kind != "O":
            return np.frombuffer(content, dtype)
        if 4 * size > len(content):
            raise ValueError
        self.claim.take(_STRING_BYTES * size + 4 * len(content))
        strings = strings_in(content)
        values = np.fromiter(islice(strings, size), object, size)
        if next(strings, None) is not None:
            raise ValueError
        return values

    def _listed(self, given: Sequence[Any], dtype: np.dtype[Any], size: int) -> Array:
        while len(given) and isinstance(given[0], list):
            if any(type(row) is not list or len(row) != len(given[0]) for row in given):
                raise ValueError
            given = [value for row in given for value in row]
        if len(given) != size:
            raise ValueError
        self.claim.take(size * (_STRING_BYTES if dtype.kind == "O" else dtype.itemsize))
        values = np.empty(size, dtype)
        for start in range(0, size, PIECE_VALUES):
            piece = given[start : start + PIECE_VALUES]
            if isinstance(piece[0], bytes):
                piece = list(map(bytes.decode, piece))
            if set(map(type, piece)).difference(_VALUE_TYPES[dtype.kind]):
                raise TypeError
            with np.errstate(over="raise"):
                values[start : start + PIECE_VALUES] = np.array(piece, dtype)
        return values


def strings_in(content: bytes | memoryview) -> Iterator[str]:
    start = 0
    while start < len(content):
        stop = start + 4 + int.from_bytes(content[start : start + 4], "little")
        if stop > len(content):
            raise ValueError
        yield str(content[start + 4 : stop], "utf-8")
        start = stop


def packed(strings: Iterable[str]) -> bytes:
    return b"".join([len(text).to_bytes(4, "little") + text for text in map(str.encode, strings)])


def raw_of(values: Array | Texts) -> Sequence[bytes | memoryview]:
    """Its bytes as they travel, in one or more parts, and with no copy."""
    if isinstance(values, Texts):
        return values.pieces
    return [values.ravel().data.cast("B")]


def pieces_of(parts: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            yield memoryview(part)[start : start + PIECE_BYTES]


def concatenated(parts: Sequence[bytes | memoryview]) -> bytes:
    """Other threads run between its pieces."""
    if sum(map(len, parts)) <= PIECE_BYTES:
        return b"".join(parts)
    whole = io.BytesIO()
    for piece in pieces_of(parts):
        whole.write(piece)
    return whole.getvalue()
