"""Sending a store's commits to Kafka, beside its writer."""

import fcntl
import json
import logging
import os
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import embertier
from embertier.api.store import Store
from embertier.errors import BadValueError, Error, LockedError, StorageError, check_format
from embertier.formats.names import hps_topic
from embertier.store.files import damaged, storage_errors
from embertier.store.options import whole_number
from embertier.stream import kafka
from embertier.stream.outgoing import Message, Outgoing, files_of

FORMAT = 1  # of the cursor
_TIMEOUT_SECONDS, _FOLLOW_SECONDS, _RETRY_SECONDS = 10.0, 0.02, 1.0
_QUEUE_KBYTES = 32 << 10

_log = logging.getLogger("embertier")


class Publisher:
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
        self._store = embertier.open(
            store.path if isinstance(store, Store) else store, ram="1MiB", readonly=True
        )
        self._brokers, self._hps, self._hps_keys = brokers, hps, hps_keys
        self.topic = kafka.check_topic(
            hps_topic(hps, "") if hps else topic or kafka.own_topic(self._store._catalog.store_id)
        )
        self._since = (
            None if since is None else whole_number(since, "since", 0, self._store.version)
        )
        settings = {
            "message.timeout.ms": 30_000,
            "queue.buffering.max.kbytes": _QUEUE_KBYTES,
            **(config or {}),
        }
        fixed = {"enable_idempotence": True, "enable_gapless_guarantee": True}
        self._connect = partial(kafka.connect, kafka.client.Producer, brokers, settings, **fixed)
        self._producer = self._connect()
        self._cursor: Path | None = None
        self._partitions: dict[str, int] = {}
        self._published = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._producer = None
        self._store.close()

    def publish(self) -> dict[str, int]:
        """Returns once Kafka has it all: `since`, `version`, and the `rows`, `deletes` and `files`.

        If this fails, the next publish sends it again.
        """
        engine, version = self._store._engine, self._store.refresh()
        with self._turn() as cursor:
            since, sent = self._position(cursor) if self._since is None else (self._since, set())
            if since > version:
                raise Error(
                    f"version {since} was published, but the store is at {version}, as after going "
                    "back to a backup; publish a snapshot of it, to new replicas"
                )
            outgoing = Outgoing(engine, since)
            if since < version and self._hps:
                counts = {n: self._partitions_of(hps_topic(self._hps, n)) for n in self._store}
                self._send(outgoing.hps(self._hps, self._hps_keys, counts))
            elif since < version:
                # A snapshot from between the two versions may have other files than either.
                self._send(outgoing.ours(self.topic, sent if version == since + 1 else set()))
            if since < version:
                sent = {blob.name for own in files_of(engine).values() for blob in own.values()}
            if since < version or self._since is not None:
                state = {"format": FORMAT, "version": version, "files": sorted(sent)}
                # Not synced: an older cursor only makes the next publish send more.
                cursor.with_suffix(".next").write_text(json.dumps(state))
                cursor.with_suffix(".next").replace(cursor)
        self._since, self._published = None, version
        return {"since": since, "version": version, **outgoing.counts}

    def follow(self, stop: threading.Event) -> None:
        """Publish each new commit, and outlast outages, until `stop` is set."""
        while not stop.wait(_FOLLOW_SECONDS):
            try:
                if self._store.refresh() != self._published:
                    self.publish()
            except (StorageError, LockedError) as error:
                _log.warning("publishing failed, and will be tried again: %s", error)
                stop.wait(_RETRY_SECONDS)

    def _metadata(self, topic: str | None) -> Any:
        try:
            return self._producer.list_topics(topic, _TIMEOUT_SECONDS)
        except kafka.client.KafkaException as error:
            self._producer.poll(0)  # logs why
            raise StorageError(
                f"Kafka at {self._brokers} does not answer: {error.args[0].str()}"
            ) from None

    def _partitions_of(self, topic: str) -> int:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not self._partitions.get(kafka.check_topic(topic)):
            own = self._metadata(topic).topics[topic]
            self._partitions[topic] = len(own.partitions)
            if not own.partitions:  # a broker may be making it
                if time.monotonic() > deadline:
                    raise StorageError(f"Kafka has no topic {topic}; create it ({own.error})")
                time.sleep(0.1)
        return self._partitions[topic]

    @contextmanager
    def _turn(self) -> Iterator[Path]:
        """The cursor for this cluster and topic, which no other publisher has meanwhile."""
        if not self._cursor:
            cluster = self._metadata(None if self._hps else self.topic).cluster_id or self._brokers
            name = zlib.crc32(f"{cluster} {self.topic}".encode())
            self._cursor = self._store.path / f"PUBLISHED-{name:08x}"
        with storage_errors(self._cursor), self._cursor.with_suffix(".lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LockedError(
                    f"another publisher is sending {self._store.path} to {self.topic}"
                ) from None
            yield self._cursor

    @staticmethod
    def _position(cursor: Path) -> tuple[int, set[str]]:
        if not cursor.exists() or not cursor.stat().st_size:
            return 0, set()
        try:
            state = json.loads(cursor.read_bytes())
            check_format(cursor, state["format"], FORMAT)
            return int(state["version"]), set(state["files"])
        except (ValueError, KeyError, TypeError):
            raise damaged(cursor, "it is no cursor; remove it, and all is sent again") from None

    def _send(self, outgoing: Iterable[Message]) -> None:
        producer, failures = self._producer, list[Any]()

        def note(error: Any, _message: Any) -> None:
            failures.extend(filter(None, [error]))

        try:
            for topic, partition, value in outgoing:
                while not failures:
                    try:
                        producer.produce(topic, value, partition=partition, on_delivery=note)
                        break
                    except BufferError:
                        producer.poll(0.05)
                producer.poll(0)
                if failures:
                    break
            while not failures and producer.flush(0.2):
                pass
        except kafka.client.KafkaException as error:
            failures.append(error.args[0])
        finally:
            with suppress(kafka.client.KafkaException):
                producer.purge()
        if failures:
            self._producer = self._connect()  # one that would leave a hole stops for good
            raise StorageError(
                f"Kafka at {self._brokers} did not take a message: {failures[0].str()}"
            )
