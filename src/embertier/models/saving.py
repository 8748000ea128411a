"""When a run of training saves, and whether it may be taken up again."""

import time
from collections.abc import Mapping
from typing import Any

from embertier.errors import BadValueError

_SECONDS, _SHARE = 60.0, 0.05  # or less often, if saving would take more of the time


def next_save(began: float) -> float:
    """When a save is due, after one that began at that time and has just ended."""
    return began + max(_SECONDS, (time.monotonic() - began) / _SHARE)


def check_same_settings(given: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if value != (old := saved[name]):
            flag = "--" + name.replace("_", "-")
            raise BadValueError(f"the run has {flag} {old}, not {value}; to go on, leave it out")
