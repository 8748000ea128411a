"""A machine's figures, and where each comes from. Sizes are bytes, and rates are by the second."""

import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from embertier.api.values import real_number
from embertier.errors import BadValueError
from embertier.plan import descriptions
from embertier.store.options import parse_size, whole_number

ASSUMED, MEASURED = "assumed", "measured"


@dataclass(frozen=True)
class Host:
    memory: int
    count: int = 1
    cores: int = 32
    memory_bandwidth: int = 200 * 10**9
    flops: float = 2e12  # in float32, on all cores
    efficiency: float = 0.6  # the share of the two above that work reaches
    call_seconds: float = 2.5e-6  # of a small NumPy call, which stands for Python's speed
    key_seconds: float = 7e-9  # to dedupe a key, which stands for a core's
    disk: int = 8 * 10**12
    disk_reads: float = 500_000  # of 4 KiB, at random
    disk_bandwidth: int = 2 * 10**9  # of writes
    network: int = 12_500_000_000  # one way


@dataclass(frozen=True)
class Gpu:
    memory: int
    count: int = 1  # in a host
    memory_bandwidth: int = 10**12
    flops: float = 2e13
    efficiency: float = 0.6
    link: int = 16 * 10**9  # to the host, one way
    peer_link: int = 16 * 10**9  # to the host's other GPUs, one way


@dataclass(frozen=True)
class Machine:
    name: str
    host: Host
    gpu: Gpu | None
    sources: dict[str, str]  # by a name such as "host.memory"

    @property
    def is_measured(self) -> bool:
        return self.sources.get("host.key_seconds") == MEASURED

    def described(self) -> dict[str, Any]:
        values = {
            f"{part}.{name}": value
            for part, device in (("host", self.host), ("gpu", self.gpu))
            for name, value in (asdict(device) if device else {}).items()
        }
        figures = {n: {"value": values[n], "source": self.sources.get(n, ASSUMED)} for n in values}
        return {"name": self.name, "measured": self.is_measured, "figures": figures}


def _figures(kind: Any, given: Any, sources: dict[str, str]) -> Any:
    part, types = kind.__name__.lower(), {field.name: field.type for field in fields(kind)}
    figures = descriptions.section(given, f"[{part}]", types, "memory")
    for name, value in figures.items():
        where = f"{part}.{name}"
        if isinstance(value, dict):
            value = descriptions.section(value, where, ("value", "source"), "value")
            value, sources[where] = value["value"], str(value.get("source", ASSUMED))
        if name in ("count", "cores"):
            figures[name] = whole_number(value, where, 1, 1 << 16)
        elif types[name] is int:
            if isinstance(value, str) and re.search(r"[KMGT]i?b", value):
                raise BadValueError(f"{where} is in bytes, as 12.5GB, and {value!r} may be bits")
            size = parse_size(value.removesuffix("/s") if isinstance(value, str) else value, where)
            figures[name] = whole_number(size, f"{where}, in bytes,", 1 << 20, 1 << 62)
        else:
            figures[name] = real_number(value, where, 1e-12, 1 if name == "efficiency" else 1e20)
    return kind(**figures)


def read(path: str | Path) -> Machine:
    given, sources = descriptions.read("machines", path), dict[str, str]()
    parts = descriptions.section(given, str(path), ("name", "host", "gpu"), "host")
    gpu = _figures(Gpu, parts["gpu"], sources) if "gpu" in parts else None
    return Machine(str(parts["name"]), _figures(Host, parts["host"], sources), gpu, sources)
