"""Getting messages to Kafka in order and with no hole, or saying why that cannot be."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

from embertier.errors import BadValueError, StorageError
from embertier.stream import kafka

Message = tuple[str, int, bytes]  # topic, partition, value

_ASK_SECONDS, _KNOWN_SECONDS = 10.0, 60.0  # to wait for a topic's partitions, and to keep them
_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 1.0, 60.0
_STOPPING_SECONDS = 2.0
_QUEUE_KBYTES = 32 << 10

_log = logging.getLogger("embertier")


class Refused(StorageError):
    """A publish that would fail again. The message has the cure."""


def pauses() -> Iterator[float]:
    seconds = _FIRST_PAUSE_SECONDS
    while True:
        yield seconds
        seconds = min(2 * seconds, _LAST_PAUSE_SECONDS)


def _whole_setting(settings: Mapping[str, Any], name: str, default: int) -> int:
    if not (text := str(settings.get(name, default))).isdecimal():
        raise BadValueError(f"Kafka's setting {name} must be a whole number, not {text!r}")
    return int(text)


class Sender:
    """The timeout is kept here. librdkafka's own drops single messages and sends the later ones,
    which its gapless guarantee does not cover."""

    def __init__(self, brokers: str, config: Mapping[str, Any] | None) -> None:
        settings = {"queue.buffering.max.kbytes": _QUEUE_KBYTES, **(config or {})}
        timeout_ms = _whole_setting(settings, "delivery.timeout.ms", 30_000)  # its other name
        timeout_ms = _whole_setting(settings, "message.timeout.ms", timeout_ms)
        settings.pop("delivery.timeout.ms", None)
        self._timeout_seconds = timeout_ms / 1000 or float("inf")
        self.message_bytes = _whole_setting(settings, "message.max.bytes", 1_000_000)
        self._queue_bytes = _whole_setting(settings, "queue.buffering.max.kbytes", 0) << 10
        self._brokers, self._error_cb = brokers, kafka.ErrorCallback(config)
        self._connect = partial(
            kafka.connect,
            kafka.client.Producer,
            brokers,
            settings,
            self._error_cb,
            enable_idempotence=True,
            enable_gapless_guarantee=True,
            message_timeout_ms=0,
        )
        self._producer = self._connect()
        self._partitions: dict[str, tuple[int, float]] = {}  # how many, and until when
        self._unconfirmed: dict[int, Message] = {}
        self._failures: list[Any] = []
        self._heard_at = 0.0

    def close(self) -> None:
        self._producer = None

    def metadata(self, topic: str | None) -> Any:
        try:
            return self._producer.list_topics(topic, _ASK_SECONDS)
        except kafka.client.KafkaException as error:
            errors = [error.args[0], *self._start_over()]
            raise self._error("does not answer", errors) from None

    def partitions_of(self, topic: str) -> int:
        count, known_until = self._partitions.get(kafka.check_topic(topic), (0, 0.0))
        deadline = time.monotonic() + _ASK_SECONDS
        if time.monotonic() < known_until:
            return count
        while True:
            found = self.metadata(topic).topics[topic]
            if found.error and kafka.cure_for(found.error):
                raise self._error(f"refuses the topic {topic}", [found.error])
            if count := len(found.partitions):
                self._partitions[topic] = count, time.monotonic() + _KNOWN_SECONDS
                return count
            if time.monotonic() > deadline:  # until then, a broker may be making it
                raise StorageError(f"Kafka has no topic {topic}; create it ({found.error})")
            time.sleep(0.1)

    def send(self, messages: Iterable[Message], stop: threading.Event | None) -> None:
        """Until `stop` is set, it outlasts what may pass, and repeats only the unconfirmed."""
        numbered, self._unconfirmed = enumerate(messages), {}
        for pause in pauses():
            errors = self._deliver(chain(list(self._unconfirmed.items()), numbered), stop)
            if not errors:
                return
            error = self._error("did not take a message", errors)
            # A topic was made again with fewer partitions, so only new messages can fit it.
            is_stale = any(e.code() == kafka.client.KafkaError._UNKNOWN_PARTITION for e in errors)
            if isinstance(error, Refused) or is_stale or not stop or stop.is_set():
                raise error
            _log.warning("publishing failed, and will go on in %g s: %s", pause, error)
            if stop.wait(pause):
                raise error

    def _deliver(
        self, numbered: Iterable[tuple[int, Message]], stop: threading.Event | None
    ) -> list[Any]:
        """Returns librdkafka's errors, or none if Kafka has all."""
        self._failures, self._heard_at = [], time.monotonic()
        try:
            for number, message in numbered:
                self._unconfirmed[number] = message
                self._queue(number, message, stop)
                if self._failures:
                    break
            while not self._failures and self._producer.flush(0.2):
                self._check_silence(stop)
        except (kafka.client.KafkaException, SystemError) as error:
            self._failures.append(_kafka_error_in(error))
        except BaseException:
            self._start_over()
            raise
        return [*self._failures, *self._start_over()] if self._failures else []

    def _queue(self, number: int, message: Message, stop: threading.Event | None) -> None:
        (topic, partition, value), producer = message, self._producer
        if not len(producer):  # the store was slow, and not Kafka
            self._heard_at = time.monotonic()
        while not self._failures:
            try:
                confirm = partial(self._confirm, number)
                producer.produce(topic, value, partition=partition, on_delivery=confirm)
                break
            except BufferError:
                if len(value) > self._queue_bytes:
                    raise Refused(
                        f"a message has {len(value):,} bytes; raise queue.buffering.max.kbytes"
                    ) from None
                producer.poll(0.05)
                self._check_silence(stop)
        producer.poll(0)

    def _confirm(self, number: int, error: Any, _message: Any) -> None:
        if error:
            self._failures.append(error)
        elif not self._failures:  # or it is sent again, after the one that failed
            del self._unconfirmed[number]
            self._heard_at = time.monotonic()
            self._error_cb.forget()

    def _check_silence(self, stop: threading.Event | None) -> None:
        seconds, complaint = time.monotonic() - self._heard_at, self._error_cb.latest
        is_stopping = stop and stop.is_set()
        if seconds < (_STOPPING_SECONDS if is_stopping else self._timeout_seconds):
            return
        text = f"it has confirmed none for {seconds:.0f} s"
        error = kafka.client.KafkaError(kafka.client.KafkaError._MSG_TIMED_OUT, text)
        if not stop or is_stopping or (complaint and kafka.cure_for(complaint)):
            self._failures.append(error)
        else:  # this producer's repeats are ones that the broker drops
            _log.warning("publishing waits: %s", self._error("did not take a message", [error]))
            self._heard_at = time.monotonic()

    def _start_over(self) -> list[Any]:
        """A producer that gave up on a message sends no later one. Returns what ended it."""
        producer, self._producer, self._partitions = self._producer, self._connect(), {}
        try:
            producer.purge()
            producer.poll(0)
        except (kafka.client.KafkaException, SystemError) as error:
            return [_kafka_error_in(error)]
        return []

    def _error(self, what: str, errors: list[Any]) -> StorageError:
        reported = list(filter(None, [self._error_cb.latest]))
        start = f"Kafka at {self._brokers} {what}"
        if lasting := next(filter(kafka.cure_for, errors + reported), None):
            self._error_cb.forget()
            return Refused(f"{start}: {kafka.explained(lasting)}")
        cause = next((error for error in errors if error.fatal()), errors[0])
        return StorageError(": ".join([start, *(error.str() for error in [cause, *reported])]))


def _kafka_error_in(error: BaseException) -> Any:
    """The client goes on with callbacks after a fatal error, which Python then wraps."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, kafka.client.KafkaException):
        cause = cause.__cause__
    if not cause:
        raise error
    return cause.args[0]
