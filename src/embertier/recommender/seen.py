"""What each user has seen: attached Arrow files, each with later items than those before it.

An update adds files of its own events, and takes in the last ones while they are of about its size.
"""

import math
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from embertier.api.store import Store
from embertier.kernels.layout import Array
from embertier.recommender.histories import Histories, cuts_for, ranges
from embertier.store.files.listings import Blob

_MOST_EVENTS = 1 << 20  # in a file, which is made in memory
Users = tuple[Array, Histories]  # distinct keys, and a history for each


def _name(number: int) -> str:
    return f"seen.{number}.arrow" if number else "seen.arrow"


def _encoded(users: Array, taken: Histories) -> bytes:
    taken = taken.of(order := np.argsort(users))
    lists = {"items": taken.keys} | ({} if taken.opens.all() else {"opens": taken.opens})
    lists = {name: pa.LargeListArray.from_arrays(taken.cuts, v) for name, v in lists.items()}
    table, sink = pa.table({"user": users[order], **lists}), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as file:
        file.write_table(table)
    return bytes(sink.getvalue())


class _File:
    def __init__(self, content: memoryview) -> None:
        batch: Any = pa.ipc.open_file(pa.py_buffer(content)).get_batch(0)
        self.users, self._cuts = batch["user"].to_numpy(), batch["items"].offsets.to_numpy()
        self._keys, self.size = batch["items"].values.to_numpy(), int(self._cuts[-1])
        self._opens = batch["opens"].values if "opens" in batch.schema.names else None

    def spans(self, users: Array) -> tuple[Array, Array]:
        places = np.searchsorted(self.users, users).clip(max=len(self.users) - 1)
        found = self.users[places] == users
        return self._cuts[places] * found, self._cuts[places + 1] * found

    def of(self, users: Array) -> Histories:
        starts, stops = self.spans(users)
        places = ranges(starts, stops)
        taken = Histories.plain(self._keys[places], cuts_for(stops - starts))
        if self._opens is not None:
            taken.opens = np.asarray(self._opens.take(places), bool)
        return taken


class Seen:
    """Of the version in view. Files that `earlier` has checked are not checked again."""

    def __init__(self, store: Store, earlier: "Seen | None" = None) -> None:
        status, known = store._backend.status, earlier.files if earlier else {}
        self.files: dict[Blob, _File] = {}
        with status.unchanging:
            while blob := status.version.files.get(_name(len(self.files))):
                self.files[blob] = known.get(blob) or _File(status.read(blob))

    def of(self, users: Array) -> Histories:
        """A user who is unknown has an empty history."""
        parts = [part for file in self.files.values() if len((part := file.of(users)).keys)]
        return reduce(Histories.then, parts) if parts else Histories.nothing(len(users))

    def lengths(self, users: Array) -> Array:
        lengths = np.zeros(len(users), np.int64)
        for starts, stops in (file.spans(users) for file in self.files.values()):
            lengths += stops - starts
        return lengths

    def added(self, pieces: Iterable[Users]) -> dict[str, bytes | None]:
        """The change to the files that puts some events after all that they have."""
        kept, change = list(self.files.values()), dict[str, bytes | None]()
        for users, taken in _grouped(pieces, _MOST_EVENTS):
            while kept and not change and _takes_in(len(taken.keys), kept[-1].size):
                earlier, later = kept.pop(), _File(memoryview(_encoded(users, taken)))
                users = np.union1d(users, earlier.users)
                taken = earlier.of(users).then(later.of(users))
            change[_name(len(kept) + len(change))] = _encoded(users, taken)
        return dict.fromkeys(map(_name, range(len(kept), len(self.files)))) | change


def files_for(pieces: Iterable[Users], whole: bool) -> Iterator[tuple[str, bytes]]:
    """All the files of a model that has none yet. In format 1 there is one with the `whole`."""
    groups = _grouped(pieces, math.inf if whole else _MOST_EVENTS)
    return ((_name(i), _encoded(*group)) for i, group in enumerate(groups))


def _takes_in(size: int, earlier: int) -> bool:
    return earlier <= 2 * size and earlier + size <= _MOST_EVENTS


def _grouped(pieces: Iterable[Users], most: float) -> Iterator[Users]:
    """Pieces of different users, put together into files' worth."""

    def whole() -> Users:
        users, parts = zip(*held, strict=True)
        fields = (
            np.concatenate([getattr(p, n) for p in parts]) for n in ("keys", "opens", "lengths")
        )
        keys, opens, lengths = fields
        return np.concatenate(users), Histories(keys, opens, cuts_for(lengths))

    held, size = list[Users](), 0
    for users, taken in pieces:
        if held and size + len(taken.keys) > most:
            yield whole()
            held, size = [], 0
        held.append((users, taken))
        size += len(taken.keys)
    yield whole()
