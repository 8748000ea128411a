"""Traces of keys, as `replay` reads them."""

import numpy as np
import pytest

import embertier as et
from embertier.formats.traces import read_trace


@pytest.mark.parametrize(
    ("content", "key_type", "keys"),
    [
        ("1\n2\n-3\n4\n5", "int", [1, 2, -3, 4, 5]),
        ("\ufeffTrace of May 5\r\nKey\r\n1, 2;-3\r\n\r\n4\t005\r\n", "int", [1, 2, -3, 4, 5]),
        ("007\na b\n\n7\n", "str", ["007", "a b", "7"]),
        (" ".join(map(str, range(300_001))), "int", list(range(300_001))),
        ("Keys\n" + ",".join(map(str, range(300_001))), "int", list(range(300_001))),
        (",key\n0,1001\n1,1008\n", "int", [1001, 1008]),
        ("key,\n1001,\n1008,\n", "int", [1001, 1008]),
        ("time;Key\n17;1001\n18;1008\n", "int", [1001, 1008]),
        ('key\n"a, b"\nc\n', "str", ["a, b", "c"]),
        ("key\na\n \nb\n", "str", ["a", "b"]),
        ('{"key": 5, "at": 1}\n{"key": 6, "at": 2}\n', "int", [5, 6]),
    ],
    ids=[
        "plain",
        "untidy",
        "strings",
        "one long line",
        "one long line under a title",
        "pandas",
        "trailing commas",
        "columns",
        "quoted",
        "a line of spaces",
        "JSON lines",
    ],
)
def test_a_trace_comes_in_whole_batches(tmp_path, content, key_type, keys):
    (tmp_path / "a.txt").write_bytes(content.encode())
    np.save(tmp_path / "a.npy", keys)
    size = len(keys) // 2
    for name in ("a.txt", "a.npy"):
        batches = [batch.tolist() for batch in read_trace(tmp_path / name, key_type, size)]
        assert batches == [keys[i : i + size] for i in range(0, len(keys), size)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time,item\n1,2\n", "name the keys"),
        ("1::3::5\n", "table cut at ::"),
        (",0\n0,5\n", "index=False"),
        ('"1,001"\n', "thousands"),
    ],
)
def test_a_trace_that_may_hold_more_than_keys_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(et.Error, match=message):
        list(read_trace(tmp_path / "a.csv", "int", 9))
