"""Slow, plain NumPy versions of the kernels. Tests hold the fast ones to these, bit for bit."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from embertier.kernels import layout
from embertier.kernels.layout import BFLOAT16, FLOAT16, FLOAT32, INT8, Array, row_bytes


def _bytes(values: Array) -> Array:
    return np.ascontiguousarray(values).view(np.uint8)


def encode(dtype: int, rows: Array) -> Array:
    """From float32 [n, dim] to uint8 [n, row_bytes]."""
    low, high = rows.min(axis=1, keepdims=True), rows.max(axis=1, keepdims=True)
    if dtype in (FLOAT32, FLOAT16):
        fields = [rows.astype(np.float32 if dtype == FLOAT32 else np.float16)]
    elif dtype == BFLOAT16:
        bits = rows.view(np.uint32)
        fields = [((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)]
    elif dtype == INT8:
        span = high - low
        scale = span / 255
        wide = (rows - low) * (255 / (span + 1e-8))
        narrow = (rows - low) / np.where(scale > 0, scale, np.inf)
        codes = np.rint(np.where(span >= 1e-3, wide, narrow)).clip(0, 255)
        fields = [codes.astype(np.uint8), scale, low]
    else:
        bias = low.astype(np.float16)
        scale = ((high - bias) / 15).astype(np.float16)
        scale[scale == 0] = 1
        codes = np.rint((rows - bias) * (1 / scale.astype(np.float32))).clip(0, 15)
        codes = np.pad(codes.astype(np.uint8), ((0, 0), (0, rows.shape[1] % 2)))
        fields = [codes[:, 0::2] | codes[:, 1::2] << 4, scale, bias]
    stored = np.hstack([_bytes(field) for field in fields])
    return np.pad(stored, ((0, 0), (0, row_bytes(dtype, rows.shape[1]) - stored.shape[1])))


def decode(dtype: int, dim: int, stored: Array) -> Array:
    """From uint8 [n, row_bytes] to float32 [n, dim]."""

    def field(start: int, count: int, kind: str) -> Array:
        return stored[:, start : start + count * np.dtype(kind).itemsize].copy().view(kind)

    if dtype in (FLOAT32, FLOAT16):
        return field(0, dim, "f4" if dtype == FLOAT32 else "f2").astype(np.float32)
    if dtype == BFLOAT16:
        return (field(0, dim, "u2").astype(np.uint32) << 16).view(np.float32)
    if dtype == INT8:
        codes, tail = stored[:, :dim], field(dim, 2, "f4")
    else:
        column = np.arange(dim)
        codes = stored[:, column // 2] >> column % 2 * 4 & 15
        tail = field((dim + 1) // 2, 2, "f2").astype(np.float32)
    rows: Array = codes.astype(np.float32) * tail[:, :1] + tail[:, 1:]
    return rows


def pool(rows: Array, offsets: Iterable[int], weights: Array | None, mean: bool) -> Array:
    """Add each bag's float32 rows in order."""
    bags = list(pairwise(offsets))
    out = np.zeros((len(bags), rows.shape[1]), np.float32)
    for bag, (start, stop) in enumerate(bags):
        for i in range(start, stop):
            out[bag] += rows[i] if weights is None else rows[i] * weights[i]
        if mean and stop > start:
            out[bag] /= np.float32(stop - start)
    return out


def hash_of(key: int) -> int:
    """A key's place in segments."""
    value = key % 2**64
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        value = (value ^ value >> 33) * factor % 2**64
    return ((value ^ value >> 33) + 2**63) % 2**64 - 2**63


def _noise(seeds: Array, dim: int) -> Array:
    bits = (seeds + np.arange(dim) * layout.NOISE_STEP).astype(np.uint32)
    bits = (bits ^ bits >> 16) * np.uint32(layout.NOISE_MIX_A)
    bits = (bits ^ bits >> 15) * np.uint32(layout.NOISE_MIX_B)
    noise: Array = bits ^ bits >> 15
    return noise


def _seeds(keys: Array, salt: int) -> Array:
    return np.array([[hash_of(key ^ salt)] for key in keys.tolist()])


def initial_rows(keys: Array, salt: int, bound: float, dim: int) -> Array:
    seeds = _seeds(keys, salt)
    mixed = _noise(seeds & 0xFFFFFFFF, dim) ^ (seeds >> 32 & 0xFFFFFFFF)
    bits = _noise(mixed.reshape(-1, 1), 1).reshape(-1, dim)
    return ((bits >> 9) / 2**22 - 1).astype(np.float32) * np.float32(bound)


def round_randomly(dtype: int, rows: Array, keys: Array, salt: int) -> Array:
    """Float32 rows, each value moved to one of its two neighbours in a narrower float."""
    if dtype == FLOAT32:
        return rows
    digits, least = (11, -13) if dtype == FLOAT16 else (8, -125)
    size = np.abs(rows)
    if dtype == FLOAT16:  # a subnormal's last digits are lost first
        size = np.where(size < 2**-14, size + np.float32(2**-14) - np.float32(2**-14), size)
    spacing = 2.0 ** (np.maximum(np.frexp(size)[1], least) - digits)
    noise = _noise(_seeds(keys, salt) & 0xFFFFFFFF, rows.shape[1])
    chance = (noise >> 8 + digits) / 2 ** (24 - digits)
    rounded: Array = np.copysign(np.floor(size / spacing + chance) * spacing, rows)
    return rounded.astype(np.float32)


def step(rule: int, rows: Array, state: Array, gradients: Array, numbers: Array) -> Array:
    """New float32 rows. This changes float32 `state`; `numbers` are a job's last five."""
    rate, eps, first, second, decay = numbers
    if rule == layout.ADAMW:
        rows = rows * decay
    elif decay:
        gradients = (gradients + decay * rows).clip(-layout.MAX_GRADIENT, layout.MAX_GRADIENT)
    dim, direction, squares = rows.shape[1], gradients, gradients * gradients
    if rule == layout.ADAGRAD:
        state += squares
        direction = gradients / (np.sqrt(state + first) + eps)
    elif rule >= layout.ADAM:
        state[:, :dim] += (gradients - state[:, :dim]) * first
        state[:, dim:] += (squares - state[:, dim:]) * second
        direction = state[:, :dim] / (np.sqrt(state[:, dim:]) + eps)
    elif rule == layout.ROWWISE_ADAGRAD:
        total = np.zeros((len(rows), 16), np.float32)
        for start in range(0, dim - 15, 16):
            total += squares[:, start : start + 16]
        for half in (8, 4, 2, 1):
            total = total[:, :half] + total[:, half:]
        for j in range(dim - dim % 16, dim):
            total[:, 0] += squares[:, j]
        state += total / np.float32(dim)
        rate = rate / (np.sqrt(state + first) + eps)
    moved: Array = rows - direction * rate
    return moved


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    return crc ^ 0xFFFFFFFF


def quantise(rows: Array, unit: bool) -> tuple[Array, Array]:
    """Search's int8 codes [n, dim] and float64 scales, for rows that are not zero."""
    rows = rows.astype(np.float64)
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True) if unit else rows
    scales = np.abs(rows).max(axis=1) / 127
    return np.rint(rows / scales[:, None]).astype(np.int8), scales


def estimates(queries: Array, rows: Array, unit: bool) -> Array:
    """Scores [queries, rows] from int8 codes alone."""
    (a, by_query), (b, by_row) = quantise(queries, unit), quantise(rows, unit)
    scores: Array = a.astype(np.int64) @ b.T * by_row * by_query[:, None]
    return scores.clip(-1, 1) if unit else scores
