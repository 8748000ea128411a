"""What a call on the GPU costs the host: its waits, launches and bytes, on the fake device."""

import sys

import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn, optim
from tests import fake_device
from tests.expected import as_stored, assert_same_bits, fill, rows_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not fake_device.IS_NEEDED, reason="only the fake device counts"),
]
NAMES, ROWS = [f"t{i}" for i in range(26)], 60
FORMS = (16, "float32"), (8, "bfloat16"), (32, "float16")


@pytest.fixture
def store(path):
    with et.open(path, gpu="4MiB") as store:
        for i, name in enumerate(NAMES):
            fill(store, name, np.arange(ROWS), FORMS[i % 3][0], dtype=FORMS[i % 3][1])
        yield store


def cache_all(store):
    store.lookup(dict.fromkeys(store, np.arange(ROWS)))


def draw(*shape, dtype=torch.int64):
    return torch.randint(ROWS, shape, dtype=dtype, generator=torch.manual_seed(0)).cuda()


def host_work(call):
    """The calls that the product's own code makes, outside the kernels."""
    made = []

    def note(frame, event, _):
        if event == "call" and "/embertier/" in frame.f_code.co_filename:
            made.extend([] if "tl" in frame.f_globals else [frame.f_code.co_name])

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return made


def test_a_lookup_or_pool_of_hits_waits_once_and_launches_twice(store, fake):
    cache_all(store)
    keys, offsets = draw(40), torch.tensor([0, 9, 40], dtype=torch.int32).cuda()
    many = {name: draw(i, dtype=torch.int32) for i, name in enumerate(NAMES)}
    weights, out = torch.ones(40).cuda(), torch.empty(40, 16).cuda()
    for call in (
        lambda: store["t0"].lookup(keys, out=out),
        lambda: store["t1"].pool(keys, offsets, "mean", weights),
        lambda: store.lookup(many),
    ):
        with fake.counting() as log:
            result = call()
        assert (log.waits, log.launches) == (1, 2), log
    for name, rows in result.items():
        table = store[name]
        assert_same_bits(rows, as_stored(table.dtype, rows_for(many[name].cpu(), table.dim)))


def test_the_hosts_work_for_hits_does_not_grow_with_the_batch(store, fake):
    cache_all(store)
    costs = []
    for size in (3, 3, 3000):
        keys = draw(size)
        with fake.counting() as log:
            made = host_work(lambda: store.lookup({"t0": keys, "t1": keys}))  # noqa: B023
        costs.append((made, log.bytes))
    assert costs[1] == costs[2]


def test_a_lookup_with_misses_waits_twice_and_admits_on_another_stream(store, fake):
    store["t0"].lookup(np.arange(20))
    keys = torch.arange(10, 30).repeat(30).cuda()
    with fake.counting() as log:
        rows = store.lookup({"t0": keys, "t1": keys})
    assert_same_bits(rows["t0"], rows_for(keys.cpu(), 16))
    ours = [entry for entry in log if entry.stream is fake.stream()]
    assert log.waits == 2
    assert [e.name for e in ours if e.kind == "launch"] == [
        "probe_kernel",
        "scatter_",
        "gather_kernel",
    ]
    assert "link_kernel" in log.names("launch")
    # Each missed row comes once, and each missed key takes a place and a slot.
    assert max(entry.size_bytes for entry in ours) == 10 * 64 + 20 * 16 + (300 + 600) * 16


@pytest.fixture(scope="module", autouse=True)
def _torchrec():
    """It is imported before the fake device is there, which it would take for a real one."""
    import torchrec  # noqa: F401


def jagged(size):
    import torchrec

    lengths = torch.arange(26 * size) % 4
    keys, offsets = draw(int(lengths.sum())), torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return torchrec.KeyedJaggedTensor(NAMES[::-1], keys, offsets=offsets.int().cuda(), stride=size)


def entries(size):
    offsets, weights = torch.arange(size + 1).cuda() * 2, torch.ones(2 * size).cuda()
    return {name: (draw(2 * size), offsets, weights) for name in NAMES}


def take_step(layer, optimizer, batch, gradient):
    """With no launch of its own."""
    out = layer(batch)
    out = out if torch.is_tensor(out) else out["t0"]._base if type(out) is dict else out.values()
    out.backward(gradient)
    optimizer.step()
    optimizer.zero_grad()


def assert_is_lean(log):
    assert log.waits <= 2, log.names("wait")
    assert log.launches <= 12, log.names("launch")
    assert log.bytes <= 4096


def trained(store, kind):
    layer = nn.EmbeddingBagCollection([store[name] for name in NAMES], is_weighted=True).cuda()
    return layer, kind(layer), sum(store[name].dim for name in NAMES)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (optim.SGD, lambda size: draw(26 * size, 3)),
        (optim.Adagrad, entries),
        (optim.RowwiseAdagrad, jagged),
        (optim.Adam, lambda size: draw(26 * size, 1, dtype=torch.int32)),
    ],
)
def test_a_step_over_26_cached_tables_is_lean_at_any_batch(store, fake, kind, make):
    layer, optimizer, width = trained(store, kind)
    cache_all(store)
    costs, before = [], store["t25"].lookup(np.arange(ROWS))
    for size in (1, 2, 12):
        given = make(size), torch.ones(size, width).cuda()
        with fake.counting() as log:
            take_step(layer, optimizer, *given)
        costs.append((log.names("launch"), log.bytes))
    assert_is_lean(log)
    assert costs[1] == costs[2]
    assert (store["t25"].lookup(np.arange(ROWS)) != before).any()


@pytest.mark.slow
@pytest.mark.parametrize("on_device", [True, False])
def test_look_ahead_fetches_and_writes_back_on_its_own_thread_and_stream(path, fake, on_device):
    keys = torch.randperm(1600, generator=torch.manual_seed(0)).view(-1, 2 * 20, 2)
    with et.open(path, gpu="1MiB") as store:
        tables = [fill(store, name, np.arange(1600), 500) for name in "ab"]
        layer = nn.EmbeddingBagCollection(tables).cuda()
        optimizer, gradient = optim.SGD(layer, 1), torch.ones(20, 1000).cuda()
        loader = list(keys.cuda() if on_device else keys)
        batches, written = nn.lookahead(loader, layer, 2), store.stats()["a"]["hits"]
        for i in range(len(loader)):
            with fake.counting() as log:
                take_step(layer, optimizer, next(batches), gradient)
            if i > 1:
                ours = log.of_this_thread()
                assert_is_lean(ours)
                assert all(e.stream is not fake.stream() for e in log if e not in ours)
        assert store.stats()["a"]["hits"]["gpu"] - written["gpu"] == 800 - 40
        used = keys[:, :20].flatten().numpy()
        assert_same_bits(store["a"].lookup(used), rows_for(used, 500) - np.float32(1))


def test_a_store_on_the_second_device_leaves_the_first_alone(path, fake):
    with et.open(path, gpu="1MiB", device="cuda:1") as store:
        layer = nn.Embedding(fill(store, "t", np.arange(50))).to("cuda:1")
        optimizer, index = optim.Adam(layer), store.create_index("t")
        for keys in nn.lookahead(torch.arange(60).view(3, 20), layer):
            layer(keys).sum().backward()
            torch.nn.utils.clip_grad_norm_(layer.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        assert index.search(torch.ones(1, 8, device="cuda:1")).keys.device.index == 1
    assert fake.used == {1}


def test_callers_on_streams_of_their_own_do_not_race(store, fake):
    for i, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream()] * 2):
        with torch.cuda.stream(stream):
            keys = torch.arange(10 * i, 10 * i + 20, device="cuda")
            store["t0"].upsert(keys, store["t0"].lookup(keys) * 2)
    wanted = rows_for(range(50), 16) * np.repeat([2, 4, 4, 4, 2], 10)[:, None].astype(np.float32)
    assert_same_bits(store["t0"].lookup(np.arange(50)), wanted)
