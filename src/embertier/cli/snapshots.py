"""`snapshot`, and sending a trainer's checkpoints to a URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from embertier.api import values
from embertier.api.store import Store
from embertier.cli import output, ranks
from embertier.cli.options import At, Gpu, Json, Ram, StoreOrUrl, Threads, option, reader
from embertier.errors import BadValueError, Error
from embertier.store.options import GRACE_SECONDS, SnapshotOptions
from embertier.store.system.locations import is_bucket, split_url

SnapshotUrl = Annotated[
    str | None, option("Run", "Send checkpoints there, and --resume from there.", metavar="URL")
]


def snapshot(
    path: StoreOrUrl,
    out: Annotated[str, Argument(metavar="OUT", help="A folder or a URL, new or used before.")],
    at: At = None,
    ram: Ram = None,
    gpu: Gpu = None,
    threads: Threads = None,
    as_json: Json = False,
    copy: Annotated[
        bool, Option("--copy", help="For a backup: share no file with the store, as links do.")
    ] = False,
    tags: Annotated[bool, Option("--tags", help="Take the tags along.")] = False,
    replace: Annotated[
        bool, Option("--replace", help="Go on even if OUT has other or newer commits.")
    ] = False,
    grace: Annotated[
        float, Option(metavar="SECONDS", help="How long a URL keeps files that are out of use.")
    ] = GRACE_SECONDS,
) -> None:
    """Copy the last commit to a folder or a URL, or fetch it from a URL.

    Run again, it moves only what is new.
    """
    options, moved = values.as_snapshot_options(True, copy, tags, replace, grace), None
    if is_bucket(path):
        if is_bucket(out):
            raise BadValueError(
                "one of STORE and OUT must be a folder; fetch to one, and send that"
            )
        from embertier.store.bucket import contents
        from embertier.store.bucket.client import Bucket
        from embertier.store.bucket.fetching import Fetching

        folder, found = values.as_path(out), contents.newest(Bucket(path))
        with output.transfer("Fetching") as progress:
            version, moved = Fetching(folder, at, tags, replace, progress=progress).run(found)
    else:
        with reader(values.as_path(path), ram, gpu, threads, at) as store:
            version = store.version
            if is_bucket(out):
                with output.transfer("Sending") as progress:
                    moved = store._backend.send(out, options, progress)
            else:
                store._backend.snapshot(values.as_path(out), options)
                if str(out)[:4] in ("s3//", "gs//", "az//"):
                    output.note(f"That is a local folder. A URL begins with {out[:2]}://")
    if moved is None:
        output.show(as_json, {"version": version}, f"{out} has version {version}.")
    else:
        line = f"{out} has version {version}, after a transfer of {output.size(moved)}."
        output.show(as_json, {"version": version, "bytes": moved}, line)


def fetch_checkpoint(url: str | None, path: Path, goes_on: bool, timeout: float | None) -> None:
    """Under torchrun the first rank fetches it, and the others get their shards from that one."""
    if url is None:
        return
    split_url(url)
    from embertier.store.bucket.fetching import resume

    if goes_on and ranks.is_first():
        with output.transfer("Fetching") as progress:
            version = resume(url, path, progress)
        if version is not None:
            output.note(f"Fetched version {version} from {url}.")
    if goes_on and ranks.is_launched():
        from embertier.distributed.launch import join_launched
        from embertier.distributed.opening import TIMEOUT_SECONDS

        join_launched(timedelta(seconds=timeout or TIMEOUT_SECONDS))


@contextmanager
def sending(store: Store, url: str | None) -> Iterator[None]:
    """No error of the bucket's stops the training. It only fails the last send, at its end."""
    if url is None:
        yield
        return
    backend, options = store._backend, SnapshotOptions(tags=True)

    def send_the_last() -> None:
        output.note(f"Sending the last checkpoint to {url}.")
        try:
            with output.transfer("Sending") as progress:
                backend.send(url, options, progress)
        except (Error, KeyboardInterrupt) as error:
            cause = error if isinstance(error, Error) else "it was interrupted"
            raise Error(f"the model is saved, but not sent; run `snapshot`: {cause}") from None

    backend.send_commits(url, options)
    try:
        yield
    except typer.Exit:  # it was asked to stop, and has saved
        send_the_last()
        raise
    except BaseException as error:
        backend.stop_sending(finish=isinstance(error, Exception))
        raise
    send_the_last()
