"""From a file to text, and from text to cells. Every text file is read through here."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from embertier.errors import BadValueError
from embertier.formats.cells import FOOTER, matches
from embertier.kernels.layout import Array

MAX_LINE = 1 << 20  # in characters
MAX_COLUMNS = 4200  # a key and a few more beside the widest row
SPACES = "spaces"  # as a separator, any run of white space; there, a quote is only a letter
CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".lz4": "lz4", ".zst": "zstd"}
ENCODING_CURE = (
    "save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16; that flag "
    "covers every text file of the command, also any --items"
)
COUNTS_LINE = r"([0-9]{1,19}) ([0-9]{1,9})\r?\n"  # word2vec's "rows dim"
_BLOCK = MAX_LINE
_UNDECODED = re.compile(r"[\ud800-\udfff]|^\0", re.M)
_EXPORTED = re.compile(r"key[,\t]v0[^\r]*")
_GAPS = str.maketrans(dict.fromkeys(',;|"[]', " "))
_STRAY_TEXT = "text after a closing quote"
_DOUBLED, _ESCAPED, _LIFTED = r'"(?:[^"]++|"")*+', r'"(?:[^"\\]++|\\.)*+', '""'


@dataclass(frozen=True)
class Hints:
    """What the user said of a command's files, and where to tell them how each was read."""

    format: str | None = None
    encoding: str | None = None
    tell: Callable[[str], None] = lambda _: None

    @classmethod
    def given(cls, name: str | None, encoding: str | None, tell: Callable[[str], None]) -> Self:
        """Each thing is told once, however often a file is read."""
        try:
            "".encode(encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise BadValueError(
                f"--encoding {encoding!r} is unknown; try cp1252 or utf-16"
            ) from None
        return cls(name and name.lower().lstrip("."), encoding, cache(tell))


NO_HINTS = Hints()


class Rows(NamedTuple):
    cells: Any  # a list of strings for each row
    lines: Array  # on which they begin
    rest: str = ""  # the last row, if the text ends inside its quotes
    fault: str = ""


def _open(path: Path, encoding: str | None, newline: str | None) -> TextIO:
    data = pa.input_stream(str(path), CODECS.get(path.suffix.lower()))
    return io.TextIOWrapper(data, encoding or "utf-8", "surrogateescape", newline)


def _check_decoded(text: str, line: int, encoding: str | None) -> None:
    """A NUL may pad a cell, but no line of text begins with one."""
    if ("\0" in text or not text.isascii()) and (bad := _UNDECODED.search(text)):
        line += text.count("\n", 0, bad.start())
        binary = "if it is binary word2vec, pass --format bin; otherwise "
        cure = binary * bool(re.match(COUNTS_LINE, text)) + ENCODING_CURE
        raise BadValueError(f"line {line} is not {encoding or 'UTF-8'} text; {cure}")


def blocks(
    path: Path, encoding: str | None, start: int = 1, ends: str = "\n", longest: int = MAX_LINE
) -> Iterator[tuple[str, int]]:
    """Pieces of text that stop at one of `ends`, from line `start` on, and their first lines."""
    with _open(path, encoding, "") as file:  # a key in an export keeps any carriage return
        newline = "\n" if _EXPORTED.fullmatch(file.readline(MAX_LINE)) else None
    with _open(path, encoding, newline) as file:
        line, rest = 1, file.read(1).removeprefix("\ufeff")
        while (more := file.read(_BLOCK)) or rest:
            text = rest + more
            text += "\n" * (len(more) < _BLOCK and not text.endswith("\n"))
            if len(text) > longest and all(text.find(end, 0, longest) < 0 for end in ends):
                raise BadValueError(f"line {line} is longer than {longest >> 20} MiB")
            cut = max(map(text.rfind, ends)) + 1
            text, rest = text[:cut], text[cut:]
            _check_decoded(text, line, encoding)
            first, line = line, line + text.count("\n")
            if text and line >= start:
                yield text.split("\n", max(start - first, 0))[-1], max(start, first)


def _lift_quoted(text: str, separator: str, is_last: bool) -> tuple[str, Any]:
    """The text with a stand-in for each quoted cell, and those cells as they are written."""
    mark, padding = re.escape(separator), "" if separator == " " else " *+"
    forms = [rf'{body}"(?={padding}(?:{mark}|\r?\n))' for body in (_DOUBLED, _ESCAPED)]
    if not is_last:  # a cell may be open still
        forms.append(_DOUBLED + r"\Z" if separator in ",;" else rf'"(?:[^"{mark}]++|"")*+\Z')
    parts = re.split(rf"(\n|{mark}){padding}({'|'.join(forms)})", "\n" + text)
    quoted, parts[2::3] = parts[2::3], [_LIFTED] * (len(parts) // 3)
    return "".join(parts)[1:], pa.array(quoted, pa.string())


def _unquoted(cells: Any) -> Any:
    """A backslash escapes a quote only in a cell that makes no sense otherwise."""
    inner = pc.utf8_slice_codeunits(cells, 1, -1)
    doubled, escaped = (pc.replace_substring(inner, quote, '"') for quote in ('""', '\\"'))
    return pc.if_else(pc.match_substring_regex(inner, '^([^"]|"")*$'), doubled, escaped)


def split(text: str, line: int, separator: str, is_last: bool = True) -> Rows:
    """The rows that are not blank, of any lengths. Cells lose their quotes, or else any padding."""
    if separator == SPACES:
        return split_at_spaces(text, line)
    plain, quoted = _lift_quoted(text, separator, is_last) if '"' in text else (text, None)
    rows = pc.split_pattern(lines_of(plain), separator)
    offsets, cells, fault = rows.offsets.to_numpy(), rows.values, ""
    cells = pc.ascii_trim(cells, " \r") if " " in plain or "\r" in plain else cells
    is_filled = np.add.reduceat(pc.binary_length(cells).to_numpy(), offsets[:-1]) > 0
    lines = np.arange(line, line + len(rows))
    if quoted is not None:
        lifted = np.asarray(pc.equal(cells, _LIFTED))
        strays = np.flatnonzero(np.asarray(pc.starts_with(cells, '"')) & ~lifted)
        cells = pc.replace_with_mask(cells, lifted, _unquoted(quoted))
        lines += np.append(0, np.cumsum(pc.count_substring(cells, "\n")))[offsets[:-1]]
        if separator == "\t":  # many programs write tabs with no quoting, and quotes as letters
            strays = np.flatnonzero(pc.match_substring_regex(cells, r"(?s)\t.*\n|\n.*\t"))
        if len(strays) and separator in ",;\t":
            first = cells[strays[0]].as_py()
            what = _STRAY_TEXT if '"' in first[1:] else "a quote that never closes"
            what = "a quote that runs on over other rows" if separator == "\t" else what
            fault = f"line {lines[np.searchsorted(offsets, strays[0], 'right') - 1]} has {what}"
    is_open = plain[-1:] == '"'
    rest = text.split("\n", lines[-1] - line)[-1] if is_open else ""
    is_filled[len(rows) - is_open :] = False
    rows = pa.ListArray.from_arrays(offsets, cells)
    return Rows(rows if is_filled.all() else rows.filter(is_filled), lines[is_filled], rest, fault)


def split_at_spaces(text: str, line: int, most: int = 0) -> Rows:
    """With `most` cells to a row, the first one keeps any spaces, as some of GloVe's words must."""
    trimmed = (pc.ascii_rtrim_whitespace if most else pc.ascii_trim_whitespace)(lines_of(text))
    filled = np.flatnonzero(pc.binary_length(trimmed))
    rows = pc.ascii_split_whitespace(trimmed.take(filled), max_splits=most - 1, reverse=True)
    return Rows(rows, line + filled)


def lines_of(text: str) -> Any:
    return pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").values


def words(text: str, line: int) -> Rows:
    """For lines of ids that are no table, in which any separator is as good as another."""
    return split_at_spaces(text.translate(_GAPS), line)


def _regular(text: str, separator: str, width: int) -> list[Any] | None:
    """The columns, if each line is a full row of plain CSV. Arrow's reader takes only those."""
    data, names = text.encode(), list(map(str, range(width)))
    other = rf'[^"\n{re.escape(separator)}'
    plain_csv = rf'^(("([^"\n]|"")*"|{other} ]({other}]*{other} ])?)?(\n|{re.escape(separator)}))*$'
    if len(separator) > 1 or width == 1:  # in one column, a blank line would be a full row
        return None
    if '"' in text and not pc.match_substring_regex(pa.scalar(data), plain_csv).as_py():
        return None
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(delimiter=separator),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != text.count("\n"):
        return None
    columns, may_be_padded = table.to_batches()[0].columns, " " in text and '"' not in text
    return [pc.ascii_trim(column, " ") for column in columns] if may_be_padded else columns


def _squared(rows: Any, lines: Array, width: int, least: int) -> list[Any]:
    """A short row lacks its last cells, and a long one may only end in empty ones."""
    offsets, cells = rows.offsets.to_numpy(), rows.values
    sizes = np.diff(offsets)
    if len(short := np.flatnonzero(sizes < least)):
        is_footer = np.asarray(matches(cells.take(offsets[short]), FOOTER)) & (sizes[short] == 1)
        short = short[~is_footer]
    if len(short):
        raise BadValueError(f"line {lines[short[0]]} has {sizes[short[0]]} cells, not {width}")
    if sizes.max() > width:
        beyond = pc.list_slice(rows, width)
        if (i := pc.index(pc.not_equal(beyond.flatten(), ""), True).as_py()) >= 0:
            row = pc.list_parent_indices(beyond)[i].as_py()
            raise BadValueError(f"line {lines[row]} has more than {width} cells")
    cells = pa.concat_arrays([cells[offsets[0] : offsets[-1]], pa.array([""])])
    starts = offsets[:-1] - offsets[0]
    return [cells.take(np.where(i < sizes, starts + i, len(cells) - 1)) for i in range(width)]


def columns(
    path: Path, encoding: str | None, start: int, separator: str, width: int, least: int
) -> Iterator[tuple[list[Any], Array]]:
    """Blocks of `width` columns of strings, and each row's line. Rows need `least` cells."""
    rest, most_rows, pieces = "", max(MAX_LINE // width, 1), blocks(path, encoding, start)
    coming = next(pieces, None)
    while coming:
        (text, line), coming = coming, next(pieces, None)
        if len(rest) > MAX_LINE:
            raise BadValueError(f"line {line - rest.count(chr(10))} has a quote that never closes")
        text, line, rest = rest + text, line - rest.count("\n"), ""
        if found := _regular(text, separator, width):
            yield found, np.arange(line, line + len(found[0]))
            continue
        rows, lines, rest, fault = split(text, line, separator, is_last=not coming)
        if fault and not (least and fault.endswith(_STRAY_TEXT)):  # a full row has no other reading
            raise BadValueError(
                f"{fault}; a cell that starts with one must be quoted whole, with its own "
                "quotes doubled"
            )
        for i in range(0, len(rows), most_rows):  # short rows grow as they are filled up
            some = slice(i, i + most_rows)
            yield _squared(rows[some], lines[some], width, least), lines[some]
