"""The layers under torch.compile and torch.export."""

import shutil

import pytest
import torch

import embertier as et
from embertier import nn, optim
from tests.expected import fill, rows_for
from tests.processes import run
from tests.training import bits, train

KEYS = torch.tensor([[0, 3, 3], [99, 0, 1]])


class Everything(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        torch.manual_seed(0)
        t, u = fill(store, "t", range(20), default=0.5), fill(store, "u", range(20))
        self.rows, self.bags = (
            nn.Embedding(t, padding_idx=0),
            nn.EmbeddingBag(fill(store, "h", range(9)), hash_rows=9),
        )
        self.many = nn.EmbeddingBagCollection([t, u], mode={"t": "mean"})
        self.sequences, self.out = nn.EmbeddingCollection([t]), torch.nn.Linear(8, 1)
        self.theirs = nn.convert(torch.nn.EmbeddingBag(100, 8), store)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, keys):
        flat, cuts = keys.flatten(), torch.arange(keys.shape[0] + 1) * keys.shape[1]
        parts = [self.rows(keys).sum(1), self.bags(flat, cuts, flat * self.scale)]
        parts += self.many({"u": (flat, cuts), "t": keys[:, 0]}).values()
        parts += self.many(torch.cat([keys, keys + 1])).split(8, 1)
        parts += [self.sequences({"t": keys})["t"][:, 1], self.theirs(flat, cuts[:-1])]
        return self.out(sum(parts))


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_in_eval_mode_a_model_is_one_graph_that_reads_the_newest_rows(empty, backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    model = Everything(empty).eval()
    compiled, before = torch.compile(model, fullgraph=True, dynamic=True, backend=backend), []
    for salt, keys in enumerate([KEYS, KEYS.repeat(3, 1), KEYS]):
        fill(empty, "t", range(20), salt=salt, default=0.5)
        with torch.no_grad():
            torch.testing.assert_close(compiled(keys), model(keys))
        before.append(len(empty["t"]))
    assert before == [20] * 3


@pytest.mark.parametrize("training", [False, True])
def test_compiled_steps_under_autocast_give_eagers_bits(tmp_path, training):
    results = []
    for compiles in (False, True):
        with et.open(tmp_path / str(compiles)) as store:
            model = Everything(store).train(training)
            both = optim.Combined(optim.SGD(model, 0.01), torch.optim.SGD(model.parameters(), 0.01))
            options = {"backend": "aot_eager", "fullgraph": not training}
            call = torch.compile(model, **options) if compiles else model
            for _ in range(2):
                train(torch.autocast("cpu")(call), both, KEYS)
            results.append((bits(store), model.out.weight.tolist(), model.scale.item()))
    assert results[0] == results[1]


def test_a_jagged_batch_is_compiled_whole(empty):
    torchrec = pytest.importorskip("torchrec")
    layer = nn.EmbeddingBagCollection([fill(empty, name, range(9)) for name in "tu"]).eval()

    def pooled(keys, offsets):
        return layer(torchrec.KeyedJaggedTensor(["u", "t"], keys, offsets=offsets))["t"]

    given = KEYS.flatten(), torch.tensor([0, 1, 1, 4, 6])
    compiled = torch.compile(pooled, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*given), pooled(*given))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_no_row(empty, strict):
    model = Everything(empty).eval()
    shapes = [{0: torch.export.Dim("batch", max=1000)}]
    program = torch.export.export(model, (KEYS,), dynamic_shapes=shapes, strict=strict).module()
    empty["t"].upsert([99], rows_for([99], 8))
    assert torch.equal(program(keys := KEYS.repeat(2, 1)), model(keys))


@pytest.mark.slow
def test_an_exported_program_finds_its_store_in_another_process(empty, tmp_path):
    model, file = Everything(empty).eval(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (KEYS,)), file)
    empty.commit()
    empty.snapshot(tmp_path / "copy")
    script = f"""
        import torch, embertier.nn, pytest
        program, keys = torch.export.load(sys.argv[1]).module(), torch.tensor({KEYS.tolist()})
        with pytest.raises(et.Error, match="a store that is not open"):
            program(keys)
        store = et.open(sys.argv[2], readonly=True)
        print(program(keys).tolist())
    """
    assert run(script, file, tmp_path / "copy").strip() == str(model(KEYS).tolist())
