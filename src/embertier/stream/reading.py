"""Reading partitions from where a replica left off, and knowing whether that still works.

librdkafka retries most failures in silence, so a quiet topic and a dead one look alike. Hence a
partition at its end is assigned anew each second, which makes its leader report the end again.

An offset counts in one topic of one cluster. So each has a mark, a checksum of the message before
it, and reading starts with that message. If it is another one, all of the partition is news.
"""

import logging
import math
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from embertier.errors import StateError
from embertier.stream import kafka
from embertier.stream.watching import TopicWatcher

_BATCH, _MARKED_BYTES = 64, 4096
_NO_MESSAGE = -1  # the mark of an offset that was the partition's first
_PROBE_SECONDS, _SILENCE_SECONDS, _LONGEST_TICK_SECONDS = 1.0, 4.0, 0.5
_FIRST_LOOK_SECONDS, _LEADERS_SECONDS, _CLOSE_SECONDS = 2.0, 0.2, 0.5
_Code = kafka.client.KafkaError
_OnStart = Callable[[str, int | None, int], None]

_log = logging.getLogger("embertier")


class _From(Enum):
    OFFSET = auto()
    MARK = auto()  # the message before the offset
    START = auto()  # the first that Kafka still has


@dataclass
class _Partition:
    """Its times are by the clock of `TopicReader`."""

    topic: str
    number: int
    source: _From
    assign_at: float = -math.inf  # which is at once, and outdates the messages in hand
    asked_at: float = math.inf
    is_at_end: bool = False
    fault: str = ""

    @property
    def name(self) -> str:
        return f"{self.topic}/{self.number}"

    def restart(self, source: _From) -> None:
        self.source, self.assign_at, self.is_at_end = source, -math.inf, False


def _mark_of(message: Any) -> int:
    return zlib.crc32((message.value() or b"")[:_MARKED_BYTES], message.timestamp()[1] % 2**32)


class TopicReader:
    """Of `topic` it reads the first partition, and of the other `topics` all of them.

    `offsets` and `marks`, by topic/partition, move once the caller comes for the next message.
    """

    def __init__(
        self,
        brokers: str,
        config: Mapping[str, Any] | None,
        topic: str,
        topics: frozenset[str],
        saved: Mapping[str, Any],
    ) -> None:
        self._brokers, self._topic, self._error_cb = brokers, topic, kafka.ErrorCallback(config)
        self.offsets: dict[str, int] = dict(saved.get("offsets", {}))
        self.marks = {name: m for name, m in saved.get("marks", {}).items() if name in self.offsets}
        self.trouble = ""
        self._partitions: dict[tuple[str, int], _Partition] = {}
        # The clock stands while the caller is away or behind, which is no silence of Kafka's.
        self._clock, self._ticked_at, self._listed_at = 0.0, 0.0, 0.0
        self._has_waited = False
        self._consumer = kafka.consumer(brokers, config, self._error_cb)
        quiet = {**(config or {}), "statistics.interval.ms": 0}
        second_consumer = kafka.consumer(brokers, quiet, kafka.ErrorCallback(None))
        self._watcher = TopicWatcher(second_consumer, topic, topics)
        self._watcher.start()
        weakref.finalize(self, self._watcher.stop.set)

    def close(self) -> None:
        """It does not wait for a broker that hangs, since Kafka keeps nothing for a replica."""
        self._partitions.clear()
        self._watcher.stop.set()
        closing = threading.Thread(target=self._consumer.close, daemon=True)
        closing.start()
        for thread in (closing, self._watcher):
            thread.join(_CLOSE_SECONDS)

    def check_open(self) -> None:
        if self._watcher.stop.is_set():
            raise StateError("the subscriber is closed")

    @property
    def has_answered(self) -> bool:
        return self._watcher.has_looked.is_set()

    @property
    def is_starting(self) -> bool:
        """Whether some of HPS's partitions are about to get their first offset."""
        unread = (p for p in self._partitions.values() if p.name not in self.offsets)
        return not self.trouble and any(p.topic != self._topic for p in unread)

    def behind(self) -> int:
        """How many messages are known and not yet taken."""
        total = 0
        for partition in self._partitions.values():
            place = kafka.client.TopicPartition(partition.topic, partition.number)
            low, high = self._consumer.get_watermark_offsets(place, cached=True)
            total += max(high - max(self.offsets.get(partition.name, low), 0), 0)
        return total

    def read(self, topics: frozenset[str], seconds: float, on_start: _OnStart) -> Iterator[Any]:
        """The messages that are at hand, or that come within `seconds`.

        Where it goes on at a partition's start and not at its offset, `on_start` is first given
        the topic, the offset that is gone (if one is) and that start.
        """
        self._watcher.wanted = topics
        if not self._ticked_at:
            self._watcher.has_looked.wait(_FIRST_LOOK_SECONDS)
            self._ticked_at = time.monotonic()
        self._assign(topics)
        first = self._consumer.poll(seconds)  # an empty message is false
        events = [] if first is None else [first, *self._consumer.consume(_BATCH, 0)]
        for event in events:
            # An error with no partition is the group's, of which nothing is needed.
            partition = self._partitions.get((event.topic(), event.partition()))
            if partition and self._is_news(partition, event, on_start):
                yield event
                self.offsets[partition.name] = event.offset() + 1
                self.marks[partition.name] = _mark_of(event)
        if len(events) <= _BATCH:
            self._tick(topics)

    def _first_source(self, name: str) -> _From:
        if name not in self.offsets:
            return _From.START
        return _From.MARK if self.offsets[name] and name in self.marks else _From.OFFSET

    def _assign(self, topics: frozenset[str]) -> None:
        counts = {t: n for t, n in self._watcher.partitions.items() if t in topics}
        listed = {(t, i) for t, n in counts.items() for i in range(1 if t == self._topic else n)}
        old = [p for p in self._partitions.items() if p[0] not in listed or self._is_due(p[1])]
        if old:
            self._consumer.incremental_unassign([kafka.client.TopicPartition(*p) for p, _ in old])
        for place in self._partitions.keys() - listed:
            del self._partitions[place]
        if new := listed - self._partitions.keys():
            # Without their leaders at hand, librdkafka would wait half a second to ask again.
            with suppress(kafka.client.KafkaException):
                self._consumer.list_topics(timeout=_LEADERS_SECONDS)
        for topic, number in new:
            source = self._first_source(f"{topic}/{number}")
            self._partitions[topic, number] = _Partition(topic, number, source)
        starts = []
        for partition in filter(self._is_due, self._partitions.values()):
            offset = kafka.client.OFFSET_BEGINNING
            if partition.source != _From.START:
                offset = self.offsets[partition.name] - (partition.source == _From.MARK)
            starts.append(kafka.client.TopicPartition(partition.topic, partition.number, offset))
            partition.assign_at = math.inf
            partition.asked_at = min(partition.asked_at, self._clock)
        if starts:
            self._consumer.incremental_assign(starts)

    def _is_due(self, partition: _Partition) -> bool:
        return partition.assign_at <= self._clock

    def _is_news(self, partition: _Partition, event: Any, on_start: _OnStart) -> bool:
        if partition.assign_at == -math.inf:
            return False
        error = event.error()
        if error and error.code() != _Code._PARTITION_EOF:
            self._fail(partition, error)
            return False
        # A refusal can follow a report of the end, so it takes two of those to clear one.
        if not error or partition.is_at_end:
            partition.fault = ""
        partition.is_at_end = bool(error)
        partition.asked_at = math.inf if error else self._clock
        partition.assign_at = self._clock + _PROBE_SECONDS if error else math.inf
        if partition.source == _From.MARK:
            return self._check_mark(partition, event)
        if partition.source == _From.START:
            self._note_start(partition, event, on_start)
        return not error

    def _fail(self, partition: _Partition, error: Any) -> None:
        if error.code() == _Code._AUTO_OFFSET_RESET and partition.source != _From.START:
            partition.restart(_From.START)  # which shows whether the offset is too old or too new
            return
        partition.fault = f"Kafka refuses to read {partition.name}: {kafka.explained(error)}"
        partition.restart(self._first_source(partition.name))
        partition.asked_at, partition.assign_at = math.inf, self._clock + _PROBE_SECONDS

    def _check_mark(self, partition: _Partition, event: Any) -> bool:
        name, partition.source = partition.name, _From.OFFSET
        if event.offset() >= self.offsets[name]:  # the marked message is gone
            return not event.error()
        if event.error() or _mark_of(event) != self.marks[name]:
            self._forget(name)
            partition.restart(_From.START)
        return False

    def _note_start(self, partition: _Partition, event: Any, on_start: _OnStart) -> None:
        name, start = partition.name, event.offset()
        if start < self.offsets.get(name, 0):
            self._forget(name)
        if start != self.offsets.get(name):
            on_start(partition.topic, self.offsets.get(name), start)
            if partition.topic == self._topic and name not in self.offsets:
                # Our messages have numbers, which tell whether an earlier one is needed.
                partition.source = _From.START if event.error() else _From.OFFSET
                return
            self.offsets[name], self.marks[name] = start, _NO_MESSAGE
        partition.source = _From.OFFSET

    def _forget(self, name: str) -> None:
        _log.warning(
            "%s lacks the message before offset %d, as in a new topic or cluster, so it is read "
            "from its start",
            name,
            self.offsets.pop(name),
        )
        self.marks.pop(name, None)

    def _tick(self, topics: frozenset[str]) -> None:
        now = time.monotonic()
        self._clock += min(now - self._ticked_at, _LONGEST_TICK_SECONDS)
        self._ticked_at = now
        if self._watcher.is_answered:
            self._listed_at = self._clock
        for partition in self._partitions.values():
            # Another cluster may answer next. A long fetch is not cut short twice.
            if partition.is_at_end and self._is_silent(partition.asked_at):
                partition.restart(self._first_source(partition.name))
        trouble = self._find_trouble(topics)
        if trouble and not self.trouble:
            _log.warning("updates cannot be read: %s", trouble)
        elif self.trouble and not trouble:
            _log.warning("updates are read from Kafka again")
            self._error_cb.forget()
        elif not (trouble or self._partitions or self._has_waited) and self.has_answered:
            if not self._watcher.partitions:
                _log.warning("Kafka has no topic %s yet; updates wait for it", self._topic)
            self._has_waited = True
        self.trouble = trouble

    def _is_silent(self, asked_at: float) -> bool:
        return self._clock > asked_at + _SILENCE_SECONDS

    def _find_trouble(self, topics: frozenset[str]) -> str:
        watcher, partitions = self._watcher, self._partitions.values()
        complaint = self._error_cb.latest
        cause = f": {kafka.explained(complaint)}" if complaint else ""
        if fault := next((partition.fault for partition in partitions if partition.fault), ""):
            return fault
        if silent := [p.name for p in partitions if self._is_silent(p.asked_at)]:
            return f"Kafka at {self._brokers} does not answer for {min(silent)}{cause}"
        if not partitions and self._is_silent(self._listed_at):
            return f"Kafka at {self._brokers} does not answer{cause}"
        if refusal := watcher.refusal:
            return refusal
        read = {name.rpartition("/")[0] for name, offset in self.offsets.items() if offset}
        if self.has_answered and (gone := (read & topics) - watcher.partitions.keys()):
            return f"Kafka no longer shows the topic {min(gone)}; create it, or grant Read on it"
        return ""
