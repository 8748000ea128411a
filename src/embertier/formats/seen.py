"""How a store keeps what each user has seen: an attached Arrow file, sorted by the user's key."""

from typing import Any

import numpy as np
import pyarrow as pa

from embertier.api.keys import as_keys
from embertier.api.store import Store
from embertier.errors import BadValueError, check_format
from embertier.kernels.layout import Array

FILE = "seen.arrow"
META_KEY, FORMAT = "two_tower", 1
USERS, ITEMS = "user", "item"  # the tables


def encoded(users: Array, items: Array, cuts: Array) -> memoryview:
    table = pa.table({"user": users, "items": pa.LargeListArray.from_arrays(cuts, items)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as file:
        file.write_table(table.sort_by("user"))
    return memoryview(sink.getvalue())


class Seen:
    """Of the two-tower model in a store's last commit."""

    def __init__(self, store: Store) -> None:
        if not (run := store.meta.get(META_KEY)):
            raise BadValueError(
                f"{store.path} has no retrieval model; make one with `train two-tower`"
            )
        check_format("the model", run["format"], FORMAT)
        if not run["ready"]:
            raise BadValueError(f"the training of {store.path} has not ended; go on with --resume")
        table = pa.ipc.open_file(pa.py_buffer(store.read_file(FILE))).read_all()
        self._users, self._items, self._store = table["user"].to_numpy(), table["items"], store

    def queries(self, users: Any) -> tuple[Array, list[Array]]:
        """Each user's vector, and the keys of the items to leave out."""
        table = self._store[USERS]
        keys, _, strings = as_keys(users, table.key_type)
        places = np.searchsorted(self._users, keys).clip(max=len(self._users) - 1)
        if len(unknown := np.flatnonzero(self._users[places] != keys)):
            user = strings[unknown[0]] if strings else int(keys[unknown[0]])
            raise BadValueError(f"the log had no user {user!r:.60}")
        return table.lookup(keys), [self._items[i].values.to_numpy() for i in places.tolist()]
