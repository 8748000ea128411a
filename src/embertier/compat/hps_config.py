"""The JSON config of NVIDIA's Hierarchical Parameter Server, as our settings."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from embertier.api.values import as_default, check_name
from embertier.errors import BadValueError

T = TypeVar("T")
# Every spelling that HPS takes. The first of each is the usual one.
_MAPS = tuple(
    prefix + name
    for prefix in ("", "parallel_", "multi_process_")
    for name in ("hash_map", "hashmap", "hash", "map")
)
_REDIS, _NONE = ("redis_cluster", "redis"), ("disabled", "disable", "none", "null")
_ROCKS, _KAFKA = ("rocks_db", "rocksdb", "rocks"), ("kafka_message_queue", "kafka_mq", "kafka")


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
    is_inexact: bool  # whether the config itself gives a threshold below 1


@dataclass
class Config:
    name: str  # for messages
    identity: bytes  # configs that share it may share their stores
    models: list[ModelConfig] = field(default_factory=list)
    key_type: str = "uint32"
    ram_rows: int | None = None  # for each table
    initial_share: float = 0.0  # of each table's rows, which RAM holds from the start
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


def _share(value: Any) -> float:
    if not (share := float(value)) >= 0:
        raise ValueError
    return min(share, 1.0)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _each(convert: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda given: list(map(convert, given if isinstance(given, list) else [given]))


class _Block:
    """An object of the config, which knows the keys that were not read."""

    def __init__(self, fields: Any, where: str, source: str) -> None:
        self._where, self._source = where, source
        if not isinstance(fields, dict):
            raise self.wrong("", "must be an object")
        self._left = dict(fields)

    def wrong(self, name: str, problem: str) -> BadValueError:
        key = (self._where + name).rstrip(".") or "it"
        return BadValueError(f"{self._source}: {key} {problem}")

    def take(self, name: str, convert: Callable[[Any], T], default: T | None) -> T:
        """With no default, the key must be there."""
        if name not in self._left:
            if default is None:
                raise self.wrong(name, "is missing")
            return default
        try:
            return convert(value := self._left.pop(name))
        except (ValueError, TypeError, KeyError):
            shown = "" if name == "password" else f": {json.dumps(value, default=str):.60}"
            raise self.wrong(name, f"has a value that makes no sense there{shown}") from None

    def kind(self, *choices: str) -> str:
        if (kind := self.take("type", lambda text: str(text).lower(), choices[0])) not in choices:
            raise self.wrong("type", f"is {kind!r}; expected one of {', '.join(choices)}")
        return kind

    def __contains__(self, name: str) -> bool:
        return name in self._left

    @property
    def unused(self) -> list[str]:
        return [self._where + name for name in self._left]


def _folder(name: str, beside: Path) -> Path:
    """HPS goes from the working directory. What is not there may be beside the config."""
    return (Path(name) if Path(name).exists() else beside / name).absolute()


def _model(block: _Block, beside: Path) -> ModelConfig:
    name, folders = block.take("model", _text, None), block.take("sparse_files", _each(_text), None)
    usual = [f"sparse_embedding{i}" for i in range(len(folders))]
    names = block.take("embedding_table_names", _each(_text), usual)
    dims: list[Any] = block.take("embedding_vecsize_per_table", _each(_whole), [])
    dims = dims or [None] * len(folders)
    defaults = block.take("default_value_for_each_table", _each(_default), [0.0])
    defaults += [0.0] * len(folders)
    if not folders or len(set(names)) != len(folders) or {len(names), len(dims)} != {len(folders)}:
        raise block.wrong("", "needs for each of its sparse_files a name of its own and a vecsize")
    check_name(name, "model")
    tables = []
    for table, folder, dim, default in zip(names, folders, dims, defaults, strict=False):
        check_name(table, "table")
        tables.append(TableConfig(table, _folder(folder, beside), dim, default))
    share = block.take("gpucacheper", float, 0.2) * block.take("gpucache", _flag, True)
    devices = block.take("deployed_device_list", _each(_whole), [0]) or [0]
    is_given = "hit_rate_threshold" in block
    threshold = block.take("hit_rate_threshold", float, 0.9)
    return ModelConfig(name, tables, share, devices[0], threshold, is_given and threshold < 1)


def _volatile(block: _Block, config: Config) -> None:
    if (kind := block.kind(*_MAPS, *_REDIS, *_NONE)) in _REDIS:
        hosts = re.split(r"[,;\s]+", block.take("address", _text, "127.0.0.1:7000").strip())
        user = quote(block.take("user_name", _text, ""), safe="")
        password = quote(block.take("password", _text, ""), safe="")
        tls, options = block.take("enable_tls", _flag, False), []
        in_url = {
            "tls_ca_certificate": "ssl_ca_certs",
            "tls_client_certificate": "ssl_certfile",
            "tls_client_key": "ssl_keyfile",
            "tls_server_name_identification": "ssl_server_name",
        }
        for name, option in in_url.items() if tls else ():
            if value := block.take(name, _text, ""):
                options.append(f"{option}={quote(value)}")
        login = f"{user}:{password}@" if password or user not in ("", "default") else ""
        url = f"redis{'s' * tls}://{login}{','.join(hosts)}?{'&'.join(options)}"
        config.remote = url.rstrip("?")
    elif kind in _MAPS:
        if margin := block.take("overflow_margin", _whole, 0):
            config.ram_rows = margin * block.take("num_partitions", _whole, 16)
        if block.take("initialize_after_startup", _flag, True):
            config.initial_share = block.take("initial_cache_rate", _share, 1.0)


def read_config(path: Path) -> Config:
    """This touches no other file, and connects to nothing."""
    try:
        fields = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise BadValueError(
            f"{path}, line {error.lineno}, column {error.colno}: no valid JSON ({error.msg})"
        ) from None
    except (OSError, UnicodeError, RecursionError) as error:
        raise BadValueError(f"cannot read {path}: {error}") from None
    return _filled(Config(str(path), os.fsencode(path.resolve())), fields, path.parent)


def config_of(fields: dict[str, Any]) -> Config:
    """One that a program has built."""
    config = _filled(Config("the ParameterServerConfig", b""), fields, Path())
    config.identity = repr([(model.name, model.tables) for model in config.models]).encode()
    return config


def _filled(config: Config, fields: Any, beside: Path) -> Config:
    top = _Block(fields, "", config.name)
    config.key_type = "int64" if top.take("supportlonglong", _flag, False) else "uint32"
    listed = enumerate(top.take("models", list, None))
    models = [_Block(model, f"models[{i}].", config.name) for i, model in listed]
    config.models = [_model(block, beside) for block in models]
    if not models or len({model.name for model in config.models}) < len(models):
        raise top.wrong("models", "must have at least one model, and no name twice")
    volatile, persistent, source = (
        _Block(top.take(name, lambda value: value, {}), f"{name}.", config.name)
        for name in ("volatile_db", "persistent_db", "update_source")
    )
    _volatile(volatile, config)
    has_folder = persistent.kind(*_NONE, *_ROCKS) in _ROCKS
    if has_folder and (folder := persistent.take("path", _text, "")):
        config.store_dir = Path(folder) / "embertier"  # beside RocksDB's own files
    if source.kind(*_NONE, *_KAFKA) in _KAFKA:
        config.brokers = source.take("brokers", _text, "127.0.0.1:9092").replace(";", ",")
    blocks = top, *models, volatile, persistent, source
    config.unused = [name for block in blocks for name in block.unused]
    return config
