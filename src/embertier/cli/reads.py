"""`lookup` and `replay`."""

import itertools
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embertier.api.store import Store
from embertier.api.table import Table
from embertier.cli import options, output
from embertier.cli.options import hints, reader
from embertier.errors import BadValueError
from embertier.kernels.layout import Array
from embertier.store.plans import TRACE_BATCH
from embertier.terminal import one_field


def lookup(
    path: options.StorePath,
    table: options.TableName,
    keys: Annotated[list[str], Argument(metavar="KEY...", help="Read as the table's key type.")],
    at: options.At = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Print the rows of some keys."""
    if "--" not in sys.argv and (flags := [key for key in keys if key.startswith("--")]):
        raise BadValueError(f"there is no option {flags[0]}; put -- before keys that begin so")
    with reader(path, ram, gpu, threads, at) as store:
        rows, found = store[table].find(typed_keys(store[table], keys))
    lines = [
        f"{one_field(key)}\t{' '.join(map(str, row)) if known else 'missing'}"
        for key, row, known in zip(keys, rows, found, strict=True)
    ]
    output.show(as_json, {"rows": rows.tolist(), "found": found.tolist()}, *lines)


def typed_keys(table: Table, texts: list[str]) -> list[Any]:
    return texts if table.key_type == "str" else list(map(_integer_key, texts))


def _integer_key(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise BadValueError(f"this table has integer keys, and {key!r:.40} is not one") from None


def run_trace(store: Store, table: str, batches: Iterable[Array]) -> dict[str, Any]:
    """Look up batches of keys. Only the lookups are timed."""
    source, before = store[table], store.stats()[table]["hits"]
    count, seconds = 0, 0.0
    with output.progress("Replaying", "keys") as advance:
        for keys in batches:
            began = time.perf_counter()
            source.lookup(keys)
            seconds += time.perf_counter() - began
            advance(count := count + len(keys), None)
        if not count:
            raise BadValueError("the trace has no keys")
    hits = {tier: n - before[tier] for tier, n in store.stats()[table]["hits"].items()}
    return {"keys": count, "hits": hits, "seconds": seconds, "keys_per_second": count / seconds}


def trace_lines(result: dict[str, Any]) -> list[str]:
    speed = f"{result['keys']:,} keys at {result['keys_per_second'] / 1e6:.3g} M keys/s"
    return [*output.hits_grid(result["hits"]), speed]


def replay(
    path: options.StorePath,
    table: options.TableName,
    file: Annotated[Path, Argument(metavar="KEYS_FILE", help="A .npy array, or text.")],
    batch_size: Annotated[int, Option(min=1, max=1 << 24, help="Keys a call.")] = TRACE_BATCH,
    file_format: options.Format = None,
    encoding: options.Encoding = None,
    plan: options.PlanFile = None,
    at: options.At = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Run a key trace once, from empty caches, and show the hits per tier and the speed."""
    from embertier.formats.traces import read_trace

    with reader(path, ram, gpu, threads, at, plan) as store:
        batches = read_trace(file, store[table].key_type, batch_size, hints(file_format, encoding))
        first = list(itertools.islice(batches, 1))
        _load_kernels(path, table, gpu, at, first)
        result = run_trace(store, table, itertools.chain(first, batches))
    output.show(as_json, result, *trace_lines(result))


def _load_kernels(
    path: Path, table: str, gpu: str | None, at: str | None, first: list[Array]
) -> None:
    """Compiling and loading code is no part of the speed, so a throwaway cache does it first."""
    with reader(path, "1MiB", gpu and "1MiB", 1, at) as store:
        for keys in first:
            store[table].lookup(keys)
        for stored, _ in itertools.islice(store[table].scan(), 4):
            store[table].lookup(stored)
