"""Sharded training and search, on ranks with one thread each."""

import time
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist

import embertier as et
from benchmarks import dlrm, items
from benchmarks.dlrm import BATCH, DENSE, NAMES
from benchmarks.launching import on_ranks
from benchmarks.measure import Result, race
from embertier import distributed, models, nn, optim
from embertier.formats.synthetic import KAGGLE_SIZES, write_clicks
from embertier.models.team_trainers import in_parallel

_WARM_STEPS, _ROUNDS, _ROUND_STEPS = 60, 10, 10


def _parts(batches, rank, size):
    span = slice(BATCH * rank // size, BATCH * (rank + 1) // size)
    return [
        (d[span], ids.view(len(NAMES), -1)[:, span].flatten(), y[span]) for d, ids, y in batches
    ]


def _ours(store, dim, batches):
    """Each call takes a step."""
    tables = nn.EmbeddingBagCollection([store.create_table(n, dim) for n in NAMES], local=True)
    model = forward = models.DLRM(tables, DENSE)
    if isinstance(store, distributed.ShardedStore):
        forward = in_parallel(model, store.trainer_group)
    step = dlrm.stepper(forward, [optim.RowwiseAdagrad(model, 0.02)])
    ahead = nn.lookahead(batches, model, keys=dlrm.keys_in)
    return lambda _: step(next(ahead))


def _theirs(dim, batches):
    import torchrec
    from torchrec.distributed import DistributedModelParallel
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    tables = torchrec.EmbeddingBagCollection(dlrm.configs(dim), device=torch.device("meta"))
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": 0.02})
    model = DistributedModelParallel(dlrm.their_model(tables, dim), device=torch.device("cpu"))
    step, stream = dlrm.stepper(model, []), iter(batches)
    return lambda _: step(next(stream))


def _steps(rank, size, folder, dim):
    whole = list(dlrm.fresh_batches(_WARM_STEPS + (_ROUNDS + 1) * _ROUND_STEPS))
    parts, options = _parts(whole, rank, size), {"ram": "2GiB", "threads": 1}
    with (
        distributed.open(folder / f"ranks-{dim}", **options) as store,
        et.open(folder / f"alone-{dim}-{rank}", **options) as alone,
    ):
        contenders = [_ours(store, dim, parts), _theirs(dim, parts)]
        contenders.append((lambda _: None) if rank else _ours(alone, dim, whole))
        for contender in contenders:
            for _ in range(_WARM_STEPS):
                contender(None)
        seconds = race(contenders, lambda: [None] * _ROUND_STEPS, _ROUNDS, dist.barrier)
        store.rollback()
        alone.rollback()
    return [BATCH / 1e3 / taken for taken in seconds]


def sharded_step(_work, folder, dims=(16, 64)):
    for dim in dims:
        (ours, theirs, alone), _ = on_ranks(2, _steps, folder, dim)
        case = f"A DLRM step on two ranks, dim {dim}"
        yield Result(case, "TorchRec's `DistributedModelParallel`", ours, theirs, "k rows/s", 1.3)
        yield Result(case, "one rank of ours", ours, alone, "k rows/s", 1.5)


def _sent(rank, size, folder, wire, steps=50):
    with distributed.open(folder / f"wire-{wire}", wire=wire, ram="1GiB") as store:
        step = _ours(store, 64, _parts(dlrm.fresh_batches(steps), rank, size))
        before = sum(store.traffic().values())
        for _ in range(steps):
            step(None)
        sent = sum(store.traffic().values()) - before
        store.rollback()
    return sent / steps


def sharded_bytes(_work, folder):
    # Half of all ids are another rank's. Each would take its key, its row and its gradient.
    plain = len(KAGGLE_SIZES) * BATCH / 2 * (8 + 2 * 4 * 64)
    for wire, target in (("float32", 0.5), ("bfloat16", None), ("int8", 0.15)):
        sent = sum(on_ranks(2, _sent, folder, wire))
        yield Result(
            f"Bytes of a step, as {wire}",
            "sending every row",
            sent / 1e6,
            plain / 1e6,
            "MB",
            target,
            True,
        )


def _searches(rank, _size, path, queries, true):
    options = {"readonly": True, "ram": "2GiB", "threads": 1}
    with distributed.open(path, **options) as store:
        if rank:
            return store.follow()
        contenders, recalls = [], []
        for index in (store.index("t"), et.open(path, **options).index("t")):
            for asked in np.arange(0.7, 1, 0.01):  # the lowest setting that reaches 0.90
                if (found := items.recall(index.search(queries, 1000, asked).keys, true)) >= 0.9:
                    break
            recalls.append(found)
            contenders.append(
                lambda _, index=index, asked=asked: index.search(queries, 1000, asked)
            )
        return [len(queries) / seconds for seconds in race(contenders, lambda: [None] * 3)], recalls


def sharded_search(_work, folder):
    topics = items.Topics()
    rows, sample, queries = topics.items(1_000_000), topics.queries(256), topics.queries(256)
    with et.open(folder / "documents") as store:
        store.create_table("t", rows.shape[1]).upsert(np.arange(len(rows)), rows)
        store.create_index("t").calibrate(sample)
    (rates, recalls), _ = on_ranks(
        2, _searches, store.path, queries, items.best(rows, queries, 1000)
    )
    peer = "one shard of all (recalls {:.3f}, {:.3f})".format(*recalls)
    yield Result("Search over two shards", peer, *rates, "queries/s", 1.4)


def _run(rank, _size, folder, name, options, slowness):
    from embertier.models import runs

    with distributed.open(folder / name, ram="1GiB", threads=1, **options) as store:
        if store.is_server:
            return store.follow()
        request = runs.Request(
            [folder / "train.tsv"], folder / "eval.tsv", settings={"batch_size": 1024}
        )
        trainer = runs.start(store, request)
        step = trainer._learner.step

        def slowly(batch):
            time.sleep(slowness * len(batch.labels) * rank)
            return step(batch)

        trainer._learner.step = slowly
        (scores,) = islice(trainer.run(1, None, lambda _: None), 2)
        return trainer.position.rows / 1e3 / trainer.seconds, scores["auc"]


def trainer_modes(_work, folder):
    """Two trainers. The slow one sleeps 0.1 ms for each of its rows."""
    write_clicks(folder / "train.tsv", 400_000, 0)
    write_clicks(folder / "eval.tsv", 100_000, 1)
    modes = {"No server": {}, "A server, in step": {"servers": 1}}
    modes["A server, asynchronous"], first = {"servers": 1, "asynchronous": True}, None
    for slowness in (0, 1e-4):
        for i, (mode, options) in enumerate(modes.items()):
            given = folder, f"mode-{i}-{slowness}", options, slowness
            rate, auc = on_ranks(2 + bool(options), _run, *given)[0]
            first, case = first or rate, f"{mode}{', one slow trainer' * bool(slowness)}"
            yield Result(f"{case} (AUC {auc:.4f})", "the first", rate, first, "k rows/s", None)
