"""The JSON config of NVIDIA's Hierarchical Parameter Server, as our settings."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from embertier.api.values import as_default, check_name
from embertier.errors import BadValueError

T = TypeVar("T")
_MAPS = ("hash_map", "hashmap", "parallel_hash_map", "parallel_hashmap", "multi_process_hash_map")
_MAPS += ("multi_process_hashmap", "hash", "map")  # type: ignore[assignment]
_REDIS, _NONE = ("redis_cluster", "redis"), ("disabled", "disable", "none", "null")
_ROCKS, _KAFKA = ("rocks_db", "rocksdb"), ("kafka_message_queue", "kafka_mq", "kafka")


@dataclass
class TableConfig:
    name: str
    folder: Path
    dim: int | None
    default: float


@dataclass
class ModelConfig:
    name: str
    tables: list[TableConfig]
    gpu_share: float  # of the rows, or 0
    device: int
    hit_rate_threshold: float


@dataclass
class Config:
    path: Path
    models: list[ModelConfig] = field(default_factory=list)
    key_type: str = "uint32"
    ram_rows: int | None = None  # for each table
    remote: str | None = field(default=None, repr=False)
    store_dir: Path | None = None
    brokers: str | None = None
    unused: list[str] = field(default_factory=list)  # the keys that have no effect


def _flag(value: Any) -> bool:
    return {"true": True, "false": False, "1": True, "0": False}[str(value).strip().lower()]


def _whole(value: Any) -> int:
    if (number := int(str(value))) < 0:
        raise ValueError
    return number


def _default(value: Any) -> float:
    return as_default(float(value))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _each(convert: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda given: list(map(convert, given if isinstance(given, list) else [given]))


class _Block:
    """An object of the config, which knows the keys that were not read."""

    def __init__(self, fields: Any, where: str, path: Path) -> None:
        self._where, self._path = where, path
        if not isinstance(fields, dict):
            raise self.wrong("", "must be an object")
        self._left = dict(fields)

    def wrong(self, name: str, problem: str) -> BadValueError:
        return BadValueError(f"{self._path}: {(self._where + name).rstrip('.') or 'it'} {problem}")

    def take(self, name: str, convert: Callable[[Any], T], default: T | None) -> T:
        """With no default, the key must be there."""
        if name not in self._left:
            if default is None:
                raise self.wrong(name, "is missing")
            return default
        try:
            return convert(value := self._left.pop(name))
        except (ValueError, TypeError, KeyError):
            shown = "" if name == "password" else f": {json.dumps(value):.60}"
            raise self.wrong(name, f"has a value that makes no sense there{shown}") from None

    def kind(self, *choices: str) -> str:
        if (kind := self.take("type", lambda own: str(own).lower(), choices[0])) not in choices:
            raise self.wrong("type", f"is {kind!r}; expected one of {', '.join(choices)}")
        return kind

    @property
    def unused(self) -> list[str]:
        return [self._where + name for name in self._left]


def _folder(name: str, config: Path) -> Path:
    """HPS goes from the working directory. What is not there may be beside the config."""
    return (Path(name) if Path(name).exists() else config.parent / name).absolute()


def _model(block: _Block, path: Path) -> ModelConfig:
    name, folders = block.take("model", _text, None), block.take("sparse_files", _each(_text), None)
    usual = [f"sparse_embedding{i}" for i in range(len(folders))]
    names = block.take("embedding_table_names", _each(_text), usual)
    dims: list[Any] = block.take("embedding_vecsize_per_table", _each(_whole), []) or [None] * len(
        folders
    )
    defaults = block.take("default_value_for_each_table", _each(_default), [0.0])
    defaults += [0.0] * len(folders)
    if not folders or len(set(names)) != len(folders) or {len(names), len(dims)} != {len(folders)}:
        raise block.wrong("", "needs for each of its sparse_files a name of its own and a vecsize")
    for own, what in [(name, "model"), *((own, "table") for own in names)]:
        check_name(own, what)
    tables = list(map(TableConfig, names, (_folder(own, path) for own in folders), dims, defaults))
    share = block.take("gpucacheper", float, 0.2) * block.take("gpucache", _flag, True)
    devices = block.take("deployed_device_list", _each(_whole), [0]) or [0]
    return ModelConfig(
        name, tables, share, devices[0], block.take("hit_rate_threshold", float, 0.9)
    )


def _volatile(block: _Block, config: Config) -> None:
    if (kind := block.kind(*_MAPS, *_REDIS, *_NONE)) in _REDIS:
        hosts = re.split(r"[,;\s]+", block.take("address", _text, "127.0.0.1:7000").strip())
        user, password = (
            quote(block.take(n, _text, ""), safe="") for n in ("user_name", "password")
        )
        tls, options = block.take("enable_tls", _flag, False), []
        files = {
            "tls_ca_certificate": "ca_certs",
            "tls_client_certificate": "certfile",
            "tls_client_key": "keyfile",
        }
        for name, option in files.items() if tls else ():
            if file := block.take(name, _text, ""):
                options.append(f"ssl_{option}={quote(file)}")
        login = f"{user}:{password}@" if password else ""
        config.remote = f"redis{'s' * tls}://{login}{','.join(hosts)}?{'&'.join(options)}".rstrip(
            "?"
        )
    elif kind in _MAPS and (margin := block.take("overflow_margin", _whole, 0)):
        config.ram_rows = margin * block.take("num_partitions", _whole, 16)


def read_config(path: Path) -> Config:
    """This touches no other file, and connects to nothing."""
    try:
        top = _Block(json.loads(path.read_bytes()), "", path)
    except json.JSONDecodeError as error:
        raise BadValueError(
            f"{path}, line {error.lineno}, column {error.colno}: no valid JSON ({error.msg})"
        ) from None
    except (OSError, UnicodeError, RecursionError) as error:
        raise BadValueError(f"cannot read {path}: {error}") from None
    config = Config(
        path, key_type="int64" if top.take("supportlonglong", _flag, False) else "uint32"
    )
    models = [
        _Block(own, f"models[{i}].", path) for i, own in enumerate(top.take("models", list, None))
    ]
    config.models = [_model(block, path) for block in models]
    if not models or len({model.name for model in config.models}) < len(models):
        raise top.wrong("models", "must have at least one model, and no name twice")
    volatile, persistent, source = (
        _Block(top.take(name, lambda own: own, {}), f"{name}.", path)
        for name in ("volatile_db", "persistent_db", "update_source")
    )
    _volatile(volatile, config)
    if persistent.kind(*_NONE, *_ROCKS) in _ROCKS and (
        folder := persistent.take("path", _text, "")
    ):
        config.store_dir = Path(folder) / "embertier"  # beside RocksDB's own files
    if source.kind(*_NONE, *_KAFKA) in _KAFKA:
        config.brokers = source.take("brokers", _text, "127.0.0.1:9092").replace(";", ",")
    config.unused = [
        name for block in (top, *models, volatile, persistent, source) for name in block.unused
    ]
    return config
