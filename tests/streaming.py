"""Writing to Kafka as another program would."""

import pytest

client = pytest.importorskip("confluent_kafka")


def send(brokers, topic, *values):
    producer = client.Producer({"bootstrap.servers": brokers})
    for value in values:
        producer.produce(topic, value, partition=0)
    assert not producer.flush(30)
