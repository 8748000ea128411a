"""Whole histories, with crashes, on both backends."""

import pytest

from benchmarks.launching import on_ranks
from tests.histories import MOVES, live

DISKS = pytest.mark.parametrize("in_memory", [True, False], ids=["power cuts", "real files"])


@DISKS
def test_a_local_store(tmp_path, in_memory):
    seeds = range(4) if in_memory else [4]
    assert live(0, 0, tmp_path, seeds, in_memory, 150).keys() == {*MOVES, "lost"}


@pytest.mark.slow
@DISKS
def test_a_store_of_two_shards(tmp_path, in_memory):
    seeds = [5, 6] if in_memory else [7]
    for seen in on_ranks(2, live, tmp_path, seeds, in_memory, 150):
        assert seen.keys() == {*MOVES, "lost"}
