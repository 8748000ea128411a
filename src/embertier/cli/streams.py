"""`publish`, and publishing beside a trainer."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from embertier.api.store import Store
from embertier.cli import output, ranks
from embertier.cli.options import Json, StorePath, option
from embertier.errors import BadValueError, Error

_KAFKA = "Kafka"
KafkaConfig = Annotated[
    Path | None, option(_KAFKA, "librdkafka's settings, as name=value.", metavar="FILE")
]
Topic = Annotated[
    str | None, Option(show_default="named after the store's id", rich_help_panel=_KAFKA)
]
HpsKeys = Annotated[
    str, Option(help="Keys in HPS's format: int64 or uint32.", rich_help_panel=_KAFKA)
]
Publish = Annotated[str | None, option(_KAFKA, "Publish each checkpoint.", metavar="BROKERS")]


def publish(
    path: StorePath,
    brokers: Annotated[str, Option("--kafka", metavar="BROKERS", help="As host:9092,host:9093.")],
    since: Annotated[
        int | None, Option(help="A version.", show_default="the last published")
    ] = None,
    follow: Annotated[bool, Option("--follow", help="Go on with each new commit.")] = False,
    form: Annotated[
        str, Option("--format", help="embertier, or hps for rows alone.")
    ] = "embertier",
    model: Annotated[
        str | None, Option(help="In HPS's topics.", show_default="the folder's name")
    ] = None,
    topic: Topic = None,
    hps_keys: HpsKeys = "int64",
    kafka_config: KafkaConfig = None,
    as_json: Json = False,
) -> None:
    """Send what was committed since the last publish."""
    from embertier.stream import Publisher, kafka

    if form not in ("embertier", "hps"):
        raise BadValueError(f"--format must be embertier or hps, not {form!r}")
    hps = (model or path.resolve().name) if form == "hps" else None
    config = kafka.read_settings(kafka_config)
    with Publisher(
        path, brokers, topic=topic, since=since, hps=hps, hps_keys=hps_keys, config=config
    ) as publisher:
        sent = publisher.publish()
        caveat = ", which HPS's format cannot carry," if hps else ""
        line = f"Versions {sent['since']} to {sent['version']}: {sent['rows']:,} rows, "
        line += f"{sent['deletes']:,} deletes{caveat} and {sent['files']} files"
        line += f", to {publisher.topic}{'*' * bool(hps)}"
        output.show(as_json, {**sent, "topic": publisher.topic}, line)
        if follow:
            with suppress(KeyboardInterrupt):
                publisher.follow(threading.Event())


@contextmanager
def publishing(store: Store, brokers: str | None, settings: Path | None) -> Iterator[None]:
    """No error of Kafka's stops the training. It only fails the publish at its end."""
    if not brokers or not ranks.is_first():
        yield
        return
    from embertier.stream import Publisher, kafka

    stop, config = threading.Event(), kafka.read_settings(settings)
    with (
        Publisher(store, brokers, config=config) as publisher,
        ThreadPoolExecutor(1, "embertier-publisher") as thread,
    ):

        def follow() -> None:
            try:
                publisher.follow(stop)
            except Error as error:
                output.note(f"Publishing has stopped until the training ends: {error}")

        following = thread.submit(follow)
        try:
            yield
        finally:
            stop.set()
        try:
            following.result()
            publisher.publish()
        except Error as error:
            raise Error(f"the model is saved, but not published; run `publish`: {error}") from None
