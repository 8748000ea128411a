"""The tier seam: how a lookup and a step meet the GPU, RAM, Redis and disk.

The tiers form a chain, closest first, and each asks the next for what it lacks. All four can be
read. The GPU and RAM are also caches: a lookup begins at its column's closest one, and a step,
which has many columns, at the store's first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeAlias

from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array
from embertier.store.system.locks import SharedLock
from embertier.store.system.workers import Workers
from embertier.store.tiers.column import Change, Column
from embertier.store.tiers.slots import SlotMap

if TYPE_CHECKING:
    from torch import Tensor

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


class Claimed(NamedTuple):
    """What a forward pass learned in RAM, which holds for as long as that cache's era lasts."""

    addresses: Array  # of the rows that were dirty, and 0 for others
    era: int
    columns: Sequence[Column]  # one for each part of the batch


class Gradients(Protocol):
    """For the distinct `keys`: `values` as a tensor, or on the host the `addresses` of a job."""

    keys: Array
    claimed: Claimed | None

    @property
    def values(self) -> "Tensor": ...
    def only(self, kept: Array) -> Self: ...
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

    slots: SlotMap
    latch: SharedLock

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

    def prepare_step(self, updates: Sequence[RowUpdate]) -> PreparedStep:
        """Do all that can fail, and change no row yet. A key with no row is passed over."""

    def forget(self, column: Column, keys: Array | None, spare: int = 0) -> None:
        """Drop the rows of some keys, unless they have a flag in `spare`; or all, for None."""
