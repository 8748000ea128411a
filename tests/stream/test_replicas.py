import shutil
import signal
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embertier as et
from benchmarks.services import until
from embertier.formats.names import SUBSCRIBER
from tests import processes
from tests.expected import assert_holds, content, fill, rows_for
from tests.streaming import catch_up, send

# isort: split
# Without Kafka's client, the import above has skipped this file.
from embertier.stream import Publisher, Subscriber, incoming, messages, outgoing


def state_of(store):
    tables = {}
    for name in store:
        table, found = store[name], None
        keys, rows = content(table)
        if store._backend.indexes.metric(name):
            found = store.index(name).search(np.ones(table.dim), 50, 1).to_arrow().to_pydict()
        tables[name] = table.dtype, table.default, table.ids(keys), rows.tobytes(), found
    files = {
        name: store.read_file(name)
        for name in store._backend.status.version.files
        if name != SUBSCRIBER
    }
    return list(tables.items()), files, store.meta


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_replica_follows_any_history(pair, brokers, seed):
    (source, publisher, replica), random = pair, np.random.default_rng(seed)
    source.commit(tag="kept")

    def change():
        name, keys = random.choice(["t", "small", "words"]), random.integers(200, size=40)
        ids = [f"{key}" * (key % 30 + 1) for key in keys] if name == "words" else keys
        act = random.integers(12)
        if name not in source:
            form = {
                "dtype": random.choice(["int4", "float16"]),
                "key_type": "str" if name == "words" else "int",
            }
            source.create_table(name, int(random.integers(1, 3)), default=1.5, **form)
        table = source[name]
        if act < 4:
            table.upsert(ids, random.normal(size=(40, table.dim)))
        elif act < 6:
            table.delete(ids)
        elif act < 9:
            metric = source._backend.indexes.metric(name) or random.choice(["dot", "cosine"])
            source.create_index(name, metric, {"key": ids, "n": random.random(40)}, exist_ok=True)
        elif act == 9:
            source.drop_index(name) if source._backend.indexes.metric(name) else source.drop_table(
                name
            )
        elif act == 10:
            source.commit(
                {"n": int(keys[0])},
                files={"ab"[keys[1] % 2]: keys.tobytes() if keys[2] % 3 else None},
            )
        else:
            source.commit(tag="kept" if keys[0] % 3 == 0 else None)
            source.restore("kept") if keys[0] % 3 == 1 else source.compact()

    with Subscriber(replica, brokers) as subscriber:
        for _ in range(25):
            for _ in range(random.integers(1, 7)):
                change()
            source.commit()
            publisher.publish()
            if random.integers(2):
                catch_up(subscriber, source)
                assert state_of(replica) == state_of(source)
                replica.compact()
        assert subscriber.stats()["malformed"] == 0


def test_only_committed_changes_are_sent_and_a_snapshot_skips_what_it_holds(pair, brokers, path):
    source, publisher, _ = pair
    assert publisher.publish()["rows"] == 100
    fill(source, "t", range(100), salt=1)
    source.commit(files={"weights": b"1"})
    publisher.publish()
    fill(source, "t", range(100), salt=2).delete([0])
    source.commit()
    source.snapshot(path.with_name("late"))
    fill(source, "t", [100], salt=2)
    source.commit()
    fill(source, "t", [101])
    assert processes.json_of("publish", path, "--kafka", brokers) | {"topic": 0} == {
        "since": 2,
        "version": 4,
        "rows": 100,
        "deletes": 1,
        "files": 1,  # a snapshot from between the two versions might lack it
        "topic": 0,
    }
    assert publisher.publish()["rows"] == 0
    with et.open(path.with_name("late")) as late, Subscriber(late, brokers) as subscriber:
        catch_up(subscriber, source)
        assert subscriber.stats()["skipped"] == 7
        assert_holds(late["t"], range(1, 101), salt=2)
        assert late.read_file("weights") == b"1"


def test_rows_apply_as_they_come_and_files_once_whole_across_restarts_and_repeats(pair, brokers):
    source, publisher, replica = pair
    weights = np.random.default_rng(0).bytes(700_000)
    fill(source, "t", range(100), salt=1)
    source.commit({"step": 1}, files={"weights": weights})
    first = [message[2] for message in outgoing.Outgoing(source, 1).ours("", set())]
    send(brokers, publisher.topic, *first[:3], first[1])
    with Subscriber(replica, brokers) as subscriber:
        until(lambda: subscriber.poll(0.1) * 0 or subscriber.stats()["skipped"])
    assert_holds(replica["t"], range(100), salt=1)
    assert state_of(replica)[1:] == ({}, {})
    send(brokers, publisher.topic, *first[3:])
    with Subscriber(replica, brokers) as subscriber:
        catch_up(subscriber, source)
        assert state_of(replica)[1:] == ({"weights": weights}, {"step": 1})
        fill(source, "t", range(100), salt=2)
        source.commit()
        publisher.publish()
        send(brokers, publisher.topic, *first)  # a publisher that was thought dead
        until(lambda: subscriber.poll(0.1) * 0 or subscriber.stats()["skipped"] == 1 + len(first))
    assert_holds(replica["t"], range(100), salt=2)


def test_malformed_and_foreign_messages_are_counted_and_skipped(pair, brokers, tmp_path):
    source, publisher, replica = pair
    with et.open(tmp_path / "other") as other:
        fill(other, "t", range(200), salt=9)
        for _ in range(5):
            other.commit()
        with Publisher(other, brokers, topic=publisher.topic) as foreign:
            foreign.publish()
    send(
        brokers,
        publisher.topic,
        b"",
        b"junk",
        None,
        messages.encode({"kind": "rows"})[:-1],
        messages.encode([]),
    )
    fill(source, "t", [100])
    source.commit()
    publisher.publish()
    with Subscriber(replica, brokers) as subscriber:
        catch_up(subscriber, source)
        assert (subscriber.stats()["malformed"], subscriber.stats()["foreign"]) == (5, 3)
        send(brokers, publisher.topic, b"")  # as the first of a poll
        until(lambda: subscriber.poll(0.1) * 0 or subscriber.stats()["malformed"] == 6)
    assert_holds(replica["t"], range(101))


@pytest.mark.parametrize("had_begun", [False, True])
def test_updates_that_retention_removed_raise_an_alarm(path, kafka, had_begun):
    with et.open(path) as source, Publisher(path, kafka.brokers) as publisher:
        fill(source, "t", [0], dim=512)
        source.commit()
        source.snapshot(path.with_name("replica"))
        publisher.publish()
        with et.open(path.with_name("replica")) as replica:
            if had_begun:
                with Subscriber(replica, kafka.brokers) as subscriber:
                    until(subscriber.poll)
            for salt in range(12):
                fill(source, "t", range(400), dim=512, salt=salt)
                source.commit()
                publisher.publish()
            for _ in range(2):
                with (
                    Subscriber(replica, kafka.brokers) as subscriber,
                    pytest.raises(et.ResyncError, match="lost"),
                ):
                    catch_up(subscriber, source)
            assert len(replica["t"]) == 1
            with Subscriber(replica, kafka.brokers, skip_lost=True) as subscriber:
                catch_up(subscriber, source)
                assert subscriber.stats()["lost"]
            assert_holds(replica["t"], range(400), salt=11)


@pytest.mark.usefixtures("impatient")
def test_an_outage_only_delays_updates(path, kafka):
    with et.open(path) as source, et.open(path.with_name("replica")) as replica:
        publisher = Publisher(source, kafka.brokers, topic="t", config={"message.timeout.ms": 1000})
        with publisher, Subscriber(replica, kafka.brokers, topic="t") as subscriber:
            assert not subscriber.poll(0.3)  # the topic does not exist yet
            for salt in range(2):
                fill(source, "t", range(50), salt=salt)
                source.commit()
                if salt:
                    kafka.send_signal(signal.SIGSTOP)
                    until(lambda: subscriber.poll(0.1) * 0 or not subscriber.stats()["connected"])
                    kafka.send_signal(signal.SIGCONT)
                publisher.publish()
                catch_up(subscriber, source)
                assert_holds(replica["t"], range(50), salt)
            kafka.kill()
            source.commit()
            with pytest.raises(et.StorageError, match="did not take"):
                publisher.publish()


JSON = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 3, 2**70, 1.5, "", "t", "rows", "ids", "int8", "int", "dot", "../x"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["", "t", "a"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def test_any_message_is_applied_or_refused(pair, brokers):
    source, _, replica = pair
    source.create_index("t", attributes={"key": [1], "n": [1]})
    source.commit(files={"a": b"1"})
    sound = [
        messages.decode(message[2]) for message in outgoing.Outgoing(source, 0).ours("", set())
    ]

    with Subscriber(replica, brokers, skip_lost=True) as subscriber:

        @settings(max_examples=400)
        @given(st.sampled_from(sound), st.data())
        def take(message, data):
            header, payload = dict(message[0]), bytes(message[1])
            header["commit"] = subscriber._incoming.progress.commit + 2
            fields = header
            if header["kind"] == "begin" and data.draw(st.booleans()):
                header["tables"] = {"t": (fields := dict(header["tables"]["t"]))}
            fields[data.draw(st.sampled_from(sorted(fields.keys() - {"commit"})))] = data.draw(JSON)
            for value in (
                messages.encode(header, data.draw(st.just(payload) | st.binary(max_size=80))),
                data.draw(st.binary(max_size=40)),
            ):
                with suppress(messages.Malformed):
                    subscriber._take_ours(value)
                with suppress(messages.Malformed):
                    assert len(messages.decode_hps(value, "uint32", 1)[0]) == len(value) // 8 - 1
            assert all(np.isfinite(content(replica[name])[1]).all() for name in replica)

        take()


def test_a_newer_format_stops_the_subscriber():
    body = b"{}"
    newer = b"EMBT" + np.uint32([zlib.crc32(body, 2), 2, 2]).tobytes() + body
    with pytest.raises(et.Error, match="upgrade"):
        messages.decode(newer)


def test_settings_are_passed_through_and_secrets_are_not_shown(pair, brokers):
    with pytest.raises(ValueError, match=r"security\.protocol") as raised:
        Subscriber(
            pair[2], brokers, config={"sasl.password": "s3cret", "security.protocol": "none"}
        )
    assert "s3cret" not in str(raised.value)
    assert np.array_equal(pair[2]["t"].lookup([1]), rows_for([1], 8))


def test_a_source_that_went_back_to_a_backup_raises_an_alarm(path, brokers, tmp_path):
    def commit_and_publish(salt):
        with et.open(path) as source, Publisher(source, brokers) as publisher:
            fill(source, "t", [salt])
            source.commit()
            publisher.publish()
            return source

    commit_and_publish(0)
    shutil.copytree(path, tmp_path / "backup")
    with et.open(path, readonly=True) as source:
        source.snapshot(tmp_path / "replica")
    with et.open(tmp_path / "replica") as replica, Subscriber(replica, brokers) as subscriber:
        catch_up(subscriber, commit_and_publish(1))
        shutil.rmtree(path)
        (tmp_path / "backup").rename(path)
        commit_and_publish(2)
        with pytest.raises(et.ResyncError, match="backup"):
            until(lambda: subscriber.poll(0.1) * 0)


def test_a_rollback_reaches_a_snapshot_from_between_two_publishes(pair, brokers, tmp_path):
    source, publisher, _ = pair
    source.commit(files={"weights": b"A"}, tag="a")
    publisher.publish()
    source.commit(files={"weights": b"B"})
    source.snapshot(tmp_path / "late")
    source.restore("a")
    publisher.publish()
    with et.open(tmp_path / "late") as replica, Subscriber(replica, brokers) as subscriber:
        catch_up(subscriber, source)
        assert replica.read_file("weights") == b"A"


def test_a_begin_that_is_refused_drops_no_table(pair, brokers):
    source, _, replica = pair
    source.commit()
    header = messages.decode(next(outgoing.Outgoing(source, 1).ours("", set()))[2])[0]
    header["tables"]["t"]["dim"] = 0
    with Subscriber(replica, brokers) as subscriber:
        send(brokers, subscriber.topic, messages.encode(header))
        until(lambda: subscriber.poll(0.1))
        assert subscriber.stats()["malformed"] == 1
    assert_holds(replica["t"], range(100))


def test_tables_keep_their_rows_if_an_index_is_saved_while_their_order_changes(
    pair, brokers, monkeypatch
):
    (source, publisher, replica), begin = pair, incoming.Incoming._begin

    def begin_and_compact(*given):
        begin(*given)
        replica.compact()

    fill(source, "u", range(50))
    source.create_index("u", bits=1)
    with Subscriber(replica, brokers) as subscriber:

        def send_all():
            source.commit()
            publisher.publish()
            catch_up(subscriber, source)

        send_all()
        assert replica.index("u").bits == 1
        source["u"].delete([1])
        send_all()
        monkeypatch.setattr(incoming.Incoming, "_begin", begin_and_compact)
        source.drop_table("t")
        fill(source, "t", range(5))
        send_all()
    with et.open(replica.path, readonly=True) as saved:
        assert state_of(saved) == state_of(source)
