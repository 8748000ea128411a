"""Keeping a replica up to date from Kafka. Its offsets are part of its own commits."""

import copy
import json
import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self

from embertier.api.store import Store
from embertier.api.values import real_number
from embertier.errors import (
    BadTypeError,
    BadValueError,
    Error,
    ResyncError,
    StateError,
    check_format,
)
from embertier.formats.names import SUBSCRIBER, hps_topic
from embertier.store.folder import random_name
from embertier.stream import kafka, messages
from embertier.stream.incoming import Foreign, Gap, Incoming, Progress
from embertier.stream.messages import Malformed

FORMAT = 1  # of the state
_BATCH, _BATCH_SECONDS = 64, 0.2
_LOOK_SECONDS, _LOOK_WAIT_SECONDS, _MOST_LOOK_SECONDS, _LOG_SECONDS = 0.25, 0.5, 5.0, 10.0

_log = logging.getLogger("embertier")


def saved_state(store: Store) -> dict[str, Any]:
    if SUBSCRIBER not in store._catalog.version.files:
        return {}
    state: dict[str, Any] = json.loads(store.read_file(SUBSCRIBER))
    check_format("the replica's progress", state["format"], FORMAT)
    return state


def _first_progress(store: Store) -> Progress:
    manifest = store._engine.folder.manifest
    writers = list(manifest.head.writers)
    if manifest.origin:
        return Progress(manifest.origin.store, manifest.origin.version, writers=writers)
    # A plain copy of the folder has its source's id, and an empty store may follow any.
    return (
        Progress(manifest.store, store.version, writers=writers)
        if list(store)
        else Progress(None, 0)
    )


class Subscriber:
    """Applies a source's publishes to a snapshot of it, and commits them with their offsets.

    With `hps`, a model's name, it also reads that model's topics in HPS's format, with keys of
    `hps_keys`. `skip_lost` goes on past updates that Kafka no longer has, and only logs that.
    `config` has librdkafka's settings. Nothing else may write to the store.

        with Subscriber(replica, "broker:9092") as subscriber:
            while True:
                subscriber.poll()
    """

    def __init__(
        self,
        store: Store,
        brokers: str,
        *,
        topic: str | None = None,
        hps: str | None = None,
        hps_keys: str = "int64",
        skip_lost: bool = False,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(store, Store):
            raise BadTypeError(f"a subscriber takes an open store, not {store!r:.60}")
        kafka.check_hps_keys(hps_keys)
        store._engine.folder.check_writable()
        self._store, self._hps, self._hps_keys, self._skip_lost = store, hps, hps_keys, skip_lost
        self._load()
        source = self._incoming.progress.source
        if not (topic or source or hps):
            raise BadValueError(
                "an empty store does not know its source; start from a snapshot, or name the topic"
            )
        self.topic = kafka.check_topic(topic or kafka.own_topic(source or store._catalog.store_id))
        self._counts, self._lag = Counter[str](), 0.0
        self._assigned: set[tuple[str, int]] = set()
        self._look_at = self._log_at = 0.0
        self._alarm: Error | None = None
        self._is_up = self._after_loss = self._has_waited = False
        settings: dict[str, Any] = {
            "fetch.wait.max.ms": 50,
            "queued.max.messages.kbytes": 32 << 10,
            "fetch.queue.backoff.ms": 20,
        }
        settings |= {"group.id": f"embertier-{random_name()}", **(config or {})}
        fixed = {
            "enable_auto_commit": False,
            "enable_auto_offset_store": False,
            "auto_offset_reset": "error",
        }
        self._consumer = kafka.connect(kafka.client.Consumer, brokers, settings, **fixed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._consumer.close()

    def stats(self) -> dict[str, Any]:
        """Messages `applied`, `skipped` as held, `malformed` and `foreign`; `rows`; gaps (`lost`);
        the source's `version`; `lag_seconds` and `lag_messages`; whether it is `connected`."""
        behind = 0
        for topic, partition in self._assigned:
            own = kafka.client.TopicPartition(topic, partition)
            low, high = self._consumer.get_watermark_offsets(own, cached=True)
            behind += max(high - max(self._offsets.get(f"{topic}/{partition}", low), 0), 0)
        counts = {
            n: self._counts[n] for n in ("applied", "skipped", "malformed", "foreign", "lost")
        }
        now = {"lag_seconds": self._lag, "lag_messages": behind, "connected": self._is_up}
        return {
            **counts,
            "rows": self._incoming.rows,
            "version": self._incoming.progress.version,
            **now,
        }

    def poll(self, timeout: float = 1.0) -> int:
        """Wait for messages, apply and commit them, and return how many came.

        Raises ResyncError if updates were lost. After any error, it goes no further.
        """
        if self._alarm:
            raise self._alarm
        deadline, count, sent_at = time.monotonic() + real_number(timeout, "timeout", 0, 1e9), 0, 0
        try:
            try:
                while not count or time.monotonic() < deadline:
                    self._look_for_topics()
                    wait = 0 if count else min(max(deadline - time.monotonic(), 0), _LOOK_SECONDS)
                    if (first := self._consumer.poll(wait)) is None:  # an empty message is false
                        if count or time.monotonic() >= deadline:
                            break
                        continue
                    deadline = deadline if count else time.monotonic() + _BATCH_SECONDS
                    for message in (first, *self._consumer.consume(_BATCH, 0)):
                        sent_at = sent_at or message.timestamp()[1] * (not message.error())
                        self._take(message)
                        count += 1
            except Gap as gap:
                self._commit()
                raise ResyncError(
                    f"updates were lost: {gap}. Start from a new snapshot of the source, or accept "
                    "the loss with --skip-lost or skip_lost=True"
                ) from None
            self._commit()
        except BaseException as error:
            self._alarm = (
                error
                if isinstance(error, Error)
                else StateError("a poll was cut short; make a new subscriber")
            )
            self._store.rollback()
            raise
        self._lag = max(time.time() - sent_at / 1000, 0) if sent_at > 0 else 0.0
        return count

    def _load(self) -> None:
        state = saved_state(self._store)
        progress = Progress(**state["progress"]) if state else _first_progress(self._store)
        self._incoming, self._offsets = Incoming(self._store, progress), state.get("offsets", {})
        self._safe = self._saved = self._state()

    def _state(self) -> dict[str, Any]:
        return {"offsets": dict(self._offsets), "progress": copy.copy(self._incoming.progress)}

    def _note_safe(self) -> None:
        """Pieces of files are only in memory, so after a crash they must be read again."""
        now, name = self._state(), f"{self.topic}/0"
        if self._incoming.files:
            now["offsets"][name], now["progress"] = (
                self._safe["offsets"].get(name),
                self._safe["progress"],
            )
            now["offsets"] = {own: at for own, at in now["offsets"].items() if at is not None}
        self._safe = now

    def _commit(self) -> None:
        incoming = self._incoming
        if self._safe is not self._saved or self._store._catalog.pending:
            state = {"format": FORMAT, **self._safe, "progress": asdict(self._safe["progress"])}
            self._store.commit(
                incoming.meta, files={**incoming.attach, SUBSCRIBER: json.dumps(state).encode()}
            )
            self._saved, incoming.attach, incoming.meta = self._safe, {}, None

    def _tables_by_topic(self) -> dict[str, str | None]:
        theirs = {hps_topic(self._hps, name): name for name in self._store} if self._hps else {}
        return {**theirs, self.topic: None}

    def _look_for_topics(self) -> None:
        if (began := time.monotonic()) < self._look_at:
            return
        try:
            known = self._consumer.list_topics(
                timeout=_LOOK_WAIT_SECONDS * (1 if self._is_up else 4)
            ).topics
        except kafka.client.KafkaException:
            known, self._is_up = {}, False
        else:
            self._is_up = True
        self._topics = self._tables_by_topic()
        wanted = {
            (topic, number)
            for topic, table in self._topics.items()
            for number in (known[topic].partitions if topic in known else ())
            if table or not number
        }
        if self._is_up and not wanted and not self._has_waited:
            _log.warning("Kafka has no topic %s yet; updates wait for it", self.topic)
            self._has_waited = True
        for topic, number in wanted - self._assigned:
            if self._topics[topic] and not self._mark_start(topic, number):
                continue
            self._read_from(topic, number, self._offsets.get(f"{topic}/{number}"))
        # A large cluster takes long to list, and is asked less often.
        pause = min(max(20 * (time.monotonic() - began), _LOOK_SECONDS), _MOST_LOOK_SECONDS)
        self._look_at = time.monotonic() + (pause if self._is_up else _LOOK_SECONDS)

    def _mark_start(self, topic: str, number: int) -> bool:
        """HPS's messages have no numbers, so only an offset can show that some were removed."""
        if (name := f"{topic}/{number}") not in self._offsets:
            own = kafka.client.TopicPartition(topic, number)
            try:
                self._offsets[name], _ = self._consumer.get_watermark_offsets(
                    own, _LOOK_WAIT_SECONDS
                )
            except (kafka.client.KafkaException, TypeError):  # no answer in time
                return False
            if self._offsets[name]:
                self._counts["lost"] += 1
                _log.warning(
                    "%s starts at offset %d; earlier updates are gone", name, self._offsets[name]
                )
            self._note_safe()
        return True

    def _read_from(self, topic: str, number: int, offset: int | None) -> None:
        start = kafka.client.OFFSET_BEGINNING if offset is None else offset
        own = [kafka.client.TopicPartition(topic, number, start)]
        if (topic, number) in self._assigned:
            self._consumer.incremental_unassign(own)
        self._consumer.incremental_assign(own)
        self._assigned.add((topic, number))

    def _take(self, message: Any) -> None:
        topic, number = message.topic(), message.partition()
        if error := message.error():
            if error.code() != kafka.client.KafkaError._AUTO_OFFSET_RESET:
                return self._complain("Kafka reports: %s", error.str())
            if (offset := self._offsets.get(f"{topic}/{number}")) is not None:
                self._lose(Gap(f"Kafka no longer has offset {offset} of {topic}"))
            self._offsets.pop(f"{topic}/{number}", None)
            return self._read_from(topic, number, None)
        try:
            table, value = self._topics.get(topic), message.value() or b""
            applied = self._take_hps(table, value) if table else self._take_ours(value)
            self._counts["applied" if applied else "skipped"] += 1
        except Malformed as problem:
            self._counts["foreign" if isinstance(problem, Foreign) else "malformed"] += 1
            self._complain(
                "the message at offset %d of %s is refused: %s", message.offset(), topic, problem
            )
        self._offsets[f"{topic}/{number}"] = message.offset() + 1
        self._note_safe()
        return None

    def _take_hps(self, name: str, value: bytes) -> bool:
        table = self._store[name]
        keys, rows = messages.decode_hps(value, self._hps_keys, table.dim)
        try:
            table.upsert(keys, rows)
        except BadValueError as error:
            raise Malformed(str(error)) from None
        self._incoming.rows += len(keys)
        return bool(len(keys))

    def _take_ours(self, value: bytes) -> bool:
        incoming, (header, payload) = self._incoming, messages.decode(value)
        while True:
            try:
                if not incoming.is_due(header, self._after_loss):
                    return False
                if incoming.replaces_tables(header):
                    self._commit()
                incoming.apply(header, payload, self._after_loss)
            except Gap as gap:
                self._lose(gap)
                self._after_loss = True
            else:
                self._after_loss = False
                if header["kind"] == "end" and incoming.attach:  # the next end goes by what is held
                    self._safe = self._state()
                    self._commit()
                return True

    def _lose(self, gap: Gap) -> None:
        self._counts["lost"] += 1
        if not self._skip_lost:
            raise gap
        _log.error("updates were lost, and are skipped as asked: %s", gap)

    def _complain(self, text: str, *values: object) -> None:
        if time.monotonic() > self._log_at:
            _log.warning(text, *values)
            self._log_at = time.monotonic() + _LOG_SECONDS
