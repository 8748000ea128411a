"""A result as one HTML page that needs no other file. Users' names stay text."""

import base64
import html
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from embertier.errors import missing_extra

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter
except ImportError as error:
    raise missing_extra("a report", "plot", error) from None

Result = dict[str, Any]
Plot = Callable[[Any, Result], str]  # draws on axes, and gives its caption
_SHOWN_CURVES, _SHOWN_TABLES = 6, 30
_LOOK = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; display: block; overflow-x: auto; margin: 1.2rem 0; }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #ddd; }
th, td { text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; }
.verdict { background: #f6f1e7; border-left: 4px solid #f08a5d; padding: .5rem .8rem; }
img { max-width: 100%; }
p { margin: .4rem 0; overflow-wrap: anywhere; }
"""


def _short(name: str) -> str:
    return name if len(name) <= 32 else name[:31] + "…"


def _stacked(axes: Any, names: list[str], parts: list[dict[str, float]], scale: float) -> None:
    axes.figure.set_figheight(1.3 + 0.3 * len(names))
    left = np.zeros(len(names))
    for i, part in enumerate(parts[0]):
        if (sizes := scale * np.array([bar[part] for bar in parts])).any():
            axes.barh(range(len(names)), sizes, left=left, label=part, color=f"C{i}")
            left += sizes
    axes.set_yticks(range(len(names)), list(map(_short, names)))
    axes.set_ylim(len(names) - 0.4, -0.6)


def _largest(result: Result, by: str, count: int) -> Result:
    return dict(sorted(result["tables"].items(), key=lambda pair: -pair[1][by])[:count])


def _curves(axes: Any, result: Result) -> str:
    sizes = result["curve"]["bytes"]
    axes.plot(sizes, result["curve"]["hit_rate"], "k.-", linewidth=2, label="all tables")
    shown = _SHOWN_CURVES if len(result["tables"]) > 1 else 0
    for name, table in _largest(result, "bytes", shown).items():
        axes.plot(sizes, table["curve"], linewidth=1, label=f" {_short(name)}")
    for tier, style in (("gpu", ":"), ("ram", "--")):
        if 0 < (size := result["bytes"][tier]) < 2 * sizes[-1]:
            axes.axvline(size, color="gray", linestyle=style, label=f"{tier} budget")
    axes.set(xscale="log", xlabel="cache", ylim=(0, 1.02))
    axes.tick_params(which="minor", labelbottom=False)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return "Hit rate against cache size"


def _placement(axes: Any, result: Result) -> str:
    tables = _largest(result, "bytes", _SHOWN_TABLES)
    _stacked(axes, list(tables), [table["hit_rate"] for table in tables.values()], 100)
    axes.set_xlabel("% of reads")
    return "Where the largest tables' reads land"


def _alternatives(axes: Any, result: Result) -> str:
    timed = [layout for layout in result["alternatives"] if "stage_seconds" in layout]
    _stacked(axes, [one["kind"] for one in timed], [one["stage_seconds"] for one in timed], 1e3)
    axes.set_xlabel("ms")
    return "Predicted time per stage"


def _stages(axes: Any, result: Result) -> str:
    runs = result["runs"]
    names = [f"{run['varied']} {run.get(run['varied'], '')}".replace("_", " ") for run in runs]
    _stacked(axes, names, [run["stage_seconds"] for run in runs], 1e3)
    expected = [1e3 * run["predicted_step_seconds"] for run in runs]
    axes.plot(expected, range(len(runs)), "kD", markersize=4, label="predicted")
    axes.set_xlabel("ms")
    return "Measured time per stage"


def _errors(axes: Any, result: Result) -> str:
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    if not (trials := result["candidates"]):
        for name, table in _largest(result, "bytes_before", _SHOWN_CURVES).items():
            sizes, label = [table["bytes_before"], table["bytes_after"]], _short(name)
            axes.plot(sizes, [0, table["row_error"]], "o-", label=f" {label}: {table['dtype']}")
    measure = next(name for name in result["budget"] if not trials or name in result["errors"])
    for verdict, colour in (("passed", "C2"), ("too small to tell", "C1"), ("failed", "C3")):
        if alike := [trial for trial in trials if trial["verdict"] == verdict]:
            errors = [trial["errors"][measure] for trial in alike]
            losses, bounds = (np.array([error[n] for error in errors]) for n in ("loss", "bound"))
            sizes, spans = [trial["bytes"] for trial in alike], (0 * losses, bounds - losses)
            axes.errorbar(sizes, losses, spans, fmt="o", color=colour, capsize=3, label=verdict)
    axes.axhline(result["budget"][measure], color="gray", linestyle="--", label="budget")
    axes.axvline(result["bytes_after"], color="gray", linestyle=":", label="chosen")
    label = measure.replace("_", " ") + ": loss and its bound" * bool(trials)
    axes.set(xlabel="rows", ylabel=label)
    return "Size against error"


_PLOTS: dict[str, list[Plot]] = {
    "plan": [_curves, _placement, _alternatives],
    "sweep": [_stages],
    "compress": [_errors],
}


def _picture(plot: Plot, result: Result) -> str:
    with matplotlib.rc_context(_LOOK):  # type: ignore[arg-type]
        figure, out = Figure((9, 4), layout="constrained"), io.BytesIO()
        caption = plot(figure.subplots(), result)
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(out, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(out.getvalue()).decode()
    return f'<h2>{html.escape(caption)}</h2>\n<img alt="{html.escape(caption)}" src="{source}">'


def _block(block: str | Sequence[Sequence[str]]) -> str:
    if isinstance(block, str):
        return f"<p>{html.escape(block)}</p>"
    rows = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(block)], block, strict=False)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table>"


def page(command: str, result: Result, before: Sequence[Any], after: Sequence[Any]) -> str:
    """Paragraphs and tables, whose first row is their header, stand around the plots."""
    verdict = before[: before.index("")] if "" in before else []
    answers = (html.escape(line).replace("? ", "?</b> ", 1) for line in verdict)
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f"<title>embertier {command}</title>\n<style>{_STYLE}</style>",
            f"<h1>embertier {command}</h1>",
            *(f'<p class="verdict"><b>{answer}</p>' for answer in answers),
            *map(_block, before[len(verdict) :]),
            *(_picture(plot, result) for plot in _PLOTS[command]),
            *(["<h2>Details</h2>"] if after else []),
            *map(_block, after),
        ]
    )
