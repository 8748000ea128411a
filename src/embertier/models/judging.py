"""Choosing a tower's last weights on held-out baskets, and scoring it beside simple baselines."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from embertier.api.index import Index
from embertier.kernels.layout import Array
from embertier.models.team import Team
from embertier.recommender.scores import MEASURES, TOP, Cases, Scores, most_popular, most_taken
from embertier.recommender.tower import Tower

_POPULARITY = 0.25, 0.0, 0.5, 1.0, 1.5, 2.0, 4.0  # of equal ones, the first is chosen
_REPEATS = 0.0, 0.3, 1.0, 3.0, 10.0
_DEPTHS = {"popularity": 2 * TOP, "repeats": TOP}  # ten unseen items have too few hits to choose by


def _best(tower: Tower, name: str, index: Index, team: Team, tests: Iterable[Cases]) -> Tower:
    scores = Scores()
    choices: tuple[Any, ...] = _POPULARITY if name == "popularity" else _REPEATS
    for cases in tests:
        cases = cases.of(team.part(len(cases.past)))
        vectors = tower.vectors(index.table, cases.past)
        for choice in choices:
            tried = replace(tower, **{name: choice})
            vectors[:, -1] = tried.popularity
            asked = vectors, cases.past, _DEPTHS[name], 1, name == "repeats"
            found = tried.search(index, *asked, rescore=False)
            scores.add(choice, cases, found)
    means = scores.means(team.total)[0]
    choice = max(means, key=lambda choice: means[choice]["precision_at_10"], default=choices[0])
    return replace(tower, **{name: choice})


def tuned(
    tower: Tower, index: Index, team: Team, tests: Callable[[], Iterable[Cases]], has_repeats: bool
) -> Tower:
    """`tests` gives the cases anew each time that it is called."""
    tower = _best(tower, "popularity", index, team, tests())
    return _best(tower, "repeats", index, team, tests()) if has_repeats else tower


def judged(
    tower: Tower, index: Index, team: Team, tests: Iterable[Cases], ranked: Array, has_repeats: bool
) -> dict[str, Any]:
    """`ranked` has the popular items. With no case, the scores are None."""
    scores = Scores()
    for cases in tests:
        past, _ = cases = cases.of(team.part(len(cases.past)))
        vectors = tower.vectors(index.table, past)
        for way, recall in ("exact", 1), ("search", 0.95):
            scores.add(way, cases, tower.search(index, vectors, past, TOP, recall))
        scores.add("int8", cases, tower.search(index, vectors, past, TOP, 1, rescore=False))
        scores.add("popularity", cases, most_popular(ranked, past))
        if has_repeats:
            scores.add("with_repeats", cases, tower.search(index, vectors, past, TOP, 1, True))
            scores.add("most_bought", cases, most_taken(past))
    means, users = scores.means(team.total)
    result: dict[str, Any] = means.get("exact") or dict.fromkeys(MEASURES)
    for way in "search", "int8":
        result[f"{way}_hit_rate_at_10"] = means[way]["hit_rate_at_10"] if users else None
    result |= {way: means.get(way) for way in ("popularity", "with_repeats", "most_bought")}
    return result | {"tested_users": users}
