"""A plan file: the settings that `embertier plan` chose. What a caller gives comes before them."""

import importlib.util
import json
import logging
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from embertier.errors import BadValueError

FORMAT = 1
TRACE_BATCH = 4096  # keys, that `plan` and `replay` both take at a time
_FREE_SHARE = 0.9  # of a GPU's free memory, the most that a plan gets

_log = logging.getLogger("embertier")


@dataclass(frozen=True)
class Plan:
    """Budgets are each rank's. `dtype` and `sharding` are by table."""

    placement: dict[str, Any] = field(default_factory=dict)
    ram: Any = None
    gpu: Any = None
    dim: int | None = None
    dtype: dict[str, str] = field(default_factory=dict)
    sharding: dict[str, str] = field(default_factory=dict)
    ranks: int = 1
    servers: int = 0

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            given = json.loads(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            raise BadValueError(f"cannot read the plan file {path}: {error}") from None
        if not isinstance(given, dict) or given.get("format") != FORMAT or "placement" not in given:
            raise BadValueError(
                f'{path} is no plan that this version reads; expected {{"format": {FORMAT}, '
                '"placement": {"item": "ram"}}, as `plan --out` writes'
            )
        kinds = {f.name: dict if f.default_factory is dict else f.type for f in fields(cls)}
        for name, kind in kinds.items():
            if name in given and kind is not Any and not isinstance(given[name], kind):  # type: ignore[arg-type]
                raise BadValueError(f"in {path}, {name} cannot be {given[name]!r:.60}")
        return cls(**{name: given[name] for name in kinds if name in given})


def usable_gpu(planned_bytes: int, device: Any) -> int:
    """A plan may be for another machine. It still runs, since no answer depends on a tier."""
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            device = int(os.environ.get("LOCAL_RANK", 0)) if device is None else device
            return min(planned_bytes, int(_FREE_SHARE * torch.cuda.mem_get_info(device)[0]))
    _log.warning("the plan uses a GPU, and there is none here; it runs without")
    return 0
