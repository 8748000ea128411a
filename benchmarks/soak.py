"""A trainer, two servers, Redis and clients, killed at random while every answer is checked.

One server gets updates from Kafka. The other, the follower, gets them from a bucket, and runs a
user's module. The broker and the bucket are paused and not killed. Faults stop for the last two
fifths of the time, since a process that is started again would hide a leak.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np

import embertier as et
from benchmarks import services, soak_roles
from benchmarks.soak_roles import ANSWERS, CLIENTS, FOLLOWERS, KEYS, STEP, URL, rows_at

_MIB = 1 << 20


def _family(pid):
    with suppress(OSError):  # it has just ended
        threads = Path(f"/proc/{pid}/task").iterdir()
        children = [int(word) for t in threads for word in (t / "children").read_text().split()]
        return [pid, *(member for child in children for member in _family(child))]
    return []


def _use(pid):
    """The MiB of anonymous memory and the file descriptors of a process with its children."""
    paths = [Path(f"/proc/{member}") for member in _family(pid)]
    memory = sum(int((p / "status").read_text().split("RssAnon:")[1].split()[0]) for p in paths)
    return memory / 1024, sum(len(list((path / "fd").iterdir())) for path in paths)


def _disk(folder):
    size = 0
    for parent, _, names in os.walk(folder):  # which passes over a folder that has just gone
        for name in names:
            with suppress(OSError):
                size += Path(parent, name).stat().st_size
    return size / _MIB


class Cast:
    """The processes by name. One that ends by itself has found a fault."""

    def __init__(self, folder, brokers, held):
        redis, *ports = (services.free_port() for _ in range(5))
        serve = f"{sys.executable} -m embertier serve --model m --ram 8MiB --threads 1"
        role = sys.executable, "-m", soak_roles.__name__, folder
        cache = f"redis-server --bind 127.0.0.1 --port {redis} --maxmemory 8mb"
        cache += " --maxmemory-policy volatile-lru"
        self.lines = {
            "redis": [*cache.split(), "--dir", folder, "--save", ""],
            "trainer": [*role, "trainer", brokers],
            "server": f"{serve} {folder}/replica --port {ports[0]} --grpc-port {ports[1]} "
            f"--kafka {brokers} --remote redis://127.0.0.1:{redis}".split(),
            "follower": f"{serve} {URL} --port {ports[2]} --grpc-port {ports[3]} --store-dir "
            f"{folder}/fetched --module {soak_roles.__name__}:build".split(),
            **{
                f"client {i}": [*role, "client", i, ports[2 * (i in FOLLOWERS) + i % 2]]
                for i in range(CLIENTS)
            },
        }
        self.running = {}
        held.callback(lambda: [self.kill(name) for name in [*self.running]])
        for name in self.lines:
            self.start(name)

    def start(self, name):
        line = list(map(str, self.lines[name]))
        self.running[name] = subprocess.Popen(line, stdout=subprocess.DEVNULL)

    def kill(self, name):
        with self.running.pop(name) as process:
            process.kill()

    def wait(self, seconds):
        time.sleep(seconds)
        ended = [name for name, process in self.running.items() if process.poll() is not None]
        assert not ended, f"{ended} ended"


def _fault(cast, paused, draw):
    servers = "server", "follower", "server's child", "follower's child"
    kind, pause = draw.choice(["trainer", "redis", "client", *servers, *paused]), draw.uniform(0, 3)
    if kind in paused:
        paused[kind].send_signal(signal.SIGSTOP)
        cast.wait(pause)
        paused[kind].send_signal(signal.SIGCONT)
    elif kind.endswith("child"):
        for child in _family(cast.running[kind.partition("'")[0]].pid)[1:]:
            os.kill(child, signal.SIGKILL)
    else:
        cast.kill(name := f"client {draw.randrange(CLIENTS)}" if kind == "client" else kind)
        cast.wait(pause)
        cast.start(name)
    return kind


def _check_flat(samples):
    """The last third's median against the middle third's: the first is for warming up."""
    for name in samples[0]:
        _, before, after = map(np.median, np.array_split([sample[name] for sample in samples], 3))
        print(f"{name}: {before:.0f}, then {after:.0f}")
        assert after <= 1.1 * before + 4, f"{name} grows"


def soak(folder, seconds, draw):
    with ExitStack() as held:
        bucket = held.enter_context(services.s3_server(folder / "minio"))
        held.enter_context(patch.dict(os.environ, bucket.environment, clear=True))
        soak_roles.prepare(folder)
        counts, faults, samples = soak_roles.counts_in(folder), Counter(), []
        broker = held.enter_context(services.kafka_cluster())
        cast, end = Cast(folder, broker.brokers, held), time.monotonic() + seconds

        def until_all_work():
            before = counts.copy()
            services.until(lambda: cast.wait(0) or (counts > before).all(), 120)

        until_all_work()
        while time.monotonic() < end - 0.4 * seconds:
            faults[_fault(cast, {"broker": broker, "bucket": bucket}, draw)] += 1
            cast.wait(draw.uniform(0, 3))
            until_all_work()
        while time.monotonic() < end:
            cast.wait(1)
            stores = "source", "replica", "fetched", "minio/models"
            samples.append({f"MiB of {name}": _disk(folder / name) for name in stores})
            for name in ("trainer", "server", "follower"):
                memory, files = _use(cast.running[name].pid)
                samples[-1] |= {f"MiB in the {name}": memory, f"files of the {name}": files}
        until_all_work()
        cast.kill("trainer")
        with (
            et.open(folder / "source") as source,
            soak_roles.publisher(source, broker.brokers) as p,
        ):
            p.publish()
            step, replica = source.meta["step"], et.open(folder / "replica", readonly=True)
            assert step >= counts[STEP]
            source.snapshot(URL)
            for store in (source, replica, et.open(folder / "fetched", readonly=True)):
                services.until(lambda s=store: s.refresh() and s.meta["step"] == step)
                store.verify()
                assert np.array_equal(store["item"].lookup(KEYS), rows_at(KEYS, step))
    print(
        f"{step:,} commits and {counts[ANSWERS:].sum():,} checked answers, through {dict(faults)}"
    )
    _check_flat(samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-") as scratch:
        soak(Path(scratch), 60 * arguments.minutes, random.Random(arguments.seed))
