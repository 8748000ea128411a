"""The list of cached keys that lets a restart warm up. Losing it loses no data."""

import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np

from embertier.errors import CorruptionError, damaged, storage_errors
from embertier.kernels.layout import (
    BUCKET_BYTES,
    COLUMN_SHIFT,
    COUNT_SHIFT,
    MAX_COLUMNS,
    MAX_COUNT,
    SLOT_MASK,
    WAYS,
    Array,
)
from embertier.store.catalog import Catalog
from embertier.store.files.folder import Folder
from embertier.store.tiers.slots import SlotMap

HOT = "HOT"
_HEADER = b"EMBTRHOT" + struct.pack("<I", 1)
_BLOCK = struct.Struct("<16sII")  # a column's uid, the number of keys, CRC-32
_STEP_BUCKETS = 1 << 15


@contextmanager
def _replacing(folder: Folder) -> Iterator[BinaryIO]:
    draft = folder.path / f"{HOT}.next"
    try:
        with draft.open("wb") as file:
            yield file
        folder.sync(draft)
        draft.replace(folder.path / HOT)
    finally:
        draft.unlink(missing_ok=True)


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


def _entries(slots: SlotMap, start: int) -> tuple[Array, Array]:
    """The keys and words of the cached rows in one step of the index."""
    stop = min(start + _STEP_BUCKETS, slots.buckets)
    zone = slots.memory[start * BUCKET_BYTES : stop * BUCKET_BYTES]
    buckets = zone.view(np.int64).reshape(-1, 2, WAYS)
    rows = buckets[:, 1] & SLOT_MASK != 0
    return buckets[:, 0][rows], buckets[:, 1][rows]


def save(catalog: Catalog) -> None:
    """Write down what the caches hold. The caller holds `writing`."""
    uids = {column.number: column.state.uid for column in catalog.columns()}
    with suppress(OSError), _rewriting(catalog.folder) as write:
        for tier in catalog.tiers():
            for start in range(0, tier.slots.buckets, _STEP_BUCKETS):
                with tier.latch.shared():
                    keys, words = _entries(tier.slots, start)
                numbers = words >> COLUMN_SHIFT & MAX_COLUMNS
                for number in np.unique(numbers).tolist():
                    own = numbers == number
                    write(uids[number], keys[own], words[own] >> COUNT_SHIFT & MAX_COUNT)


def prune(catalog: Catalog) -> None:
    """Take the keys that no longer have a row off the list. The caller holds `writing`."""
    columns = {column.state.uid: column for column in catalog.columns()}
    if not (catalog.folder.path / HOT).exists():
        return
    with _rewriting(catalog.folder) as write, suppress(CorruptionError):
        for uid, keys, uses in load(catalog.folder):
            if uid in columns:
                exist = catalog.host.exist(columns[uid], keys)
                write(uid, keys[exist], uses[exist])


def copy(source: Folder, target: Folder) -> None:
    with suppress(OSError), (source.path / HOT).open("rb") as original, _replacing(target) as file:
        shutil.copyfileobj(original, file)


def load(folder: Folder) -> Iterator[tuple[str, Array, Array]]:
    """Blocks of (column uid, keys, counts of uses)."""
    path = folder.path / HOT
    if not path.exists():
        return
    error = damaged(path, "its checksum does not match; it only lists hot keys, and may be deleted")
    with storage_errors(path), path.open("rb") as file:
        if file.read(len(_HEADER)) != _HEADER:
            raise error
        while len(head := file.read(_BLOCK.size)) == _BLOCK.size:
            uid, count, _ = _BLOCK.unpack(head)
            payload = file.read(9 * min(count, WAYS * _STEP_BUCKETS))
            if head + payload != _block(uid, payload) or len(payload) != 9 * count:
                break
            if not count:
                return
            keys = np.frombuffer(payload, np.int64, count).copy()
            yield (
                uid.hex(),
                keys,
                np.frombuffer(payload, np.uint8, count, 8 * count).astype(np.int64),
            )
    raise error
