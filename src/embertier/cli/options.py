"""The arguments that commands share."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import embertier
from embertier.api.store import Store
from embertier.cli import output
from embertier.store.files.shards import DATA, MANIFEST
from embertier.store.files.storage import LOCK

if TYPE_CHECKING:
    from embertier.formats.text import Hints


def option(panel: str, text: str, default: object = False, **more: Any) -> Any:
    shown = default if default is False else str(default)
    return Option(help=text, show_default=shown, rich_help_panel=panel, **more)


def named(flag: str, panel: str, text: str, **more: Any) -> Any:
    """As `option`, for one whose flag does not follow from its parameter."""
    return Option(flag, help=text, rich_help_panel=panel, **more)


Names = list[str] | None
StorePath = Annotated[Path, Argument(metavar="STORE", help="The store's folder.")]
StoreOrUrl = Annotated[
    str, Argument(metavar="STORE", help="The store's folder, or a snapshot's URL.")
]
TableName = Annotated[str, Argument(metavar="TABLE", help="The table's name.")]
Ram = Annotated[
    str | None,
    Option(metavar="SIZE", help="RAM budget, such as 2GiB.", show_default="half of the memory"),
]
Gpu = Annotated[str | None, Option(metavar="SIZE", help="GPU budget.", show_default="no GPU")]
Threads = Annotated[int | None, Option(help="Threads for one call.", show_default="all cores")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
PlanFile = Annotated[
    Path | None,
    Option("--plan", "--placement", metavar="FILE", help="Settings from `plan --out`."),
]
At = Annotated[str | None, Option(metavar="TAG", help="Read this tag's version.")]
NewStore = Annotated[Path, Option("--store", metavar="DIR", help="The store's folder.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")]
CheckpointEvery = Annotated[
    int | None, option("Run", "Steps between checkpoints.", "a minute's", min=1)
]
Label = Annotated[str | None, option("Columns", "The column of 0 and 1.")]
Dense = Annotated[Names, option("Columns", "Columns of numbers, as a,b.")]
Ids = Annotated[Names, option("Columns", "Columns of ids, as a,b.")]
Ignore = Annotated[Names, option("Columns", "Columns to leave out, as a,b.")]
Lists = Annotated[Names, option("Columns", "Columns with several ids in a cell, as a,b.")]
Format = Annotated[
    str | None,
    Option("--format", metavar="NAME", help="What the data is, such as csv, jsonl or parquet."),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of every text file.", show_default="utf-8")
]


def hints(file_format: str | None, encoding: str | None) -> "Hints":
    from embertier.formats.text import Hints

    return Hints.given(file_format, encoding, output.note)


def reader(
    path: Path,
    ram: str | None,
    gpu: str | None,
    threads: int | None,
    at: str | None = None,
    plan: Path | None = None,
) -> Store:
    return embertier.open(
        path, ram=ram, gpu=gpu, threads=threads, readonly=True, at=at, placement=plan
    )


def writer(path: Path, ram: str | None, gpu: str | None, threads: int | None) -> Store:
    """A store that exists: a mistyped path must not make one."""
    reader(path, ram, None, threads).close()
    return embertier.open(path, ram=ram, gpu=gpu, threads=threads)


@contextmanager
def all_or_nothing(
    path: Path, ram: str | None, gpu: str | None, threads: int | None, plan: Path | None = None
) -> Iterator[Store]:
    """A store that is made here goes away again if the block fails."""
    absent = [level for level in (path, *path.parents) if not level.exists()]
    was_empty = not path.is_dir() or not any(path.iterdir())
    with embertier.open(path, ram=ram, gpu=gpu, threads=threads, placement=plan) as store:
        try:
            yield store
        except BaseException:
            if was_empty and not store.version:
                store.rollback()
                with suppress(OSError):
                    shutil.rmtree(path / DATA)
                    for name in (MANIFEST, LOCK):
                        (path / name).unlink()
                    for level in absent:
                        level.rmdir()
            raise
