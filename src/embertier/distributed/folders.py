"""Finding each rank's shard: as it is, after a crash, or anew from another layout.

Ranks may share a folder or have one each. One rank for each folder, its keeper, holds its lock.
"""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from embertier.distributed.layout import Layout
from embertier.distributed.ranks import Ranks
from embertier.distributed.resharding import Resharding, Source
from embertier.errors import BadValueError, LockedError, storage_errors
from embertier.store.files import shards
from embertier.store.files.manifest import ROWS, Manifest, Shard, dump, load_manifest, random_name
from embertier.store.upkeep.resharding import Root, ShardFiles


def _source(manifest: Manifest) -> str:
    return manifest.origin.store if manifest.origin else manifest.store


class _Survey:
    """What all ranks find in their folders."""

    def __init__(self, ranks: Ranks, root: Root, looks: bool, writes: bool = True) -> None:
        def look() -> tuple[list[bytes], list[str]]:
            texts = [dump(manifest, whole=True) for manifest in root.manifests()] if looks else []
            return texts, root.shard_names() if looks else []

        texts, self.names = zip(*ranks.agreed(look), strict=True)
        found = [(rank, load_manifest(t, root.path)) for rank, ts in enumerate(texts) for t in ts]
        manifests = [manifest for _, manifest in found]
        self.plain = next((rank for rank, manifest in found if not manifest.shard), None)
        self.shard = shards.newest(m.shard for m in manifests) if self.plain is None else None
        self.manifest = next((m for m in manifests if m.shard == self.shard), None)
        if self.manifest and self.plain is not None and not writes:
            # Hosts may each have a copy of one store, and those find one version later.
            source = _source(self.manifest)
            manifests = [m for m in manifests if m.shard or _source(m) != source]
        if self.manifest:
            shards.check_superseded(root.path, self.manifest, manifests)

    def fits(self, ranks: Ranks, root: Root, layout: Layout) -> bool:
        """Whether each rank has a shard that it can use as it is."""
        shard, manifest = self.shard, self.manifest
        if not (shard and manifest) or shard.count != ranks.size or shard.servers != layout.servers:
            return False
        homes = {name: table.columns[ROWS].home for name, table in manifest.head.tables.items()}
        stay = all(layout.choose(name, None, home, ()) == home for name, home in homes.items())
        return all(ranks.gather(stay and root.folder(shard, ranks.rank).name in root.shard_names()))


def for_reading(ranks: Ranks, root: Root, layout: Layout) -> tuple[Path, int]:
    """The folder to open, and its turn. That is the whole store unless the shards fit the ranks."""
    survey = _Survey(ranks, root, True, writes=False)
    if survey.shard and not layout.whole and survey.fits(ranks, root, layout):
        return root.folder(survey.shard, ranks.rank), survey.shard.turn
    layout.whole = True
    return root.path, 0


def _keep(ranks: Ranks, root: Root, held: ExitStack) -> bool:
    token, refusals = ranks.gather(random_name())[0], list[LockedError]()

    def take() -> None:
        with storage_errors(root.path):
            try:
                held.enter_context(root.lock(token))
            except LockedError as error:
                refusals.append(error)

    def check() -> None:
        if refusals and not root.is_locked_with(token):
            raise refusals[0]

    ranks.agreed(take)
    ranks.agreed(check)
    return not refusals


def _sources(ranks: Ranks, root: Root, survey: _Survey, held: ExitStack) -> list[Source]:
    sources = {} if survey.plain is None else {root.path: Source(survey.plain)}
    if shard := survey.shard:
        for number in range(shard.count):
            folder = root.folder(shard, number)
            readers = [rank for rank, names in enumerate(survey.names) if folder.name in names]
            if not readers:
                raise shards.missing(root.path, shard, number)
            sources[folder] = Source(readers[0])

    def take() -> None:
        for folder, source in sources.items():
            if source.reader == ranks.rank:
                if shard:  # ranks of a former run may still be there
                    held.enter_context(root.storage.lock(folder))
                source.files = ShardFiles(root.storage, folder, False, shard.turn if shard else 0)

    ranks.agreed(take)
    return list(sources.values())


def for_writing(ranks: Ranks, root: Root, layout: Layout, held: ExitStack) -> tuple[Path, int]:
    """This rank's shard, and its turn. `held` gets the lock that keeps other writers out."""
    keeps = _keep(ranks, root, held)
    survey = _Survey(ranks, root, keeps)
    shard = survey.shard
    if not shard or not survey.fits(ranks, root, layout):
        taken = [int(name.split("-")[1]) for names in survey.names for name in names]
        shard = Shard(max(taken, default=0) + 1, ranks.rank, ranks.size, layout.servers, 0)
        with ExitStack() as briefly:
            sources = _sources(ranks, root, survey, briefly)
            old = survey.manifest or Manifest(ranks.gather(random_name())[0])
            with closing(ShardFiles(root.storage, root.folder(shard, ranks.rank), True)) as target:
                Resharding(ranks, layout, sources, target).run(old, shard)
        shard = replace(shard, turn=1)
    path, final = root.folder(shard, ranks.rank), shard

    def settle() -> None:
        (files := ShardFiles(root.storage, path, True, final.turn)).close()
        if survey.manifest and files.manifest.store != survey.manifest.store:
            raise BadValueError(f"{path} is a shard of another store")

    ranks.agreed(settle)
    ranks.agreed(lambda: root.keep_only(final) if keeps else None)
    return path, shard.turn
