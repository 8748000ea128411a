"""What is made of a store's records to send them to another."""

import pytest

import embertier as et
from tests.expected import fill

KAFKA_FRAMING_BYTES = 61 + 36  # of a batch, and at most of its one record


def test_the_last_message_of_a_publish_is_measured_as_kafka_will_measure_it(path):
    pytest.importorskip("confluent_kafka")
    from embertier.stream.outgoing import Outgoing
    from embertier.stream.sending import Refused

    with et.open(path) as store:
        fill(store, "t", [1])
        store.commit({"words": "x" * 5000})
    outgoing = Outgoing(et.open(path, readonly=True), 0)
    *_, (_, _, end) = outgoing.ours("topic", set())
    outgoing.check_end(len(end) + 200)
    with pytest.raises(Refused, match="files="):
        outgoing.check_end(len(end) + KAFKA_FRAMING_BYTES - 1)
