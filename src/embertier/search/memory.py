"""Memory for indexes: out of the RAM budget while that lasts, and otherwise in mapped files."""

import mmap
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from embertier.errors import storage_errors
from embertier.kernels.layout import Array
from embertier.store.engine import Engine
from embertier.store.system.memory import anonymous

_SMALL_BYTES = 64 << 10
_SCRATCH_BYTES = 4 << 20  # less is not worth a file
_ZEROS = bytes(1 << 20)


class IndexMemory:
    """All the indexes of a store may take half of its budget. Cached rows make way for them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._limit = engine.catalog.options.ram_bytes // 2
        self._lent: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._aside = 0
        self.on_device: weakref.WeakSet[Any] = weakref.WeakSet()  # copies in the GPU's budget
        self.shares_files = False  # whether a forked child would see later changes to `zeros`

    def in_budget(self, size_bytes: int) -> Array | None:
        """Zeros, if there is room. The caller holds `writing`, as for `zeros` and `settle`."""
        if not self._set_aside(sum(map(len, self._lent)) + size_bytes):
            return None
        self._lent.add(mapping := anonymous(size_bytes))
        return np.frombuffer(mapping, np.uint8)

    def settle(self) -> None:
        """Give the cache back what is no longer in use."""
        self._set_aside(sum(map(len, self._lent)))
        if gpu := self._engine.catalog.gpu:
            with gpu.turn():
                if not self.on_device:
                    gpu.lend(0)

    def holds(self, values: Array) -> bool:
        """Whether an array that was made here is in memory, and not in a file."""
        owner: Any = values
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        return isinstance(owner, np.ndarray) or any(owner.obj is mapping for mapping in self._lent)

    def zeros(self, size: int, kind: DTypeLike = np.uint8) -> Array:
        size_bytes = size * np.dtype(kind).itemsize
        if size_bytes < _SMALL_BYTES:
            return np.zeros(size, kind)
        buffer = self.in_budget(size_bytes)
        self.shares_files |= buffer is None
        return (self._in_file(size_bytes) if buffer is None else buffer).view(kind)

    def scratch(self, size: int, kind: DTypeLike = np.uint8) -> Array:
        """Zeros that take nothing from the budget, and need no lock."""
        size_bytes = size * np.dtype(kind).itemsize
        if size_bytes < _SCRATCH_BYTES:
            return np.zeros(size, kind)
        return self._in_file(size_bytes).view(kind)

    def _in_file(self, size_bytes: int) -> Array:
        folder = self._engine.folder
        place = folder.data if folder.writable else Path(tempfile.gettempdir())
        with storage_errors(place), folder.storage.scratch(place) as file:
            # Written out, since a full disk under a sparse mapping would kill the process.
            for start in range(0, size_bytes, len(_ZEROS)):
                file.write(_ZEROS[: size_bytes - start])
            file.flush()
            return np.frombuffer(mmap.mmap(file.fileno(), size_bytes), np.uint8)

    def _set_aside(self, size_bytes: int) -> bool:
        engine, catalog = self._engine, self._engine.catalog
        if size_bytes == self._aside or size_bytes > self._limit:
            return size_bytes == self._aside
        done = catalog.ram.set_aside(size_bytes)
        if not done and engine.folder.writable:  # dirty rows cannot be evicted
            engine.writer.spill(catalog.columns())
            done = catalog.ram.set_aside(size_bytes)
        self._aside = size_bytes if done else self._aside
        return done
