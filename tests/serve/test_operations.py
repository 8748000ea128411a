import csv
import os
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from benchmarks.services import until
from embertier.formats.synthetic import write_clicks
from tests.cli.test_recommend import write_days
from tests.cli.test_train import SMALL, call
from tests.expected import assert_holds, assert_same_bits, fill, rows_for
from tests.processes import command
from tests.serving import Client, metric, raw, triton_http

KEYS = np.arange(2000)


@pytest.fixture
def store(path):
    with et.open(path) as store:
        fill(store, "t", KEYS, salt=1)
        store.commit(tag="live")
        yield store


@contextmanager
def under_load(server, check, clients=4):
    """No request may fail meanwhile. Gives the versions that were seen."""
    done, versions = threading.Event(), set()

    def ask(seed):
        client, random = Client(server, ["binary", "grpc"][seed % 2]), np.random.default_rng(seed)
        while not done.wait(0.002):
            reply = client.lookup("store", keys := random.choice(KEYS, 200))
            check(keys, reply["OUTPUT0"].reshape(200, -1), reply["version"])
            versions.add(reply["version"])

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(ask, seed) for seed in range(clients)]
        try:
            until(lambda: versions or any(future.done() for future in running))
            yield versions
        finally:
            done.set()
            for future in running:
                future.result()


def children_of(server):
    return [
        int(pid)
        for task in Path(f"/proc/{server.pid}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]


@pytest.mark.slow
def test_workers_share_a_budget_follow_commits_and_name_the_version_of_their_rows(store):
    with services.server(store.path, "--workers", 3, "--ram", "6MiB") as server:
        with under_load(
            server, lambda keys, rows, version: assert_same_bits(rows, rows_for(keys, 8, version))
        ) as seen:
            for version in range(2, 8):
                fill(store, "t", KEYS, salt=version)
                store.commit()
                store.compact()
                until(lambda version=version: version in seen)
        until(lambda: metric(server, "version") == 3 * 7)
        os.kill(victim := children_of(server)[0], signal.SIGKILL)
        until(lambda: len(set(children_of(server)) - {victim}) == 2)
        server.kill()
        until(lambda: not services.is_listening(int(server.http.split(":")[1])))


def test_a_tag_swaps_the_model_and_rolls_it_back(store):
    with services.server(store.path, "--at", "live") as server:
        client = Client(server)
        fill(store, "t", KEYS, salt=2)
        store.tag("old")
        store.commit()
        assert client.lookup("store", [1])["version"] == 1
        for salt in (2, 1):
            store.tag("live")
            until(lambda: client.lookup("store", [1])["version"] == store.version)
            assert_same_bits(client.lookup("store", [1])["OUTPUT0"], rows_for([1], 8, salt)[0])
            store.restore("old")


def test_sigterm_lets_a_request_under_way_end(store):
    body = b'{"inputs": [{"name": "KEYS", "datatype": "INT64", "shape": [1], "data": [1]},'
    body += b'{"name": "NUMKEYS", "datatype": "INT32", "shape": [1], "data": [1]}]}'
    with services.server(store.path, "--workers", 2) as server:
        port = int(server.http.split(":")[1])
        with socket.create_connection(("127.0.0.1", port)) as slow:
            slow.sendall(b"POST /v2/models/store/infer HTTP/1.1\r\nExpect: 100-continue\r\n")
            slow.sendall(b"Content-Length: %d\r\n\r\n" % len(body))
            assert b"100 Continue" in slow.recv(99)
            server.terminate()
            until(lambda: not services.is_listening(port))
            slow.sendall(body)
            assert slow.recv(99).startswith(b"HTTP/1.1 200")
        assert server.wait(60) == 0


def test_it_is_warm_when_it_is_ready(path):
    with et.open(path) as store:
        fill(store, "t", KEYS).lookup(KEYS)
    with services.server(path) as server:
        Client(server).lookup("store", KEYS)
        assert [metric(server, "hits_total", tier=tier) for tier in ("ram", "disk")] == [2000, 0]


@pytest.mark.slow
def test_a_token_and_tls_guard_both_protocols(store, certificate):
    tls, secret = (
        ("--tls-cert", certificate[0], "--tls-key", certificate[1]),
        {"EMBERTIER_TOKEN": "s3cret"},
    )
    with services.server(
        store.path, *tls, env=os.environ | secret, stderr=subprocess.PIPE
    ) as server:
        context = pytest.importorskip("gevent.ssl").create_default_context(
            ssl.Purpose.SERVER_AUTH, cafile=certificate[0]
        )
        clients = [Client(server, ssl=True, ssl_context_factory=lambda **_: context)]
        clients.append(Client(server, "grpc", ssl=True, root_certificates=certificate[0]))
        for client in clients:
            assert client.stock.is_server_ready()
            assert client.lookup("store", [1], headers={"authorization": "Bearer s3cret"})["FOUND"]
            for headers in (None, {"authorization": "Bearer wr0ng"}):
                with pytest.raises(
                    triton_http.InferenceServerException, match=r"401|UNAUTHENTICATED"
                ):
                    client.lookup("store", [1], headers=headers)
        with pytest.raises(ConnectionError):
            raw(server, "/v2")
        server.terminate()
        assert b"s3cret" not in server.communicate()[1]


def test_skipped_misses_are_named_and_then_loaded(store):
    with services.server(store.path, "--hit-rate-threshold", 0.8) as server:
        client = Client(server)
        assert not client.lookup("store", KEYS[:100])["SKIPPED"].any()
        reply = client.lookup("store", KEYS[:110], outputs=["OUTPUT0"])
        assert reply["SKIPPED"][100:].sum() >= 9 > reply["SKIPPED"][:100].sum() + 8
        assert_same_bits(
            reply["OUTPUT0"].reshape(-1, 8),
            np.where(reply["SKIPPED"][:, None], 0, rows_for(KEYS[:110], 8, 1)),
        )
        until(lambda: client.lookup("store", KEYS[:110])["FOUND"].all())


def test_killing_redis_fails_no_request_and_a_full_queue_is_refused(path, start_redis):
    with et.open(path) as store:
        fill(store, "t", KEYS, dim=512)
    redis = start_redis()
    with services.server(path, "--remote", redis.url, "--ram", "1MiB", "--max-queue", 4) as server:
        with under_load(server, lambda keys, rows, _: assert_same_bits(rows, rows_for(keys, 512))):
            until(lambda: metric(server, "hits_total", tier="remote"))
            redis.kill()
            until(lambda: not metric(server, "remote_up"))
            redis = start_redis(port=redis.port)
            until(lambda: metric(server, "remote_up"))
        clients = [Client(server, "grpc") for _ in range(20)]
        assert all(client.stock.is_server_live() for client in clients)
        redis.send_signal(signal.SIGSTOP)  # which holds up one batch
        with ThreadPoolExecutor(20) as pool:
            errors = [
                future.exception()
                for future in [pool.submit(c.lookup, "store", KEYS) for c in clients]
            ]
        assert {error and error.status() for error in errors} == {
            None,
            "StatusCode.RESOURCE_EXHAUSTED",
        }


@pytest.mark.slow
def test_a_server_that_is_killed_in_a_stream_ends_equal_to_its_source(store, brokers, path):
    from embertier.stream import Publisher

    def finds_the_same(client):
        query = np.ones((1, 8), np.float32)
        found = client.infer("store.search", {"QUERIES": query})["KEYS"]
        return np.array_equal(found, store.index("t").search(query).keys)

    store.create_index("t")
    store.commit()
    store.snapshot(replica := path.with_name("replica"))
    arguments, random = (
        (replica, "--model", "store", "--kafka", brokers, "--workers", 2),
        np.random.default_rng(0),
    )
    with Publisher(store, brokers) as publisher:
        for last in (False, True):
            with services.server(*arguments) as server:
                for _ in range(20):
                    fill(store, "t", random.choice(KEYS, 500), salt=store.version).delete(
                        random.choice(KEYS, 99)
                    )
                    store.commit()
                    publisher.publish()
                until(lambda: metric(server, "update_rows_total"))
                fill(store, "t", KEYS[:1500], salt=0).delete(KEYS[1500:])
                store.commit()
                publisher.publish()
                if last:
                    until(lambda: metric(server, "update_source_version") == store.version)
                    until(lambda: finds_the_same(Client(server)))
                    assert not metric(server, "update_alarm")
    with et.open(replica, readonly=True) as copy:
        assert_holds(copy["t"], KEYS[:1500])


@pytest.mark.slow
def test_click_scores_follow_a_trainer_that_publishes(path, tmp_path, brokers):
    for seed in range(2):
        write_clicks(tmp_path / f"{seed}.tsv", 300, seed)
    call("train", "dlrm", tmp_path / "0.tsv", "--store", path, *SMALL)
    call("snapshot", path, tmp_path / "replica")
    columns = list(
        zip(*csv.reader((tmp_path / "0.tsv").read_text().splitlines(), delimiter="\t"), strict=True)
    )
    tensors = {f"I{i}": np.float32([cell or "nan" for cell in columns[i]]) for i in range(1, 14)}
    tensors |= {f"C{i}": columns[13 + i] for i in range(1, 27)}
    with services.server(tmp_path / "replica", "--kafka", brokers) as server:

        def is_as_predicted(scores):
            return np.allclose(
                Client(server).infer("replica.predict", tensors)["SCORES"], scores, atol=1e-6
            )

        assert is_as_predicted(before := call("predict", path, tmp_path / "0.tsv")["scores"])
        call("train", "dlrm", tmp_path / "1.tsv", "--store", path, "--resume", "--publish", brokers)
        after = call("predict", path, tmp_path / "0.tsv")["scores"]
        until(lambda: is_as_predicted(after))
        assert not is_as_predicted(before)


def test_recommendations_equal_the_commands_and_follow_an_update(path, tmp_path):
    given = "train", "two-tower", "--store", path, "--epochs", 1
    call(*given, write_days(tmp_path / "log.csv", range(5)))
    history = {"HISTORY": ["041", "045", "007"], "HISTORY_OFFSETS": np.int64([0, 2, 3])}
    with services.server(path) as server:
        for protocol, inputs, switch, flags in [
            ("grpc", {"USERS": ["u1", "u2"]}, None, ["--user", "u2"]),
            ("http", {"USERS": ["u1", "u2"]}, "include_seen", ["--user", "u2", "--include-seen"]),
            ("http", history, None, ["--history", "007"]),
            ("grpc", {"USERS": ["u1", "u2"], **history}, None, ["--user=u2", "--history=007"]),
            ("grpc", {"USERS": ["u1", "u900"]}, "or_popular", ["--user=u900", "--or-popular"]),
        ]:
            options = {"k": 5, **({switch: True} if switch else {})}
            reply = Client(server, protocol).infer("store.recommend", inputs, parameters=options)
            assert [key.decode() for key in reply["IDS"][1]] == call(
                "recommend", path, "-k", 5, *flags
            )["keys"]
            assert reply["POPULAR"].tolist() == [False, switch == "or_popular"]
        call(*given, write_days(tmp_path / "day.csv", [5], [900]), "--update")
        asked = "store.recommend", {"USERS": ["u900"]}
        until(
            lambda: not Client(server).infer(*asked, parameters={"or_popular": True})["POPULAR"][0]
        )


@pytest.mark.slow
def test_mistakes_at_the_start_are_one_message(store, tmp_path):
    with services.server(store.path) as server:
        for arguments, message in [
            ((store.path, "--port", server.http.split(":")[1]), "--port"),
            ((store.path, "--port", 0, "--grpc-port", server.grpc.split(":")[1]), "--grpc-port"),
            ((tmp_path / "none", "--port", 0), "there is no store"),
            ((store.path, "--port", 0, "--ram", "2MiB", "--workers", 3), "each process needs"),
            ((store.path, "--port", 0, "--tls-cert", "a", "--tls-key", "b"), "PEM"),
        ]:
            result = command("serve", *arguments)
            assert result.returncode == 1
            assert message in result.stderr
            assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_ranks_take_long_requests_in_pieces_and_give_the_same_answers(path):
    from tests.distributed.test_commands import serving

    random = np.random.default_rng(0)
    keys, queries = random.choice(KEYS, 30_000), random.standard_normal((100, 256), np.float32)
    offsets = np.int64([0, 0, *range(10, 15_000, 7), 30_000, 30_000])
    weights = random.integers(4, size=len(keys)).astype(np.float32)
    with et.open(path) as store:
        table = store.create_table("t", 256)
        table.upsert(KEYS, random.integers(9, size=(len(KEYS), 256)))  # so that sums are exact
        index = store.create_index("t")
        store.commit()
        with serving(2, path) as server:
            client = Client(server)
            assert_same_bits(client.lookup("store", keys)["OUTPUT0"], table.lookup(keys).ravel())
            bags = client.infer(
                "store.pool", {"KEYS": keys, "OFFSETS": offsets, "WEIGHTS": weights}
            )
            assert_same_bits(bags["OUTPUT0"], table.pool(keys, offsets, weights=weights))
            where = [f"key > {number}" for number in range(100)]
            tensors = {"QUERIES": queries, "WHERE": where}
            found = client.infer("store.search", tensors, parameters={"recall": 1})["KEYS"]
            assert np.array_equal(found, index.search(queries, recall=1, where=where).keys)
            server.terminate()


@pytest.mark.slow
def test_the_recall_of_live_queries_is_measured(path):
    random = np.random.default_rng(0)
    with et.open(path) as store:
        store.create_table("t", 16).upsert(np.arange(20_000), random.normal(size=(20_000, 16)))
        index, query = store.create_index("t"), random.standard_normal((1, 16), np.float32)
        share = np.isin(*(index.search(query, 200, recall).keys for recall in (1, 0.5))).mean()
    with services.server(path) as server:
        Client(server).infer(
            "store.search", {"QUERIES": query}, parameters={"k": 200, "recall": 0.5}
        )
        until(lambda: metric(server, "recall_checks_total", table="t") == 1)
        assert metric(server, "recall") == pytest.approx(share) != 1
        assert metric(server, "recall_asked") == 0.5
