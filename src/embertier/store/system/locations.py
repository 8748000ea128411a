"""Telling a path from a URL, which would otherwise become a folder named after its scheme."""

import os
import re

from embertier.errors import BadValueError

# A Path has turned "s3://bucket" into "s3:/bucket", and "s3://" into "s3:".
_SCHEME = re.compile(r"([A-Za-z][\w+.:-]*):(?:/|\Z)", re.ASCII)
_BUCKET = re.compile(r"(?i)(s3|gs|az)://")
_URL = re.compile(r"(\w+)://([A-Za-z0-9][\w.-]*)((?:/(?!\.\.?(?:/|\Z))[^/?#]+)*)/?", re.ASCII)


def is_bucket(place: object) -> bool:
    return isinstance(place, str) and bool(_BUCKET.match(place))


def split_url(url: object) -> tuple[str, str, str]:
    """Its scheme, its bucket, and the path in that."""
    found = isinstance(url, str) and is_bucket(url) and url.isprintable() and _URL.fullmatch(url)
    if not found:  # it is not shown, since it may hold a password
        raise BadValueError(
            "a URL is a string such as s3://bucket/model, gs://bucket/model or "
            "az://container/model, with no credentials, no ? or #, and no empty or dotted part"
        )
    return found[1].lower(), found[2], found[3][1:]


def joined_url(scheme: str, bucket: str, path: str) -> str:
    return f"{scheme}://{bucket}/{path}".rstrip("/")


def check_local(path: str | os.PathLike[str]) -> None:
    """Refuse a URL. Call this before the path is made absolute."""
    if url := _SCHEME.match(os.fsdecode(path)):  # the rest may hold a password
        raise BadValueError(
            f"{url[1]}:/... is a URL, where a local path is needed. Only a snapshot goes to or "
            "from one, which is a string that begins with s3://, gs:// or az://: `embertier "
            f"snapshot URL FOLDER` fetches it. For a folder named {url[1] + ':'!r}, give its "
            "absolute path"
        )
