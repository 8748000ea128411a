"""The remote tier: copies of segments' records in Redis.

An entry is named by its segment, which never changes, and its number there. So none can go stale,
and replicas with the same segments share them. A record brings its own checksum and key.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from embertier.kernels.cpu import fetch
from embertier.kernels.layout import Array
from embertier.store.files.runs import RunSet
from embertier.store.files.segment import SegmentFile
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import Column
from embertier.store.tiers.redis_link import Link
from embertier.store.tiers.tier import Stored, Tier

EXPIRY_SECONDS = 3600
_HASHES = 32  # for each segment: enough to spread over a cluster, and few enough for large commands
_STEP_BYTES, _STEP_KEYS = 2 << 20, 4096  # so that a sound Redis answers well within the timeout


class _Hash(NamedTuple):
    """One of Redis's, and some of its fields."""

    name: str
    file: SegmentFile
    numbers: Array  # of records in the file
    picks: Array  # the places of their keys


def _hashes(disk: RunSet, homes: Array, numbers: Array, picks: Array) -> Iterator[_Hash]:
    names = homes[picks] * _HASHES + numbers[picks] % _HASHES
    order = np.argsort(names)
    for group in np.split(picks[order], np.flatnonzero(np.diff(names[order])) + 1):
        file = disk.file_at(int(homes[group[0]]))
        name = f"embertier:1:{file.segment.name}:{numbers[group[0]] % _HASHES}"
        yield _Hash(name, file, numbers[group], group)


class RedisTier:
    def __init__(self, url: object, below: Tier) -> None:
        self.link, self._below = Link(url), below

    def read(self, column: Column, keys: Array, workers: Workers) -> Stored:
        """Redis is given the records that it lacked."""
        if not self.link.is_up:
            return self._below.read(column, keys, workers)
        disk = column.disk
        rows = np.empty((len(keys), disk.width), np.uint8)
        found, settled = np.zeros((2, len(keys)), bool)
        homes, numbers = disk.locate(keys)
        located, step = np.flatnonzero(numbers >= 0), min(_STEP_BYTES // disk.width, _STEP_KEYS)
        for start in range(0, len(located), step):
            piece = located[start : start + step]
            if self.link.is_up:
                self._get(list(_hashes(disk, homes, numbers, piece)), keys, (rows, found, settled))
            left = piece[~settled[piece]]
            rows[left], found[left] = disk.read(keys[left], workers)
            if len(left) and self.link.takes_writes:
                self._put(_hashes(disk, homes, numbers, left))
        return Stored(rows, found, settled & found)

    def _get(self, hashes: list[_Hash], keys: Array, answers: tuple[Array, Array, Array]) -> None:
        commands = [("HMGET", name, *numbers.tolist()) for name, _, numbers, _ in hashes]
        for (_, file, numbers, picks), reply in zip(hashes, self.link.read(commands), strict=True):
            if isinstance(reply, list) and len(reply) == len(picks):
                size, places = file.record_bytes, numbers + file.layout.salt
                whole = [isinstance(copy, bytes) and len(copy) == size for copy in reply]
                copies = np.frombuffer(bytearray().join(compress(reply, whole)), np.uint8)
                fetch.accept(copies.reshape(-1, size), places[whole], keys, picks[whole], answers)

    def _put(self, hashes: Iterable[_Hash]) -> None:
        groups = []
        for name, file, numbers, _ in hashes:
            stored = file.file.view(file.layout.records, file.layout.starts)
            copies = np.frombuffer(stored, f"V{file.record_bytes}")[numbers].tolist()
            pairs = chain.from_iterable(zip(numbers.tolist(), copies, strict=True))
            groups.append([("HSET", name, *pairs), ("EXPIRE", name, EXPIRY_SECONDS)])
        self.link.write(groups)
