import gc
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import embertier as et
from benchmarks import services
from embertier.kernels.cpu import jit
from tests import buckets, fake_device

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, where spinning threads cost dearly
torch.set_num_threads(1)
# A test that forgets the fixture `url` fails on this profile, before its client connects anywhere.
os.environ |= {"AWS_PROFILE": "use-the-url-fixture", "AWS_EC2_METADATA_DISABLED": "true"}
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish(session):
    if not session.config.option.collectonly:  # so that no command under test says that it compiles
        jit.load_kernels(backwards=os.environ.get("PYTEST_XDIST_WORKER") == "gw1")
    gc.freeze()  # or each full collection would visit all of torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_kernel_is_compiled_again():
    """`warm-up` knows only the signature in a kernel's annotations, so no call may need another."""
    before = [len(kernel.overloads) for kernel in jit.KERNELS]
    yield
    counts = zip(jit.KERNELS, before, strict=True)
    assert not [kernel.signatures for kernel, count in counts if len(kernel.overloads) > count]


@pytest.fixture(autouse=True)
def fake(request):
    """The fake device's machine, if the test needs a GPU and there is none."""
    if request.node.get_closest_marker("gpu") and fake_device.IS_NEEDED:
        with fake_device.installed(wide_tiles=request.path.parent.name != "kernels") as machine:
            yield machine
    else:
        yield None


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def device(request):
    return "cuda" if request.node.get_closest_marker("gpu") else "cpu"


@pytest.fixture
def data():
    """Gives the path of a file of real public data, which is not part of the project."""
    root = Path(os.environ.get("EMBERTIER_TEST_DATA", Path(__file__).parents[2] / "shared/data"))

    def find(name):
        if not (root / name).exists():
            stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            stop(f"{name} is not in {root}; set EMBERTIER_TEST_DATA")
        return root / name

    return find


@pytest.fixture
def empty(path):
    """An open store with no tables."""
    with et.open(path, ram="64MiB") as store:
        yield store


def _need(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"{program} is not installed"
        )


@pytest.fixture
def start_redis(tmp_path):
    _need("redis-server")
    with ExitStack() as servers:
        yield lambda *options, **more: servers.enter_context(
            services.redis_server(tmp_path, *options, **more)
        )


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    _need("minio")
    with services.s3_server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def proxy(s3, monkeypatch):
    """All clients of this test, and of the processes that it starts, go through it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with buckets.proxy_for(s3.port) as proxy:
        proxy.variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}"}
        for name, value in (s3.variables | proxy.variables).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def url(proxy):
    return f"s3://models/{secrets.token_hex(4)}"


@pytest.fixture
def kafka():
    with services.kafka_cluster() as cluster:
        yield cluster


@pytest.fixture
def brokers(request):
    return os.environ.get("EMBERTIER_TEST_KAFKA") or request.getfixturevalue("kafka").brokers


@pytest.fixture
def certificate(tmp_path):
    """Files of a certificate for 127.0.0.1, and of its key."""
    _need("openssl")
    files = tmp_path / "cert.pem", tmp_path / "key.pem"
    line = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    line += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*line.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
    )
    return files
