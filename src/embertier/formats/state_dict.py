"""PyTorch state dicts. They are loaded with `weights_only`, which runs no code from the file."""

import pickle
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embertier.errors import BadValueError, missing_extra
from embertier.formats import safetensors, tensors
from embertier.formats.batches import Batch, Export, Reading
from embertier.formats.tensors import Tensor
from embertier.kernels.layout import Array

_MAX_DEPTH = 8
# A zip archive; and before torch 1.6, a pickled number.
MAGICS = b"PK\x03\x04", b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise missing_extra("this format", "torch", error) from None
    return torch


def _tensor(values: Any) -> Tensor:
    floating, described = values.is_floating_point(), str(values.dtype)
    if values.is_meta or values.layout != _torch().strided:
        return Tensor.unreadable(values.shape, "no data" if values.is_meta else str(values.layout))
    if not floating and not described.startswith(("torch.int", "torch.uint")):
        return Tensor.unreadable(values.shape, described)

    def take(start: int, stop: int) -> Array:
        piece = values[start:stop].detach()
        array: Array = (piece.float() if floating and piece.itemsize < 4 else piece).numpy()
        return array

    return Tensor(tuple(values.shape), "f" if floating else "i", take, described)


def _walk(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Checkpoints nest their state dicts, so a tensor's name is its dotted path."""
    is_mapping, is_list = isinstance(content, Mapping), isinstance(content, list | tuple)
    if _torch().is_tensor(content):
        yield ".".join(path) or "row", _tensor(content)
    elif is_list and (_all_are(str, content) or (type(content) is list and _all_are(int, content))):
        yield ".".join(path), _ids(content)
    elif is_mapping and _are_row_numbers(content.values()):
        yield ".".join(path), _ids(sorted(content, key=content.__getitem__))
    elif is_mapping and _are_row_numbers(content) and _all_are(str, content.values()):
        yield ".".join(path), _ids([content[row] for row in sorted(content)])
    elif (is_mapping or is_list) and len(path) < _MAX_DEPTH:
        for name, inner in content.items() if is_mapping else enumerate(content):
            yield from _walk(inner, (*path, str(name)))


def _all_are(kind: type, items: Iterable[Any]) -> bool:
    return set(map(type, items)) == {kind}


def _are_row_numbers(numbers: Collection[Any]) -> bool:
    """A vocabulary may leave out the first few rows, as for padding."""
    if not _all_are(int, numbers) or not 0 <= (first := min(numbers)) < len(numbers):
        return False
    return sorted(numbers) == list(range(first, first + len(numbers)))


def _ids(items: Sequence[Any]) -> Tensor:
    kind = "U" if isinstance(items[0], str) else "i"
    return Tensor((len(items),), kind, lambda start, stop: np.array(items[start:stop], object))


def _is_script(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def read(path: Path, reading: Reading) -> Iterator[Batch]:
    with path.open("rb") as file:
        is_old = file.read(8) == MAGICS[1]
    if not is_old and not zipfile.is_zipfile(path):
        raise BadValueError("it is cut short, or is not what torch.save writes")
    if not is_old and _is_script(path):
        raise BadValueError("it is a TorchScript module; save its state_dict() with torch.save")
    torch = _torch()
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=not is_old)
    except pickle.UnpicklingError as error:
        kinds = ", ".join(re.findall(r"GLOBAL (\S+)", str(error))) or "Python objects"
        raise BadValueError(
            f"it holds {kinds}, which only unpickling could load; save just the state_dict(), "
            "with ids as tensors or lists and the default pickle_protocol"
        ) from None
    except Exception as error:  # torch passes on whatever a damaged file makes its parser raise
        raise BadValueError(f"it is cut short or damaged ({error!r:.200})") from None
    return tensors.read(dict(_walk(content)), reading)


def write(path: Path, table: Export) -> None:
    """torch.save takes whole tensors, so it is given a mapping of a scratch file."""
    torch, scratch = _torch(), path.with_name("scratch")
    safetensors.write(scratch, table)
    arrays = safetensors.mapped(scratch).items()
    torch.save({name: torch.from_numpy(a.take(0, a.shape[0])) for name, a in arrays}, path)
