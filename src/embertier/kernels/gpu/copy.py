"""Copying stored rows between buffers on the device."""

from typing import Any

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["size", "words"])
def copy_kernel(
    source: tl.tensor,
    target: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    size: tl.tensor,
    words: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    start = tl.load(sources + rows, mask=rows < size, other=0) // 4
    end = tl.load(targets + rows, mask=rows < size, other=0) // 4
    mask = (rows < size)[:, None] & (columns < words)
    values = tl.load(source + start[:, None] + columns, mask=mask)
    tl.store(target + end[:, None] + columns, values, mask=mask)


def copy_rows(source: Any, target: Any, sources: Any, targets: Any, width: int) -> None:
    """Copy `width` bytes from each byte offset in one int32 buffer to one in another.

    No target overlaps another target or a source, so programs need no order among them.
    """
    if size := len(sources):
        grid = triton.cdiv(size, 32), triton.cdiv(width // 4, 64)
        copy_kernel[grid](source, target, sources, targets, size, width // 4, ROWS=32, COLUMNS=64)
