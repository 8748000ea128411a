"""What servers keep for asynchronous trainers: the centre of their dense weights, and a counter."""

import threading

import numpy as np

from embertier.distributed.calls import Handlers
from embertier.distributed.messages import Mail
from embertier.kernels.layout import Array


class Centre:
    def __init__(self) -> None:
        self._weights: dict[int, Array] = {}
        self._taken: dict[str, int] = {}
        self._lock = threading.Lock()

    def handlers(self) -> Handlers:
        return {"pull": self._pull, "take": self._take}

    def _pull(self, mail: Mail) -> Mail | None:
        if not (given := mail.messages[0]):
            return None
        number, share, weights = given
        with self._lock:
            centre = self._weights.setdefault(number, weights.copy())
            centre += (move := np.float32(share) * (weights - centre))
            return Mail([move if share else centre.copy()])

    def _take(self, mail: Mail) -> Mail | None:
        if not (given := mail.messages[0]):
            return None
        name, least, most = given
        with self._lock:
            number = max(self._taken.get(name, 0), least)
            self._taken = {name: min(number + 1, most)}
        return Mail([number])
