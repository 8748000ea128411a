import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import embertier as et
from embertier.cli.main import app
from tests.cli.test_train import call
from tests.expected import assert_holds, assert_same_bits, files_in, fill, rows_for
from tests.processes import command, json_of


def test_real_vectors_are_imported_and_a_real_trace_is_replayed(path, tmp_path, data):
    vectors = data("beauty/item-vectors.npy")
    lines = data("beauty/sequences.txt").read_text().splitlines()
    sequences = [line.split(maxsplit=1)[1] for line in lines]  # each line begins with its user
    (tmp_path / "items.txt").write_text("\n".join(sequences))
    trace = np.array(" ".join(sequences).split(), np.int64)

    imported = json_of("import", path, "item", vectors)
    assert (imported["rows"], imported["dim"]) == (12_103, 64)
    replayed = json_of("replay", path, "item", tmp_path / "items.txt", "--ram", "1MiB")
    assert replayed["hits"]["ram"] + replayed["hits"]["disk"] == len(trace)
    assert min(replayed["hits"]["ram"], replayed["hits"]["disk"], replayed["keys_per_second"]) > 0
    with et.open(path, ram="1MiB", readonly=True) as store:
        for keys in np.array_split(trace, 50):
            assert_same_bits(store["item"].lookup(keys), np.load(vectors)[keys])


def test_a_store_from_import_to_snapshot(path, tmp_path):
    keys, file, name = np.array([-1, 7]), tmp_path / "a.npz", "[b]item"
    for salt in (0, 1):
        np.savez(file, key=keys, row=rows_for(keys, 4, salt))
        assert json_of("import", path, name, file, "--threads", 1)["version"] == salt + 1
        assert command("tag", path, f"v{salt}").returncode == 0
    assert json_of("restore", path, "v0") == {"version": 3}
    assert json_of("lookup", path, name, -1, "007", 8) == {
        "rows": [*rows_for(keys, 4).tolist(), [0] * 4],
        "found": [True, True, False],
    }
    assert json_of("tag", path, "v1", "--delete")["tags"] == {"v0": 1}
    sizes = json_of("compact", path)
    assert sizes["bytes_after"] < sizes["bytes_before"]
    json_of("snapshot", path, tmp_path / "copy")
    assert json_of("verify", tmp_path / "copy")["ok"]
    assert name in command("info", tmp_path / "copy").stdout
    assert json_of("export", tmp_path / "copy", name, file) == {"rows": 2, "dim": 4}
    assert_same_bits(np.load(file)["row"], rows_for(np.load(file)["key"], 4))


def test_a_failed_import_changes_nothing(path, tmp_path):
    rows = np.ones((300_000, 8), np.float32)
    rows[-1] = np.nan
    np.save(tmp_path / "bad.npy", rows)
    assert command("import", path / "new", "t", tmp_path / "bad.npy", "--ram", "1MiB").returncode
    assert not path.exists()
    with et.open(path) as store:
        fill(store, "t", [1, 2])
    before = files_in(path / "data")
    assert "row 300000" in command("import", path, "t", tmp_path / "bad.npy", "--ram", "1M").stderr
    assert files_in(path / "data") == before
    assert_holds(et.open(path, readonly=True)["t"], [1, 2])


@pytest.mark.parametrize("line", ["import {} t {}", "train dlrm --store {} {}"])
def test_a_mistyped_file_leaves_a_sharded_store_as_it_is(path, tmp_path, line):
    shards = next((Path(__file__).parents[1] / "stores").rglob("shard-*-0")).parent
    before = files_in(shutil.copytree(shards, path))
    with pytest.raises(ValueError, match=r"absent\.csv"):
        CliRunner().invoke(app, line.format(path, tmp_path / "absent.csv"), catch_exceptions=False)
    assert files_in(path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lookup STORE other 1", "no table 'other'"),
        ("lookup STORE t one", "integer keys"),
        ("compact STORE-typo", "no store"),
        ("restore STORE best", "no tag"),
        ("info STORE --ram 5", "minimum"),
        ("export STORE t STORE/a.csv", "inside the store"),
        ("replay STORE t STORE/absent.txt", "absent.txt"),
        ("import STORE t STORE/MANIFEST --dtype int3", "dtype"),
    ],
)
def test_a_mistake_is_one_message(path, line, message):
    with et.open(path) as store:
        fill(store, "t", [1])
    result = command(*line.replace("STORE", str(path)).split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert [entry.name for entry in path.parent.iterdir()] == ["store"]


def test_without_its_extras_the_demo_reads_a_table_ten_times_its_budget(monkeypatch):
    from tests.cli.test_train import call

    monkeypatch.setitem(sys.modules, "embertier.cli.story", None)
    result = call("demo", "--ram", "2MiB")
    assert result["table_bytes"] == 10 * result["ram_bytes"]
    hits = result["lookups"]["hits"]
    assert hits["ram"] > hits["disk"] > hits["missing"] == 0


@pytest.mark.slow
def test_the_demo_trains_compresses_serves_and_shows_a_change():
    result = json_of("demo", "--ram", "1MiB")
    assert result["training"]["table_bytes"] >= 10 * result["ram_bytes"]
    small, served = result["compression"], result["serving"]
    assert small["bytes_after"] <= small["bytes_before"] / 2
    assert small["errors"]["recall"]["after"] > 0.1  # and 0.001 by chance
    assert served["after"][0] == served["before"][-1] != served["before"][0]


def test_samples_can_be_written_twice_but_never_over_a_users_file(tmp_path):
    assert call("samples", tmp_path / "a") == call("samples", tmp_path / "a")
    (own := tmp_path / "ratings.csv").write_text("mine")
    with pytest.raises(ValueError, match=r"ratings\.csv exists and differs"):
        call("samples", tmp_path)
    assert (own.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 2)


def test_an_import_makes_an_index_and_refuses_another_metric_before_it_reads(path, tmp_path):
    np.save(file := tmp_path / "rows.npy", np.eye(4))
    call("import", path, "t", file, "--index", "cosine")
    assert et.open(path, readonly=True).index("t").metric == "cosine"
    file.write_text("damaged")
    with pytest.raises(ValueError, match="is by cosine, not dot"):
        call("import", path, "t", file, "--index", "dot")
