"""Which version may take the place of which, in a folder and at a URL."""

import pytest

import embertier as et
from embertier import nn, optim
from tests.buckets import KEYS, assert_has, rewrite
from tests.cli.test_train import call
from tests.expected import files_in, fill


def test_a_trainers_folder_keeps_its_state_and_its_last_commit(path, url):
    with et.open(path) as store:
        optimizer = optim.Adam(layer := nn.Embedding(fill(store, "t", KEYS)))
        store.commit(tag="first")
        layer([5]).sum().backward()
        optimizer.step()
        store.commit()
        store.snapshot(url, tags=True)
        store.snapshot(url + "-bare", optimizer_state=False)
    assert et.fetch(url, path) == 2
    for source, at in ((url + "-bare", None), (url, "first")):
        with pytest.raises(ValueError, match="would lose them"):
            et.fetch(source, path, at=at)


def test_no_commit_is_lost_on_either_side_unless_that_is_asked(sent, url, tmp_path):
    et.fetch(url, stale := tmp_path / "stale")
    rewrite(sent, 1)
    sent.snapshot(url)
    with pytest.raises(ValueError, match="newer than this store's 1"):
        call("snapshot", stale, url)
    with et.open(stale) as store:
        store.commit(tag="mine")
    before = files_in(stale / "data")
    with pytest.raises(ValueError, match="would lose them"):
        et.fetch(url, stale)
    assert files_in(stale / "data") == before
    assert_has(url, stale, 1)
    assert not et.open(stale, readonly=True).tags
    call("snapshot", sent.path, url, "--at", "first")
    assert et.fetch(url, stale) == 1


def test_a_store_goes_on_after_more_writers_than_it_remembers(sent, url, monkeypatch):
    monkeypatch.setattr("embertier.store.files.manifest._MAX_WRITERS", 2)
    sent.close()
    for _ in range(3):
        with et.open(sent.path) as store:
            store.commit()
    assert call("snapshot", sent.path, url)["version"] == 4


@pytest.mark.parametrize("was_fetched", [False, True])
def test_a_backup_that_is_ahead_of_the_url_is_not_rolled_back(sent, url, tmp_path, was_fetched):
    if was_fetched:
        et.fetch(url, tmp_path / "backup")
    optimizer = optim.Adam(layer := nn.Embedding(sent["t"]))
    layer([5]).sum().backward()
    optimizer.step()
    sent.commit()
    sent.snapshot(backup := tmp_path / "backup")
    sent.snapshot(url + "-bare", optimizer_state=False)
    for source in (url, url + "-bare"):
        with pytest.raises(ValueError, match="would lose them"):
            et.fetch(source, backup)
    assert et.fetch(url + "-bare", backup, resume=True) == 0
    sent.snapshot(url)
    assert et.fetch(url, backup) == 2


def test_a_copy_that_resumes_gets_the_tags_that_its_sends_would_remove(sent, url, tmp_path):
    sent.snapshot(url, tags=True)
    et.fetch(url, copy := tmp_path / "copy")
    assert [et.fetch(url, copy, resume=True) for _ in range(2)] == [1, 0]
    assert et.open(copy, readonly=True).tags == {"first": 1}


def test_a_backup_of_another_history_is_refused_and_a_replica_keeps_its_tags(sent, url, tmp_path):
    rewrite(sent, 1)
    sent.snapshot(backup := tmp_path / "backup")
    et.fetch(url, tmp_path / "resumed", resume=True)
    with et.open(tmp_path / "resumed") as store:
        store.tag("first")
        for salt in (2, 3):
            rewrite(store, salt)
        store.snapshot(url, tags=True)
    with pytest.raises(ValueError, match="would lose them"):
        et.fetch(url, backup)
    et.fetch(url, replica := tmp_path / "replica", tags=True)
    call("snapshot", tmp_path / "resumed", url, "--at", "first")
    assert et.fetch(url, replica) == 1
    assert et.open(replica, readonly=True).tags == {"first": 1}
