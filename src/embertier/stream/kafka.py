"""What publishers and subscribers share: Kafka's settings, its errors and the names of topics."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from embertier.errors import BadTypeError, BadValueError, missing_extra
from embertier.store.files.manifest import random_name

try:
    import confluent_kafka as client
except ImportError as error:
    raise missing_extra("Kafka", "kafka", error) from None

__all__ = ["client"]
HPS_KEYS = ("int64", "uint32")
_QUIET_SECONDS, _FRESH_SECONDS = 10.0, 60.0
_CONSUMER = {
    "fetch.wait.max.ms": 50,
    "queued.max.messages.kbytes": 32 << 10,
    "fetch.queue.backoff.ms": 20,
}

_LOGIN = "check the security.protocol, sasl.* and ssl.* settings, as in --kafka-config"
_TOO_OLD = "the brokers and the topic's message format must be those of Kafka 0.11 or later"
# The errors that no new try can get past, by their names in librdkafka.
_CURES = {
    "TOPIC_AUTHORIZATION_FAILED": "grant Write on the topic to publishers, and Read to replicas",
    "CLUSTER_AUTHORIZATION_FAILED": "grant Write on the topic, and IdempotentWrite on the cluster",
    "INVALID_RECORD": "a compacted topic refuses messages without keys, so set "
    "cleanup.policy=delete on the topic, and turn off any validation of schemas there",
    "MSG_SIZE_TOO_LARGE": "the topic's max.message.bytes, and the setting message.max.bytes, "
    "must be 1 MB or more",
    "RECORD_LIST_TOO_LARGE": "the topic's segment.bytes must be more than 1 MB",
    "INVALID_TIMESTAMP": "set this host's clock, or the topic's message.timestamp.type",
    "TOPIC_EXCEPTION": "choose another name for the topic",
    "INVALID_REQUIRED_ACKS": "the brokers must allow acks=all",
    "POLICY_VIOLATION": "ask the cluster's operator which of its policies forbids this",
    "UNSUPPORTED_COMPRESSION_TYPE": "choose another compression.type, as in --kafka-config",
    "UNSUPPORTED_FOR_MESSAGE_FORMAT": _TOO_OLD,
    "UNSUPPORTED_VERSION": _TOO_OLD,
    "_UNSUPPORTED_FEATURE": _TOO_OLD,
    "_AUTHENTICATION": _LOGIN,
    "_SSL": _LOGIN,
}
# A login that the network cut short has the code of one that was refused.
_CUT_SHORT = re.compile("disconnect|transport|timed out|reset by peer|acquire .* token", re.I)


class _RateLimit(logging.Filter):
    """librdkafka reports each failed try to connect, many times a second."""

    due = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if "gapless.guarantee is experimental" in record.getMessage():  # which no user chose
            return False
        if record.levelno < logging.WARNING:
            return True
        if is_due := time.monotonic() > self.due:
            self.due = time.monotonic() + _QUIET_SECONDS
        return is_due


_log = logging.getLogger("embertier.kafka")
_log.addFilter(_RateLimit())


def cure_for(error: Any) -> str:
    """What the user must do about one of librdkafka's errors, or "" if it may pass."""
    for name, cure in _CURES.items():
        code = getattr(client.KafkaError, name)
        # An error that ends a producer has a code of its own, and its cause only as text.
        if error.code() == code or (error.fatal() and client.KafkaError(code).str() in error.str()):
            return "" if cure is _LOGIN and _CUT_SHORT.search(error.str()) else cure
    return ""


def explained(error: Any) -> str:
    return "; ".join(filter(None, [error.str(), cure_for(error)]))


class ErrorCallback:
    """A client's `error_cb`. Only there does it say why it has no broker to ask."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        self._users_callback = (given or {}).get("error_cb")
        self._error, self._fresh_until = None, 0.0

    def __call__(self, error: Any) -> None:
        is_summary = error.code() == client.KafkaError._ALL_BROKERS_DOWN
        if not (is_summary and self.latest):
            self._error, self._fresh_until = error, time.monotonic() + _FRESH_SECONDS
        if self._users_callback:
            self._users_callback(error)

    @property
    def latest(self) -> Any:
        return self._error if time.monotonic() < self._fresh_until else None

    def forget(self) -> None:
        self._error = None


def check_topic(topic: object) -> str:
    if not isinstance(topic, str) or not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
        raise BadValueError(
            f"{topic!r} cannot be a Kafka topic: use letters, digits, '.', '_' and '-'"
        )
    return topic


def default_topic(store_id: str) -> str:
    return f"embertier.{store_id}"


def check_hps_keys(key_type: object) -> None:
    if key_type not in HPS_KEYS:
        raise BadValueError(f"HPS's keys are {' or '.join(HPS_KEYS)}, not {key_type!r}")


def read_settings(path: Path | None) -> dict[str, str]:
    """From lines of name=value, as Kafka's own tools take them."""
    settings, text = {}, path.read_text("utf-8-sig", "replace") if path else ""
    for number, line in enumerate(text.splitlines(), 1):
        name, equals, value = map(str.strip, line.partition("="))
        if name and name[0] not in "#!":
            if not equals or not re.fullmatch(r"[\w.]+", name):  # or it might show a secret
                raise BadValueError(f"line {number} of {path} is not name=value")
            settings[name] = value
    return settings


def connect(
    kind: Callable[..., Any],
    brokers: object,
    given: Mapping[str, Any] | None,
    error_cb: ErrorCallback | None = None,
    **fixed: Any,
) -> Any:
    """A producer or a consumer. `fixed` has settings, with _ for dots, that overrule `given`."""
    if not isinstance(brokers, str) or not brokers.strip():
        raise BadTypeError(
            f'brokers must be a string such as "host:9092,host:9093", not {brokers!r}'
        )
    settings = {"reconnect.backoff.max.ms": 1000, "log.connection.close": False, **(given or {})}
    settings |= {name.replace("_", "."): value for name, value in fixed.items()}
    settings |= {"error_cb": error_cb} if error_cb else {}
    try:
        return kind(settings | {"bootstrap.servers": brokers}, logger=_log)
    except client.KafkaException as error:
        raise BadValueError(f"Kafka's settings are refused: {error.args[0].str()}") from None


def consumer(brokers: str, config: Mapping[str, Any] | None, error_cb: ErrorCallback) -> Any:
    """librdkafka wants a group, but it is never joined, and needs no rights."""
    return connect(
        client.Consumer,
        brokers,
        {**_CONSUMER, "group.id": f"embertier-{random_name()}", **(config or {})},
        error_cb,
        enable_auto_commit=False,
        enable_auto_offset_store=False,
        enable_partition_eof=True,
        auto_offset_reset="error",
    )
