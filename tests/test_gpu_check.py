import sys

from benchmarks import gpu_check
from tests.processes import ROOT


def test_the_check_goes_on_after_a_failure_and_a_hang_and_writes_one_report(tmp_path):
    scripts = {
        "bad": "print('why'); raise SystemExit(3)",
        "stuck": "import time; time.sleep(60)",
        "good": "print('noise'); print('| a | 1.5 |')",
    }
    parts = {name: [sys.executable, "-c", script] for name, script in scripts.items()}
    report = tmp_path / "report.md"
    assert not gpu_check.check(parts, report, gpu_check.machine(), 1.5)
    text = report.read_text()
    assert all(part in text for part in ("bad | FAILED", "stuck | TIMED OUT", "good | passed"))
    assert all(part in text for part in ("```\nwhy\n```", "| a | 1.5 |", "triton 3."))
    assert "noise" not in text


def test_every_test_that_a_card_can_run_is_in_a_part():
    paths = [path for paths in gpu_check.TESTS.values() for path in paths]
    files = (file for file in ROOT.glob("tests/*/test_*.py") if "mark.gpu" in file.read_text())
    assert all(str(file.relative_to(ROOT)).startswith(tuple(paths)) for file in files)
