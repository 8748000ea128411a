"""Telling a path from a URL, which would otherwise become a folder named after its scheme."""

import os
import re

from embertier.errors import BadValueError

# A Path has turned "s3://bucket" into "s3:/bucket", and "s3://" into "s3:".
_SCHEME = re.compile(r"([A-Za-z][\w+.:-]*):(?:/|\Z)", re.ASCII)


def check_local(path: str | os.PathLike[str]) -> None:
    """Refuse a URL. Call this before the path is made absolute."""
    if url := _SCHEME.match(os.fsdecode(path)):  # the rest may hold a password
        raise BadValueError(
            f"{url[1]}://... is a URL, and only local paths are supported; use a local path, and "
            f"copy with another tool. For a folder named {url[1] + ':'!r}, give its absolute path"
        )
