"""Servers that start on an empty disk and follow a URL."""

import errno
import json
import re
import shlex
import sys
import threading
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from benchmarks.launching import on_ranks
from benchmarks.services import until
from embertier import distributed
from tests.buckets import use
from tests.distributed.test_commands import serving
from tests.expected import assert_same_bits, fill, rows_for
from tests.processes import ROOT, command
from tests.serving import Client, metric, raw

KEYS = np.arange(500)
pytestmark = pytest.mark.slow


def advance(store):
    for name in "ab":
        fill(store, name, KEYS, salt=store.version + 1).lookup(KEYS)
    return store.commit()


def served_salt(server, model):
    """Both tables are of the version that the answer names."""
    answer = Client(server).lookup(model, KEYS, KEYS)
    wanted = rows_for(np.tile(KEYS, 2), 8, answer["version"])
    assert_same_bits(answer["OUTPUT0"].reshape(-1, 8), wanted)
    return answer["version"]


def health(server):
    status, body = raw(server, "/v2/health/updates")
    return {"status": status, **json.loads(body)}


def test_a_replica_follows_outlasts_the_bucket_and_restarts(empty, url, proxy, tmp_path):
    given, name = (url, "--store-dir", tmp_path / "replica"), url.rpartition("/")[2]
    assert "no snapshot" in command("serve", *given, "--port", 0).stderr
    advance(empty)
    empty.snapshot(url)
    with services.server(*given, "--workers", 2) as server:
        assert metric(server, "bytes", tier="ram")  # it is warm
        assert served_salt(server, name) == 1
        for _ in range(2):
            advance(empty)
            empty.snapshot(url, grace=0)
            until(lambda: served_salt(server, name) == empty.version)
        until(lambda: metric(server, "fetched_bytes_total") and health(server)["status"] == 200)
        proxy.spoil = lambda _: "503"
        until(lambda: health(server)["lag_seconds"] > 2 < metric(server, "update_lag_seconds"))
        assert metric(server, "snapshot_age_seconds") > 2 < health(server)["age_seconds"]
        assert (raw(server, "/v2/health/ready")[0], served_salt(server, name)) == (200, 3)
    proxy.moved("GET")
    proxy.spoil = lambda _: "403"
    with services.server(*given) as server:
        assert served_salt(server, name) == 3
        assert health(server)["status"] == 503
        assert url in health(server)["troubles"][name]
        proxy.spoil = lambda _: None
        until(lambda: health(server)["status"] == 200)
        assert health(server)["lag_seconds"] < health(server)["age_seconds"]
        assert not proxy.moved("GET")
        with et.open(tmp_path / "retrained") as other:
            advance(other)
            other.snapshot(url, replace=True)
        until(lambda: served_salt(server, name) == 1)


def test_a_replica_starts_from_the_bucket_and_goes_on_from_kafka(
    empty, url, proxy, brokers, tmp_path
):
    from embertier.stream import Publisher

    def has_newest(server):
        rows = Client(server).lookup("m", KEYS, [])["OUTPUT0"].reshape(-1, 8)
        return (rows == rows_for(KEYS, 8, empty.version)).all()

    advance(empty)
    empty.snapshot(url)
    given = url, "--store-dir", tmp_path / "replica", "--kafka", brokers, "--model", "m"
    with Publisher(empty, brokers) as publisher:
        for start in range(2):
            proxy.moved("GET")
            with services.server(*given) as server:
                advance(empty)
                publisher.publish()
                until(partial(has_newest, server))
                server.terminate()
                server.wait()
            assert bool(proxy.moved("GET")) == (not start)
            empty.snapshot(url)


def test_ranks_follow_a_tag_at_a_url(empty, url, tmp_path):
    for version in (1, 2):
        advance(empty)
        empty.tag("live" if version == 1 else "next")
    empty.snapshot(url, tags=True)
    with serving(
        2, url, "--store-dir", tmp_path / "replica", "--at", "live", "--model", "m"
    ) as server:
        assert served_salt(server, "m") == 1
        empty.tag("live")
        empty.snapshot(url, tags=True)
        until(lambda: served_salt(server, "m") == 2)


def read_own_copy(rank, _size, folder, urls, variables):
    """Two stores have one number for their versions, and hosts take them at different times."""
    use(variables)
    et.fetch(urls[0], path := folder / str(rank))
    with distributed.open(path, readonly=True) as store:
        for salt, turn in enumerate([1, 0]):
            if rank == turn:
                et.fetch(urls[1], path, replace=True)
            store.refresh()
            assert_same_bits(store["a"].lookup(KEYS), rows_for(KEYS, 8, salt))


def test_hosts_with_copies_of_their_own_move_together(url, s3, proxy, tmp_path):
    for salt, target in enumerate(urls := [url, url + "-retrained"]):
        with et.open(tmp_path / f"source-{salt}") as store:
            fill(store, "a", KEYS, salt=salt)
            store.commit()
            store.snapshot(target)
    on_ranks(2, read_own_copy, tmp_path, urls, s3.variables | proxy.variables)


def test_the_kubernetes_manifests_server_passes_its_probes(empty, url, proxy, tmp_path):
    """It is alive, and not ready, for as long as its first download takes."""
    import yaml

    workload, service = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert {port["targetPort"] for port in service["spec"]["ports"]} == ports.keys()
    line, port = shlex.join(container["args"]), services.free_port()
    changes = {r"s3://\S+": url, "0.0.0.0": "127.0.0.1", r"--ram \w+": "--ram 64MiB"}
    changes |= {f"--port {ports['http']}": f"--port {port}", f"port {ports['grpc']}": "port 0"}
    for old, new in (changes | {container["volumeMounts"][0]["mountPath"]: str(tmp_path)}).items():
        line, changed = re.subn(old, new, line)
        assert changed == 1, old
    advance(empty)
    empty.snapshot(url)
    go_on = threading.Event()
    proxy.spoil = lambda request: None if "/data/" not in request.key or go_on.wait(60) else "503"
    paths = [
        container[f"{kind}Probe"]["httpGet"]["path"]
        for kind in ("startup", "liveness", "readiness")
    ]
    with services.running(sys.executable, "-m", "embertier", *shlex.split(line)) as server:
        server.http = f"127.0.0.1:{port}"
        until(lambda: services.is_listening(port))
        assert [raw(server, path)[0] for path in paths] == [200, 200, 503]
        go_on.set()
        until(lambda: [raw(server, path)[0] for path in paths] == [200] * 3)
        server.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("error", "pauses"),
    [
        (et.StorageError(errno.ENOSPC, "No space left on device"), [2, 4, 8]),
        (et.CorruptionError("a checksum fails"), [2, 4, 8]),
        (et.StorageError("it answers 503"), [1, 1, 1]),
    ],
)
def test_a_follower_backs_off_only_where_each_try_downloads(error, pauses, url, path):
    from embertier.serve.following import Follower
    from embertier.serve.settings import Model

    follower, stop = Follower(Model("m", str(path), {}, url=url)), Mock()
    follower._catch_up, stop.wait.side_effect = Mock(side_effect=error), [False] * 3 + [True]
    follower.start(stop).join()
    assert [call.args[0] for call in stop.wait.call_args_list] == [0, *pauses]
