"""Rows as int8 codes or signs in one buffer, which is also their file; see docs/format.md."""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from embertier.kernels.cpu import bitmaps, codes, scan
from embertier.kernels.cpu.lanes import ROW_ALIGN
from embertier.kernels.layout import LANES, Array

MAX_ROWS = 1 << 29  # twice as many positions still fit an int32
_HEADER = struct.Struct("<8sIIQQ32x")
_MAGIC, _FORMATS = b"EMBTRIDX", {8: 1, 1: 2}  # by bits
_ROTATED = 256  # values at once


def blocks_for(rows: Any) -> Any:
    return -(-rows // LANES)


class Coded(NamedTuple):
    """Rows one after the other. A row is about its scale times its int8 codes."""

    codes: Array
    scales: Array
    norms: Array

    @classmethod
    def of(cls, rows: Array, unit: bool) -> "Coded":
        size, width = len(rows), -(-rows.shape[1] // 4) * 4
        coded = cls(np.empty((size, width), np.int8), *np.empty((2, size), np.float32))
        codes.quantise(rows, unit, *coded)
        return coded


class Shape(NamedTuple):
    dim: int
    lists: int
    blocks: int
    bits: int = 8

    def arrays(self) -> dict[str, tuple[Any, tuple[int, ...]]]:
        block = -(-self.dim // 4), LANES, 4
        size, guide = self.blocks * LANES, blocks_for(self.lists) + scan.PROBES // LANES
        arrays: dict[str, tuple[Any, tuple[int, ...]]] = {
            "codes": (np.uint8, (self.blocks, *block)),
            "scales": (np.float32, (size,)),
            "keys": (np.int64, (size,)),
            "norms": (np.float32, (self.blocks, 2)),  # the highest and the lowest
            "filled": (np.int64, (self.blocks,)),  # a bit for each position that has a row
            "cells": (np.uint32, (2 * size,)),  # a hash map from keys to positions
            "starts": (np.int64, (self.lists + 1,)),  # each list's first block
            "guide": (np.uint8, (guide, *block)),  # the lists' centres, then the probes
            "guide_scales": (np.float32, (guide * LANES,)),
            # Each list's spread around its centre, its highest norm and its lowest.
            "spans": (np.float32, (3, blocks_for(self.lists) * LANES)),
        }
        if self.bits == 8:
            return arrays
        width, cold = -(-self.dim // 8) * 8, {name: arrays.pop(name) for name in ("keys", "cells")}
        arrays["codes"] = np.uint8, (self.blocks, width // 8, LANES)
        arrays["ratios"] = np.float32, (size,)
        arrays["rotation"] = np.float32, (width, min(width, _ROTATED))
        return arrays | cold

    def offsets(self) -> list[int]:
        """Of each array, on a cache line, and of the end."""
        sizes = [np.dtype(kind).itemsize * math.prod(dims) for kind, dims in self.arrays().values()]
        return list(np.cumsum([_HEADER.size, *(-(-size // 64) * 64 for size in sizes)]).tolist())

    @property
    def size_bytes(self) -> int:
        return self.offsets()[-1]

    @property
    def hot_bytes(self) -> int:
        """Of the buffer's start, which is worth holding in RAM. Signs leave their keys out."""
        return self.offsets()[-1 if self.bits == 8 else -3]


class Part:
    codes: Array
    scales: Array
    keys: Array
    norms: Array
    filled: Array
    cells: Array
    starts: Array
    guide: Array
    guide_scales: Array
    spans: Array
    ratios: Array
    rotation: Array

    def __init__(self, buffer: Array, shape: Shape | None = None, hot: Array | None = None) -> None:
        """With a `shape`, this makes an empty part in a uint8 buffer of zeros.

        `hot` is a copy of the buffer's start, which is read in its place.
        """
        if shape:
            _HEADER.pack_into(buffer.data, 0, _MAGIC, _FORMATS[shape.bits], *shape[:3])
        _, version, dim, lists, blocks = _HEADER.unpack_from(buffer.data)
        self.shape = Shape(dim, lists, blocks, 1 if version == _FORMATS[1] else 8)
        self.buffer, self.hot = buffer, hot
        self.size: int = blocks * LANES  # positions
        arrays, addresses = self.shape.arrays().items(), dict.fromkeys(codes.ARRAYS, 0)
        for (name, (kind, dims)), start in zip(arrays, self.shape.offsets(), strict=False):
            holder = hot if hot is not None and start < len(hot) else buffer
            setattr(self, name, array := np.ndarray(dims, kind, holder, start))
            addresses[name] = array.ctypes.data
        fields = *(addresses[name] for name in codes.ARRAYS), 0, 0, -(-dim // 4), lists, self.size
        self._record = np.array([fields], codes.PART)
        self.address: int = self._record.ctypes.data
        self.by_row: Array | None = None

    def copy_by_row(self, allocate: Callable[[int], Array | None]) -> None:
        """Keep each row's codes together too, if there is room, to score few rows quickly."""
        width = -(-self.shape.dim // ROW_ALIGN) * ROW_ALIGN
        is_wanted = self.shape.bits == 8 and self.by_row is None
        if is_wanted and (rows := allocate(self.size * width)) is not None:
            codes.copy_by_row(self.codes, rows.reshape(-1, width))
            self.by_row, self._record["by_row"] = rows, rows.ctypes.data

    def locate(self, keys: Array) -> Array:
        """Each key's position, or -1."""
        positions = np.empty_like(keys)
        codes.locate(self.address, keys, positions)
        return positions

    def extract_shape(self, rows: int) -> Shape:
        return self.shape._replace(blocks=blocks_for(rows) + self.shape.lists)

    def extract(self, bits: Array, rows: int) -> "Part":
        """A part to scan in place of this one, with only the `rows` positions of a bitmap."""
        shape = self.extract_shape(rows)
        extract = Part(np.empty(shape.size_bytes, np.uint8), shape)
        extract._record["origins"] = extract.keys.ctypes.data  # it needs no keys
        extract.starts[0] = 0
        extract.spans[:] = self.spans
        stage = np.zeros((self.codes.shape[1] + 2, bitmaps.STAGE_LANES), np.float32)
        bitmaps.extract(self.address, bits, extract.address, stage)
        return extract

    def put(self, positions: Array, coded: Coded, picks: Array) -> None:
        codes.place(coded.codes, picks, positions, self.codes)
        self.scales[positions] = coded.scales[picks]

    def enter(self, positions: Array, keys: Array) -> None:
        """Give free positions to keys that have none."""
        codes.enter(self.address, keys, positions)
        bitmaps.set_bits(self.filled, positions, True)
