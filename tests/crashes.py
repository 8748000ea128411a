"""Kill a real writer with SIGKILL again and again, and check each time that its store is whole.

Half of the writers die at a seeded call to the file system, and the others after a seeded time.
"""

import argparse
import gc
import os
import random
import shutil
import signal
import tempfile
import time
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

import embertier as et
from embertier.store.files import listings
from embertier.store.options import Options
from tests.disks import Faulty
from tests.store.test_crashes import advance, whole_version


def _write_until_killed(path, told, calls, in_pages):
    def count_down(_):
        if next(made) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    made, Options.storage = count(), Faulty(Options.storage, count_down)
    listings.INLINE_SEGMENTS *= not in_pages
    try:
        store = et.open(path, ram="1MiB", threads=1)
        while True:
            advance(store, lambda version: os.write(told, b"%d " % version))
    finally:
        traceback.print_exc()
        os._exit(1)


def crash(folder, crashes, seed):
    """Gives how often the store had the last commit that was reported, and how often the next."""
    dice, outcomes, version, path = random.Random(seed), Counter(), 0, folder / "store"
    with et.open(folder / "warm", ram="1MiB", threads=1) as store:
        for _ in range(4):
            advance(store)
    gc.freeze()
    for number in range(crashes):
        if not number % 21:  # so that both kinds of kill meet the making of a store
            shutil.rmtree(path, ignore_errors=True)
            version = 0
            gc.collect()  # or closed stores pile up, and each fork gets slower
        calls, seconds = (dice.randrange(250), None) if number % 2 else (-1, dice.uniform(0, 0.1))
        in_pages, (heard, told) = dice.random() < 0.5, os.pipe()
        if not (writer := os.fork()):
            _write_until_killed(path, told, calls, in_pages)
        os.close(told)
        if seconds is not None:
            time.sleep(seconds)
            os.kill(writer, signal.SIGKILL)
        assert os.waitpid(writer, 0)[1] == signal.SIGKILL, f"writer {number} has failed"
        with os.fdopen(heard) as lines:
            reported = max([version, *map(int, lines.read().split())])
        outcomes["commits"] -= version
        version = whole_version(path)
        assert version in (reported, reported + 1), f"crash {number} has lost a commit"
        outcomes["reported" if version == reported else "next"] += 1
        outcomes["commits"] += version
    assert outcomes["commits"] > crashes // 10, "the writers die too early to show anything"
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.crashes", description=__doc__)
    parser.add_argument("--crashes", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="crashes-", dir=".") as scratch:
        found = crash(Path(scratch), arguments.crashes, arguments.seed)
    print(
        f"{arguments.crashes:,} crashes among {found['commits']:,} commits. The store opened whole "
        f"at the last reported commit {found['reported']:,} times, and otherwise at the next."
    )
