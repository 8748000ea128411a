"""Applying our messages to a replica, in the order that they were sent."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from embertier.api import values
from embertier.api.store import Store
from embertier.errors import BadTypeError, BadValueError, NotFoundError
from embertier.formats.names import SUBSCRIBER
from embertier.search.attributes import PREFIX
from embertier.store.files.manifest import IDS, ROWS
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
        self._store, self._records, self.progress = store, store._backend.records, progress
        self.files = defaultdict[tuple[str, str], bytearray](bytearray)  # until the end
        self.attach: dict[str, bytes | None] = {}  # with the next commit
        self.meta: dict[str, Any] | None = None
        self.rows = 0

    def is_due(self, header: dict[str, Any], after_loss: bool) -> bool:
        """Whether a message is news. With `after_loss`, a gap before it is accepted."""
        progress, number = self.progress, header["number"]
        if header["store"] != (progress.source or header["store"]):
            raise Foreign(
                f"it is from the store {header['store']!r:.40}, and not from {progress.source}"
            )
        if header["kind"] == "begin" and self._has_forked(header):
            if not after_loss:
                raise Gap("the source went back to a backup, and gave old numbers to new commits")
            progress.version, progress.commit = header["since"], 0
        if header["commit"] <= progress.version or header["commit"] < progress.commit:
            return False
        if header["attempt"] == progress.attempt:
            missing = number > progress.number
        elif number:  # of a publish that another has overtaken, or whose start is gone
            missing = header["commit"] > progress.commit
        else:
            missing = header["since"] > progress.version
        if missing and not after_loss:
            raise (Gap if header["since"] > progress.version else Hole)(
                f"messages between versions {progress.version} and {header['commit']} are missing"
            )
        expected = progress.number if header["attempt"] == progress.attempt else 0
        return bool(missing or number == expected)

    def _has_forked(self, header: dict[str, Any]) -> bool:
        """Whether the last commit that both have was made by two different writers."""
        progress = self.progress
        if any(type(w) is not list or list(map(type, w)) != [int, str] for w in header["writers"]):
            raise Malformed("its list of writers cannot be read")
        common = min(max(progress.version, progress.commit), header["commit"])
        ours, theirs = (
            [name for first, name in writers if first <= common][-1:]
            for writers in (progress.writers, header["writers"])
        )
        return bool(ours and theirs and ours != theirs)

    def replaces_tables(self, header: dict[str, Any]) -> bool:
        """If so, the replica must commit first: `_end` goes by the commits of its rows."""
        forms = header["tables"].values() if header["kind"] == "begin" else ()
        return any(messages.checked(form, _FORM)["whole"] for form in forms)

    def apply(self, header: dict[str, Any], payload: memoryview, after_loss: bool) -> None:
        progress, kind = self.progress, header["kind"]
        if header["attempt"] != progress.attempt:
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
            progress.tables = {n: {**form, "whole": []} for n, form in progress.tables.items()}
        progress.source, progress.attempt = header["store"], header["attempt"]
        progress.commit, progress.number = header["commit"], header["number"] + 1

    def _begin(self, header: dict[str, Any]) -> None:
        store, fields = self._store, ("dim", "dtype", "default", "key_type")
        wanted = [  # all are checked before any is dropped
            values.as_table(name, *(form[field] for field in fields))
            for name, form in header["tables"].items()
        ]
        for name in list(store):
            if store._backend.status.table(name) not in wanted:
                store.drop_table(name)
        for table in wanted:
            store.create_table(*table[:4], key_type=table.key_type, exist_ok=True)
        self._records.arrange(list(header["tables"]))  # NUMKEYS goes by their order
        self.progress.tables = {  # only what is known, since it must be saved
            name: {n: form[n] for n in _FORM}
            | ({"index_bits": 1} if form.get("index_bits") == 1 else {})
            | {"whole": [role for role in (ROWS, IDS) if role in form["whole"]]}
            for name, form in header["tables"].items()
        }
        self.progress.writers, self.progress.began_at = header["writers"], store.version

    def _write(self, header: dict[str, Any], payload: memoryview) -> None:
        table, role, deletes = header["table"], header["role"], header["kind"] == "deletes"
        width = self._records.row_width(table, role)
        keys, rows = messages.keys_and_rows(payload, 0 if deletes else width)
        self._records.write(table, role, keys, None if deletes else rows)
        self.rows += len(keys) * (role == ROWS)

    def _end(self, header: dict[str, Any], after_loss: bool) -> None:
        changes = dict[str, Any]()
        for table, blobs in files_of(self._store).items():
            listed = header["files"].get(table, {})
            if not isinstance(listed, dict):
                raise Malformed("its list of files cannot be read")
            change = changes[table] = dict.fromkeys(blobs.keys() - listed.keys() - {SUBSCRIBER})
            for name, marks in listed.items():
                is_here = name in blobs and [blobs[name].size, blobs[name].crc] == marks
                if is_here or name == SUBSCRIBER:
                    continue
                content = change[name] = bytes(self.files.get((table, name), b""))
                may_travel = not table or name.startswith(PREFIX)
                if [len(content), zlib.crc32(content)] != marks or not may_travel:
                    if not after_loss:
                        raise Gap(f"the file {name!r} of version {header['commit']} is missing")
                    change.clear()
                    break
        for name, form in self.progress.tables.items():
            if not after_loss:  # of a column that was sent whole, all other rows were deleted
                self._records.drop_older(name, form["whole"], self.progress.began_at)
            self._finish_index(
                name,
                form["index"],
                form.get("index_bits", 8),
                changes.get(name) or {},
            )
        self.attach |= changes[""]
        self.meta, self.progress.version = header["meta"], header["commit"]
        self.files.clear()
        self._records.arrange(list(self._store))  # so that even an empty publish is committed

    def _finish_index(self, name: str, wanted: str, bits: int, files: dict[str, Any]) -> None:
        store, backend = self._store, self._store._backend
        metric = backend.indexes.metric(name)
        is_alike = (metric, backend.indexes.bits(name)) == (wanted, bits)
        if metric and not is_alike:
            attributes = files_of(store)[name]
            files = {n: bytes(backend.status.read(blob)) for n, blob in attributes.items()} | files
            store.drop_index(name)
        if wanted:
            if not is_alike:
                store.create_index(name, wanted, bits=bits)
            self._records.attach(name, files)
