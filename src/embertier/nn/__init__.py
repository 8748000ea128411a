"""PyTorch modules whose rows live in a store."""

from embertier.errors import missing_extra

try:
    import safetensors.torch  # noqa: F401
except ImportError as error:
    raise missing_extra("a model", "torch", error) from None

from embertier.nn.checkpoint import load, refresh, save
from embertier.nn.collection import EmbeddingBagCollection
from embertier.nn.converting import convert
from embertier.nn.layers import Embedding, EmbeddingBag
from embertier.nn.plain import to_torch
from embertier.nn.retriever import Retriever
from embertier.nn.sequences import EmbeddingCollection
from embertier.nn.softmax import SampledSoftmax
from embertier.nn.staging import lookahead

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Retriever",
    "SampledSoftmax",
    "convert",
    "load",
    "lookahead",
    "refresh",
    "save",
    "to_torch",
]
