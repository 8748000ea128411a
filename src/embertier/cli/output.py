"""Results to standard output, progress to standard error. Users' text is never markup."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.console import Console

Advance = Callable[[int, int | None], None]  # takes what is done, and the total if it is known


def show(as_json: bool, result: Mapping[str, Any], *lines: str) -> None:
    print(json.dumps(result) if as_json else "\n".join(lines))


def size(count: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while count >= 1024 and len(units) > 1:
        count, units = count / 1024, units[1:]
    return f"{count:.4g} {units[0]}"


def grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines of aligned columns: the first to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in (header, *rows)
    ]


def hits_grid(hits: Mapping[str, int]) -> list[str]:
    total = max(sum(hits.values()), 1)
    rows = [(tier, f"{count:,}", f"{count / total:.1%}") for tier, count in hits.items()]
    return grid(("tier", "hits", "share"), rows)


@contextmanager
def progress(what: str, unit: str) -> Iterator[Advance]:
    """A bar on a terminal. In a log it leaves one line, if the work ends well."""
    console = Console(stderr=True)
    done = bars.TextColumn(f"{{task.completed:,}} {unit}")
    columns = bars.TextColumn(what), bars.BarColumn(), done, bars.TimeElapsedColumn()
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(what, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)
    if not console.is_terminal:
        state = bar.tasks[0]
        console.print(f"{what}: {state.completed:,} {unit} in {state.elapsed:.1f} s", markup=False)
