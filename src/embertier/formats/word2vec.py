"""Binary word2vec: a line of "rows dim", then each word, a space and its float32 values."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from embertier.errors import BadValueError
from embertier.formats import cells, ids, text
from embertier.formats.batches import Batch, Reading, batch_rows

COUNTS_LINE = re.compile(text.COUNTS_LINE.encode())
_BLOCK_BYTES = 1 << 20
_MAX_WORD_BYTES = 1 << 16


def _is_text(first_rows: bytes, dim: int) -> bool:
    _, *values = first_rows.partition(b"\n")[0].split() or [b""]
    return len(values) == dim and all(re.fullmatch(rb"[-+.0-9eE]+", value) for value in values)


def _decoded(words: tuple[bytes, ...], encoding: str | None, place: cells.Place) -> list[str]:
    try:
        return [word.decode(encoding or "utf-8") for word in words]
    except UnicodeDecodeError as error:
        raise BadValueError(
            f"{place(words.index(error.object))}: the word {error.object!r:.40} is not "
            f"{error.encoding}; name its encoding with --encoding, such as latin-1"
        ) from None


def read(path: Path, reading: Reading) -> Iterator[Batch]:
    with pa.input_stream(str(path)) as file:
        unread = file.read(_BLOCK_BYTES)
        if not (counts := COUNTS_LINE.match(unread)):
            raise BadValueError('it does not begin with a line of "rows dim", as word2vec does')
        reading.total, dim, unread = int(counts[1]), int(counts[2]), unread[counts.end() :]
        batch_rows(dim)
        if _is_text(unread, dim):
            raise BadValueError("it is word2vec's text, not its binary form; pass --format vec")
        # The C tool ends each row with a newline, and gensim may not. The last group is a cut row.
        record = re.compile(rb"\n?([^ ]*+) (.{%d})|(.+)" % (4 * dim), re.DOTALL)
        to_keys, seen = ids.TextKeys(reading.key_type, are_words=True), 0
        reading.keys_from = "the words"
        while found := record.findall(unread):
            unread = found.pop()[2] if found[-1][2] else b""
            if found:
                words, values, _ = zip(*found, strict=True)
                place = cells.counted("row", seen)
                keys = to_keys(pa.array(_decoded(words, reading.hints.encoding, place)), place)
                yield Batch(keys, np.frombuffer(b"".join(values), "<f4").reshape(-1, dim))
                seen += len(found)
            if len(unread) > _MAX_WORD_BYTES + 4 * dim or not (block := file.read(_BLOCK_BYTES)):
                break
            unread += block
    if seen != reading.total or unread.strip():
        raise BadValueError(
            f"it is cut short or damaged: it announces {reading.total} rows, and {seen} were read"
        )
