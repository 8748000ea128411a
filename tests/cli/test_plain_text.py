"""Users' text stays text on a terminal, and a URL is never taken for a path."""

import numpy as np
import pytest
from typer.testing import CliRunner

import embertier as et
from embertier.cli import output
from embertier.cli.main import app
from tests.expected import fill
from tests.processes import command

ESCAPED = r"\x1b[2J\x9b\u202e\r"
CODES = ESCAPED.encode().decode("unicode_escape")


def test_results_and_notes_show_control_codes(capsys):
    output.show(False, {}, f"é\t{CODES}", *output.grid(["id", "n"], [[f"a\n{CODES}", "1"]]))
    output.note(CODES)
    printed = capsys.readouterr()
    header = "id".ljust(len(ESCAPED) + 3)
    assert printed.out == f"é\t{ESCAPED}\n{header}  n\na\\n{ESCAPED}  1\n"
    assert printed.err == ESCAPED + "\n"


def test_an_error_shows_control_codes(path):
    assert ESCAPED in command("info", path / CODES).stderr


@pytest.mark.parametrize(
    "line",
    [
        "snapshot store hdfs://host/x",
        "import gs://bucket/x t a.npy",
        "export store t s3://bucket/x.npy",
        "train dlrm a.csv hdfs://host/b.csv --store new",
        "plan a.npy --dim 4 --report https://host/a.html",
        "serve --hps-config a.json --store-dir s3://bucket",
    ],
)
def test_a_url_is_refused_wherever_a_path_goes(path, monkeypatch, line):
    monkeypatch.chdir(path.parent)
    np.save("a.npy", np.ones((1, 8)))
    with et.open(path) as store:
        fill(store, "t", [1])
    with pytest.raises(et.Error, match="is a URL"):
        CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert sorted(entry.name for entry in path.parent.iterdir()) == ["a.npy", "store"]
