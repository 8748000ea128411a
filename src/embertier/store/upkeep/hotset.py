"""The list of cached keys that lets a restart warm up. Losing it loses no data."""

import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np

from embertier.errors import CorruptionError, damaged, storage_errors
from embertier.kernels.layout import Array
from embertier.store.catalog import Catalog
from embertier.store.files.folder import Folder
from embertier.store.files.shards import HOT

_HEADER = b"EMBTRHOT" + struct.pack("<I", 1)
_BLOCK = struct.Struct("<16sII")  # a column's uid, the number of keys, CRC-32
_BLOCK_KEYS = 1 << 17  # at most; a cache lists no more at a time


@contextmanager
def _replacing(folder: Folder) -> Iterator[BinaryIO]:
    draft = folder.path / f"{HOT}.next"
    try:
        with folder.storage.create(draft) as file:
            yield file
        folder.sync(draft)
        folder.storage.rename(draft, folder.path / HOT)
    finally:
        folder.storage.remove(draft)


def _block(uid: bytes, payload: bytes) -> bytes:
    return _BLOCK.pack(uid, len(payload) // 9, zlib.crc32(payload, zlib.crc32(uid))) + payload


@contextmanager
def _rewriting(folder: Folder) -> Iterator[Callable[[str, Array, Array], None]]:
    def write(uid: str, keys: Array, uses: Array) -> None:
        if len(keys):
            file.write(_block(bytes.fromhex(uid), keys.tobytes() + uses.astype(np.uint8).tobytes()))

    with storage_errors(folder.path / HOT), _replacing(folder) as file:
        file.write(_HEADER)
        yield write
        file.write(_block(bytes(16), b""))


def save(catalog: Catalog) -> None:
    """Write down what the caches hold. The caller holds `writing`."""
    uids = {column.number: column.state.uid for column in catalog.columns()}
    with suppress(OSError), _rewriting(catalog.folder) as write:
        for cache in catalog.caches():
            for numbers, keys, uses in cache.entries():
                for number in np.unique(numbers).tolist():
                    write(uids[number], keys[numbers == number], uses[numbers == number])


def prune(catalog: Catalog) -> None:
    """Take the keys that no longer have a row off the list. The caller holds `writing`."""
    columns = {column.state.uid: column for column in catalog.columns()}
    if not catalog.folder.storage.entry(catalog.folder.path / HOT):
        return
    with _rewriting(catalog.folder) as write, suppress(CorruptionError):
        for uid, keys, uses in load(catalog.folder):
            if uid in columns:
                exist = catalog.ram.exist(columns[uid], keys)
                write(uid, keys[exist], uses[exist])


def copy(source: Folder, target: Folder) -> None:
    path = source.path / HOT
    with suppress(OSError), source.storage.open(path) as old, _replacing(target) as new:
        shutil.copyfileobj(old, new)


def load(folder: Folder) -> Iterator[tuple[str, Array, Array]]:
    """Blocks of (column uid, keys, counts of uses)."""
    path = folder.path / HOT
    if not folder.storage.entry(path):
        return
    error = damaged(path, "its checksum does not match; it only lists hot keys, and may be deleted")
    with storage_errors(path), folder.storage.open(path) as file:
        if file.read(len(_HEADER)) != _HEADER:
            raise error
        while len(head := file.read(_BLOCK.size)) == _BLOCK.size:
            uid, count, _ = _BLOCK.unpack(head)
            payload = file.read(9 * min(count, _BLOCK_KEYS))
            if head + payload != _block(uid, payload) or len(payload) != 9 * count:
                break
            if not count:
                return
            keys = np.frombuffer(payload, np.int64, count).copy()
            uses = np.frombuffer(payload, np.uint8, count, 8 * count).astype(np.int64)
            yield uid.hex(), keys, uses
    raise error
