"""A rank's side of a sharded store's snapshots. They are plain stores, for any number of ranks."""

from pathlib import Path
from typing import Any

import embertier
from embertier.api.local import LocalBackend
from embertier.distributed.ranks import Ranks
from embertier.store.bucket.transfers import Progress, silently
from embertier.store.options import SnapshotOptions
from embertier.store.upkeep.snapshots import Parcel


class Shipping:
    """`options` are those of `SnapshotOptions`, as a message has them."""

    def __init__(self, local: LocalBackend, ranks: Ranks) -> None:
        self._local, self._ranks = local, ranks
        self.progress: Progress = silently

    def snapshot(self, path: str, options: list[Any]) -> None:
        if not self._ranks.rank:
            root, at = self._local.status.path, self._local.status.at
            with embertier.open(root, ram="1MiB", readonly=True, at=at) as whole:
                whole._backend.snapshot(Path(path), SnapshotOptions(*options))

    def _parcel(self, options: SnapshotOptions) -> Parcel:
        made = []

        def make() -> list[bytes]:
            made.append(parcel := self._local.parcel(options))
            return parcel.dumps() if parcel.is_shard else []

        if all(dumps := self._ranks.agreed(make)):
            made[0].join(dumps)
        return made[0]

    def send(self, url: str, options: list[Any]) -> int:
        from embertier.store.bucket.client import Bucket
        from embertier.store.bucket.sending import Sending

        self._local.stop_sending(finish=False)
        parcel, rank = self._parcel(SnapshotOptions(*options)), self._ranks.rank

        def part(is_due: bool, publishes: bool) -> int:
            sent = self._ranks.agreed(
                lambda: is_due and Sending(parcel, Bucket(url), self.progress, publishes).run()
            )
            return int(sent[rank])

        return part(parcel.is_shard, False) + part(not rank, True)

    def send_commits(self, url: str, options: list[Any]) -> None:
        given = url, SnapshotOptions(*options), not self._ranks.rank
        self._ranks.agreed(lambda: self._local.send_commits(*given))

    def committed(self) -> None:
        """All must send the same commit, so one is left out while any rank is busy."""
        if (sender := self._local.sender) and not any(self._ranks.gather(sender.is_busy)):
            sender.send(self._parcel(sender.options))
