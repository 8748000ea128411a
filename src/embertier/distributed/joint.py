"""A change of manifests that all shards make, or none: two-phase commit with no coordinator."""

from collections.abc import Callable
from typing import TypeVar

from embertier.distributed import messages
from embertier.distributed.ranks import Ranks

T = TypeVar("T")


def jointly(
    ranks: Ranks, change: Callable[[Callable[[], None]], T], fail: Callable[[BaseException], None]
) -> T:
    """`change` publishes one manifest, and calls its argument once that is prepared.

    If the vote breaks off, others may have published. Then `fail` must keep what is prepared.
    """
    voted = False

    def vote() -> None:
        nonlocal voted
        voted = True
        try:
            votes = ranks.gather(None)
        except BaseException as error:
            fail(error)
            raise
        messages.check(votes)

    try:
        return change(vote)
    except Exception as error:
        if not voted:
            ranks.gather(messages.failure(error, ranks.rank))
        raise
