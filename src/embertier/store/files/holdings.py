"""Which of a folder's files are in use, kept up to date at the cost of what has changed."""

from collections import Counter
from collections.abc import Iterable

from embertier.store.files.listings import Page

Holder = Page | str  # a name stands for one file


def names_in(holders: Iterable[Holder]) -> list[str]:
    return [name for h in holders for name in ([h] if isinstance(h, str) else h.names())]


class Holdings:
    def __init__(self) -> None:
        self._holders: set[Holder] = set()
        self._counts: Counter[str] = Counter()

    def add(self, holders: Iterable[Holder]) -> None:
        new = set(holders) - self._holders
        self._holders |= new
        self._counts.update(names_in(new))

    def keep_only(self, holders: set[Holder]) -> list[str]:
        """Gives the files that nothing holds any more."""
        self.add(holders)
        self._counts.subtract(released := names_in(self._holders - holders))
        self._holders = holders
        free = [name for name in set(released) if not self._counts[name]]
        for name in free:
            del self._counts[name]
        return free
