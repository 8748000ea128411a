"""Parsing a client's JSON while other threads go on."""

import json
import json.scanner
from typing import Any

MOST_GROWTH = 48  # bytes of objects for a byte of text, as in [[[[]]]]
_AT_ONCE_LETTERS, _FEW_LISTS = 64 << 10, 16_384
# The parser in C holds the GIL throughout, except while it calls Python.
_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
    "object_hook": lambda fields: fields,
}


class _InPython(json.JSONDecoder):
    """For many lists that begin with no number, as there is no hook for lists."""

    def __init__(self) -> None:
        super().__init__()
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def parse(text: str | bytes | bytearray) -> Any:
    """Raises ValueError or RecursionError."""
    if len(text) <= _AT_ONCE_LETTERS:
        return json.loads(text)
    data = text.encode(errors="replace") if isinstance(text, str) else text
    lists = data.count(b"[") - sum(data.count(b"[%c" % start) for start in b"-0123456789")
    return json.loads(text, **_HOOKS) if lists <= _FEW_LISTS else json.loads(text, cls=_InPython)


def parsed_bytes(text: str) -> int:
    """At most what its objects take, with a converted copy of each value."""
    if len(text) <= 1024:
        return MOST_GROWTH * len(text)
    return 4 * len(text) + 112 * sum(map(text.count, ",:[{"))
