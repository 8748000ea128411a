"""The manual's model.py in a real Triton server, as NVIDIA ships it in `nvidia-pytriton`."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import services
from tests.expected import assert_same_bits, rows_for
from tests.serving import Client, triton_http

# isort: split
# Without the stock client, the import above has skipped this file.
from tests.compat.test_hps import config, documented  # noqa: F401

TENSORS = """
max_batch_size: 0
input { name: "KEYS" data_type: TYPE_INT64 dims: [1, -1] }
input { name: "NUMKEYS" data_type: TYPE_INT32 dims: [1, -1] }
output { name: "OUTPUT0" data_type: TYPE_FP32 dims: [-1] }
"""


@pytest.mark.slow
def test_the_documented_model_answers_in_triton(config, tmp_path):  # noqa: F811
    if "EMBERTIER_TEST_TRITON" not in os.environ:
        pytest.skip("`make triton-check` installs a Triton server and runs this")
    triton = Path(os.environ["EMBERTIER_TEST_TRITON"]) / "pytriton/tritonserver"
    path, model = config()
    folder = tmp_path / "repository" / model
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.py").write_text(documented("# model.py"))
    settings = documented("backend:").replace("/models/hps.json", str(path))
    (folder / "config.pbtxt").write_text(TENSORS + settings)
    stubs = triton / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", triton / "backends/python")
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    port = services.free_port()
    line = [triton / "bin/tritonserver", f"--model-repository={folder.parent}"]
    line += [f"--backend-directory={triton / 'backends'}", "--allow-grpc=0", "--allow-metrics=0"]
    line += ["--http-address=127.0.0.1", f"--http-port={port}"]
    with services.running(*line, env=os.environ | variables) as server:
        try:
            services.until(lambda: server.poll() is not None or services.is_listening(port), 200)
            client = Client(SimpleNamespace(http=f"127.0.0.1:{port}"))

            def rows(keys, counts):
                tensors = {"KEYS": np.int64([keys]), "NUMKEYS": np.int32([counts])}
                return client.infer(model, tensors)["OUTPUT0"]

            expected = rows_for([3], 4)[0], [1.5] * 4, rows_for([0], 2)[0]
            assert_same_bits(rows([3, 9, 0], [2, 1]), np.concatenate(expected))
            assert_same_bits(rows([0], [0, 1]), expected[2])
            with pytest.raises(triton_http.InferenceServerException, match="NUMKEYS"):
                rows([3, 0], [1, 2])
            client.stock.close()
        finally:
            server.terminate()  # so that it ends its Python process
            server.wait(60)
