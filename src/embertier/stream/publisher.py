"""Sending a store's commits to Kafka, beside its writer."""

import errno
import fcntl
import json
import logging
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import embertier
from embertier.api.store import Store
from embertier.errors import (
    BadValueError,
    Error,
    LockedError,
    StorageError,
    check_format,
    damaged,
    storage_errors,
)
from embertier.formats.names import hps_topic
from embertier.store.options import whole_number
from embertier.stream import kafka
from embertier.stream.outgoing import Outgoing, files_of
from embertier.stream.sending import Message, Refused, Sender, pauses

FORMAT = 1  # of the cursor
_FOLLOW_SECONDS, _RETRY_SECONDS = 0.02, 1.0

_log = logging.getLogger("embertier")


@dataclass
class _Cursor:
    version: int = 0
    files: set[str] = field(default_factory=set)  # those that were sent
    hashed: bool = True  # false if HPS's topics may have a key in the partition of its remainder

    @classmethod
    def read(cls, path: Path, since: int | None) -> Self:
        """`since` overrules the stored version, and a damaged file."""
        cursor = cls()
        try:
            if path.exists() and path.stat().st_size:
                state = json.loads(path.read_bytes())
                check_format(path, state["format"], FORMAT)
                cursor = cls(int(state["version"]), set(state["files"]), state.get("hashed", False))
        except (ValueError, KeyError, TypeError):
            if since is None:
                raise damaged(path, "it is no cursor; remove it, and all is sent again") from None
        return cursor if since is None else cls(since, hashed=cursor.hashed)

    def write(self, path: Path) -> None:
        """Not synced: an older cursor only makes the next publish send more."""
        state = {"format": FORMAT, **asdict(self), "files": sorted(self.files)}
        path.with_suffix(".next").write_text(json.dumps(state))
        path.with_suffix(".next").replace(path)


@contextmanager
def _cursor_errors(path: Path) -> Iterator[None]:
    try:
        with storage_errors(path):
            yield
    except StorageError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        cure = "a publisher must be able to read the store, and to write its cursor there"
        raise Refused(error.errno, f"{error.strerror}; {cure}", error.filename) from None


class Publisher(AbstractContextManager["Publisher"]):
    """Sends what was committed since its last publish. It only reads the store.

    The first publish sends all, or what came after the version `since`. With `hps`, a model's
    name, it sends rows alone to that model's topics, in HPS's format with keys of `hps_keys`.
    `config` has librdkafka's settings, such as for SASL and TLS.

        with Publisher("model", "broker:9092") as publisher:
            publisher.publish()
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        brokers: str,
        *,
        topic: str | None = None,
        since: int | None = None,
        hps: str | None = None,
        hps_keys: str = "int64",
        config: Mapping[str, Any] | None = None,
    ) -> None:
        kafka.check_hps_keys(hps_keys)
        if topic and hps:
            raise BadValueError("HPS's topics are named after the model, so give no topic")
        path = store.path if isinstance(store, Store) else store
        self._store = embertier.open(path, ram="1MiB", readonly=True)
        self._brokers, self._hps, self._hps_keys = brokers, hps, hps_keys
        self.topic = kafka.check_topic(
            hps_topic(hps, "")
            if hps
            else topic or kafka.default_topic(self._store._backend.status.store_id)
        )
        newest = self._store.version
        self._since = None if since is None else whole_number(since, "since", 0, newest)
        self._sender = Sender(brokers, config)
        self._cursor: Path | None = None
        self._published = -1

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect from Kafka. Leaving `with` does this."""
        self._sender.close()
        self._store.close()

    def publish(self) -> dict[str, int]:
        """Returns once Kafka has it all: `since`, `version`, and the `rows`, `deletes` and `files`.

        If this fails, the next publish sends it again.
        """
        return self._publish(None)

    def follow(self, stop: threading.Event) -> None:
        """Publish each new commit, and outlast outages, until `stop` is set.

        An error that no new try can get past is raised, with its cure.
        """
        waits = pauses()
        while not stop.wait(_FOLLOW_SECONDS):
            try:
                if self._store.refresh() != self._published:
                    self._publish(stop)
                    waits = pauses()
            except Refused:
                raise
            except (StorageError, LockedError) as error:
                if not stop.is_set():
                    _log.warning("publishing failed, and will be tried again: %s", error)
                # Only a failure of the store's own disk can recur after messages were sent.
                stop.wait(next(waits) if getattr(error, "errno", None) else _RETRY_SECONDS)

    def _publish(self, stop: threading.Event | None) -> dict[str, int]:
        version = self._store.refresh()
        with self._turn() as path:
            cursor = _Cursor.read(path, self._since)
            if (since := cursor.version) > version:
                raise Error(
                    f"version {since} was published, but the store is at {version}, as after going "
                    "back to a backup; publish a snapshot of it, to new replicas"
                )
            outgoing = Outgoing(self._store, since)
            if since < version:
                self._sender.send(self._messages(outgoing, cursor), stop)
                cursor.files = {
                    b.name for blobs in files_of(self._store).values() for b in blobs.values()
                }
            if since < version or self._since is not None:
                cursor.version = self._since = version  # so a full disk makes it send nothing twice
                cursor.write(path)
        self._since, self._published = None, version
        return {"since": since, "version": version, **outgoing.counts}

    def _messages(self, outgoing: Outgoing, cursor: _Cursor) -> Iterator[Message]:
        """What can be refused is, before the first of them."""
        partitions_of = self._sender.partitions_of
        if self._hps:
            counts = {name: partitions_of(hps_topic(self._hps, name)) for name in self._store}
            return outgoing.hps(self._hps, self._hps_keys, counts, not cursor.hashed)
        outgoing.check_end(self._sender.message_bytes)
        partitions_of(self.topic)
        # A snapshot from between the two versions may have other files than either.
        is_next = self._store.version == cursor.version + 1
        return outgoing.ours(self.topic, cursor.files if is_next else set())

    @contextmanager
    def _turn(self) -> Iterator[Path]:
        """The cursor for this cluster and topic, which no other publisher has meanwhile."""
        if not self._cursor:
            about = self._sender.metadata(None if self._hps else self.topic)
            name = zlib.crc32(f"{about.cluster_id or self._brokers} {self.topic}".encode())
            self._cursor = self._store.path / f"PUBLISHED-{name:08x}"
        with _cursor_errors(self._cursor), self._cursor.with_suffix(".lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LockedError(
                    f"another publisher is sending {self._store.path} to {self.topic}"
                ) from None
            yield self._cursor
