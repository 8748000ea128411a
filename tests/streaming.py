"""Using Kafka as another program would, and waiting for a subscriber."""

import pytest

from benchmarks.services import until

client = pytest.importorskip("confluent_kafka")


def send(brokers, topic, *values, partition=0):
    producer = client.Producer({"bootstrap.servers": brokers})
    for value in values:
        producer.produce(topic, value, partition=partition)
    assert not producer.flush(30)


def messages_in(brokers, topic, partition=0):
    """How many were ever written there."""
    consumer = client.Consumer({"bootstrap.servers": brokers, "group.id": "counting"})
    try:
        return consumer.get_watermark_offsets(client.TopicPartition(topic, partition), 30)[1]
    finally:
        consumer.close()


def poll_until(subscriber, condition):
    until(lambda: subscriber.poll(0.1) * 0 or condition())


def catch_up(subscriber, source):
    poll_until(subscriber, lambda: subscriber.stats()["version"] == source.version)
