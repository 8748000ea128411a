"""The bytes of Kafka messages, ours and HPS's. docs/kafka.md describes them."""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from embertier.errors import check_format
from embertier.kernels.layout import Array

FORMAT = 1
PAYLOAD_BYTES, HPS_BYTES = 512 << 10, 256 << 10
_HEAD, _MAGIC = struct.Struct("<4sIII"), b"EMBT"
_HPS_HEAD, _HPS_MAGIC = struct.Struct("<4sI"), b"HCTR"
_HPS_GROUPS = 8  # HugeCTR's trainer has no setting for it
_COMMON = {"store": str, "since": int, "commit": int, "attempt": str, "number": int}
_FIELDS: dict[str, dict[str, type]] = {
    "begin": {"tables": dict, "writers": list},
    "rows": {"table": str, "role": str},
    "deletes": {"table": str, "role": str},
    "file": {"table": str, "name": str},
    "end": {"files": dict, "meta": dict},
}


class Malformed(Exception):
    """A message that is to be counted and skipped."""


def checked(fields: Any, kinds: Mapping[str, type]) -> dict[str, Any]:
    if not isinstance(fields, dict) or any(type(fields.get(n)) is not k for n, k in kinds.items()):
        raise Malformed(f"it needs the fields {', '.join(kinds)}")
    return fields


def encode(header: Mapping[str, Any], *payload: Any) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    body = b"".join([text, *payload])
    return _HEAD.pack(_MAGIC, zlib.crc32(body, FORMAT), FORMAT, len(text)) + body


def decode(message: bytes) -> tuple[dict[str, Any], memoryview]:
    if len(message) < _HEAD.size or not message.startswith(_MAGIC):
        raise Malformed("it is no message of Embertier's")
    (_, crc, version, size), body = _HEAD.unpack_from(message), memoryview(message)[_HEAD.size :]
    if zlib.crc32(body, version) != crc:
        raise Malformed("its checksum does not match")
    check_format("the stream", version, FORMAT)
    if size > len(body):
        raise Malformed("it is shorter than its header")
    try:
        header = checked(json.loads(bytes(body[:size])), {**_COMMON, "kind": str})
        return checked(header, _FIELDS[header["kind"]]), body[size:]
    except (ValueError, KeyError, RecursionError):
        raise Malformed("its header cannot be read") from None


def keys_and_rows(payload: memoryview, width: int) -> tuple[Array, Array]:
    """All the int64 keys come first, and then their uint8 rows."""
    size, spare = divmod(len(payload), 8 + width)
    if spare:
        raise Malformed(f"it does not hold whole rows of {width} bytes")
    rows = np.frombuffer(payload, np.uint8, offset=8 * size).reshape(size, width)
    return np.frombuffer(payload, np.int64, size).copy(), rows


def _pairs(key_type: str, dim: int) -> np.dtype[Any]:
    return np.dtype([("key", key_type), ("row", "<f4", (dim,))])


def hps_partitions(keys: Array, count: int) -> Array:
    """As HugeCTR's producer chooses them, by Pelle Evensen's mixer rrxmrrxmsx_0."""
    bits = keys.astype(np.uint64)
    for near, far, factor in ((25, 50, 0xA24BAED4963EE407), (24, 49, 0x9FB21C651E98DF25)):
        bits ^= (bits >> near | bits << 64 - near) ^ (bits >> far | bits << 64 - far)
        bits *= np.uint64(factor)
    return ((bits ^ bits >> 28) % _HPS_GROUPS).astype(np.int64) % count


def encode_hps(keys: Array, rows: Array, key_type: str) -> bytes:
    pairs = np.empty(len(keys), _pairs(key_type, rows.shape[1]))
    pairs["key"], pairs["row"] = keys, rows
    return _HPS_HEAD.pack(_HPS_MAGIC, 4 * rows.shape[1]) + pairs.tobytes()


def decode_hps(message: bytes, key_type: str, dim: int) -> tuple[Array, Array]:
    """A beacon, which is any 8 bytes, has no rows."""
    form, body = _pairs(key_type, dim), message[_HPS_HEAD.size :]
    if len(message) != _HPS_HEAD.size:
        if message[: _HPS_HEAD.size] != _HPS_HEAD.pack(_HPS_MAGIC, 4 * dim):
            raise Malformed(f"it does not start with HCTR and the row size {4 * dim}")
        if len(body) % form.itemsize:
            raise Malformed(
                f"it does not hold whole rows with {key_type} keys; "
                "see --hps-keys, or the config's supportlonglong"
            )
    pairs = np.frombuffer(body, form)
    return pairs["key"], pairs["row"]
