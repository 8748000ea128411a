"""The GPU tier against plain PyTorch. Run with `python -m benchmarks.gpu` on a CUDA device."""

import sys
import tempfile
from pathlib import Path

import torch

import embertier as et
from benchmarks.measure import race, report, speed
from benchmarks.workload import DIM, Workload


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


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device here")
    print(f"{torch.cuda.get_device_name()}; both sides use {torch.get_num_threads()} host threads")
    with tempfile.TemporaryDirectory() as scratch:
        report(compare(Workload(), Path(scratch), "cuda", 2_000_000, rounds=9))
