"""The backend seam: all that `Store`, `Table`, `Index`, layers and optimizers ask of a store.

`LocalBackend` is one folder, and `ShardedBackend` is a local one on each rank. Arguments arrive
checked. On a sharded store, all ranks make the same calls in the same order, unless a call says
that it needs no other rank; `status` and `records` never do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from embertier.api.indexes import Answer, Columns, Frame, IndexStats
from embertier.api.keys import Keys, MaybeDevice
from embertier.api.records import Records
from embertier.api.status import Status
from embertier.api.values import Files, Meta
from embertier.kernels.layout import Array
from embertier.store.bucket.transfers import Progress
from embertier.store.files.manifest import Version
from embertier.store.options import SnapshotOptions
from embertier.store.tiers.column import FeedBatch, TableInfo, TableStats
from embertier.store.tiers.tier import Fetched, Values
from embertier.train.stepping import Update
from embertier.train.training import Ids
from embertier.train.vocabulary import Hashing, Vocabulary

if TYPE_CHECKING:
    import torch

    from embertier.search.attributes import Attributes
    from embertier.search.searching import Request
    from embertier.train.device_pass import DeviceGroup, DevicePass
    from embertier.train.passes import Call, Pass
    from embertier.train.pooling import Group


class Rows(Protocol):
    """Values are arrays, or tensors on the table's `device`. Keys are flat int64."""

    def reading(self, pools: bool = False) -> AbstractContextManager[object]:
        """The frame of a read and of its checks, in which no table changes. Never nest two."""

    def device(self, table: str) -> MaybeDevice:
        """Where keys and rows may stay without a copy to the host. This needs no other rank."""

    # Inside `reading`; as in the tiers' `Cache`.
    def lookup(self, table: str, keys: Values, out: "Values | None") -> Fetched: ...
    def lookup_many(self, keys: Mapping[str, Values]) -> dict[str, Values]: ...
    def ids(self, table: str, keys: Array) -> list[str | None]: ...
    def pool(
        self, table: str, keys: Values, offsets: Values, weights: "Values | None", mean: bool
    ) -> "Values | None": ...

    # Inside the backend's `writing`.
    def upsert(self, table: str, keys: Keys, rows: Values) -> None: ...
    def delete(self, table: str, keys: Array) -> None: ...

    def count(self, table: str) -> int: ...
    def keys(self, table: str, shares: Array | None) -> Array:
        """All, in the order of their hashes; or those that lie so far along, from 0 to below 1."""

    def prefetch(self, table: str, keys: Array) -> Future[None]: ...

    # These give this rank's share, and need no other.
    def scan(self, table: str) -> Iterator[tuple[Array, Array]]: ...
    def changes(self, table: str, since: int) -> Iterator[FeedBatch]: ...


class Indexes(Protocol):
    """Hits come on the `device` of the queries where that saves a copy, and else on the host."""

    def metric(self, table: str) -> str:
        """Empty if the table has no index. This loads nothing, and needs no other rank."""

    def bits(self, table: str) -> int:
        """Likewise 0."""

    def attributes(self, table: str) -> "Attributes":
        """Those of all keys. This too loads nothing, and needs no other rank."""

    def land_within(self, frame: Frame) -> None:
        """Have each rebuild take effect inside this frame. This needs no other rank."""

    def create(
        self, table: str, metric: str, bits: int | None, given: Columns | None, exist_ok: bool
    ) -> None: ...
    def drop(self, table: str) -> None: ...
    def load(self, table: str) -> None: ...
    def stats(self, table: str) -> IndexStats: ...
    def set_attributes(self, table: str, given: Columns) -> None: ...
    def calibrate(self, table: str, queries: Array, k: int) -> None: ...
    def search(self, table: str, request: "Request", device: MaybeDevice) -> Answer: ...
    def similar(
        self, table: str, keys: Keys, request: "Request", device: MaybeDevice
    ) -> Answer: ...


class Training(Protocol):
    has_servers: bool  # whether the gradients of rows stay with ranks that run no model

    @property
    def across(self) -> "Callable[[str, torch.Tensor], torch.Tensor] | None":
        """If tables have shards: from this rank's number about a gradient, those of all of them."""

    def prepare(self, table: str, vocabulary: Vocabulary, kind: int) -> None:
        """Give rows the state that an optimizer needs. This needs no other rank."""

    def stage(
        self, groups: "Sequence[Group]", batches: Sequence[Sequence[Ids]], hold: bool, depth: int
    ) -> list[Future[None]]:
        """Start on coming batches, of which `depth` may wait. `hold` keeps rows for their step."""

    def begin(self, calls: "Sequence[Call]") -> "Pass": ...

    def begin_on_device(
        self, group: "DeviceGroup", learning: Sequence[bool], makes_rows: bool
    ) -> "DevicePass":
        """For tables that all have a `device`."""

    def step(self, updates: Sequence[Update], finite: bool) -> bool:
        """No row changes unless the gradients are `finite` on all ranks. Says whether they were."""

    def hashing(self, table: str) -> Hashing: ...


class Backend(Protocol):
    is_sharded: bool
    status: Status
    records: Records

    @property
    def rows(self) -> Rows: ...
    @property
    def indexes(self) -> Indexes: ...
    @property
    def training(self) -> Training: ...

    def checking(self) -> AbstractContextManager[object]:
        """The frame of a call's checks: what one rank refuses in it, all ranks refuse."""

    def writing(self) -> AbstractContextManager[object]:
        """As `checking`, in a writable store. No other thread writes, and no signal is handled."""

    def create_table(self, info: TableInfo) -> None:
        """Inside `writing`, for a name that is free."""

    # As in `Store`.
    def drop_table(self, table: str) -> None: ...
    def commit(self, meta: Meta, files: Files, tag: str | None) -> int: ...
    def rollback(self) -> None: ...
    def refresh(self) -> int: ...
    def set_tag(self, name: str, keep: bool) -> None: ...
    def restore(self, name: str) -> int: ...
    def snapshot(self, path: Path, options: SnapshotOptions) -> None: ...
    def compact(self) -> None: ...
    def verify(self) -> None: ...
    def warm(self) -> None: ...
    def stats(self) -> dict[str, TableStats]: ...

    def send(self, url: str, options: SnapshotOptions, progress: Progress) -> int:
        """A snapshot to a URL. Gives the bytes that it took. This ends `send_commits`."""

    def send_commits(self, url: str, options: SnapshotOptions) -> None:
        """From now on, in the background. It refuses a URL that this store cannot go on from."""

    def stop_sending(self, finish: bool) -> None:
        """This needs no other rank."""

    def refresh_if(self, accept: Callable[[Version], bool]) -> bool:
        """Of a reader: show the newest version if `accept` says so. It may be asked again."""

    def has_pending(self) -> bool:
        """Whether a commit would save anything, on any rank."""

    def close(self, discard: bool) -> None:
        """Without `discard`, pending writes make it raise."""

    def abandon(self) -> None:
        """Close at once, with no commit and no other rank."""
