"""Many streams at once on a small cache. On a card, this is the test for races inside kernels."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn, optim
from embertier.kernels.gpu import layout
from tests.expected import assert_same_bits, fill, rows_for
from tests.fake_device import IS_NEEDED

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
ROWS, BATCH, STEPS = (3000, 192, 12) if IS_NEEDED else (400_000, 32_768, 300)
DIMS = (
    {"trained": 256, "read": 256, "narrow": 40}
    if IS_NEEDED
    else {"trained": 64, "read": 64, "narrow": 5}
)


def draw(random):
    return random.zipf(1.05, BATCH) % ROWS


def assert_index_is_whole(gpu):
    """Each row has one cell, and each bucket's mark is true."""
    with gpu.turn():
        arena = gpu.arena
        marks = arena.index.marks.cpu().numpy()
        cells = arena.words[: 2 * layout.WAYS * len(marks)].cpu().numpy().view(np.int64)
        tags = [arena.slots(region)[:, layout.TAG].cpu().numpy() for region in arena.regions]
    rows = [
        region.first + region.stride * np.flatnonzero(tag & 0x1FFF)
        for region, tag in zip(arena.regions, tags, strict=True)
    ]
    assert np.array_equal(np.sort(cells[cells != 0] % 2**36 * 16), np.concatenate(rows))
    assert np.array_equal(marks & 255, np.packbits(cells != 0, bitorder="little"))
    assert (marks >= 0).all()
    entries = np.concatenate([np.stack(part[:2], 1) for part in gpu.entries()])
    assert len(np.unique(entries, axis=0)) == len(entries)


def test_readers_a_writer_and_a_trainer_lose_no_update_and_see_no_wrong_row(path):
    done, everything = threading.Event(), np.arange(ROWS)

    def read(seed):
        random = np.random.default_rng(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.wait(0.5 * IS_NEEDED):
                keys = draw(random)
                rows = store.lookup(dict.fromkeys(DIMS, torch.tensor(keys).cuda()))
                for name in ("read", "narrow"):
                    assert_same_bits(rows[name], rows_for(keys, DIMS[name]))
                assert (rows["trained"] == rows["trained"][:, :1]).all()  # so none is torn
                if seed:
                    fill(store, "read", keys[::7], DIMS["read"])

    with et.open(path, gpu="1MiB" if IS_NEEDED else "48MiB") as store, ThreadPoolExecutor() as pool:
        for name in ("read", "narrow"):
            fill(store, name, everything, DIMS[name])
        layer = nn.Embedding(store.create_table("trained", DIMS["trained"]), init_range=0).cuda()
        optimizer, random = optim.SGD(layer, 1), np.random.default_rng(9)
        batches = [torch.tensor(draw(random)).cuda() for _ in range(STEPS)]
        readers = [pool.submit(read, seed) for seed in range(2 if IS_NEEDED else 4)]
        try:
            for step, keys in enumerate(nn.lookahead(batches, layer, 2)):
                layer(keys).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                if step % (STEPS // 2) == 4:
                    store.commit()
        finally:
            done.set()
        for reader in readers:
            reader.result()
        assert_index_is_whole(store._backend._catalog.gpu)
    counts = np.bincount(torch.cat(batches).cpu().numpy(), minlength=ROWS)
    assert (et.open(path, readonly=True)["trained"].lookup(everything) == -counts[:, None]).all()
