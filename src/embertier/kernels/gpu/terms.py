"""The gradients of pooled rows, listed by the stored row that each is to be added to.

A row's *terms* lie together, in input order, so one lane sums them with no atomic and a run repeats
bit for bit. One lane that added all the terms of a hot row would hold up the rest, so they are
added in pieces first. Such a sum may differ from the CPU's in its last bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from embertier.kernels.gpu.arrange import Arranged
from embertier.kernels.gpu.lanes import BAD, FORM, SKIP, any_of, lanes, last_at_most
from embertier.kernels.gpu.launch import TILES, Shape, launch, over_keys
from embertier.kernels.layout import MAX_GRADIENT

PIECE = 64
_PIECE, _MOST_SCALE = tl.constexpr(PIECE), tl.constexpr(1024.0)


class Terms(NamedTuple):
    """Each of the first five has an entry for each term."""

    rows: Any  # rising, and equal for the terms of one row
    places: Any  # of the term's values in `gradients`
    scales: Any  # or None
    keys: Any
    parts: Any  # for the first term of a row; -1 for others, and for a key that has no row
    gradients: Any
    pieces: Any  # float32 [n, columns]. The whole piece that has term PIECE * i has the sum i.


@triton.jit(do_not_specialize=["size"])
def keep_kernel(
    given: tl.tensor,
    kept: tl.tensor,
    status: tl.tensor,
    limit: tl.tensor,
    size: tl.int64,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, size = lanes(BLOCK), size // ALIGN * ALIGN
    values = tl.load(given + i, mask=i < size, other=0.0)
    tl.store(kept + i, values, mask=i < size)
    if any_of(~(tl.abs(values) < limit)):
        tl.atomic_or(status + BAD, 1, sem="relaxed")


@triton.jit(do_not_specialize=["samples", "bags", "width", "size"])
def list_kernel(
    rows: tl.tensor,
    order: tl.tensor,
    given_keys: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    divisors: tl.tensor,
    forms: tl.tensor,
    status: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor,
    keys: tl.tensor,
    parts: tl.tensor,
    samples: tl.tensor,
    bags: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    i = lanes(BLOCK)
    row = tl.load(rows + i, mask=i < size, other=0)
    live = (row < 0) | (row > SKIP)
    is_first = live & (tl.load(rows + i - 1, mask=live & (i > 0), other=0) != row)
    source = tl.load(order + i, mask=live, other=0)
    bag = last_at_most(offsets, bags, source, 1)
    part, sample = bag // samples, bag % samples
    tl.store(places + i, sample * width + tl.load(forms + part * FORM + 5), mask=live)
    tl.store(keys + i, tl.load(given_keys + source, mask=is_first, other=0), mask=i < size)
    tl.store(parts + i, tl.where(is_first, part, -1).to(tl.int32), mask=i < size)
    if scales is not None:
        scale = tl.full([BLOCK], 1.0, tl.float32)
        if weights is not None:
            scale = tl.load(weights + source, mask=live, other=0.0)
        if divisors is not None:
            scale = tl.div_rn(scale, tl.load(divisors + bag))
        tl.store(scales + i, scale, mask=live)
        if any_of(~(tl.abs(scale) < _MOST_SCALE)):
            tl.atomic_or(status + BAD, 1, sem="relaxed")


@triton.jit
def _has_term(
    rows: tl.tensor, size: tl.tensor, row: tl.tensor, i: tl.tensor, live: tl.tensor
) -> tl.tensor:
    return live & (i < size) & (tl.load(rows + i, mask=live & (i < size), other=0) == row)


@triton.jit
def _term(
    places: tl.tensor,
    scales: tl.tensor,
    gradients: tl.tensor,
    i: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    start = gradients + tl.load(places + i, mask=live, other=0) // ALIGN * ALIGN
    j = tl.arange(0, mask.shape[1])[None, :]
    values = tl.load(start[:, None] + j, mask=live[:, None] & mask, other=0.0)
    if scales is not None:
        values = values * tl.load(scales + i, mask=live, other=0.0)[:, None]
    return values


@triton.jit
def summed(
    rows: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor,
    gradients: tl.tensor,
    pieces: tl.tensor,
    size: tl.tensor,
    i: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """The sums [lanes, columns] of the rows whose first terms are at i."""
    row, j = tl.load(rows + i, mask=live, other=0), tl.arange(0, mask.shape[1])[None, :]
    total, rest = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    going = _has_term(rows, size, row, i + _PIECE - 1, live)
    while any_of(going):
        piece = pieces + ((i + _PIECE - 1) // _PIECE * mask.shape[1])[:, None]
        total += tl.load(piece + j, mask=going[:, None] & mask, other=0.0)
        i += tl.where(going, _PIECE, 0)
        going = _has_term(rows, size, row, i + _PIECE - 1, going)
    going = _has_term(rows, size, row, i, live)
    while any_of(going):
        rest += _term(places, scales, gradients, i, going, mask, ALIGN)
        i += 1
        going = _has_term(rows, size, row, i, going)
    return total + rest


@triton.jit(do_not_specialize=["size"])
def pieces_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    gradients: tl.tensor,
    pieces: tl.tensor,
    forms: tl.tensor,
    size: tl.tensor,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row's pieces count from its first term, so a sum does not depend on where that lies."""
    number, j = lanes(ROWS), tl.arange(0, COLUMNS)[None, :]
    row = tl.load(rows + number * _PIECE, mask=number * _PIECE < size, other=0)
    live = (row < 0) | (row > SKIP)
    first = last_at_most(rows, size, row - 1, 1)
    first += (tl.load(rows + first) != row).to(tl.int64)
    i = number * _PIECE - (number * _PIECE - first) % _PIECE
    live = _has_term(rows, size, row, i + _PIECE - 1, live)
    if any_of(live):
        part = tl.load(parts + first, mask=live, other=0)
        mask = j < (tl.load(forms + part * FORM + 2) // ALIGN * ALIGN)[:, None]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(_PIECE):
            total += _term(places, scales, gradients, i + step, live, mask, ALIGN)
        tl.store(pieces + number[:, None] * COLUMNS + j, total, mask=live[:, None])


@triton.jit(do_not_specialize=["size", "count", "width"])
def sum_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    gradients: tl.tensor,
    pieces: tl.tensor,
    forms: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number, j = lanes(ROWS), tl.arange(0, COLUMNS)[None, :]
    live = number < count
    i = tl.load(firsts + number, mask=live, other=0)
    dim = tl.load(forms + tl.load(parts + i, mask=live, other=0) * FORM + 2) // ALIGN * ALIGN
    mask = live[:, None] & (j < dim[:, None])
    total = summed(rows, places, scales, gradients, pieces, size, i, live, mask, ALIGN)
    tl.store(out + number[:, None] * (width // ALIGN) * ALIGN + j, total, mask=mask)


def tile_of(shape: Shape) -> dict[str, int]:
    """A whole row is in one tile, so wide ones take more threads to stay in registers."""
    tile = shape.tile("update")
    return {**tile, "num_warps": min(max(tile["COLUMNS"] // 256, 4), 16)}


def kept(gradients: Any, terms: int, status: Any) -> Any:
    """A copy. The status is bad unless a sum of so many terms must be below MAX_GRADIENT."""
    whole, size, block = gradients.contiguous(), gradients.numel(), TILES["gather"]
    copy = torch.empty_like(whole) if whole is gradients else whole
    limit = MAX_GRADIENT / (2 * _MOST_SCALE.value * max(terms, 1))
    given = whole, copy, status, limit, size
    launch(
        keep_kernel, (triton.cdiv(size, block),), *given, ALIGN=1 if size % 4 else 4, BLOCK=block
    )
    return copy


def listed(
    shape: Shape, slots: Any, bags: Arranged, divisors: Any, forms: Any, gradients: Any, status: Any
) -> tuple[Terms, Any]:
    """From the `gradients` of what `pool` made of some slots. Also gives the place of each term."""
    (rows, order), size, tile = slots.sort(stable=True), len(slots), tile_of(shape)
    scales = None if bags.weights is None and divisors is None else gradients.new_empty(size)
    made = rows.new_empty(size), scales, rows.new_empty(size), status.new_empty(size)
    pieces = gradients.new_empty(triton.cdiv(size, PIECE), tile["COLUMNS"])
    given = rows, order, bags.keys, bags.offsets, bags.weights, divisors, forms, status
    sizes = len(gradients), len(bags.offsets) - 1, gradients.shape[1]
    over_keys(list_kernel, size, *given, *made, *sizes)
    terms = Terms(rows, *made, gradients, pieces)
    grid = (triton.cdiv(len(pieces), tile["ROWS"]),)
    launch(pieces_kernel, grid, *terms[:3], *terms[4:], forms, size, **tile)
    return terms, order


def sums(shape: Shape, terms: Terms, forms: Any, firsts: Any) -> Any:
    """Float32 [firsts, the widest dim], for the rows whose terms begin at those places."""
    out, tile = terms.gradients.new_empty(len(firsts), shape.widest), tile_of(shape)
    given = *terms[:3], *terms[4:], forms, firsts, out, len(terms.rows), *out.shape
    launch(sum_kernel, (triton.cdiv(len(out), tile["ROWS"]),), *given, **tile)
    return out


def of_sums(keys: Any, values: Sequence[Any], sizes: Any, dims: Any) -> Terms:
    """Each row has one term. Part i has values[i] [sizes[i], dims[i]], and all have `keys`."""
    parts = torch.repeat_interleave(sizes, output_size=len(keys))
    widths = dims[parts]
    gradients = torch.cat([part.reshape(-1) for part in values])
    rows = torch.arange(len(keys), device=keys.device)
    return Terms(rows, widths.cumsum(0) - widths, None, keys, parts.int(), gradients, gradients)
