"""The GPU tier against plain PyTorch. `make gpu-check` runs each case on a CUDA device."""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

import embertier as et
from benchmarks import items
from benchmarks.measure import Result, race, report, speed
from benchmarks.workload import BATCH, DIM, Workload
from embertier import nn, optim
from embertier.kernels.gpu.launch import TILES


def compare(work, folder, device, size, rounds):
    weights = torch.from_numpy(work.rows)
    real = device == "cuda"
    wait = torch.cuda.synchronize if real else lambda: None

    def make_batches():
        pairs = [tuple(map(torch.from_numpy, pair)) for pair in work.batches(3, size)]
        return [(rows, rows.to(device), keys.to(device)) for rows, keys in pairs]

    def contest(gpu_bytes, warm, theirs):
        path, ram = work.store(folder), 2 * work.rows.nbytes
        with et.open(path, ram=ram, gpu=gpu_bytes, device=device, readonly=True) as store:
            table = store["t"]
            work.read_all(table)
            for _ in range(warm):
                table.lookup(work.keys[work.draw(size)])
            batch = make_batches()[0]
            assert torch.equal(table.lookup(batch[2]), theirs(batch))
            return race([lambda b: table.lookup(b[2]), theirs], make_batches, rounds, wait)

    on_device = weights.to(device)
    seconds = contest(2 * work.rows.nbytes, 0, lambda batch: on_device.index_select(0, batch[1]))
    yield speed("GPU, all hits", "`torch.index_select` on the device", size, seconds, 0.8)

    pinned = torch.empty((size, DIM), pin_memory=real)

    def gather_and_copy(batch):
        return torch.index_select(weights, 0, batch[0], out=pinned).to(device)

    seconds = contest(max(work.rows.nbytes // 10, 1 << 20), rounds, gather_and_copy)
    yield speed("GPU holds 10%", "gather in pinned memory, then copy", size, seconds, 5)


def compare_training(work, folder, device, size, rounds):
    """Bags of 16 and Adagrad. Our keys and the peer's row numbers lie on the device."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    peer = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(work.rows, device=device), freeze=False, mode="sum", sparse=True
    )
    gradient, steps = torch.randn(size // 16, DIM, device=device), 2 * rounds
    batches = [
        [torch.from_numpy(part).view(-1, 16).to(device) for part in pair]
        for pair in work.batches((rounds + 6) * steps, size)
    ]
    state_bytes = 2 * work.rows.nbytes
    budgets = {"ram": 2 * state_bytes, "gpu": max(state_bytes // 10, 1 << 20)}
    with et.open(folder / "trained", device=device, **budgets) as store:
        bag = nn.EmbeddingBag(store.create_table("t", DIM)).to(device)
        ours = optim.Adagrad(bag, lr=0.01), nn.lookahead((keys for _, keys in batches), bag)
        theirs = torch.optim.Adagrad(peer.parameters(), lr=0.01), (rows for rows, _ in batches)
        bag.table.upsert(work.keys, work.rows)

        def step(layer, optimizer, stream):
            layer(next(stream)).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

        contenders = [lambda _: step(bag, *ours), lambda _: step(peer, *theirs)]
        race(contenders, lambda: [None] * steps, 4, wait)  # fills the cache
        seconds = race(contenders, lambda: [None] * steps, rounds, wait)
        rows, keys = batches[-1]
        assert torch.allclose(bag.table.lookup(keys), peer.weight[rows], atol=1e-2)
        store.rollback()
    yield speed("Training, GPU holds 10%", "`nn.EmbeddingBag`, all on the GPU", size, seconds, 0.8)


def compare_search(folder, device, size, k, batch, rounds):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    topics, step, halves = items.Topics(), min(size, 500_000), []
    with et.open(
        folder / "searched", ram=700 * size + (4 << 20), gpu=400 * size + (4 << 20), device=device
    ) as store:
        table = store.create_table("t", 128)
        for start in range(0, size, step):
            table.upsert(range(start, start + step), rows := topics.items(step))
            halves.append(torch.from_numpy(rows).to(device, torch.float16))
        index, rows = store.create_index("t"), torch.cat(halves)

        def make_batches():
            return [torch.from_numpy(topics.queries(batch)).to(device)]

        contenders = [
            lambda queries: index.search(queries, k, 0.9).keys,
            lambda queries: (queries.half() @ rows.T).topk(k).indices,
        ]
        (queries,) = make_batches()
        recall = items.recall(*(contender(queries).cpu().numpy() for contender in contenders))
        assert recall >= 0.9
        assert index.stats()["bytes"]["gpu"]
        rates = [batch / seconds for seconds in race(contenders, make_batches, rounds, wait)]
        store.rollback()
    peer = f"float16 matmul and `topk` (we find {recall:.3f} of its hits)"
    yield Result(f"Search, k = {k}", peer, *rates, "queries/s", 3)


def compare_tiles(work, folder, device, size, rounds, factors=(0.25, 0.5, 2, 4)):
    """Each kind of tile at other sizes, in the call that it matters to. All rows are cached."""
    budgets = dict.fromkeys(("ram", "gpu"), 4 * work.rows.nbytes + (1 << 20))
    with et.open(folder / "tiled", device=device, **budgets) as store:
        bag = nn.EmbeddingBag(table := store.create_table("t", DIM)).to(device)
        optimizer, gradient = optim.Adagrad(bag), torch.randn(size // 16, DIM, device=device)
        table.upsert(work.keys, work.rows)
        work.read_all(table)
        offsets = torch.arange(0, size + 1, 16, device=device)

        def make_batches():
            return [torch.from_numpy(keys).to(device) for _, keys in work.batches(3, size)]

        def step(keys):
            bag(keys, offsets).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

        calls = {"keys": table.lookup, "gather": table.lookup, "update": step}
        calls["pool"] = lambda keys: table.pool(keys, offsets)
        for name, call in calls.items():
            tiles = [int(TILES[name] * factor) for factor in (1, *factors)]
            contenders = [patch.dict(TILES, {name: tile})(call.__call__) for tile in tiles]
            usual, *others = race(contenders, make_batches, rounds, torch.cuda.synchronize)
            for tile, seconds in zip(tiles[1:], others, strict=True):
                yield speed(
                    f"{name} tile of {tile}", f"of {tiles[0]}", size, (seconds, usual), None
                )
        store.rollback()


CASES = {
    "lookups": lambda folder: compare(Workload(), folder, "cuda", 2_000_000, rounds=9),
    "training": lambda folder: compare_training(Workload(), folder, "cuda", BATCH, rounds=9),
    "search": lambda folder: compare_search(folder, "cuda", 10_000_000, 2048, 256, rounds=9),
    "tiles": lambda folder: compare_tiles(Workload(), folder, "cuda", 1 << 20, rounds=5),
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device here")
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            report(CASES[case](Path(scratch)))
