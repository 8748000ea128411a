"""Results to standard output, progress to standard error. Users' text is never markup."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from rich import progress as bars
from rich.console import Console

from embertier.terminal import one_field, printable

_LOG_SECONDS = 30.0


class Advance(Protocol):
    def __call__(self, done: int, total: int | None, note: str = "") -> None: ...


def show(as_json: bool, result: Mapping[str, Any], *lines: str) -> None:
    print(json.dumps(result, default=str) if as_json else printable("\n".join(lines)))


def note(*lines: str) -> None:
    """What is no result, such as how a file was read."""
    print(printable("\n".join(lines)), file=sys.stderr)


def size(count: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while count >= 1024 and len(units) > 1:
        count, units = count / 1024, units[1:]
    return f"{count:.4g} {units[0]}"


def grid(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    align: Callable[[str, int], str] = str.rjust,
) -> list[str]:
    """Lines of aligned columns: the first to the left, and the others by `align`."""
    cells = [list(map(one_field, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(align, row[1:], widths[1:])]).rstrip()
        for row in cells
    ]


def hits_grid(hits: Mapping[str, int]) -> list[str]:
    total = max(sum(hits.values()), 1)
    rows = [(tier, f"{count:,}", f"{count / total:.1%}") for tier, count in hits.items()]
    return grid(("tier", "hits", "share"), rows)


@contextmanager
def progress(what: str, unit: str, least: int = 0) -> Iterator[Advance]:
    """A bar on a terminal. In a log it leaves a line now and then, and one at a good end.

    That one is left out if the count is below `least`.
    """
    console, remark = Console(stderr=True), bars.TextColumn("{task.description}", markup=False)
    count = bars.TextColumn(f"{{task.completed:,}} {unit}")
    columns = bars.TextColumn(what), bars.BarColumn(), count, bars.TimeElapsedColumn(), remark
    bar = bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, due = bar.add_task("", total=None), time.monotonic() + _LOG_SECONDS

    def log(note: str) -> None:
        if not console.is_terminal:
            state = bar.tasks[0]
            line = f"{what}: {state.completed:,} {unit} in {state.elapsed:.1f} s"
            console.print(line, *filter(None, [note]), sep="; ", markup=False)

    def advance(done: int, total: int | None, note: str = "") -> None:
        nonlocal due
        note = one_field(note)
        bar.update(task, completed=done, total=total, description=note)
        if time.monotonic() > due:
            due = time.monotonic() + _LOG_SECONDS
            log(note)

    with bar:
        yield advance
    if bar.tasks[0].completed >= least:
        log("")


@contextmanager
def transfer(what: str) -> Iterator[Callable[[int, int], None]]:
    """As `progress`, for bytes."""
    with progress(what, "MiB", least=1) as advance:
        yield lambda done, total: advance(done >> 20, max(total >> 20, 1))
