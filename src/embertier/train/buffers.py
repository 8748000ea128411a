"""Large arrays that come back for the next step, so that it need not fault their pages in."""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from embertier.kernels.layout import Array
from embertier.store.system.memory import buffer

_LEAST_VALUES = 1 << 16


class Recycled:
    """One array for one purpose. It is lent again only when nothing refers to it any more."""

    def __init__(self) -> None:
        self._free: deque[Array] = deque(maxlen=1)

    def __reduce__(self) -> tuple[type["Recycled"], tuple[()]]:
        """A copy of a module that has one does not take the array along."""
        return Recycled, ()

    def __call__(self, *shape: int) -> Array:
        size, whole = math.prod(shape), None
        if size < _LEAST_VALUES:
            return np.empty(shape, np.float32)
        with suppress(IndexError):
            whole = self._free.pop()
        if whole is None or not size <= len(whole) <= 2 * size:
            whole = buffer(size + size // 8)
        # Views of an array name the owner of its memory as their base. This one will be that.
        lent = np.frombuffer(whole.data, np.float32, size)
        weakref.finalize(lent, self._free.append, whole).atexit = False
        return lent.reshape(shape)
