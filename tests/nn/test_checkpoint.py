import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn, optim
from tests.expected import content, files_in, fill
from tests.training import bits, train


class Run:
    def __init__(self, store, seed=0, **options):
        torch.manual_seed(seed)
        table = store.create_table("t", 8, "bfloat16", exist_ok=True)
        self.store, self.model = store, self.model_on(table, **options)
        dense = torch.optim.Adam(self.model.parameters(), 0.1)
        self.both = optim.Combined(optim.Adam(self.model, 0.1), dense)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.both, [2, 5])
        self.parts = store, self.model, self.both, self.scheduler, torch.default_generator

    @staticmethod
    def model_on(table, **options):
        layer = nn.Embedding(table, **options)
        return torch.nn.Sequential(layer, torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def train(self, steps):
        for _ in range(steps):
            train(self.model, self.both, torch.randint(50, (20,)))
            self.scheduler.step()
        return bits(self.store), self.model[2].weight.tolist()


def test_a_loaded_run_goes_on_with_the_same_bits(tmp_path):
    with et.open(tmp_path / "unbroken") as store:
        wanted = Run(store).train(7)
    with et.open(tmp_path / "broken") as store:
        (run := Run(store)).train(3)
        nn.save(*run.parts, meta={"step": 3}, tag="best")
    with et.open(tmp_path / "broken") as store:
        run = Run(store, seed=9)
        for tag in (None, None, "best"):
            assert nn.load(*run.parts, tag=tag) == {"step": 3}
            assert run.train(4) == wanted
        nn.save(*run.parts, meta={"step": 7})
        store.compact()
        run.train(1)
        nn.load(*run.parts, tag="best")
        assert run.train(4) == wanted


def test_a_state_dict_names_its_rows_and_refuses_others(empty, tmp_path):
    (run := Run(empty)).train(2)
    state = run.model.state_dict()
    assert (list(state), state["0.store_state"].numel()) == (
        ["0.store_state", "2.weight", "2.bias"],
        3,
    )
    empty.commit(tag="then")
    empty.compact()
    empty.snapshot(tmp_path / "copy", optimizer_state=False)
    for store in (empty, et.open(tmp_path / "copy")):
        Run(store).model.load_state_dict(state)
    for change, undo in [
        (lambda: run.train(1), empty.rollback),
        (lambda: empty["t"].delete(range(50)), empty.rollback),
        (
            lambda: (fill(empty, "t", [1], dtype="bfloat16"), empty.commit()),
            lambda: empty.restore("then"),
        ),
    ]:
        change()
        with pytest.raises(et.Error, match=r"other rows.*nn\.load"):
            run.model.load_state_dict(state, strict=False)
        undo()
        run.model.load_state_dict(state)
    with pytest.raises(et.Error, match="another table of that name"):
        Run(et.open(tmp_path / "other")).model.load_state_dict(state)
    with pytest.raises(et.Error, match="hash_rows=None"):
        Run(empty, hash_rows=9).model.load_state_dict(state)


def test_a_load_that_cannot_succeed_loses_nothing(empty):
    run = Run(empty)
    with pytest.raises(KeyError, match="no model"):
        nn.load(*run.parts)
    nn.save(*run.parts)
    run.train(1)
    empty.commit()
    before = run.train(1)
    with pytest.raises(et.Error, match="other rows"):
        nn.load(*run.parts)
    with pytest.raises(et.Error, match="another model"):
        nn.load(empty, run.model[:1])
    with pytest.raises(et.Error, match="has the state of"):
        nn.load(empty, run.model, run.scheduler)
    with pytest.raises(et.Error, match=r"not of.*embertier\.SGD"):
        nn.load(empty, run.model, optim.Combined(optim.SGD(run.model), run.both.optimizers[1]))
    assert run.train(0) == before
    nn.load(*run.parts, strict=False)
    assert run.train(0)[1] != before[1]


def test_a_checkpoint_writes_only_what_changed(empty):
    layer = nn.Embedding(fill(empty, "t", range(50_000)))
    optimizer = optim.Adagrad(layer)
    first, before = nn.save(empty, layer, optimizer), files_in(empty.path)
    layer([9])
    train(layer, optimizer, [3, 4, 3])
    nn.save(empty, layer, optimizer)
    assert (
        sum(len(data) for name, data in files_in(empty.path).items() if name not in before) < 2000
    )
    assert sorted(np.concatenate([batch[0] for batch in layer.table.changes(first)])) == [3, 4]


def test_state_can_arrive_later_and_stay_out_of_readers_and_snapshots(path, tmp_path):
    def segments():
        return {name: len(data) for name, data in files_in(copy).items() if name.endswith(".seg")}

    copy, keys = tmp_path / "copy", np.arange(4000)
    with et.open(path, ram="1MiB") as store:
        layer = nn.Embedding(fill(store, "t", keys, 64), min_count=2)
        store.commit(tag="imported")
        reader, imported, earlier = et.open(path, readonly=True), bits(store), {}
        for kind, batch in ((optim.Adam, keys[:900]), (optim.Adagrad, keys[-900:] + 9)):
            train(layer, kind(layer), batch)
            store.commit()
            store.snapshot(copy, optimizer_state=False)
            assert earlier.items() < (earlier := segments()).items()
            reader.refresh()
            for other in (reader, et.open(copy, readonly=True)):
                other.verify()
                assert np.array_equal(other["t"].lookup(keys), content(store["t"])[1])
        assert sum(earlier.values()) < 1.1 * (4000 + 1800) * 276
        assert reader.stats()["t"]["bytes"]["ram"] < 4000 * 300
        trained = bits(store)
        store.compact()
        assert bits(store) == trained
        store.restore("imported")
        assert bits(store) == imported


@pytest.mark.filterwarnings("error")
def test_rows_that_change_outside_training_do_not_stop_a_load(empty):
    (run := Run(empty)).train(1)
    nn.save(*run.parts)
    fill(empty, "t", [1000], dtype="bfloat16").delete(empty["t"].sample(1))
    empty.commit()
    before = bits(empty)
    nn.load(*(again := Run(empty, seed=1)).parts)
    assert again.train(0) == (before, run.train(0)[1])


@pytest.mark.filterwarnings("error")
def test_models_have_names_and_none_replaces_another_in_silence(empty):
    models = {name: torch.nn.Linear(2, 2) for name in ("tower", "ranker", None)}
    for name, model in [*models.items()] * 2:
        nn.save(empty, model, name=name, meta={"of": name})
    for name, model in models.items():
        other = torch.nn.Linear(2, 2)
        assert nn.load(empty, other, name=name) == {"of": name}
        assert torch.equal(other.weight, model.weight)
        nn.save(empty, other, name=name)
    with pytest.warns(UserWarning, match="give each a name="):
        nn.save(empty, models["tower"])
    with pytest.raises(KeyError, match="it has name='tower', name='ranker', name=None"):
        nn.load(empty, models["tower"], name="other")


@pytest.mark.filterwarnings("error")
def test_a_refresh_moves_rows_and_weights_together_or_not_at_all(empty):
    def answer(model):
        return model.eval()(torch.arange(60)).tolist()

    def step(**options):
        run.model.train()
        run.train(1)
        return nn.save(empty, run.model, **options)

    run = Run(empty)
    step(name="m")
    reader = et.open(empty.path, readonly=True)
    nn.load(reader, served := Run.model_on(reader["t"]), name="m")
    assert (step(name="m"), answer(run.model)) == (nn.refresh(reader, served), answer(served))
    fill(empty, "t", [55], dtype="bfloat16")
    assert (empty.commit(), answer(run.model)) == (nn.refresh(reader, served), answer(served))
    kept = reader.version, answer(served)
    step(name="other")  # the rows are trained on, but this model is not saved
    assert (nn.refresh(reader, served), answer(served)) == kept
    with pytest.warns(UserWarning, match="not this model's"):
        nn.save(empty, run.model[:1], name="m")
    with pytest.raises(et.Error, match="another model"):
        nn.refresh(reader, served)
    assert (reader.version, answer(served)) == kept
    reader.refresh()
    with pytest.warns(UserWarning, match=r"without this model.*nn\.refresh"):
        answer(served)


def test_a_checkpoint_with_the_names_of_ddp_loads_into_the_bare_model(empty):
    nn.save(empty, torch.nn.ModuleDict({"module": (model := torch.nn.Linear(2, 2))}))
    nn.load(empty, bare := torch.nn.Linear(2, 2))
    assert torch.equal(bare.weight, model.weight)
