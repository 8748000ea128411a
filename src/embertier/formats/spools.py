"""Arrays and tables that grow with a log, in nameless files that go with the process."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from embertier.errors import storage_errors
from embertier.kernels.layout import Array

_ROW_BYTES = 1024  # that a row may take while it is read and sorted, with room to spare
_LEAST_ROWS, _MOST_ROWS = 1 << 15, 1 << 21


@dataclass(frozen=True)
class Scratch:
    """Where spools go, and how many rows may be in memory at once."""

    folder: Path | None = None
    rows: int = 1 << 18

    @classmethod
    def beside(cls, store: Path, ram_bytes: int) -> "Scratch":
        """On a store's disk, since the folder for temporary files is often in memory."""
        folder = next(filter(Path.is_dir, (store, *store.absolute().parents)))
        return cls(folder, min(max(ram_bytes // _ROW_BYTES, _LEAST_ROWS), _MOST_ROWS))


class Spool:
    """A flat array that is first added to, and then mapped."""

    def __init__(self, scratch: Scratch, dtype: DTypeLike) -> None:
        self._folder, self._dtype = scratch.folder or Path(tempfile.gettempdir()), dtype
        with storage_errors(self._folder):
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        self.size = 0

    def add(self, values: Array) -> None:
        with storage_errors(self._folder):
            self._file.write(np.ascontiguousarray(values, self._dtype).data)
            self._file.flush()
        self.size += values.size

    def whole(self) -> Array:
        content = mmap.mmap(self._file.fileno(), 0) if self.size else bytearray()
        return np.frombuffer(content, self._dtype)


class Tables:
    """Arrow tables, each with a schema of its own, that are first added and then gone through."""

    def __init__(self, scratch: Scratch) -> None:
        self._spool, self._cuts = Spool(scratch, np.uint8), [0]

    def add(self, columns: list[Any]) -> None:
        table, sink = (
            pa.table(columns, list(map(str, range(len(columns))))),
            pa.BufferOutputStream(),
        )
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        self._spool.add(np.frombuffer(sink.getvalue(), np.uint8))
        self._cuts.append(self._spool.size)

    def __iter__(self) -> Iterator[list[Any]]:
        content = pa.py_buffer(self._spool.whole())
        for start, stop in pairwise(self._cuts):
            yield pa.ipc.open_stream(content[start:stop]).read_next_batch().columns
