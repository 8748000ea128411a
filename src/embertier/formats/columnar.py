"""Parquet and Arrow files as blocks of rows. Their first bytes tell them apart."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embertier.errors import BadValueError

# Text may begin with these words too, but not with the bytes that follow them.
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def in_order(path: Path) -> list[Any]:
    """Sorts part-2 before part-10."""
    return [int(p) if p.isdecimal() else p for p in re.split(r"([0-9]+)", str(path))]


def is_parquet(path: Path) -> bool:
    return _magic(path).startswith(_PARQUET)


def is_arrow(path: Path) -> bool:
    return _magic(path).startswith((_ARROW_FILE, _ARROW_STREAM))


@contextmanager
def _arrow(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The schema and the batches of Feather's form, or of the stream that Hugging Face saves."""
    with pa.memory_map(str(path)) as source:
        if _magic(path).startswith(_ARROW_STREAM):
            stream = pa.ipc.open_stream(source)
            yield stream.schema, stream
        else:
            file = pa.ipc.open_file(source)
            yield file.schema, map(file.get_batch, range(file.num_record_batches))


def describe(path: Path) -> tuple[Any, int]:
    """A file's schema and its number of rows."""
    try:
        if not is_arrow(path):
            return pq.read_schema(path), pq.read_metadata(path).num_rows
        with _arrow(path) as (schema, batches):
            return schema, sum(map(len, batches))
    except pa.ArrowInvalid as error:
        raise BadValueError(
            f"{path.name} is cut short or is no Parquet or Arrow file ({error})"
        ) from None


def _arrow_blocks(path: Path, names: list[str] | None, size: int) -> Iterator[Any]:
    with _arrow(path) as (_, batches):
        for whole in batches:
            batch = whole if names is None else whole.select(names)
            batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones
            yield from (batch.slice(start, size) for start in range(0, len(batch), size))


def _parquet_blocks(path: Path, names: list[str] | None, size: int) -> Iterator[Any]:
    """Without these options, a whole row group would be held in memory."""
    with pq.ParquetFile(
        path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
    ) as file:
        yield from filter(len, file.iter_batches(size, columns=names, use_threads=False))


def blocks(files: list[Path], names: list[str] | None, size: int) -> Iterator[Any]:
    """Record batches of 1 to `size` rows, with the named columns or all."""
    for path in files:
        yield from (_arrow_blocks if is_arrow(path) else _parquet_blocks)(path, names, size)
