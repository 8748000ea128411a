import random
import shutil

import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn, optim
from embertier.lightning import CheckpointIO
from tests.processes import ROOT
from tests.training import bits

lightning = pytest.importorskip("lightning")
pytestmark = [
    pytest.mark.filterwarnings("error:this replaces"),
    pytest.mark.filterwarnings("ignore"),
]


class Model(lightning.LightningModule):
    def __init__(self, store, folder=None):
        super().__init__()
        self.save_hyperparameters("folder")  # a Path, which only a pickle could hold
        self.item, self.out = torch.nn.Embedding(20, 4), torch.nn.Linear(4, 1)
        nn.convert(self, store)

    def training_step(self, keys, _):
        rows = torch.dropout(self.item(keys + 10 * self.current_epoch), 0.3, True)
        self.log("score", float(self.current_epoch != 1))
        return (self.out(rows) - random.random() - np.random.rand()).square().mean()

    def configure_optimizers(self):
        both = optim.Combined(optim.AdamW(self, 0.1), torch.optim.AdamW(self.parameters(), 0.1))
        return [both], [torch.optim.lr_scheduler.StepLR(both, 1, 0.8)]


def fit(store, folder, epochs, resume=None, seed=0, **kept):
    lightning.seed_everything(seed, verbose=False)
    model, saver = Model(store, folder), lightning.pytorch.callbacks.ModelCheckpoint(folder, **kept)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"plugins": [CheckpointIO(store)], "callbacks": [saver], "gradient_clip_val": 0.5}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **options, **quiet)
    loader = torch.utils.data.DataLoader(torch.arange(12), 4, shuffle=True)
    trainer.fit(model, nn.lookahead(loader, model), ckpt_path=resume)
    return (bits(store), model.out.weight.tolist()), model, saver


def test_a_run_resumed_from_the_last_or_the_best_has_the_bits_of_an_unbroken_one(tmp_path, path):
    with et.open(tmp_path / "unbroken") as store:
        wanted = fit(store, tmp_path / "a", 4)[0]
    store = et.open(path)
    *_, saver = fit(store, tmp_path / "b", 3, monitor="score", save_top_k=-1)
    store["item"].delete(range(5))
    store._backend.abandon()
    assert saver.best_model_path.endswith("epoch=1-step=6.ckpt")
    moved = (tmp_path / "b/epoch=0-step=3.ckpt").rename(tmp_path / "moved.ckpt")
    with et.open(path) as store:
        for file in (tmp_path / "b/epoch=2-step=9.ckpt", saver.best_model_path, moved):
            assert fit(store, tmp_path / "c", 4, file, seed=5)[0] == wanted


def test_each_file_has_one_tag_and_the_last_is_a_checkpoint_like_any_other(empty, tmp_path):
    _, model, saver = fit(empty, folder := tmp_path / "kept", 4, monitor="score", save_last=True)
    assert (len(list(folder.iterdir())), len(empty.tags)) == (2, 2)
    plugin, reader = CheckpointIO(empty), et.open(empty.path, readonly=True)
    plugin.load_checkpoint(saver.best_model_path)
    reader.refresh()
    nn.load(reader, served := Model(reader))
    best = Model.load_from_checkpoint(saver.best_model_path, store=empty, weights_only=False)
    assert torch.equal(served.out.weight, best.out.weight)
    nn.save(empty, model)
    with pytest.warns(UserWarning, match="not this model's"):
        nn.save(empty, torch.nn.Linear(1, 1))
    (copied := tmp_path / "copy.ckpt").write_bytes((folder / "last.ckpt").read_bytes())
    for file in list(folder.iterdir()):
        plugin.remove_checkpoint(file)
    assert (list(folder.iterdir()), empty.tags) == ([], {})
    with pytest.raises(et.Error, match="has no rows for"):
        plugin.load_checkpoint(copied)


def test_a_save_that_fails_leaves_the_old_file_and_its_rows(empty, tmp_path):
    plugin, file = CheckpointIO(empty, name="ranker"), tmp_path / "files/last.ckpt"
    plugin.save_checkpoint({"epoch": 1}, file)
    with pytest.raises(et.Error, match=r"callbacks\.mine is a set"):
        plugin.save_checkpoint({"epoch": 2, "callbacks": {"mine": {1}}}, file)
    assert (plugin.load_checkpoint(file), list(file.parent.iterdir())) == ({"epoch": 1}, [file])


def test_a_moved_file_and_other_models_keep_their_rows(empty, tmp_path):
    plugin, file = CheckpointIO(empty, name="a"), tmp_path / "files/best.ckpt"
    plugin.save_checkpoint({"epoch": 1}, file)
    moved = file.rename(tmp_path / "kept.ckpt")
    plugin.save_checkpoint({"epoch": 2}, file)
    plugin.remove_checkpoint(file)
    version = nn.save(empty, other := torch.nn.Linear(1, 1), name="b")
    with pytest.warns(UserWarning, match=f"name='b'; the tag 'before-load-{version}'"):
        assert plugin.load_checkpoint(moved) == {"epoch": 1}
    nn.load(empty, back := torch.nn.Linear(1, 1), name="b", tag=f"before-load-{version}")
    assert torch.equal(back.weight, other.weight)
    with pytest.warns(UserWarning, match="not this model's"):
        CheckpointIO(empty, name="b").save_checkpoint({"state_dict": other.state_dict()}, file)


@pytest.mark.parametrize("table", ["item", "prices"])
def test_loading_keeps_rows_that_were_written_since_but_not_those_trained(empty, tmp_path, table):
    *_, saver = fit(empty, tmp_path / "kept", 3, monitor="score")
    plugin, tags = CheckpointIO(empty), empty.tags
    empty.commit()
    for _ in range(2):
        plugin.load_checkpoint(saver.best_model_path)
    assert empty.tags == tags
    empty.create_table(table, 4, exist_ok=True).upsert([99], np.ones((1, 4)))
    tag = f"before-load-{empty.commit()}"
    with pytest.warns(UserWarning, match=f"written to table '{table}'; the tag '{tag}'"):
        plugin.load_checkpoint(saver.best_model_path)
    empty.restore(tag)
    assert empty[table].lookup([99]).tolist() == [[1] * 4]


def test_a_stored_checkpoint_of_format_1_resumes(path, tmp_path):
    shutil.copytree(ROOT / "tests/stores/format-1-lightning", path)
    with et.open(path / "store") as store, et.open(tmp_path / "unbroken") as unbroken:
        resumed = fit(store, tmp_path / "a", 3, path / "epoch=1-step=6.ckpt", seed=5)[1]
        wanted = fit(unbroken, tmp_path / "b", 3)[1]
        keys = store["item"].keys()
        assert np.allclose(store["item"].lookup(keys), unbroken["item"].lookup(keys), atol=1e-4)
        assert torch.allclose(resumed.out.weight, wanted.out.weight, atol=1e-4)
