"""Draw docs/ratios.svg from the tables of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

DOCS = Path(__file__).parents[1] / "docs"


class Ratio(NamedTuple):
    section: str
    label: str
    standing: float  # 1 just meets the target, and more is better
    is_bold: bool


def ratios():
    """Of each row that has a ratio and a target. An empty first cell repeats the one above."""
    section, case, header = "", "", []
    for line in (DOCS / "benchmarks.md").read_text().splitlines():
        section = line.lstrip("# ") if line.startswith("##") else section
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        header = (header or cells) if cells else []
        if header[-2:] != ["Ratio", "Target"] or cells is header:
            continue
        case = cells[0] or case
        if cells[-2] and (target := re.fullmatch(r"([≥≤]) ([\d.]+)", cells[-1])):
            ratio = cells[-2].strip("*")
            detail = cells[header.index("Peer")] if "Peer" in header[1:-3] else ""
            label = " / ".join(
                shorten(text, 56, placeholder="…") for text in (case, detail) if text
            )
            label = f"{label}: {ratio} ({cells[-1]})".replace("`", "")
            standing = (float(ratio) / float(target[2])) ** (1 if target[1] == "≥" else -1)
            yield Ratio(section, label, standing, ratio != cells[-2])


def draw():
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = list(ratios())
    figure = Figure(figsize=(11, 1 + 0.17 * len(rows)), layout="constrained")
    panel, sections = figure.subplots(), [row.section for row in rows]
    colours = ["C0" if row.standing >= 1 else "C3" for row in rows]
    panel.barh(range(len(rows)), [row.standing - 1 for row in rows], left=1, color=colours)
    panel.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=8)
    panel.set(
        xscale="log",
        xlim=(0.125, 1.1 * max(row.standing for row in rows)),
        ylim=(len(rows) - 0.5, -0.5),
    )
    panel.set_xticks(ticks := [0.5, 1, 2, 4, 8], list(map(str, ticks)))
    panel.set_xlabel("The ratio as a multiple of its target. Red misses it.")
    panel.minorticks_off()
    for section in dict.fromkeys(sections):
        panel.axhline(sections.index(section) - 0.5, color="grey", linewidth=0.5)
        panel.text(0.13, sections.index(section) + 0.3, section, fontsize=8, weight="bold")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ratios"}):
        figure.savefig(DOCS / "ratios.svg", metadata=dict.fromkeys(["Date", "Creator"]))


if __name__ == "__main__":
    draw()
