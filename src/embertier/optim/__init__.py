"""Optimizers for the rows of `embertier.nn` layers. Their state is stored with each row."""

from embertier.optim.combined import Combined
from embertier.optim.sparse import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Combined", "RowwiseAdagrad"]
