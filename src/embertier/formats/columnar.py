"""Parquet and Arrow files as blocks of rows. Their first bytes tell them apart."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embertier.errors import BadValueError

_STREAM = b"\xff\xff\xff\xff"
# Text may begin with these words too, but not with the bytes that follow them.
_MAGICS = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow", _STREAM: "Arrow"}


def in_order(path: Path) -> list[Any]:
    """Sorts part-2 before part-10."""
    return [int(p) if p.isdecimal() else p for p in re.split(r"([0-9]+)", str(path))]


def kind_of(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(8)
    return next((kind for magic, kind in _MAGICS.items() if start.startswith(magic)), None)


def _arrow(path: Path) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches of Feather's form, or of the stream that Hugging Face saves."""
    source = pa.memory_map(str(path))  # it is closed when the last batch is dropped
    if source.read_at(len(_STREAM), 0) == _STREAM:
        return (stream := pa.ipc.open_stream(source)).schema, stream
    file = pa.ipc.open_file(source)
    return file.schema, map(file.get_batch, range(file.num_record_batches))


def describe(path: Path) -> tuple[Any, int]:
    """A file's schema and its number of rows."""
    try:
        if kind_of(path) != "Arrow":
            return pq.read_schema(path), pq.read_metadata(path).num_rows
        schema, batches = _arrow(path)
        return schema, sum(map(len, batches))
    except pa.ArrowInvalid as error:
        raise BadValueError(
            f"{path.name} is cut short or is no Parquet or Arrow file ({error})"
        ) from None


def blocks(path: Path, names: list[str] | None, size: int) -> Iterator[Any]:
    """Record batches of 1 to `size` rows, with the named columns or all."""
    if kind_of(path) == "Arrow":
        for whole in _arrow(path)[1]:
            batch = whole if names is None else whole.select(names)
            batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones
            yield from (batch.slice(start, size) for start in range(0, len(batch), size))
        return
    # Without these options, a whole row group would be held in memory.
    with pq.ParquetFile(
        path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
    ) as file:
        yield from filter(len, file.iter_batches(size, columns=names, use_threads=False))
