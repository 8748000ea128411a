"""Searching for each table's smallest dtype that keeps a model within its budget."""

from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import Any

from embertier.plan.evaluators import Change

CONFIDENCE, LEAST_SAMPLES = 0.95, 100
Dtypes = dict[str, str]


class Search:
    """`options` has each table's dtypes from the widest down, and the largest table comes first.

    All tables go down together as far as they can, and then each alone. A candidate passes if the
    upper bound of each loss is within its budget. The bounds share their risk among the most
    candidates that one search can try (Bonferroni).
    """

    def __init__(
        self,
        options: Mapping[str, list[str]],
        budgets: Mapping[str, float],
        compare: Callable[[Dtypes], dict[str, Change]],
    ) -> None:
        self._options, self._budgets, self._compare = options, budgets, compare
        self._levels = max(map(len, options.values()), default=1)
        self.most = max(self._levels - 1 + sum(len(dtypes) - 1 for dtypes in options.values()), 1)
        self._z = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / self.most / len(budgets))
        self.trials: list[dict[str, Any]] = []

    def trial(self, dtypes: Dtypes) -> dict[str, Any]:
        if known := [trial for trial in self.trials if trial["dtypes"] == dtypes]:
            return known[0]
        errors = {
            name: {**change._asdict(), "bound": change.loss + self._z * change.deviation}
            for name, change in self._compare(dtypes).items()
        }
        passed, plausible = (
            all(errors[name][what] <= budget for name, budget in self._budgets.items())
            for what in ("bound", "loss")
        )
        verdict = "passed" if passed else "too small to tell" if plausible else "failed"
        self.trials.append({"dtypes": dtypes, "errors": errors, "verdict": verdict})
        return self.trials[-1]

    def _passes(self, dtypes: Dtypes) -> bool:
        return bool(self.trial(dtypes)["verdict"] == "passed")

    def run(self) -> Dtypes:
        chosen = {name: dtypes[0] for name, dtypes in self._options.items()}
        for level in range(1, self._levels):
            lower = {name: dtypes[: level + 1][-1] for name, dtypes in self._options.items()}
            chosen = lower if self._passes(lower) else chosen
        for name, dtypes in self._options.items():
            smaller = dtypes[: dtypes.index(chosen[name]) : -1]
            chosen = next(filter(self._passes, (chosen | {name: one} for one in smaller)), chosen)
        return chosen
