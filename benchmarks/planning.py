"""The planner's predictions, beside what the commands then do."""

import csv
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import embertier as et
from benchmarks.measure import Result
from embertier import plan
from embertier.formats.synthetic import power_law, write_clicks

MIB = 1 << 20


def watched(*arguments):
    """A command's JSON, its seconds, and the peaks of its anonymous and resident bytes."""
    line = [sys.executable, "-m", "embertier", *map(str, arguments), "--json"]
    began, peaks = time.perf_counter(), {"RssAnon:": 0, "VmHWM:": 0}
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while True:
            with suppress(subprocess.TimeoutExpired):
                result = json.loads(process.communicate(timeout=0.01)[0])
                return result, time.perf_counter() - began, *peaks.values()
            status = Path(f"/proc/{process.pid}/status").read_text()
            for name in filter(status.__contains__, peaks):
                peaks[name] = max(peaks[name], 1024 * int(status.split(name)[1].split()[0]))


def steady(rows, size):
    return power_law(np.random.default_rng(0), rows, size)


def drifting(rows, size):
    """Every twentieth of the way, a third of the keys change their popularity."""
    random, order, parts = np.random.default_rng(1), np.arange(rows), []
    for part in np.array_split(steady(rows, size), 20):
        parts.append(order[part])
        moved = np.flatnonzero(random.random(rows) < 1 / 3)
        order[moved] = order[random.permutation(moved)]
    return np.concatenate(parts)


def movielens(ratings):
    rows = list(csv.DictReader(ratings.read_text().splitlines()))
    return np.array(
        [int(row["movieId"]) for row in sorted(rows, key=lambda r: int(r["timestamp"]))]
    )


def prepare(folder, keys, dim):
    """A store with a row for each key, and the trace."""
    with et.open(folder / "store", ram="64MiB") as store:
        table, distinct = store.create_table("item", dim), np.unique(keys)
        for piece in np.array_split(distinct, len(distinct) // 65_536 + 1):
            table.upsert(piece, np.ones((len(piece), dim), np.float32))
    np.save(folder / "keys.npy", keys)
    return folder / "store", folder / "keys.npy"


def predicted_hits(_work, folder):
    traces = {make.__name__: (make(2_000_000, 10_000_000), 64) for make in (steady, drifting)}
    if data := os.environ.get("EMBERTIER_TEST_DATA"):
        traces["MovieLens"] = movielens(Path(data) / "movielens/ratings.csv"), 512
    for name, (keys, dim) in traces.items():
        (store, trace), errors = prepare(folder / name, keys, dim), []
        for ram in ("1MiB", "4MiB", "12MiB") if dim > 64 else ("2MiB", "16MiB", "128MiB"):
            hits = watched("replay", store, "item", trace, "--ram", ram)[0]["hits"]
            expected = plan.place(trace, dim=dim, ram=ram, folder=folder)["hit_rate"]["ram"]
            errors.append(100 * abs(expected - hits["ram"] / len(keys)))
        case = f"The worst error in hit rate at three budgets, {name}"
        yield Result(case, "2 points", max(errors), 2, "points", 1, at_most=True)


def predicted_memory(_work, folder):
    store, trace = prepare(folder / "memory", steady(4_000_000, 20_000_000), 64)
    write_clicks(log := folder / "memory.tsv", 300_000, 0)
    runs = [("replay", trace, 64, ram) for ram in ("32MiB", "384MiB", "2GiB")]
    runs += [("train dlrm", log, *pair) for pair in ((8, "24MiB"), (32, "2GiB"), (96, "192MiB"))]
    for i, (name, source, dim, ram) in enumerate(runs):
        settings = folder / "plan.json"
        expected = watched("plan", source, "--dim", dim, "--ram", ram, "--out", settings)[0]
        rest = (store, "item", trace) if source == trace else (log, "--store", folder / f"m{i}")
        peak = watched(*name.split(), *rest, "--plan", settings)[2]
        figures = expected["bytes"]["process"] / MIB, peak / MIB
        yield Result(f"Memory of `{name}`, dim {dim}, {ram}", "the process", *figures, "MiB", None)


def step_times(_work, folder):
    result = plan.sweep(seconds=2, folder=folder)
    case = "Median error over {} shapes (fastest: {fastest_placement}; predicted: "
    case = (case + "{predicted_fastest_placement})").format(len(result["runs"]), **result)
    yield Result(case, "25%", 100 * result["median_error"], 25, "%", 1, at_most=True)


def profiling(_work, folder):
    keys = np.lib.format.open_memmap(folder / "long.npy", "w+", np.int64, (100, 1_000_000))
    random = np.random.default_rng(0)
    for part in keys:
        part[:] = power_law(random, 1_000_000_000, len(part))
    keys.flush()
    _, seconds, _, peak = watched("plan", folder / "long.npy", "--dim", 64, "--ram", "1GiB")
    yield Result("Profiling 100 million keys", "a minute", seconds, 60, "s", 1, at_most=True)
    yield Result("Its peak resident memory", "1 GiB", peak / MIB, 1024, "MiB", 1, at_most=True)
