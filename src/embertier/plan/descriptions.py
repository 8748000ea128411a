"""The TOML files that describe workloads and machines: those that ship, and a user's."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from embertier.errors import BadValueError

FORMAT = 1


def shipped(kind: str) -> dict[str, Path]:
    return {file.stem: file for file in sorted((Path(__file__).parent / kind).glob("*.toml"))}


def read(kind: str, given: str | Path) -> dict[str, Any]:
    path = Path(given)
    if not path.is_file() and not (path := shipped(kind).get(str(given).lower(), path)).is_file():
        raise BadValueError(f"{given} is no file, nor one of the {kind} {', '.join(shipped(kind))}")
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise BadValueError(f"{path} is not TOML in UTF-8: {error}") from None
    if (number := content.pop("format", FORMAT)) != FORMAT:
        raise BadValueError(f"{path} has format {number!r}, and this version reads {FORMAT}")
    return {"name": path.stem} | content


def section(given: Any, where: str, known: Collection[str], *required: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise BadValueError(f"{where} must be a table of {', '.join(known)}, not {given!r:.40}")
    result = {name.lower().replace("-", "_"): value for name, value in given.items()}
    if unknown := [name for name in result if name not in known]:
        raise BadValueError(f"{where} has {unknown[0]!r}, and may have: {', '.join(known)}")
    if lacking := [name for name in required if name not in result]:
        raise BadValueError(f"{where} lacks {lacking[0]}")
    return result
