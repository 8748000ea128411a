"""Keys by the step at which they were last seen, in a scratch file that has no name."""

from collections.abc import Iterable, Iterator

import numpy as np

from embertier.errors import storage_errors
from embertier.kernels.layout import Array
from embertier.store.files.folder import Folder

_CHUNK_KEYS = 1 << 18


def _chunks(batches: Iterable[Array]) -> Iterator[Array]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.shape[1]
        if size >= _CHUNK_KEYS:
            yield np.hstack(held)
            held, size = [], 0
    if size:
        yield np.hstack(held)


class Schedule:
    """Made from int64 batches [2, n] of steps and keys. It is whole for steps before `made_at`."""

    def __init__(self, folder: Folder, made_at: int, batches: Iterable[Array]) -> None:
        self.made_at = made_at
        self._chunks: list[Array] = []  # each in order of steps
        with storage_errors(folder.data), folder.storage.scratch(folder.data) as file:
            ends = []
            for chunk in _chunks(batches):
                file.write(chunk.take(np.argsort(chunk[0]), axis=1).data)
                ends.append(file.tell() // 8)
            file.flush()
            if ends:
                words = np.asarray(np.memmap(file, np.int64, "r"))
                self._chunks = [chunk.reshape(2, -1) for chunk in np.split(words, ends[:-1])]

    def take(self, step: int) -> Iterator[Array]:
        """The keys that were last seen up to a step. A batch is gone once the next is asked for."""
        for i, chunk in enumerate(self._chunks):
            if size := np.searchsorted(chunk[0], step, "right"):
                yield chunk[1, :size].copy()
                self._chunks[i] = chunk[:, size:]
