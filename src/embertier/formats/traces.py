"""Key traces: a .npy array, a column of a table, or text that has only keys."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embertier.errors import BadValueError
from embertier.formats import cells, columns, ids, npy, tabular, text
from embertier.formats.tabular import TableFile
from embertier.formats.text import NO_HINTS, Hints
from embertier.kernels.layout import Array

KEYS = "keys"  # the format of text that is no table
FORMATS = *tabular.FORMATS, "npy", KEYS
KEY_NAMES = "key", "keys"
_BLOCK_KEYS, _ENDS = 1 << 20, "\n\t ,;|"
_TITLES = re.compile(r"([\s\",;|]*+([^\W\d]|#).*\n)*")  # lines that begin with a letter
# Under lines of one cell each, a line of three keys is no row of a table, however long it is.
_MANY_KEYS = re.compile(r"([^,;|\t\n]*\n)*?([-+]?[0-9]+[,;|\t ]+){2}[-+]?[0-9]")


def _key_column(path: Path, key_type: str, hints: Hints) -> tuple[TableFile, int] | None:
    """If the keys are a column under a header, and not all that the file has."""
    if tabular.kind_of_file(path, hints) == "text":
        start = next(text.blocks(path, hints.encoding, ends=_ENDS), ("", 1))[0][:4096]
        if key_type == "int" and re.match("[0-9]+::", start):
            raise BadValueError("it is a table cut at ::, with no header to name a key or a label")
        has_many_keys = key_type == "int" and _MANY_KEYS.match(start)
        if has_many_keys or re.match(r'\s*("?[-+]?[0-9]|$)', start):
            return None
        if start.startswith(",0\n"):
            raise BadValueError("its first column is the index of pandas; save it with index=False")
    file = TableFile(path, KEY_NAMES, hints)
    names = file.names or []
    has_columns = len(names) > 1 and file.separator not in (" ", text.SPACES)
    if file.layout and key_type == "int" and not has_columns:
        return None  # a title at most, and a line may have many keys
    if (named := columns.named(names, None, KEY_NAMES)) is not None:
        return file, named
    if file.layout and key_type == "str":
        return None
    if len(filled := [i for i, name in enumerate(names) if name]) != 1:
        file.tell()
        raise BadValueError(f'it has the columns {", ".join(names[:20])}; name the keys\' "key"')
    return file, filled[0]


def _pieces(path: Path, key_type: str, hints: Hints) -> Iterator[Array]:
    before = 0
    if tabular.format_of(path, hints) == "npy":
        hints.tell(f"Reading {path} as an array of keys.")
        for before in range(0, npy.mapped(path).size, _BLOCK_KEYS):
            # Mapped anew each time, so that what was read does not stay in this process's memory.
            array = np.asarray(npy.mapped(path).flat[before : before + _BLOCK_KEYS])
            if array.dtype.kind not in "iuU":
                raise BadValueError(f"keys must be integers or strings, not {array.dtype}")
            yield ids.as_type(array, key_type, cells.counted("key", before))
    elif hints.format != KEYS and (column := _key_column(path, key_type, hints)):
        for block, rows in column[0].blocks():
            keys = block[column[1]].cast("large_string").fill_null("")
            yield ids.TextKeys(key_type)(keys, cells.counted("key", before))
            before += len(rows)
    elif key_type == "str":  # a string may hold any separator, so each has a line
        hints.tell(f"Reading {path} as text with a key on each line.")
        for piece, _ in text.blocks(path, hints.encoding):
            yield np.array(list(filter(None, piece.split("\n"))), object)
    else:
        hints.tell(f"Reading {path} as text that has only integer keys.")
        for piece, line in text.blocks(path, hints.encoding, ends=_ENDS):
            if grouped := '"' in piece and re.search(f'"{cells.THOUSANDS}"', piece):
                raise BadValueError(f"the commas in {grouped[0]} may mark thousands or other keys")
            piece = piece if before else _TITLES.sub("", piece, count=1)
            keys = text.words(piece, line).cells.flatten()
            yield ids.integers(keys, cells.counted("key", before))
            before += len(keys)


def read_trace(path: Path, key_type: str, size: int, hints: Hints = NO_HINTS) -> Iterator[Array]:
    """The keys in batches of `size`, of which only the last may be smaller."""
    tabular.check_format(hints.format, FORMATS)
    with tabular.about(path):
        yield from tabular.regrouped(_pieces(path, key_type, hints), size, np.concatenate)
