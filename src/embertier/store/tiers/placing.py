"""Whether the tables that are placed wholly in a cache fit there."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from embertier.errors import BadValueError
from embertier.store.files.manifest import ROWS, Version
from embertier.store.options import Options
from embertier.store.tiers.sizing import cost_of, stride_for
from embertier.store.tiers.slots import SlotMap

_log = logging.getLogger("embertier")


def settle_placement(
    options: Options, caches: Mapping[str, SlotMap], version: Version, writable: bool
) -> None:
    """Refuse a placement that does not fit. A plan's is changed so that it does."""
    unknown = set(options.placements) - set(version.tables)
    if unknown and not writable:  # a writer may be about to create them
        _log.warning("placement names %s, but there is no such table", sorted(unknown))
    for tier, slots in caches.items():
        whole = {name: place for name, place in options.placements.items() if place.whole == tier}
        states = [version.tables[name].columns[ROWS] for name in whole.keys() - unknown]
        sizes = [(state.width if writable else state.row_width, state.count) for state in states]
        if not slots.could_hold((stride_for(width), count) for width, count in sizes):
            needed = sum(count * cost_of(width) for width, count in sizes)
            problem = (
                f"the tables placed wholly in {tier} need over {needed} bytes, more than its "
                f'budget holds; raise {tier}=, or place them in "{tier}+disk"'
            )
            if not options.plan.ram:
                raise BadValueError(problem)
            _log.warning("the plan was for smaller tables, so they are cached: %s", problem)
            for name, place in whole.items():
                options.placements[name] = replace(place, ram=True, whole=None)
