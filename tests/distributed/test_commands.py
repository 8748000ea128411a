import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from benchmarks.launching import torchrun
from benchmarks.services import until
from embertier.formats.synthetic import write_clicks
from tests.cli.test_retrieve import log  # noqa: F401
from tests.cli.test_train import SMALL, call
from tests.distributed.test_search import KEYS, ROWS, YEARS
from tests.expected import assert_same_bits, content, rows_for
from tests.processes import ROOT


@contextmanager
def launched(size, *arguments, restarts=0):
    line = torchrun(size, f"--max-restarts={restarts}", "-m", "embertier", *arguments, "--json")
    with subprocess.Popen(line, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            yield process
        finally:
            process.terminate()


def result_of(size, *arguments):
    with launched(size, *arguments) as process:
        result = json.loads(process.communicate()[0])
    assert not process.returncode
    return result


def ranks_of(process):
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    return sorted(int(pid) for task in threads for pid in (task / "children").read_text().split())


def version_of(path):
    try:
        return et.open(path, readonly=True).version
    except et.Error:
        return 0


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """The arguments of a run, and its result in one process."""
    folder = tmp_path_factory.mktemp("clicks")
    write_clicks(folder / "train.tsv", 100 * 64 + 1, 0)
    write_clicks(folder / "eval.tsv", 2049, 1)
    given = (
        "train",
        "dlrm",
        folder / "train.tsv",
        "--eval",
        folder / "eval.tsv",
        "--batch-size",
        64,
        *SMALL,
    )
    return given, call(*given, "--store", folder / "plain")


@pytest.mark.slow
def test_a_run_goes_on_from_its_last_commit_after_a_rank_is_killed(clicks, path):
    given, plain = clicks
    with launched(3, *given, "--store", path, "--checkpoint-every", 10, restarts=1) as process:
        until(lambda: version_of(path) >= 2, 200)
        os.kill(ranks_of(process)[1], signal.SIGKILL)
        result = json.loads(process.communicate()[0])
    assert (result["rows"], result["version"], result["ranks"]) == (plain["rows"], 11, 3)
    for name in ("auc", "log_loss", "train_log_loss"):
        assert result[name] == pytest.approx(plain[name], abs=2e-3)
    assert len(call("predict", path, given[4])["scores"]) == 2049


@pytest.mark.slow
def test_asynchronous_trainers_take_each_batch_once(clicks, path):
    given, plain = clicks
    loose = "--servers", 1, "--asynchronous", "--checkpoint-every", 101  # a whole epoch
    result = result_of(3, *given, "--store", path, *loose, "--epochs", 2)
    assert result["rows"] == 2 * plain["rows"]
    assert result["train_log_loss"] < plain["train_log_loss"]


@pytest.mark.slow
def test_two_towers_train_and_serve_on_ranks(log, path, tmp_path):  # noqa: F811
    from tests.serving import Client

    given = "train", "two-tower", log, "--epochs", 1, "--store"
    plain, sharded = call(*given, tmp_path / "plain"), result_of(2, *given, path)
    for name in ("hit_rate_at_10", "ndcg_at_10", "popularity", "tested_users"):
        assert sharded[name] == pytest.approx(plain[name], abs=0.01)
    (day := tmp_path / "day.csv").write_text("user,item\nu1,new\nu1,007\nnew,008\nnew,009")
    given = "train", "two-tower", day, "--update", "--store"
    assert (
        result_of(2, *given, path)["tested_users"]
        == call(*given, tmp_path / "plain")["tested_users"]
        == 1
    )
    rows = [content(et.open(at, readonly=True)["item"])[1] for at in (path, tmp_path / "plain")]
    np.testing.assert_allclose(*rows, atol=2e-3)
    with serving(2, path) as server:
        reply = Client(server).infer("store.recommend", {"USERS": ["u1"]}, parameters={"recall": 1})
        server.terminate()
    assert [key.decode() for key in reply["IDS"][0]] == call("recommend", path, "--user", "u1")[
        "keys"
    ]


@contextmanager
def serving(size, *arguments):
    with launched(size, "serve", "--port", 0, *arguments) as server:
        about = json.loads(server.stdout.readline())
        server.http, server.grpc = (f"127.0.0.1:{about[name]}" for name in ("port", "grpc_port"))
        yield server


@pytest.mark.slow
def test_a_sharded_server_follows_kafka_and_never_gives_a_part_of_an_answer(
    path, tmp_path, brokers
):
    from embertier.stream import Publisher
    from tests.serving import Client, raw, triton_http

    with et.open(tmp_path / "source") as source, ExitStack() as held:
        source.create_table("t", 6).upsert(KEYS, ROWS)
        source.create_table("large", 256).upsert(KEYS, rows_for(KEYS, 256))
        index = source.create_index("t", attributes={"key": KEYS, "year": YEARS})
        source.commit()
        source.snapshot(path)
        server = held.enter_context(serving(2, path, "--kafka", brokers, "--shard-by", "t.year"))
        client, query = Client(server), np.ones((1, 6), np.float32)

        def finds_the_same(where):
            reply = client.infer(
                "store.search", {"QUERIES": query, "WHERE": [where]}, parameters={"recall": 1}
            )
            return np.array_equal(
                reply["KEYS"], index.search(query, 10, 1, where=where or None).keys
            )

        assert_same_bits(client.lookup("store", [], KEYS)["OUTPUT0"], rows_for(KEYS, 256).ravel())
        source["t"].upsert(KEYS[:20], np.full((20, 6), 5))
        index.set_attributes({"key": KEYS[:10], "year": [1800.0] * 5 + [2100.0] * 5})
        version = source.commit()
        held.enter_context(Publisher(source, brokers, since=version - 1)).publish()
        until(lambda: all(map(finds_the_same, ("", "year < 1900", "year > 2010"))))
        second = next(
            pid
            for pid in ranks_of(server)
            if b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes()
        )
        os.kill(second, signal.SIGSTOP)
        held.callback(os.kill, second, signal.SIGKILL)
        with pytest.raises(triton_http.InferenceServerException, match="503"):
            finds_the_same("")
        assert raw(server, "/v2/health/ready")[0] == 503
        os.kill(second, signal.SIGCONT)
        until(lambda: raw(server, "/v2/health/ready")[0] == 200)
        assert finds_the_same("")


_HOST = """
import sys, time, numpy as np, embertier as et
from embertier import distributed
from tests.expected import *
keys = np.arange(1000)
try:
    with distributed.open(sys.argv[1], timeout=8) as store:
        if "t" in store:
            assert_same_bits(store["t"].lookup(keys), rows_for(keys, 8, store.version))
        print(store.version, store.traffic()["within_host"], flush=True)
        while sys.argv[2] == "write":
            fill(store, "t", keys[store.rank :: 2], salt=store.version + 1)
            print(store.commit(), flush=True)
except et.Error as error:
    print(error, flush=True)
"""


@pytest.mark.slow
def test_hosts_lose_their_link_and_no_commit(tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rn ip link add type veth"], check=False).returncode:
        pytest.skip("this needs ip, unshare, and the right to make network namespaces")
    with ExitStack() as held:

        def host(*before):
            holder = held.enter_context(
                services.running(
                    *before, "sh", "-c", "echo; exec sleep 900", stdout=subprocess.PIPE
                )
            )
            holder.stdout.readline()
            return "nsenter", "--preserve-credentials", "-U", "-n", "-t", str(holder.pid)

        def ip(inside, *lines):
            for line in lines:
                subprocess.run([*inside, "ip", *line.split()], check=True)

        hosts = [first := host("unshare", "-rn"), host(*first, "unshare", "-n")]
        ip(first, f"link add wire type veth peer name wire netns {hosts[1][-1]}")
        for i, host in enumerate(hosts):
            ip(host, f"addr add 192.0.2.{i + 1}/24 dev wire", "link set wire up", "link set lo up")

        def start(task, port):
            shared = {
                "WORLD_SIZE": "2",
                "MASTER_ADDR": "192.0.2.1",
                "MASTER_PORT": port,
                "GLOO_SOCKET_IFNAME": "wire",
            }
            return [
                held.enter_context(
                    services.running(
                        *(*host, sys.executable, "-c", _HOST, tmp_path / str(i), task),
                        env=os.environ | shared | {"RANK": str(i), "GROUP_RANK": str(i)},
                        stdout=subprocess.PIPE, text=True, cwd=ROOT,
                    )
                )
                for i, host in enumerate(hosts)
            ]  # fmt: skip

        ranks = start("write", "29500")
        assert [ranks[0].stdout.readline() for _ in range(4)] == ["0 0\n", "1\n", "2\n", "3\n"]
        ip(first, "link set wire down")
        began, said = time.monotonic(), [process.stdout.read().splitlines() for process in ranks]
        assert time.monotonic() - began < 60
        assert all("has lost another" in lines[-1] for lines in said)
        ip(first, "link set wire up")
        versions = {int(process.stdout.read().split()[0]) for process in start("read", "29501")}
        assert len(versions) == 1
        assert versions.pop() >= max(
            int(line) for lines in said for line in lines if line.isdigit()
        )
