"""Whole DLRM steps on both cores, with the table sizes of Criteo's Kaggle log."""

import gc
import time
from contextlib import contextmanager

import numpy as np
import torch
import torchrec
from torchrec.models import dlrm
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import embertier as et
from benchmarks.measure import Result, race
from embertier import models, nn, optim
from embertier.formats.click_schema import Roles, infer
from embertier.formats.clicks import ClickLog
from embertier.formats.synthetic import KAGGLE_SIZES, power_law, write_clicks
from embertier.formats.tabular import TableFile

BATCH, DENSE, HIDDEN = 2048, 13, [512, 256]
NAMES = [f"C{i}" for i in range(len(KAGGLE_SIZES))]
_WARM_STEPS, _ROUNDS, _ROUND_STEPS = 200, 14, 20
# MLPerf's DLRM-DCNv2: the rows of each table, and its ids in a sample.
_MLPERF_SIZES = (
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
)
_MLPERF_BAGS = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1


def fresh_batches(count):
    """Fresh batches of (dense, ids, labels). An id is its row's number, in no order of use."""
    random = np.random.default_rng(0)
    for _ in range(count):
        ids = [power_law(random, size, BATCH) * 2654435761 % size for size in KAGGLE_SIZES]
        dense, labels = random.random((BATCH, DENSE), np.float32), random.random(BATCH) < 0.25
        yield tuple(map(torch.as_tensor, (dense, np.concatenate(ids), labels.astype(np.float32))))


def _jagged(ids, offsets=None):
    offsets = torch.arange(len(ids) + 1) if offsets is None else offsets
    return torchrec.KeyedJaggedTensor(NAMES, ids, offsets=offsets)


def stepper(model, sparse):
    dense = [p for n, p in model.named_parameters() if "sparse" not in n]
    optimizer = optim.Combined(*sparse, torch.optim.Adam(dense, fused=True))

    def step(batch):
        logits = model(batch[0], _jagged(batch[1], *batch[3:])).view(-1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, batch[2]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def their_model(collection, dim):
    return dlrm.DLRM(collection, DENSE, [*HIDDEN, dim], [*HIDDEN, 1])


def configs(dim, sizes=KAGGLE_SIZES):
    tables = zip(NAMES, sizes, strict=True)
    return [torchrec.EmbeddingBagConfig(n, dim, name, feature_names=[name]) for name, n in tables]


def keys_in(batch):
    return dict(zip(NAMES, batch[1].view(len(NAMES), -1), strict=True))


def _theirs(dim, sizes=KAGGLE_SIZES):
    optimizer = torchrec.optim.RowWiseAdagrad, {"lr": 0.02}
    return stepper(
        their_model(FusedEmbeddingBagCollection(configs(dim, sizes), *optimizer), dim), []
    )


class _Free(torch.nn.Module):
    """A collection that takes no time, which no real one can beat."""

    def __init__(self, dim):
        super().__init__()
        self._dim, self._pooled = dim, torch.randn(BATCH, len(NAMES) * dim) / 20

    def embedding_bag_configs(self):
        return configs(self._dim)

    def forward(self, _features):
        pooled = self._pooled.detach().requires_grad_()
        return torchrec.KeyedTensor(NAMES, [self._dim] * len(NAMES), pooled)


@contextmanager
def _ours(path, dim, ram, swapped=False, sizes=()):
    with et.open(path, ram=ram) as store:
        tables = nn.EmbeddingBagCollection([store.create_table(name, dim) for name in NAMES])
        for name, size in zip(NAMES, sizes, strict=False):
            store[name].upsert(np.arange(size), (2 * torch.rand(size, dim) - 1) / size**0.5)
        model = their_model(tables, dim) if swapped else models.DLRM(tables, DENSE)
        yield model, stepper(model, [optim.RowwiseAdagrad(model, 0.02)])
        store.rollback()


def _race(streams, warm_steps=_WARM_STEPS, round_steps=_ROUND_STEPS):
    """Each stream is (step, batches). All take the same batches, which none has seen."""
    contenders = [lambda _, step=step, feed=feed: step(next(feed)) for step, feed in streams]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    for contender in contenders:
        for _ in range(warm_steps):
            contender(None)
    seconds = race(contenders, lambda: [None] * round_steps, _ROUNDS)
    torch.set_num_threads(threads)
    return [BATCH / 1e3 / taken for taken in seconds]


def _stream():
    return list(fresh_batches(_WARM_STEPS + (_ROUNDS + 1) * _ROUND_STEPS))


def dlrm_step(_work, folder, dims=(16, 64)):
    batches = _stream()
    for dim in dims:
        with (
            _ours(folder / f"dlrm-{dim}", dim, "4GiB") as (_, ours),
            _ours(folder / f"swapped-{dim}", dim, "4GiB", swapped=True) as (_, swapped),
        ):
            steps = ours, swapped, stepper(their_model(_Free(dim), dim), []), _theirs(dim)
            *rates, theirs = _race([(step, iter(batches)) for step in steps])
            del steps
        cases = {"A DLRM step": 1.3, "TorchRec's DLRM with our collection": 1.2}
        cases["TorchRec's DLRM with a collection that takes no time"] = None
        for (case, target), rate in zip(cases.items(), rates, strict=True):
            yield Result(f"{case}, dim {dim}", "TorchRec", rate, theirs, "k rows/s", target)
        gc.collect()


def multi_hot(_work, folder, dim=128, most_rows=500_000, warm_steps=30, round_steps=4):
    """Both sides begin with all their rows."""
    sizes, random = np.minimum(_MLPERF_SIZES, most_rows).tolist(), np.random.default_rng(0)
    offsets = torch.as_tensor(np.append(0, np.repeat(_MLPERF_BAGS, BATCH).cumsum()))
    batches = []
    for dense, _, labels in fresh_batches(warm_steps + (_ROUNDS + 1) * round_steps):
        tables = zip(sizes, _MLPERF_BAGS, strict=True)
        ids = [power_law(random, size, BATCH * bag) * 2654435761 % size for size, bag in tables]
        batches.append((dense, torch.as_tensor(np.concatenate(ids)), labels, offsets))
    with _ours(folder / "multi-hot", dim, "4GiB", sizes=sizes) as (_, ours):
        streams = [(step, iter(batches)) for step in (ours, _theirs(dim, sizes))]
        rates = _race(streams, warm_steps, round_steps)
    yield Result(f"A DLRM step with MLPerf's bags, dim {dim}", "TorchRec", *rates, "k rows/s", 1.3)


def dlrm_tiered(_work, folder, dims=(16, 64)):
    batches = _stream()
    by_table = np.hstack([ids.view(len(NAMES), -1) for _, ids, _ in batches])
    touched = sum(len(np.unique(ids)) for ids in by_table)

    for dim in dims:
        with (
            _ours(folder / f"tiered-{dim}", dim, touched * 4 * (dim + 1) // 10) as (model, tiered),
            _ours(folder / f"whole-{dim}", dim, "4GiB") as (_, whole),
        ):
            ahead = nn.lookahead(batches, model, keys=keys_in)
            rates = _race([(tiered, ahead), (whole, iter(batches))])
        case = f"RAM holds 10% of the {touched:,} touched rows, dim {dim}"
        yield Result(case, "all in RAM", *rates, "k rows/s", 0.85)


def click_log(_work, folder):
    rows, path = 500_000, folder / "clicks.tsv"
    write_clicks(path, rows, seed=0)
    log = ClickLog([path], infer(TableFile(path, ()), Roles()), with_labels=True)
    next(log.batches(BATCH))
    began = time.process_time()
    assert sum(len(batch.labels) for batch in log.batches(BATCH, seed=[0])) == rows
    rate = rows / 1e3 / (time.process_time() - began)
    with _ours(folder / "fed", 16, "4GiB") as (_, step):
        (trained,) = _race([(step, iter(_stream()))])
    yield Result("Reading a Criteo TSV, one core", "our DLRM step", rate, trained, "k rows/s", 1)
