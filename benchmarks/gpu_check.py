"""`make gpu-check`: the GPU's tests and benchmarks in short parts, and one report of them all.

python -m benchmarks.gpu_check [--report FILE] [PART ...]
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib import import_module, util
from pathlib import Path

LIMIT_SECONDS, _TAIL_LINES = 290, 60
_TESTS = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "-m", "gpu"]
_TESTS += ["-p", "no:cacheprovider", "-o", "faulthandler_timeout=240"]
_NEEDED = "torch", "triton", "numba", "pyarrow", "typer", "safetensors", "pytest", "hypothesis"
_STRESS = "tests/store/test_gpu_stress.py"
TESTS = {
    "kernels": ["tests/kernels"],
    "store": ["tests/store", f"--ignore={_STRESS}"],
    "layers": ["tests/nn"],
    "search": ["tests/search"],
    "ranks": ["tests/distributed/test_on_gpus.py"],
    "races": [_STRESS],
}
PARTS = {name: [*_TESTS, *paths] for name, paths in TESTS.items()} | {
    f"time-{case}": [sys.executable, "-m", "benchmarks.gpu", case]
    for case in ("lookups", "training", "search", "tiles")
}


def run(command, limit_seconds):
    """How it ended, and what it printed. A part that hangs is ended with all that it started."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(limit_seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        return verdict, output.read().strip().splitlines()


def machine():
    import torch

    import embertier

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    lines = [f"{c.name}, sm_{c.major}{c.minor}, {c.total_memory >> 30} GiB" for c in cards]
    versions = [
        f"{name} {import_module(name).__version__}"
        for name in ("torch", "triton", "numba", "numpy")
    ]
    software = f"Embertier {embertier.__version__}, Python {platform.python_version()}"
    lines.append(", ".join([software, *versions, f"CUDA {torch.version.cuda}"]))
    return [*lines, f"{platform.platform()}, {os.cpu_count()} cores"]


def check(parts, report, about, limit_seconds=LIMIT_SECONDS):
    """The report is written again after each part. Says whether all passed."""
    head = ["# GPU check", "", *(f"- {line}" for line in about), ""]
    table, details = ["| Part | Result | Seconds |", "| --- | --- | ---: |"], []
    passed = True
    for name, command in parts.items():
        began = time.monotonic()
        verdict, lines = run(command, limit_seconds)
        table.append(f"| {name} | {verdict} | {time.monotonic() - began:.0f} |")
        print(table[-1], file=sys.stderr, flush=True)
        passed &= verdict == "passed"
        figures = [line for line in lines if line.startswith("|")]
        if verdict != "passed":
            lines = [line for line in lines if " PASSED " not in line]
            details += ["", f"## {name}", "", "```", *lines[-_TAIL_LINES:], "```"]
        else:
            details += ["", f"## {name}", "", *(figures or lines[-1:])]
        report.write_text("\n".join([*head, *table, *details, ""]))
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; there are {', '.join(PARTS)}")
    if lacking := [name for name in _NEEDED if not util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(lacking)}; name another with PYTHON=")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"there is no CUDA device here for torch {torch.__version__}; try `make test`")
    passed = check({name: PARTS[name] for name in given.parts or PARTS}, given.report, machine())
    print(given.report.read_text())
    sys.exit(not passed)


if __name__ == "__main__":
    main()
