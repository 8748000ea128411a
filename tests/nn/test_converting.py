"""From PyTorch's and TorchRec's layers into a store, and back."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch.nn import Embedding, EmbeddingBag, Linear, ModuleDict

import embertier as et
from embertier import nn, optim
from tests.expected import EDGE_KEYS, fill
from tests.processes import run
from tests.training import bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEYS = torch.tensor([[0, 3, 3], [9, 0, 1]])


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.history = (
            Embedding(10, 4, padding_idx=0),
            EmbeddingBag(10, 4, padding_idx=3),
        )
        self.again, self.history.weight = self.item, self.item.weight
        torch.nn.init.normal_(self.item.weight)  # so that the padding's row is not zero
        self.frozen = Embedding.from_pretrained(torch.randn(10, 4))
        tags = EmbeddingBag(10, 4, mode="sum", include_last_offset=True)
        self.more, self.out = ModuleDict({"tags": tags}), Linear(4, 1)

    def forward(self, keys):
        flat, cuts = keys.flatten(), torch.tensor([0, 2, keys.numel()])
        rows = self.item(keys).sum(1) * self.again(input=keys[:, 0]) + self.frozen(keys[:, 1])
        bags = self.history(flat, cuts[:2]) + self.history(keys)
        return self.out(rows + bags + self.more.tags(flat, cuts, per_sample_weights=flat / 7))


def is_plain(model):
    return not any(type(part).__module__.startswith("embertier") for part in model.modules())


def traced(model):
    with pytest.warns(UserWarning, match="are not 0 to n - 1"):
        return nn.to_torch(model)


def test_a_converted_model_answers_and_learns_as_before_and_goes_back(empty):
    theirs = Ranker()
    ours = nn.convert(given := copy.deepcopy(theirs), empty)
    assert ours is given
    assert ours.item is ours.again
    assert (list(empty), ours.item.num_embeddings) == (["item", "frozen", "more.tags"], 10)
    sparse = optim.SGD(ours, 0.1)
    both = optim.Combined(sparse, torch.optim.SGD([*ours.parameters(), *theirs.parameters()], 0.1))
    for _ in range(3):
        torch.testing.assert_close(got := ours(KEYS), wanted := theirs(KEYS))
        with torch.no_grad():
            torch.testing.assert_close(ours(KEYS), wanted)
        (got.sin().sum() + wanted.sin().sum()).backward()
        both.step()
        both.zero_grad()
    plain = nn.to_torch(ours)
    torch.testing.assert_close(plain.state_dict(), theirs.state_dict())
    assert repr(plain) == repr(theirs)
    assert plain.history.weight is plain.item.weight
    assert (plain.frozen.weight.requires_grad, ours.frozen.table_0.requires_grad) == (False, False)
    assert plain.out.weight is not ours.out.weight
    grown = ours.item(KEYS + 1000), ours.history(KEYS + 1000)
    plain = traced(ours)
    torch.testing.assert_close((plain.item(KEYS + 1000), plain.history(input=KEYS + 1000)), grown)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_layer_alone_keeps_its_dtype_and_mode(empty, dtype):
    theirs = Embedding(10, 4, dtype=getattr(torch, dtype)).eval()
    ours = nn.convert(theirs, empty, name="m")
    assert (empty["m.embedding"].dtype, ours.training) == (dtype, False)
    torch.testing.assert_close([ours(KEYS), nn.to_torch(ours)(KEYS)], [theirs(KEYS)] * 2)


def test_what_cannot_move_is_named_and_stays(empty):
    class Scaled(Embedding):
        def forward(self, keys):
            return 2 * super().forward(keys)

    staying = {
        "max_norm": Embedding(3, 2, max_norm=1),
        "scale_grad_by_freq": Embedding(3, 2, scale_grad_by_freq=True),
        "max": EmbeddingBag(3, 2, mode="max"),
        "float64": Embedding(3, 2, dtype=torch.float64),
        "forward": Scaled(3, 2),
        "shared": Embedding(3, 2),
        "hooks": Embedding(3, 2),
        "parameters": torch.nn.utils.parametrizations.orthogonal(Embedding(3, 2)),
    }
    model = ModuleDict({f"x_{why}": layer for why, layer in staying.items()})
    model.update({"head": Linear(2, 3), "fine": Embedding(3, 2)})
    model.head.weight = staying["shared"].weight
    staying["hooks"].register_forward_hook(print)
    with pytest.warns(UserWarning, match="stay in memory") as said:
        nn.convert(model, empty)
    for line, (why, layer) in zip(
        str(said[0].message).splitlines()[1:], staying.items(), strict=True
    ):
        assert line.count(why) >= 2
        assert model[f"x_{why}"] is layer
    assert list(empty) == ["fine"]


def test_converting_again_never_overwrites_rows(empty):
    model = nn.convert(Ranker(), empty)
    before = bits(empty)
    with pytest.raises(et.Error, match="name="):
        nn.convert(Ranker(), empty)
    nn.save(empty, model)
    with pytest.raises(et.Error, match="dim 5"):
        nn.convert(ModuleDict({"new": Embedding(3, 2), "item": Embedding(3, 5)}), empty)
    with pytest.warns(UserWarning, match="kept the rows"):
        nn.convert(Ranker(), empty)(KEYS)
    reader = et.open(empty.path, readonly=True)
    nn.load(reader, served := nn.convert(Ranker(), reader).eval())
    assert torch.equal(served(KEYS), model(KEYS))
    assert bits(empty) == before


def test_a_table_on_the_meta_device_gets_its_rows_on_first_sight(empty):
    layer = nn.convert(Embedding(10**12, 4, padding_idx=0, device="meta"), empty)
    rows = layer(KEYS)
    assert (len(layer.table), rows[0, 0].any(), rows[0, 1].any()) == (4, False, True)
    assert torch.equal(traced(layer)(input=KEYS), rows)


def jagged_batch(torchrec):
    lengths, weights = torch.tensor([2, 0, 1, 3]), torch.arange(6.0)
    return torchrec.KeyedJaggedTensor(["b", "a"], KEYS.flatten(), weights, lengths)


@pytest.mark.filterwarnings("ignore")
def test_torchrecs_collections_go_in_and_come_back(empty):
    torchrec = pytest.importorskip("torchrec")
    served, batch = {"t": ["a", "b"], "u": ["a"]}, jagged_batch(torchrec)
    bags, rows = (
        [kind(10, 4, name, feature_names=features) for name, features in served.items()]
        for kind in (torchrec.EmbeddingBagConfig, torchrec.EmbeddingConfig)
    )
    theirs = ModuleDict({"bags": torchrec.EmbeddingBagCollection(bags, is_weighted=True)})
    theirs["rows"] = torchrec.EmbeddingCollection(rows, need_indices=True)

    def answers(model):
        parts = model["rows"](batch).items()
        listed = {name: (p.values(), p.lengths(), p.weights()) for name, p in parts}
        return model["bags"](batch).to_dict(), listed

    ours = nn.convert(copy.deepcopy(theirs), empty, name="m")
    assert list(empty) == ["m.t", "m.u", "m.rows.t", "m.rows.u"]
    torch.testing.assert_close(answers(ours), answers(theirs))
    torch.testing.assert_close(nn.to_torch(ours).state_dict(), theirs.state_dict())
    for table in empty:
        empty[table].upsert([-5], np.ones((1, 4)))
    plain = copy.deepcopy(traced(ours))
    assert is_plain(plain)
    torch.testing.assert_close(answers(plain), answers(theirs))


def test_a_collection_of_sequences_trains_each_tables_rows(empty):
    tables = [empty.create_table(name, 4) for name in "tu"]
    layer = nn.EmbeddingCollection(tables, {"t": ["a", "b"]}, padding_idx={"t": 0}, seed=3)
    rows = layer(batch := {"a": KEYS, "b": KEYS[0], "u": [0]})
    assert torch.equal(rows["a"], nn.Embedding(tables[0], padding_idx=0).eval()(KEYS))
    sum(part.sum() for part in rows.values()).backward()
    optim.SGD(layer, 1).step()
    torch.testing.assert_close(layer(batch)["b"], rows["b"] - torch.tensor([[0], [4], [4]]))
    assert sorted(tables[0].keys()) == [1, 3, 9]
    with pytest.raises(et.Error, match="lacks the feature 'u'"):
        layer({"a": KEYS, "b": KEYS})


def test_our_own_layers_become_plain_ones_that_need_no_embertier(empty, tmp_path):
    table, keys = fill(empty, "t", EDGE_KEYS[:-2], default=0.5), torch.tensor(EDGE_KEYS).view(2, 5)
    other, flat = fill(empty, "u", range(6), 4), (keys.flatten(), torch.tensor([0, 3, 3, 9, 10]))

    def many(**options):
        return nn.EmbeddingBagCollection([table, other], hash_rows={"u": 7}, **options)

    cases = [
        (nn.Embedding(table, padding_idx=-1), [keys]),
        (nn.Embedding(other, hash_rows=7, padding_idx=1), [keys]),
        (nn.Embedding(empty.create_table("none", 2)), [keys]),
        (nn.EmbeddingBag(table, "mean", padding_idx=0), [keys]),
        (nn.EmbeddingBag(table), [*flat, torch.arange(10.0)]),
        (many(mode="mean"), [keys]),
        (many(is_weighted=True), [*flat, torch.arange(10.0)]),
        (many(), [{"t": flat, "u": keys[0, :4]}]),
        (nn.EmbeddingCollection([table, other]), [{"t": keys, "u": keys[0]}]),
    ]
    saved = []
    for layer, inputs in cases:
        wanted = layer.eval().requires_grad_(False)(*inputs)
        saved.append((nn.to_torch(layer), inputs, wanted))
    torch.save(saved, tmp_path / "plain.pt")
    script = """
        import torch
        sys.modules.update({name: None for name in sys.modules if name.startswith("embertier")})
        for plain, inputs, wanted in torch.load(sys.argv[1], weights_only=False):
            torch.testing.assert_close(plain(*inputs), wanted)
            print("same")
    """
    assert run(script, tmp_path / "plain.pt").split() == ["same"] * len(cases)


def warned(act):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        act()
    return " ".join(str(warning.message) for warning in said)


@pytest.mark.parametrize(
    ("cure", "idiom"),
    [
        ("init_range", lambda p: torch.nn.init.normal_(p)),
        ("init_range", lambda p: torch.nn.init.zeros_(p)),
        ("init_range", lambda p: torch.nn.init.trunc_normal_(p)),
        ("init_range", lambda p: p.data.uniform_(-1, 1)),
        ("init_range", lambda p: p.dim() > 1 and torch.nn.init.xavier_uniform_(p)),
        ("weight_decay", lambda p: p.ndim >= 2),
        ("weight_decay", lambda p: p.pow(2).sum()),
        ("weight_decay", lambda p: (p**2).sum()),
        ("weight_decay", lambda p: torch.norm(p).backward()),
        ("weight_decay", lambda p: torch.sum(torch.square(p)).backward()),
        ("average", lambda p: p.data.mul_(0.9).add_(p.data, alpha=0.1)),
        ("average", torch.no_grad()(lambda p: p.lerp_(p, 0.1))),
        ("average", lambda p: setattr(p, "data", 0.9 * p.data)),
    ],
)
def test_an_idiom_that_cannot_reach_the_rows_names_the_cure(empty, cure, idiom):
    (handle,) = nn.Embedding(fill(empty, "t", [1])).parameters()
    assert cure in warned(lambda: idiom(handle))


def test_a_layer_has_no_weight_and_no_copy_and_says_what_to_do(empty):
    layer = nn.Embedding(fill(empty, "t", [1]))
    with pytest.raises(AttributeError, match=r"table\.lookup"):
        layer.weight.sum()
    with pytest.raises(et.Error, match="average"):
        torch.optim.swa_utils.AveragedModel(layer)
    assert "both layers on one table" in warned(lambda: setattr(layer, "weight", torch.ones(1)))


def test_ordinary_training_warns_of_nothing(empty):
    model = torch.nn.Sequential(nn.Embedding(fill(empty, "t", [1])), Linear(8, 1)).float().cpu()
    both = optim.Combined(optim.AdamW(model), torch.optim.AdamW(model.parameters()))
    model(KEYS).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert not warned(lambda: (both.step(), model.to(torch.bfloat16), repr(model)))


def test_to_torch_refuses_what_its_copy_would_not_do(empty):
    class Scaled(nn.Embedding):
        def forward(self, keys):
            return 8 * super().forward(keys)

    (hooked := nn.Embedding(table := empty.create_table("t", 2))).register_forward_hook(print)
    for layer, message in ((Scaled(table), "forward.. of its own"), (hooked, "has hooks")):
        with pytest.raises(ValueError, match=message):
            nn.to_torch(layer)


def test_steps_in_the_wrong_order_name_the_right_one(empty):
    empty.commit()
    with pytest.raises(et.Error, match="has no table 'embedding', and a reader cannot"):
        nn.convert(Embedding(9, 2), et.open(empty.path, readonly=True))
    layer = nn.convert(Embedding(9, 2), empty)
    with pytest.warns(UserWarning, match="load a plain model's weights before"):
        layer.load_state_dict(Embedding(9, 2).state_dict(), strict=False)
    with pytest.raises(et.Error, match=r"call model\.eval\(\) first"):
        torch.export.export(layer, (torch.tensor([1]),))
    layer(torch.tensor([50]))
    with pytest.warns(UserWarning, match=r"tables \['embedding'\] are not 0 to n - 1"):
        nn.to_torch(layer)
    nn.save(empty, ModuleDict({"net": layer}))
    with pytest.raises(et.Error, match="the module that this one was a part of"):
        nn.load(empty, layer)
