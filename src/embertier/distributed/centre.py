"""What servers keep for asynchronous trainers: the centre of their dense weights, and a counter."""

import threading

import numpy as np

from embertier.distributed.calls import Handlers, for_each
from embertier.kernels.layout import Array


class Centre:
    def __init__(self) -> None:
        self._weights: dict[int, Array] = {}
        self._taken: dict[str, int] = {}
        self._lock = threading.Lock()

    def handlers(self) -> Handlers:
        return {"pull": for_each(self._pull), "take": for_each(self._take)}

    def _pull(self, number: int, share: float, weights: Array) -> Array:
        with self._lock:
            centre = self._weights.setdefault(number, weights.copy())
            centre += (move := np.float32(share) * (weights - centre))
            return move if share else centre.copy()

    def _take(self, name: str, least: int, most: int) -> int:
        with self._lock:
            number = max(self._taken.get(name, 0), least)
            self._taken = {name: min(number + 1, most)}
        return number
