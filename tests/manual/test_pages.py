"""Every example in the manual runs, a page's in order and in one folder, on loopback servers."""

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
from embertier.cli.main import app
from tests import fake_device
from tests.distributed.test_commands import result_of, serving
from tests.manual import given
from tests.processes import ROOT

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
PAGES = [
    page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```" in page.read_text()
]
STORES = {
    "compression": {"ctr": given.write_click_model, "model": given.write_tables},
    "deployment": {"model": given.write_click_model},
    "kafka": {"model": given.write_click_model},
    **{name: {"model": given.write_tables} for name in ("object-storage", "serving", "store")},
}
# These install, run the tests, or need other hosts. Triton's model.py has a test of its own.
_NOT_RUN = "pip install", "make ", "docker ", "kubectl ", "GLOO_SOCKET_IFNAME=eth0", "# model.py"


def _on_a_rank(_rank, _size, code, folder):
    os.chdir(folder)
    exec(code, given.Names())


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
            exec(code, names := given.Names())
            names.end()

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

    def stop_servers(self):
        self._held.close()


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    given.write_files()
    for name, write in STORES.get(page.stem, {}).items():
        write(name)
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
