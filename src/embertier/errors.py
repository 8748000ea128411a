"""Every error that Embertier raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Error(Exception):
    """The base of all Embertier errors."""


class CorruptionError(Error):
    """A stored file is damaged or missing. The message names it."""


class LockedError(Error):
    """Another writer has the store open. The message names it."""


class ResyncError(Error):
    """The change feed no longer reaches back to that version: start again from version 0."""


class StorageError(Error, OSError):
    """The operating system refused a read or a write, as on a full disk."""


class StateError(Error, RuntimeError):
    """The store cannot do this now: it is closed, read-only or has pending writes."""


class BadValueError(Error, ValueError):
    """An argument or an input file has a wrong value."""


class MissingExtraError(BadValueError, ImportError):
    """An optional dependency is not installed."""


def missing_extra(what: str, extra: str, cause: ImportError) -> MissingExtraError:
    return MissingExtraError(f'{what} needs an extra ({cause}): pip install "embertier[{extra}]"')


def check_format(what: object, found: int, newest: int) -> None:
    if found > newest:
        raise Error(
            f"{what} has format version {found}, which is newer than this Embertier reads "
            f"({newest}); upgrade Embertier"
        )


class BadTypeError(Error, TypeError, ValueError):
    """An argument has a wrong type. It is both a TypeError and a ValueError."""


class NotFoundError(Error, KeyError):
    """No table, tag or attached file has that name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message in quotes


def damaged(path: object, how: str) -> CorruptionError:
    return CorruptionError(
        f"{path} is damaged: {how}. "
        "Recover it from a backup, or from a snapshot that does not share the file"
    )


@contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    """Turn what the operating system raises into a StorageError."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise StorageError(error.errno, error.strerror, str(error.filename or path)) from error
