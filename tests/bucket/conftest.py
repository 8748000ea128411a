import pytest

import embertier as et
from tests.buckets import KEYS
from tests.expected import fill


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("embertier.store.bucket.contents.PIECE_BYTES", 20_000)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("embertier.store.bucket.client.RETRIES", 0)


@pytest.fixture
def sent(path, url, small_pieces):
    """A writer whose first commit is at the URL."""
    with et.open(path) as store:
        fill(store, "t", KEYS)
        store.commit(tag="first")
        store.snapshot(url)
        yield store
