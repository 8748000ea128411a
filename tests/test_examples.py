"""Each example ends by asserting what it shows."""

import runpy
import subprocess
import sys

import pytest
import torch

from benchmarks.launching import torchrun
from tests.processes import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_an_example_runs(name, path, capfd):
    torch.manual_seed(0)
    if name == "several_ranks":
        subprocess.run(torchrun(2, f"examples/{name}.py", path), check=True, cwd=ROOT)
    elif name == "to_production":
        subprocess.run([sys.executable, f"examples/{name}.py"], check=True, cwd=ROOT)
    else:
        runpy.run_path(ROOT / f"examples/{name}.py")
    assert capfd.readouterr().out
