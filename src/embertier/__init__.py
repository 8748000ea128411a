"""Embertier: recommender embedding tables that are larger than the fast memory."""

from embertier.api.keys import hash_keys
from embertier.api.store import Store, open  # noqa: A004
from embertier.api.table import Table
from embertier.errors import CorruptionError, Error, LockedError, ResyncError, StorageError

__version__ = "0.1.0"
__all__ = [
    "CorruptionError",
    "Error",
    "LockedError",
    "ResyncError",
    "StorageError",
    "Store",
    "Table",
    "hash_keys",
    "open",
]
