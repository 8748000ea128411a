"""The training step of yardstick.c, which is compiled for this CPU with `cc`."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.workload import BATCH, DIM
from embertier.store.system.memory import anonymous

_FLAGS = "-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC"


class _Table(ctypes.Structure):
    _fields_ = (("words", ctypes.c_int64 * 11),)


def _zeros(size, dtype):
    return np.frombuffer(anonymous(size * np.dtype(dtype).itemsize), dtype)


def _pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


class Yardstick:
    """Its index is at most half full, and all its memory is in huge pages."""

    def __init__(self, work, folder):
        source, library = Path(__file__).with_suffix(".c"), folder.absolute() / "yardstick.so"
        subprocess.run(["cc", *_FLAGS, source, "-o", library], check=True)
        self._library, size = ctypes.CDLL(str(library)), len(work.keys)
        cell_bits, seen_bits = (2 * size - 1).bit_length(), (2 * BATCH - 1).bit_length()
        self.rows = _zeros(size * DIM, "f4").reshape(size, DIM)
        self.rows[:], self.pooled = work.rows, _zeros(BATCH * DIM, "f4")
        kept = _zeros(1 << cell_bits, "V16"), self.rows, _zeros(size, "f4")
        scratch = _zeros(BATCH, "i8"), _zeros(1 << seen_bits, "i4")
        scratch += tuple(_zeros(4 * (BATCH + 1), "i4").reshape(4, -1))
        self._arrays = kept, scratch
        kept, scratch = ([array.ctypes.data for array in arrays] for arrays in self._arrays)
        self._table = _Table((*kept, cell_bits, *scratch, seen_bits))
        self._library.fill(self._table, _pointer(work.keys), size)

    def step(self, keys, length, gradient, rate):
        arrays = _pointer(self.pooled), _pointer(gradient), ctypes.c_float(rate)
        self._library.step(self._table, _pointer(keys), len(keys), length, *arrays)
