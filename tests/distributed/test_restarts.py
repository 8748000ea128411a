"""Two `torchrun` agents stand for two hosts, in a network namespace that has only loopback."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks import services

_WORKER = """
import os, sys
from embertier import distributed

with distributed.open(sys.argv[1], ram="8MiB", timeout=100) as store:
    table = store.create_table("t", 1, exist_ok=True)
    if not store.version:
        table.upsert([store.rank], [[store.rank + 0.5]])
        store.commit()
        if store.rank == int(sys.argv[2]):
            os.kill(os.getpid(), 9)
    print(table.lookup([0, 1]).tolist(), flush=True)
"""
_RENDEZVOUS = {
    "static": "--node-rank={host} --master-addr=127.0.0.1 --master-port=29500",
    "c10d": "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:29400 --rdzv-id=job "
    "--local-addr=127.0.0.1 --rdzv-conf=is_host={is_first}",
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "victim"), [("static", 1), ("c10d", 0)])
def test_a_job_of_two_hosts_goes_on_after_a_rank_is_killed(tmp_path, kind, victim):
    if subprocess.run(["sh", "-c", "unshare -rn ip link set lo up"], check=False).returncode:
        pytest.skip("this needs ip, unshare, and the right to make network namespaces")
    (worker := tmp_path / "worker.py").write_text(_WORKER)
    with ExitStack() as held:

        def start(*line):
            options = {"stdout": subprocess.PIPE, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
            process = held.enter_context(services.running(*line, **options))
            held.callback(lambda: (process.terminate(), process.wait(60)))
            return process

        network = start("unshare", "-rn", "sh", "-c", "ip link set lo up; echo; exec sleep 900")
        network.stdout.readline()
        agents = [
            start(
                *("nsenter", "--preserve-credentials", "-U", "-n", "-t", network.pid),
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2"),
                *_RENDEZVOUS[kind].format(host=host, is_first=int(not host)).split(),
                *(worker, tmp_path / "store", victim),
            )
            for host in range(2)
        ]
        said = [agent.communicate(timeout=300)[0] for agent in agents]
    assert said == [b"[[0.5], [1.5]]\n"] * 2
    assert [agent.returncode for agent in agents] == [0, 0]
