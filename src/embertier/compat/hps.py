"""The Python interface of NVIDIA's Hierarchical Parameter Server. Lookups are exact."""

from typing import TYPE_CHECKING, Any

from embertier.compat.hps_models import HPS
from embertier.compat.hps_params import (
    DatabaseOverflowPolicy_t,
    DatabaseType_t,
    EmbeddingCacheType_t,
    InferenceParams,
    ParameterServerConfig,
    PersistentDatabaseParams,
    UpdateSourceParams,
    UpdateSourceType_t,
    VolatileDatabaseParams,
)

if TYPE_CHECKING:
    from embertier.compat.hps_layer import LookupLayer

__all__ = [
    "HPS",
    "DatabaseOverflowPolicy_t",
    "DatabaseType_t",
    "EmbeddingCacheType_t",
    "InferenceParams",
    "LookupLayer",
    "ParameterServerConfig",
    "PersistentDatabaseParams",
    "UpdateSourceParams",
    "UpdateSourceType_t",
    "VolatileDatabaseParams",
]


def __getattr__(name: str) -> Any:
    if name != "LookupLayer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from embertier.compat.hps_layer import LookupLayer  # only this needs torch

    return LookupLayer
