"""The core installs from a wheel and from a git URL, and needs no extra that it does not use."""

import importlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.processes import ROOT

# With this on the path, an import of torch or Triton fails as it does where they are absent.
ABSENT = "import sys\nsys.modules.update(torch=None, triton=None)\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_core_runs_without_torch(tmp_path, source):
    def run(*line, **options):
        done = subprocess.run(line, cwd=tmp_path, text=True, capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip, tree, site = (sys.executable, "-m", "pip"), tmp_path / "tree", tmp_path / "site"
    shutil.copytree(
        ROOT / "src", tree / "src", ignore=shutil.ignore_patterns("__pycache__", "*-info")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tree)
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    if source == "wheel":
        run(*pip, "wheel", *offline, tree)
        (package,) = tmp_path.glob("embertier-*-py3-none-any.whl")
    else:
        git = "git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *step)
        package = f"git+{tree.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package)
    assert (site / "embertier" / "py.typed").exists()
    (site / "sitecustomize.py").write_text(ABSENT)
    np.save(tmp_path / "a.npy", [[0.5, 2.0]])
    variables = {"PYTHONPATH": str(site)}
    where = run(sys.executable, "-c", "import embertier; print(embertier.__file__)", env=variables)
    assert where.startswith(str(site))
    run(site / "bin" / "embertier", "import", "store", "t", "a.npy", env=variables)
    assert run(site / "bin/embertier", "lookup", "store", "t", "0", env=variables) == "0\t0.5 2.0\n"


@pytest.mark.parametrize(
    ("module", "absent", "extra"),
    [
        ("nn", "safetensors.torch", "torch"),
        ("store.tiers.gpu", "torch", "torch"),
        ("serve", "grpc", "serve"),
        ("store.tiers.redis_node", "redis", "redis"),
        ("stream.kafka", "confluent_kafka", "kafka"),
        ("store.bucket.client", "obstore", "s3"),
        ("plan.report", "matplotlib", "plot"),
    ],
)
def test_a_missing_extra_names_its_install_command(monkeypatch, module, absent, extra):
    importlib.import_module(name := f"embertier.{module}")
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(ImportError, match=rf'pip install "embertier\[{extra}\]"'):
        importlib.import_module(name)


_BARE = """
import sys, pytest
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in sys.argv[1:] else find(name, *rest)
import benchmarks.gpu, benchmarks.gpu_check
sys.exit(pytest.main(["-q", "-m", "gpu", "--collect-only", "-p", "no:cacheprovider"]))
"""


@pytest.mark.slow
def test_the_gpu_check_needs_no_extra_but_torch():
    absent = "pandas redis confluent_kafka grpc uvicorn tritonclient matplotlib torchrec fbgemm_gpu"
    line = (
        sys.executable,
        "-c",
        _BARE,
        *absent.split(),
        "boto3",
        "obstore",
        "xxhash",
        "sklearn",
        "scipy",
    )
    done = subprocess.run(line, cwd=ROOT, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
