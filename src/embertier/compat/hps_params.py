"""The classes with which HPS's Python interface builds a config. Each holds its JSON fields."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from embertier.errors import BadValueError

DatabaseType_t = StrEnum(
    "DatabaseType_t",
    "disabled hash_map parallel_hash_map multi_process_hash_map redis_cluster rocks_db",
)
DatabaseOverflowPolicy_t = StrEnum(
    "DatabaseOverflowPolicy_t", "evict_random evict_least_used evict_oldest"
)
UpdateSourceType_t = StrEnum("UpdateSourceType_t", "null kafka_message_queue")
EmbeddingCacheType_t = StrEnum("EmbeddingCacheType_t", "Dynamic Static UVM")


class VolatileDatabaseParams:
    """The block `volatile_db`. The other arguments are its keys."""

    def __init__(self, type: str = "parallel_hash_map", **fields: Any) -> None:  # noqa: A002
        self._fields = {"type": type, **fields}


class PersistentDatabaseParams:
    """The block `persistent_db`. The other arguments are its keys."""

    def __init__(self, backend: str = "disabled", **fields: Any) -> None:
        self._fields = {"type": backend, **fields}


class UpdateSourceParams:
    """The block `update_source`. The other arguments are its keys."""

    def __init__(self, type: str = "null", **fields: Any) -> None:  # noqa: A002
        self._fields = {"type": type, **fields}


class InferenceParams:
    """One of the `models`, under the names that HPS gives its keys in Python."""

    def __init__(self, model_name: str, *, i64_input_key: bool, **fields: Any) -> None:
        in_json = {
            "sparse_model_files": "sparse_files",
            "use_gpu_embedding_cache": "gpucache",
            "cache_size_percentage": "gpucacheper",
            "deployed_devices": "deployed_device_list",
        }
        self._name, self._has_long_keys = model_name, i64_input_key
        self._fields = {in_json.get(name, name): value for name, value in fields.items()}


class ParameterServerConfig:
    """A whole config, which `HPS` takes in place of a file. The mappings go by model."""

    def __init__(
        self,
        emb_table_name: Mapping[str, Sequence[str]],
        embedding_vec_size: Mapping[str, Sequence[int]],
        max_feature_num_per_sample_per_emb_table: Mapping[str, Sequence[int]],
        inference_params_array: Sequence[InferenceParams],
        volatile_db: VolatileDatabaseParams | None = None,
        persistent_db: PersistentDatabaseParams | None = None,
        update_source: UpdateSourceParams | None = None,
    ) -> None:
        models = []
        for model in inference_params_array:
            if model._name not in emb_table_name or model._name not in embedding_vec_size:
                raise BadValueError(f"emb_table_name and embedding_vec_size need {model._name!r}")
            names, dims = emb_table_name[model._name], embedding_vec_size[model._name]
            tables = {"embedding_table_names": [*names], "embedding_vecsize_per_table": [*dims]}
            models.append({"model": model._name, **model._fields, **tables})
        if len(long_keys := {model._has_long_keys for model in inference_params_array}) > 1:
            raise BadValueError("all models of a config must have the same i64_input_key")
        self._fields = {
            "supportlonglong": any(long_keys),
            "models": models,
            "volatile_db": (volatile_db or VolatileDatabaseParams())._fields,
            "persistent_db": (persistent_db or PersistentDatabaseParams())._fields,
            "update_source": (update_source or UpdateSourceParams())._fields,
        }
