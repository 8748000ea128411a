"""How many rows a budget holds, and how much of it a row takes."""

from embertier.kernels.cpu import slabs
from embertier.kernels.layout import BUCKET_BYTES, SKETCH_BYTES, SLOT_UNIT, WAYS

ZONE_BYTES = BUCKET_BYTES + SKETCH_BYTES  # for each bucket
AIM_LOAD, MAX_LOAD = 0.72, 0.8
SPARSE_LOAD = 0.42  # while memory is plentiful, so that few keys lie past their first bucket
ENTRY_BYTES = round(ZONE_BYTES / WAYS / AIM_LOAD)
_TABLE_BYTES = 64 << 10  # the records of columns and strides, as far as they are touched


def stride_for(width: int) -> int:
    """The size of a slot: whole cache lines if that wastes little."""
    lines = -(-width // 64) * 64
    return lines if lines - width <= width // 8 else -(-width // SLOT_UNIT) * SLOT_UNIT


def cost_of(width: int) -> int:
    """The share of a budget that one cached row takes."""
    return stride_for(width) + ENTRY_BYTES


def slabs_in(budget_bytes: int) -> tuple[int, int]:
    """How many slabs a budget has, and the base-2 logarithm of their size."""
    shift = min(max((budget_bytes >> 8).bit_length() - 1, 16), 22)
    cost = (1 << shift) + (1 << shift >> slabs.BITMAP_SHIFT) + slabs.SLAB.itemsize
    return (budget_bytes - _TABLE_BYTES) // cost, shift


def rows_in(budget_bytes: int, width: int) -> int:
    """How many rows of one width a full cache holds."""
    total, shift = slabs_in(budget_bytes)
    floor = -(-total * ENTRY_BYTES // cost_of(width))
    entries = int(WAYS * MAX_LOAD * (floor << shift) / ZONE_BYTES)
    return min((total - floor) * ((1 << shift) // stride_for(width)), entries)


def touched_bytes(budget_bytes: int, rows: float, cost: float) -> float:
    """About the memory that a cache takes for rows of a mean cost. Spare room widens its index."""
    sparse = 1.44 * ENTRY_BYTES * AIM_LOAD / SPARSE_LOAD  # between one doubling and the next
    index = min(rows * sparse, max(0.3 * (budget_bytes - rows * cost), 2 * rows * ENTRY_BYTES))
    return min(rows * (cost - ENTRY_BYTES) + index, 0.985 * budget_bytes)
