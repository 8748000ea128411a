"""A strict stand-in for a machine with two CUDA devices, on a torch that has no CUDA.

It refuses what a card would refuse or get wrong: tensors of different devices in one operation, a
launch on another device than the current one, memory that two streams use in no order, and
programs of a kernel that race or leave their buffers. It counts waits, launches and bytes. It shows
no speed.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch

from tests.fake_device import streams

IS_NEEDED = not torch.cuda.is_available()
# The interpreter's time goes by programs, so only the kernels' own tests use the real tiles.
_WIDE_TILES = {"keys": 2048, "gather": 65536, "pool": 4096, "update": 8192}


@contextmanager
def installed(wide_tiles=True):
    """Gives the machine, whose `counting()` says what a block did."""
    from embertier.kernels.gpu.launch import TILES
    from tests.fake_device import collectives, programs, tensors

    with ExitStack() as undo:

        def replace(owner, name, value):
            undo.enter_context(patch.object(owner, name, value, create=True))

        machine = streams.Machine()
        for part in (streams, tensors, programs, collectives):
            part.install(machine, replace)
        undo.enter_context(patch.dict(TILES, _WIDE_TILES if wide_tiles else {}))
        undo.enter_context(tensors.Checks(machine))
        yield machine
    assert not machine.faults, machine.faults


def _inside(work, *arguments):
    from tests.fake_device.collectives import DEFAULT

    with installed(), patch.dict(DEFAULT, backend="cpu:gloo,cuda:nccl"):
        return work(*arguments)


def on_gpus(size, work, *arguments):
    """`on_ranks` with NCCL. Each rank has a device: a real one, or else a fake one."""
    from benchmarks.launching import on_ranks

    if IS_NEEDED:
        return on_ranks(size, partial(_inside, work), *arguments)
    if torch.cuda.device_count() < size:
        import pytest

        pytest.skip(f"this needs {size} GPUs")
    return on_ranks(size, work, *arguments, backend="cpu:gloo,cuda:nccl")
