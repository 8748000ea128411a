import os
import shutil
import signal
import socket
import subprocess
import threading
import time

import numpy as np
import pytest

import embertier as et
from benchmarks.services import free_port, is_listening, until
from tests.expected import as_stored, assert_same_bits, fill, rows_for

redis = pytest.importorskip("redis")
KEYS = np.arange(6000) * 7919


@pytest.fixture
def source(path):
    with et.open(path) as store:
        fill(store, "t", KEYS, dim=64, dtype="int8")
    return path


def read(path, url, salt=0, keys=KEYS):
    """The hits of a new reader, whose rows are checked."""
    with et.open(path, readonly=True, remote=url) as store:
        rows, found = store["t"].find(np.append(keys, -5))
        assert_same_bits(rows[:-1], as_stored("int8", rows_for(keys, 64, salt)))
        assert found.tolist() == [True] * len(keys) + [False]
        return store.stats()["t"]["hits"]


def remote_hits_of(store):
    """Of one lookup, whose rows are checked."""
    before = store.stats()["t"]["hits"]["remote"]
    assert_same_bits(store["t"].lookup(KEYS), as_stored("int8", rows_for(KEYS, 64)))
    return store.stats()["t"]["hits"]["remote"] - before


def uncached(path, url):
    return et.open(path, readonly=True, remote=url, placement={"t": "disk"})


def start_cluster(start_redis, *more):
    buses = [free_port() for _ in range(3)]
    options = "--cluster-enabled", "yes", "--cluster-config-file"
    nodes = [start_redis(*more, *options, f"{bus}.conf", "--cluster-port", bus) for bus in buses]
    clients = [redis.Redis(port=node.port) for node in nodes]
    for i, client in enumerate(clients):
        client.execute_command("CLUSTER ADDSLOTSRANGE", 16384 * i // 3, 16384 * (i + 1) // 3 - 1)
        client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])
    until(lambda: all(c.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for c in clients))
    return nodes, clients


def with_user(server, rules):
    """The URL of a new user with these ACL rules."""
    command = "ACL SETUSER reader on >s3cret ~embertier:*"
    redis.Redis(port=server.port).execute_command(*command.split(), *rules.split())
    return f"redis://reader:s3cret@127.0.0.1:{server.port}"


def test_replicas_share_rows_in_their_stored_precision_and_entries_expire(source, start_redis):
    server = start_redis()
    with et.open(source, readonly=True) as store:
        store.snapshot(source.with_name("replica"))
    assert read(source, server.url, keys=KEYS[:1000])["disk"] == 1000
    hits = read(source.with_name("replica"), server.url)
    assert (hits["remote"], hits["disk"], hits["missing"]) == (1000, 5000, 1)
    client = redis.Redis(port=server.port)
    assert all(0 < client.ttl(name) <= 3600 for name in client.scan_iter())
    assert {len(v) for name in client.scan_iter() for v in client.hvals(name)} == {64 + 8 + 20}


def test_no_stale_foreign_or_damaged_row_is_served(source, start_redis):
    server, fork = start_redis(), source.with_name("fork")
    shutil.copytree(source, fork)
    read(source, server.url)
    for path, salt in ((source, 1), (fork, 2)):  # one store id and one version, with other rows
        with et.open(path, remote=server.url) as store:
            fill(store, "t", KEYS, dim=64, salt=salt, dtype="int8").delete(KEYS[:9])
    for path, salt in [(source, 1), (fork, 2)] * 2:
        read(path, server.url, salt, KEYS[9:])
        with et.open(path, readonly=True, remote=server.url) as store:
            assert not store["t"].find(KEYS[:9])[1].any()
    client = redis.Redis(port=server.port)
    for i, name in enumerate(set(client.scan_iter())):
        fields, copies = zip(*client.hgetall(name).items(), strict=True)
        spoilt = [
            np.roll(np.array(copies, object), 1),
            [copy[:20] + b"??" + copy[22:] for copy in copies],
            ["x"] * len(copies),
        ]
        client.hset(
            name, mapping=dict(zip(fields, spoilt[i % 3], strict=True))
        ) if i % 7 else client.set(name, 1)
    assert read(source, server.url, 1, KEYS[9:])["remote"] == 0


def test_a_slow_dead_or_full_redis_fails_no_lookup_and_comes_back(source, start_redis, caplog):
    server = start_redis("--requirepass", "s3cret")
    url = f"redis://:s3cret@127.0.0.1:{server.port}"
    with et.open(source, readonly=True, remote=url, placement={"t": "disk"}) as store:

        def remote_hits():
            before, began = store.stats()["t"]["hits"]["remote"], time.monotonic()
            assert_same_bits(store["t"].lookup(KEYS), as_stored("int8", rows_for(KEYS, 64)))
            assert time.monotonic() < began + 30
            return store.stats()["t"]["hits"]["remote"] - before

        until(remote_hits)
        server.send_signal(signal.SIGSTOP)
        assert not remote_hits()
        server.send_signal(signal.SIGCONT)
        until(remote_hits)
        server.kill()
        server.wait()
        assert not remote_hits()
        start_redis("--requirepass", "s3cret", port=server.port)
        until(remote_hits)
        client = redis.Redis.from_url(url)
        client.flushall()
        client.config_set("maxmemory", 1)
        assert not remote_hits() + remote_hits()
    assert read(source, url.replace("s3cret", "wr0ng"))["disk"] == len(KEYS)
    assert "rows come from disk" in caplog.text
    assert "s3cret" not in caplog.text
    assert "wr0ng" not in caplog.text


def test_tls(source, start_redis, certificate):
    port, files = free_port(), ("--tls-cert-file", certificate[0], "--tls-key-file", certificate[1])
    start_redis("--tls-port", port, *files, "--tls-auth-clients", "no")
    until(lambda: is_listening(port))
    until(
        lambda: read(source, f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate[0]}")["remote"]
    )
    assert read(source, f"rediss://127.0.0.1:{port}")["remote"] == 0


@pytest.mark.slow
def test_a_cluster_of_three_and_the_loss_of_a_node(source, start_redis):
    nodes, clients = start_cluster(start_redis)
    url = f"redis://127.0.0.1:{free_port()},127.0.0.1:{nodes[1].port}"
    until(lambda: read(source, url)["remote"] == len(KEYS))
    assert all(client.dbsize() for client in clients)
    with et.open(source, readonly=True, remote=url) as store:
        nodes[2].kill()
        assert_same_bits(store["t"].lookup(KEYS), as_stored("int8", rows_for(KEYS, 64)))


@pytest.mark.slow
def test_a_node_that_hangs_holds_up_one_lookup_and_the_others_stay_in_use(
    source, start_redis, monkeypatch
):
    from embertier.store.tiers.redis_node import Node

    nodes, _ = start_cluster(start_redis)
    waiters, fail = [], Node.fail

    def note_waiter(node, error):
        if node.address[1] == nodes[0].port:
            waiters.append(threading.current_thread())
        fail(node, error)

    with uncached(source, nodes[0].url) as store:
        until(lambda: remote_hits_of(store) == len(KEYS))
        monkeypatch.setattr(Node, "fail", note_waiter)
        nodes[0].send_signal(signal.SIGSTOP)
        until(lambda: 0 < remote_hits_of(store) < len(KEYS) and len(waiters) > 2)
        assert waiters.count(threading.current_thread()) <= 1
        nodes[0].send_signal(signal.SIGCONT)
        until(lambda: remote_hits_of(store) == len(KEYS))


@pytest.mark.slow
def test_a_cluster_serves_users_with_few_rights_and_is_followed_as_slots_move(source, start_redis):
    nodes, clients = start_cluster(
        start_redis, "--cluster-preferred-endpoint-type", "unknown-endpoint"
    )
    for rules in ("+@all -@dangerous", "-@all +hmget +hset +expire"):
        url, *_ = [with_user(node, rules) for node in nodes]
        with uncached(source, url) as store:
            until(lambda: remote_hits_of(store) == len(KEYS))
    with uncached(source, nodes[0].url) as store:
        until(lambda: remote_hits_of(store) == len(KEYS))
        slot, heir = redis.crc.key_slot(clients[0].randomkey()), clients[1].cluster("MYID")
        clients[0].flushall()
        for client in clients[1], clients[0], clients[2]:
            client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", heir)
        until(lambda: remote_hits_of(store) == len(KEYS))
        assert clients[1].execute_command("CLUSTER", "COUNTKEYSINSLOT", slot)


@pytest.mark.parametrize(
    ("rules", "is_used"),
    [
        ("+@all -@dangerous", True),
        ("+hmget +hset +expire", True),
        ("+@all -expire", False),
        ("+hmget +hset", False),
        ("+@read", False),
        ("+@write", False),
    ],
)
def test_any_user_is_served_or_told_what_to_grant_and_leaves_nothing_for_ever(
    source, start_redis, caplog, rules, is_used
):
    server = start_redis()
    with uncached(source, with_user(server, rules) + "?socket_timeout=30") as store:
        assert [remote_hits_of(store) for _ in range(2)] == [0, len(KEYS) * is_used]
    client = redis.Redis(port=server.port)
    assert all(client.ttl(name) > 0 for name in client.scan_iter())
    assert ("grant ~embertier:*" in caplog.text) != is_used


def test_a_write_that_is_cut_short_leaves_nothing_for_ever(source, start_redis, monkeypatch):
    server, send = start_redis(), redis.Connection.send_packed_command

    def cut(connection, packed, **options):
        whole = b"".join(packed)
        if b"HSET" not in whole:
            return send(connection, [whole], **options)
        send(connection, [whole[: whole.rindex(b"EXPIRE")]], **options)
        while connection.can_read(0.2):
            connection.read_response()
        raise redis.ConnectionError

    monkeypatch.setattr(redis.Connection, "send_packed_command", cut)
    read(source, server.url + "?socket_timeout=30", keys=KEYS[:500])
    client = redis.Redis(port=server.port)
    assert until(client.dbsize)
    assert all(client.ttl(name) > 0 for name in client.scan_iter())


def test_a_managed_redis_with_few_commands_is_used_and_shows_no_password(
    source, start_redis, caplog
):
    hidden = [("--rename-command", name, "") for name in ("INFO", "CLUSTER", "HELLO", "AUTH")]
    server = start_redis(*sum(hidden, ()))
    until(lambda: read(source, server.url)["remote"])
    assert not read(source, f"redis://:s3cret{'x' * 200}@127.0.0.1:{server.port}")["remote"]
    assert "unknown command" in caplog.text
    assert "s3cret" not in caplog.text


def test_a_lookup_does_not_wait_for_a_name_server(source, start_redis, monkeypatch):
    server, answer, resolve = start_redis(), threading.Event(), socket.getaddrinfo
    client, waits = redis.Redis(port=server.port), []

    def slow(*arguments):
        waits.append(answer.wait(20))
        return resolve(*arguments)

    with uncached(source, server.url) as store:
        until(lambda: remote_hits_of(store))
        client.client_kill_filter(_type="normal")
        monkeypatch.setattr(socket, "getaddrinfo", slow)
        assert [remote_hits_of(store) for _ in range(3)] == [0] * 3
        assert not waits
        answer.set()
        until(lambda: remote_hits_of(store))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_connections_of_its_own(start_redis):
    from embertier.store.tiers.redis_link import Link

    link = Link(start_redis().url + "?socket_timeout=30&socket_connect_timeout=30")
    (parent,) = link.read([("CLIENT", "ID")])
    if not (child := os.fork()):
        os._exit(link.read([("CLIENT", "ID")])[0] in (None, parent))
    assert os.waitpid(child, 0)[1] == 0
    assert link.read([("CLIENT", "ID")]) == [parent]
    link.close()


def test_tls_with_a_server_name_and_a_folder_of_authorities(source, start_redis, certificate):
    folder, key = certificate[0].with_name("authorities"), certificate[1]
    folder.mkdir()
    shutil.copy(certificate[0], folder)
    line = "openssl req -x509 -subj /CN=named -addext subjectAltName=DNS:redis.localhost -key"
    subprocess.run([*line.split(), key, "-out", folder / "named.pem"], check=True)
    subprocess.run(["openssl", "rehash", folder], check=True)

    def url_of(file):
        port, files = free_port(), ("--tls-cert-file", file, "--tls-key-file", key)
        start_redis("--tls-port", port, *files, "--tls-auth-clients", "no")
        until(lambda: is_listening(port))
        return f"rediss://127.0.0.1:{port}?ssl_ca_certs={folder}"

    named = url_of(folder / "named.pem")
    for url in named, url_of(certificate[0]):  # the second is for its host alone
        until(lambda url=url: read(source, url + "&ssl_server_name=redis.localhost")["remote"])
    for option in ("", "&ssl_server_name=other.localhost"):
        assert not read(source, named + option)["remote"]


@pytest.mark.parametrize(
    "url", ["127.0.0.1:1", "http://:s3cret@127.0.0.1", "redis://:s3cret@127.0.0.1:x", "redis://", 5]
)
def test_a_bad_url_is_refused_and_not_shown(path, url):
    with pytest.raises(ValueError, match="must be a URL") as raised:
        et.open(path, remote=url)
    assert "s3cret" not in str(raised.value)
    assert not path.exists()
