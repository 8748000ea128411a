"""The files, stores and variables that the manual's examples take for granted. All is synthetic."""

import json
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch

import embertier as et
from benchmarks.clicks import write_clicks
from embertier import distributed, nn, optim
from embertier.formats.synthetic import write_interactions
from tests.cli.test_train import call
from tests.expected import rows_for

KEYS = np.arange(300)
ROWS = rows_for(KEYS, 64)


def write_files():
    for seed, name in enumerate(["clicks.tsv", "held-out.tsv", "tuesday.tsv", "new.csv"]):
        write_clicks(Path(name), 150, seed)
    for day in range(3):
        write_clicks(Path(f"day_{day}.gz"), 150, day)
    for seed, name in enumerate(["ratings.csv", "next-week.csv", "today.csv"]):
        write_interactions(Path(name), 30, 100, 8, seed)
    pd = pytest.importorskip("pandas")
    pd.DataFrame({"movieId": KEYS, "genres": "Western|Drama"}).to_csv("movies.csv", index=False)
    pd.DataFrame({"key": KEYS, "row": list(ROWS)}).to_parquet("items.parquet")
    torch.save({"model.item.weight": torch.tensor(ROWS)}, "checkpoint.pt")
    np.savetxt("vectors.tsv", np.c_[ROWS, KEYS], ["%f"] * 64 + ["%d"], "\t")
    np.savetxt("keys.txt", KEYS, "%d")
    np.save("keys.npy", KEYS)
    np.save("vectors.npy", ROWS)
    Path("table").mkdir()
    KEYS.tofile("table/key")
    rows_for(KEYS, 128).tofile("table/emb_vector")
    Path("hps.json").write_text(
        json.dumps({"models": [{"model": "dlrm", "sparse_files": ["table"]}]})
    )


def write_tables(name):
    with et.open(name) as store:
        for table in ("item", "user", "country", "archive")[: 2 if name == "model" else 4]:
            store.create_table(table, 64).upsert(KEYS, ROWS)
        columns = {"key": KEYS, "year": 1800 + KEYS, "genres": [["Drama"]] * len(KEYS)}
        store.create_index("item", attributes=columns)
        store.commit()
        store.tag("live")


def write_click_model(name):
    call("train", "dlrm", "clicks.tsv", "--store", name)


def build(store):
    layer = nn.EmbeddingBag(store.create_table("item", 16, exist_ok=True))
    model = torch.nn.Sequential(layer, torch.nn.Linear(16, 1))
    return model, optim.Combined(optim.SGD(model), torch.optim.SGD(model.parameters()))


class Names(dict):
    """An example's variables. Those that it does not set are made when it asks."""

    et, np, nn, optim, torch, distributed = et, np, nn, optim, torch, distributed
    keys = other_keys = user_ids = KEYS[:2]
    offsets, keys_2d, rows, queries = [0, 1, 2], KEYS[:4].reshape(2, 2), ROWS[:2], ROWS[:2]
    build = staticmethod(build)
    content, version, step = b"content", 0, 1
    loader = this_ranks_batches = [torch.arange(2)[None]] * 3
    dense, features = torch.rand(2, 13), {"item": keys, "user": keys}

    def __missing__(self, name):
        if name not in vars(Names):
            raise KeyError(name)
        return getattr(self, name)

    @cached_property
    def store(self):
        shutil.rmtree("given", ignore_errors=True)
        write_tables("given")
        return et.open("given")

    @cached_property
    def index(self):
        return self.store.index("item")

    @cached_property
    def items(self):
        return self.store["item"]

    @cached_property
    def model(self):
        return nn.EmbeddingBag(self.items)

    @cached_property
    def optimizer(self):
        return optim.SGD(self.model)

    @cached_property
    def scheduler(self):
        return torch.optim.lr_scheduler.StepLR(self.optimizer, 1)

    @cached_property
    def ebc(self):
        return nn.EmbeddingBagCollection([self.items, self.store["user"]])

    @cached_property
    def torchrec(self):
        import torchrec.models.dlrm

        return torchrec

    @cached_property
    def torchrec_ebc(self):
        config = self.torchrec.EmbeddingBagConfig(10, 64, name="ad", feature_names=["ad"])
        return self.torchrec.EmbeddingBagCollection([config])

    def end(self):
        for value in [*dict.values(self), *vars(self).values()]:
            if isinstance(value, et.Store):
                value._backend.abandon()
