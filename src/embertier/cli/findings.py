"""The results of `plan`, `sweep` and `compress` in words and tables.

Each function gives blocks for the terminal, and more for a report. A block is a line, or rows.
What comes before an empty line is the verdict.
"""

from typing import Any

from embertier.cli.output import size

Result = dict[str, Any]
Blocks = list[str | list[list[str]]]
_SHOWN_TABLES = 8
_NAMES = {"auc": "AUC", "normalised_entropy": "Normalised entropy", "recall": "Recall"}
_UPGRADES = {"ram_gib": "GiB of RAM", "gpu_gib": "GiB on each GPU", "gpu": "GPU", "host": "host"}
_WORTHWHILE, _COLD_SHARE = 1.05, 0.02
_PLACES = {
    "gpu": "with all rows on the GPU",
    "hybrid": "with all rows in RAM and the hot ones on the GPU",
    "host": "with all rows in RAM",
    "servers": "with the rows in the servers' RAM",
    "disk": "with all rows on SSD and the hot ones in memory",
}
_LIMITS = {
    "memory capacity": "Memory capacity: most of the time goes to rows that miss the cache.",
    "memory bandwidth": "Memory bandwidth: most of the time goes to moving cached rows.",
    "compute": "Compute: most of the time goes to arithmetic and to the calls themselves.",
    "interconnect": "The interconnect: most of the time goes to exchanges between devices.",
    "disk": "The disk: most of the time goes to reading or writing it.",
}
_CURES = {
    "memory capacity": "A larger budget, or a smaller --dtype or --dim, keeps more rows cached.",
    "memory bandwidth": "A smaller --dtype or --dim moves fewer bytes.",
    "compute": "More memory will help little; try a larger --batch-size or a faster --machine.",
    "interconnect": "A smaller --dim sends fewer bytes, as does training with --wire bfloat16.",
    "disk": "A faster disk or a larger budget will help most.",
}


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.3f}" if seconds < 1e-3 else f"{1e3 * seconds:,.1f}"


def _hits(rates: dict[str, float]) -> str:
    return ", ".join(f"{tier} {rate:.1%}" for tier, rate in rates.items() if rate > 5e-4)


def _devices(layout: Result) -> str:
    hosts = layout["hosts"]
    counts = {"host": hosts, "GPU": hosts * layout["gpus"], "server": layout["servers"]}
    return ", ".join(f"{n} {name}{'s' * (n > 1)}" for name, n in counts.items() if n)


def _alternative(layout: Result, chosen: str) -> list[str]:
    name = layout["kind"] + " (chosen)" * (layout["kind"] == chosen)
    cells = [name, _devices(layout), "", "", "", ""]
    if "hit_rate" in layout:
        moved = size(sum(layout["traffic_bytes"].values()))
        cells[2:] = _hits(layout["hit_rate"]), _ms(layout["step_seconds"]), moved, layout["limiter"]
    if lack := layout["missing"]:
        cells[-1] = f"{lack['tier']} lacks {size(lack['bytes'])}"
        if lack["tier"] == "remote" or (lack["tier"] == "gpu" and not layout["gpus"]):
            cells[-1] = "needs a GPU" if lack["tier"] == "gpu" else "needs more hosts"
    return cells


def _machine(machine: Result) -> list[list[str]]:
    rows = [[name, f"{f['value']:.4g}", f["source"]] for name, f in machine["figures"].items()]
    return [["figure (in bytes and seconds)", "value", "source"], *rows]


def _split(header: list[str], rows: list[list[str]]) -> tuple[Blocks, Blocks]:
    if len(rows) <= _SHOWN_TABLES:
        return [[header, *rows]], []
    rest = f"--json and --report have the other {len(rows) - _SHOWN_TABLES} tables."
    return [[header, *rows[:_SHOWN_TABLES]], rest], [[header, *rows[_SHOWN_TABLES:]]]


def _by_size(result: Result, field: str) -> list[tuple[str, Result]]:
    return sorted(result["tables"].items(), key=lambda pair: -pair[1][field])


def _planned_table(name: str, table: Result) -> list[str]:
    cells = [name, f"{table['rows']:,}", size(table["bytes"]), f"{table['ids_per_sample']:.3g}"]
    cells += [f"{table['distinct_per_batch']:,.0f}", f"{table['skew']:.2f}"]
    drift = "" if table["drift"] is None else f"{table['drift']:.0%}"
    placement = " ".join(filter(None, (table["placement"], table["dtype"], table["sharding"])))
    return [*cells, drift, placement, _hits(table["hit_rate"])]


def _changes(result: Result) -> list[str]:
    """What would make it faster, as far as the model can tell."""
    gains = {
        f"one more {_UPGRADES[name]}": gain["speedup"] for name, gain in result["next"].items()
    }
    for other in result["alternatives"]:
        if not other["missing"] and other["kind"] != result["kind"]:
            change = f"the layout of --choose {other['kind']} ({_devices(other)})"
            gains[change] = result["step_seconds"] / other["step_seconds"]
    best = max(gains, key=gains.__getitem__)
    gain = [f"{best} would be {gains[best]:.2f} times as fast."] * bool(gains[best] >= _WORTHWHILE)
    return [*(text[0].upper() + text[1:] for text in gain), _CURES[result["limiter"]]]


def _verdict(result: Result) -> list[str]:
    sizes, settings, speed = result["bytes"], result["plan"], result["samples_per_second"]
    budgets = [f"{size(settings[n])} of {n.upper()}" for n in ("gpu", "ram") if settings[n]]
    budget = " and ".join(budgets) + " for each rank" * (settings["ranks"] > 1)
    rows_bytes = sum(table["bytes"] for table in result["tables"].values())
    advice = f"Give it {budget}."
    if sizes["ram"] > 4 * rows_bytes:
        advice = f"Its rows take {size(rows_bytes)}. A budget of {budget} leaves room for more. "
        advice += "RAM is only taken as it is used."
        advice += " The GPU's budget is taken at once." * bool(sizes["gpu"])
    rows = sum(table["rows"] for table in result["tables"].values())
    scope = "" if result["rows_are_known"] else f" for the {rows:,} rows that this sample uses,"
    guess = "" if result["machine"]["measured"] else " That machine was never measured."
    limit, change = _LIMITS[result["limiter"]], " ".join(_changes(result))
    if result["kind"] != "disk" and result["samples"]:
        if result["hit_rate"]["disk"] > _COLD_SHARE:
            guess += " Those from disk are only the cold start of this short sample."
        if result["limiter"] == "disk":
            limit = "Only the cold start. Once the cache is warm, no read goes to the disk."
            change = "Nothing. A longer sample would come closer to the steady speed."
    if not result["rows_are_known"]:
        change += " If there are more rows, say so with --rows, or for a log in a workload's file."
    return [
        f"Does it fit? Yes,{scope} on {_devices(result)}, {_PLACES[result['kind']]}. {advice} A "
        f"process will take {size(sizes['process'])} of memory, and the store "
        f"{size(sizes['disk'])} of disk.",
        f"How fast? A predicted {float(f'{speed:.3g}'):,.0f} samples a second, or "
        f"{_ms(result['step_seconds'])} ms a batch. Reads come from "
        f"{_hits(result['hit_rate'])}.{guess}",
        f"What limits it? {limit}",
        f"What to change? {change}",
    ]


def plan(result: Result) -> tuple[Blocks, Blocks]:
    machine = result["machine"]
    header = ["table", "rows", "size", "ids/sample", "distinct/batch", "skew", "drift"]
    header += ["tiers", "hits"]
    tables, rest = _split(header, [_planned_table(*pair) for pair in _by_size(result, "bytes")])
    gains = [f"{_UPGRADES[name]} {gain['speedup']:.2f}x" for name, gain in result["next"].items()]
    layouts = [_alternative(layout, result["kind"]) for layout in result["alternatives"]]
    blocks: Blocks = [
        *_verdict(result),
        "",
        f"{result['workload']}: {result['mode']} in batches of {result['batch_size']:,}. "
        f"Machine: {machine['name']}.",
        *result["assumptions"],
        *tables,
        [["layout", "on", "hits", "ms a step", "traffic", "limiter"], *layouts],
        f"Speed with one more: {', '.join(gains)}.",
    ]
    return blocks, [*rest, _machine(machine)]


def sweep(result: Result) -> tuple[Blocks, Blocks]:
    runs = result["runs"]
    stages = [name for name in runs[0]["stage_seconds"] if name != "exchange"]
    rows = [
        [
            f"{run['varied'].replace('_', ' ')} {run.get(run['varied'], '')}",
            f"{run['samples_per_second']:,.0f}",
            *(f"{run['stage_seconds'][name] / run['step_seconds']:.0%}" for name in stages),
            *(_ms(run["step_seconds"]), _ms(run["predicted_step_seconds"]), f"{run['error']:+.0%}"),
        ]
        for run in runs
    ]
    axes = list(runs[0])[1 : list(runs[0]).index("samples_per_second")]
    base = ", ".join(f"{axis.replace('_', ' ')} {runs[0][axis]}" for axis in axes)
    blocks: Blocks = [
        f"Synthetic ids. The base has {base}.",
        [["varied", "samples/s", *stages, "ms a step", "predicted", "error"], *rows],
        f"The median error is {result['median_error']:.0%}. The fastest placement is "
        f"{result['fastest_placement']}, and the predicted one "
        f"{result['predicted_fastest_placement']}.",
    ]
    return blocks, [_machine(result["machine"])]


def compress(result: Result) -> tuple[Blocks, Blocks]:
    rows = []
    for name, table in _by_size(result, "bytes_before"):
        sizes = size(table["bytes_before"]), size(table["bytes_after"])
        error = f"{table['row_error']:.2g}"
        rows.append([name, f"{table['rows']:,}", table["dtype"], *sizes, error])
    blocks, rest = _split(["table", "rows", "dtype", "before", "after", "row error"], rows)
    blocks.append(
        f"Precision took the rows from {size(result['bytes_before'])} to "
        f"{size(result['bytes_after'])}. Dropping training state saved another "
        f"{size(result['state_bytes'])}."
    )
    for name, change in result["errors"].items():
        line = f"{_NAMES[name]} went from {change['before']:.5f} to {change['after']:.5f}"
        if name in result["budget"] and result["bytes_after"] < result["bytes_before"]:
            line += (
                f". With {result['confidence']:.0%} confidence over all candidates, the loss is at "
                f"most {change['bound']:.2g}; the budget is {result['budget'][name]:g}"
            )
        blocks.append(line + ".")
    if result["too_small_to_tell"]:
        blocks.append("The evaluation data is too small to tell whether fewer bits would do.")
    return blocks, rest
