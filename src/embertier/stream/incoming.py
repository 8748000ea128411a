"""Applying our messages to a replica, in the order that they were sent."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embertier.api import values
from embertier.api.store import Store
from embertier.errors import BadTypeError, BadValueError, NotFoundError
from embertier.formats.names import SUBSCRIBER
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array
from embertier.search.attributes import PREFIX
from embertier.store.files.manifest import IDS, ROWS
from embertier.store.files.segment import keys_in, row_addresses, stamps_in
from embertier.store.tiers.column import Change, Column
from embertier.stream import messages
from embertier.stream.messages import Malformed
from embertier.stream.outgoing import files_of

_FORM = {"dim": int, "dtype": str, "default": float, "key_type": str, "index": str, "whole": list}


class Foreign(Malformed):
    """A message from another store than the one that the replica follows."""


class Gap(Exception):
    """Messages that the replica needs are missing."""


class Hole(Gap):
    """Messages of a publish are missing, all of which a new try at it would bring."""


@dataclass
class Progress:
    """What a replica holds of its source. It is saved in the replica's own commit."""

    source: str | None  # None until an empty replica has met one
    version: int  # the source's last commit that is here whole
    attempt: str = ""  # the publish that is under way,
    commit: int = 0  # its commit,
    number: int = 0  # and its next message
    tables: dict[str, Any] = field(default_factory=dict)  # as it has them
    began_at: int = 0  # the replica's own version then
    writers: list[Any] = field(default_factory=list)  # of the source's commits, as in a manifest


class Incoming:
    def __init__(self, store: Store, progress: Progress) -> None:
        self._store, self._engine, self.progress = store, store._engine, progress
        self.files = defaultdict[tuple[str, str], bytearray](bytearray)  # until the end
        self.attach: dict[str, bytes | None] = {}  # with the next commit
        self.meta: dict[str, Any] | None = None
        self.rows = 0

    def is_due(self, header: dict[str, Any], after_loss: bool) -> bool:
        """Whether a message is news. With `after_loss`, a gap before it is accepted."""
        own, number = self.progress, header["number"]
        if header["store"] != (own.source or header["store"]):
            raise Foreign(
                f"it is from the store {header['store']!r:.40}, and not from {own.source}"
            )
        if header["kind"] == "begin" and self._has_forked(header):
            if not after_loss:
                raise Gap("the source went back to a backup, and gave old numbers to new commits")
            own.version, own.commit = header["since"], 0
        if header["commit"] <= own.version or header["commit"] < own.commit:
            return False
        if header["attempt"] == own.attempt:
            missing = number > own.number
        elif number:  # of a publish that another has overtaken, or whose start is gone
            missing = header["commit"] > own.commit
        else:
            missing = header["since"] > own.version
        if missing and not after_loss:
            raise (Gap if header["since"] > own.version else Hole)(
                f"messages between versions {own.version} and {header['commit']} are missing"
            )
        return bool(missing or number == (own.number if header["attempt"] == own.attempt else 0))

    def _has_forked(self, header: dict[str, Any]) -> bool:
        """Whether the last commit that both have was made by two different writers."""
        own = self.progress
        if any(type(w) is not list or list(map(type, w)) != [int, str] for w in header["writers"]):
            raise Malformed("its list of writers cannot be read")
        common = min(max(own.version, own.commit), header["commit"])
        ours, theirs = (
            [name for first, name in writers if first <= common][-1:]
            for writers in (own.writers, header["writers"])
        )
        return bool(ours and theirs and ours != theirs)

    def replaces_tables(self, header: dict[str, Any]) -> bool:
        """If so, the replica must commit first: `_end` goes by the commits of its rows."""
        forms = header["tables"].values() if header["kind"] == "begin" else ()
        return any(messages.checked(form, _FORM)["whole"] for form in forms)

    def apply(self, header: dict[str, Any], payload: memoryview, after_loss: bool) -> None:
        own, kind = self.progress, header["kind"]
        if header["attempt"] != own.attempt:
            self.files.clear()
        try:
            if kind == "begin":
                self._begin(header)
            elif kind == "file":
                self.files[header["table"], header["name"]] += payload
            elif kind == "end":
                self._end(header, after_loss)
            else:
                self._write(header, payload)
        except (BadValueError, BadTypeError, NotFoundError) as error:
            raise Malformed(str(error)) from None
        if after_loss:  # rows that were lost must not be taken for deleted
            own.tables = {name: {**form, "whole": []} for name, form in own.tables.items()}
        own.source, own.attempt, own.commit = header["store"], header["attempt"], header["commit"]
        own.number = header["number"] + 1

    def _begin(self, header: dict[str, Any]) -> None:
        store, forms = self._store, dict[str, Any]()
        for name, form in header["tables"].items():  # all are checked before any is dropped
            values.check_name(name, "table")
            forms[name] = values.as_form(
                *(form[n] for n in ("dim", "dtype", "default", "key_type"))
            )
        for own in map(store.__getitem__, list(store)):
            if forms.get(own.name) != (own.dim, own.dtype, own.default, own.key_type):
                store.drop_table(own.name)
        for name, form in forms.items():
            store.create_table(name, *form[:3], key_type=form[3], exist_ok=True)
        with self._engine.at_rest():  # NUMKEYS goes by their order
            store._catalog.tables = {name: store._catalog.tables[name] for name in forms}
            store._catalog.pending = True
        self.progress.tables = {  # only what is known, since it must be saved
            name: {n: form[n] for n in _FORM}
            | {"whole": [role for role in (ROWS, IDS) if role in form["whole"]]}
            for name, form in header["tables"].items()
        }
        self.progress.writers, self.progress.began_at = header["writers"], store.version

    def _write(self, header: dict[str, Any], payload: memoryview) -> None:
        with self._engine.writing():
            columns, role = self._engine.catalog.table(header["table"]).columns, header["role"]
            if role not in (ROWS, IDS) or role not in columns:
                raise Malformed(f"its table has no column {role!r:.40}")
            column, deletes = columns[role], header["kind"] == "deletes"
            keys, rows = messages.keys_and_rows(payload, 0 if deletes else column.row_width)
            distinct = Distinct(keys)
            change = Change(column, distinct.keys)
            if not deletes:
                change.rows, change.picks = _stored(column, rows, role == ROWS), distinct.last
            self._engine.writer.apply([change])
        self.rows += len(keys) * (role == ROWS)

    def _end(self, header: dict[str, Any], after_loss: bool) -> None:
        store, held, changes = self._store, files_of(self._engine), dict[str, Any]()
        for table, blobs in held.items():
            listed = header["files"].get(table, {})
            if not isinstance(listed, dict):
                raise Malformed("its list of files cannot be read")
            change = changes[table] = dict.fromkeys(blobs.keys() - listed.keys() - {SUBSCRIBER})
            for name, marks in listed.items():
                if name == SUBSCRIBER or (
                    name in blobs and [blobs[name].size, blobs[name].crc] == marks
                ):
                    continue
                content = change[name] = bytes(self.files.get((table, name), b""))
                if [len(content), zlib.crc32(content)] != marks or (
                    table and not name.startswith(PREFIX)
                ):
                    if not after_loss:
                        raise Gap(f"the file {name!r} of version {header['commit']} is missing")
                    change.clear()
                    break
        for name, form in self.progress.tables.items():
            self._finish_table(
                name, form if not after_loss else {**form, "whole": []}, changes.get(name)
            )
        self.attach |= changes[""]
        self.meta, self.progress.version = header["meta"], header["commit"]
        self.files.clear()
        store._catalog.pending = True

    def _finish_table(self, name: str, form: dict[str, Any], files: dict[str, Any] | None) -> None:
        store, engine = self._store, self._engine
        for role, column in engine.catalog.table(name).columns.items():
            if role in form["whole"]:
                self._drop_older(column)
        if (metric := store._indexes.metric(name)) not in ("", form["index"]):
            attributes = {
                n: store._engine.folder.map(b.name, b.size).read(b.crc)
                for n, b in files_of(engine)[name].items()
            }
            store.drop_index(name)
            files = attributes | (files or {})
        if form["index"]:
            if metric != form["index"]:
                store.create_index(name, form["index"])
            store._indexes.attach(name, files or {})

    def _drop_older(self, column: Column) -> None:
        """All of a column was sent, so what was not written since `begin` was deleted."""
        engine = self._engine
        with engine.writing():
            engine.writer.flush([column])
            for batch in column.disk.scan():
                if (old := stamps_in(batch) >> 1 <= self.progress.began_at).any():
                    engine.writer.apply([Change(column, keys_in(batch)[old])])


def _stored(column: Column, rows: Array, are_numbers: bool) -> Array:
    stored = np.zeros((len(rows), column.width), np.uint8)
    stored[:, : column.row_width] = rows
    if are_numbers and not np.isfinite(column.decode(row_addresses(stored))).all():
        raise Malformed("it has a value that is not finite")
    return stored
