"""The first line of a file of JSON, which has its format version and a checksum."""

import zlib

from embertier.errors import check_format, damaged

_STORE = b"embertier"


def frame(version: int, body: bytes, label: bytes = _STORE) -> bytes:
    return b"%s %d %08x\n" % (label, version, zlib.crc32(body, zlib.crc32(b"%d" % version))) + body


def unframe(data: bytes, place: object, newest: int, label: bytes = _STORE) -> bytes:
    line, _, body = data.partition(b"\n")
    fields = line[:80].split(b" ")
    if len(fields) != 3 or not fields[1].isdigit():
        raise damaged(place, "its first line is not a store's")
    if data != frame(version := int(fields[1]), body, label):
        raise damaged(place, f"its checksum does not match (it claims format {version})")
    check_format(place, version, newest)
    return body
