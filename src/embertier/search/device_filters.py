"""Filters as bitmaps on the device, from its copies of the columns that they name."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from embertier.kernels.gpu import search as kernels
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import LANES, Array
from embertier.search import comparisons, syntax
from embertier.search.cells import FLOAT, STRING, Cells
from embertier.search.device_copy import DeviceCells, signed
from embertier.search.filters import Evaluation
from embertier.search.masks import Masks
from embertier.search.values import Bound, Group


def _spans(cells: Cells, sign: str, group: Group) -> tuple[Array, Array]:
    """The least and the most of each stretch of values that pass, in rising order."""
    kind = cells.values.dtype
    if cells.kind == STRING:
        edges = np.diff(comparisons.passing_words(cells, sign, group), prepend=False, append=False)
        lows, ends = np.flatnonzero(edges).reshape(-1, 2).T
        return lows, ends - 1
    if sign == "=":
        lows, highs = map(np.sort, comparisons.equal_spans(cells, group))
        return lows, highs
    bound = next(comparisons.spans(cells, group))[sign in ("<=", ">")]
    if cells.kind == FLOAT:
        least, most, kind = -math.inf, math.inf, np.dtype(np.float64)
        nearest = math.nextafter(bound, least if sign == "<" else most)
        nearest = math.nan if nearest == bound else nearest  # nothing lies beyond infinity
    else:
        least, most = int(np.iinfo(kind).min), int(np.iinfo(kind).max)
        nearest = bound + (-1 if sign == "<" else 1)
    end = bound if "=" in sign else nearest
    low, high = (least, min(end, most)) if "<" in sign else (max(end, least), most)
    lows, highs = np.array([[low, high]] if low <= high else [], kind).reshape(-1, 2).T
    return lows, highs


class _OnDevice(Evaluation):
    """A column with no copy, and a comparison of two columns, are swept on the host."""

    def __init__(
        self, bound: Bound, masks: Masks, copies: Mapping[Cells, DeviceCells], alive: Any
    ) -> None:
        super().__init__(bound, masks.spelled, LANES * len(alive))
        self._copies, self._alive = copies, alive

    def _sent(self, bits: Array) -> Any:
        return send(self._alive.device, bits)[0]

    def _all(self, truth: bool) -> Any:
        return torch.full_like(self._alive, -truth)

    def _known(self, cells: Cells) -> Any:
        copy = self._copies.get(cells)
        return copy.known[: len(self._alive)] if copy else self._sent(super()._known(cells))

    def _passing(self, cells: Cells, sign: str, group: Group) -> Any:
        if not (copy := self._copies.get(cells)):
            return self._sent(super()._passing(cells, sign, group))
        wide = np.float64 if cells.kind == FLOAT else np.int64
        lows, highs = (signed(ends).astype(wide) for ends in _spans(cells, sign, group))
        bits = self._all(False)
        if len(lows):
            values = copy.values if cells.lists else copy.values[: self._size]
            least, most = send(bits.device, lows, highs)
            kernels.sweep(values, copy.owners, least, most, bits)
        return bits

    def _compared(self, left: Cells, sign: str, right: Cells) -> Any:
        return self._sent(super()._compared(left, sign, right))


def evaluate(
    bound: Bound | None, masks: Masks, copies: Mapping[Cells, DeviceCells], alive: Any
) -> Any:
    """The positions that are alive and pass."""
    if not bound:
        return alive
    return (
        _OnDevice(bound, masks, copies, alive).truth(syntax.parse(bound.text).root, False) & alive
    )
