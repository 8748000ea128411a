"""Keeping a replica up to date from Kafka. Its offsets are part of its own commits."""

import copy
import json
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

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
from embertier.stream import kafka, messages
from embertier.stream.incoming import Foreign, Gap, Hole, Incoming, Progress
from embertier.stream.messages import Malformed
from embertier.stream.reading import TopicReader

FORMAT = 1  # of the state
_WAIT_SECONDS, _BATCH_SECONDS, _LOG_SECONDS = 0.1, 0.2, 10.0

_log = logging.getLogger("embertier")


def saved_state(store: Store) -> dict[str, Any]:
    if SUBSCRIBER not in store._backend.status.version.files:
        return {}
    state: dict[str, Any] = json.loads(store.read_file(SUBSCRIBER))
    check_format("the replica's progress", state["format"], FORMAT)
    return state


def _first_progress(store: Store) -> Progress:
    manifest = store._backend.status.manifest
    writers = list(manifest.head.writers)
    if manifest.origin:
        return Progress(manifest.origin.store, manifest.origin.version, writers=writers)
    # A plain copy of the folder has its source's id, and an empty store may follow any.
    return (
        Progress(manifest.store, store.version, writers=writers)
        if list(store)
        else Progress(None, 0)
    )


class Subscriber(AbstractContextManager["Subscriber"]):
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
        store._backend.status.check_writable()
        self._store, self._hps, self._hps_keys, self._skip_lost = store, hps, hps_keys, skip_lost
        state = saved_state(store)
        progress = Progress(**state["progress"]) if state else _first_progress(store)
        self._incoming, source = Incoming(store, progress), progress.source
        if not (topic or source or hps):
            raise BadValueError(
                "an empty store does not know its source; start from a snapshot, or name the topic"
            )
        self.topic = kafka.check_topic(
            topic or kafka.default_topic(source or store._backend.status.store_id)
        )
        self._counts, self._lag, self._log_at = Counter[str](), 0.0, 0.0
        self._alarm: Error | None = None
        self._after_loss = False
        self._may_have_missed = False  # whether what came before the next message is unknown
        self._hole = ""  # in a publish, until it is sent again
        self._tables = self._tables_by_topic()
        self._reader = TopicReader(brokers, config, self.topic, frozenset(self._tables), state)
        self._safe = self._saved = self._state()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect from Kafka. Leaving `with` does this."""
        self._reader.close()

    @property
    def trouble(self) -> str:
        """Why the last poll could bring no updates, or "" if it could."""
        return str(self._alarm or self._reader.trouble or self._hole)

    def stats(self) -> dict[str, Any]:
        """Messages `applied`, `skipped` as held, `malformed` and `foreign`; `rows`; gaps (`lost`);
        the source's `version`; `lag_seconds` and `lag_messages`; whether it is `connected`,
        which it is not while there is `trouble`."""
        return {
            **{n: self._counts[n] for n in ("applied", "skipped", "malformed", "foreign", "lost")},
            "rows": self._incoming.rows,
            "version": self._incoming.progress.version,
            "lag_seconds": self._lag,
            "lag_messages": self._reader.behind(),
            "connected": self._reader.has_answered and not self.trouble,
        }

    def poll(self, timeout: float = 1.0) -> int:
        """Wait for messages, apply and commit them, and return how many came.

        Raises ResyncError if updates were lost. After any error, it goes no further.
        """
        if self._alarm:
            raise self._alarm
        self._reader.check_open()
        seconds = real_number(timeout, "timeout", 0, 1e9)
        try:
            try:
                count, sent_at = self._take_batch(time.monotonic() + seconds)
            except Gap as gap:
                self._commit()
                raise ResyncError(
                    f"updates were lost: {gap}. Start from a new snapshot of the source, or accept "
                    "the loss with --skip-lost or skip_lost=True"
                ) from None
            if count or not self._reader.is_starting:  # one commit for all of their offsets
                self._commit()
        except BaseException as error:
            cut_short = StateError("a poll was cut short; make a new subscriber")
            self._alarm = error if isinstance(error, Error) else cut_short
            self._store.rollback()
            raise
        self._lag = max(time.time() - sent_at / 1000, 0) if sent_at > 0 else 0.0
        return count

    def _take_batch(self, deadline: float) -> tuple[int, int]:
        """How many messages came, and when the first was sent, in milliseconds."""
        count = sent_at = 0
        while True:
            before, self._tables = count, self._tables_by_topic()
            wait = 0 if count else min(max(deadline - time.monotonic(), 0), _WAIT_SECONDS)
            for message in self._reader.read(frozenset(self._tables), wait, self._note_start):
                if not count:
                    sent_at, deadline = message.timestamp()[1], time.monotonic() + _BATCH_SECONDS
                self._note_safe()
                self._take(message)
                count += 1
            self._note_safe()
            if 0 < count == before or time.monotonic() >= deadline:
                return count, sent_at

    def _state(self) -> dict[str, Any]:
        places = {"offsets": dict(self._reader.offsets), "marks": dict(self._reader.marks)}
        return {**places, "progress": copy.copy(self._incoming.progress)}

    def _note_safe(self) -> None:
        """Pieces of files are only in memory, so after a crash they must be read again."""
        now, name = self._state(), f"{self.topic}/0"
        if self._incoming.files:
            now["progress"] = self._safe["progress"]
            for kind in ("offsets", "marks"):
                now[kind].pop(name, None)
                now[kind] |= {name: self._safe[kind][name]} if name in self._safe[kind] else {}
        self._safe = now

    def _commit(self) -> None:
        incoming = self._incoming
        if self._safe != self._saved or self._store._backend.status.is_pending:
            state = {"format": FORMAT, **self._safe, "progress": asdict(self._safe["progress"])}
            self._store.commit(
                incoming.meta, files={**incoming.attach, SUBSCRIBER: json.dumps(state).encode()}
            )
            self._saved, incoming.attach, incoming.meta = self._safe, {}, None

    def _tables_by_topic(self) -> dict[str, str | None]:
        theirs = {hps_topic(self._hps, name): name for name in self._store} if self._hps else {}
        return {**theirs, self.topic: None}

    def _note_start(self, topic: str, needed: int | None, start: int) -> None:
        if needed is not None:
            self._note_safe()
            self._lose(Gap(f"Kafka no longer has offset {needed} of {topic}"))
        if topic == self.topic:
            self._may_have_missed = start > 0
        elif start and needed is None:  # HPS's messages have no numbers, so only this shows a gap
            self._counts["lost"] += 1
            _log.warning("%s starts at offset %d; earlier updates are gone", topic, start)

    def _take(self, message: Any) -> None:
        topic, value = message.topic(), message.value() or b""
        table = self._tables[topic]
        try:
            applied = self._take_hps(table, value) if table else self._take_ours(value)
        except Malformed as problem:
            self._counts["foreign" if isinstance(problem, Foreign) else "malformed"] += 1
            self._may_have_missed |= not (table or isinstance(problem, Foreign))
            place = f"offset {message.offset()} of {topic}"
            self._complain(f"the message at {place} is refused: {problem}")
        else:
            self._counts["applied" if applied else "skipped"] += 1
            self._may_have_missed &= bool(table)

    def _take_hps(self, name: str, value: bytes) -> bool:
        if name not in self._store:  # a publish has just dropped it
            return False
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
                # What never reached Kafka has not moved the publisher's cursor either.
                if isinstance(gap, Hole) and not self._may_have_missed:
                    self._hole = f"a publish broke off, and updates wait for the next: {gap}"
                    self._complain(self._hole)
                    return False
                self._lose(gap)
                self._after_loss = True
            else:
                self._after_loss, self._hole = False, ""
                if header["kind"] == "end" and incoming.attach:  # the next end goes by what is held
                    self._safe = self._state()
                    self._commit()
                return True

    def _lose(self, gap: Gap) -> None:
        self._counts["lost"] += 1
        if not self._skip_lost:
            raise gap
        _log.error("updates were lost, and are skipped as asked: %s", gap)

    def _complain(self, text: str) -> None:
        if time.monotonic() > self._log_at:
            _log.warning("%s", text)
            self._log_at = time.monotonic() + _LOG_SECONDS
