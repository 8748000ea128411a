"""What every command that reads files takes, and what it says of them."""

import csv
import json

import pytest
from typer.testing import CliRunner

import embertier as et
from embertier.cli.main import app


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_import_and_replay_take_a_format_and_an_encoding(path, tmp_path):
    vectors, keys = tmp_path / "a.data", tmp_path / "keys.txt"
    vectors.write_text("Prices\nid;x;y\ncafé;0,5;1\n", "cp1252")
    keys.write_text("café\nthé\n", "cp1252")
    _, told = run("import", path, "t", vectors, "--format", ".CSV", "--encoding", "cp1252")
    assert told.count(f"Reading {vectors} as text from line 2, cut at semicolons, with the ") == 1
    assert run("lookup", path, "t", "café")[0]["rows"] == [[0.5, 1]]
    assert run("replay", path, "t", keys, "--encoding", "cp1252")[0]["hits"]["missing"] == 1
    with pytest.raises(et.Error, match="--encoding 'zip' is unknown"):
        run("import", path, "t", vectors, "--encoding", "zip")


def test_plan_names_the_encoding_before_it_asks_for_a_dim(tmp_path):
    (log := tmp_path / "a.csv").write_text("label,ad\n1,7\n", "utf-16")
    with pytest.raises(et.Error, match=r"line 1 is not UTF-8 .* --encoding"):
        run("plan", log, "--machine", "h100")


def test_an_export_warns_of_formulas_and_can_escape_them(path, tmp_path):
    keys, file = ["=1+1", "@a", "-5", "b"], tmp_path / "a.csv"
    with et.open(path) as store:
        store.create_table("t", 1, key_type="str").upsert(keys, [[0.5]] * 4)

    def exported():
        return sorted(row[0] for row in [*csv.reader(file.read_text().splitlines())][1:])

    assert "run 2 of the keys as formulas" in run("export", path, "t", file)[1]
    assert exported() == sorted(keys)
    assert "formulas" not in run("export", path, "t", file, "--escape-formulas")[1]
    assert exported() == ["'=1+1", "'@a", "-5", "b"]


@pytest.mark.slow
def test_a_click_log_in_another_encoding_is_trained_on_scored_and_planned(path, tmp_path):
    content = "label,tags\n" + "1,é b\n0,c\n" * 4
    (log := tmp_path / "a.log").write_text(content, "utf-16")
    (clean := tmp_path / "a.csv").write_text(content, "utf-8")
    flags = "--encoding", "utf-16", "--format", "csv"
    run("train", "dlrm", log, "--store", path, "--eval", log, "--lists", "tags", *flags)
    with et.open(path, readonly=True) as store:
        assert store["tags"].find(et.hash_keys(["é", "b", "c"]))[1].all()
    scores, told = run("predict", path, log, *flags)
    assert (scores, told.count("Reading")) == (run("predict", path, clean)[0], 1)
    assert f"Reading {log} as text" in run("plan", log, "--machine", "h100", *flags)[1]


@pytest.mark.slow
def test_items_with_no_header_get_their_names_from_a_flag(path, tmp_path):
    log, items = tmp_path / "log.txt", tmp_path / "items.dat"
    log.write_text("ann tin oak\nbo tin oak café\n", "latin-1")
    items.write_text("café::Café Nord\ntin::Tin Cup\n", "latin-1")
    line = "train", "two-tower", log, "--store", path, "--items", items, "--encoding", "latin-1"
    with pytest.raises(et.Error, match="no header; name its columns with --items-columns"):
        run(*line)
    with pytest.raises(et.Error, match="give --items-columns all 2 columns"):
        run(*line, "--items-columns", "id")
    run(*line, "--items-columns", "id,title", "--format", "sequences", "--dim", 4)
    assert run("recommend", path, "--user", "ann")[0]["attributes"] == {"title": ["Café Nord"]}


def test_predictions_go_to_a_file_that_is_whole_or_not_there(path, tmp_path):
    (log := tmp_path / "log.csv").write_text("label,id\n" + "0,a\n1,b\n" * 20)
    run("train", "dlrm", log, "--store", path)
    out = tmp_path / "scores.csv"
    assert run("predict", path, log, "--out", out)[0] == {"rows": 40}
    header, *scores = out.read_text().split()
    assert header == "score"
    assert list(map(float, scores)) == pytest.approx(run("predict", path, log)[0]["scores"])
    for target, message in [
        (log, "the log itself"),
        (path / "a.csv", "inside"),
        ("a.x", "ends in"),
    ]:
        with pytest.raises(et.Error, match=message):
            run("predict", path, log, "--out", target)
    log.write_text("label,id\n0,a\n1,b,c,d\n")
    with pytest.raises(et.Error):
        run("predict", path, log, "--out", out)
    assert out.read_text().split()[1:] == scores
