import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import embertier as et
from embertier.cli.main import app
from embertier.formats.synthetic import write_clicks
from tests.processes import command, json_of
from tests.training import bits

SMALL = "--bottom", "16", "--top", "32", "--dim", "8"


def call(*arguments):
    """A command in this process, which spares importing torch again."""
    line = [*map(str, arguments), "--json"]
    return json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for seed, (name, rows) in enumerate([("train.tsv", 20_000), ("eval.tsv", 4000)]):
        write_clicks(folder / name, rows, seed)
    return folder / "train.tsv", folder / "eval.tsv"


def model_in(path):
    with et.open(path, readonly=True) as store:
        from safetensors.numpy import load

        tensors = load(store.read_file("checkpoint.safetensors"))
        return bits(store), {k: v.tobytes() for k, v in tensors.items() if "store_state" not in k}


@pytest.mark.slow
def test_the_defaults_learn_real_clicks_and_predict_on_any_form(data, path):
    train, held_out = data("criteo/kaggle-train.tsv"), data("criteo/kaggle-eval.tsv")
    result = json_of("train", "dlrm", train, "--store", path, "--eval", held_out)
    assert result["auc"] >= 0.74
    scores = np.array(call("predict", path, held_out)["scores"])
    labels = np.array([line[0] == "1" for line in held_out.read_text().splitlines()])
    assert -np.log(np.where(labels, scores, 1 - scores)).mean() == pytest.approx(result["log_loss"])
    assert (scores[labels, None] > scores[~labels]).mean() == pytest.approx(result["auc"], abs=1e-4)
    forms = [
        call("predict", path, log)["scores"]
        for log in (train, data("criteo/kaggle-header-crlf.csv"))
    ]
    assert np.allclose(forms[0][:1999], forms[1], atol=1e-6)
    assert (
        len(command("predict", path, data("criteo/kaggle-unlabelled.tsv")).stdout.split()) == 2000
    )


@pytest.mark.slow
def test_a_run_that_is_killed_and_interrupted_ends_with_the_same_bits(logs, tmp_path):
    line = ["train", "dlrm", logs[0], *SMALL, "--epochs", 2, "--min-count", 2, "--expire-after", 90]
    line += ["--dtype", "float16", "--batch-size", 128, "--resume", "--store"]
    assert json_of(*line, tmp_path / "unbroken")["auc"] is None
    path, version = tmp_path / "broken", 0
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        arguments = [*line, path, "--ram", "1MiB", "--checkpoint-every", 13]
        with subprocess.Popen(
            [sys.executable, "-m", "embertier", *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            goal = version + 4
            while version < goal and process.poll() is None:
                time.sleep(0.02)
                if (path / "MANIFEST").exists():
                    version = et.open(path, readonly=True).version
            process.send_signal(number)
            messages = process.communicate()[1]
        assert process.returncode == (130 if number == signal.SIGINT else -number)
        assert ("Go on with --resume" in messages) == (number == signal.SIGINT)
    assert json_of(*line, path, "--threads", 1)["rows"] == 40_000
    assert model_in(path) == model_in(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [(), ("--hogwild", 3), ("--interaction", "dcn", "--hash-rows", 5000)]
)
def test_each_way_of_training_learns(logs, path, options):
    result = call("train", "dlrm", logs[0], "--store", path, "--eval", logs[1], *options)
    assert (result["auc"] > 0.68, result["rows"]) == (True, 20_000)
    assert bool(result["collision_rate"]) == ("--hash-rows" in options)


@pytest.mark.slow
def test_the_best_epoch_is_kept_and_a_run_can_go_on(logs, path):
    line = "train", "dlrm", logs[1], "--store", path, "--eval", logs[0], "--lr", 0.2
    first = call(*line)
    scores = call("predict", path, logs[1])
    with pytest.raises(et.Error, match="pass --resume"):
        call(*line)
    with pytest.raises(et.Error, match="--dim 16, not 4"):
        call(*line, "--resume", "--dim", 4)
    assert call(*line, "--resume")["auc"] == first["auc"]
    assert call(*line, "--resume", "--epochs", 3)["log_loss"] > first["log_loss"]  # it overfits
    assert (
        call("predict", path, logs[1], "--at", "best") == scores != call("predict", path, logs[1])
    )
    assert call("train", "dlrm", logs[0], "--store", path, "--resume")["rows"] == 32_000


def test_a_log_of_lists_with_no_dense_column(tmp_path, path):
    tags = np.random.default_rng(0).integers(0, 9, (6000, 2))
    lines = [f"{int(0 in row)},note {i},t{row[0]}|t{row[1]}\n" for i, row in enumerate(tags)]
    (tmp_path / "log.csv").write_text("Bought,note,../tags [x]\n" + "".join(lines))
    (tmp_path / "new.csv").write_text("../tags [x]\nt3|t0\nt1\nt2|t5|unknown\n")
    call(
        "train",
        "dlrm",
        tmp_path / "log.csv",
        "--store",
        path,
        "--label",
        "bought",
        "--ignore",
        "note",
    )
    assert np.round(call("predict", path, tmp_path / "new.csv")["scores"]).tolist() == [1, 0, 0]


def test_a_mistake_is_one_message_and_leaves_no_store(logs, tmp_path, path):
    (tmp_path / "bad.tsv").write_text(logs[1].read_text() + "maybe\t1\n")
    result = command("train", "dlrm", tmp_path / "bad.tsv", "--store", path)
    assert (result.returncode, result.stdout, path.exists()) == (1, "", False)
    assert result.stderr.endswith(
        "bad.tsv, column 'label': the label is 'maybe'; expected 0 or 1, true or false, "
        "or yes or no\n"
    )
    assert "row 4001" in result.stderr
