import json
import re
import secrets
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import embertier as et
from benchmarks import services
from benchmarks.services import until
from embertier.compat import hps as interface
from embertier.compat.hps import HPS, LookupLayer
from embertier.compat.hps_config import read_config
from tests.expected import assert_same_bits, files_in, rows_for
from tests.processes import ROOT
from tests.serving import Client
from tests.streaming import send

# isort: split
# Without Kafka's client, the import above has skipped this file.
from embertier.stream import messages

KEYS = np.array([3, 2**32 - 1, 0])


def documented(start):
    """The example that begins so."""
    return re.search(rf"```\w*\n({start}.*?)```", (ROOT / "docs/hps.md").read_text(), re.S)[1]


def write_table(folder, dim, salt=0):
    folder.mkdir(parents=True, exist_ok=True)
    KEYS.tofile(folder / "key")
    rows_for(KEYS, dim, salt).tofile(folder / "emb_vector")


@pytest.fixture
def config(tmp_path):
    """Writes a config of two models, in the spelling of Triton's backend."""
    for name, dim in (("a", 4), ("b", 2), ("c", 3)):
        write_table(tmp_path / "model" / name, dim)
    first = {
        "model": secrets.token_hex(4),
        "sparse_files": ["a", "b"],
        "embedding_table_names": ["z", "y"],
    }
    first |= {
        "embedding_vecsize_per_table": ["4", "2"],
        "default_value_for_each_table": ["1.5"],
        "max_batch_size": "64",
    }
    models = [
        first,
        {"model": "second", "sparse_files": [str(tmp_path / "model/c")], "gpucache": "false"},
    ]

    def write(**blocks):
        persistent = {"type": "rocks_db", "path": str(tmp_path / "db")}
        fields = {
            "supportlonglong": "false",
            "models": models,
            "persistent_db": persistent,
            **blocks,
        }
        (tmp_path / "model/hps.json").write_text(json.dumps(fields))
        return tmp_path / "model/hps.json", first["model"]

    return write


def test_the_published_configs_parse_and_the_invalid_one_gets_its_line(data):
    folder = data("hps-configs")
    configs = {
        file.stem: read_config(file) for file in folder.glob("*.json") if "invalid" not in file.name
    }
    assert len(configs) == 4
    assert [(t.dim, t.default) for t in configs["multi_table_sparse_input"].models[0].tables] == [
        (16, 1),
        (32, 1),
    ]
    template = configs["ps_template"]
    assert (template.remote, template.store_dir, template.ram_rows) == (None, None, 15_000_000)
    assert {"volatile_db.address", "models[0].dense_file"} <= set(template.unused)
    invalid = folder / "invalid-as-published.json"
    line = next(i for i, text in enumerate(invalid.read_text().splitlines(), 1) if "= true" in text)
    with pytest.raises(ValueError, match=f"line {line},"):
        read_config(invalid)


def test_folders_are_imported_once_and_again_if_they_change_and_never_touched(
    config, tmp_path, caplog
):
    path, model = config()
    originals = files_in(tmp_path / "model")
    for imports in (3, 0):
        caplog.clear()
        with HPS(path) as hps:
            assert_same_bits(
                hps.lookup(np.uint32([2**32 - 1, 9]), model, 0),
                [rows_for([2**32 - 1], 4)[0], [1.5] * 4],
            )
            assert_same_bits(hps.lookup([9], model, 1), [[0, 0]])
            assert_same_bits(hps.lookup(KEYS, "second", 0), rows_for(KEYS, 3))
        assert caplog.text.count("importing") == imports
    assert "models[0].max_batch_size" in caplog.text
    assert "hit_rate_threshold" not in caplog.text  # the config has none
    assert torch.cuda.is_available() or f"gpucache of {model} is in RAM" in caplog.text
    assert files_in(tmp_path / "model") == originals
    write_table(tmp_path / "model/a", 4, salt=1)
    caplog.clear()
    layer = LookupLayer(path, model, 0, 4)
    assert_same_bits(layer(torch.tensor([[3, 0]])), rows_for([[3, 0]], 4, 1))
    assert caplog.text.count("importing") == 1
    with pytest.raises(ValueError, match="has dim 2, not 4"):
        LookupLayer(path, model, 1, 4)


def test_redis_gets_its_user_and_its_tls_settings(config):
    volatile = {"type": "redis", "address": "a:1;b:2", "user_name": "me", "enable_tls": "true"}
    volatile |= {"tls_ca_certificate": "/cas", "tls_server_name_identification": "cache.test"}
    remote = read_config(config(volatile_db=volatile)[0]).remote
    assert remote == "rediss://me:@a:1,b:2?ssl_ca_certs=/cas&ssl_server_name=cache.test"


def test_a_url_is_no_store_folder(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="URL"):
        HPS(config(persistent_db={"type": "rocksdb", "path": "s3://bucket/db"})[0])
    assert [entry.name for entry in tmp_path.iterdir()] == ["model"]


def test_a_threshold_that_the_config_gives_is_said_to_have_no_effect(config, caplog):
    HPS(config(models=[{"model": "m", "sparse_files": ["a"], "hit_rate_threshold": 0.5}])[0])
    assert "models[0].hit_rate_threshold (lookups are exact)" in caplog.text


@pytest.mark.parametrize(
    ("volatile", "ram", "least", "most"),
    [
        ({}, None, 1, 1),
        ({"type": "parallel_hash", "initial_cache_rate": "0.25"}, None, 0.25, 0.25),
        ({"type": "multi_process_map", "initialize_after_startup": False}, None, 0, 0),
        ({"type": "disable"}, None, 0, 0),
        ({}, "2MiB", 0.3, 0.5),
    ],
)
def test_the_rows_that_a_config_caches_are_there_from_the_start(
    config, tmp_path, volatile, ram, least, most
):
    keys = np.arange(16_000)
    keys.tofile(tmp_path / "model/a/key")
    rows_for(keys, 64).tofile(tmp_path / "model/a/emb_vector")
    models = [{"model": "m", "sparse_files": ["a"], "gpucache": False}]
    persistent = {"type": "rocks", "path": str(tmp_path / "db")}
    with HPS(
        config(models=models, volatile_db=volatile, persistent_db=persistent)[0], ram=ram
    ) as hps:
        assert_same_bits(hps.lookup(keys, "m", 0), rows_for(keys, 64))
        hits = hps._stores["m"].stats()["sparse_embedding0"]["hits"]
    assert least <= hits["ram"] / len(keys) <= most


def test_a_program_written_for_hps_runs_under_its_names(config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def built(folder, dim):
        model = interface.InferenceParams(
            model_name="m",
            max_batchsize=64,
            sparse_model_files=[str(tmp_path / "model" / folder)],
            use_gpu_embedding_cache=False,
            default_value_for_each_table=[2.5],
            i64_input_key=True,
        )
        volatile = interface.VolatileDatabaseParams(interface.DatabaseType_t.hash_map)
        tables = {"m": ["t"]}, {"m": [dim]}, {"m": [1]}
        return interface.ParameterServerConfig(*tables, [model], volatile)

    with HPS(ps_config=built("b", 2)) as hps, HPS(built("c", 3)) as other:
        rows = hps.lookup(h_keys=[3, 9], model_name="m", table_id=0)
        assert_same_bits(rows, [rows_for([3], 2)[0], [2.5, 2.5]])
        assert other._stores["m"].path != hps._stores["m"].path
    with HPS(hps_json_config_file=config()[0]) as hps:
        out = torch.zeros(1, 7)
        hps.lookup_fromdlpack(*map(torch.to_dlpack, (torch.tensor([[3, 0]]), out)), "second", 0)
        assert_same_bits(out[0], np.append(rows_for([3, 0], 3), 0))
        with pytest.raises(ValueError, match="at least 9 values"):
            hps.lookup_fromdlpack(torch.tensor([3, 0, 3]), out, "second", 0)


def test_an_import_of_a_newer_format_is_refused_and_kept(config, tmp_path):
    path, model = config()
    HPS(path).close()
    with et.open(folder := tmp_path / "db/embertier" / model) as store:
        store.commit({"hps": {"format": 2}})
    with pytest.raises(et.Error, match=r"format version 2.*upgrade"):
        HPS(path)
    assert list(et.open(folder, readonly=True)) == ["z", "y"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"model": "m"}, r"models\[0\].sparse_files is missing"),
        ({"model": "m", "sparse_files": ["none"]}, "needs .*none/key"),
        ({"model": "m", "sparse_files": ["a"], "embedding_vecsize_per_table": [5]}, "row of dim 5"),
        ({"model": "m", "sparse_files": ["a"], "gpucache": "perhaps"}, "gpucache has a value"),
        ({"model": "../m", "sparse_files": ["a"]}, "not a valid model name"),
    ],
)
def test_a_wrong_config_names_its_key(config, model, message):
    with pytest.raises(et.Error, match=message):
        HPS(config(models=[model])[0])


@pytest.mark.slow
def test_a_server_takes_redis_and_kafka_from_the_config_and_keeps_its_order_of_tables(
    config, brokers, start_redis, tmp_path
):
    from tests.serving import metric

    redis = start_redis("--requirepass", "p@ss/word")
    volatile = {
        "type": "redis_cluster",
        "address": f"127.0.0.1:{redis.port}",
        "password": "p@ss/word",
    }
    path, model = config(
        volatile_db=volatile, update_source={"type": "kafka_message_queue", "brokers": brokers}
    )
    HPS(path, store_dir=tmp_path / "stores").close()
    write_table(tmp_path / "model/a", 4)  # so that it is now the store's later table
    with services.server("--hps-config", path, "--store-dir", tmp_path / "stores") as server:
        client = Client(server)
        assert_same_bits(
            client.lookup(model, [3], [0])["OUTPUT0"], np.append(rows_for([3], 4), rows_for([0], 2))
        )
        assert list(client.lookup("second", [3])) == ["OUTPUT0", "FOUND", "version"]
        assert metric(server, "remote_up") == 2
        send(
            brokers,
            f"hps_et.{model}.y",
            messages.encode_hps(np.array([7]), np.array([[1, 2]]), "uint32"),
        )
        until(lambda: client.lookup(model, [], [7])["OUTPUT0"].tolist() == [1, 2])
        with HPS(path, store_dir=tmp_path / "stores") as hps:  # it follows, and takes over
            server.kill()
            send(
                brokers,
                f"hps_et.{model}.y",
                messages.encode_hps(np.array([7]), np.array([[3, 4]]), "uint32"),
            )
            until(lambda: hps.lookup([7], model, 1).tolist() == [[3, 4]])


def test_the_documented_model_for_tritons_python_backend(config, monkeypatch):
    """Triton's own module exists only inside its server, so this stands in for the four calls."""
    backend = SimpleNamespace(
        get_input_tensor_by_name=lambda request, name: request[name],
        Tensor=SimpleNamespace(from_dlpack=lambda *pair: pair),
        InferenceResponse=lambda output_tensors=(), error=None: error or dict(output_tensors),
        TritonError=str,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", backend)
    names, (path, model) = {}, config()
    exec(documented("# model.py"), names)
    served, parameters = names["TritonPythonModel"](), {"hps_config": {"string_value": str(path)}}
    served.initialize({"model_name": model, "model_config": json.dumps({"parameters": parameters})})
    good, bad = served.execute(
        [{"KEYS": np.array([[3, 0]]), "NUMKEYS": np.int32([[1, n]])} for n in (1, 2)]
    )
    served.finalize()
    assert_same_bits(good["OUTPUT0"], np.append(rows_for([3], 4), rows_for([0], 2)))
    assert "NUMKEYS" in bad
