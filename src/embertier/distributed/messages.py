"""What ranks tell each other: JSON with arrays and bytes in it. Nothing is pickled."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from embertier import errors
from embertier.kernels.layout import Array

_ARRAY, _ERROR = "\0array", "\0error"  # no name of a table or file has a NUL
_PADDING = np.zeros(8, np.uint8)

_log = logging.getLogger("embertier")


@dataclass
class Mail:
    """For each rank a message, or None; and `sizes[rank]` of the flat uint8 `rows`, in order."""

    messages: list[Any]
    rows: torch.Tensor | None = None
    sizes: list[int] = field(default_factory=list)

    def given(self) -> list[Any]:
        return [message for message in self.messages if message is not None]

    def agreed(self, *fields: Any) -> Any:
        """The first message, if all are equal in these fields, or with none named in all."""
        given = self.given()
        parts = [[message[name] for name in fields] for message in given] if fields else given
        if any(part != parts[0] for part in parts):
            raise errors.BadValueError(f"all ranks must make the same call, and not {parts!s:.400}")
        return given[0]

    def reply(self, answer: Any) -> "Mail":
        """The same for every rank."""
        return Mail([answer] * len(self.messages))


def encode(message: Any) -> list[Array]:
    """Pieces of uint8, each a multiple of 8 bytes together with the next."""
    pieces, size = list[Array](), 0

    def place(value: Any) -> Any:
        nonlocal size
        is_array = isinstance(value, np.ndarray)
        flat = (value.ravel() if is_array else np.frombuffer(value, np.uint8)).view(np.uint8)
        pieces.extend([flat, _PADDING[: -len(flat) % 8]])
        start, size = size, size + len(flat) + len(pieces[-1])
        return {_ARRAY: [start, len(flat), *([value.dtype.str, value.shape] if is_array else ())]}

    text = json.dumps(message, default=place, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8), *pieces]


def decode(data: Array) -> Any:
    end = 8 + int(data[:8].view("<i8")[0])

    def find(fields: dict[str, Any]) -> Any:
        if _ARRAY not in fields:
            return fields
        start, size, *form = fields[_ARRAY]
        piece = data[end + start : end + start + size]
        return piece.view(form[0]).reshape(form[1]) if form else piece.tobytes()

    return json.loads(data[8:end].tobytes(), object_hook=find)


def total(parts: list[Any]) -> Any:
    """The sum of some ranks' numbers, or of their dicts of numbers."""
    if isinstance(parts[0], dict):
        return {name: total([part[name] for part in parts]) for name in parts[0]}
    return sum(parts)


def failure(error: BaseException, rank: int) -> dict[str, Any]:
    """The message that makes every rank raise this."""
    if isinstance(error, errors.Error):
        return {_ERROR: [type(error).__name__, str(error)]}
    _log.error("rank %d failed", rank, exc_info=error)
    return {_ERROR: ["Error", f"rank {rank} failed: {error!r}"]}


def check(messages: Iterable[Any]) -> None:
    for message in messages:
        if isinstance(message, dict) and _ERROR in message:
            kind, text = message[_ERROR]
            raise getattr(errors, kind, errors.Error)(text)
