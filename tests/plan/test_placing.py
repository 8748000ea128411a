import json

import numpy as np
import pytest
from typer.testing import CliRunner

import embertier as et
from benchmarks import planning
from embertier import plan
from embertier.cli.main import app
from embertier.formats.synthetic import write_clicks
from embertier.plan import descriptions
from tests.cli.test_train import SMALL, call

GIB = 1 << 30


def described(folder, tables, **more):
    lines = [f"{name} = {json.dumps(value)}" for name, value in more.items()]
    for table in tables:
        lines += ["[[tables]]", *(f"{name} = {json.dumps(value)}" for name, value in table.items())]
    (folder / "work.toml").write_text("\n".join(lines))
    return folder / "work.toml"


@pytest.mark.parametrize("kind", ["steady", "drifting", "movielens"])
def test_the_hit_rate_is_that_of_replay(tmp_path, data, kind):
    if kind == "movielens":
        keys, dim = planning.movielens(data("movielens/ratings.csv")), 256
    else:
        keys, dim = getattr(planning, kind)(200_000, 600_000), 32
    store, trace = planning.prepare(tmp_path, keys, dim)
    for ram in ("1MiB", "4MiB", "1GiB"):
        given = "--dim", dim, "--ram", ram, "--machine", "cpu-server", "--out", tmp_path / "plan"
        result = call("plan", trace, *given)
        hits = call("replay", store, "item", trace, "--plan", tmp_path / "plan")["hits"]
        assert result["hit_rate"]["ram"] == pytest.approx(hits["ram"] / len(keys), abs=0.02)
    table = result["tables"]["item"]
    assert table["rows"] == len(np.unique(keys))
    assert (table["drift"] < 0.03) == (kind == "steady")
    assert table["curve"] == sorted(table["curve"])


def test_a_sample_of_many_keys_gives_their_number_and_skew(tmp_path):
    np.save(tmp_path / "keys.npy", keys := planning.steady(10**9, 3_000_000))
    table = plan.place(tmp_path / "keys.npy", dim=8, machine="cpu-server")["tables"]["item"]
    assert table["rows"] == pytest.approx(len(np.unique(keys)), rel=0.02)
    assert table["skew"] == pytest.approx(1.05, abs=0.1)
    distinct = np.mean([len(set(batch)) for batch in keys[: 4096 * 99].reshape(-1, 4096).tolist()])
    assert table["distinct_per_batch"] == pytest.approx(distinct, rel=0.01)


@pytest.mark.parametrize(
    ("gib", "kind", "hosts", "gpus"),
    [(10, "gpu", 1, 1), (120, "hybrid", 1, 1), (1300, "hybrid", 1, 3), (4000, "hybrid", 3, 8)],
)
def test_the_closest_level_fills_first(tmp_path, gib, kind, hosts, gpus):
    work = described(tmp_path, [{"rows": gib * GIB // 550 // 100, "dim": 128, "count": 100}])
    result = plan.place(work, machine="h100-cluster")
    assert (result["kind"], result["hosts"], result["gpus"]) == (kind, hosts, gpus)
    assert [layout["kind"] for layout in result["alternatives"]][:4] == [
        "gpu",
        "hybrid",
        "host",
        "servers",
    ]
    assert sum(result["hit_rate"].values()) == pytest.approx(1)
    assert not result["machine"]["measured"]


def test_what_does_not_fit_names_the_tier_and_the_bytes():
    with pytest.raises(ValueError, match=r"the disk tier lacks [\d,]{17,} bytes"):
        plan.place("ten-terabytes", machine="h100")
    with pytest.raises(ValueError, match=r"as gpu: the gpu tier lacks \d\d,\d{3},\d{3},\d{3} b"):
        plan.place("mlperf-dlrm-dcnv2", machine="h100", choose="gpu")


def test_precision_falls_only_as_far_as_brings_rows_closer():
    result = plan.place("mlperf-dlrm-dcnv2", machine="h100", training=False, min_dtype="int8")
    dtypes = {table["dtype"] for table in result["tables"].values() if table["rows"] < 10**7}
    assert (result["kind"], dtypes) == ("gpu", {"float32"})
    assert sum(table["rows"] for table in result["tables"].values()) == 204_184_588


def test_more_memory_is_said_to_help_only_where_it_would():
    tight, roomy = (
        plan.place("criteo-kaggle", machine="cpu-server", ram=n) for n in (1 << 23, 8 * GIB)
    )
    assert (tight["kind"], roomy["kind"]) == ("disk", "host")
    assert tight["next"]["ram_gib"]["hit_rate"]["ram"] > tight["hit_rate"]["ram"] + 0.05
    assert tight["next"]["ram_gib"]["speedup"] > 1.05
    assert roomy["next"]["ram_gib"]["speedup"] == pytest.approx(1)


@pytest.mark.parametrize("machine", descriptions.shipped("machines"))
def test_every_plan_opens_and_answers(tmp_path, path, machine):
    made = 0
    for work in descriptions.shipped("workloads"):
        for choose in ("gpu", "hybrid", "host", "servers", "disk"):
            try:
                result = plan.place(work, machine=machine, choose=choose)
            except ValueError as error:
                assert "tier lacks" in str(error)  # noqa: PT017
                continue
            (tmp_path / "plan").write_text(json.dumps(result["plan"]))
            with et.open(path, placement=tmp_path / "plan") as store:
                table = store.create_table(f"{next(iter(result['tables']))}", 2, exist_ok=True)
                table.upsert([made := made + 1], [[made, 0]])
                assert table.lookup([made]).tolist() == [[made, 0]]
    assert made >= 4


def test_a_log_is_planned_and_trained_by_its_plan(tmp_path, path):
    write_clicks(log := tmp_path / "log.tsv", 5000, 0)
    given = "--dim", 8, "--ram", "2MiB", "--dtype", "bfloat16", "--out", tmp_path / "plan"
    result = call("plan", log, *given)
    assert (result["mode"], result["machine"]["measured"]) == ("training", True)
    call("train", "dlrm", log, "--store", path, "--plan", tmp_path / "plan", *SMALL[:4])
    with et.open(path, readonly=True) as store:
        assert {name: (len(store[name]), store[name].dim, store[name].dtype) for name in store} == {
            name: (table["rows"], 8, "bfloat16") for name, table in result["tables"].items()
        }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tables = 3", "needs a"),
        ("[[tables]]\nrows = 5", "lacks dim"),
        ("[[tables]]\nrows = -5\ndim = 4", "rows of t1"),
        ("[[tables]]\nrows = 5\ndim = 4\nskwe = 1", "has 'skwe'"),
        ("[[tables]]\nrows = 5\ndim = 4\ncount = 99999", "count of"),
        ("format = 2", "has format 2"),
        ("rows: 5", "not TOML"),
    ],
)
def test_a_bad_description_names_its_fault(tmp_path, text, message):
    (tmp_path / "work.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        plan.place(tmp_path / "work.toml", machine="h100")


def test_a_report_stands_alone_and_keeps_names_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    name = r"<script>alert(1)</script> $\frac$"
    work = described(tmp_path, [{"rows": 10**6, "dim": 8, "count": 2}], name=name)
    call("plan", work, "--machine", "zion", "--report", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("src=") == page.count('src="data:image/svg') == 3
    assert "never measured" in page


def test_a_sweep_measures_each_shape_and_leaves_nothing(tmp_path):
    pytest.importorskip("matplotlib")
    axes = "--hash-size", 9000, "--sparse-features", "2,3", "--batch-size", 64, "--mlp", "8x1"
    axes += "--placement", "host,disk:10%"
    result = call("sweep", *axes, "--seconds", 0, "--folder", tmp_path, "--report", tmp_path / "r")
    assert [run["varied"] for run in result["runs"]] == ["base", "sparse_features", "placement"]
    for run in result["runs"]:
        assert all(run["stage_seconds"][n] > 0 for n in ("lookup", "dense", "gradients", "update"))
        assert run["predicted_step_seconds"] > 0
    assert [file.name for file in tmp_path.iterdir()] == ["r"]
    with pytest.raises(ValueError, match="a placement is"):
        plan.sweep(placement=["cloud"], folder=tmp_path)


def test_figures_that_cannot_be_meant_are_refused(tmp_path):
    np.save(trace := tmp_path / "keys.npy", np.arange(100))
    with pytest.raises(ValueError, match="has 100 keys"):
        plan.place(trace, dim=8, rows=5, machine="cpu-server")
    (machine := tmp_path / "m.toml").write_text('[host]\nmemory = "8GB"\nnetwork = "100Gb"')
    with pytest.raises(ValueError, match="may be bits"):
        plan.place(trace, dim=8, machine=machine)


@pytest.mark.parametrize("bits", [8, 1])
def test_an_index_takes_its_share_of_the_budget(tmp_path, empty, bits):
    random = np.random.default_rng(0)
    np.save(trace := tmp_path / "keys.npy", random.integers(20_000, size=100_000))
    empty.create_table("t", 64).upsert(np.arange(20_000), random.normal(size=(20_000, 64)))
    real = empty.create_index("t", bits=bits).stats()["bytes"]
    given = {"dim": 64, "rows": 20_000, "ram": "6MiB", "machine": "cpu-server"}
    plain, indexed = (plan.place(trace, index_bits=n, **given) for n in (None, bits))
    assert indexed["index"]["bytes"] == pytest.approx({t: real[t] for t in ("ram", "disk")}, 0.1)
    assert indexed["hit_rate"]["ram"] < plain["hit_rate"]["ram"]


def test_a_plan_opens_with_its_verdict(tmp_path):
    line = "plan", "ten-terabytes", "--machine", "8xh100", "--report", str(tmp_path / "plan.html")
    fits, speed, limit, change = CliRunner().invoke(app, line).stdout.splitlines()[:4]
    assert fits.startswith("Does it fit? Yes, on 1 host, 1 GPU, with all rows on SSD")
    assert "never measured" in speed
    assert limit.startswith("What limits it? Memory capacity")
    assert change.startswith("What to change? One more GPU would be 2.")
    assert (
        '</h1>\n<p class="verdict"><b>Does it fit?</b> Yes' in (tmp_path / "plan.html").read_text()
    )


@pytest.mark.parametrize(("uses", "rows"), [(10_000, 4), (1_000_000, 5000)])
def test_a_samples_cold_start_is_not_blamed_on_the_disk(tmp_path, uses, rows):
    np.save(trace := tmp_path / "keys.npy", np.arange(uses) % rows)
    shown = CliRunner().invoke(app, ["plan", str(trace), "--dim", "64", "--machine", "cpu-server"])
    assert "Its rows take 1" in shown.stdout
    assert "GPU's budget" not in shown.stdout
    assert f"Yes, for the {rows:,} rows that this sample uses" in shown.stdout
    assert "What limits it? Only the cold start" in shown.stdout
