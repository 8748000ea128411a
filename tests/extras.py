"""Install the core and each extra alone in a fresh environment, and use it outside the checkout.

The core comes from a git URL and from a wheel, and the extras from that wheel.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import services
from tests.processes import ROOT

_CORE = "samples", "import model item vectors.npy", "lookup model item 0", "verify model"
_SERVE = """
import json, subprocess, sys, urllib.request
line = sys.executable, "-m", "embertier", "serve", "model", "--port", "0", "--json"
with subprocess.Popen(line, stdout=subprocess.PIPE) as server:
    port = json.loads(server.stdout.readline())["port"]
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/v2/models/model/ready")
    finally:
        server.terminate()
"""
_REDIS = """
import embertier as et
for _ in range(2):
    (store := et.open("model", readonly=True, remote={!r}))["item"].lookup([0])
assert store.stats()["item"]["hits"]["remote"]
"""


def _uses(redis, brokers):
    """A command of ours, or Python code if it has several lines."""
    return {
        "torch": ["train dlrm clicks.tsv --store ctr", "predict ctr tuesday.tsv"],
        "serve": [_SERVE],
        "redis": [_REDIS.format(redis)],
        "kafka": [f"publish model --kafka {brokers}"],
        "s3": ["snapshot model s3://models/m", "snapshot s3://models/m copy"],
        "plot": ["plan keys.npy --dim 64 --machine cpu-server --report plan.html"],
    }


def _try(folder, package, uses, variables):
    def run(*line):
        subprocess.run(line, cwd=folder, env=variables, check=True, stdout=subprocess.DEVNULL)

    folder.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python, pins = folder / "env/bin/python", ROOT / "requirements/peers.txt"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        "-c",
        pins,
        package,
    )
    for use in (*_CORE, *uses):
        run(python, "-c", use) if "\n" in use else run(python.with_name("embertier"), *use.split())
    print(f"{folder.name}: it installs and runs", flush=True)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="extras-") as name,
        services.redis_server(scratch := Path(name)) as redis,
        services.kafka_cluster() as kafka,
        services.s3_server(scratch / "minio") as s3,
    ):
        variables = s3.environment | {"NUMBA_CACHE_DIR": f"{name}/kernels", "PYTHONPATH": ""}
        line = sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, ROOT
        subprocess.run(line, check=True)
        (wheel,) = scratch.glob("*.whl")
        for source, package in {"git": f"git+{ROOT.as_uri()}", "wheel": wheel}.items():
            _try(scratch / source, package, [], variables)
        for extra, uses in _uses(redis.url, kafka.brokers).items():
            _try(scratch / extra, f"{wheel}[{extra}]", uses, variables)
