"""The command `embertier`."""

import functools
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import embertier
from embertier.cli import (
    compiling,
    demo,
    files,
    planning,
    ranks,
    reads,
    recommend,
    samples,
    serve,
    snapshots,
    streams,
    towers,
    train,
    upkeep,
)
from embertier.cli.examples import EXAMPLES
from embertier.errors import Error
from embertier.store.options import default_threads
from embertier.store.system.locations import check_local
from embertier.terminal import LogFormatter, printable


def _refusing_urls(command: Callable[..., Any]) -> Callable[..., Any]:
    """No path that a command is given may be a URL, which would become a folder such as `s3:`."""

    @functools.wraps(command)
    def checked(**arguments: Any) -> Any:
        for given in arguments.values():
            for value in given if isinstance(given, list) else [given]:
                if isinstance(value, Path):
                    check_local(value)
        return command(**arguments)

    return checked


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(samples.samples)
app.command("import")(files.import_)
app.command()(files.export)
app.command(context_settings={"ignore_unknown_options": True})(reads.lookup)  # -1 is a key
app.command()(reads.replay)
app.add_typer(train.app, name="train")
train.app.command()(towers.two_tower)
app.command()(train.predict)
app.command()(recommend.recommend)
app.command()(recommend.similar)
app.command()(serve.serve)
app.command()(streams.publish)
app.command()(compiling.warm_up)
for command in (
    *(planning.plan, planning.sweep, planning.compress),
    *(upkeep.info, upkeep.verify, upkeep.compact),
    *(upkeep.tag, upkeep.restore, snapshots.snapshot),
):
    app.command()(command)
for group, prefix in ((app, ""), (train.app, "train ")):
    for registered in group.registered_commands:
        assert registered.callback
        name = prefix + (registered.name or registered.callback.__name__.replace("_", "-"))
        registered.callback = _refusing_urls(registered.callback)
        registered.epilog = f"For example:\n\nembertier {EXAMPLES[name]}"


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(embertier.__version__)
        raise typer.Exit


@app.callback()
def _about(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Embedding tables larger than the fast memory: GPU, RAM and SSD as one store."""


def main() -> None:
    # Ended by a scheduler, a command tidies up as it does after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if logging.lastResort:
        logging.lastResort.setFormatter(LogFormatter())
    if (threads := default_threads()) != os.cpu_count():  # torch and Arrow ignore a CPU quota
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    # Full collections, while torch is imported and at the exit, would add over a second.
    gc.set_threshold(700, 10, 200)
    if sys.argv[1:2] != ["warm-up"]:
        compiling.announce()
    try:
        with ranks.quiet_unless_first():
            app(prog_name="embertier")
    except (Error, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    finally:
        triton = getattr(sys.modules.get("triton"), "__version__", "3.6.")
        if triton.startswith(("3.6.", "3.7.")):
            gc.freeze()
        else:  # a later one prints all its objects that outlive the interpreter
            gc.unfreeze()
