"""Starting a kernel, and the sizes of the work that one program takes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton

# In keys, and otherwise in values. `make gpu-check` times others beside these.
TILES = {"keys": 128, "gather": 2048, "pool": 512, "update": 512}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """On the device of the first argument. Multiplies and adds are not fused, as on the CPU."""
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **constants, enable_fp_fusion=False)


def over_keys(
    kernel: Any, size: int, *arguments: Any, even_none: bool = False, **constants: Any
) -> None:
    """With a lane for each of `size` keys, which is also the kernel's last argument."""
    block = TILES["keys"]
    launch(
        kernel, (-(-size // block) or int(even_none),), *arguments, size, **constants, BLOCK=block
    )


class Shape(NamedTuple):
    """All that a kernel is compiled for, of the rows of a call's parts."""

    kinds: int  # a bit for each dtype among them
    widest: int
    align: int  # 16 or 4 if that divides every dim, and else 1

    @classmethod
    def of(cls, forms: Iterable[tuple[int, int]]) -> "Shape":
        """From each part's dtype and dim."""
        kinds = widest = bits = 0
        for dtype, dim in set(forms):
            kinds, widest, bits = kinds | 1 << dtype, max(widest, dim), bits | dim
        return cls(kinds, widest, 1 if bits % 4 else 4 if bits % 16 else 16)

    def tile(self, name: str, most_columns: int = 1 << 16) -> dict[str, int]:
        columns = min(max(triton.next_power_of_2(self.widest), 16), most_columns)
        return {"ALIGN": self.align, "ROWS": max(TILES[name] // columns, 1), "COLUMNS": columns}
