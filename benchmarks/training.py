"""Training steps against FBGEMM, and against a plain one in C."""

from functools import partial

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import embertier as et
from benchmarks.measure import race, speed
from benchmarks.workload import BATCH, DIM, ROWS
from benchmarks.yardstick import Yardstick
from embertier import nn, optim


class _InTorch(torch.autograd.Function):
    """The step in C, behind the least that any PyTorch layer needs."""

    @staticmethod
    def forward(ctx, _handle, pooled, step):
        ctx.step = step
        return torch.from_numpy(pooled)

    @staticmethod
    def backward(ctx, _gradient):
        ctx.step()
        return None, None, None


def bag_step(work, folder):
    peer = SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        eps=1e-8,
    )
    (weights,) = peer.split_embedding_weights()
    weights.copy_(torch.from_numpy(work.rows))
    yardstick, wrapped = Yardstick(work, folder), Yardstick(work, folder)
    idle = torch.optim.SGD([handle := torch.nn.Parameter(torch.zeros(()))])
    with et.open(folder / "bag-step", ram="2GiB", threads=1) as store:
        table = store.create_table("t", DIM)
        bag = nn.EmbeddingBag(table)
        optimizer = optim.RowwiseAdagrad(bag, lr=0.01, eps=1e-8)
        table.upsert(work.keys, work.rows)
        store.commit()
        for length in (1, 16):
            offsets = torch.arange(0, BATCH + 1, length)
            gradient = torch.randn(BATCH // length, DIM)

            def ours(batch, offsets=offsets, gradient=gradient):
                bag(torch.from_numpy(batch[1]), offsets).backward(gradient)
                optimizer.step()
                optimizer.zero_grad()

            def theirs(batch, offsets=offsets, gradient=gradient):
                peer(torch.from_numpy(batch[0]), offsets).backward(gradient)

            def in_c(batch, length=length, gradient=gradient):
                yardstick.step(batch[1], length, gradient.numpy(), 0.01)

            def in_torch(batch, length=length, gradient=gradient):
                pooled = wrapped.pooled[: gradient.numel()].reshape(-1, DIM)
                step = partial(wrapped.step, batch[1], length, gradient.numpy(), 0.01)
                _InTorch.apply(handle, pooled, step).backward(gradient)
                idle.step()
                idle.zero_grad()

            contenders = [ours, theirs, in_c, in_torch]
            ours, theirs, in_c, in_torch = race(contenders, lambda: work.batches(10))
            rows = work.draw()
            for learned in (weights, yardstick.rows, wrapped.rows):
                assert np.allclose(table.lookup(work.keys[rows]), learned[rows], atol=1e-4)
            case = f"Forward, backward and row-wise Adagrad, bags of {length}"
            yield speed(case, "FBGEMM", BATCH, (ours, theirs), 1.3)
            yield speed(case, "the step in C", BATCH, (ours, in_c), 0.9)
            yield speed(
                case, "the step in C, called through PyTorch", BATCH, (ours, in_torch), None
            )
        store.rollback()
