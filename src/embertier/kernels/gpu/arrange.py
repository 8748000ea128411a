"""Checking a layer's input on the device, and copying it into the order of the layer's parts."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from embertier.kernels.gpu import layout
from embertier.kernels.gpu.lanes import BAD, REST, any_of, lanes
from embertier.kernels.gpu.launch import TILES, launch

_FEATURE = tl.constexpr(len(layout.FEATURE.names or ()))


class Arranged(NamedTuple):
    """The host does not know how many keys the parts have, so places may be left at the end."""

    keys: Any  # int64
    parts: Any  # int32 for each key, or -1 for padding and for what is left
    offsets: Any  # int64 [parts * samples + 1]
    weights: Any  # or None


@triton.jit
def _cut(offsets: tl.tensor, feature: tl.tensor, sample: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Where a bag begins among a feature's `count` keys."""
    length = tl.load(feature + 3, mask=live, other=0).to(tl.int64)
    place = offsets + tl.load(feature + 2, mask=live, other=0) + sample
    given = tl.load(place, mask=live & (length < 0), other=0).to(tl.int64)
    return tl.where(length < 0, given, sample * length)


@triton.jit(do_not_specialize=["count", "size", "room", "padding"])
def arrange_kernel(
    keys: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    features: tl.tensor,
    status: tl.tensor,
    new_keys: tl.tensor,
    parts: tl.tensor,
    new_offsets: tl.tensor,
    new_weights: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    room: tl.tensor,
    padding: tl.int64,
    PADS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The programs (*, p) share part p, and those after the last part fill what is left.

    Whatever the offsets are, each part's keys get a stretch of their own, inside the buffers.
    """
    part, every = tl.program_id(1), tl.arange(0, PARTS)
    each, is_part = features + every * _FEATURE, every < count
    limits = tl.load(each + 1, mask=is_part, other=0).to(tl.int64)
    lows = tl.minimum(tl.maximum(_cut(offsets, each, every * 0, is_part), 0), limits)
    highs = tl.minimum(tl.maximum(_cut(offsets, each, every * 0 + size, is_part), lows), limits)
    start = tl.sum(tl.where(every < part, highs - lows, 0), axis=0)
    step, first = tl.num_programs(0).to(tl.int64) * BLOCK, tl.program_id(0).to(tl.int64) * BLOCK
    done = first * 0
    if part == count:
        tl.store(new_offsets + count.to(tl.int64) * size, start, mask=first == 0)
        while start + first + done < room:
            place = start + done + lanes(BLOCK)
            tl.store(parts + place, tl.full([BLOCK], -1, tl.int32), mask=place < room)
            done += step
    else:
        feature, low = features + part * _FEATURE, tl.sum(tl.where(every == part, lows, 0), axis=0)
        total, limit = (
            tl.sum(tl.where(every == part, highs - lows, 0), axis=0),
            tl.load(feature + 1),
        )
        kept = tl.zeros([BLOCK], tl.int32)
        while first + done < total:
            i = done + lanes(BLOCK)
            live, source = (i < total) & (start + i < room), tl.load(feature) + low + i
            key = tl.load(keys + source, mask=live, other=0).to(tl.int64)
            counts = live & (key != padding) if PADS else live
            tl.store(new_keys + start + i, key, mask=live)
            tl.store(parts + start + i, tl.where(counts, part, -1), mask=live)
            if weights is not None:
                tl.store(new_weights + start + i, tl.load(weights + source, mask=live), mask=live)
            kept += counts.to(tl.int32)
            done += step
        tl.atomic_add(status + REST + part, tl.sum(kept, axis=0), sem="relaxed")

        sample = lanes(BLOCK)
        same = feature + sample * 0
        cut = _cut(offsets, same, sample, sample <= size)
        bad = (sample < size) & (_cut(offsets, same, sample + 1, sample < size) < cut)
        bad = bad | (cut < 0) | (cut > limit) | ((sample == 0) & (cut * tl.load(feature + 4) != 0))
        bad = bad | ((sample == size) & ((cut - limit) * tl.load(feature + 5) != 0))
        if any_of(bad) | (start + total > room):
            tl.atomic_or(status + BAD, 1, sem="relaxed")
        bag = new_offsets + part.to(tl.int64) * size + sample
        tl.store(bag, start + cut - low, mask=sample < size)


def arrange(
    given: tuple[Any, Any, Any], features: Any, size: int, room: int, padding: Any, status: Any
) -> Arranged:
    """From keys, offsets and any weights, with a FEATURE record for each part and `size` samples.

    The rest of the status gets the number of keys in each part.
    """
    count, block = len(features), TILES["keys"]
    keys = status.new_empty(room, dtype=torch.int64)
    weights = None if given[2] is None else given[2].new_empty(room)
    made = Arranged(keys, status.new_empty(room), keys.new_empty(count * size + 1), weights)
    grid = triton.cdiv(max(room // count, size + 1), block), count + 1
    shape = {"PADS": padding is not None, "PARTS": triton.next_power_of_2(max(count, 32))}
    sizes = count, size, room, padding or 0
    launch(arrange_kernel, grid, *given, features, status, *made, *sizes, **shape, BLOCK=block)
    return made
