"""A change of manifests that all shards make, or none: two-phase commit with no coordinator."""

from collections.abc import Callable
from typing import TypeVar

from embertier.distributed import messages
from embertier.distributed.ranks import Ranks
from embertier.store.files.folder import Folder

T = TypeVar("T")


def jointly(ranks: Ranks, folder: Folder, change: Callable[[], T]) -> T:
    """`change` prepares and publishes one manifest. Nothing else may meanwhile."""
    voted = False

    def vote() -> None:
        nonlocal voted
        voted = True
        try:
            votes = ranks.gather(None)
        except BaseException as error:
            folder.failure = error  # others may have published, so what is prepared must stay
            raise
        messages.check(votes)

    folder.vote = vote
    try:
        return change()
    except Exception as error:
        if not voted:
            ranks.gather(messages.failure(error, ranks.rank))
        raise
    finally:
        folder.vote = None
