"""The remote tier: copies of segments' records in Redis.

An entry is named by its segment, which never changes, and its number there. So none can go stale,
and replicas with the same segments share them. A record brings its own checksum and key.
"""

from itertools import chain, compress

import numpy as np

from embertier.kernels.cpu import fetch
from embertier.kernels.layout import Array
from embertier.store.files.runs import RunSet
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import Column
from embertier.store.tiers.redis_link import Link
from embertier.store.tiers.tier import Stored, Tier

EXPIRY_SECONDS = 3600
_HASHES = 32  # for each segment: enough to spread over a cluster, and few enough for large commands
_STEP_BYTES, _STEP_KEYS = 2 << 20, 4096  # so that a sound Redis answers well within the timeout


def _groups(homes: Array, numbers: Array, picks: Array) -> list[Array]:
    names = homes[picks] * _HASHES + numbers[picks] % _HASHES
    order = np.argsort(names)
    return np.split(picks[order], np.flatnonzero(np.diff(names[order])) + 1) if len(picks) else []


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
                self._get(disk, keys, homes, numbers, piece, (rows, found, settled))
            left = piece[~settled[piece]]
            rows[left], found[left] = disk.read(keys[left], workers)
            if len(left) and self.link.takes_writes:
                self._put(disk, homes, numbers, left)
        return Stored(rows, found, settled & found)

    @staticmethod
    def _name(disk: RunSet, home: int, number: int) -> str:
        return f"embertier:1:{disk.files[home].segment.name}:{number % _HASHES}"

    def _get(
        self,
        disk: RunSet,
        keys: Array,
        homes: Array,
        numbers: Array,
        picks: Array,
        answers: tuple[Array, ...],
    ) -> None:
        groups = _groups(homes, numbers, picks)
        commands = [
            (
                "HMGET",
                self._name(disk, homes[group[0]], numbers[group[0]]),
                *numbers[group].tolist(),
            )
            for group in groups
        ]
        for group, reply in zip(groups, self.link.read(commands), strict=True):
            file = disk.files[homes[group[0]]]
            if isinstance(reply, list) and len(reply) == len(group):
                whole = [
                    isinstance(copy, bytes) and len(copy) == file.record_bytes for copy in reply
                ]
                copies = np.frombuffer(bytearray().join(compress(reply, whole)), np.uint8)
                places = numbers[group[whole]] + file.layout.salt
                fetch.accept(
                    copies.reshape(-1, file.record_bytes), places, keys, group[whole], answers
                )

    def _put(self, disk: RunSet, homes: Array, numbers: Array, picks: Array) -> None:
        groups = []
        for group in _groups(homes, numbers, picks):
            file, name = (
                disk.files[homes[group[0]]],
                self._name(disk, homes[group[0]], numbers[group[0]]),
            )
            stored = file.file.view(file.layout.records, file.layout.starts)
            copies = np.frombuffer(stored, f"V{file.record_bytes}")[numbers[group]].tolist()
            pairs = chain.from_iterable(zip(numbers[group].tolist(), copies, strict=True))
            groups.append([("HSET", name, *pairs), ("EXPIRE", name, EXPIRY_SECONDS)])
        self.link.write(groups)
