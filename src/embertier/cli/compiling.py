"""Compiling the kernels ahead of their use, and saying so when a command has to."""

import time

from embertier.cli import output
from embertier.cli.options import Json
from embertier.errors import StorageError
from embertier.kernels.cpu import jit, saving


def warm_up(as_json: Json = False) -> None:
    """Compile all kernels for this CPU now, as in an image's build, so that no later use waits."""
    began, folders = time.monotonic(), jit.load_kernels()
    if None in folders:
        raise StorageError(
            f"the kernels cannot be saved in {' or '.join(map(str, saving.FOLDERS))}; "
            "name a folder that can be written to in NUMBA_CACHE_DIR"
        )
    count, seconds, names = len(jit.KERNELS), time.monotonic() - began, sorted(map(str, folders))
    line = f"{count} kernels are ready after {seconds:.0f} s, in {' and '.join(names)}."
    output.show(as_json, {"kernels": count, "seconds": seconds, "folders": names}, line)


def announce(is_asked_for: bool) -> None:
    """Have a line shown if this process begins to compile."""
    line = "Compiling kernels for this CPU. They are saved for later runs"
    line += "." if is_asked_for else "; `embertier warm-up` compiles them all at once."
    jit.when_compiling(lambda: output.note(line))
