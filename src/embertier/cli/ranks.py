"""Commands under `torchrun`: their store is sharded, and only the first rank prints."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from embertier.api.store import Store
from embertier.cli.options import all_or_nothing, option
from embertier.errors import BadValueError

PANEL = "Under torchrun"
Timeout = Annotated[
    float | None, option(PANEL, "How long to wait for another rank.", metavar="SECONDS")
]


def is_launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ


def is_first() -> bool:
    return not is_launched() or os.environ["RANK"] == "0"


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Those of the flags for ranks that were set."""
    options = {name: value for name, value in options.items() if value}
    if options and not is_launched():
        flag = "--" + next(iter(options)).replace("_", "-")
        raise BadValueError(
            f"{flag} is for several ranks: torchrun --nproc-per-node 2 -m embertier ..."
        )
    return options


@contextmanager
def quiet_unless_first() -> Iterator[None]:
    """An error is still shown, since it is printed after the block."""
    with ExitStack() as held:
        if not is_first():
            nowhere = held.enter_context(Path(os.devnull).open("w"))
            held.enter_context(redirect_stdout(nowhere))
            held.enter_context(redirect_stderr(nowhere))
        yield


@contextmanager
def training_store(
    path: Path,
    ram: str | None,
    gpu: str | None,
    threads: int | None,
    plan: Path | None,
    **options: Any,
) -> Iterator[Store]:
    options = given(options)
    if not is_launched():
        with all_or_nothing(path, ram, gpu, threads, plan) as store:
            yield store
        return
    from embertier import distributed

    with distributed.open(
        path, ram=ram, gpu=gpu, threads=threads, placement=plan, **options
    ) as sharded:
        if sharded.is_server:
            for number in (signal.SIGINT, signal.SIGTERM):  # the trainers need it for their save
                signal.signal(number, signal.SIG_IGN)
            sharded.follow()
            raise typer.Exit
        yield sharded
