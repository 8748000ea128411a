"""A publisher stops at what cannot pass, outlasts the rest, and repeats little."""

import errno
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import embertier as et
from benchmarks.services import until
from tests import processes
from tests.expected import assert_holds, fill
from tests.streaming import catch_up, messages_in, poll_until

# isort: split
# Without Kafka's client, the import above has skipped this file.
from embertier.cli.streams import publishing
from embertier.stream import Publisher, Subscriber, outgoing

pytestmark = pytest.mark.usefixtures("impatient")


@contextmanager
def following(publisher):
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(publisher.follow, stop := threading.Event())
        try:
            yield future
        finally:
            stop.set()


def assert_stops(publisher, cure):
    with following(publisher) as future, pytest.raises(et.StorageError, match=cure):
        future.result(60)


@contextmanager
def replicating(mocked, kafka, config):
    """A subscriber, beside a publisher that follows the source from version 1."""
    with (
        Publisher(mocked[0], kafka.brokers, topic="t", since=1, config=config) as publisher,
        following(publisher),
        Subscriber(mocked[1], kafka.brokers, topic="t") as subscriber,
    ):
        yield subscriber


@pytest.mark.parametrize(
    ("request_name", "error", "cure"),
    [
        ("Produce", "MSG_SIZE_TOO_LARGE", "max.message.bytes"),
        ("Produce", "INVALID_RECORD", "cleanup.policy=delete"),
        ("Produce", "TOPIC_AUTHORIZATION_FAILED", "grant Write"),
        ("Produce", "INVALID_TIMESTAMP", "clock"),
        ("InitProducerId", "CLUSTER_AUTHORIZATION_FAILED", "IdempotentWrite"),
    ],
)
def test_a_lasting_refusal_stops_the_publisher_with_its_cure(
    mocked, kafka, request_name, error, cure
):
    source, _ = mocked
    fill(source, "t", range(60_000))
    source.commit()
    kafka.fail(request_name, error)
    with Publisher(source, kafka.brokers, topic="t") as publisher:
        assert_stops(publisher, cure)
        with pytest.raises(et.StorageError, match=cure):
            publisher.publish()
        kafka.heal(request_name)
        until(lambda: not _fails(publisher))


def _fails(publisher):
    try:
        return publisher.publish()["rows"] != 60_000
    except et.StorageError:  # its new producer had asked before the cure
        return True


def test_a_denied_topic_or_login_stops_the_publisher(mocked, kafka, monkeypatch):
    kafka.call("topic_set_error", "t", 29)
    login = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN"}
    login |= {"sasl.username": "u", "sasl.password": "s3cret"}
    monkeypatch.setattr("embertier.stream.sending._ASK_SECONDS", 0.5)
    for config, cure in (({}, "grant Write"), (login, "security.protocol")):
        with Publisher(mocked[0], kafka.brokers, topic="t", config=config) as publisher:
            assert_stops(publisher, cure)


@pytest.mark.slow
def test_the_command_ends_with_the_cure_while_it_follows(mocked, kafka):
    source, _ = mocked
    with ThreadPoolExecutor(1) as thread:
        line = "publish", source.path, "--kafka", kafka.brokers, "--topic", "t", "--follow"
        future = thread.submit(processes.command, *line)
        until(lambda: list(source.path.glob("PUBLISHED-????????")))
        kafka.fail("Produce", "INVALID_RECORD")
        source.commit()
        result = future.result()
    assert result.returncode
    assert "cleanup.policy=delete" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_trainer_hears_of_a_refusal_at_once_and_goes_on(mocked, kafka, capsys):
    kafka.fail("Produce", "TOPIC_AUTHORIZATION_FAILED")
    with (
        pytest.raises(et.Error, match=r"saved, but not published.*grant Write"),
        publishing(mocked[0], kafka.brokers, None),
    ):
        until(lambda: "grant Write" in capsys.readouterr().err)


@pytest.mark.parametrize(
    ("config", "meta", "cure"),
    [({}, "x" * 1_000_000, "files="), ({"queue.buffering.max.kbytes": 1}, "", "raise queue")],
    ids=["meta", "queue"],
)
def test_what_does_not_fit_is_refused_before_any_row_is_sent(mocked, kafka, config, meta, cure):
    source, _ = mocked
    source.commit({"words": meta})
    with Publisher(source, kafka.brokers, topic="t", config=config) as publisher:
        assert_stops(publisher, cure)
    assert messages_in(kafka.brokers, "t") <= (not meta)


def test_after_errors_that_pass_only_unconfirmed_messages_are_sent_again(mocked, kafka):
    source, replica = mocked
    fill(source, "t", range(80_000), salt=1)
    source.commit()
    needed = len(list(outgoing.Outgoing(source, 1).ours("t", set())))
    kafka.fail("Produce", *["NO_ERROR", "NO_ERROR", "UNKNOWN"] * 3)
    config = {"max.in.flight": 1}  # so that the errors meet three producers
    with replicating(mocked, kafka, config) as subscriber:
        catch_up(subscriber, source)
        assert subscriber.stats()["applied"] == needed
    assert_holds(replica["t"], range(80_000), salt=1)
    assert messages_in(kafka.brokers, "t") < 2 * needed


@pytest.mark.slow
def test_following_waits_out_an_outage_and_sends_nothing_twice(mocked, kafka, caplog):
    source, _ = mocked
    config = {"delivery.timeout.ms": 300}
    fill(source, "t", range(100), salt=1)
    source.commit()
    kafka.fail("Produce", "NOT_ENOUGH_REPLICAS")
    with replicating(mocked, kafka, config) as subscriber:
        until(lambda: caplog.text.count("publishing waits") > 1)
        kafka.heal("Produce")
        catch_up(subscriber, source)
    assert messages_in(kafka.brokers, "t") == 3


@pytest.mark.slow
def test_a_stall_of_about_the_timeout_leaves_no_hole(mocked, kafka, monkeypatch):
    source, ours = mocked[0], outgoing.Outgoing.ours

    def stalled(*arguments):
        """The first message outlives the timeout, and the later ones do not."""
        first, *others = ours(*arguments)
        kafka.fail("Produce", "NOT_ENOUGH_REPLICAS")
        yield first
        threading.Event().wait(2.2)
        kafka.heal("Produce")
        yield from others

    fill(source, "t", range(100), salt=1)
    source.commit()
    monkeypatch.setattr(outgoing.Outgoing, "ours", stalled)
    config = {"message.timeout.ms": 500}
    with replicating(mocked, kafka, config) as subscriber:
        catch_up(subscriber, source)
        assert (subscriber.stats()["applied"], subscriber.stats()["skipped"]) == (3, 0)


@pytest.mark.slow
def test_following_goes_on_in_a_topic_that_is_made_again_with_fewer_partitions(mocked, kafka):
    (source, replica), topic = mocked, "hps_et.m.t"
    kafka.call("topic_create", topic, 4, 1)
    with Publisher(source, kafka.brokers, hps="m") as publisher:
        publisher.publish()
        kafka.call("topic_delete", topic)
        kafka.call("topic_create", topic, 1, 1)
        fill(source, "t", range(200))
        source.commit()
        with following(publisher), Subscriber(replica, kafka.brokers, hps="m") as subscriber:
            poll_until(subscriber, lambda: len(replica["t"]) == 200)
    assert_holds(replica["t"], range(200))


def test_a_cursor_that_cannot_be_written_makes_it_send_nothing_twice(mocked, kafka, monkeypatch):
    codes = [errno.EROFS, errno.ENOSPC, errno.ENOSPC]

    def refuse(*_):
        raise OSError(codes.pop(), "no")

    monkeypatch.setattr(Path, "write_text", refuse)
    with Publisher(mocked[0], kafka.brokers, topic="t") as publisher:
        assert_stops(publisher, "write its cursor")
    assert not codes
    assert messages_in(kafka.brokers, "t") == 3


def test_a_cursor_with_only_its_first_fields_is_followed(mocked, kafka):
    source, _ = mocked
    with Publisher(source, kafka.brokers, topic="t") as publisher:
        publisher.publish()
        (cursor,) = source.path.glob("PUBLISHED-????????")
        fill(source, "t", [100])
        source.commit()
        cursor.write_text(json.dumps({"format": 1, "version": 1, "files": []}))
        assert publisher.publish()["rows"] == 1
