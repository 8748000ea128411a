"""Timing contenders against each other, and printing the results."""

import statistics
import time
from dataclasses import dataclass


def race(contenders, make_batches, rounds=21, wait=lambda: None):
    """The median seconds that each contender takes for a batch.

    In each round all get the same fresh batches, one contender after the other, and they take
    turns to go first. A first round only warms up.
    """
    seconds = [[] for _ in contenders]
    for turn in range(rounds + 1):
        batches = make_batches()
        for step in range(len(contenders)):
            which = (turn + step) % len(contenders)
            wait()
            began = time.perf_counter()
            for batch in batches:
                contenders[which](batch)
            wait()
            seconds[which].append((time.perf_counter() - began) / len(batches))
    return [statistics.median(taken[1:]) for taken in seconds]


@dataclass
class Result:
    case: str
    peer: str
    ours: float
    theirs: float
    unit: str
    target: float | None
    at_most: bool = False

    def __str__(self):
        ratio = self.ours / self.theirs
        target = ""
        if self.target:
            met = ratio <= self.target if self.at_most else ratio >= self.target
            target = f"{'≤' if self.at_most else '≥'} {self.target}{'' if met else ', missed'}"
        figures = f"{self.ours:.5g} | {self.theirs:.5g} | {self.unit} | {ratio:.2f}"
        return f"| {self.case} | {self.peer} | {figures} | {target} |"


def speed(case, peer, keys, seconds, target):
    ours, theirs = (keys / 1e6 / value for value in seconds)
    return Result(case, peer, ours, theirs, "M keys/s", target)


def report(results):
    print("| Case | Peer | Embertier | Peer's | Unit | Ratio | Target |")
    print("| --- | --- | ---: | ---: | --- | ---: | --- |")
    for result in results:
        print(result, flush=True)
