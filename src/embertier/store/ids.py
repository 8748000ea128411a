"""The original strings of a table's keys, kept in a column of their own.

A string is its length in two bytes and then its UTF-8, cut into fixed-width chunks. Chunk i is the
row of key + i * _STEP. Being ordinary rows, ids are cached, committed and erased like any others.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from embertier.errors import BadTypeError, BadValueError
from embertier.kernels.cpu.hashing import Distinct, hash_strings
from embertier.kernels.layout import Array
from embertier.store.files.runs import RunSet
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import Change, Column
from embertier.store.tiers.ram import RamTier

MAX_ID_BYTES = 4096
_WIDTH = 40  # a UUID fits in one
SPEC = (_WIDTH // 4, "float32", 0.0)
_STEP = 0x1E3779B97F4A7C15


@dataclass
class Strings:
    """String i is the uint8 text[offsets[i]:offsets[i + 1]]."""

    text: Array
    offsets: Array

    @classmethod
    def of(cls, values: list[Any]) -> Self:
        try:
            if values and isinstance(values[0], bytes):  # as from HDF5, TensorFlow and Triton
                values = list(map(bytes.decode, values))
            encoded = list(map(str.encode, values))
        except TypeError:
            kind = bytes if isinstance(values[0], bytes) else str
            other = next(value for value in values if not isinstance(value, kind))
            raise BadTypeError(
                f"string keys must all be strings, and {other!r:.60} is not"
            ) from None
        except (UnicodeEncodeError, UnicodeDecodeError) as error:
            raise BadValueError(
                f"the key {error.object!r:.60} is not valid Unicode or UTF-8"
            ) from None
        offsets = np.zeros(len(encoded) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)), out=offsets[1:])
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), offsets)

    def hashes(self) -> Array:
        keys = np.empty(len(self.offsets) - 1, np.int64)
        hash_strings(self.text, self.offsets, keys)
        return keys

    def __getitem__(self, i: int) -> str:
        return self.text[self.offsets[i] : self.offsets[i + 1]].tobytes().decode()


def _counting(sizes: Array) -> Array:
    """range(size) for each size, joined."""
    steps: Array = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return steps


def _chunks(keys: Array, lengths: Array) -> tuple[Array, Array]:
    """The keys of all the chunks of these strings, and where each string's first one is."""
    counts = (lengths + 2 + _WIDTH - 1) // _WIDTH
    return np.repeat(keys, counts) + _counting(counts) * _STEP, np.cumsum(counts) - counts


def heads(disk: RunSet, keys: Array, workers: Workers) -> Array:
    """For the keys of stored chunks, those of their strings."""
    keys, moving = keys.copy(), np.arange(len(keys))
    while len(moving := moving[disk.read(keys[moving] - _STEP, workers)[1]]):
        keys[moving] -= _STEP
    return keys


def _lengths(ram: RamTier, column: Column, keys: Array) -> tuple[Array, Array]:
    firsts, found, _ = ram.lookup_stored(column, keys)
    return firsts.view("<u2")[found, 0].astype(np.int64), found


def remember(ram: RamTier, column: Column, keys: Array, strings: Strings) -> Change:
    """The change that stores the strings that are new. Two strings with one hash are refused."""
    lengths = np.diff(strings.offsets)
    if lengths.max(initial=0) > MAX_ID_BYTES:
        start = strings[int(lengths.argmax())][:40]
        raise BadValueError(f"the key {start!r}... is longer than {MAX_ID_BYTES} bytes")
    chunk_keys, firsts = _chunks(keys, lengths)
    rows = np.zeros((len(chunk_keys), _WIDTH), np.uint8)
    rows.view("<u2")[firsts, 0] = lengths
    places = np.repeat(firsts * _WIDTH + 2, lengths) + _counting(lengths)
    rows.reshape(-1)[places] = strings.text[strings.offsets[0] : strings.offsets[-1]]
    distinct = Distinct(chunk_keys)
    stored, found, _ = ram.lookup_stored(column, distinct.keys)
    kept = np.where(found[:, None], stored, rows[distinct.last])
    if (clash := (kept[distinct.inverse] != rows).any(axis=1)).any():
        culprit = strings[int(np.searchsorted(firsts, clash.argmax(), "right")) - 1]
        raise BadValueError(f"the key {culprit!r} has the same 64-bit hash as another; rename it")
    return Change(column, distinct.keys[~found], rows, distinct.last[~found])


def forget(ram: RamTier, column: Column, keys: Array) -> Change:
    """The change that removes the strings of distinct keys."""
    lengths, found = _lengths(ram, column, keys)
    return Change(column, Distinct(_chunks(keys[found], lengths)[0]).keys)


def recall(ram: RamTier, column: Column, keys: Array) -> list[str | None]:
    lengths, found = _lengths(ram, column, keys)
    chunk_keys, firsts = _chunks(keys[found], lengths)
    text = ram.lookup_stored(column, chunk_keys).rows.tobytes()
    spans = zip((firsts * _WIDTH + 2).tolist(), lengths.tolist(), strict=True)
    strings = (text[start : start + length].decode() for start, length in spans)
    return [next(strings) if known else None for known in found.tolist()]
