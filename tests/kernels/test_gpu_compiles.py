"""What the compiler makes of the GPU kernels. `make test-tritons` runs this with other versions."""

import json
import os
import subprocess
import sys

import pytest

from tests.processes import ROOT

# They move whole rows. A pool of halves loads 8 bytes a thread, and stores 16.
VECTOR_LOADS = {"probe", "fill", "gather", "keep", "pieces", "sum", "step", "score"}
VECTOR_STORES = {"fill", "gather", "pool", "keep", "pieces", "sum", "step"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_no_kernel_spills_or_fuses_and_the_hot_ones_move_vectors(tmp_path, capability):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    line = [sys.executable, "-m", "tests.kernels.compiling", str(capability)]
    output = subprocess.check_output(line, cwd=ROOT, env=variables, text=True)
    built = list(map(json.loads, output.splitlines()))
    sources = "".join(map(type(ROOT).read_text, (ROOT / "src/embertier/kernels/gpu").glob("*.py")))
    assert len({facts["kernel"] for facts in built}) == sources.count("_kernel(\n")
    for facts in built:
        kernel, is_usual = facts["kernel"], facts["case"].startswith(("usual", "index"))
        assert not facts["spilled"], facts
        assert not facts["fused"], facts
        assert facts["tensor_cores"] == (kernel == "score"), facts
        if is_usual and (kernel in VECTOR_LOADS or facts["case"] == "usual reads"):
            assert facts["vector_loads"], facts
        if is_usual and kernel in VECTOR_STORES:
            assert facts["vector_stores"], facts
