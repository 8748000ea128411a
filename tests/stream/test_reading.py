"""A replica says when it cannot read, and knows what its offsets count."""

import json
import signal
import threading

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from benchmarks.services import until
from embertier.formats.names import SUBSCRIBER
from tests.expected import assert_holds, fill, rows_for
from tests.streaming import catch_up, poll_until, send

# isort: split
# Without Kafka's client, the import above has skipped this file.
from embertier.stream import Publisher, Subscriber, messages, outgoing
from embertier.stream.feeding import Feeder

pytestmark = pytest.mark.usefixtures("impatient")
HPS = "hps_et.m.t"
FAULTS = {  # how each begins and ends, and what is said of it
    "denied": (
        lambda kafka: kafka.fail("Fetch", "TOPIC_AUTHORIZATION_FAILED"),
        lambda kafka: kafka.heal("Fetch"),
        "Read to replicas",
    ),
    "leader down": (
        lambda kafka: kafka.call("broker_set_down", 1),
        lambda kafka: kafka.call("broker_set_up", 1),
        "does not answer for t/0",
    ),
    "retried in silence": (
        lambda kafka: kafka.fail("Fetch", "KAFKA_STORAGE_ERROR"),
        lambda kafka: kafka.heal("Fetch"),
        "t/0",
    ),
    "hidden": (
        lambda kafka: kafka.call("topic_set_error", "t", 29),
        lambda kafka: kafka.call("topic_set_error", "t", 0),
        "Read",
    ),
}


def publish(source, kafka, salt):
    fill(source, "t", range(100), salt=salt)
    source.commit()
    with Publisher(source, kafka.brokers, topic="t", since=source.version - 1) as publisher:
        publisher.publish()


def send_hps(kafka, keys):
    """One message for each key."""
    values = [messages.encode_hps(np.array([k]), rows_for([k], 8), "int64") for k in keys]
    send(kafka.brokers, HPS, *values)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_feeder_says_when_it_cannot_read_and_when_it_can_again(mocked, kafka, fault):
    (source, replica), (begin, end, words), stop = mocked, FAULTS[fault], threading.Event()
    replica.close()
    feeder = Feeder(replica.path, kafka.brokers, {"topic": "t"})
    publish(source, kafka, 1)
    thread = feeder.start(stop)
    try:
        until(lambda: feeder.stats.get("version") == 2 and not feeder.trouble)
        begin(kafka)
        if fault == "retried in silence":  # the mock reports a partition's end despite an error
            publish(source, kafka, 1)
        until(lambda: words in feeder.trouble and not feeder.stats["connected"])
        until(lambda: feeder.lag_seconds > 1)
        assert not feeder.alarm
        end(kafka)
        until(lambda: not feeder.trouble and feeder.stats["connected"])
        publish(source, kafka, 2)
        until(lambda: feeder.stats["version"] == source.version)
        assert feeder.stats["skipped"] == feeder.stats["lost"] == 0
    finally:
        stop.set()
        thread.join()
    with et.open(replica.path, readonly=True) as reader:
        assert_holds(reader["t"], range(100), salt=2)


def test_a_replica_that_may_not_see_its_topic_or_log_in_says_so_from_the_start(mocked, kafka):
    kafka.call("topic_set_error", "t", 29)
    with Subscriber(mocked[1], kafka.brokers, topic="t") as subscriber:
        poll_until(subscriber, lambda: "Read to replicas" in subscriber.trouble)
    login = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN"}
    login |= {"sasl.username": "u", "sasl.password": "s3cret", "error_cb": (heard := []).append}
    with Subscriber(mocked[1], kafka.brokers, topic="t", config=login) as subscriber:
        poll_until(subscriber, lambda: "sasl.*" in subscriber.trouble)
        assert "s3cret" not in subscriber.trouble
    assert heard


def test_a_denied_group_and_a_topic_to_come_are_no_trouble(mocked, kafka, caplog):
    source, replica = mocked
    kafka.fail("FindCoordinator", "GROUP_AUTHORIZATION_FAILED")
    kafka.call("topic_set_error", "t", 3)
    with Subscriber(replica, kafka.brokers, topic="t") as subscriber:
        poll_until(subscriber, lambda: subscriber.stats()["connected"])
        kafka.call("topic_set_error", "t", 0)
        publish(source, kafka, 1)
        catch_up(subscriber, source)
        poll_until(subscriber, lambda: subscriber.stats()["connected"])
    assert "Group" not in caplog.text


def test_polling_and_closing_do_not_wait_for_brokers_that_hang(mocked, kafka):
    with Subscriber(mocked[1], kafka.brokers, topic="t") as subscriber:
        poll_until(subscriber, lambda: subscriber.stats()["connected"])
        kafka.send_signal(signal.SIGSTOP)
        poll_until(subscriber, lambda: subscriber.trouble)
        until(lambda: not subscriber._reader._watcher.is_answered)
    assert subscriber._reader._watcher.is_alive()  # it still waits for its answer
    with pytest.raises(et.Error, match="closed"):
        subscriber.poll(0)
    kafka.send_signal(signal.SIGCONT)
    until(lambda: not subscriber._reader._watcher.is_alive())


@pytest.mark.slow
def test_a_far_broker_is_read(mocked, kafka):
    kafka.call("topic_create", HPS, 1, 1)
    send_hps(kafka, [100])
    for broker in (1, 2, 3):
        kafka.call("broker_set_rtt", broker, 600)
    with Subscriber(mocked[1], kafka.brokers, hps="m") as subscriber:
        poll_until(subscriber, lambda: subscriber.stats()["rows"])
    assert_holds(mocked[1]["t"], range(101))


@pytest.mark.parametrize("count", [2, 4, 5, 8])
def test_offsets_of_another_topic_skip_nothing(mocked, kafka, count):
    replica = mocked[1]

    def follow(cluster, keys):
        send_hps(cluster, keys)
        with Subscriber(replica, cluster.brokers, hps="m") as subscriber:
            poll_until(subscriber, lambda: replica["t"].find([keys[-1]])[1][0])
            assert subscriber.stats()["rows"] == len(keys)

    follow(kafka, range(100, 104))
    follow(kafka, range(104, 105))
    with services.kafka_cluster() as other:
        follow(other, range(105, 105 + count))
    assert_holds(replica["t"], range(105 + count))


@pytest.mark.slow
def test_a_topic_that_is_made_again_under_a_subscriber_is_read_from_its_start(mocked, kafka):
    replica = mocked[1]
    send_hps(kafka, range(100, 102))
    with Subscriber(replica, kafka.brokers, hps="m") as subscriber:
        poll_until(subscriber, lambda: len(replica["t"]) == 102)
        kafka.call("topic_delete", HPS)
        poll_until(subscriber, lambda: "no longer shows" in subscriber.trouble)
        send_hps(kafka, range(102, 107))
        poll_until(subscriber, lambda: len(replica["t"]) == 107 and not subscriber.trouble)


def test_a_replica_follows_its_source_to_another_cluster(mocked, kafka):
    source, replica = mocked
    with services.kafka_cluster() as other:
        for salt, cluster in enumerate([kafka, kafka, other, kafka], 1):
            publish(source, cluster, salt)
            with Subscriber(replica, cluster.brokers, topic="t") as subscriber:
                catch_up(subscriber, source)
    assert_holds(replica["t"], range(100), salt=4)


def test_offsets_that_were_saved_without_marks_are_trusted(mocked, kafka):
    source, replica = mocked
    send_hps(kafka, range(100, 103))
    progress = {"source": source._backend.status.store_id, "version": 1}
    saved = {"format": 1, "offsets": {f"{HPS}/0": 2}, "progress": progress}
    replica.commit(files={SUBSCRIBER: json.dumps(saved).encode()})
    with Subscriber(replica, kafka.brokers, hps="m") as subscriber:
        poll_until(subscriber, lambda: subscriber.stats()["rows"])
    assert_holds(replica["t"], [*range(100), 102])


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize("is_sent_again", [True, False])
def test_a_publish_with_a_hole_waits_for_the_next(mocked, kafka, missing, is_sent_again):
    source, replica = mocked
    fill(source, "t", range(100), salt=1)
    source.commit({"step": 1})
    values = [value for *_, value in outgoing.Outgoing(source, 1).ours("t", set())]
    send(kafka.brokers, "t", *values[:missing], *values[missing + 1 :])
    with Subscriber(replica, kafka.brokers, topic="t") as subscriber:
        poll_until(subscriber, lambda: "broke off" in subscriber.trouble)
        assert not replica.meta
        source.commit()
        with Publisher(source, kafka.brokers, topic="t", since=2 - is_sent_again) as publisher:
            publisher.publish()
        if not is_sent_again:
            with pytest.raises(et.ResyncError):
                catch_up(subscriber, source)
            return
        catch_up(subscriber, source)
        poll_until(subscriber, lambda: not subscriber.trouble)
    assert_holds(replica["t"], range(100), salt=1)
