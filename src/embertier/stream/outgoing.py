"""What changed in a store after a version, as messages. The store does not move meanwhile."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embertier.api.store import Store
from embertier.errors import BadValueError
from embertier.formats.names import hps_topic
from embertier.search.attributes import PREFIX
from embertier.store.files.listings import Blob
from embertier.store.files.manifest import IDS, ROWS, random_name
from embertier.stream import messages
from embertier.stream.sending import Message, Refused

_LARGEST_NUMBER = 10**12  # of a message in its publish
_FRAMING_BYTES = 128  # Kafka counts 61 for a batch and up to 36 for its record


def files_of(store: Store) -> dict[str, dict[str, Blob]]:
    """The files that travel, by table: its attributes, and under "" the commit's own."""
    status = store._backend.status
    attributes = {
        table: {name: b for name, b in status.state(table).files.items() if name.startswith(PREFIX)}
        for table in store
    }
    return {"": status.version.files, **attributes}


class Outgoing:
    """The store is a reader."""

    def __init__(self, store: Store, since: int) -> None:
        self._store, self._backend, self._since = store, store._backend, since
        self._version = store._backend.status.version
        self._stamp = {"store": self._backend.status.store_id, "since": since}
        self._stamp |= {"commit": self._version.number, "attempt": random_name()[:16]}
        self.counts = dict.fromkeys(("rows", "deletes", "files"), 0)

    def _start(self, table: str, role: str) -> int:
        """If a column's feed no longer reaches back so far, all that it has is sent."""
        return 0 if self._since < self._version.tables[table].columns[role].horizon else self._since

    def ours(self, topic: str, sent: set[str]) -> Iterator[Message]:
        """`sent` names the files that replicas have. One partition keeps all in order."""
        for number, (header, *payload) in enumerate(self._parts(sent)):
            yield topic, 0, messages.encode({**self._stamp, "number": number, **header}, *payload)

    def check_end(self, most_bytes: int) -> None:
        """Its size is the user's doing, and it would be refused only after all the rows."""
        end = messages.encode({**self._stamp, "number": _LARGEST_NUMBER, **self._end()})
        if (size := len(end) + _FRAMING_BYTES) > most_bytes:
            raise Refused(
                f"the meta and the list of files of version {self._version.number} "
                f"take {size:,} bytes, and a message may have {most_bytes:,}; commit large values "
                "in files= and not in meta, or raise the setting message.max.bytes and the topic's "
                "max.message.bytes"
            )

    def _parts(self, sent: set[str]) -> Iterator[tuple[Any, ...]]:
        tables = {name: self._form(name) for name in self._version.tables}
        yield ({"kind": "begin", "tables": tables, "writers": self._version.writers},)
        for name, table in self._version.tables.items():
            for role in (IDS, ROWS):  # a row never shows before its string does
                if role in table.columns:
                    yield from self._records(name, role)
        for table_name, blobs in files_of(self._store).items():
            for name, blob in blobs.items():
                if blob.name not in sent:
                    self.counts["files"] += 1
                    content = self._backend.status.read(blob)
                    for start in range(0, max(blob.size, 1), messages.PAYLOAD_BYTES):
                        piece = content[start : start + messages.PAYLOAD_BYTES]
                        yield {"kind": "file", "table": table_name, "name": name}, piece
        yield (self._end(),)

    def _end(self) -> dict[str, Any]:
        listed = {
            table: {name: [blob.size, blob.crc] for name, blob in blobs.items()}
            for table, blobs in files_of(self._store).items()
            if blobs
        }
        return {"kind": "end", "files": listed, "meta": self._version.meta}

    def _form(self, name: str) -> dict[str, Any]:
        table, columns = self._store[name], self._version.tables[name].columns
        form = {field: getattr(table, field) for field in ("dim", "dtype", "default", "key_type")}
        whole = [role for role, column in columns.items() if self._since < column.horizon]
        form |= {"index_bits": 1} if self._backend.indexes.bits(name) == 1 else {}
        return {**form, "index": self._backend.indexes.metric(name), "whole": whole}

    def _records(self, table: str, role: str) -> Iterator[tuple[Any, ...]]:
        since = self._start(table, role)
        for keys, rows, dead in self._backend.records.changes(table, role, since):
            step = messages.PAYLOAD_BYTES // (8 + rows.shape[1])
            for kind, chosen, payload in (("rows", ~dead, rows), ("deletes", dead, rows[:, :0])):
                header, picks = {"kind": kind, "table": table, "role": role}, np.flatnonzero(chosen)
                self.counts[kind] += len(picks) * (role == ROWS)
                for start in range(0, len(picks), step):
                    part = picks[start : start + step]
                    yield header, keys[part].tobytes(), payload[part].tobytes()

    def hps(
        self, model: str, key_type: str, partitions: Mapping[str, int], also_by_remainder: bool
    ) -> Iterator[Message]:
        """`partitions` has their number for each table. Deletes are only counted.

        Nothing orders two partitions, so a key must go to each one that may have an older row.
        """
        for name in self._store:
            topic, table = hps_topic(model, name), self._store[name]
            step = (messages.HPS_BYTES - 8) // (8 + 4 * table.dim)
            for keys, rows, deleted in table.changes(self._start(name, ROWS)):
                if key_type == "uint32" and (keys[~deleted] >> 32).any():
                    raise BadValueError(
                        f"table {name!r} has keys that do not fit uint32; see --hps-keys"
                    )
                self.counts["deletes"] += int(deleted.sum())
                self.counts["rows"] += int((~deleted).sum())
                homes = messages.hps_partitions(keys, partitions[name])
                others = keys % partitions[name] if also_by_remainder else homes
                for partition in np.union1d(homes, others).tolist():
                    is_due = (homes == partition) | (others == partition)
                    picks = np.flatnonzero(is_due & ~deleted)
                    for start in range(0, len(picks), step):
                        part = picks[start : start + step]
                        message = messages.encode_hps(keys[part], rows[part], key_type)
                        yield topic, partition, message
