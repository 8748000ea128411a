"""The two-tower model of a store's version, and whom it is asked about."""

from typing import Any, NamedTuple

import numpy as np

from embertier.api.keys import as_keys
from embertier.api.store import Store
from embertier.errors import BadValueError, check_format
from embertier.kernels.layout import Array
from embertier.recommender.histories import Histories
from embertier.recommender.seen import Seen
from embertier.recommender.tower import Tower

META_KEY, FORMAT = "two_tower", 2
USERS, ITEMS = "user", "item"  # the tables
TOWER = "tower.npz"  # a file of the commit
TRAIN_ANEW = "train it anew into another --store"


def finished_run(store: Store) -> dict[str, Any]:
    if not (run := store.meta.get(META_KEY)):
        raise BadValueError(f"{store.path} has no retrieval model; make one with `train two-tower`")
    check_format("the model", run["format"], FORMAT)
    if not run["ready"]:
        raise BadValueError(f"the training of {store.path} has not ended; go on with --resume")
    return dict(run)


def popular_vector(dim: int) -> Array:
    return np.eye(1, dim, dim - 1, dtype=np.float32).ravel()


class Askers(NamedTuple):
    vectors: Array
    past: Histories
    are_strangers: Array  # of whom the model knows nothing, so that they get the popular items


class Recommender:
    def __init__(self, store: Store, earlier: "Recommender | None" = None) -> None:
        self.run, self._store = finished_run(store), store
        self.seen: Seen = Seen(store, earlier.seen if earlier else None)
        settings = self.run["settings"]
        if self.run["format"] == 1:
            self.tower = Tower.fading(settings["decay"], settings["history"])
        else:
            self.tower = Tower.decoded(store.read_file(TOWER))

    def askers(self, users: Any, given: Histories | None, or_popular: bool, cure: str) -> Askers:
        """Each is a user, or a history, or a user who has since taken the items of a history.

        Strangers are refused with the `cure`, unless `or_popular`.
        """
        store = self._store
        if users is None:
            assert given is not None
            past = Histories.nothing(len(given))
        else:
            keys = as_keys(users, store[USERS].key_type)
            past = self.seen.of(keys.flat)
        are_known = past.lengths > 0
        if given is None:
            vectors = store[USERS].lookup(keys.flat)
        else:
            given = given.only(store[ITEMS].find(given.keys)[1])
            are_known |= given.lengths > 0
            vectors = self.tower.vectors(store[ITEMS], past := past.then(given))
        if not are_known.all():
            if self.tower.turn is None and or_popular:
                raise BadValueError(f"this model has no popular items; {TRAIN_ANEW}")
            if not or_popular:
                cure = "" if self.tower.turn is None else f"; for the popular items, {cure}"
                if users is None:
                    raise BadValueError(f"the log had no item of that history{cure}")
                user = keys.shown(int(np.argmin(are_known)))
                raise BadValueError(f"the log had no user {user!r:.60}{cure}")
            vectors[~are_known] = popular_vector(vectors.shape[1])
        return Askers(vectors, past, ~are_known)
