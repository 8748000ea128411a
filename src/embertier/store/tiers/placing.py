"""Whether the tables that are placed wholly in a cache fit there."""

import logging
from dataclasses import replace

from embertier.errors import BadValueError
from embertier.kernels.gpu import layout as on_gpu
from embertier.store.files.manifest import ROWS, Version
from embertier.store.options import Options
from embertier.store.tiers.sizing import ENTRY_BYTES, cost_of, stride_for
from embertier.store.tiers.slots import SlotMap

_log = logging.getLogger("embertier")


def _fits_gpu(sizes: list[tuple[int, int]], budget_bytes: int) -> bool:
    """Tables that the planner would give this budget are never refused."""
    if sum(count * (width + ENTRY_BYTES) for width, count in sizes) > budget_bytes:
        return False
    needed = sum(count * (on_gpu.padded(width) + on_gpu.ENTRY_BYTES) for width, count in sizes)
    if needed > budget_bytes:
        _log.warning(
            "the tables placed wholly in gpu need %d bytes, so some rows will miss", needed
        )
    return True


def settle_placement(options: Options, ram: SlotMap, version: Version, writable: bool) -> None:
    """Refuse a placement that does not fit. A plan's is changed so that it does."""
    unknown = set(options.placements) - set(version.tables)
    if unknown and not writable:  # a writer may be about to create them
        _log.warning("placement names %s, but there is no such table", sorted(unknown))
    for tier in ("ram", "gpu"):
        whole = {name: place for name, place in options.placements.items() if place.whole == tier}
        states = [version.tables[name].columns[ROWS] for name in whole.keys() - unknown]
        sizes = [(state.width if writable else state.row_width, state.count) for state in states]
        if tier == "ram":
            fits = ram.could_hold((stride_for(width), count) for width, count in sizes)
        else:
            fits = _fits_gpu(sizes, options.gpu_bytes)
        if not fits:
            needed = sum(count * cost_of(width) for width, count in sizes)
            has_state = writable and any(state.fields for state in states)
            problem = (
                f"the tables placed wholly in {tier} need over {needed} bytes"
                f"{' with their optimizer state' * has_state}, more than its "
                f'budget holds; raise {tier}=, or place them in "{tier}+disk"'
            )
            if not options.plan.ram:
                raise BadValueError(problem)
            _log.warning("the plan was for smaller tables, so they are cached: %s", problem)
            for name, place in whole.items():
                options.placements[name] = replace(place, ram=True, whole=None)
