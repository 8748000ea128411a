"""Real processes for tests."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
_PRELUDE = """
import atexit, gc, sys, numpy as np, embertier as et
from tests.expected import *
atexit.register(gc.freeze)
"""


def start(script, *arguments, **variables):
    """Run Python code that has `et`, `np` and `tests.expected` at hand."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=os.environ | variables,
    )


def run(script, *arguments, **variables):
    with start(script, *arguments, **variables) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def command(*arguments, **variables):
    line = [sys.executable, "-m", "embertier", *map(str, arguments)]
    return subprocess.run(
        line, capture_output=True, text=True, check=False, env=os.environ | variables
    )


def json_of(*arguments):
    result = command(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
