import json
import secrets

import numpy as np
import pytest

import embertier as et
from benchmarks.services import until
from tests.expected import assert_holds, fill, rows_for
from tests.streaming import client, messages_in, poll_until, send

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
    assert [part.tolist() for part in messages.decode_hps(message, "int64", 2)] == [[7], [[1, 2]]]


def test_retention_of_an_hps_topic_is_noticed_before_any_message_was_read(pair, kafka):
    replica, topic = pair[2], "hps_et.m.t"
    client.Producer({"bootstrap.servers": kafka.brokers}).list_topics(topic, 30)
    with Subscriber(replica, kafka.brokers, hps="m") as subscriber:
        until(lambda: subscriber.poll(0.1) * 0 or replica.version > 1)
    message = messages.encode_hps(np.arange(6000), np.ones((6000, 8), np.float32), "int64")
    send(kafka.brokers, topic, *[message] * 60)
    with Subscriber(replica, kafka.brokers, hps="m") as subscriber, pytest.raises(et.ResyncError):
        until(lambda: subscriber.poll(0.1) * 0)


def hugectr_group(key):
    """Its producer's rule, on one key at a time."""
    bits, mask = key % 2**64, 2**64 - 1

    def turned(places):
        return (bits >> places | bits << 64 - places) & mask

    bits = (bits ^ turned(25) ^ turned(50)) * 0xA24BAED4963EE407 & mask
    bits = (bits ^ turned(24) ^ turned(49)) * 0x9FB21C651E98DF25 & mask
    return (bits ^ bits >> 28) % 8


@pytest.mark.parametrize("count", [1, 3, 8, 12])
def test_keys_go_to_the_partitions_that_hugectr_chooses(count):
    keys = [0, -1, 2**32 - 1, -(2**63), *np.random.default_rng(0).integers(2**63, size=99).tolist()]
    expected = [hugectr_group(key) % count for key in keys]
    assert messages.hps_partitions(np.array(keys), count).tolist() == expected


@pytest.mark.parametrize("earlier", ["by HugeCTR", "by remainder"])
def test_a_new_replica_ends_with_the_newest_rows_whoever_sent_the_older(mocked, kafka, earlier):
    (source, replica), topic, keys = mocked, "hps_et.m.t", np.arange(100)
    kafka.call("topic_create", topic, 3, 1)
    homes = np.array([hugectr_group(key) for key in range(100)]) if "Huge" in earlier else keys
    for partition in range(3):
        part = keys[homes % 3 == partition]
        older = messages.encode_hps(part, rows_for(part, 8, 1), "int64")
        send(kafka.brokers, topic, older, partition=partition)
    with Publisher(source, kafka.brokers, hps="m", since=1) as publisher:
        publisher.publish()
        if earlier == "by remainder":
            (cursor,) = source.path.glob("PUBLISHED-????????")
            cursor.write_text(json.dumps({"format": 1, "version": 1, "files": []}))
        for salt in (2, 3):
            fill(source, "t", keys, salt=salt)
            source.commit()
            publisher.publish()
    total = sum(messages_in(kafka.brokers, topic, partition) for partition in range(3))
    with Subscriber(replica, kafka.brokers, hps="m") as subscriber:
        poll_until(subscriber, lambda: subscriber.stats()["applied"] == total)
        assert (subscriber.stats()["rows"] == 300) == (earlier == "by HugeCTR")
    assert_holds(replica["t"], keys, salt=3)
