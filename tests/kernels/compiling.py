"""Compiles the GPU kernels for a card that is not here, and prints what the compiler made of each.

The real launch code runs against a driver that names the card, and stops short of the launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from embertier.kernels.gpu import admit, arrange, gather, layout, optimize, probe, search, terms
from embertier.kernels.gpu.launch import Shape

CAPABILITY = int(sys.argv[1])
LONGS, WORDS, FLOATS = (torch.zeros(64, dtype=t) for t in (torch.int64, torch.int32, torch.float32))
BYTES, FORMS, SPANS = WORDS.view(torch.uint8), WORDS[:12].view(2, 6), LONGS[:8].view(2, 4)
INDEX = probe.Index(WORDS, WORDS, BYTES)


class Driver:
    get_current_device = get_current_stream = lambda *_: 0
    get_current_target = lambda _: GPUTarget("cuda", CAPABILITY, 32)  # noqa: E731


def build(kernel, *arguments, warmup, run=triton.JITFunction.run, **options):
    built = run(kernel, *arguments, warmup=True, **options).asm
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(built["cubin"])
        line = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = dict(
            re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.check_output(line, text=True))
        )
    ptx = built["ptx"]
    facts = {
        "kernel": kernel.__name__.removesuffix("_kernel"),
        "case": case,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "vector_loads": len(re.findall(r"(ld\.global\S*\.v(4\.b32|2\.b64)|cp\.async\.cg)", ptx)),
        "vector_stores": len(re.findall(r"st\.global\S*\.v(4\.b32|2\.b64)", ptx)),
        "fused": "fma.rn.f32" in ptx,
        "tensor_cores": ".s8.s8" in ptx,
    }
    print(json.dumps(facts), flush=True)


def index():
    probe.probe(INDEX, probe.Asked(LONGS, 9, FORMS, SPANS, WORDS), True, 1)
    probe.probe(INDEX, probe.Asked(WORDS, 9, FORMS, SPANS, WORDS), True, -1, LONGS, FLOATS)
    probe.probe(INDEX, probe.Asked(LONGS, 9, FORMS, WORDS, WORDS), False, 1)
    candidates = LONGS[:10].view(2, 5)
    for forced in (False, True):
        admit.choose(INDEX, candidates, (16, 272, 9), 0, 0, forced)
    admit.unlink(INDEX, candidates)
    admit.enter(INDEX, WORDS, candidates, 272, 0)
    admit.link_all(INDEX, 16, 272, 9)
    arrange.arrange((LONGS, WORDS, None), FORMS, 3, 9, None, WORDS)
    arrange.arrange((WORDS, LONGS, FLOATS), WORDS.new_zeros(500, 6), 3, 9, -1, WORDS)


def reads(shape, weights):
    gather.gather(shape, (WORDS, WORDS), LONGS, FORMS, SPANS, 1, FLOATS)
    gather.pool(shape, (WORDS, WORDS), (LONGS, LONGS, weights), FORMS, FLOATS.view(8, 8), weights)


def step(shape, rule, weights, state):
    bags, jobs = arrange.Arranged(LONGS, WORDS, LONGS, weights), np.zeros(1, layout.JOB)
    gradients, jobs["state"] = terms.kept(FLOATS.view(8, 8), 9, WORDS), state
    listed, _ = terms.listed(shape, LONGS, bags, weights, FORMS, gradients, WORDS)
    terms.sums(shape, listed, FORMS, LONGS)
    constants = optimize.constants(shape, rule, jobs)
    optimize.step(WORDS, LONGS, WORDS, listed, weights is not None, constants)


def searches(size, width):
    codes, found = torch.zeros(size, width, dtype=torch.int8), (WORDS, FLOATS[None], FLOATS, WORDS)
    search.score((codes, FLOATS), (codes, FLOATS, FLOATS), (LONGS[None], LONGS), found, range(9), 5)


def exact_searches():
    for unit, dim in ((False, 64), (True, 63)):
        search.rescore(FLOATS, FLOATS[:dim].view(1, dim), LONGS, unit, FLOATS[None])
    search.sweep(BYTES.view(torch.int8), None, LONGS, LONGS, LONGS)
    search.sweep(FLOATS, WORDS, FLOATS.double(), FLOATS.double(), LONGS)


CASES = {
    "index": index,
    "usual reads": lambda: reads(Shape.of([(0, 64)]), None),
    "usual reads of halves": lambda: reads(Shape.of([(1, 128)]), FLOATS),
    "all kinds of rows": lambda: reads(Shape.of(enumerate([64, 1, 4096, 63, 19])), FLOATS),
    "usual SGD": lambda: step(Shape.of([(0, 16)]), 0, None, 0),
    "usual Adagrad": lambda: step(Shape.of([(0, 64), (2, 32)]), 1, FLOATS, 256),
    "usual row-wise Adagrad": lambda: step(Shape.of([(0, 128)]), 2, None, 512),
    "odd row-wise Adagrad": lambda: step(Shape.of([(0, 70), (1, 3)]), 2, FLOATS, 8),
    "usual Adam, of the widest rows": lambda: step(Shape.of([(1, 4096)]), 3, None, 8192),
    "filters and true scores": exact_searches,
    "usual search of one": lambda: searches(1, 32),
    "search of some": lambda: searches(40, 96),
    "usual search": lambda: searches(256, 128),
    "usual search of the widest rows": lambda: searches(128, 4096),
}

if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = build
    for case, work in CASES.items():  # noqa: B007  (`build` reads it)
        work()
