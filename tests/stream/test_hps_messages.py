import secrets

import numpy as np
import pytest

import embertier as et
from benchmarks.services import until
from tests.expected import assert_holds, fill
from tests.streaming import client, send

# isort: split
# Without Kafka's client, the import above has skipped this file.
from embertier.stream import Publisher, Subscriber, messages


@pytest.mark.parametrize("keys", ["int64", "uint32"])
def test_hps_format_both_ways(pair, brokers, keys):
    (source, _, replica), model = pair, secrets.token_hex(4)
    fill(source, "t", [2**32 - 1, *range(20_000)], salt=1)
    source.commit()
    with Subscriber(replica, brokers, hps=model, hps_keys=keys) as subscriber:
        subscriber.poll(0)
        with Publisher(source, brokers, hps=model, hps_keys=keys) as publisher:
            publisher.publish()
        poisoned = messages.encode_hps(np.array([1]), np.full((1, 8), np.nan), keys)
        send(
            brokers,
            f"hps_et.{model}.t",
            bytes(8),
            poisoned,
            poisoned[:-1],
            b"HCTR\4\0\0\0" + bytes(48),
        )
        until(
            lambda: (
                subscriber.poll(0.1) * 0
                or (subscriber.stats()["rows"], subscriber.stats()["malformed"]) == (20_001, 3)
            )
        )
    assert_holds(replica["t"], [2**32 - 1, *range(20_000)], salt=1)


def test_hps_bytes_are_as_hps_writes_them():
    message = bytes.fromhex("48435452 08000000 0700000000000000 0000803f 00000040")
    assert messages.encode_hps(np.array([7]), np.array([[1, 2]]), "int64") == message
    assert [own.tolist() for own in messages.decode_hps(message, "int64", 2)] == [[7], [[1, 2]]]


def test_retention_of_an_hps_topic_is_noticed_before_any_message_was_read(pair, kafka):
    replica, topic = pair[2], "hps_et.m.t"
    client.Producer({"bootstrap.servers": kafka.brokers}).list_topics(topic, 30)
    with Subscriber(replica, kafka.brokers, hps="m") as subscriber:
        until(lambda: subscriber.poll(0.1) * 0 or replica.version > 1)
    message = messages.encode_hps(np.arange(6000), np.ones((6000, 8), np.float32), "int64")
    send(kafka.brokers, topic, *[message] * 60)
    with Subscriber(replica, kafka.brokers, hps="m") as subscriber, pytest.raises(et.ResyncError):
        until(lambda: subscriber.poll(0.1) * 0)
