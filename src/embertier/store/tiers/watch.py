"""How something that is derived from a column learns which rows have changed."""

from array import array

import numpy as np

from embertier.kernels.layout import Array

_MAX_KEYS = 1 << 20


class Watch:
    """The changes since `version` was in view. It is marked while `reading` is exclusive."""

    def __init__(self, version: int) -> None:
        self.restart(version)

    def restart(self, version: int) -> None:
        self.version = version
        self.quiet = True
        self.see_feed = False  # the keys are not all here; the feed after `version` has the rest
        self.lacks_deletions = False  # even in the feed, so the keys that are left must be listed
        self.lost = False  # writes were undone, or the column is gone
        self._keys = array("q")

    @property
    def keys(self) -> Array:
        """Those written in this process, perhaps more than once."""
        return np.frombuffer(self._keys, np.int64).copy()

    def note(self, keys: Array) -> None:
        self.quiet = False
        if len(self._keys) + len(keys) > _MAX_KEYS:
            self.see_feed = True
        elif not self.see_feed:
            self._keys.frombytes(keys.tobytes())

    def moved(self, onward: bool) -> None:
        """The store now shows another version."""
        self.quiet, self.see_feed = False, True
        self.lost |= not onward
