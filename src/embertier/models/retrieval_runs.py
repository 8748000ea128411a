"""A first run of the two-tower model, which can be resumed, and an update with later events."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np

from embertier.api.store import Store
from embertier.errors import BadValueError, Error, check_format
from embertier.formats.interactions import Interactions
from embertier.kernels.layout import Array
from embertier.models import judging
from embertier.models.pairs import Lesson
from embertier.models.retrieval import MOST_TESTS, POPULAR_ITEMS, Attributes, Position, Training
from embertier.models.saving import check_same_settings
from embertier.models.two_tower import Settings
from embertier.recommender import seen
from embertier.recommender.logs import Log, Piece, key_type
from embertier.recommender.scores import TOP, Cases
from embertier.recommender.stored import (
    FORMAT,
    ITEMS,
    META_KEY,
    TOWER,
    USERS,
    Recommender,
    popular_vector,
)
from embertier.recommender.tower import Tower

_LEAST_EPOCHS, _MOST_EPOCHS, _AIM_PAIRS, _UPDATE_EPOCHS = 2, 12, 24_000_000, 2
_LEAST_BATCH, _AIM_STEPS = 32, 64
_MOST_VALIDATED, _SAMPLE = 25_000, 512
_REPEAT_SHARE, _REMEMBERED_LOGS = 0.01, 400


def _fingerprint(log: Log) -> int:
    return log.checksum() ^ log.rows.time_checksum


class Run(Training):
    """Each user's last item is kept for the test, unless `has_later` events take its place.

    The basket before that is kept to choose the weights of popularity and of repeats.
    """

    def __init__(
        self,
        store: Store,
        data: Interactions,
        given: dict[str, Any],
        epochs: int | None,
        resume: bool,
        attributes: Attributes = None,
        has_later: bool = False,
    ) -> None:
        super().__init__(store, data)
        saved, launch = store.meta.get(META_KEY), self._team.launch()
        self._attributes, self._is_old = attributes, saved is not None and saved["format"] == 1
        self._log = log = Log(data.rows, has_baskets=not self._is_old)
        self._tested = saved.get("holds_last", True) if saved else not has_later
        if saved:
            resume = resume or self._team.has_restarted(saved)
            _check_resumable(saved, given, log.checksum(), resume, has_later)
        elif taken := {ITEMS, USERS} & {*store}:
            raise BadValueError(f"{store.path} has a table {taken.pop()!r}; use another --store")
        if np.diff(data.rows.cuts).max() < 2 + self._tested:
            least = "three" if self._tested else "two"
            raise BadValueError(
                f"no user has {least} items, so there is nothing to learn; see --user"
            )
        settings = Settings(**saved["settings"] if saved else given)
        self._make_pairs(map(self._lesson, log.pieces()), np.sort(log.item_keys), settings)
        if saved:
            self._record, self.position = {**saved, "launch": launch}, Position(**saved["position"])
            self.position.epochs = epochs or self.position.epochs
            self._make_model(settings, is_saved=True)
        else:
            self._begin(given, epochs)
            self._record["launch"] = launch

    def _begin(self, given: dict[str, Any], epochs: int | None) -> None:
        pairs, items = self._pairs, self._data.rows.items
        size = min(max(pairs.size // _AIM_STEPS, _LEAST_BATCH), Settings.batch_size)
        settings = Settings(**{"batch_size": size, **given})
        usual = min(max(_AIM_PAIRS // max(pairs.size, 1), _LEAST_EPOCHS), _MOST_EPOCHS)
        self.position = Position(self._log.checksum(), epochs or usual)
        self._record = {
            "format": FORMAT,
            "settings": asdict(settings),
            "columns": self._data.columns,
            "holds_last": self._tested,
            "has_repeats": bool(pairs.new_users.sum() <= (1 - _REPEAT_SHARE) * pairs.events),
            "logs": [_fingerprint(self._log)],
            "updates": 0,
        }
        self._store.create_table(ITEMS, settings.dim, key_type=key_type(items))
        self._make_model(settings, is_saved=False)
        self._add_items(items)

    def _split(self, piece: Piece) -> tuple[Array, Array]:
        """For each user, how many items are learnt from, and how many are not for the test."""
        logged, known = piece.logged, piece.logged.lengths - self._tested
        places = np.arange(len(logged.keys))
        begins = np.maximum.accumulate(np.where(logged.opens, places, 0))
        learnt = begins[logged.cuts[:-1] + (known - 1).clip(0)] - logged.cuts[:-1]
        is_held = self._tested | piece.every(self._log.step_for(_MOST_VALIDATED))
        return np.where(is_held & (learnt > 1) & (not self._is_old), learnt, known), known

    def _lesson(self, piece: Piece) -> Lesson:
        return Lesson(piece.logged.cut(0, self._split(piece)[0]), np.zeros_like(piece.numbers))

    def _validation(self) -> Iterator[Cases]:
        for piece in self._log.pieces():
            (learnt, known), step = self._split(piece), self._log.step_for(_MOST_VALIDATED)
            cases = Cases(piece.logged.cut(0, learnt), piece.logged.cut(learnt, known))
            yield cases.of(np.flatnonzero(piece.every(step) & (learnt < known)))

    def _checkpoint(self) -> None:
        self._save({}, ready=False, position=asdict(self.position))

    def finish(self, later: Interactions | None) -> dict[str, Any]:
        tower, log = self.tuned(), self._log
        if later:
            return self._judged_on(later, self._ranked(self.store_model(tower)))
        tests = (piece.last_items(piece.every(log.step_for(MOST_TESTS))) for piece in log.pieces())
        scores = self._judged(tower, tests, self._ranked(self._pairs.new_users))
        self.store_model(tower)
        return scores

    def _ranked(self, counts: Array) -> Array:
        return self._pairs.items[np.argsort(-counts, kind="stable")[:POPULAR_ITEMS]]

    def tuned(self) -> Tower:
        """Build the index, in which nothing that is held out counts yet."""
        store, tower, attributes = self._store, self.model.tower(), self._attributes
        self._checkpoint()
        self._count_users(self._pairs.new_users)
        if attributes and store._backend.indexes.metric(ITEMS):
            store.drop_index(ITEMS)  # with the attributes of an earlier file
        store.create_index(ITEMS, "cosine" if self._is_old else "dot", attributes, exist_ok=True)
        index, has_repeats = self._settled_index(), self._record.get("has_repeats", False)
        if not self._is_old:
            tower = judging.tuned(tower, index, self._team, self._validation, has_repeats)
        self._calibrate(tower)
        return tower

    def _calibrate(self, tower: Tower) -> None:
        index, step = self._store.index(ITEMS), self._log.step_for(_SAMPLE)
        pasts = (piece.logged.of(np.flatnonzero(piece.every(step))) for piece in self._log.pieces())
        sample = np.concatenate([tower.vectors(index.table, past) for past in pasts])
        if index.table.dim > 1 and not sample[:, :-1].any():
            raise Error("the rows have grown out of all bounds; train anew with a lower --lr")
        index.calibrate(sample if sample.any() else sample + 1, TOP)

    def store_model(self, tower: Tower) -> Array:
        """Popularity and users' vectors now take in all events. Gives each item's users."""
        store, log, counts = self._store, self._log, np.zeros_like(self._pairs.new_users)
        for piece in log.pieces():
            np.add.at(counts, self._pairs.numbers(piece.logged.keys[piece.logged.firsts()[0]]), 1)
        self._count_users(counts)
        index, users = self._settled_index(), key_type(log.rows.users)
        store.create_table(USERS, index.table.dim, key_type=users, exist_ok=True)
        for piece in log.pieces():
            self._put_users(tower, piece.numbers, piece.logged)
        files = seen.files_for(((p.users, p.logged) for p in log.pieces()), whole=self._is_old)
        last = dict(islice(files, 1))
        for name, content in files:  # so that only two are in memory
            store.commit(files={name: content})
        last |= {} if self._is_old else {TOWER: tower.encoded()}
        self._save(last, ready=True, position=asdict(self.position))
        return counts


def _check_resumable(
    saved: dict[str, Any], given: dict[str, Any], checksum: int, resume: bool, has_later: bool
) -> None:
    check_format("the model", saved["format"], FORMAT)
    if not resume:
        raise BadValueError(
            "the store has a model; pass --resume to go on with the same events, --update to add "
            "later ones, or use another --store"
        )
    if saved.get("updates"):
        raise BadValueError("the model has been updated since that run, so only --update goes on")
    if saved["position"]["data"] != checksum:
        raise BadValueError(
            "the run was on other interactions or columns; give those, or add later ones with "
            "--update"
        )
    if not (saved.get("holds_last", True) or has_later):
        raise BadValueError("the run kept no item for a test; give its --eval again")
    check_same_settings(given, saved["settings"])


class Update(Training):
    """It makes one commit. The user tower's weights stay, so that other users' vectors can too."""

    def __init__(
        self,
        store: Store,
        data: Interactions,
        given: dict[str, Any],
        epochs: int | None,
        attributes: Attributes,
        has_later: bool,
    ) -> None:
        super().__init__(store, data)
        self._stored, self._log = Recommender(store), Log(data.rows)
        run, log, table = self._stored.run, self._log, store[ITEMS]
        check_same_settings(given, run["settings"])
        if (fingerprint := _fingerprint(log)) in run["logs"]:
            raise BadValueError("the model has these very events already; give only new ones")
        logs = [*run["logs"], fingerprint][-_REMEMBERED_LOGS:]
        self._record = {**run, "logs": logs, "updates": run["updates"] + 1}
        self._salt, settings = [run["updates"] + 1], Settings(**run["settings"])
        self.position = Position(0, epochs or _UPDATE_EPOCHS)
        self._make_model(settings, is_saved=True)
        if attributes:
            store.index(ITEMS).set_attributes(attributes)
        self._scores = None if has_later else self._judged_on(data, self._popular())
        items = np.union1d(known := table.keys(), log.item_keys)

        def lesson(piece: Piece) -> Lesson:
            """Without the items that were deleted, which training would bring back."""
            keys = piece.stored.keys
            stored = piece.stored.only(items[np.searchsorted(items, keys) % len(items)] == keys)
            return Lesson(stored.then(piece.logged), stored.lengths)

        self._make_pairs(map(lesson, log.pieces(self._stored.seen)), items, settings)
        self._add_items(data.rows.items[~np.isin(log.item_keys, known)])
        for weights in self.model.parameters(recurse=False):
            weights.requires_grad_(False)

    def _popular(self) -> Array:
        index = self._store.index(ITEMS)
        hits = index.search(popular_vector(index.table.dim), POPULAR_ITEMS, 1)
        return np.asarray(hits.keys[0, : hits.counts[0]])

    def _checkpoint(self) -> None:
        """An update that is stopped leaves nothing."""

    def finish(self, later: Interactions | None) -> dict[str, Any]:
        stored, log = self._stored, self._log
        self._count_users(self._pairs.new_users, are_more=True)
        for piece in log.pieces(stored.seen):
            self._put_users(stored.tower, piece.numbers, piece.stored.then(piece.logged))
        self._settled_index()
        self._save(stored.seen.added((p.users, p.logged) for p in log.pieces(stored.seen)))
        return self._judged_on(later, self._popular()) if later else self._scores or {}
