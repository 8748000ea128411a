"""Where each process of a server leaves its news for the others."""

import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence

Times = dict[str, tuple[float, float]]  # when a snapshot was sent, and last seen to be the newest
_SILENCE_SECONDS = 10.0


class StatusFiles:
    """A nameless file for each process, which all of them have open.

    A post is a line of JSON with its time, and by model its troubles and its snapshot's times.
    Its metrics follow.
    """

    def __init__(self, files: Sequence[int], place: int) -> None:
        self._mine, self._last = files[place], files[-1]
        self._others = [file for file in files if file != self._mine]
        self._turn = threading.Lock()  # a file's lock is the whole process's

    def post(self, metrics: bytes, troubles: dict[str, str], times: Times) -> None:
        text = json.dumps([time.monotonic(), troubles, times]).encode() + b"\n" + metrics
        fcntl.lockf(self._mine, fcntl.LOCK_EX)
        try:
            os.ftruncate(self._mine, os.pwrite(self._mine, text, 0))
        finally:
            fcntl.lockf(self._mine, fcntl.LOCK_UN)

    def all_posted(self) -> bool:
        return all(os.fstat(file).st_size for file in self._others)

    def metrics_of_others(self) -> Iterator[bytes]:
        return (self._read(file).partition(b"\n")[2] for file in self._others)

    def news(self, models: Sequence[str]) -> tuple[dict[str, str], Times]:
        """Why no updates reach these models, or "". The process that applies them is the last."""
        if not (line := self._read(self._last).partition(b"\n")[0]):
            return dict.fromkeys(models, ""), {}
        posted_at, troubles, times = json.loads(line)
        if time.monotonic() - posted_at > _SILENCE_SECONDS:
            return dict.fromkeys(models, "the process that applies updates does not answer"), times
        return {name: troubles[name] for name in models}, times

    def _read(self, file: int) -> bytes:
        with self._turn:
            fcntl.lockf(file, fcntl.LOCK_SH)
            try:
                return os.pread(file, os.fstat(file).st_size, 0)
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN)
