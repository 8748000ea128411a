"""Embertier: recommender embedding tables that are larger than the fast memory."""

import importlib
from typing import TYPE_CHECKING

from embertier.api.keys import hash_keys
from embertier.api.shipping import fetch
from embertier.api.store import Store, open  # noqa: A004
from embertier.api.table import Table
from embertier.errors import (
    BadTypeError,
    BadValueError,
    CorruptionError,
    Error,
    LockedError,
    MissingExtraError,
    NotFoundError,
    ResyncError,
    StateError,
    StorageError,
)

if TYPE_CHECKING:
    from embertier.api.index import Hits, Index

__version__ = "0.1.0"
__all__ = [
    "BadTypeError",
    "BadValueError",
    "CorruptionError",
    "Error",
    "Hits",
    "Index",
    "LockedError",
    "MissingExtraError",
    "NotFoundError",
    "ResyncError",
    "StateError",
    "StorageError",
    "Store",
    "Table",
    "fetch",
    "hash_keys",
    "open",
]


def __getattr__(name: str) -> type:
    """Search needs Arrow, which is slow to import, so these two come on first use."""
    if name not in ("Hits", "Index"):
        raise AttributeError(f"module 'embertier' has no attribute {name!r}")
    found: type = getattr(importlib.import_module("embertier.api.index"), name)
    return found
