"""The public `fetch`."""

import os

from embertier.api import values
from embertier.errors import BadValueError


def fetch(
    url: str,
    path: str | os.PathLike[str],
    *,
    at: str | None = None,
    tags: bool = False,
    replace: bool = False,
    resume: bool = False,
) -> int:
    """Make a store in a folder from the snapshot at a URL, and return its version.

    Done again, it downloads only what is new, and that folder's readers can `refresh` to it. `at`
    takes a tag's version, and `tags` the tags too. A folder with other commits needs `replace`.

    `resume` is for the start of a trainer. It fetches the version and the tags only if the folder
    is empty or behind them, and otherwise returns 0, as it does if the URL has no snapshot yet.

        embertier.fetch("s3://bucket/model", "model")
    """
    from embertier.store.bucket import contents, fetching
    from embertier.store.bucket.client import Bucket

    if resume:
        if at is not None or replace:
            raise BadValueError("resume= goes with neither at= nor replace=")
        return fetching.resume(url, values.as_path(path)) or 0
    if at is not None:
        values.check_name(at, "tag")
    wanted = fetching.Fetching(values.as_path(path), at, bool(tags), bool(replace))
    return wanted.run(contents.newest(Bucket(url)))[0]
