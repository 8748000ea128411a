"""What changed in a store after a version, as messages. The store does not move meanwhile."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from embertier.errors import BadValueError
from embertier.formats.names import hps_topic
from embertier.kernels.layout import RECORD_HEAD
from embertier.search.attributes import PREFIX
from embertier.search.saved import DESCRIPTION, Description
from embertier.store.engine import Engine
from embertier.store.files.manifest import IDS, ROWS, Blob, random_name
from embertier.store.files.segment import keys_in, stamps_in
from embertier.store.tiers.column import Column
from embertier.stream import messages
from embertier.stream.sending import Message, Refused


def files_of(engine: Engine) -> dict[str, dict[str, Blob]]:
    """The files that travel, by table: its attributes, and under "" the commit's own."""
    own = {
        name: {n: blob for n, blob in table.rows.files.items() if n.startswith(PREFIX)}
        for name, table in engine.catalog.tables.items()
    }
    return {"": engine.catalog.version.files, **own}


class Outgoing:
    def __init__(self, engine: Engine, since: int) -> None:
        self._engine, self._since = engine, since
        self.counts = dict.fromkeys(("rows", "deletes", "files"), 0)

    def _feed(self, column: Column) -> Iterator[Any]:
        """If the feed no longer reaches back so far, all that the column has."""
        return column.disk.scan(-1 if self._since < column.state.horizon else self._since)

    def ours(self, topic: str, sent: set[str]) -> Iterator[Message]:
        """`sent` names the files that replicas have. One partition keeps all in order."""
        catalog = self._engine.catalog
        stamp = {"store": catalog.store_id, "since": self._since, "commit": catalog.version.number}
        stamp["attempt"] = random_name()[:16]
        for number, (header, *payload) in zip(count(), self._parts(sent)):
            yield topic, 0, messages.encode({**stamp, "number": number, **header}, *payload)

    def check_end(self, most_bytes: int) -> None:
        """Its size is the user's doing, and it would be refused only after all the rows."""
        if (size := len(messages.encode(self._end()))) > most_bytes:
            raise Refused(
                f"the meta and the list of files of version {self._engine.catalog.version.number} "
                f"take {size:,} bytes, and a message may have {most_bytes:,}; commit large values "
                "in files= and not in meta, or raise the setting message.max.bytes and the topic's "
                "max.message.bytes"
            )

    def _parts(self, sent: set[str]) -> Iterator[tuple[Any, ...]]:
        catalog, folder, files = self._engine.catalog, self._engine.folder, files_of(self._engine)
        tables = {name: self._form(name) for name in catalog.tables}
        yield ({"kind": "begin", "tables": tables, "writers": catalog.version.writers},)
        for name, table in catalog.tables.items():
            for role in (IDS, ROWS):  # a row never shows before its string does
                if role in table.columns:
                    yield from self._records(table.columns[role], {"table": name, "role": role})
        for table_name, own in files.items():
            for name, blob in own.items():
                if blob.name not in sent:
                    self.counts["files"] += 1
                    content = folder.map(blob.name, blob.size).whole(blob.crc)
                    for start in range(0, max(blob.size, 1), messages.PAYLOAD_BYTES):
                        piece = content[start : start + messages.PAYLOAD_BYTES]
                        yield {"kind": "file", "table": table_name, "name": name}, piece
        yield (self._end(),)

    def _end(self) -> dict[str, Any]:
        listed = {
            table: {name: [blob.size, blob.crc] for name, blob in blobs.items()}
            for table, blobs in files_of(self._engine).items()
            if blobs
        }
        return {"kind": "end", "files": listed, "meta": self._engine.catalog.version.meta}

    def _form(self, name: str) -> dict[str, Any]:
        table = self._engine.catalog.table(name)
        state, metric = table.rows.state, ""
        if DESCRIPTION in state.files:
            metric = Description.among(self._engine.folder, state.files).metric
        whole = [role for role, own in table.columns.items() if self._since < own.state.horizon]
        form = {"dim": state.dim, "dtype": state.dtype, "default": state.default}
        return {**form, "key_type": table.key_type, "index": metric, "whole": whole}

    def _records(self, column: Column, about: Mapping[str, str]) -> Iterator[tuple[Any, ...]]:
        step = messages.PAYLOAD_BYTES // (8 + column.row_width)
        for batch in self._feed(column):
            dead = stamps_in(batch) & 1 == 1
            for kind, records in (("rows", batch[~dead]), ("deletes", batch[dead])):
                width = column.row_width if kind == "rows" else 0
                self.counts[kind] += len(records) * (about["role"] == ROWS)
                for start in range(0, len(records), step):
                    own = records[start : start + step]
                    rows = own[:, RECORD_HEAD : RECORD_HEAD + width]
                    yield {"kind": kind, **about}, keys_in(own).tobytes(), rows.tobytes()

    def hps(
        self, model: str, key_type: str, partitions: Mapping[str, int], also_by_remainder: bool
    ) -> Iterator[Message]:
        """`partitions` has their number for each table. Deletes are only counted.

        Nothing orders two partitions, so a key must go to each one that may have an older row.
        """
        for name, table in self._engine.catalog.tables.items():
            topic = hps_topic(model, name)
            step = (messages.HPS_BYTES - 8) // (8 + 4 * table.rows.dim)
            for keys, rows, deleted in map(table.rows.decode_records, self._feed(table.rows)):
                if key_type == "uint32" and (keys[~deleted] >> 32).any():
                    raise BadValueError(
                        f"table {name!r} has keys that do not fit uint32; see --hps-keys"
                    )
                self.counts["deletes"] += int(deleted.sum())
                self.counts["rows"] += int((~deleted).sum())
                homes = messages.hps_partitions(keys, partitions[name])
                others = keys % partitions[name] if also_by_remainder else homes
                for partition in np.union1d(homes, others).tolist():
                    picks = np.flatnonzero(
                        ((homes == partition) | (others == partition)) & ~deleted
                    )
                    for start in range(0, len(picks), step):
                        part = picks[start : start + step]
                        yield (
                            topic,
                            partition,
                            messages.encode_hps(keys[part], rows[part], key_type),
                        )
