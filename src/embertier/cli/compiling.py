"""Compiling the kernels ahead of their use, and saying so when a command has to."""

import time

from embertier.cli import output
from embertier.cli.options import Json
from embertier.errors import StorageError
from embertier.kernels.cpu import jit


def warm_up(as_json: Json = False) -> None:
    """Compile all kernels for this CPU now, as in an image's build, so that no later use waits."""
    began, kernels, folders = time.monotonic(), jit.all_kernels(), set()
    with output.progress("warm-up", "kernels") as advance:
        for done, kernel in enumerate(kernels, 1):
            if not (folder := jit.load(kernel)):
                raise StorageError("warm-up is of no use while the kernels cannot be saved")
            folders.add(str(folder))
            advance(done, len(kernels))
    seconds = round(time.monotonic() - began, 1)
    result = {"kernels": len(kernels), "seconds": seconds, "folders": sorted(folders)}
    output.show(as_json, result, f"The kernels are in {' and '.join(sorted(folders))}.")


def announce() -> None:
    """Have a line shown if this process begins to compile."""
    line = "Compiling kernels for this CPU, which `embertier warm-up` does ahead of their use."
    jit.when_compiling(lambda: output.note(line))
