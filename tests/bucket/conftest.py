import pytest


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("embertier.store.bucket.contents.PIECE_BYTES", 20_000)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("embertier.store.bucket.client.RETRIES", 0)
