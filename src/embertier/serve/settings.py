"""All that a server is told. Its other processes get this through a pipe, as it has secrets."""

from dataclasses import dataclass, field
from typing import Any, Self

MAX_JSON_BYTES = 8 << 20  # parsed, it is up to 48 times as large
MAX_REPLY_BYTES, MAX_JSON_VALUES = 256 << 20, 1 << 20
MAX_CONNECTIONS = 10_000  # on each port
LEAST_PROGRESS_BYTES = 64 << 10  # of a message, in each span of the clients' timeout


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 32 << 20
    keys: int = 1 << 20
    k: int = 10_000
    queue: int = 1024
    memory_bytes: int = 1 << 30
    timeout_seconds: float = 15.0


@dataclass(repr=False)
class Model:
    name: str
    path: str
    options: dict[str, Any]  # of `open`, with the budgets of all processes together
    tables: list[str] | None = None  # in the order of NUMKEYS, or else all in order of creation
    hit_rate_threshold: float | None = None
    brokers: str | None = None
    source: dict[str, Any] = field(default_factory=dict)  # the options of its Subscriber
    ranks: dict[str, Any] | None = None  # under torchrun, more options of `distributed.open`
    warm_share: float = 0  # of each table, to be cached before it is ready
    module: str | None = None  # as "package:function"
    joins_requests: bool = True  # of that module
    url: str | None = None  # of the snapshots that `path` is a replica of
    url_tag: str | None = None
    url_trouble: str = ""  # as the start left it

    @property
    def is_updated(self) -> bool:
        return bool(self.url or self.brokers)


@dataclass(repr=False)
class Settings:
    models: list[Model]
    host: str
    port: int
    grpc_port: int
    workers: int
    limits: Limits
    token: str | None = None
    certificate: str | None = None
    key: str | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        models = [Model(**model) for model in fields.pop("models")]
        return cls(models, limits=Limits(**fields.pop("limits")), **fields)
