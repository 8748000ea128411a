import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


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
