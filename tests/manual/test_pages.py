"""Every example in the manual runs: a page's in order, from an empty folder, on loopback servers.

Each block of Python starts with no names.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks import services
from benchmarks.launching import on_ranks
from embertier import plan
from embertier.cli.examples import EXAMPLES
from embertier.cli.main import app
from tests import fake_device
from tests.distributed.test_commands import result_of, serving
from tests.processes import ROOT

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
_NUMBER = re.compile(r"-?\d(?:[\d,]*\d)?(?:\.\d+)?")
_ALL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PAGES = [page for page in _ALL if _BLOCK.search(page.read_text())]
# These install, run the tests, or need other hosts. Triton's model.py has a test of its own.
_NOT_RUN = "pip install", "make ", "docker ", "kubectl ", "GLOO_SOCKET_IFNAME=eth0", "# model.py"


def _on_a_rank(_rank, _size, code, folder):
    os.chdir(folder)
    exec(code, {})


class Reader:
    def __init__(self, held, request):
        self._held, self._fixture = held, request.getfixturevalue
        self._changes = {"host:": "", "sweep --": "sweep --seconds 0 --hash-size 1000 --"}
        self._changes['"8GiB", device="cuda:0"'] = '"8MiB", device="cuda:0"'

    def _local(self, text):
        if "broker:9092" in text:
            self._changes["broker:9092"] = self._fixture("brokers")
        if "redis://cache:6379" in text:
            self._changes["redis://cache:6379"] = self._fixture("start_redis")().url
        if "s3://bucket/" in text:
            self._changes["s3://bucket/"] = self._fixture("url") + "/"
        for old, new in self._changes.items():
            text = text.replace(old, new)
        assert "127.0.0.1:8000" not in text
        return text

    def python(self, text):
        code = self._local(text).replace("while True:", "for _ in range(2):")
        if "distributed.open" in code:
            on_ranks(2, _on_a_rank, code, Path.cwd())
        elif code.startswith("# ranker.py"):
            Path("ranker.py").write_text(code)
            self._fixture("monkeypatch").syspath_prepend(Path.cwd())
        elif not code.startswith(_NOT_RUN):
            exec(code, {"__name__": "__main__"})

    def toml(self, text):
        Path("given.toml").write_text(text)
        pair = ("criteo-kaggle", "given.toml") if "[host]" in text else ("given.toml", "h100")
        assert plan.place(pair[0], machine=pair[1])["step_seconds"]

    def sh(self, text):
        for line in re.split(r"\n(?! )", text.replace("\\\n", "").strip()):
            if line and not line.startswith(_NOT_RUN):
                self._command(*shlex.split(self._local(line.split("  # ")[0])))

    def _command(self, program, *arguments):
        if program == "torchrun":  # whose ranks run elsewhere
            size, rest = int(arguments[1]), arguments[4:]
            rest = [Path(word).resolve() if re.search(r"\.|ctr", word) else word for word in rest]
            if rest[0] == "serve":
                self._held.enter_context(serving(size, *rest[1:]))
            else:
                result_of(size, *rest)
        elif program != "embertier":
            output = subprocess.run([program, *arguments], check=True, capture_output=True).stdout
            assert b"error" not in output
        elif arguments[0] == "serve":
            server = self._held.enter_context(services.server(*arguments[1:]))
            self._held.callback(lambda: (server.terminate(), server.wait()))
            self._changes["127.0.0.1:8000"] = server.http
        else:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert not result.exit_code, result.output

    def text(self, _):
        """It is what a command printed."""

    def stop_servers(self):
        self._held.close()


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as held:
        reader = Reader(held, request)
        if page.stem == "gpu" and fake_device.IS_NEEDED:
            request.addfinalizer((device := ExitStack()).close)
            device.enter_context(fake_device.installed())
        for language, text in _BLOCK.findall(page.read_text()):
            print(text, file=sys.stderr)
            getattr(reader, language)(text)
            if page.stem != "serving":
                reader.stop_servers()


def _numbers_apart(text):
    return _NUMBER.sub("0", text).split(), [
        float(n.replace(",", "")) for n in _NUMBER.findall(text)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda p: p.stem)
def test_a_tutorial_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    (language, program), (_, shown) = _BLOCK.findall(page.read_text())
    monkeypatch.chdir(tmp_path)
    if language == "python":
        exec(program, {"__name__": "__main__"})
        printed = capsys.readouterr().out
    else:
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        program = "trap 'kill $(jobs -p) 2>&- || :' EXIT\n" + program
        line = "bash", "-ec", program.replace("8000", str(services.free_port()))
        printed = subprocess.run(
            line, check=True, text=True, stdout=subprocess.PIPE, timeout=300
        ).stdout
    (words, numbers), wanted = _numbers_apart(printed), _numbers_apart(shown)
    assert words == wanted[0]
    if language == "python":  # which items a trained recommender ranks first differs between CPUs
        assert numbers == pytest.approx(wanted[1], rel=0.05 * (page.stem != "migrating"))


@pytest.mark.slow
def test_each_commands_help_has_an_example_that_runs(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as held:
        reader = Reader(held, request)
        for name, example in EXAMPLES.items():
            shown = CliRunner().invoke(app, [*name.split(), "--help"], env={"COLUMNS": "200"})
            assert f"embertier {example}" in shown.output
            if name not in ("demo", "warm-up"):  # which are slow, and have tests of their own
                reader.sh(f"embertier {example}")
                reader.stop_servers()


def test_the_page_of_errors_quotes_real_messages():
    texts = (re.sub(r'"\s+f?"', "", file.read_text()) for file in ROOT.glob("src/**/*.py"))
    source, page = "".join(texts), (ROOT / "docs/errors.md").read_text().partition("## Classes")[0]
    cells = re.findall(r"^\| (?!The message|---|No space)(.*?) \|", page, re.M)
    words = [part.strip(" ,") for cell in cells for part in re.split("…|403", cell)]
    assert len(words) > 30
    assert not [part for part in words if part not in source]
