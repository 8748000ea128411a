"""The models of an HPS config, open for lookups and following their updates."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar, cast

import embertier
from embertier.api.store import Store
from embertier.api.table import Table
from embertier.compat import hps_stores
from embertier.compat.hps_config import config_of, read_config
from embertier.compat.hps_params import ParameterServerConfig
from embertier.errors import BadValueError, NotFoundError, missing_extra
from embertier.store.options import parse_budget, whole_number

F = TypeVar("F", bound=Callable[..., Any])


def _also_named(**ours: str) -> Callable[[F], F]:
    """Take arguments by the names that HPS gives them, too."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def renaming(*arguments: Any, **named: Any) -> Any:
            return method(*arguments, **{ours.get(name, name): named[name] for name in named})

        return cast(F, renaming)

    return decorate


class HPS(AbstractContextManager["HPS"]):
    """The models of a config, imported into `store_dir` unless they are there already.

    `ram` and `gpu` are budgets for all of them, in place of the config's. If that has a Kafka
    source, updates apply in the background, with librdkafka's settings in `kafka_config`.

        rows = HPS("hps.json").lookup(keys, "dlrm", 0)
    """

    @_also_named(hps_json_config_file="config_path", ps_config="config_path")
    def __init__(
        self,
        config_path: str | os.PathLike[str] | ParameterServerConfig,
        *,
        store_dir: str | os.PathLike[str] | None = None,
        ram: int | str | None = None,
        gpu: int | str | None = None,
        kafka_config: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(config_path, ParameterServerConfig):
            config = config_of(config_path._fields)
        else:
            config = read_config(Path(config_path))
        hps_stores.report_unused(config, skips_misses=False)
        ram_bytes = None if ram is None else parse_budget(ram, "ram")
        gpu_bytes = None if gpu is None else parse_budget(gpu, "gpu")
        caches = hps_stores.caches(config, ram_bytes, gpu_bytes)
        folder = hps_stores.store_dir_of(config, None if store_dir is None else Path(store_dir))
        self._stores: dict[str, Store] = {}
        self._tables: dict[str, list[Table]] = {}
        self._threads: list[threading.Thread] = []
        self._stop = threading.Event()
        weakref.finalize(self, self._stop.set)
        for model, options in zip(config.models, caches, strict=True):
            path = hps_stores.imported(model, folder, options["ram"])
            store = self._stores[model.name] = embertier.open(path, readonly=True, **options)
            self._tables[model.name] = [store[table.name] for table in model.tables]
            hps_stores.preload(store, hps_stores.warm_share(config, model))
            if config.brokers:
                from embertier.stream.feeding import Feeder

                source = {"hps": model.name, "hps_keys": config.key_type, "config": kafka_config}
                feeder = Feeder(path, config.brokers, source, readers=[store])
                self._threads.append(feeder.start(self._stop))

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the stores, and stop applying updates from Kafka."""
        self._stop.set()
        for thread in self._threads:
            thread.join()
        for store in self._stores.values():
            store.close()

    @_also_named(h_keys="keys")
    def lookup(self, keys: Any, model_name: str, table_id: int, device_id: int = 0) -> Any:
        """Float32 rows of shape `keys.shape + (dim,)`. `device_id` makes no difference."""
        return self._table(model_name, table_id).lookup(keys)

    def lookup_fromdlpack(
        self, keys: Any, out_tensor: Any, model_name: str, table_id: int, device_id: int = 0
    ) -> None:
        """`lookup` between DLPack capsules. The rows fill `out_tensor` from its start."""
        try:
            from torch.utils.dlpack import from_dlpack
        except ImportError as error:
            raise missing_extra("lookup_fromdlpack", "torch", error) from None
        table, given, out = self._table(model_name, table_id), *map(from_dlpack, (keys, out_tensor))
        if out.numel() < (size := given.numel() * table.dim) or not out.is_contiguous():
            raise BadValueError(f"out_tensor must be contiguous, with at least {size} values")
        table.lookup(given, out=out.view(-1)[:size].view(*given.shape, table.dim))

    def _table(self, model_name: str, table_id: int) -> Table:
        if model_name not in self._tables:
            raise NotFoundError(
                f"there is no model {model_name!r}; there are: {', '.join(self._tables)}"
            )
        tables = self._tables[model_name]
        return tables[whole_number(table_id, "table_id", 0, len(tables) - 1)]
