"""The GPU tier against plain PyTorch. Run with `python -m benchmarks.gpu` on a CUDA device."""

import sys
import tempfile
from itertools import chain
from pathlib import Path

import torch

import embertier as et
from benchmarks import items
from benchmarks.measure import Result, race, report, speed
from benchmarks.workload import BATCH, DIM, Workload
from embertier import nn, optim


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
    """Bags of 16 and Adagrad. Our keys come from the host, and the peer's lie on the device."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    peer = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(work.rows, device=device), freeze=False, mode="sum", sparse=True
    )
    gradient, steps = torch.randn(size // 16, DIM, device=device), 2 * rounds
    batches = [
        (torch.from_numpy(rows).view(-1, 16).to(device), torch.from_numpy(keys).view(-1, 16))
        for rows, keys in work.batches((rounds + 6) * steps, size)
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
        assert torch.allclose(bag.table.lookup(keys), peer.weight[rows].cpu(), atol=1e-2)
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


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device here")
    print(f"{torch.cuda.get_device_name()}; both sides use {torch.get_num_threads()} host threads")
    with tempfile.TemporaryDirectory() as scratch:
        given = Workload(), Path(scratch), "cuda"
        results = [compare(*given, 2_000_000, rounds=9), compare_training(*given, BATCH, rounds=9)]
        report(chain(*results, compare_search(*given[1:], 10_000_000, 2048, 256, rounds=9)))
