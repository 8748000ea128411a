import itertools
from datetime import datetime, timedelta

import numpy as np
import pytest

import embertier as et
from embertier.formats.interactions import Columns, read_interactions
from embertier.formats.spools import Scratch


def read(folder, files):
    """Each file is a chunk."""
    paths = [folder / f"{number}.csv" for number in range(len(files))]
    for path, rows in zip(paths, files, strict=True):
        path.write_text("\n".join(["user,item,time", *rows]))
    return read_interactions(paths, Columns(), scratch=Scratch(folder, 1)).rows


@pytest.mark.parametrize("form", ["{:%d/%m/%Y}", "{:%m/%d/%Y %H:%M}", "{:%Y%m%d}"])
@pytest.mark.parametrize("last_user", ["7", "007"])
def test_chunks_give_the_order_of_a_plain_sort(tmp_path, form, last_user):
    """Only the last chunk shows what type the ids have, and whether days or months come first."""
    random = np.random.default_rng(0)
    days = [datetime(2020, month, 1) + timedelta(day) for month in (1, 2) for day in range(4)]
    events = [(str(u), i, days[t]) for u, i, t in random.integers(8, size=(299, 3)).tolist()]
    events.append((last_user, 9, datetime(2020, 1, 20)))
    lines = [f"{user},{item},{form.format(time)}" for user, item, time in events]
    rows = read(tmp_path, [lines[at : at + 50] for at in range(0, 300, 50)])
    events.sort(key=lambda event: (event[0], event[2]))
    users = np.repeat(rows.users, np.diff(rows.cuts)).tolist()
    assert users == [int(user) if last_user == "7" else user for user, _, _ in events]
    assert rows.items[rows.taken].tolist() == [item for _, item, _ in events]
    ties = [a[::2] == b[::2] for a, b in itertools.pairwise(events)]
    assert rows.ties.tolist() == [False, *ties]
    assert {path.suffix for path in tmp_path.iterdir()} == {".csv"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,1.23457E+17,5", r"row 3 of .*1\.csv, column 'item'.*rounded"),
        ("1,2,soon", r"row 3 of .*1\.csv, column 'time'"),
    ],
)
def test_a_bad_row_of_a_later_chunk_is_named(tmp_path, row, message):
    with pytest.raises(et.Error, match=message):
        read(tmp_path, [["1,2,3", "1,3,4"], ["2,2,3", row, "2,3,4"]])


def test_numbers_and_dates_are_not_sorted_together(tmp_path):
    with pytest.raises(et.Error, match=r"row 2 of .*1\.csv.*another kind"):
        read(tmp_path, [["1,2,3"], ["2,2,2020-01-01"]])
