"""`demo`: tables ten times their budget. With no extras, it only writes and reads one."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

import embertier
from embertier.cli import output
from embertier.cli.options import Gpu, Json, Threads
from embertier.cli.reads import run_trace, trace_lines
from embertier.errors import Error
from embertier.kernels.layout import Array
from embertier.store.options import parse_budget

_DIM, _BATCH, _BATCHES = 64, 65_536, 60
_SPREAD = 0x5851F42D4C957F2D  # odd, so distinct numbers give distinct keys


def _rows_of(keys: Array) -> Array:
    """Rows follow from their keys, so that any answer can be checked."""
    rows: Array = (keys[:, None] >> 40).astype(np.float32) + np.arange(_DIM, dtype=np.float32)
    return rows


def _trace(size: int, seed: int) -> Iterator[Array]:
    from embertier.formats.synthetic import power_law

    random = np.random.default_rng(seed)
    return (power_law(random, size, _BATCH) * _SPREAD for _ in range(_BATCHES))


def _look_up(folder: Path, **options: Any) -> tuple[dict[str, Any], list[str]]:
    from embertier.formats.synthetic import SKEW

    size = 10 * options["ram"] // (4 * _DIM)
    with embertier.open(folder, **options) as store:
        table = store.create_table("item", _DIM)
        with output.progress("Writing", "rows") as advance:
            for start in range(0, size, _BATCH):
                keys = np.arange(start, min(start + _BATCH, size)) * _SPREAD
                table.upsert(keys, _rows_of(keys))
                advance(start + len(keys), size)
            store.commit()
            store.compact()
        with output.progress("Checking", "keys") as advance:
            for i, keys in enumerate(_trace(size, seed=0), 1):
                if not np.array_equal(table.lookup(keys), _rows_of(keys)):
                    raise Error("a lookup gave a wrong row; please report this")
                advance(i * _BATCH, _BATCHES * _BATCH)
        result = run_trace(store, "item", _trace(size, seed=1))
    return {"table_bytes": 4 * _DIM * size, "lookups": result}, [
        f"A synthetic table of {size:,} rows of dim {_DIM} ({output.size(4 * _DIM * size)}), "
        f"under a RAM budget of {output.size(options['ram'])}.",
        f"All {_BATCHES * _BATCH:,} rows of a first trace were exact. A second, with Zipf {SKEW}:",
        *trace_lines(result),
        'After pip install "embertier[torch,serve]", the demo trains, compresses and serves.',
    ]


def demo(
    ram: Annotated[str, Option(metavar="SIZE", help="The tables are ten times this.")] = "4MiB",
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Train, compress, serve and change tables ten times their budget, on synthetic data."""
    budget = parse_budget(ram, "ram")
    try:
        from embertier import nn, serve  # noqa: F401
        from embertier.cli.story import tell as run
    except ImportError:  # an extra is missing
        run = _look_up
    with tempfile.TemporaryDirectory(prefix="embertier-demo-") as folder:
        result, lines = run(Path(folder), ram=budget, gpu=gpu, threads=threads)
    output.show(as_json, {"ram_bytes": budget, **result}, *lines)
