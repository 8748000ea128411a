"""Key traces: a .npy array, or a text file of keys."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embertier.errors import BadValueError
from embertier.formats import cells, npy
from embertier.formats.logs import Log
from embertier.formats.sniff import open_text
from embertier.formats.vectors import about
from embertier.kernels.layout import Array

_BLOCK_CHARS = 1 << 20
_SEPARATORS = str.maketrans(dict.fromkeys(',;|"', " "))
KEY_NAMES = "key", "keys"
_GROUPED = re.compile(r'"[0-9]{1,3}(,[0-9]{3})+"')
_TITLES = re.compile(r"(\s*([^\W\d]|#).*\n)*")  # lines that begin with a letter
# Under lines of one cell each, a line of three keys is no row of a table, however long it is.
_MANY_KEYS = re.compile(r"([^,;|\t\n]*\n)*?([-+]?[0-9]+[,;|\t ]+){2}[-+]?[0-9]")


def _place(before: int, i: int) -> str:
    return f"key {before + i + 1}"


def _blocks(path: Path, ends: str) -> Iterator[str]:
    """Text in blocks that stop at one of some characters, so that no key is cut in two."""
    with open_text(path) as file:
        rest = ""
        while block := file.read(_BLOCK_CHARS):
            text = rest + block
            cut = max(map(text.rfind, ends)) + 1
            if len(rest := text[cut:]) > _BLOCK_CHARS:
                raise BadValueError("it has a key of over 1 MiB")
            yield text[:cut]
        yield rest


def _key_column(path: Path, key_type: str) -> tuple[Log, int] | None:
    """If the keys are a column under a header, and not all that the file has."""
    with open_text(path) as file:
        start = file.read(4096)
    if re.match(r'\s*("?[-+]?[0-9]|$)', start) or (key_type == "int" and _MANY_KEYS.match(start)):
        return None
    if start.startswith(",0\n"):
        raise BadValueError("its first column is the index of pandas; save it with index=False")
    log = Log(path, KEY_NAMES)
    names = [name.strip().casefold() for name in log.names or ()]
    if key_type == "int" and (len(names) < 2 or log.separator == " "):
        return None  # a title at most, and a line may have many keys
    if named := [i for i, name in enumerate(names) if name in KEY_NAMES]:
        return log, named[0]
    if key_type == "str":
        return None
    if len(named := [i for i, name in enumerate(names) if name]) > 1:
        raise BadValueError(f'it has the columns {", ".join(names[:20])}; name the keys\' "key"')
    return log, named[0]


def _pieces(path: Path, key_type: str) -> Iterator[Array]:
    before = 0
    if path.suffix.lower() == ".npy":
        for before in range(0, npy.mapped(path).size, _BLOCK_CHARS):
            # Mapped anew each time, so that what was read does not stay in this process's memory.
            piece = np.asarray(npy.mapped(path).flat[before : before + _BLOCK_CHARS])
            if piece.dtype.kind not in "iuU":
                raise BadValueError(f"keys must be integers or strings, not {piece.dtype}")
            yield cells.as_type(piece, key_type, partial(_place, before))
    elif column := _key_column(path, key_type):
        log, place = column
        for rows in log.blocks(log.width):
            keys = rows.columns[place]
            yield cells.TextKeys(key_type)(keys, partial(_place, before))
            before += len(keys)
    elif key_type == "str":  # a string may hold any separator, so each has a line
        for block in _blocks(path, "\n"):
            yield np.array(list(filter(None, block.split("\n"))), object)
    else:
        for block in _blocks(path, "\n\t ,;|"):
            if grouped := '"' in block and _GROUPED.search(block):
                raise BadValueError(f"the commas in {grouped[0]} may mark thousands or other keys")
            text = block.translate(_SEPARATORS)
            fields = (text if before else _TITLES.sub("", text, count=1)).split()
            yield cells.integers(pa.array(fields, pa.string()), partial(_place, before))
            before += len(fields)


def read_trace(path: Path, key_type: str, size: int) -> Iterator[Array]:
    """The keys in batches of `size`, of which only the last may be smaller."""
    rest: list[Array] = []
    with about(path):
        for piece in filter(len, _pieces(path, key_type)):
            rest.append(piece)
            if sum(map(len, rest)) >= size:
                keys = np.concatenate(rest)
                *whole, last = np.split(keys, range(size, len(keys) + 1, size))
                yield from whole
                rest = [last] if len(last) else []
    if rest:
        yield np.concatenate(rest)
