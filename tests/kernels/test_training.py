"""The training kernels against their references, bit for bit."""

import numpy as np
import pytest
import torch

import embertier as et
from embertier import models, nn
from embertier.kernels import layout, reference
from embertier.kernels.cpu import optimize
from tests.expected import EDGE_KEYS, assert_same_bits, rows_for

KEYS = np.array([*EDGE_KEYS, *range(5, 40)])


def on_cpu(dtype, job, stored, gradients):
    addresses = stored.ctypes.data + stored.shape[1] * np.arange(len(stored))
    job["rows"], job["keys"] = addresses.ctypes.data, KEYS.ctypes.data
    job["gradients"] = gradients.ctypes.data
    optimize.step[dtype](0, 0, len(stored), job.reshape(1))
    return stored


def on_gpu(dtype, job, stored, gradients):
    from embertier.kernels.gpu import layout as gpu_layout
    from embertier.kernels.gpu import optimize as kernels
    from embertier.kernels.gpu import terms
    from embertier.kernels.gpu.launch import Shape
    from embertier.kernels.gpu.transfer import send

    (size, width), dim, jobs = stored.shape, int(job["dim"]), np.zeros(1, gpu_layout.JOB)
    for name in set(jobs.dtype.names) & set(job.dtype.names):
        jobs[name] = job[name]
    jobs["dtype"], rows = dtype, np.pad(stored, ((0, 0), (0, -width % 16)))
    slots, sizes = -1 - rows.shape[1] * np.arange(size), np.array([[size], [dim]])
    given = rows.view(np.int32), slots, jobs, KEYS, gradients, sizes
    staged, slots, sent, keys, gradients, sizes = send(torch.device("cuda"), *given)
    constants = kernels.constants(Shape.of([(dtype, dim)]), int(job["rule"]), jobs)
    kernels.step(staged, slots, sent, terms.of_sums(keys, [gradients], *sizes), True, constants)
    return staged.cpu().numpy().view(np.uint8)[:, :width]


@pytest.mark.parametrize("run", [on_cpu, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rule", range(5), ids=["sgd", "adagrad", "rowwise", "adam", "adamw"])
@pytest.mark.parametrize(("dtype", "dim"), [(0, 1), (0, 70), (1, 35), (2, 16), (2, 3)])
def test_a_step_equals_the_reference(run, rule, dtype, dim):
    scales = np.float32(10.0) ** -(np.arange(len(KEYS), dtype=np.float32)[:, None] % 9)
    row_bytes, state_bytes = layout.row_bytes(dtype, dim), layout.state_bytes(rule, dim)
    stored = reference.encode(dtype, rows_for(KEYS, dim) * scales)
    rows, state = (
        reference.decode(dtype, dim, stored),
        np.zeros((len(KEYS), state_bytes // 4), "f4"),
    )
    stored = np.pad(stored, ((0, 0), (0, state_bytes + 8)))
    for salt, decay in ((-(2**63), 0), (5, 0.9), (2**40, 0.9)):
        numbers = np.float32([0.3, 1e-6, 0.1, 0.01, decay or rule == layout.ADAMW])
        job, gradients = np.zeros((), optimize.JOB), rows_for(KEYS, dim, salt % 7 + 1) * scales
        job["count"], job["dim"], job["width"], job["rule"] = len(KEYS), dim, stored.shape[1], rule
        job["state"], job["seen"] = row_bytes, row_bytes + state_bytes
        job["now"], job["salt"] = abs(salt + 1), salt
        job["rate"], job["eps"], job["first"], job["second"], job["decay"] = numbers
        stored = run(dtype, job, stored, gradients)
        rows = reference.step(rule, rows, state, gradients, numbers)
        rows = reference.round_randomly(dtype, rows, KEYS, salt)
        assert_same_bits(reference.decode(dtype, dim, stored), rows)
        assert_same_bits(stored[:, row_bytes:-8].copy().view(np.float32), state)
        assert (stored[:, -8:].copy().view(np.int64) == abs(salt + 1)).all()


def test_new_rows_equal_the_reference_and_look_uniform():
    keys, rows = np.arange(-2000, 2000), np.empty((4000, 19), np.float32)
    optimize.initial_rows(keys, -77, 0.5, rows)
    assert_same_bits(rows, reference.initial_rows(keys, -77, 0.5, 19))
    assert np.allclose(np.histogram(rows, 10, (-0.5, 0.5))[0], rows.size / 10, rtol=0.05)
    neighbours = np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T)
    assert np.abs(neighbours - np.eye(38)).max() < 0.08


@pytest.mark.parametrize(("features", "dim"), [(1, 1), (5, 19), (26, 64)])
def test_the_fused_interaction_equals_autograd(path, features, dim):
    with et.open(path, threads=2) as store:
        tables = [store.create_table(f"t{i}", dim) for i in range(features)]
        dot = models.DLRM(nn.EmbeddingBagCollection(tables), 1).interaction
        given = [torch.randn(700, dim * count, requires_grad=True) for count in (1, features)]
        exact = [part.detach().double().requires_grad_() for part in given]
        gradient, results = torch.randn(700, dot.out_features), []
        for parts in (given, exact):
            (out := dot(*parts)).backward(gradient.to(parts[0].dtype))
            results.append([tensor.float() for tensor in (out, parts[0].grad, parts[1].grad)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)
