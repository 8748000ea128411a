import pytest

from tests import processes

# The real launch code runs against a driver that names a card, and stops short of the launch.
SCRIPT = """
import numpy as np, torch, triton
from triton.backends.compiler import GPUTarget
from embertier.kernels.gpu import copy, gather, optimize, probe, search
from embertier.kernels.cpu.optimize import JOB
from embertier.kernels.layout import row_bytes

class Driver:
    get_current_device = get_current_stream = lambda *_: 0
    get_current_target = lambda _: GPUTarget("cuda", int(sys.argv[1]), 32)

def build(kernel, *arguments, warmup, **options):
    built = launch(kernel, *arguments, warmup=True, **options).asm
    print(built["cubin"][:4] == b"\\x7fELF", "fma.rn.f32" in built["ptx"], ".s8.s8" in built["ptx"])

triton.runtime.driver.set_active(Driver())
launch, triton.JITFunction.run = triton.JITFunction.run, build
longs, words, floats = (torch.zeros(8, dtype=t) for t in (torch.int64, torch.int32, torch.float32))
probe.probe(longs.view(1, 8), words.view(torch.uint8), longs[:1], longs, longs[1:], 1)
copy.copy_rows(words, words, longs, longs, 4)
for dtype, dim in enumerate([64, 1, 4096, 63, 19]):
    form = dtype, dim, row_bytes(dtype, dim), 0xBF800000
    gather.gather(form, words, words, longs, floats)
    gather.pool(form, words, words, longs, longs, floats if dtype % 2 else None, dtype > 1, floats)
for rule, (dtype, dim) in enumerate([(0, 1), (1, 4096), (0, 70), (2, 16)]):
    job = np.zeros((), JOB)
    job["rule"], job["dim"] = rule, dim
    optimize.step(dtype, job, words, longs[:6].view(3, 2), floats, 2)
for size, width in [(1, 32), (40, 96), (256, 128), (128, 4096)]:
    codes, found = torch.zeros(size, width, dtype=torch.int8), (words, floats[None], floats, words)
    search.score((codes, floats), (codes, floats, floats), (longs[None], longs), found, range(9), 5)
"""


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_builds_unfused_and_search_uses_int8_tensor_cores(tmp_path, capability):
    output = processes.run(SCRIPT, capability, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert output.splitlines() == ["True False False"] * 16 + ["True False True"] * 4
