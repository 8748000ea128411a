"""One bit a value: the signs of what a row's direction has beyond its list's centre.

They are taken after a random rotation, and scaled so that a score's estimate is unbiased (RaBitQ;
Gao and Long, 2024). A row's product with a query is then about

    scale * (ratio * the centre's product + the signs' product with the rotated query),

and its error has a standard deviation of about 0.6 * scale * the query's length.
"""

from collections.abc import Callable

import numpy as np

from embertier.kernels.layout import LANES, Array
from embertier.search.memory import IndexMemory
from embertier.search.part import Part

SLACK = 3 * 0.6  # what a band of 1 allows for
_LEAST_REST = 0.01  # int8 blurs a direction by about as much
_STEP_VALUES, _MOST_CODE = 1 << 19, 31  # two entries of a table must add up within a byte
_NIBBLES = (np.arange(16) >> np.arange(4)[:, None] & 1).astype(np.float32)


def _rotated(rotation: Array, rows: Array) -> Array:
    """Wide rows are rotated in pieces, each by a square of its own."""
    (width, side), padded = rotation.shape, np.zeros((len(rows), len(rotation)), np.float32)
    padded[:, : rows.shape[1]] = rows
    for start in range(0, width, side):
        piece = padded[:, start : start + side]
        piece[:] = piece @ rotation[start : start + side, : piece.shape[1]]
    return padded


def _plain(blocks: Array) -> Array:
    """Float32 rows, from blocks of int8 codes."""
    rows = blocks.view(np.uint32)[..., 0].transpose(0, 2, 1).reshape(len(blocks) * LANES, -1)
    return (np.ascontiguousarray(rows).view(np.uint8) ^ 0x80).view(np.int8).astype(np.float32)


def of(source: Part, memory: IndexMemory, check: Callable[[], None]) -> Part:
    """A part with the same positions as one of int8 codes."""
    shape, random = source.shape._replace(bits=1), np.random.default_rng(0)
    part = Part(memory.scratch(shape.size_bytes), shape)
    for name in {*shape.arrays()} - {"codes", "scales", "ratios", "rotation"}:
        getattr(part, name)[:] = getattr(source, name)
    width, side = part.rotation.shape
    for square in np.split(part.rotation, range(side, width, side)):
        square[:, : len(square)] = np.linalg.qr(random.standard_normal((len(square),) * 2))[0]
    centres = _plain(source.guide) * source.guide_scales[:, None]
    for first in range(0, shape.blocks, step := max(_STEP_VALUES // (LANES * width), 1)):
        check()
        rows = _plain(source.codes[first : first + step])
        span, blocks = slice(LANES * first, LANES * first + len(rows)), len(rows) // LANES
        lists = np.searchsorted(source.starts, np.arange(blocks) + first, "right") - 1
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        rows /= np.maximum(lengths, 1)[:, None]
        rows.reshape(blocks, LANES, -1)[:] -= centres[lists, None]
        rests = _rotated(part.rotation, rows)
        factors = np.einsum("ij,ij->i", rests, rests) / np.maximum(np.abs(rests).sum(1), 1e-30)
        factors = np.maximum(factors, _LEAST_REST / (0.8 * width**0.5))
        part.scales[span], part.ratios[span] = source.scales[span] * lengths * factors, 1 / factors
        octets = np.packbits(rests > 0, axis=1, bitorder="little")
        part.codes[first : first + step] = octets.reshape(blocks, LANES, -1).transpose(0, 2, 1)
    return part


def prepare(part: Part, queries: Array, codes: Array, bands: Array | float) -> Array:
    """Give QUERY records their tables, of what each four signs add. The caller keeps those."""
    rotated = _rotated(part.rotation, codes)
    steps = np.maximum(np.abs(rotated).max(1, keepdims=True), 1e-30) / _MOST_CODE
    fours = np.rint(rotated / steps).reshape(len(codes), -1, 4)
    tables = fours.reshape(-1, 4) @ _NIBBLES + np.maximum(-fours, 0).sum(2).reshape(-1, 1)
    tables = tables.astype(np.uint8).reshape(len(codes), -1)
    queries["tables"] = tables.ctypes.data + tables.strides[0] * np.arange(len(codes))
    queries["sign_step"] = 2 * steps[:, 0]
    queries["sign_offset"] = -steps[:, 0] * np.abs(fours).sum((1, 2))
    queries["sign_slack"] = SLACK * bands * queries["length"]
    if not np.any(bands):  # an estimate may lie beyond what its row's norm allows
        queries["length"] *= 1024
    return np.asarray(tables)
