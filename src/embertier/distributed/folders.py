"""Finding each rank's shard: as it is, after a crash, or anew from another layout.

Ranks may share a folder or have one each. One rank for each folder, its keeper, holds its lock.
"""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from embertier.distributed.layout import Layout
from embertier.distributed.ranks import Ranks
from embertier.distributed.resharding import Resharding, Source
from embertier.errors import BadValueError, LockedError, storage_errors
from embertier.store.files import shards
from embertier.store.files.folder import DATA, Folder
from embertier.store.files.folder_lock import LOCK, lock
from embertier.store.files.manifest import ROWS, Manifest, Shard, dump, load_manifest, random_name
from embertier.store.files.shards import MANIFEST
from embertier.store.upkeep.hotset import HOT


class _Survey:
    """What all ranks find in their folders."""

    def __init__(self, ranks: Ranks, root: Path, looks: bool) -> None:
        def look() -> tuple[list[bytes], list[str]]:
            if not looks:
                return [], []
            plain = [shards.read(root)[0]] if (root / MANIFEST).exists() else []
            names = [own.name for own in shards.folders_in(root)]
            return list(map(dump, plain + shards.survey(root))), names

        reports = ranks.agreed(look)
        self.names = [names for _, names in reports]
        found = [(r, load_manifest(t, root)) for r, (texts, _) in enumerate(reports) for t in texts]
        self.plain = next((rank for rank, own in found if not own.shard), None)
        self.shard = (
            None if self.plain is not None else shards.newest(own.shard for _, own in found)
        )
        self.manifest = next((own for _, own in found if own.shard == self.shard), None)
        if self.manifest:
            shards.check_superseded(root, self.manifest, (own for _, own in found))

    def fits(self, ranks: Ranks, root: Path, layout: Layout, servers: int) -> bool:
        """Whether each rank has a shard that it can use as it is."""
        shard, manifest = self.shard, self.manifest
        if not shard or not manifest or (shard.count, shard.servers) != (ranks.size, servers):
            return False
        homes = {name: own.columns[ROWS].home for name, own in manifest.head.tables.items()}
        stay = all(layout.choose(name, None, home, ()) == home for name, home in homes.items())
        return all(ranks.gather(stay and _folder(root, shard, ranks.rank).exists()))


def _folder(root: Path, shard: Shard, number: int) -> Path:
    return root / shards.name_of(shard.generation, number)


def for_reading(ranks: Ranks, root: Path, layout: Layout, servers: int) -> tuple[Path, int]:
    """The folder to open, and its turn. That is the whole store unless the shards fit the ranks."""
    survey = _Survey(ranks, root, True)
    if survey.shard and not layout.whole and survey.fits(ranks, root, layout, servers):
        return _folder(root, survey.shard, ranks.rank), survey.shard.turn
    layout.whole = True
    return root, 0


def _keep(ranks: Ranks, root: Path, held: ExitStack) -> bool:
    token, refusals = ranks.gather(random_name())[0], list[LockedError]()

    def take() -> None:
        with storage_errors(root):
            Folder.check_kind(root, True)
            root.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(lock(root, token))
            except LockedError as error:
                refusals.append(error)

    def check() -> None:
        if refusals and not (root / LOCK).read_text(errors="replace").endswith(token):
            raise refusals[0]

    ranks.agreed(take)
    ranks.agreed(check)
    return not refusals


def _sources(ranks: Ranks, root: Path, survey: _Survey, held: ExitStack) -> list[Source]:
    places: list[tuple[Any, Path]] = [(survey.plain, root)] if survey.plain is not None else []
    for number in range(((shard := survey.shard) and shard.count) or 0):
        assert shard
        folder = _folder(root, shard, number)
        readers = [rank for rank, names in enumerate(survey.names) if folder.name in names]
        if not readers:
            raise shards.missing(root, shard, number)
        places.append((readers[0], folder))
    sources = [Source(reader, None) for reader, _ in places]

    def take() -> None:
        for source, (_, folder) in zip(sources, places, strict=True):
            if source.reader == ranks.rank:
                if shard:  # ranks of a former run may still be there
                    held.enter_context(lock(folder))
                source.folder = Folder(folder, False, shard.turn if shard else 0)

    ranks.agreed(take)
    return sources


def _tidy(root: Path, shard: Shard, folder: Folder) -> None:
    """Remove what the shards have replaced. The manifest goes first, and for good."""
    with storage_errors(root):
        folder.sync(root)
        folder.sync(root.parent)
        for name in (MANIFEST, HOT):
            (root / name).unlink(missing_ok=True)
        folder.sync(root)
        with suppress(FileNotFoundError):
            shutil.rmtree(root / DATA)
    shards.remove(root, keep=shard)


def for_writing(
    ranks: Ranks, root: Path, layout: Layout, servers: int, held: ExitStack
) -> tuple[Path, int]:
    """This rank's shard, and its turn. `held` gets the lock that keeps other writers out."""
    keeps = _keep(ranks, root, held)
    survey = _Survey(ranks, root, keeps)
    shard = survey.shard
    if not shard or not survey.fits(ranks, root, layout, servers):
        taken = [int(name.split("-")[1]) for names in survey.names for name in names]
        shard = Shard(max(taken, default=0) + 1, ranks.rank, ranks.size, servers, 0)
        with ExitStack() as briefly:
            sources = _sources(ranks, root, survey, briefly)
            old = survey.manifest or Manifest(ranks.gather(random_name())[0])
            target = Folder(_folder(root, shard, ranks.rank), True)
            briefly.callback(target.unlock)
            Resharding(ranks, layout, sources, target).run(old, shard)
        shard = replace(shard, turn=1)
    path, final = _folder(root, shard, ranks.rank), shard

    def settle() -> None:
        (folder := Folder(path, True, final.turn)).unlock()
        if survey.manifest and folder.manifest.store != survey.manifest.store:
            raise BadValueError(f"{path} is a shard of another store")

    ranks.agreed(settle)
    ranks.agreed(lambda: _tidy(root, final, Folder(path, False)) if keeps else None)
    return path, shard.turn
