"""The public `fetch`."""

import os

from embertier.api import values


def fetch(
    url: str,
    path: str | os.PathLike[str],
    *,
    at: str | None = None,
    tags: bool = False,
    replace: bool = False,
) -> int:
    """Make a store in a folder from the snapshot at a URL, and return its version.

    Done again, it downloads only what is new, and that folder's readers can `refresh` to it. `at`
    takes a tag's version, and `tags` the tags too. A folder with other commits needs `replace`.

        embertier.fetch("s3://bucket/model", "model")
    """
    from embertier.store.bucket import contents
    from embertier.store.bucket.client import Bucket
    from embertier.store.bucket.fetching import Fetching

    if at is not None:
        values.check_name(at, "tag")
    fetching = Fetching(values.as_path(path), at, bool(tags), bool(replace))
    return fetching.run(contents.newest(Bucket(url)))[0]
