"""Kernels are compiled once, ahead of their use if asked, and a command says when."""

import http.client
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from embertier.kernels.cpu import jit, saving
from embertier.kernels.layout import DTYPES
from tests.expected import fill
from tests.processes import command, json_of, run

KEYS = np.arange(2000)


def test_warm_up_says_where_all_the_kernels_are():
    done = json_of("warm-up")
    assert done["kernels"] == len(jit.KERNELS)
    assert {*done["folders"]} <= {*map(str, saving.FOLDERS)}


@pytest.mark.slow
def test_a_command_says_once_that_it_compiles_and_a_copy_of_the_install_needs_no_more(path):
    """As in an image, whose files get new times, and whose user has no home folder."""
    with et.open(path) as store:
        fill(store, "t", KEYS)
    first, second, nowhere = (path.with_name(name) for name in ("first", "second", "a file"))
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(et.__file__).parent, first / "embertier", ignore=skipped)
    nowhere.touch()
    variables = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(nowhere), "HOME": str(nowhere)}
    cold = command("lookup", path, "t", 7, "--json", PYTHONPATH=str(first), **variables)
    assert [line[:17] for line in cold.stderr.splitlines()] == ["Compiling kernels"]
    shutil.copytree(first, second, copy_function=shutil.copy)
    warm = command("lookup", path, "t", 7, "--json", PYTHONPATH=str(second), **variables)
    assert (warm.stderr, warm.stdout) == ("", cold.stdout)
    assert json.loads(warm.stdout)["found"] == [True]
    with (second / "embertier/kernels/cpu/ahead.py").open("a") as helpers:
        helpers.write("# another version\n")
    run("et.hash_keys(['a'])", PYTHONPATH=str(second), **variables)
    assert len(list(second.rglob("*.nbc"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_kernel_is_compiled_again(tmp_path, suffix):
    script = "print(et.hash_keys(['a']), len(et.kernels.cpu.hashing.hash_strings.stats.cache_hits))"
    first = run(script, NUMBA_CACHE_DIR=str(tmp_path))
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, 100)
    later = [run(script, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert later == [first, first.replace(" 0\n", " 1\n")] != [first, first]


@pytest.mark.slow
def test_warm_up_stops_at_once_and_names_a_folder_that_it_cannot_write_to(path):
    path.touch()
    done = command("warm-up", NUMBA_CACHE_DIR=str(path))
    assert done.returncode == 1
    assert f"cannot be saved in {path}" in done.stderr


@pytest.mark.slow
def test_a_request_that_waits_for_the_kernels_is_refused_when_the_server_is_stopped(path):
    et.open(path).close()
    port, saved = services.free_port(), {"NUMBA_CACHE_DIR": str(path.with_name("kernels"))}
    line = sys.executable, "-m", "embertier", "serve", path, "--port", port, "--grpc-port", 0
    with services.running(*line, env=os.environ | saved, stderr=subprocess.PIPE) as server:
        services.until(lambda: services.is_listening(port))
        waiting, probe = (http.client.HTTPConnection("127.0.0.1", port) for _ in range(2))
        waiting.request("GET", "/v2/models/store")
        for _ in range(2):  # the second is answered after the loop has taken the waiting one
            probe.request("GET", "/v2/health/ready")
            assert json.load(probe.getresponse()) == {"ready": False}
        server.terminate()
        assert waiting.getresponse().status == 503
        assert b"Traceback" not in server.communicate()[1]


@pytest.mark.slow
def test_a_server_compiles_nothing_once_it_is_ready(path, brokers):
    from embertier.stream import Publisher
    from tests.serving import Client, metric

    replica, saved = path.with_name("replica"), path.with_name("kernels")
    arguments = replica, "--model", "m", "--kafka", brokers, "--ram", "4MiB"
    with et.open(path) as store:
        store.snapshot(replica)
        with (
            services.server(*arguments, env=os.environ | {"NUMBA_CACHE_DIR": str(saved)}) as server,
            Publisher(store, brokers) as publisher,
        ):
            before = sorted(saved.rglob("*.nbc"))
            for dtype in DTYPES:
                fill(store, dtype, KEYS, 64, dtype=dtype)
            store.create_index("float32")
            store.commit()
            publisher.publish()
            services.until(lambda: metric(server, "update_source_version") == store.version)
            client = Client(server)
            services.until(lambda: client.stock.is_model_ready("m.search"))
            for dtype in DTYPES:
                tensors = {"KEYS": KEYS, "OFFSETS": [0, len(KEYS)]}
                pooled = client.infer("m.pool", tensors, parameters={"table": dtype})["OUTPUT0"]
                assert np.array_equal(pooled, store[dtype].pool(*tensors.values()))
            assert client.infer("m.search", {"QUERIES": np.ones((1, 64), np.float32)})["KEYS"].size
    assert len(before) > 70
    assert sorted(saved.rglob("*.nbc")) == before
