"""What publishers and subscribers share: Kafka's settings and the names of topics."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from embertier.errors import BadTypeError, BadValueError, missing_extra

try:
    import confluent_kafka as client
except ImportError as error:
    raise missing_extra("Kafka", "kafka", error) from None

__all__ = ["client"]
HPS_KEYS = ("int64", "uint32")
_QUIET_SECONDS = 10.0


class _Seldom(logging.Filter):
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
_log.addFilter(_Seldom())


def check_topic(topic: object) -> str:
    if not isinstance(topic, str) or not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
        raise BadValueError(
            f"{topic!r} cannot be a Kafka topic: use letters, digits, '.', '_' and '-'"
        )
    return topic


def own_topic(store_id: str) -> str:
    return f"embertier.{store_id}"


def check_hps_keys(key_type: object) -> None:
    if key_type not in HPS_KEYS:
        raise BadValueError(f"HPS's keys are {' or '.join(HPS_KEYS)}, not {key_type!r}")


def read_settings(path: Path | None) -> dict[str, str]:
    """From lines of name=value, as Kafka's own tools take them."""
    settings = {}
    for number, line in enumerate(
        path.read_text("utf-8-sig", "replace").splitlines() if path else (), 1
    ):
        name, equals, value = map(str.strip, line.partition("="))
        if name and name[0] not in "#!":
            if not equals or not re.fullmatch(r"[\w.]+", name):  # or it might show a secret
                raise BadValueError(f"line {number} of {path} is not name=value")
            settings[name] = value
    return settings


def connect(
    kind: Callable[..., Any], brokers: object, given: Mapping[str, Any] | None, **own: Any
) -> Any:
    """A producer or a consumer. `own` has settings, with _ for dots, that `given` cannot change."""
    if not isinstance(brokers, str) or not brokers.strip():
        raise BadTypeError(
            f'brokers must be a string such as "host:9092,host:9093", not {brokers!r}'
        )
    settings = {"reconnect.backoff.max.ms": 1000, "log.connection.close": False, **(given or {})}
    settings |= {name.replace("_", "."): value for name, value in own.items()}
    try:
        return kind(settings | {"bootstrap.servers": brokers}, logger=_log)
    except client.KafkaException as error:
        raise BadValueError(f"Kafka's settings are refused: {error.args[0].str()}") from None
