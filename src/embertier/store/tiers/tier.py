"""The tier seam: how a lookup and a step meet the GPU, RAM, Redis and disk.

The tiers form a chain, closest first, and each asks the next for what it lacks. All four can be
read. The GPU and RAM are also caches: a lookup begins at its column's closest one, and a step,
which has many columns, at the store's first.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias

from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import Change, Column

if TYPE_CHECKING:
    from torch import Tensor

ENTRIES = 1 << 17  # the most that a cache lists at a time
Values: TypeAlias = "Array | Tensor"  # a tensor only on the device of the cache that it is for


class Stored(NamedTuple):
    rows: Array  # uint8 [keys, width]; garbage where none was found
    found: Array
    remote: Array | None = None  # which of them came from Redis


@dataclass(slots=True)
class Fetched:
    rows: Values  # float32 [keys, dim]
    sources: Values  # a number for each key, which is ABSENT if it has no row
    claimed: "Claimed | None" = None


class Entries(NamedTuple):
    """Some cached rows."""

    columns: Array  # their numbers
    keys: Array
    uses: Array


class Claimed(NamedTuple):
    """What a forward pass learned in RAM, which holds for as long as that cache's era lasts."""

    addresses: Array  # of the rows that were dirty, and 0 for others
    era: int
    columns: Sequence[Column]  # one for each part of the batch


class Gradients(Protocol):
    """For the distinct `keys`: `values` as a tensor, or on the host the `addresses` of a job."""

    claimed: Claimed | None
    # While they are some parts of a pass on the device: what it has listed, and which parts.
    unsummed: tuple[Any, Sequence[int]] | None

    @property
    def keys(self) -> Any: ...
    @property
    def values(self) -> "Tensor": ...
    def on_host(self) -> Self: ...
    def addresses(self) -> tuple[int, int, int, int]: ...


class RowUpdate(NamedTuple):
    column: Column
    gradients: Gradients
    rule: tuple[float, ...]  # the fields of the kernel's job that follow its addresses


class PreparedStep(NamedTuple):
    """Write `uncached`, and then `run` changes the cached rows in place."""

    uncached: list[Change]
    run: Callable[[], None]


class Tier(Protocol):
    def read(self, column: Column, keys: Array, workers: Workers) -> Stored:
        """The bytes of distinct keys, from here or further down. This counts and admits nothing."""


class Cache(Tier, Protocol):
    """The caller holds the catalog's `reading`: exclusively for a step, and otherwise shared."""

    def lookup(self, column: Column, keys: Values, out: "Values | None") -> Fetched:
        """The rows are `out` itself, if that is a checked buffer in this cache's kind of memory."""

    def lookup_many(self, columns: Sequence[Column], keys: Sequence[Values]) -> Sequence[Values]:
        """The rows of several columns. In RAM, they must be of one form."""

    def pool(
        self, column: Column, keys: Values, offsets: Values, weights: "Values | None", mean: bool
    ) -> "Values | None":
        """A row for each bag; or None if offsets or weights that came on the device are bad."""

    def gather(self, columns: Sequence[Column], batch: Distinct, flags: int) -> Fetched:
        """The rows of a batch's distinct keys, which come in with these flags if they were missed.

        The batch has a part for each column, and the sources are on the host.
        """

    def put(self, values: Array) -> Values:
        """In this cache's kind of memory."""

    def prepare_step(self, updates: Sequence[RowUpdate]) -> PreparedStep | None:
        """Do all that can fail, and change no row yet. A key with no row is passed over.

        None if gradients that are `unsummed` may not be finite.
        """

    def forget(self, column: Column, keys: Array | None, spare: int = 0) -> None:
        """Drop the rows of some keys, unless they have a flag in `spare`; or all, for None."""

    def has(self, column: Column, keys: Array) -> Array:
        """Which of the keys it would answer for."""

    # These two take no time, and so may err on the safe side.
    def may_hold(self, column: Column) -> bool: ...
    def holds_all(self, column: Column) -> bool: ...

    def held(self, column: Column) -> tuple[int, int]:
        """The rows of a column, and about how much of the budget they take."""

    def entries(self) -> Iterator[Entries]:
        """All its rows. Those that come or go meanwhile may be left out."""
