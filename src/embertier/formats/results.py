"""Writing a command's results to a file as they come, which appears only when it is whole."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv, parquet

from embertier.errors import BadValueError, storage_errors
from embertier.formats.tabular import format_of
from embertier.formats.text import CODECS, NO_HINTS

_SEPARATORS = {"csv": ",", "tsv": "\t"}


@contextmanager
def writing(path: Path, schema: Any, store: Path) -> Iterator[Callable[[list[Any]], None]]:
    """Gives a function that takes some rows, as their columns."""
    kind = format_of(path, NO_HINTS)
    is_parquet = kind in ("parquet", "pq") and path.suffix.lower() not in CODECS
    if not is_parquet and kind not in _SEPARATORS:
        raise BadValueError(f"--out takes a name that ends in .parquet, .csv or .tsv, not {path}")
    if path.resolve().is_relative_to(store.resolve()):
        raise BadValueError(f"{path} is inside the store; write it somewhere else")
    if path.is_dir() or not path.parent.is_dir():
        raise BadValueError(f"{path} is a folder, or in one that does not exist")
    with storage_errors(path), tempfile.TemporaryDirectory("", ".out-", path.parent) as scratch:
        draft = Path(scratch) / "draft"
        options = csv.WriteOptions(delimiter=_SEPARATORS.get(kind, ","), include_header=False)
        with pa.output_stream(str(draft), CODECS.get(path.suffix.lower())) as file:
            if is_parquet:
                writer = parquet.ParquetWriter(file, schema)
            else:
                file.write((options.delimiter.join(schema.names) + "\n").encode())
                writer = csv.CSVWriter(file, schema, write_options=options)
            with writer:
                yield lambda columns: writer.write_table(pa.table(columns, schema=schema))
        draft.replace(path)
