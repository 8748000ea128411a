"""`import` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from embertier.api.indexes import check_metric
from embertier.api.values import as_dtype, check_name
from embertier.cli import options, output
from embertier.cli.options import all_or_nothing, hints, reader
from embertier.errors import BadValueError

File = Annotated[Path, Argument(metavar="FILE", help="Its name tells the format.")]


def _check_key_type(key_type: str | None) -> None:
    if key_type not in (None, "int", "str"):
        raise BadValueError(f"--key-type must be int or str, not {key_type!r}")


def import_(
    path: options.StorePath,
    table: options.TableName,
    file: File,
    dtype: Annotated[
        str | None, Option(help="float32, float16, bfloat16, int8 or int4.", show_default="float32")
    ] = None,
    key_column: Annotated[
        str | None,
        Option(help="The keys' column or array: a name, a position (-1 is last), or none."),
    ] = None,
    key_type: Annotated[str | None, Option(help="int or str.", show_default="as found")] = None,
    tensor: Annotated[str | None, Option(help="Which matrix or column of lists to read.")] = None,
    file_format: options.Format = None,
    encoding: options.Encoding = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    index: Annotated[
        str | None, Option(metavar="METRIC", help="Give it a search index, by dot or cosine.")
    ] = None,
) -> None:
    """Load vectors into a table, new or not, and commit. A failed import changes nothing."""
    from embertier.formats.batches import Reading
    from embertier.formats.tabular import about
    from embertier.formats.vectors import import_file

    check_name(table, "table")
    _check_key_type(key_type)
    if index not in (None, "dot", "cosine"):
        raise BadValueError(f"--index must be dot or cosine, not {index!r}")
    reading = Reading(table, key_column, tensor, key_type, hints(file_format, encoding))
    dtype = dtype and as_dtype(dtype)
    with about(file):
        file.stat()  # before a writer opens the store, which joins the shards of a sharded one
    with all_or_nothing(path, ram, gpu, threads) as store:
        if index and table in store:
            check_metric(table, store._backend.indexes.metric(table), index)
        with output.progress("Importing", "rows") as advance:
            rows = import_file(store, file, reading, dtype, lambda n: advance(n, reading.total))
            if index:
                store.create_index(table, index, exist_ok=True)
            version = store.commit()
        made = store[table]
        result = {"rows": rows, "dim": made.dim, "dtype": made.dtype, "key_type": made.key_type}
        result |= {"table_rows": len(made), "version": version, "ignored_columns": reading.ignored}
        for note in reading.notes:
            output.note(note)
        output.show(
            as_json,
            result,
            f"Imported {rows:,} rows of dim {made.dim}, with {made.key_type} keys from "
            f"{reading.keys_from}.",
            *([f"Ignored {str(reading.ignored)[1:-1]}."] if reading.ignored else []),
            f"Version {version}: {table!r} has {len(made):,} rows of {made.dtype}.",
        )


def export(
    path: options.StorePath,
    table: options.TableName,
    file: File,
    key_type: Annotated[str | None, Option(help="int writes string keys as their hashes.")] = None,
    escape_formulas: Annotated[
        bool, Option("--escape-formulas", help="In CSV and TSV, put ' before a key such as =1+1.")
    ] = False,
    at: options.At = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Write a table's keys and float32 rows to a file, or to a folder in HPS's format."""
    from embertier.formats.batches import Export
    from embertier.formats.vectors import export_file

    _check_key_type(key_type)
    if file.resolve().is_relative_to(path.resolve()):
        raise BadValueError(f"{file} is inside the store; write it somewhere else")
    with reader(path, ram, gpu, threads, at) as store:
        source = store[table]
        if key_type == "str" != source.key_type:
            raise BadValueError(f"{table!r} has integer keys; leave out --key-type")
        with output.progress("Exporting", "rows") as advance:
            as_hashes, total = key_type == "int", len(source)
            rows = Export(source, as_hashes, lambda done: advance(done, total), escape_formulas)
            export_file(rows, file)
        if rows.formulas and not escape_formulas:
            output.note(
                f"Warning: a spreadsheet would run {rows.formulas:,} of the keys as formulas. They "
                "are written as they are; pass --escape-formulas for a file that is safe to open."
            )
        summary = f"Wrote {len(source):,} rows of dim {source.dim} to {file}."
        output.show(as_json, {"rows": len(source), "dim": source.dim}, summary)
