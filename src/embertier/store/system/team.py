"""PyTorch's OpenMP threads, for kernels that run between two of its calls.

They spin for some milliseconds after each call, so threads of our own would have to fight them for
the cores.
"""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

from embertier.kernels.cpu import parallel
from embertier.kernels.layout import Array
from embertier.store.system.mounts import kernel_text

_FORKED = 0x40  # among Linux's flags of a process, until it runs a new program
_FLAGS = kernel_text(Path("/proc/self/stat")).rpartition(")")[2].split()[6:7]
# A forked child would wait for threads that it does not have.
_PROCESS = None if _FLAGS and int(_FLAGS[0]) & _FORKED else os.getpid()
_records: list[Array] = []


def torch_team(most_threads: int = sys.maxsize) -> int:
    """The first argument of a shared kernel, or 0 if there is no team to share it."""
    torch = sys.modules.get("torch")
    if not torch or (members := torch.get_num_threads()) < 2 or os.getpid() != _PROCESS:
        return 0
    # OpenMP makes new threads for a team of another size, so the pieces set the limit instead.
    return _team(parallel.PIECES_PER_THREAD * members if members <= most_threads else most_threads)


@cache
def _team(pieces: int) -> int:
    begin = getattr(ctypes.CDLL(sys.modules["torch._C"].__file__), "GOMP_parallel", None)
    if begin is None:
        return 0
    _records.append(record := np.zeros(parallel.FIELDS, np.int64))
    record[parallel.PIECES], record[parallel.MEMBER] = pieces, parallel.take_pieces()
    record[parallel.TEAM] = ctypes.cast(begin, ctypes.c_void_p).value or 0
    return int(record.ctypes.data)
