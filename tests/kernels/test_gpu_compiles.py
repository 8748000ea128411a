from tests import processes

SCRIPT = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from embertier.kernels.gpu import copy, gather, probe

TYPES = dict.fromkeys(["index", "keys", "slots", "missed", "offsets", "sources", "targets"], "*i64")
TYPES |= dict.fromkeys(["arena", "staged", "source", "target"], "*i32")
TYPES |= {"hits": "*u8", "out": "*fp32", "weights": "*fp32"}

jobs = [(probe.probe_kernel, {"BLOCK": probe.BLOCK}), (copy.copy_kernel, {"ROWS": 32, "COLUMNS": 64})]
for dtype, dim in enumerate([64, 1, 4096, 63, 19]):
    jobs.append((gather.gather_kernel, gather.tiling(dtype, dim, 2048)))
    flags = {"WEIGHTED": bool(dtype % 2), "MEAN": dtype > 1}
    jobs.append((gather.pool_kernel, gather.tiling(dtype, dim, 512) | flags))
for capability in (80, 90):
    for kernel, constants in jobs:
        types = {n: "constexpr" if n in constants else TYPES.get(n, "i32") for n in kernel.arg_names}
        source, target = ASTSource(kernel, types, constants), GPUTarget("cuda", capability, 32)
        built = triton.compile(source, target, gather.OPTIONS).asm
        print(capability, built["cubin"][:4] == b"\\x7fELF", "fma.rn.f32" in built["ptx"])
"""


def test_every_kernel_builds_for_sm_80_and_sm_90_with_no_fused_multiply_add(tmp_path):
    output = processes.run(SCRIPT, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert output.splitlines() == ["80 True False"] * 12 + ["90 True False"] * 12
