import pytest

import embertier as et
from tests.expected import fill


@pytest.fixture
def pair(path, brokers):
    """A source, its publisher, and a snapshot of it."""
    from embertier.stream import Publisher

    with et.open(path, ram="4MiB") as source:
        fill(source, "t", range(100))
        source.commit()
        source.snapshot(path.with_name("replica"))
        with (
            Publisher(source, brokers) as publisher,
            et.open(path.with_name("replica"), ram="1MiB") as replica,
        ):
            yield source, publisher, replica


@pytest.fixture
def mocked(path, kafka):
    """A source at version 1 and a snapshot of it, for a cluster that can be made to fail."""
    kafka.call("topic_create", "t", 1, 1)
    kafka.call("partition_set_leader", "t", 0, 1)
    with et.open(path, ram="64MiB") as source:
        fill(source, "t", range(100))
        source.commit()
        source.snapshot(path.with_name("replica"))
        with et.open(path.with_name("replica"), ram="1MiB") as replica:
            yield source, replica


@pytest.fixture
def impatient(monkeypatch):
    """The waits of a subscriber and of a publisher, cut short."""
    monkeypatch.setattr("embertier.stream.reading._PROBE_SECONDS", 0.2)
    monkeypatch.setattr("embertier.stream.reading._SILENCE_SECONDS", 0.7)
    monkeypatch.setattr("embertier.stream.sending._FIRST_PAUSE_SECONDS", 0.05)
