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
